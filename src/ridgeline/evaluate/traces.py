"""Writes outcomes as SOL-ExecBench's trace lines, and as records of the index."""

import json
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

from ..measure import recording
from .job import Job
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


def trace_line(job: Job, outcome: Outcome) -> str:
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


def record(job: Job, outcomes: list[Outcome], db: Path | None) -> list[str]:
    """Returns the runs' digests. Outcomes from different hardware are separate runs."""
    digests = []
    for machine in {outcome.machine.hardware: outcome.machine for outcome in outcomes}.values():
        here = [outcome for outcome in outcomes if outcome.machine.hardware == machine.hardware]
        cases = [
            recording.Evaluated(
                job.workloads[outcome.index].model_dump(),
                outcome.status,
                outcome.samples_us if outcome.is_timed else [],
                outcome.reference_samples_us,
                outcome.errors.max_absolute_error if outcome.errors else None,
                outcome.errors.max_relative_error if outcome.errors else None,
                outcome.limit_us,
            )
            for outcome in here
        ]
        digests += recording.record_evaluation(
            job.definition.model_dump(),
            job.solution.model_dump(),
            cases,
            machine=machine.record,
            timer=timer(here[0]),
            config=job.config.model_dump(),
            official=job.options.official,
            interpreted=here[0].interpreted,
            warning=machine.warning,
            db=db,
        )
    return digests
