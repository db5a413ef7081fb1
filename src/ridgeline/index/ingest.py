"""Adds a bundle to the index, inside the caller's transaction."""

from collections import Counter
from dataclasses import asdict, dataclass, field

from . import listing, ranking
from .bundle import Arrival, Bundle, Correction, Note
from .digests import Json, dumps, group_id, primary, row_id
from .documents import located
from .lookup import Stored, load
from .schema import Db

_NOUNS = {
    "BenchmarkRun": "runs",
    "OperationSpec": "operations",
    "WorkloadCase": "workloads",
    "WorkloadSuite": "workloads",
    "ImplementationRevision": "implementations",
    "BenchmarkProtocol": "protocols",
    "ExecutionEnvironment": "environments",
}


@dataclass
class Ingested:
    """What an import added and skipped, counted by plural noun such as "runs"."""

    added: Counter[str] = field(default_factory=Counter)
    present: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)

    def count(self, noun: str, added: int) -> None:
        (self.added if added else self.present)[noun] += 1


def ingest(db: Db, bundle: Bundle, *, measured_here: bool = False) -> Ingested:
    """`measured_here` marks the runs as verified, so only the code that measured them may pass it."""
    outcome = Ingested(added=Counter(runs=0), skipped=bundle.skipped.copy())
    for table, rows in (("projects", bundle.projects), ("artifacts", bundle.artifacts)):
        for key, body in rows.items():
            insert = f"INSERT OR IGNORE INTO {table} VALUES (?, ?, NULL)"
            outcome.count(table, db.execute(insert, [key, dumps(body)]).rowcount)
    sources = [(slug, dumps(body)) for slug, body in bundle.sources.items()]
    db.executemany("INSERT OR IGNORE INTO sources VALUES (?, ?, NULL)", sources)

    changed: set[int] = set()  # runs to describe again
    for digest, stored in bundle.manifests.items():
        with located(_place(bundle, digest)):
            _check_references(db, bundle, digest)
            changed.update(_add_manifest(db, digest, stored, outcome))
    for digest, arrival in bundle.runs.items():
        with located(_place(bundle, digest)):
            changed.update(_add_run(db, digest, bundle.spec(digest), arrival, measured_here))
    listing.describe(db, sorted(changed))
    for digest, arrival in bundle.runs.items():
        if arrival.comparison_key:
            with located(_place(bundle, digest)):
                _check_key(db, digest, arrival.comparison_key)

    groups = {db.execute("SELECT grp FROM runs WHERE id = ?", [run]).fetchone()[0] for run in changed}
    for correction in bundle.corrections:
        groups.update(_add_correction(db, correction, outcome))
    for note in bundle.notes:
        outcome.count("notes", add_note(db, note))
    for group in sorted(groups):
        ranking.rerank(db, group)
    return outcome


def _place(bundle: Bundle, digest: str) -> str:
    manifest = bundle.manifests[digest].manifest
    return f"{bundle.places[digest]}: {manifest['kind']} {manifest['metadata']['name']}".removeprefix(": ")


def _check_references(db: Db, bundle: Bundle, digest: str) -> None:
    _, extra, manifest = bundle.manifests[digest]
    spec, optional = manifest["spec"], set()
    match _NOUNS[manifest["kind"]]:
        case "runs":
            parts = ("protocol", "environment", "workload", "implementation")
            references = {part: spec[f"{part}Digest"] for part in parts}
            optional = {"workload", "implementation"} if bundle.runs[digest].partial else set()
        case "workloads":
            references = {"operation": spec["operationSpecDigest"]}
        case "implementations":
            references = {"operation": spec["operation"]["specDigest"]}
        case _:
            return
    for part, reference in references.items():
        target = bundle.manifests.get(reference) or load(db, reference)
        if target is None and part in optional:
            continue
        if target is None or _NOUNS[target.manifest["kind"]] != f"{part}s":
            raise ValueError(f"unresolved reference: no {part} {reference} in these files or the index")
    project = extra.get("project")
    if project and not db.execute("SELECT 1 FROM projects WHERE slug = ?", [project]).fetchone():
        raise ValueError(f"unresolved reference: no project {project!r} in these files or the index")


