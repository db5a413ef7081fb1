import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import ridgeline
from ridgeline.cli import app


class Index:
    """`ridgeline index` on one file."""

    def __init__(self, db):
        self.db = db

    def __call__(self, *args, code=0):
        result = CliRunner().invoke(
            app, ["index", *map(str, args), "--db", str(self.db)], catch_exceptions=False
        )
        assert code is None or result.exit_code == code, result.output
        return result

    def start(self, *args, launcher=(), **streams):
        """In a process of its own."""
        command = [*launcher, sys.executable, "-m", "ridgeline", "index", *map(str, args), "--db", self.db]
        environment = os.environ | {"PYTHONPATH": str(Path(ridgeline.__file__).parents[1])}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        return subprocess.Popen(command, env=environment, text=True, **streams)

    def json(self, *args):
        return json.loads(self(*args, "--json").stdout)

    def runs(self, *query):
        return {run["digest"]: run for run in self.json("runs", *query)}

    def error(self, *args):
        result = self(*args, code=2)
        assert (result.stdout, result.stderr.count("\n")) == ("", 1)
        return result.stderr

    def file(self, content, name="input"):
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        path = self.db.with_name(name)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def add(self, content):
        return self.json("import", self.file(content))

    def refuses(self, content):
        return self.error("import", self.file(content))

    def export(self):
        self("export", "-o", path := self.db.with_suffix(".jsonl"))
        return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def index(tmp_path):
    return Index(tmp_path / "index.db")


@pytest.fixture
def other(tmp_path):
    return Index(tmp_path / "other.db")
