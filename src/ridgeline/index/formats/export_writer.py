"""Writes the whole index as an export. The same content gives the same bytes."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from compression import zstd
from contextlib import nullcontext
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

from .. import repair
from ..backups import require_runs
from ..bundle import Bundle
from ..digests import Json, dumps, row_id
from ..lookup import intact, load
from ..ranking import POLICY
from ..schema import Db
from ..staging import replacing
from . import readers, text_file
from .export_reader import EXPORT_VERSION, NOTE_TABLES

Rows = Iterator[tuple[str, Json]]


def export(db: Db, path: Path) -> int:
    """Compressed if the name ends in `.zst`. It appears whole or not at all. Returns the number of runs."""
    compress = path.suffix == ".zst"
    if path.exists() and not path.is_file():  # a pipe or a device
        with path.open("wb") as stream:
            return send(db, stream, compress=compress)
    runs = require_runs(db)
    with replacing(path) as staged, staged.open("w+b") as file:
        _write(db, file, compress)
    return runs


def send(db: Db, stream: IO[bytes], *, compress: bool) -> int:
    """Nothing is sent before all of it is known to be sound."""
    runs = require_runs(db)
    with tempfile.TemporaryFile() as file:
        _write(db, file, compress)
        file.seek(0)
        shutil.copyfileobj(file, stream)
    return runs


def verified_runs(db: Db) -> int:
    """How many have evidence that comes from measuring here, which no file can carry."""
    return db.execute("SELECT count(*) FROM runs WHERE evidence IN ('verified', 'replicated')").fetchone()[0]


def _write(db: Db, file: IO[bytes], compress: bool) -> None:
    """Writes the export and reads it back as `import` would, so that a bad one never replaces a sound one."""
    repair.verify(db)
    size, limit = 0, text_file.MAX_FILE_BYTES
    options: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1}
    with intact(), zstd.open(file, "wb", options=options) if compress else nullcontext(file) as sink:
        for table, row in _rows(db):
            size += sink.write(f"{dumps({'table': table, 'row': row})}\n".encode())
            if size > limit:
                break
    if size > limit:
        raise ValueError(
            f"the export would be over the {text_file.size_label(limit)} that import takes; "
            "`ridgeline index backup` has no limit"
        )
    with intact():
        readers.read_content(Bundle(), text_file.text_of(file, limit))


def _rows(db: Db) -> Rows:
    verified = verified_runs(db)
    yield "ridgeline_export", {"version": EXPORT_VERSION} | ({"verifiedRuns": verified} if verified else {})
    query = """SELECT slug, body FROM sources UNION ALL
               SELECT DISTINCT source, '{}' FROM runs
               WHERE source IS NOT NULL AND source NOT IN (SELECT slug FROM sources) ORDER BY 1"""
    for slug, body in db.execute(query):
        yield "sources", {"id": row_id(f"source {slug}"), "slug": slug, "name": slug, **json.loads(body)}
    for slug, body in db.execute("SELECT slug, body FROM projects ORDER BY slug"):
        yield "projects", {"id": row_id(f"project {slug}"), "slug": slug, "manifest": json.loads(body)}
    yield from _manifests(db)
    yield from _runs(db)
    yield from _events(db)
    for digest, body in db.execute("SELECT digest, body FROM artifacts ORDER BY digest"):
        yield "artifact_bodies", {"digest": digest, "body": json.loads(body)}
    for note in db.execute("SELECT notes.*, uid FROM notes JOIN runs ON digest = run ORDER BY notes.id"):
        row = {"id": note["id"], "runId": note["uid"], "state": note["state"], "createdAt": note["at"]}
        yield NOTE_TABLES[note["type"]], row | {"body": json.loads(note["body"])}
    yield "ridgeline_export_end", {}


def _manifests(db: Db) -> Rows:
    query = (
        "SELECT * FROM manifests WHERE kind != 'BenchmarkRun' ORDER BY kind != 'OperationSpec', kind, digest"
    )
    for digest, kind, slug, extra_text, body, _ in db.execute(query):
        extra, manifest = json.loads(extra_text), json.loads(body)
        row = {"id": row_id(digest), "manifest": manifest}
        if kind == "OperationSpec":
            yield "operations", row | {"slug": slug, "tags": extra.get("tags", []), "semanticDigest": digest}
            for alias in extra.get("aliases", []):
                yield "operation_aliases", {"operationId": row["id"], "alias": alias}
        elif kind.startswith("Workload"):
            operation = row_id(manifest["spec"]["operationSpecDigest"])
            yield "workloads", row | {"operationId": operation, "workloadDigest": digest}
        elif kind == "ImplementationRevision":
            project = row_id(f"project {extra['project']}") if "project" in extra else None
            yield (
                "implementations",
                row | {"projectId": project, "slug": slug, "implementationDigest": digest},
            )
        else:  # a protocol or an environment: runs' rows hold theirs, but one may have no run yet
            yield "loose_manifests", {"digest": digest, "manifest": manifest}


def _runs(db: Db) -> Rows:
    shared_id = lru_cache(maxsize=4096)(row_id)
    stored: Any = lru_cache(maxsize=4096)(partial(load, db))
    corrections = db.execute("SELECT c.*, uid FROM corrections c JOIN runs ON digest = run").fetchall()
    retractions = {row["run"]: row for row in corrections if row["action"] == "retract"}
    originals = {row["successor"]: row for row in corrections if row["action"] == "supersede"}
    # A saved page says that its run was superseded, but not by which.
    replaced = {
        row["run"]: row for row in corrections if row["action"] == "supersede" and not row["successor"]
    }
    for run in db.execute("SELECT runs.*, extra, body FROM runs JOIN manifests USING (digest) ORDER BY uid"):
        manifest = json.loads(run["body"])
        parts = {
            part: stored(manifest["spec"][f"{part}Digest"]).manifest for part in ("protocol", "environment")
        }
        retraction, original = retractions.get(run["digest"]), originals.get(run["digest"])
        row = {
            "id": run["uid"],
            "sourceId": run["source"] and shared_id(f"source {run['source']}"),
            "workloadId": stored(run["workload"]) and shared_id(run["workload"]),
            "implementationId": stored(run["implementation"]) and shared_id(run["implementation"]),
            "runDigest": run["digest"],
            "comparisonKey": run["comparison_key"],
            "status": run["status"],
            "observedAt": manifest["spec"]["observedAt"],
            "primaryValue": run["value"],
            "publishedAt": run["published"],
            "supersedesId": original and original["uid"],
            "supersession": original and {key: original[key] for key in ("reason", "actor", "at")},
            "retractedAt": retraction and retraction["at"],
            "retractionReason": retraction and {key: retraction[key] for key in ("reason", "actor")},
            # KernelIndex's own verdicts, which nobody else may give.
            "reproducedByKernelindex": False,
            "independentReplicationCount": 0,
            "manifest": {"run": manifest, **parts},
            "page": json.loads(run["extra"]).get("page"),
        }
        if entry := replaced.get(run["digest"]):
            row["supersededElsewhere"] = {key: entry[key] for key in ("reason", "actor", "at")}
        yield "benchmark_runs", row


def _events(db: Db) -> Rows:
    query = """
        SELECT comparison_key, uid, lag(uid) OVER (PARTITION BY grp ORDER BY record), 'new_run',
               substr(observed, 1, 23) || 'Z'
        FROM runs WHERE record IS NOT NULL
        UNION ALL
        SELECT heir.comparison_key, heir.uid, retracted.uid, 'retraction', at FROM corrections
        JOIN runs heir ON heir.digest = successor JOIN runs retracted ON retracted.digest = run
        WHERE action = 'retract' ORDER BY 5, 2, 3"""
    for key, run, previous, cause, at in db.execute(query):
        event = {"id": row_id(f"{run} {previous} {cause}", at), "comparisonKey": key, "runId": run}
        yield (
            "record_events",
            event | {"previousRunId": previous, "cause": cause, "at": at, "policyVersion": POLICY},
        )
