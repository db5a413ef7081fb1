"""Builds the records of a measurement made here: one run for each contender over a list of cases."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from statistics import geometric_mean, median

from .bundle import SAMPLES_FORMAT, Bundle
from .digests import Json, timestamp

SOURCE = "ridgeline"
STATISTIC = "geomean"  # of each case's median


@dataclass
class CaseOutcome:
    id: str
    name: str
    axes: dict[str, int]
    status: str
    samples_ns: list[int] = field(default_factory=list)
    limit_ns: int | None = None


def median_interval(samples: Sequence[int]) -> tuple[int, int] | None:
    """The order statistics that hold the true median with at least 95% confidence. It takes six samples."""
    count, ordered = len(samples), sorted(samples)
    below, ways, tail = 0, 1, 1  # tail / 2**count is the chance of at most `below` samples under the median
    while 40 * tail <= 1 << count:
        below += 1
        ways = ways * (count - below + 1) // below
        tail += ways
    return (ordered[below - 1], ordered[count - below]) if below else None


def latency(cases: Sequence[Sequence[int]]) -> Json:
    """The geometric mean of the cases' medians and, if each has an interval, theirs combined.

    Cases are sampled independently, so each side's log distances from the medians add in quadrature.
    """
    medians = [median(samples) for samples in cases]
    centre = geometric_mean(medians)
    result: Json = {"mean": round(centre)}
    intervals = [interval for samples in cases if (interval := median_interval(samples))]
    if len(intervals) == len(cases):
        down, up = (
            math.hypot(
                *(math.log(ends[side] / middle) for ends, middle in zip(intervals, medians, strict=True))
            )
            for side in (0, 1)
        )
        ends = centre / math.exp(down / len(cases)), centre * math.exp(up / len(cases))
        result["confidence95"] = [round(end) for end in ends]
    return result


def add_suite(
    bundle: Bundle, metadata: Json, operation: str, cases: Sequence[CaseOutcome], correctness: Json
) -> str:
    spec = {
        "operationSpecDigest": operation,
        "cases": [{"externalId": case.id, "axes": case.axes} for case in cases],
        "correctness": correctness,
        "aggregation": {"metric": "latency", "statistic": STATISTIC},
    }
    return bundle.new("WorkloadSuite", metadata, spec)


def add_run(bundle: Bundle, metadata: Json, spec: Json, cases: Sequence[CaseOutcome], figures: Json) -> str:
    """`spec` has the digests of the implementation, workload, protocol and environment.

    The run gets a time, and keeps its `figures`, only if every case passed.
    """
    rows = []
    for case in cases:
        row = {"id": case.id, "name": case.name[:200], "axes": case.axes, "status": case.status}
        optional = {
            "medianNs": round(median(case.samples_ns)) if case.samples_ns else None,
            "confidence95": list(median_interval(case.samples_ns) or ()),
            "limitNs": case.limit_ns,
        }
        rows.append(
            row | {key: item for key, item in optional.items() if item} | {"samplesNs": case.samples_ns}
        )
    samples = bundle.add_samples({"format": SAMPLES_FORMAT, "cases": rows})

    # A wrong answer says more than a case that wasn't attempted, and a cheat more than either.
    failures = [case.status for case in cases if case.status != "passed"]
    failures.sort(key=lambda status: {"suspected_reward_hack": 0, "incomplete_evidence": 2}.get(status, 1))
    status = failures[0] if failures else "passed"
    if status == "passed" and not all(case.samples_ns for case in cases):
        status = "incomplete_evidence"
    # A millisecond apart, so that the record history takes a bundle's runs in the order given.
    observed = datetime.fromisoformat(bundle.created) + timedelta(milliseconds=len(bundle.runs))
    spec = spec | {
        "status": status,
        "observedAt": timestamp(observed),
        "evidence": {"rawSamples": {"uri": f"ridgeline:artifacts/{samples}", "digest": samples}},
    }
    if status == "passed":
        spec["timing"] = {
            "primaryStatistic": STATISTIC,
            "latencyNs": latency([case.samples_ns for case in cases]),
            "samples": sum(len(case.samples_ns) for case in cases),
        }
        # Not `sourceNative`, which would stop overlapping intervals from tying.
        if measurements := [_measurement(*figure) for figure in figures.items() if figure[1] is not None]:
            spec["measurements"] = measurements
    run = bundle.new("BenchmarkRun", metadata, spec)
    bundle.sources[SOURCE] = {"name": "Ridgeline", "kind": "benchmark"}
    bundle.runs[run].source = SOURCE
    return run


def _measurement(metric: str, value: float) -> Json:
    unit, statistic = {"sol_score": ("ratio", "mean"), "avg_speedup": ("ratio", STATISTIC)}.get(
        metric, ("cases", "count")
    )
    return {"metric": metric, "unit": unit, "statistic": statistic, "value": round(value, 6)}
