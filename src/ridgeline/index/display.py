"""Figures and verdicts in words, the same in a terminal and in a browser."""

from collections.abc import Iterator, Sequence
from decimal import ROUND_HALF_UP, Decimal
from typing import Any

from .digests import timestamp
from .lookup import PRINTED_DIGITS
from .views import AuditEntry, Details, NearMatch, Obstacle, Run, Score, latency_ns

EVIDENCE = {
    "reported": "Its source states this result; nothing here has checked it.",
    "reproducible": "Its code is identified, and it has logs or raw samples.",
    "verified": "This index measured it, or confirmed it with a rerun.",
    "replicated": "This index confirmed it with two or more reruns.",
}
PROFILES = {"source_native": "source-native comparison", "strict_exact": "strict comparison"}


def duration(ns: float | None) -> str:
    if ns is None:
        return "–"
    scale, unit = next((pair for pair in ((9, "s"), (6, "ms"), (3, "µs")) if ns >= 10 ** pair[0]), (0, "ns"))
    value = Decimal(str(ns)).scaleb(-scale)
    places = 0 if not scale else 2 if value < 10 else 1
    return f"{value.scaleb(places).to_integral_value(ROUND_HALF_UP).scaleb(-places):.{places}f} {unit}"


def measure(metric: str, value: float | None) -> str:
    """A value of a primary measurement such as `latency:mean:ns`."""
    if value is None or latency_ns(metric, value) is not None:
        return duration(latency_ns(metric, value))
    return f"{value:.6g} {metric.rpartition(':')[2]}"


def result(run: Run) -> str:
    return measure(run["metric"], run["value"])


def statistic(run: Run) -> str:
    if run["metric"] == "none":
        return ""
    metric, name, _ = run["metric"].split(":")
    return name if metric == "latency" else f"{name} {metric}".replace("_", " ")


def interval(ends: list[int] | None) -> str:
    return " – ".join(map(duration, ends)) if ends else ""


def times(ratio: float | None) -> str:
    return "–" if ratio is None else f"{ratio:.2f}×"


def short(digest: str) -> str:
    return digest.removeprefix("sha256:")[:PRINTED_DIGITS]


def exclusions(run: Run) -> str:
    """Why it is unranked. That a failed run has no time goes without saying."""
    reasons = [each for each in run["exclusions"] if each != "MISSING_PRIMARY_METRIC"] or run["exclusions"]
    return ", ".join(reason.removeprefix("STATUS_").replace("_", " ").lower() for reason in reasons)


def observed(runs: Sequence[Run]) -> list[str]:
    """Dates, with the time of day (UTC) if one implementation has several runs on a day."""
    days = {(run["implementation"], run["observedAt"][:10]) for run in runs}
    if len(days) == len(runs):
        return [run["observedAt"][:10] for run in runs]
    this_year = timestamp()[:5]  # left out, so that a row fits 80 columns
    return [run["observedAt"][:16].removeprefix(this_year).replace("T", " ") for run in runs]


def near_result(near: NearMatch) -> str:
    """For a suite, the times of its cases with the shape asked for. Otherwise the run's own result."""
    timed = [f"{duration(case['medianNs'])} ({case['name']})" for case in near["cases"] if case["medianNs"]]
    whole = result(near["run"]) + " (whole suite)" * bool(near["cases"] and near["run"]["value"])
    return ", ".join(timed) or whole


def suites_hint(query: str) -> str:
    return f"A suite never matches a shape exactly. To list those that include it, search for: {query}"


def standing(run: Details) -> str:
    place = f"Rank {run['rank']} in its comparison group" if run["rank"] else f"Not ranked: {exclusions(run)}"
    return (
        f"{place} · {PROFILES[run['profile']]} · observed {run['observedAt'][:10]}"
        + " (stale)" * run["stale"]
    )


def standing_at_source(run: Details) -> str:
    """A saved page comes without its rivals, so its rank here may flatter it."""
    rank = run["savedPage"].get("rank")
    return f"Its saved page gave rank {rank}, among runs that this index may lack." if rank else ""


def score(figures: Score) -> str:
    parts = []
    if figures["solScore"] is not None:
        parts.append(f"SOL {figures['solScore']:.4f}")
    if figures["speedup"] is not None:
        parts.append(f"{times(figures['speedup'])} {figures['baseline']}")
    if figures["casesFaster"] is not None and figures["cases"]:
        parts.append(f"{figures['casesFaster']:g}/{figures['cases']:g} cases faster")
    return " · ".join(parts)


def counted(count: int, noun: str) -> str:
    """`noun` is plural, or starts with a plural."""
    head, of, rest = noun.partition(" of ") if " of " in noun else noun.partition(" without ")
    return f"{count:,} {head.removesuffix('s') if count == 1 else head}{of}{rest}"


def flattened(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """A manifest's leaves as (dotted path, text)."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flattened(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            yield from flattened(item, f"{path}[{index}]")
    elif isinstance(value, bool):
        yield path, "yes" if value else "no"
    else:
        yield path, ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def correction(entry: AuditEntry, digest: str) -> str:
    """What happened to the run with this digest."""
    if entry["action"] == "retract":
        what = "Retracted"
    elif entry["run"] == digest:
        what = f"Superseded by {short(entry['successor'])}" if entry["successor"] else "Superseded"
    else:
        what = f"Supersedes {short(entry['run'])}"
    return f"{what} on {entry['at'][:10]} ({entry['actor']})"


def obstacle(found: Obstacle) -> str:
    if found["what"] == "eligibility":
        return f"Run {found['detail']}"
    return f"The {found['what']} differs: {found['detail']}"


def printable(text: str) -> str:
    """With control characters spelt out, other than line breaks."""
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() or character == "\n" else ascii(character)[1:-1]
        for character in text
    )