def _add_manifest(db: Db, digest: str, stored: Stored, outcome: Ingested) -> list[int]:
    """Returns the runs already here that this tells more about."""
    kind, known = stored.manifest["kind"], load(db, digest)
    outcome.count(_NOUNS[kind], known is None)
    if known is not None:
        if stored.extra.keys() <= known.extra.keys():
            return []
        db.execute(
            "UPDATE manifests SET extra = ? WHERE digest = ?", [dumps(stored.extra | known.extra), digest]
        )
    else:
        if kind == "OperationSpec":
            taken = "SELECT digest FROM manifests WHERE slug = ? AND kind = 'OperationSpec'"
            if other := db.execute(taken, [stored.slug]).fetchone():
                raise ValueError(f"the slug {stored.slug!r} already names another operation, {other[0]}")
        row = [digest, kind, stored.slug, dumps(stored.extra), dumps(stored.manifest)]
        db.execute("INSERT INTO manifests VALUES (?, ?, ?, ?, ?, NULL)", row)
    if kind == "OperationSpec" and known is not None:
        users = """workload IN (SELECT digest FROM manifests WHERE kind LIKE 'Workload%'
                   AND json_extract(body, '$.spec.operationSpecDigest') = ?1)"""
    else:
        users = "workload = ?1 OR implementation = ?1 OR digest = ?1"
    return [row[0] for row in db.execute(f"SELECT id FROM runs WHERE {users}", [digest])]


def _add_run(db: Db, digest: str, spec: Json, arrival: Arrival, measured_here: bool) -> list[int]:
    if spec["status"] == "passed" and primary(spec).value is None:
        raise ValueError("a passed run needs a primary measurement (timing or measurements)")
    if known := db.execute("SELECT id, published FROM runs WHERE digest = ?", [digest]).fetchone():
        if known["published"] or not arrival.published:
            return []
        for table in ("arrivals", "runs"):
            db.execute(f"UPDATE {table} SET published = ? WHERE id = ?", [arrival.published, known["id"]])
        return [known["id"]]
    uid = arrival.uid
    if uid is None or db.execute("SELECT 1 FROM runs WHERE uid = ?", [uid]).fetchone():
        uid = row_id(digest, spec["observedAt"])
    row: Json = {
        "digest": digest,
        "uid": uid,
        "published": arrival.published,
        "measured_here": measured_here,
        "source": arrival.source,
    }
    row["id"] = _insert(db, "arrivals", row)
    list_run(db, row, spec)
    return [row["id"]]


def _insert(db: Db, table: str, row: Json) -> int | None:
    insert = f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
    # Not RETURNING: it needs SQLite 3.35, and Python uses the system's, which may be older.
    return db.execute(insert, list(row.values())).lastrowid


def list_run(db: Db, arrival: Json, spec: Json) -> None:
    """Start a run's row in `runs` from its row in `arrivals`. listing.py and ranking.py complete it."""
    metric, value = primary(spec)
    low, high = spec.get("timing", {}).get("latencyNs", {}).get("confidence95", (None, None))
    observed = spec["observedAt"].removesuffix("Z")
    row = {
        "grp": group_id(spec),
        "implementation": spec["implementationDigest"],
        "workload": spec["workloadDigest"],
        "status": spec["status"],
        "metric": metric,
        "value": value,
        "low": low,
        "high": high,
        "native": "sourceNative" in spec,
        "observed": observed[:29] + "0000-00-00T00:00:00.000000000"[len(observed) :],
    }
    _insert(db, "runs", arrival | row)


def _check_key(db: Db, digest: str, stated: str) -> None:
    [key] = db.execute("SELECT comparison_key FROM runs WHERE digest = ?", [digest]).fetchone()
    if key and not key.startswith(stated):
        raise ValueError(f"comparisonKey mismatch: the file states {stated}, but its content gives {key}")


def _add_correction(db: Db, correction: Correction, outcome: Ingested) -> list[str]:
    run = db.execute("SELECT grp, measured_here FROM runs WHERE digest = ?", [correction.run]).fetchone()
    noun = {"retract": "retractions", "supersede": "supersessions"}[correction.action]
    same = """SELECT 1 FROM corrections WHERE run = ?1 AND action = ?2
              AND (action = 'retract' OR successor = ?3 OR ?3 IS NULL)"""
    if db.execute(same, [correction.run, correction.action, correction.successor]).fetchone():
        outcome.present[noun] += 1
    elif run["measured_here"]:
        outcome.skipped[f"{noun} of runs measured here"] += 1
    elif add_correction(db, correction, run["grp"]):
        outcome.added[noun] += 1
        return [run["grp"]]
    else:
        raise ValueError(f"run {correction.successor} already supersedes another run")
    return []


def add_correction(db: Db, correction: Correction, group: str) -> bool:
    insert = """INSERT OR IGNORE INTO corrections
                VALUES (:run, :grp, :action, :successor, :reason, :actor, :at, NULL)"""
    return bool(db.execute(insert, asdict(correction) | {"grp": group}).rowcount)


def add_note(db: Db, note: Note) -> bool:
    """An issue that is open here may arrive closed."""
    insert = """INSERT INTO notes VALUES (:id, :run, :type, :body, :state, :at, NULL)
                ON CONFLICT (id) DO UPDATE SET state = :state WHERE state = 'open' AND :state != 'open'"""
    return bool(db.execute(insert, asdict(note) | {"body": dumps(note.body)}).rowcount)
