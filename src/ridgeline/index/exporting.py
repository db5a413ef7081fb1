"""Writes the whole index as an export. The same content gives the same bytes."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from compression import zstd

from . import files
from .digests import Json, dumps, row_id
from .exports import EXPORT_VERSION, NOTE_TABLES
from .lookup import check_content, check_result, intact, load
from .ranking import POLICY
from .store import Db, check_structure

Rows = Iterator[tuple[str, Json]]


class Written(NamedTuple):
    runs: int
    importable: bool  # within the limit on a file's size


def export(db: Db, path: Path) -> Written:
    """Compressed if the name ends in `.zst`. The file appears whole or not at all."""
    compress = path.suffix == ".zst"
    try:
        if path.exists() and not path.is_file():  # a pipe or a device
            with path.open("wb") as stream:
                return write(db, stream, compress=compress)
        return _replace(db, path.resolve(), compress)
    except OSError as error:
        error.filename = str(path)  # not the temporary file's
        raise


def _replace(db: Db, path: Path, compress: bool) -> Written:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export-") as folder:
        partial_file = Path(folder, path.name)
        with partial_file.open("wb") as file:
            written = write(db, file, compress=compress)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial_file)
        partial_file.replace(path)
    return written


def write(db: Db, file: BinaryIO, *, compress: bool) -> Written:
    """A damaged index is refused, so that it never replaces a sound backup."""
    check_structure(db)
    count = size = 0
    with intact(), ExitStack() as stack:
        if compress:
            options = {zstd.CompressionParameter.checksum_flag: 1}
            file = stack.enter_context(zstd.open(file, "wb", options=options))
        for table, row in _rows(db):
            file.write(line := f"{dumps({'table': table, 'row': row})}\n".encode())
            size += len(line)
            count += table == "benchmark_runs"
    return Written(count, size <= files.MAX_FILE_BYTES)


def _rows(db: Db) -> Rows:
    yield "ridgeline_export", {"version": EXPORT_VERSION}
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
        yield "artifact_bodies", {"digest": digest, "body": check_content(digest, json.loads(body))}
    for note in db.execute("SELECT notes.*, uid FROM notes JOIN runs ON digest = run ORDER BY notes.id"):
        row = {"id": note["id"], "runId": note["uid"], "state": note["state"], "createdAt": note["at"]}
        yield NOTE_TABLES[note["type"]], row | {"body": json.loads(note["body"])}
    yield "ridgeline_export_end", {}


def _manifests(db: Db) -> Rows:
    query = (
        "SELECT * FROM manifests WHERE kind != 'BenchmarkRun' ORDER BY kind != 'OperationSpec', kind, digest"
    )
    for digest, kind, slug, extra_text, body in db.execute(query):
        extra, manifest = json.loads(extra_text), check_content(digest, json.loads(body))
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
        else:  # runs carry their own, but one may have no run yet
            yield "loose_manifests", {"digest": digest, "manifest": manifest}


def _runs(db: Db) -> Rows:
    shared_id = lru_cache(maxsize=4096)(row_id)
    stored: Any = lru_cache(maxsize=4096)(partial(load, db))
    corrections = db.execute("SELECT c.*, uid FROM corrections c JOIN runs ON digest = run").fetchall()
    retractions = {row["run"]: row for row in corrections if row["action"] == "retract"}
    originals = {row["successor"]: row for row in corrections if row["action"] == "supersede"}
    for run in db.execute("SELECT runs.*, extra, body FROM runs JOIN manifests USING (digest) ORDER BY uid"):
        manifest = check_content(run["digest"], json.loads(run["body"]))
        check_result(run, manifest["spec"])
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
