"""A comparison group: its leaderboard and its record history."""

import sqlite3

from . import views
from .headroom import headroom
from .lookup import NotFound, board, related, select
from .ranking import POLICY
from .schema import Db, checked


def _first(db: Db, name: str) -> sqlite3.Row:
    """The first run listed in the group with this id or comparison key."""
    query = """SELECT * FROM runs WHERE position = 1
               AND grp = coalesce((SELECT grp FROM runs WHERE comparison_key = ?1 LIMIT 1), ?1)"""
    if row := db.execute(query, [name]).fetchone():
        return checked(row)
    raise NotFound(f"no comparison group {name!r:.80} in the index")


def leaderboard(db: Db, name: str, page: int = 1, size: int = views.PAGE_SIZE) -> views.Leaderboard:
    """Best first, then the excluded runs."""
    row = _first(db, name)
    group = row["grp"]
    totals = board(db, group)
    query = "SELECT id FROM runs WHERE grp = ? AND position > ? ORDER BY position LIMIT ?"
    ids = [run_id for (run_id,) in db.execute(query, [group, (page - 1) * size, size])]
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


def history(db: Db, name: str, page: int = 1, size: int = views.PAGE_SIZE) -> views.History:
    """Record events, newest first."""
    group = _first(db, name)["grp"]
    query = """
        SELECT 'new_run' AS cause, substr(observed, 1, 23) || 'Z' AS at, id, record, NULL AS previous
        FROM runs WHERE grp = :group AND record > :low AND record <= :high
        UNION ALL
        SELECT 'retraction', at, id, NULL, run FROM corrections JOIN runs ON digest = successor
        WHERE corrections.grp = :group AND action = 'retract'
        ORDER BY at DESC, record DESC, previous LIMIT :size OFFSET :skip"""
    records = board(db, group)["records"]
    retractions = len(
        select(db, "corrections", "grp = ? AND action = 'retract' AND successor NOT NULL", group)
    )
    # Records are numbered in time order, so only a window of them can be on this page.
    start = (page - 1) * size
    passed = max(start - retractions, 0)
    window = {"high": records - passed, "low": records - start - size, "skip": start - passed}
    rows = db.execute(query, {"group": group, "size": size, **window}).fetchall()
    events: list[views.RecordEvent] = []
    for row, run in zip(rows, views.runs(db, [row["id"] for row in rows]), strict=True):
        previous, improvement = row["previous"], None
        earlier = "SELECT * FROM runs WHERE grp = ? AND record = ? - 1"
        if before := db.execute(earlier, [group, row["record"]]).fetchone():
            share = views.ratio(run["value"], checked(before)["value"])
            previous, improvement = before["digest"], share and 1 - share
        events.append(
            {
                "cause": row["cause"],
                "at": row["at"],
                "run": run,
                "previous": previous,
                "improvement": improvement,
            }
        )
    return {**views.paged(records + retractions, page, size), "events": events}
