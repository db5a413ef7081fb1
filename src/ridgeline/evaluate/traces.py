"""Writes outcomes as SOL-ExecBench's trace lines."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from statistics import median
from typing import Any

from .job import EvalJob
from .messages import Errors, Outcome

TIMERS = {
    "cpu": "wall clock, new inputs for each call, median",
    "cuda": "CUPTI span of an eager call, L2 flushed, new inputs for each call, median",
}


def hardware(outcome: Outcome) -> str:
    return (
        f"Triton interpreter on {outcome.machine.hardware}"
        if outcome.interpreted
        else outcome.machine.hardware
    )


def timer(outcome: Outcome) -> str:
    return TIMERS[outcome.machine.device.partition(":")[0]]


def speedup(outcome: Outcome) -> float | None:
    if not (outcome.is_timed and outcome.reference_samples_us):
        return None
    return median(outcome.reference_samples_us) / median(outcome.samples_us)


def trace_line(job: EvalJob, outcome: Outcome) -> str:
    correctness: dict[str, Any] | None = None
    performance = None
    if outcome.status in ("PASSED", "INCORRECT_NUMERICAL"):
        flags = {flag: True for flag in ("interpreted", "under_limit") if getattr(outcome, flag)}
        correctness = asdict(outcome.errors or Errors()) | {"extra": flags or None}
    if outcome.status == "PASSED":
        performance = {
            "latency_ms": median(outcome.samples_us) / 1e3,
            "reference_latency_ms": median(outcome.reference_samples_us or [0.0]) / 1e3,
            "speedup_factor": speedup(outcome) or 0.0,
        }
    evaluation = {
        "status": outcome.status,
        "environment": {"hardware": hardware(outcome), "libs": outcome.machine.libs},
        "timestamp": outcome.timestamp,
        "log": outcome.log,
        "correctness": correctness,
        "performance": performance,
    }
    trace = {
        "definition": job.definition.name,
        "solution": job.solution.name,
        "workload": job.workloads[outcome.index].model_dump(),
        "evaluation": evaluation,
    }
    return json.dumps(trace, allow_nan=False)


def workload_name(axes: Mapping[str, int], uuid: str) -> str:
    return " ".join(f"{axis}={size}" for axis, size in axes.items()) or uuid
