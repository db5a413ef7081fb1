"""`ranking-v1`: who is ranked, in what order, on what evidence, and who held the record."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from operator import attrgetter

from .schema import Db, checked

POLICY = "ranking-v1"
EVIDENCE = ("reported", "reproducible", "verified", "replicated")  # weakest first
RERUN_AGREEMENT = 0.05


@dataclass(slots=True)
class Ranked:
    uid: str
    value: float
    low: float | None = None
    high: float | None = None
    observed: str = ""
    evidence: str = "reported"
    exclusions: list[str] = field(default_factory=list)


def tie_sets(entries: Iterable[Ranked], *, intervals: bool) -> list[list[Ranked]]:
    """Sets of runs that share a rank, best first. With `intervals`, runs tie if all of theirs overlap."""
    sets: list[list[Ranked]] = []
    highest_low, lowest_high = math.inf, -math.inf
    for _, block in groupby(sorted(entries, key=attrgetter("value")), attrgetter("value")):
        equals = list(block)
        low = max(math.inf if entry.low is None else entry.low for entry in equals)
        high = min(-math.inf if entry.high is None else entry.high for entry in equals)
        if intervals and low <= lowest_high and high >= highest_low:
            sets[-1] += equals
            highest_low, lowest_high = max(highest_low, low), min(lowest_high, high)
        else:
            sets.append(equals)
            highest_low, lowest_high = low, high
    for tied in sets:
        tied.sort(key=attrgetter("uid"))
        tied.sort(key=lambda entry: (EVIDENCE.index(entry.evidence), entry.observed), reverse=True)
    return sets


def record_holders(entries: Iterable[Ranked]) -> list[Ranked]:
    holders: list[Ranked] = []
    for entry in sorted(entries, key=attrgetter("observed", "uid")):
        if not holders or entry.value < holders[-1].value:
            holders.append(entry)
    return holders


def evidence_level(*, measured_here: bool, documented: bool, reruns: int = 0) -> str:
    """`reruns` counts the measurements made here that confirm an imported run. No file can supply them."""
    if reruns >= 2:
        return "replicated"
    if measured_here or reruns:
        return "verified"
    return "reproducible" if documented else "reported"


def _agreeing(measured: Sequence[float], value: float) -> int:
    margin = abs(value) * RERUN_AGREEMENT
    return bisect_right(measured, value + margin) - bisect_left(measured, value - margin)


# The last columns of `runs`, before its checksum.
_STANDING = ("evidence", "exclusions", "profile", "rank", "position", "record")


def rerank(db: Db, group: str) -> None:
    """Bring a group's stored standings up to date."""
    rows = list(map(checked, db.execute("SELECT * FROM runs WHERE grp = ?", [group])))
    corrections = map(checked, db.execute("SELECT * FROM corrections WHERE grp = ?", [group]))
    corrected = {(correction["run"], correction["action"]) for correction in corrections}
    entries: list[Ranked] = []
    measured: dict[str, list[float]] = defaultdict(list)
    for row in rows:
        reasons = {
            "UNPUBLISHED": row["published"] is None,
            f"STATUS_{row['status'].upper()}": row["status"] != "passed",
            "RETRACTED": (row["digest"], "retract") in corrected,
            "SUPERSEDED": (row["digest"], "supersede") in corrected,
            "MISSING_PRIMARY_METRIC": row["value"] is None,
        }
        entry = Ranked(row["uid"], row["value"], row["low"], row["high"], row["observed"])
        entry.exclusions = [reason for reason, applies in reasons.items() if applies]
        entries.append(entry)
        if row["measured_here"] and not entry.exclusions:
            measured[row["implementation"]].append(entry.value)
    for values in measured.values():
        values.sort()

    native = False
    for row, entry in zip(rows, entries, strict=True):
        confirmable = not row["measured_here"] and not entry.exclusions
        reruns = _agreeing(measured.get(row["implementation"], ()), entry.value) if confirmable else 0
        entry.evidence = evidence_level(
            measured_here=row["measured_here"], documented=row["documented"], reruns=reruns
        )
        native = native or bool(row["native"] and not entry.exclusions)

    eligible = [entry for entry in entries if not entry.exclusions]
    sets = tie_sets(eligible, intervals=not native)
    ranks = {entry.uid: rank for rank, tied in enumerate(sets, 1) for entry in tied}
    excluded = sorted((entry.observed, entry.uid) for entry in entries if entry.exclusions)
    positions = {uid: position for position, uid in enumerate([*ranks, *(uid for _, uid in excluded)], 1)}
    records = {entry.uid: number for number, entry in enumerate(record_holders(eligible), 1)}

    digests = {row["uid"]: row["digest"] for row in rows}
    leader, runner_up, *_ = *(digests[uid] for uid in islice(ranks, 2)), None, None
    best = min((entry.value for entry in eligible), default=None)
    totals = [group, len(rows), len(eligible), len(records), best, leader, runner_up]
    db.execute("INSERT OR REPLACE INTO boards VALUES (?, ?, ?, ?, ?, ?, ?, NULL)", totals)

    profile = "source_native" if native else "strict_exact"
    update = f"UPDATE runs SET {', '.join(f'{column} = ?' for column in _STANDING)} WHERE id = ?"
    for row, entry in zip(rows, entries, strict=True):
        places = ranks.get(entry.uid), positions[entry.uid], records.get(entry.uid)
        standing = (entry.evidence, " ".join(entry.exclusions), profile, *places)
        if standing != row[-len(_STANDING) - 1 : -1]:
            db.execute(update, [*standing, row["id"]])
        if entry.evidence != row["evidence"]:
            terms = (f":trust:{level}" for level in (row["evidence"], entry.evidence))
            db.execute("UPDATE search SET terms = replace(terms, ?, ?) WHERE rowid = ?", [*terms, row["id"]])
