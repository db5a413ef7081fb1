"""A comparison group: its leaderboard and its record history."""

import sqlite3
from itertools import pairwise
from typing import NamedTuple

from . import views
from .headroom import headroom
from .lookup import NotFound, board, find_run, related, select
from .ranking import POLICY
from .schema import Db, checked


def _first(db: Db, name: str) -> sqlite3.Row:
    """The first run listed in the group with this id or comparison key."""
    query = """SELECT * FROM runs WHERE position = 1
               AND grp = coalesce((SELECT grp FROM runs WHERE comparison_key = ?1 LIMIT 1), ?1)"""
    if row := db.execute(query, [name]).fetchone():
        return checked(row)
    raise NotFound(f"no comparison group {name!r:.80} in the index")


def _numbered(db: Db, group: str, column: str, numbers: range) -> list[sqlite3.Row]:
    """The group's runs with these positions, or record numbers. A gap among them means damage."""
    query = f"SELECT * FROM runs WHERE grp = ? AND {column} >= ? AND {column} < ? ORDER BY {column}"
    rows = list(map(checked, db.execute(query, [group, numbers.start, numbers.stop])))
    if [(row["grp"], row[column]) for row in rows] != [(group, number) for number in numbers]:
        raise sqlite3.DatabaseError(f"the group {group} has lost a run")
    return rows


def leaderboard(db: Db, name: str, page: int = 1, size: int = views.PAGE_SIZE) -> views.Leaderboard:
    """Best first, then the excluded runs."""
    row = _first(db, name)
    group = row["grp"]
    totals = board(db, group)
    positions = range(1, totals["total"] + 1)[(page - 1) * size : page * size]
    ids = [member["id"] for member in _numbered(db, group, "position", positions)]
    first, *runs = views.runs(db, [row["id"], *ids])
    parts = related(db, row["digest"])
    best = views.latency_ns(row["metric"], first["value"]) if first["rank"] else None
    return {
        **views.paged(totals["total"], page, size),
        "group": group,
        "comparisonKey": row["comparison_key"],
        "policy": POLICY,
        "profile": row["profile"],
        "ranked": totals["ranked"],
        "first": first,
        "runs": runs,
        "protocol": parts["protocol"],
        "environment": parts["environment"],
        "headroom": headroom(best, parts) if best else None,
    }


class _Event(NamedTuple):
    cause: str
    at: str
    run: sqlite3.Row
    previous: str | None
    improvement: float | None = None


def _time(run: sqlite3.Row) -> str:
    return f"{run['observed'][:23]}Z"


def history(db: Db, name: str, page: int = 1, size: int = views.PAGE_SIZE) -> views.History:
    """Record events, newest first."""
    group = _first(db, name)["grp"]
    records = board(db, group)["records"]
    retractions = [
        _Event("retraction", entry["at"], find_run(db, entry["successor"]), entry["run"])
        for entry in select(db, "corrections", "grp = ?", group)
        if entry["action"] == "retract" and entry["successor"]
    ]
    # Records are numbered in time order, so only a window of them can be on this page.
    start = (page - 1) * size
    passed = max(start - len(retractions), 0)
    low = max(records - start - size, 0)
    holders = _numbered(db, group, "record", range(max(low, 1), records - passed + 1))
    found = [_Event("new_run", _time(first), first, None) for first in holders[:1] if not low]
    for before, holder in pairwise(holders):
        share = views.ratio(holder["value"], before["value"])
        found.append(_Event("new_run", _time(holder), holder, before["digest"], share and 1 - share))
    # The sort is stable: of events at one time, later records come first, and retractions last.
    found = found[::-1] + sorted(retractions, key=lambda event: event.previous or "")
    found = sorted(found, key=lambda event: event.at, reverse=True)[start - passed :][:size]
    events: list[views.RecordEvent] = [
        {"cause": cause, "at": at, "run": run, "previous": previous, "improvement": improvement}
        for (cause, at, _, previous, improvement), run in zip(
            found, views.runs(db, [event.run["id"] for event in found]), strict=True
        )
    ]
    return {**views.paged(records + len(retractions), page, size), "events": events}
