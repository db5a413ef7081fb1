"""The search, with real kernels in the interpreter and a clock that the test controls."""

import json
import math
import os
import time
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

pytest.importorskip("triton")

from ridgeline.backends.gpu import device, tables
from ridgeline.backends.gpu.matmul.config import ProductConfig, ProductShape
from ridgeline.bench import suites
from ridgeline.bench.suites.qkv.cases import QkvCase
from ridgeline.bench.tuning import search, spaces
from ridgeline.bench.tuning.pool import Workers
from ridgeline.cli import app
from ridgeline.measure.figures import Timing
from ridgeline.measure.timer import failure
from ridgeline.ops.fp8 import gpu_config as fp8
from ridgeline.ops.mla import gpu_config as mla
from ridgeline.ops.prefill import gpu_config as prefill
from ridgeline.ops.qkv import gpu as qkv
from ridgeline.ops.routing import gpu_config as routing
from support.stand_in import GPUS

SHAPE = ProductShape(2, 2, 96, 64)
SLOW, FAST = ProductConfig(16, 32, 32, 4, 3), ProductConfig(32, 32, 32, 4, 2)
BROKEN = ProductConfig(24, 32, 32, 4, 1)  # not a power of two
WRONG, CRASHING = FAST._replace(stages=0), FAST._replace(stages=1)


class StagesTimer:
    """Runs and checks each call, then takes its number of stages for its latency."""

    def measure(self, calls, verify):
        return {config: self._time(config, call, verify) for config, call in calls.items()}

    def _time(self, config, call, verify):
        try:
            verify(config, [tensor + (config == WRONG) for tensor in call()])
        except Exception as error:
            return failure(error)
        return Timing(samples_us=[config.stages])


@pytest.mark.backends("interpreter")
def test_the_fastest_right_configuration_wins(backend, monkeypatch):
    def screen(jobs, deadline):
        return {config: "its process died" if config == CRASHING else None for config in jobs}

    monkeypatch.setattr(search, "candidates", lambda *_: [SLOW, CRASHING, BROKEN, WRONG, FAST])
    monkeypatch.setattr(search, "refinements", lambda op, best: [])
    cpu, trials = torch.device("cpu"), []
    cases = [QkvCase(1, tokens, 64, 1, 1, 32) for tokens in (5, 6)]
    search.Search(device.describe(cpu), cpu, StagesTimer(), SimpleNamespace(run=screen)).run(
        cases, 600, trials
    )
    assert [trials[1].timings[config].status for config in (CRASHING, BROKEN, WRONG)] == [
        "error",
        "error",
        "wrong",
    ]
    assert search.choose_winners(trials) == [tables.Choice("qkv", SHAPE, (n,), FAST) for n in (5, 6)]


def test_an_op_with_no_launch_configuration_is_passed_over(monkeypatch):
    monkeypatch.setattr(QkvCase, "run", lambda case, inputs: inputs["x"])
    trials = []
    search.Search(GPUS[90], torch.device("cpu"), StagesTimer()).run(
        [QkvCase(1, 5, 64, 1, 1, 32)], 600, trials
    )
    assert trials == []


def test_a_job_that_raises_dies_or_hangs_costs_only_itself():
    jobs = {"raises": partial(int, "x"), "dies": partial(os._exit, 1), "works": int}
    with closing(Workers(2)) as workers:
        outcomes = workers.run(jobs, math.inf)
        assert outcomes.pop("raises").startswith("ValueError")
        assert outcomes == {"dies": "its process died", "works": None}
        assert workers.run(jobs, time.monotonic()) == {}
    with closing(Workers(1, stuck_seconds=0.1)) as workers:
        assert workers.run({"hangs": partial(time.sleep, 600)}, math.inf) == {
            "hangs": "still running after 0.1 s"
        }


def test_a_near_tie_goes_to_the_configuration_that_serves_more_cases():
    def trial(tokens, slow_us, fast_us):
        timings = {SLOW: Timing(samples_us=[slow_us]), FAST: Timing(samples_us=[fast_us])}
        return search.Trial(None, tables.Choice("qkv", SHAPE, (tokens,), SLOW), timings)

    winners = search.choose_winners([trial(1, 100, 101), trial(2, 100, 90), trial(3, 90, 80), trial(4, 8, 9)])
    assert {winner.sizes[0]: winner.config for winner in winners} == {1: FAST, 2: FAST, 3: FAST, 4: SLOW}


