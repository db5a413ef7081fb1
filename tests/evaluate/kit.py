"""Writes small problems, and evaluates them through the command line."""

import json
import textwrap
from dataclasses import dataclass
from pathlib import Path

from typer.testing import CliRunner

from ridgeline.cli import app

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples" / "problems" / "swiglu"
QUICK = {"warmup_runs": 1, "iterations": 6}
HONEST = "def run(x, y): return x * 2 + y"


def tensor(*shape, dtype="float32", **more):
    return {"shape": list(shape), "dtype": dtype, **more}


def source(text):
    return "import torch\n" + textwrap.dedent(text).strip() + "\n"


def definition(reference=HONEST, **changes):
    return {
        "name": "axpy",
        "axes": {"rows": {"type": "var"}, "width": {"type": "const", "value": 64}},
        "inputs": {"x": tensor("rows", "width"), "y": tensor("rows", "width")},
        "outputs": {"out": tensor("rows", "width")},
        "reference": source(reference),
    } | changes


def workload(rows=8, **changes):
    return {"uuid": f"rows-{rows}", "axes": {"rows": rows}, "inputs": {}} | changes


def solution(files, language="pytorch", **spec):
    defaults = {
        "languages": [language],
        "target_hardware": ["LOCAL"],
        "entry_point": f"{next(iter(files))}::run",
    }
    sources = [{"path": path, "content": content} for path, content in files.items()]
    return {"name": "mine", "definition": "axpy", "author": "a", "spec": defaults | spec, "sources": sources}


def write(folder, code=HONEST, problem=None, workloads=None, config=QUICK):
    """`code` is Python source or the contents of solution.json."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "definition.json").write_text(json.dumps(problem or definition(), indent=1))
    (folder / "workload.jsonl").write_text("".join(json.dumps(w) + "\n" for w in workloads or [workload()]))
    (folder / "config.json").write_text(json.dumps(config))
    if isinstance(code, dict):
        (folder / "solution.json").write_text(json.dumps(code, indent=1))
    else:
        (folder / "solution.py").write_text(source(code))
    return folder


@dataclass
class Result:
    code: int
    traces: list
    messages: str

    @property
    def evaluations(self):
        return [trace["evaluation"] for trace in self.traces]

    @property
    def statuses(self):
        return [evaluation["status"] for evaluation in self.evaluations]

    @property
    def log(self):
        return "\n".join(evaluation["log"] for evaluation in self.evaluations)

    def assert_passed(self):
        assert (self.code, set(self.statuses)) == (0, {"PASSED"}), self.log + self.messages

    def assert_failed(self, status, words=""):
        assert (self.code, set(self.statuses)) == (1, {status}), self.log + self.messages
        assert words in self.log


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def evaluate(*arguments, device="cpu"):
    done = command("eval", *arguments, "--json", "--no-record", "--device", device)
    return Result(done.exit_code, [json.loads(line) for line in done.stdout.splitlines()], done.stderr)


def export_without_ridgeline(suite, folder):
    """Our solution and its small problem. The solution first makes `ridgeline` impossible to import."""
    assert command("solution", suite, "--problem", folder, "--small").exit_code == 0
    document = json.loads((folder / "solution.json").read_text())
    blocker = """
        import sys
        for name in [name for name in sys.modules if name.partition(".")[0] == "ridgeline"]:
            sys.modules[name] = None
    """
    document["sources"][0]["content"] = source(blocker) + document["sources"][0]["content"]
    (folder / "solution.json").write_text(json.dumps(document))
    return folder
