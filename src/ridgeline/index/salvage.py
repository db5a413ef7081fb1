"""Takes damaged records out of an index, with those that can't stand without them."""

import json
from collections.abc import Iterator
from typing import Any

from . import schema
from .digests import dumps
from .lookup import PRINTED_DIGITS
from .schema import Db

_NAMES = {
    "manifests": "{kind} {slug} ({digest})",
    "projects": "project {slug}",
    "sources": "source {slug}",
    "artifacts": "samples {digest}",
    "arrivals": "the listing of run {digest}",
    "corrections": "the correction ({action}) of run {run}",
    "notes": "{type} {id} on run {run}",
}


def _lacks(kind: str, path: str) -> str:
    return f"kind LIKE '{kind}' AND json_extract(body, '$.spec.{path}') NOT IN (SELECT digest FROM manifests)"


# In order: each step may leave more for the next. A run can stand without its workload or implementation.
_UNLISTED = "NOT IN (SELECT digest FROM arrivals)"
_DEPENDENTS = (
    ("manifests", _lacks("Workload%", "operationSpecDigest"), "has lost its operation"),
    ("manifests", _lacks("ImplementationRevision", "operation.specDigest"), "has lost its operation"),
    ("manifests", _lacks("BenchmarkRun", "protocolDigest"), "has lost its protocol"),
    ("manifests", _lacks("BenchmarkRun", "environmentDigest"), "has lost its environment"),
    ("manifests", f"kind = 'BenchmarkRun' AND digest {_UNLISTED}", "has lost its listing"),
    ("arrivals", "digest NOT IN (SELECT digest FROM manifests)", "has lost its manifest"),
    ("corrections", f"run {_UNLISTED}", "has lost its run"),
    ("notes", f"run {_UNLISTED}", "has lost its run"),
)


def _text(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def rows(db: Db, table: str, condition: str = "1") -> Iterator[tuple[int, dict[str, Any]]]:
    """With their rowids. Text that is no longer UTF-8 comes as bytes."""
    db.text_factory = _text
    try:
        for rowid, *values in db.execute(f"SELECT rowid, * FROM {table} WHERE {condition}"):
            yield rowid, dict(zip(schema.columns()[table], values, strict=True))
    finally:
        db.text_factory = str


def _is_sound(row: dict[str, Any]) -> bool:
    *values, checksum = row.values()
    return schema.checksum(tuple(values)) == checksum


def _name(table: str, row: dict[str, Any]) -> str:
    def shown(value: Any) -> str:
        text = ascii(str(value)[:60])[1:-1]
        return text[7 : 7 + PRINTED_DIGITS] if text.startswith("sha256:") else text

    return _NAMES[table].format_map({column: shown(value) for column, value in row.items()})


def set_aside(db: Db) -> list[str]:
    """Returns a line for each record that it took out. The derived tables then need a rebuild."""
    lines = []

    def remove(table: str, found: list[tuple[int, dict[str, Any]]], reason: str) -> None:
        for rowid, row in found:
            db.execute(f"DELETE FROM {table} WHERE rowid = ?", [rowid])
            lines.append(f"{_name(table, row)} {reason}")

    for table in schema.ORIGINAL_TABLES:
        remove(table, [each for each in rows(db, table) if not _is_sound(each[1])], "is damaged")
    _relist(db)
    for table, condition, reason in _DEPENDENTS:
        remove(table, list(rows(db, table, condition)), reason)
    if lines:
        _close_gaps(db)
    return lines


def _relist(db: Db) -> None:
    """A sound row of `runs` repeats all that its lost row of `arrivals` held."""
    for _, row in list(rows(db, "runs", f"digest {_UNLISTED}")):
        if _is_sound(row):
            values = ":id, :digest, :uid, :published, :measured_here, :source, NULL"
            db.execute(f"INSERT OR IGNORE INTO arrivals VALUES ({values})", row)


def _close_gaps(db: Db) -> None:
    """Drops optional references to what has gone, and numbers the runs from 1, as `find.count` needs."""
    db.execute(f"UPDATE corrections SET successor = NULL WHERE successor {_UNLISTED}")
    lost = "json_extract(extra, '$.project') NOT IN (SELECT slug FROM projects)"
    for rowid, row in list(rows(db, "manifests", lost)):
        extra = {key: value for key, value in json.loads(row["extra"]).items() if key != "project"}
        db.execute("UPDATE manifests SET extra = ? WHERE rowid = ?", [dumps(extra), rowid])
    ids = [old for (old,) in db.execute("SELECT id FROM arrivals ORDER BY id")]
    db.executemany("UPDATE arrivals SET id = ?1 WHERE id = ?2 AND ?1 != ?2", enumerate(ids, 1))
