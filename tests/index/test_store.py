"""The file: its version, permissions, damage, concurrent writers and kills."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import ridgeline
from index.made_up import Submission, trace
from ridgeline.index import store


def sql(index, statement):
    with closing(sqlite3.connect(index.db, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def python(code, *args):
    source = Path(ridgeline.__file__).parents[1]
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, args)], cwd=source, capture_output=True, text=True
    )


@pytest.mark.parametrize("kind", ["newer", "foreign", "text"])
def test_a_file_that_is_not_ours_to_use_is_left_alone(index, kind):
    if kind == "newer":
        index.add(trace())
        sql(index, "PRAGMA user_version = 99")
    elif kind == "foreign":
        sql(index, "CREATE TABLE mine (x)")
    else:
        index.db.write_text("notes\n" * 100)
    before = index.db.read_bytes()
    message = {"newer": "schema version 99, newer", "foreign": "another program's", "text": "not a database"}[
        kind
    ]
    for args in (["runs"], ["import", index.file(trace())], ["serve", "--port", "0"]):
        assert message in index.error(*args)
    assert index.db.read_bytes() == before


def test_an_sqlite_that_lacks_a_part_is_named(index):
    with pytest.raises(store.Unavailable, match=r"the index needs 3\.25"), store.reading(index.db) as db:
        db.execute("CREATE VIRTUAL TABLE words USING absent")


def test_a_folder_is_not_an_index(index):
    index.db.mkdir()
    assert "is a folder" in index.error("runs")


def test_a_path_may_have_the_characters_of_a_uri(index):
    index.db = index.db.with_name("a b?mode=ro#%41.db")
    index.add(trace())
    assert (len(index.runs()), index.db.exists()) == (1, True)


@pytest.mark.parametrize("locked", ["file", "folder"])
def test_a_read_only_index_is_read_and_left_as_it_was(index, locked):
    launcher = ["setpriv", "--bounding-set", "-dac_override"] * (os.geteuid() == 0)
    if launcher and (not shutil.which("setpriv") or subprocess.run([*launcher, "true"]).returncode):
        pytest.skip("permissions don't bind root, and it can't give that up here")
    index("import", file := index.file(trace()))
    before = set(index.db.parent.iterdir())
    path = index.db if locked == "file" else index.db.parent
    path.chmod(0o555)
    assert "1 run." in index.start("runs", launcher=launcher).communicate()[0]
    assert "its folder is read-only" in index.start("import", file, launcher=launcher).communicate()[1]
    path.chmod(0o755)
    assert set(index.db.parent.iterdir()) == before


def test_a_read_only_index_never_hides_its_owners_writes(index, monkeypatch):
    index.add(trace())
    os.utime(index.db, (0, 0))
    monkeypatch.setattr(store, "is_read_only", lambda path: True)
    with pytest.raises(store.Unavailable, match="changed while"), store.reading(index.db):
        sql(index, "UPDATE runs SET source = 'first'")
    with closing(sqlite3.connect(index.db, isolation_level=None)) as owner:
        owner.execute("DELETE FROM runs")  # still in the log
        assert index.runs() == {}


def test_the_default_location(monkeypatch, tmp_path):
    monkeypatch.setenv("RIDGELINE_DB", str(tmp_path / "named.db"))
    assert store.location() == tmp_path / "named.db"
    monkeypatch.delenv("RIDGELINE_DB")
    assert store.location().parts[-2:] == ("ridgeline", "index.db")


def test_concurrent_writers_lose_nothing(index):
    files = []
    for writer in range(4):
        submission = Submission()
        for ns in [1, *range(2 + writer, 402, 4)]:  # one run is in every file
            submission.add(ns)
        files.append(index.file(submission, f"part{writer}"))
    processes = [index.start("import", file) for file in files]
    assert [(process.communicate()[1], process.returncode) for process in processes] == [("", 0)] * 4
    assert [(run["rank"], run["latencyNs"]) for run in index.json("runs")] == [(n, n) for n in range(1, 402)]


def test_a_reader_does_not_wait_for_a_writer(index):
    index.add(trace())
    with store.writing(index.db) as db:
        db.execute("DELETE FROM runs")
        assert len(index.runs()) == 1


KILLED = """
import os, sys
from ridgeline.cli import app
from ridgeline.index import ranking

def die(db, group):
    db.execute("PRAGMA cache_size = 1")  # pushes the half-made import out to the disk
    db.execute("UPDATE manifests SET slug = slug || 'x'")
    os.kill(os.getpid(), int(sys.argv[1]))

ranking.rerank = die
app(sys.argv[2:])
"""


@pytest.mark.parametrize(("sign", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_kill_in_mid_import_leaves_no_trace(index, sign, code):
    index.add(trace())
    before, submission = index.export(), Submission()
    for ns in range(200):
        submission.add(ns)
    result = python(KILLED, int(sign), "index", "import", index.file(submission), "--db", index.db)
    assert (result.returncode, result.stderr.strip()) == (code, "")
    assert (index.export(), sql(index, "PRAGMA integrity_check")) == (before, [("ok",)])
    assert index.add(submission)["added"]["runs"] == 200


def test_queries_load_no_heavy_library(index):
    index.add(trace())
    code = """import sys; from ridgeline.cli import app; app(sys.argv[1:], standalone_mode=False)
sys.exit(sorted({"torch", "numpy", "fastapi", "psutil"} & sys.modules.keys()) or 0)"""
    result = python(code, "index", "runs", "--db", index.db)
    assert (result.returncode, result.stderr) == (0, "")
