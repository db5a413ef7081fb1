"""`ridgeline bench` from end to end, on a toy suite and a made-up clock."""

import json
import os
import platform
import random
import socket
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import ridgeline
from ridgeline.bench import suites
from ridgeline.bench.contract import Case, Suite
from ridgeline.bench.oracle import ExpectedRows
from ridgeline.bench.results import BenchRun, CaseResult
from ridgeline.cli import app
from ridgeline.index import groups, store
from ridgeline.measure import hardware, recording, roofline
from ridgeline.measure.figures import Timing, sol_score
from ridgeline.measure.timer import CpuTimer, Unsupported


class Answer(list):
    """Outputs that tell the made-up clock how long they took."""

    def __init__(self, x, us):
        super().__init__([x])
        self.us = us


def fail(error, *args):
    raise error


@dataclass(frozen=True)
class Doubling(Case):
    name: str = ""
    us: float = 10
    flops = 2000
    bytes = 1000
    dtype = torch.float32

    def inputs(self, device, seed=0):
        return {"x": torch.arange(1.0, 9).view(2, 4)}

    def run(self, inputs):
        if self.name == "crash":
            raise RuntimeError("no kernel [/here]")
        if self.name == "interrupt":
            raise KeyboardInterrupt
        return Answer(inputs["x"] * (2.001 if self.name == "inexact" else 2), self.us)

    def expected(self, inputs):
        return ExpectedRows(["y"], [inputs["x"].double() * 2], [inputs["x"] * 2])

    def peers(self, device):
        return {
            "quick": lambda inputs: lambda: Answer(inputs["x"] * 2.001, 20),
            "slow": lambda inputs: lambda: Answer(inputs["x"] * 2, 40),
            "cheat": lambda inputs: lambda: Answer(inputs["x"], 1),
            "absent": partial(fail, Unsupported("not installed")),
            "broken": lambda inputs: partial(fail, OSError("no compiler")),
        }


def toy(name, *cases, **more):
    return Suite(name, *cases, peers=Doubling.peers, function=name, signature="->", **more)


@pytest.fixture
def bench(monkeypatch, tmp_path):
    good = [Doubling("small"), Doubling("large", us=2.5)]
    toys = {
        "good": toy("good", full=good, spread=[1], wide=[Doubling("odd")], note="Lengths are synthetic."),
        "bad": toy("bad", [Doubling("inexact"), Doubling("crash"), good[0]], [0, 1, 2], []),
        "cut": toy("cut", [good[0], Doubling("interrupt")], [0, 1], []),
    }
    monkeypatch.setattr(suites, "SUITES", toys)
    monkeypatch.setattr(hardware, "timer_for", lambda _: CpuTimer(0, clock=lambda call: call().us))
    monkeypatch.setattr(roofline.Roofline, "_matrix_rate", lambda self, dtype: 1e9)
    monkeypatch.setattr(roofline, "Limits", partial(roofline.Limits, 1e9, {"float32": 1e9}))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RIDGELINE_DB", str(tmp_path / "index.db"))

    def run(*args):
        measuring = [] if "--load" in args else ["--device", "cpu", "--json", "run.json"]
        return CliRunner().invoke(app, ["bench", *measuring, *args], catch_exceptions=False)

    return run


def saved():
    return json.loads(Path("run.json").read_text())


def test_figures_come_from_the_fastest_right_peer(bench):
    result = bench("good", "--full")
    assert result.exit_code == 0
    case, summary = saved()["cases"][0], saved()["summaries"]["good"]
    assert case["ours"]["samples_us"] == [10, 10, 10]
    assert case["derived"] == pytest.approx(
        {"median_us": 10, "fastest_peer": "quick", "ratio": 2, "share_of_limit": 0.2, "score": 18 / 26}
    )
    assert summary["ratio"] == pytest.approx(4)
    assert summary["score"] == pytest.approx((18 / 26 + 18 / 18.5) / 2)
    for text in ("4.00×", "cheat: wrong on 2", "not installed", "OSError: no compiler", "synthetic"):
        assert text in result.stdout


def test_a_failing_case_gets_no_time_and_stops_nothing(bench):
    result = bench("bad")
    assert result.exit_code == 1
    ours = [(case["ours"]["status"], len(case["ours"]["samples_us"])) for case in saved()["cases"]]
    assert ours == [("wrong", 0), ("error", 0), ("ok", 3)]
    assert saved()["summaries"]["bad"]["score"] == pytest.approx(18 / 26 / 3)
    assert "FAILED crash: RuntimeError: no kernel [/here]" in result.stdout


