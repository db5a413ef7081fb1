"""The examples, which check their own results, and the whole-model benchmark."""

import json
import os
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("transformers")

ROOT = Path(__file__).resolve().parents[2]
SPAWNING = ROOT / "examples" / "sharded_keys.py"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a script in this process, which has its imports already, and returns what it printed."""

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [str(script), *map(str, arguments)])
        runpy.run_path(str(script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("example", sorted({*ROOT.glob("examples/*.py")} - {SPAWNING}), ids=lambda p: p.stem)
def test_example(run, example):
    assert " match" in run(example)


def test_the_example_with_two_ranks():
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = os.environ | loopback | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, SPAWNING], env=environment, capture_output=True, text=True)
    assert result.stdout.count("2 ranks match") == 1, result.stderr
    assert result.returncode == 0, result.stderr


def test_the_benchmark_reports_every_figure(run, tmp_path):
    options = shlex.split("--random tiny --device cpu --prompt-tokens 24 --new-tokens 2 --rounds 1 --json")
    assert "first token" in run(ROOT / "scripts" / "bench_model.py", *options, tmp_path / "figures.json")
    rows = json.loads((tmp_path / "figures.json").read_text())["rows"]
    assert [row["batch"] for row in rows] == [1, 1, 16, 16]
    assert all(0 < share < 1 for row in rows for share in row["parts_share"].values())


def test_the_benchmark_names_a_folder_with_no_model(run, tmp_path):
    with pytest.raises(SystemExit, match=f"^error: .*{tmp_path.name}"):
        run(ROOT / "scripts" / "bench_model.py", "--device", "cpu", "--model", tmp_path)


def test_the_benchmark_shows_its_figures_though_it_cannot_save_them(run, tmp_path, capsys):
    options = shlex.split("--random tiny --device cpu --batch 1 --prompt-tokens 8 --new-tokens 1 --rounds 1")
    with pytest.raises(SystemExit, match=r"^error: .*absent"):
        run(ROOT / "scripts" / "bench_model.py", *options, "--json", tmp_path / "absent" / "figures.json")
    assert "first token" in capsys.readouterr().out


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_the_checkpoint_example_names_a_file_that_is_cut_short(run, tmp_path, kept):
    example, file = ROOT / "examples" / "fp8_checkpoint.py", tmp_path / "shard.safetensors"
    runpy.run_path(str(example))["write_checkpoint"](file)
    assert " match" in run(example, file)
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(SystemExit, match=r"^error: .*shard"):
        run(example, file)
