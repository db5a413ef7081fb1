import json
import re
import shlex
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from ridgeline.bench import catalog
from ridgeline.bench.reports import plot
from ridgeline.bench.results import CaseResult
from ridgeline.bench.runner import Runner
from ridgeline.bench.suites import SUITES, select_cases
from ridgeline.cli import app
from ridgeline.measure.figures import Timing


@pytest.mark.parametrize(("capability", "has_fp8"), [((8, 0), False), ((8, 9), True)])
def test_fp8_is_left_out_of_a_default_run_where_it_cannot_work(monkeypatch, capability, has_fp8):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    gpu = torch.device("cuda")
    assert ("fp8" in select_cases([], False, False, [], gpu)) == has_fp8
    assert list(select_cases(["fp8"], False, False, [], gpu)) == ["fp8"]


def test_the_manuals_commands_choose_cases(monkeypatch, tmp_path):
    def run(self, suite, case):
        return CaseResult(suite.name, case.name, case.flops, case.bytes, 1, 1, Timing(samples_us=[2]))

    monkeypatch.setattr(Runner, "run", run)
    monkeypatch.setattr(plot, "draw", lambda run, folder: [folder])
    monkeypatch.setenv("RIDGELINE_DB", str(tmp_path / "index.db"))
    manual = (Path(__file__).parents[2] / "docs" / "benchmark.md").read_text()
    monkeypatch.chdir(tmp_path)
    lines = re.findall(r"^ridgeline bench.*", manual, re.MULTILINE)
    assert len(lines) > 3
    for line in lines:
        done = CliRunner().invoke(app, shlex.split(line, comments=True)[1:], catch_exceptions=False)
        assert (done.exit_code, "geometric mean" in done.stdout) == (0, True), line + done.stderr


def test_a_new_folder_is_a_suite(monkeypatch, tmp_path):
    for name, facts in {
        "a_new_one": None,
        "b": {"position": 2},
        "c": {"position": 1, "problem": "001"},
    }.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").touch()
        if facts:
            (tmp_path / name / "suite.json").write_text(json.dumps(facts))
    (tmp_path / "__pycache__").mkdir()
    monkeypatch.setattr(catalog, "ROOT", tmp_path)
    assert (catalog.names(), catalog.exportable()) == (["c", "b", "a-new-one"], ["c"])
    assert catalog.folder("a-new-one") == tmp_path / "a_new_one"


@pytest.mark.parametrize("name", SUITES)
def test_a_suite_agrees_with_its_folder(name):
    assert SUITES[name].name == name
    assert (SUITES[name].problem is not None) == (name in catalog.exportable())