def test_an_interrupted_run_keeps_its_finished_cases(bench):
    result = bench("cut")
    assert (result.exit_code, result.stderr.splitlines()[-1]) == (130, "Interrupted.")
    assert "1 of 1 cases passed" in result.stdout
    run = BenchRun.load(Path("run.json"))
    assert ([case.name for case in run.cases], run.complete) == (["small"], False)


def test_an_older_run_stays_until_there_is_a_new_result(bench):
    bench("good")
    before = saved()
    assert bench("cut", "--case", "interrupt").exit_code == 130
    assert saved() == before


def test_the_json_never_replaces_the_index(bench):
    bench("good")
    assert "is the index" in bench("good", "--json", "index.db").stderr
    assert index("runs")


def test_a_suite_that_cannot_be_recorded_stops_nothing(bench, monkeypatch):
    monkeypatch.setattr(recording, "save", partial(fail, OSError("disk full")))
    result = bench("good", "bad")
    assert (result.stderr.count("not recorded in the index: disk full"), saved()["complete"]) == (2, True)


def test_a_saved_runs_text_stays_text(bench):
    bench("good")
    text = Path("run.json").read_text().replace("quick", "[/quick]").replace("good", "[/good]")
    Path("run.json").write_text(text.replace("large", "\\u001b[2J"))
    shown = bench("--load", "run.json").stdout
    assert (shown.count("[/quick]"), "[/good]" in shown, "\x1b" in shown) == (2, True, False)


@pytest.mark.parametrize(
    ("args", "names"),
    [
        ([], ["large"]),
        (["--wide"], ["odd"]),
        (["--wide", "--full"], ["small", "large", "odd"]),
        (["--case", "sm*"], ["small"]),
    ],
)
def test_choosing_cases(bench, args, names):
    bench("good", *args)
    assert [case["name"] for case in saved()["cases"]] == names


@pytest.mark.parametrize(
    ("args", "names"), [(["--peer", "s*"], ["slow"]), (["--skip-peer", "*e*"], ["quick", "slow"])]
)
def test_choosing_peers(bench, args, names):
    bench("good", *args)
    assert list(saved()["cases"][0]["peers"]) == names


def test_a_saved_run_prints_and_plots_again(bench):
    first = bench("good", "bad")
    again = bench("--load", "run.json", "--plot", "plots")
    assert again.stdout.startswith(first.stdout)
    for name in ("roofline-cpu.png", "ratios-cpu.png"):
        assert Path("plots", name).read_bytes().startswith(b"\x89PNG")


def test_a_saved_run_loads_as_windows_saves_it(bench):
    first = bench("good")
    text = json.dumps(saved(), indent=2).replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        Path("run.json").write_text(text, encoding)
        assert bench("--load", "run.json").stdout == first.stdout


def test_a_saved_run_prints_in_an_ascii_locale(bench):
    bench("good")
    assert "geometric mean" in CliRunner(charset="ascii").invoke(app, ["bench", "--load", "run.json"]).stdout


def test_a_saved_limit_must_be_a_number(bench):
    bench("good")
    Path("run.json").write_text(json.dumps(saved() | {"limits": {"bytes_per_s": float("nan")}}))
    assert "limits: needs finite rates" in bench("--load", "run.json").stderr


def test_a_damaged_run_loads_or_gets_one_line(bench):
    bench("good", "bad")
    text, rng, refused = Path("run.json").read_text(), random.Random(0), 0
    for _ in range(100):
        parent = data = json.loads(text)
        while True:
            keys = list(parent if isinstance(parent, dict) else range(len(parent)))
            key = rng.choice(keys + ["cases"] * 20 * (parent is data))
            if not isinstance(parent[key], dict | list) or not parent[key] or rng.random() < 0.2:
                break
            parent = parent[key]
        parent[key] = rng.choice([None, 0, -1, 1e999, "ok", [], {}])
        Path("damaged.json").write_text(json.dumps(data))
        if (result := bench("--load", "damaged.json")).exit_code == 2:
            refused += 1
            assert (result.stdout, result.stderr.count("\n")) == ("", 1)
            assert "damaged.json is not a" in result.stderr
    assert refused > 30


def test_saving_replaces_neither_a_link_nor_a_pipe(bench):
    os.mkfifo("pipe")
    assert "not a regular file" in bench("good", "--json", "pipe").stderr
    Path("link").symlink_to("run.json")
    bench("good", "--json", "link")
    assert (Path("pipe").is_fifo(), Path("link").is_symlink(), saved()["complete"]) == (True, True, True)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["nope"], "no suite 'nope'"),
        (["--case", "nope"], "no case matches"),
        (["--peer", "nope"], "no peer matches"),
        (["--device", "cuda:99"], "no device 'cuda:99'"),
        (["--load", "absent.json"], "absent.json"),
        (["--load", "other.json"], "other.json is not a"),
        (["--load", "other.json", "--full"], "only with --plot"),
        (["--json", "other.json/run.json"], "other.json"),
        (["--plot", "other.json/plots"], "other.json/plots: Not a directory"),
        (["--db", "other.json"], "--no-record"),
    ],
)
def test_a_mistake_gets_one_line(bench, args, message):
    Path("other.json").write_text("[1]")
    result = bench(*args)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