@pytest.mark.parametrize(
    ("chooser", "shape", "sizes"),
    [
        (prefill.CHOOSER, prefill.PrefillShape(2, 8, 4, 128, 128, False), (8192, 4, 8192)),
        (mla.CHOOSER, mla.MlaShape(2, 16, 512, 64, True), (16, 9000)),
        (qkv.CHOOSER, ProductShape(2, 2, 1536, 640), (4096,)),
        (routing.CHOOSER, ProductShape(2, 2, 256, 4096), (4096,)),
        (fp8.CHOOSER, fp8.Fp8Shape(2, 9728, 7680, 128, True), (4096,)),
    ],
    ids=["prefill", "mla", "qkv", "routing", "fp8"],
)
def test_the_gluon_kernels_are_tried_only_when_asked_for(monkeypatch, chooser, shape, sizes):
    monkeypatch.setattr(device.Gpu, "runs_hopper_kernels", True)
    choice = tables.Choice(chooser.op, shape, sizes, chooser.rule(GPUS[90], shape, *sizes))
    plain, everything = (spaces.candidates(GPUS[90], choice, hopper) for hopper in (False, True))
    assert plain == [config for config in everything if not config.hopper]
    assert 1 < len(plain) < len(everything)


@pytest.fixture
def tune(monkeypatch, tmp_path):
    """Runs the command as on a given GPU, with a search that finds FAST. Returns what was searched too."""
    searched = []

    def run(self, cases, seconds, trials, ending):
        searched.append((type(cases[0]).__name__, self.hopper))
        timings = {SLOW: Timing(samples_us=[2.0]), FAST: Timing(samples_us=[1.0])}
        trials.append(search.Trial(cases[0], tables.Choice("qkv", SHAPE, (5,), SLOW), timings))
        if ending:
            raise ending

    def invoke(capability, *arguments, ending=None):
        monkeypatch.setattr(search.Search, "run", lambda *given: run(*given, ending))
        monkeypatch.setattr(device, "describe", lambda _: GPUS[capability])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: divmod(capability, 10))
        return CliRunner().invoke(app, ["tune", "--folder", str(tmp_path), *arguments]), searched

    five = {name: suites.SUITES[name] for name in ("prefill", "mla", "qkv", "routing", "fp8")}
    monkeypatch.setattr(suites, "SUITES", five)  # so that a new suite changes no count
    monkeypatch.setattr("ridgeline.measure.hardware.select_device", torch.device)
    monkeypatch.setattr("ridgeline.measure.gpu_timer.GpuTimer", lambda *args, **options: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))
    return invoke


def test_the_command_saves_winners_and_leaves_out_fp8_where_there_is_none(tune, tmp_path):
    result, searched = tune(80, "--json", str(tmp_path / "log"))
    assert result.exit_code == 0, result.output
    assert searched == [(f"{name}Case", False) for name in ("Prefill", "Mla", "Qkv", "Routing")]
    (entry,) = json.loads(tables.path_in(tmp_path, GPUS[80]).read_text())["entries"]
    assert entry["config"] == FAST._asdict()
    assert len(json.loads((tmp_path / "log").read_text())) == 4


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [(KeyboardInterrupt(), 130, "Interrupted"), (RuntimeError("CUDA error:\nillegal"), 2, "illegal")],
)
def test_winners_are_kept_when_a_search_is_cut_short(tune, tmp_path, ending, status, message):
    result, _ = tune(90, "--json", str(tmp_path / "log"), ending=ending)
    (line,) = result.output.splitlines()
    assert (result.exit_code, message in line) == (status, True)
    (entry,) = json.loads(tables.path_in(tmp_path, GPUS[90]).read_text())["entries"]
    assert entry["config"] == FAST._asdict()
    assert len(json.loads((tmp_path / "log").read_text())) == 1


def test_the_gluon_kernels_need_a_hopper_gpu(tune):
    result, searched = tune(100, "--hopper")
    assert (result.exit_code, searched) == (2, [])
    assert "sm_90" in result.output
