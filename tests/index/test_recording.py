"""Records of our own measurements. `ridgeline bench`'s are tested with it, in tests/bench."""

import copy
import math
import random

import pytest
import torch

from index.made_up import lines, manifests_in, needs_records, schemas, trace
from ridgeline.bench.reports import suite_records
from ridgeline.bench.results import BenchRun, CaseResult
from ridgeline.bench.suites import SUITES
from ridgeline.evaluate import eval_records
from ridgeline.index.measured import latency, median_interval
from ridgeline.measure import recording
from ridgeline.measure.figures import Limits, Timing

DEFINITION = {
    "name": "Scale ×2",
    "op_type": None,
    "axes": {
        "N": {"type": "var"},
        "n": {"type": "const", "value": 4},
        "half": {"type": "expr", "expression": "N // 2"},
        "square": {"type": "expr", "expression": "N ** 2"},
    },
    "inputs": {
        "X": {"shape": ["N", "n", "3"], "dtype": "bfloat16"},
        "by": {"shape": None, "dtype": "float32"},
    },
    "outputs": {"y": {"shape": [], "dtype": "bfloat16"}},
    "reference": "def run(X, by):\n    return X.sum() * by\n",
}
SOLUTION = {
    "name": "mine",
    "author": "someone",
    "sources": [{"path": "someone/main.py", "content": "def run(X, by): ..."}],
    "spec": {"languages": ["triton"], "entry_point": "someone/main.py::run"},
}
CONFIG = {"warmup_runs": 0, "iterations": 7, "lock_clocks": False, "benchmark_reference": True, "seed": 200}
MACHINE = recording.machine(torch.device("cpu"))


def case(size, us, status="PASSED", **workload):
    workload = {
        "uuid": f"w{size}",
        "axes": {"N": size},
        "inputs": {},
        "tolerance": {"max_atol": 0.01},
        **workload,
    }
    return eval_records.Evaluated(
        workload, status, [us] * 7 if us else [], [8.0] * 7, 0.5, math.inf, limit_us=1
    )


CASES = [case(1, 2.0), case(64, 8.0)]


def evaluate(index, cases=CASES, definition=DEFINITION, **changes):
    options = {"machine": MACHINE, "timer": "wall clock", "config": CONFIG, "db": index.db} | changes
    return eval_records.record_evaluation(definition, SOLUTION, cases, **options)


def test_an_evaluation_ranks_beside_its_reference(index, other):
    ours, reference = evaluate(index)
    run = index.json("show", ours)
    assert (run["rank"], run["latencyNs"], run["confidence95"]) == (1, 4000, [4000, 4000])
    assert run["score"] == pytest.approx(
        {"solScore": (7 / 8 + 0.5) / 2, "speedup": 2, "baseline": "reference", "casesFaster": 1, "cases": 2}
    )
    assert "someone" not in str(index.export())
    other.add(lines(index.export()))
    assert (run["evidence"], other.runs()[ours]["evidence"]) == ("verified", "reproducible")
    for each in (index, other):
        cases = each.json("compare", reference, ours)["cases"]
        assert [(row["name"], row["ratios"]) for row in cases] == [("N=1", [1, 0.25]), ("N=64", [1, 1])]


def test_tampered_samples_are_refused(index, other):
    evaluate(index)
    assert "digest mismatch" in other.refuses(lines(index.export()).replace("[2000, ", "[1, "))


