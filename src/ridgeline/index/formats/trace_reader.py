"""Reads SOL-ExecBench's and flashinfer-bench's trace lines: a run per line."""

import math
from datetime import UTC, datetime
from decimal import ROUND_HALF_UP, Decimal
from typing import Any

from .. import builders, sol
from ..bundle import Bundle
from ..digests import Json, digest, timestamp
from ..documents import located
from ..validation import Shape, integer, loose, number, table, text

SOURCE = "sol-execbench-trace"

_PERFORMANCE = loose(
    {
        "latency_ms": number(ge=0, le=1e9),
        "reference_latency_ms?": number() | None,
        "speedup_factor?": number() | None,
    }
)
_TOLERANCE = loose(
    {
        "max_atol?": number(ge=0),
        "max_rtol?": number(ge=0),
        "required_matched_ratio?": number(ge=0, le=1),
        "max_error_cap?": number() | None,
        "allow_negative_inf?": bool,
    }
)
_WORKLOAD = {"axes": table(text(), integer()), "inputs?": table(text(), table(str, Any))}
_EVALUATION = {
    "status": text(),
    "timestamp": text(100),
    "environment": loose({"hardware": text(200), "libs?": table(text(), text(100) | None)}),
    "correctness?": table(str, Any) | None,
    "performance?": _PERFORMANCE | None,
}
_TRACE = Shape(
    loose(
        {
            "definition": text(200),
            "solution?": text(200) | None,
            "workload": loose({**_WORKLOAD, "uuid?": text(500), "tolerance?": _TOLERANCE | None}),
            "evaluation?": loose(_EVALUATION) | None,
        }
    )
)


def add_trace(bundle: Bundle, value: Json) -> None:
    """A trace names its definition and solution without holding them, so it ranks only among traces.

    Its log is left out: logs hold paths and user names.
    """
    trace = _TRACE(value)
    if not trace.get("evaluation"):
        bundle.skipped["workloads without a result"] += 1
        return
    evaluation, name = trace["evaluation"], trace["definition"]
    if evaluation["status"] not in sol.STATUSES:
        choices = ", ".join(sol.STATUSES)
        raise ValueError(f"evaluation.status: should be one of {choices}, got {evaluation['status']!r:.80}")
    operation = bundle.once(_add_operation, name, list(trace["workload"]["axes"]))
    solution = trace.get("solution") or "unnamed solution"
    spec: Json = {
        "implementationDigest": bundle.once(_add_implementation, solution, operation),
        "workloadDigest": bundle.once(_add_workload, name, trace["workload"], operation),
        "protocolDigest": bundle.once(_add_protocol),
        "environmentDigest": bundle.once(_add_environment, evaluation["environment"]),
        "status": sol.STATUSES[evaluation["status"]],
        "observedAt": _observed(evaluation["timestamp"]),
        "sourceNative": {"source": SOURCE, "benchmark": name},
    }
    if "uuid" in trace["workload"]:
        spec["sourceNative"]["externalId"] = trace["workload"]["uuid"]
    if errors := evaluation.get("correctness"):
        columns = {"maximumAbsoluteError": "max_absolute_error", "maximumRelativeError": "max_relative_error"}
        spec["correctness"] = {"comparator": "sol_execbench_eval", **_finite(errors, columns)}
    if _time_is_meaningless(evaluation):
        spec["status"] = "incomplete_evidence" if spec["status"] == "passed" else spec["status"]
    elif spec["status"] == "passed":
        if not (performance := evaluation.get("performance")):
            raise ValueError("evaluation.performance: missing from a trace that passed")
        latency = (Decimal(str(performance["latency_ms"])) * 10**6).to_integral_value(ROUND_HALF_UP)
        spec["timing"] = {"primaryStatistic": "median", "latencyNs": {"median": int(latency)}}
        spec["sourceNative"]["metrics"] = {key: figure for key, figure in performance.items() if figure}
    bundle.new("BenchmarkRun", sol.metadata(f"{solution} · {name}"), spec)


def _time_is_meaningless(evaluation: Json) -> bool:
    """`ridgeline eval` marks times from Triton's interpreter, and those far under the hardware's limit.

    A time of 0 is the format's default, not a measurement.
    """
    if (evaluation.get("performance") or {}).get("latency_ms") == 0:
        return True
    extra = (evaluation.get("correctness") or {}).get("extra")
    flagged = isinstance(extra, dict) and bool(extra.get("interpreted") or extra.get("under_limit"))
    return flagged or "interpreter" in evaluation["environment"]["hardware"].lower()


def _finite(values: Json, columns: dict[str, str]) -> Json:
    """Those of the columns that hold real figures; errors may also be NaN, infinite or spelt as text."""
    found: Json = {key: values.get(column) for key, column in columns.items()}
    return {key: item for key, item in found.items() if type(item) in (int, float) and 0 <= item < math.inf}


def _observed(spelling: str) -> str:
    with located("evaluation.timestamp"):
        moment = datetime.fromisoformat(spelling)
        if not 1 < moment.year < 9999:
            raise ValueError(f"no such time as {spelling!r}")
    # Not local time: the same file must give the same digest everywhere.
    return timestamp(moment if moment.tzinfo else moment.replace(tzinfo=UTC))


def _add_operation(bundle: Bundle, name: str, axes: list[str]) -> str:
    definition = {"name": name, "axes": {axis: {"type": "var"} for axis in axes}}
    return sol.add_operation(bundle, definition, expression=f"The definition named {name}.")


def _add_workload(bundle: Bundle, name: str, workload: Json, operation: str) -> str:
    tolerance = workload.get("tolerance") or {}
    limits = {
        "maxAbsoluteError": "max_atol",
        "maxRelativeError": "max_rtol",
        "requiredMatchedRatio": "required_matched_ratio",
    }
    spec = {
        "operationSpecDigest": operation,
        "axes": sol.axis_values(workload["axes"]),
        "tensors": {},  # their shapes are in the definition
        "correctness": {"comparator": "sol_execbench_eval", **_finite(tolerance, limits)},
    }
    given = {key: item for key, item in workload.get("inputs", {}).items() if item.get("type") != "random"}
    given |= {
        f"tolerance.{key}": item for key, item in tolerance.items() if item and key not in limits.values()
    }
    if given:  # the format has no place for these, yet other scalars, files or caps make another workload
        with located("workload.inputs"):
            spec["scalars"] = {"inputs_hash": {"dtype": "int64", "value": int(digest(given)[7:19], 16)}}
    return bundle.new("WorkloadCase", sol.metadata(name), spec)


def _add_implementation(bundle: Bundle, name: str, operation: str) -> str:
    return builders.add_implementation(bundle, name, operation, {"language": "unknown", "symbol": name})


def _add_protocol(bundle: Bundle) -> str:
    return builders.add_protocol(
        bundle,
        harness={"name": "SOL-ExecBench trace"},
        measurement={"timer": "harness_reported", "primaryStatistic": "median"},
        family="sol_execbench_trace",
        notes="As a trace file reports it. A trace names neither its harness nor its settings.",
    )


def _add_environment(bundle: Bundle, environment: Json) -> str:
    hardware = {"product": environment["hardware"].replace("_", " "), "architecture": "unknown"}
    libraries = {sol.token(name): version for name, version in environment.get("libs", {}).items() if version}
    return builders.add_environment(bundle, hardware, libraries)
