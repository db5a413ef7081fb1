"""What queries return: the command line's `--json`, the API's responses and the pages' data alike."""

import json
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from operator import itemgetter
from typing import Any, TypedDict

from .digests import Json, dumps, timestamp
from .lookup import intact
from .schema import Db, checked, columns

STALE_AFTER = timedelta(days=180)
PAGE_SIZE = 50
MAX_PAGE = 10**9
NANOSECONDS = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": 10**9}


class Run(TypedDict):
    digest: str
    id: str
    comparisonKey: str | None
    group: str
    rank: int | None
    status: str
    exclusions: list[str]
    latencyNs: int | float | None
    confidence95: list[int] | None
    metric: str
    value: int | float | None
    ratioToBest: float | None
    evidence: str
    stale: bool
    observedAt: str
    implementation: str
    project: str | None
    revision: str | None
    operation: str
    workload: str
    hardware: str
    source: str | None


class Page(TypedDict):
    total: int
    page: int
    pages: int


class RunCase(TypedDict):
    id: str
    name: str
    axes: dict[str, int]
    status: str | None
    medianNs: int | float | None
    confidence95: list[int] | None
    samples: int


class NearMatch(TypedDict):
    run: Run
    mismatches: list[str]
    cases: list[RunCase]  # those of a suite that have the shape asked for


class Matches(Page):
    runs: list[Run]
    near: list[NearMatch]
    withSuites: str | None  # a query that also finds the suites that include the shape, if there are any


class RecordEvent(TypedDict):
    cause: str
    at: str
    run: Run
    previous: str | None
    improvement: float | None


class History(Page):
    events: list[RecordEvent]


class Headroom(TypedDict):
    limitNs: float
    bound: str
    factor: float


class Leaderboard(Page):
    group: str
    comparisonKey: str | None
    policy: str
    profile: str
    ranked: int
    first: Run
    runs: list[Run]
    protocol: Json
    environment: Json
    headroom: Headroom | None


class Score(TypedDict):
    solScore: float | None
    speedup: float | None
    baseline: str
    casesFaster: float | None
    cases: float | None


class AuditEntry(TypedDict):
    action: str
    run: str
    successor: str | None
    reason: str
    actor: str
    at: str


class Artifact(TypedDict):
    name: str
    uri: str
    digest: str
    stored: bool


class Details(Run):
    ranked: int
    profile: str
    leader: str | None
    runnerUp: str | None
    measuredHere: bool
    publishedAt: str | None
    score: Score
    cases: list[RunCase]
    artifacts: list[Artifact]
    corrections: list[AuditEntry]
    attestations: list[Json]
    issues: list[Json]
    noteCount: int
    citation: str
    sourceDetails: Json | None
    savedPage: dict[str, str]
    manifest: Json
    workloadManifest: Json | None
    operationManifest: Json | None
    implementationManifest: Json | None


class Obstacle(TypedDict):
    what: str
    detail: str


class CaseRatios(TypedDict):
    name: str
    latenciesNs: list[int | float | None]
    ratios: list[float | None]


class Comparison(TypedDict):
    comparable: bool
    obstacle: Obstacle | None
    runs: list[Run]
    ratios: list[float | None]
    cases: list[CaseRatios]


def runs(db: Db, ids: Iterable[int]) -> Iterator[Run]:
    """The runs with these row ids, in the order given."""
    stale_before = timestamp(datetime.now(UTC) - STALE_AFTER)
    # CROSS JOIN fixes the order of SQLite's loops, and so of the rows, with nothing to sort.
    query = """
        SELECT runs.*, boards.* FROM json_each(?) AS wanted
        CROSS JOIN runs ON runs.id = wanted.value CROSS JOIN boards ON boards.grp = runs.grp"""
    wanted, names = list(ids), columns()
    # By position: looking columns up by name is a search each time.
    listed, best = itemgetter(*map(names["runs"].index, _LISTED)), names["boards"].index("best")
    width = len(names["runs"])
    with intact():
        for _, row in zip(wanted, db.execute(query, [dumps(wanted)]), strict=True):
            yield _run(listed(checked(row[:width])), checked(row[width:])[best], stale_before)


_LISTED = (
    *("digest", "uid", "comparison_key", "grp", "rank", "status", "exclusions", "metric", "value", "low"),
    *("high", "evidence", "observed", "labels", "source"),
)


def _run(values: tuple[Any, ...], best: float | None, stale_before: str) -> Run:
    digest, uid, key, group, rank, status, exclusions, metric, value, low, high, *rest = values
    evidence, observed, label_text, source = rest
    labels = json.loads(label_text)
    return {
        "digest": digest,
        "id": uid,
        "comparisonKey": key,
        "group": group,
        "rank": rank,
        "status": status,
        "exclusions": exclusions.split(),
        "latencyNs": latency_ns(metric, value),
        "confidence95": None if low is None else [low, high],
        "metric": metric,
        "value": value,
        "ratioToBest": ratio(value, best) if rank else None,
        "evidence": evidence,
        "stale": observed < stale_before,
        "observedAt": observed[:23] + "Z",
        "implementation": labels["implementation"],
        "project": labels.get("project"),
        "revision": labels.get("revision"),
        "operation": labels["operation"],
        "workload": labels["workload"],
        "hardware": labels["hardware"],
        "source": source,
    }


def latency_ns(metric: str, value: float | None) -> float | None:
    name, unit = metric.partition(":")[0], metric.rpartition(":")[2]
    if value is None or name != "latency" or unit not in NANOSECONDS or abs(value) > 1e200:
        return None
    return value * NANOSECONDS[unit]


def ratio(value: float | None, base: float | None) -> float | None:
    """`value / base`, or None unless that is positive and within reason."""
    if value is None or base is None or base <= 0:
        return None
    return value / base if 1e-30 < value / base < 1e30 else None


def paged(total: int, page: int, size: int) -> Page:
    return {"total": total, "page": page, "pages": max(-(-total // size), 1)}