def test_what_makes_another_group(index):
    threads = copy.deepcopy(MACHINE)
    threads["hardware"]["count"] += 1
    base = evaluate(index)[0]
    for what, changes in [
        (None, {"cases": CASES[::-1]}),
        ("operation", {"definition": DEFINITION | {"reference": "def run(X, by): return by"}}),
        ("workload", {"cases": CASES[:1]}),
        ("workload", {"cases": [CASES[0], case(64, 8.0, tolerance={"max_atol": 9})]}),
        ("workload", {"official": True}),
        ("protocol", {"config": CONFIG | {"iterations": 8}}),
        ("environment", {"machine": threads}),
    ]:
        obstacle = index.json("compare", base, evaluate(index, **changes)[0])["obstacle"]
        assert (obstacle and obstacle["what"]) == what


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"interpreted": True}, "incomplete_evidence"),
        ({"cases": [CASES[0], case(64, None)]}, "incomplete_evidence"),
        ({"cases": [case(1, None, "TIMEOUT"), case(64, 1.0, "REWARD_HACK")]}, "suspected_reward_hack"),
    ],
)
def test_a_run_without_every_time_has_none(index, changes, status):
    run = index.json("show", evaluate(index, **changes)[0])
    assert (run["status"], run["rank"], run["latencyNs"]) == (status, None, None)


def test_a_suite_answers_a_shape_only_as_a_near_match(index):
    record_suites(index, ["routing"])
    result = index("runs", "implementation:ridgeline", "tokens=2048", "--json")
    assert result.stdout == "[]\n"
    wider = result.stderr.partition("search for: ")[2]
    assert wider == "implementation:ridgeline case:tokens=2048\n"
    assert [run["implementation"] for run in index.runs(wider).values()] == ["ridgeline"]
    assert (index("runs", "case:tokens=2049", "--json").output, len(index.runs())) == ("[]\n", 2)


def test_a_near_match_gives_the_time_of_the_case_asked_for(index):
    evaluate(index, [case(1, 2.0, axes={"N": 1, "k": 5}), case(64, 32.0, axes={"N": 64, "k": 6})])
    [axis] = index.json("show", next(iter(index.runs("mine"))))["cases"][1]["axes"].keys() - {"k"}
    output = index("runs", "mine", f"{axis}=64").stdout
    assert f"{axis}=64 is 1 of this suite's cases" in output
    assert ("32.0 µs (N=64 k=6)" in output, "8.00 µs" in output) == (True, False)
    assert "is spread over this suite's cases" in index("runs", "mine", f"{axis}=64", "k=5").stdout
    assert f"{axis}=7: it has 1 64" in index("runs", "mine", f"{axis}=7").stdout


def record_suites(index, names, machine=MACHINE, wide=True):
    for suite in map(SUITES.get, names):
        cases, timing = [*suite.full, *suite.wide] if wide else suite.full, Timing(samples_us=[1.5] * 6)
        results = [CaseResult(suite.name, each.name, 1, 1, 1, 1, timing, {"peer": timing}) for each in cases]
        suite_records.record(
            BenchRun({"timer": "made up"}, Limits(), results), suite, cases, machine, index.db
        )


def test_every_benchmark_case_keeps_its_own_identity(index):
    record_suites(index, SUITES)
    for name, suite in SUITES.items():
        cases = index.json("show", next(iter(index.runs(f"family:{name}"))))["cases"]
        assert len({each["id"] for each in cases}) == len(suite.full) + len(suite.wide)


@needs_records
def test_what_we_write_validates_against_the_published_schemas(index):
    record_suites(index, SUITES)
    evaluate(index), evaluate(index, interpreted=True), index.add(trace())
    written = list(manifests_in(index.export()))
    for manifest in written:
        schemas()[manifest["kind"]].validate(manifest)
    assert {manifest["kind"] for manifest in written} == schemas().keys()


@pytest.mark.parametrize(("count", "ends"), [(5, None), (6, (1, 6)), (10, (2, 9)), (100, (40, 61))])
def test_a_medians_interval_takes_the_tabulated_ranks(count, ends):
    assert median_interval(range(count, 0, -1)) == ends


def test_the_interval_covers_the_true_mean_of_medians():
    rng, covered = random.Random(0), 0
    for _ in range(400):
        cases = [
            [round(middle * rng.lognormvariate(0, 0.3)) for _ in range(17)] for middle in (1e3, 1e4, 1e5)
        ]
        low, high = latency(cases)["confidence95"]
        covered += low <= 1e4 <= high
    assert 0.93 <= covered / 400 <= 0.99
    assert "confidence95" not in latency([[1] * 50, [1] * 5])
