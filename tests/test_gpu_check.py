"""`make gpu-check`, with small programs in place of its steps."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest


@pytest.fixture
def script(monkeypatch, tmp_path):
    spec = importlib.util.spec_from_file_location(
        "gpu_check", Path(__file__).parents[1] / "scripts/gpu_check.py"
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setattr(module, "query_gpus", lambda fields: ["8.0"])
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--out", str(tmp_path)])
    return module


def test_a_step_that_crashes_or_hangs_stops_no_other(script, monkeypatch, tmp_path):
    programs = {"prefill": "exit 3", "mla": "exec sleep 600", "qkv": "echo done"}
    monkeypatch.setattr(script, "plan", lambda name, _: script.Step(["sh", "-c", programs[name]], {}))
    sys.argv += [*programs, "--seconds", str(script.GRACE_SECONDS + 4)]
    (tmp_path / "prefill.json").write_text("an earlier run's")
    assert script.main() == 1
    outcomes = [line.split(" after ")[0] for line in (tmp_path / "summary.txt").read_text().splitlines()[1:]]
    assert outcomes == ["prefill: failed with status 3", "mla: ran out of time", "qkv: passed"]
    assert (tmp_path / "qkv.log").read_text().endswith("\ndone\n")
    assert not (tmp_path / "prefill.json").exists()


def test_every_suite_that_the_gpu_can_run_is_a_step(script):
    from ridgeline.bench.suites import SUITES

    steps = {name: script.plan(name, script.parse_options()) for name in SUITES}
    assert steps.pop("fp8") == "the GPU has no FP8"
    assert all(step.command[3:5] == ["bench", name] for name, step in steps.items())


def test_every_test_that_needs_a_gpu_is_in_a_step(script):
    root = Path(__file__).parents[1]
    run = [root / path for paths in script.TESTS.values() for path in paths]
    marks = re.compile(r'backends\([^)]*"cuda"|skipif\(not torch\.cuda\.is_available')
    needing = [path for path in root.glob("tests/**/test_*.py") if marks.search(path.read_text())]
    assert needing
    assert [path for path in needing if not any(map(path.is_relative_to, run))] == []