@pytest.mark.parametrize(
    ("latency", "baseline", "score"), [(10, 10, 0.5), (2, 10, 1), (1, 10, 8 / 7), (3, 2, 0), (2, 1, 1)]
)
def test_sol_score(latency, baseline, score):
    assert sol_score(latency, baseline, limit=2) == pytest.approx(score)


def test_a_case_that_beats_the_measured_limit_scores_one():
    peers = {"peer": Timing(samples_us=[10.1])}
    assert CaseResult("suite", "case", 1, 1, 10, 1, Timing(samples_us=[9.91]), peers=peers).score == 1


def test_the_command_line_starts_without_torch_or_the_index():
    code = (
        "import sys, ridgeline.cli; sys.exit(bool({'torch', 'pydantic', 'ridgeline.index'} & {*sys.modules}))"
    )
    subprocess.run([sys.executable, "-c", code], cwd=Path(ridgeline.__file__).parents[1], check=True)


def index(*args):
    return json.loads(CliRunner().invoke(app, ["index", *args, "--json"], catch_exceptions=False).stdout)


def test_ours_and_the_peers_are_recorded_in_one_group(bench):
    result = bench("good", "--full")
    runs = {run["implementation"]: run for run in index("runs")}
    assert {name: (run["rank"], run["latencyNs"], run["status"]) for name, run in runs.items()} == {
        "ridgeline": (1, 5000, "passed"),
        "quick": (2, 20000, "passed"),
        "slow": (3, 40000, "passed"),
        "cheat": (None, None, "incorrect_numerical"),
        "broken": (None, None, "runtime_error"),
    }
    ours = index("show", runs["ridgeline"]["digest"])
    assert f"ridgeline {ours['digest'][7:19]}" in result.stderr
    assert ours["score"]["solScore"] == pytest.approx(saved()["summaries"]["good"]["score"], abs=1e-6)
    assert [(case["name"], case["samples"]) for case in ours["cases"]] == [("small", 3), ("large", 3)]
    assert (ours["confidence95"], ours["evidence"]) == (None, "verified")
    cases = index("compare", ours["digest"], runs["quick"]["digest"])["cases"]
    assert [case["ratios"][1] for case in cases] == [2, 8]


def test_slower_peers_set_no_records(bench):
    bench("good")
    with store.reading() as db:
        events = groups.history(db, index("runs", "implementation:ridgeline")[0]["group"])["events"]
    assert [event["run"]["implementation"] for event in events] == ["ridgeline", "quick"]


def test_reruns_share_a_group_but_other_cases_or_threads_do_not(bench, monkeypatch):
    def group(*args):
        bench("good", *args)
        return index("runs", "language:numba", "--sort", "newest")[0]["comparisonKey"]

    keys = [group("--full"), group("--full", "--peer", "slow"), group("--case", "small")]
    threads = torch.get_num_threads()
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads + 1)
    assert keys[0] == keys[1]
    assert len({*keys, group("--full")}) == 3


def test_an_interrupted_run_records_its_finished_cases(bench):
    bench("cut")
    assert {run["workload"] for run in index("runs")} == {"suite of 1 case (custom)"}


def test_records_name_no_host_user_path_or_secret(bench, monkeypatch, tmp_path):
    monkeypatch.setenv("API_TOKEN", "hunter2")
    monkeypatch.setenv("USER", "someone")
    monkeypatch.setattr(platform, "node", lambda: "somewhere")
    monkeypatch.setattr(socket, "gethostname", lambda: "somewhere")
    bench("good", "bad")
    CliRunner().invoke(app, ["index", "export", "-o", "all.jsonl"])
    text = Path("all.jsonl").read_text()
    assert '"runtime_error"' in text
    private = [
        "hunter2",
        "someone",
        "somewhere",
        "/here",
        str(tmp_path),
        str(Path(ridgeline.__file__).parent),
    ]
    assert [word for word in private if word in text] == []


def test_no_record_needs_none_of_the_indexs_libraries(bench, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("ridgeline.index")]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setitem(sys.modules, "ridgeline.index", None)
    assert bench("good", "--no-record").exit_code == 0
    assert not Path("index.db").exists()
    assert "pass --no-record" in bench("good").stderr
