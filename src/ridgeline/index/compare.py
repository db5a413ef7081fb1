"""Compares runs with the first of them, or names what keeps them apart."""

from collections.abc import Sequence
from fractions import Fraction

from . import details, display, views
from .digests import Json
from .lookup import find_run, related
from .schema import Db

MAX_RUNS = 8


def compare(db: Db, names: Sequence[str]) -> views.Comparison:
    """A ratio is a run's value over the first run's, so above 1 is slower."""
    if not 2 <= len(names) <= MAX_RUNS:
        raise ValueError(f"compare takes 2 to {MAX_RUNS} runs, got {len(names)}")
    runs = list(views.runs(db, [find_run(db, name)["id"] for name in names]))
    parts = [related(db, run["digest"]) for run in runs]
    obstacle = _difference(runs, parts)
    cases = [] if obstacle else _cases(db, runs, parts)
    if not obstacle and (excluded := next((run for run in runs if run["rank"] is None), None)):
        detail = f"{display.short(excluded['digest'])} is not ranked ({display.exclusions(excluded)})"
        obstacle = {"what": "eligibility", "detail": detail}
    ratios = [None if obstacle else views.ratio(run["value"], runs[0]["value"]) for run in runs]
    return {"comparable": not obstacle, "obstacle": obstacle, "runs": runs, "ratios": ratios, "cases": cases}


def slower_than(comparison: views.Comparison, percent: float) -> list[views.Run]:
    """Those of comparable runs that are more than this much slower than the first."""
    values = [Fraction(str(run["value"])) for run in comparison["runs"]]
    limit = values[0] + abs(values[0]) * Fraction(str(percent)) / 100
    return [run for run, value in zip(comparison["runs"], values, strict=True) if value > limit]


def _difference(runs: list[views.Run], parts: list[dict[str, Json]]) -> views.Obstacle | None:
    # The format also lists the correctness policy. It is part of the workload, which would differ first.
    for what in ("operation", "workload", "protocol", "environment", "metric"):
        identities = [_identity(what, run, part) for run, part in zip(runs, parts, strict=True)]
        known = [index for index, identity in enumerate(identities) if identity]
        other = next((index for index in known if identities[index] != identities[known[0]]), None)
        if other is not None:
            pair = known[0], other
            detail = _detail(what, [runs[index] for index in pair], [parts[index] for index in pair])
            if len(runs) > 2:
                detail += f" ({' against '.join(display.short(runs[index]['digest']) for index in pair)})"
            return {"what": what, "detail": detail}
    return None


def _identity(what: str, run: views.Run, parts: dict[str, Json]) -> str | None:
    """The run's `what`, to compare. None if unknown, as for a saved page's operation."""
    if what == "operation":
        return parts["workload"]["spec"]["operationSpecDigest"] if "workload" in parts else None
    if what == "metric":
        return None if run["metric"] == "none" else run["metric"]
    return parts["run"]["spec"][f"{what}Digest"]


def _detail(what: str, runs: list[views.Run], parts: list[dict[str, Json]]) -> str:
    if what == "metric":
        return " against ".join(run["metric"] for run in runs)
    if what in ("operation", "workload"):
        labels = [run["operation"] + f", {run['workload']}" * (what == "workload") for run in runs]
        if labels[0] != labels[1]:
            return " against ".join(labels)
    if all(what in part for part in parts):
        first, second = (dict(display.flattened(part[what]["spec"])) for part in parts)
        for path in first | second:
            if first.get(path) != second.get(path):
                return f"{path} is {first.get(path, 'unset')} against {second.get(path, 'unset')}"
    return " against ".join(
        display.short(_identity(what, *pair) or "") for pair in zip(runs, parts, strict=True)
    )


def _cases(db: Db, runs: list[views.Run], parts: list[dict[str, Json]]) -> list[views.CaseRatios]:
    """Empty for a suite whose runs came without their samples."""
    rows: list[tuple[str, list[float | None]]] = []
    if parts[0].get("workload", {}).get("kind") == "WorkloadCase":
        rows.append((runs[0]["workload"], [run["latencyNs"] for run in runs]))
    for same in zip(*(details.cases(db, part) for part in parts), strict=True):
        rows.append((same[0]["name"], [case["medianNs"] for case in same]))
    return [
        {"name": name, "latenciesNs": values, "ratios": [views.ratio(value, values[0]) for value in values]}
        for name, values in rows
        if any(value is not None for value in values)
    ]
