"""Brings an index from an earlier release up to today's schema, inside the caller's transaction."""

import json
from typing import Any, Literal

from . import manifests, repair, salvage, schema
from .bundle import Bundle, verify
from .corrections import NOTE_SHAPES
from .digests import manifest_digest
from .manifests import INSTANT, NAME
from .schema import Db
from .validation import Shape, array, loose, table, text

_ID = text(100, "[0-9A-Za-z_-]+")
_NAME = Shape(NAME)
_SOURCE = Shape(loose({"name": text(200)}))
_EXTRA = Shape(
    loose({"tags?": array(str), "aliases?": array(str), "project?": str, "page?": table(str, str)})
)
_ARRIVAL = Shape(loose({"uid": _ID, "published?": INSTANT, "measured_here": Literal[0, 1], "source?": NAME}))
_CORRECTION = Shape(
    loose({"action": Literal["retract", "supersede"], "reason": str, "actor": str, "at": INSTANT})
)
_NOTE = Shape(loose({"id": _ID, "state?": Literal["open", "resolved", "dismissed"], "at": INSTANT}))


def upgrade(db: Db, version: int) -> list[str]:
    """Returns a line for each record that it had to leave out."""
    if version < 2:
        _add_checksums(db)
    schema.keep_checksums(db)
    return repair.mend(db)


def _add_checksums(db: Db) -> None:
    """A damaged row gets none, so it is then set aside like any that fails its checksum."""
    for name in ("manifests", "projects", "sources", "artifacts", "runs", "corrections", "notes"):
        db.execute(f"ALTER TABLE {name} ADD COLUMN checksum INTEGER")
    db.execute("DROP INDEX ranked_runs")
    schema.create(db)
    schema.check_columns(db)
    db.execute(
        "INSERT INTO arrivals SELECT id, digest, uid, published, measured_here, source, NULL FROM runs"
    )
    # Version 1 kept an export's stand-in for an unknown source, which then hid the source's real name.
    db.execute("DELETE FROM sources WHERE body = json_object('name', slug)")
    for name in schema.ORIGINAL_TABLES:
        sound = [[rowid] for rowid, row in salvage.rows(db, name) if _is_sound(name, row)]
        db.executemany(f"UPDATE {name} SET checksum = {schema.checksum_of(name)} WHERE rowid = ?", sound)


def _is_sound(name: str, row: dict[str, Any]) -> bool:
    try:
        _check(name, {column: value for column, value in row.items() if value is not None})
    except ValueError, LookupError, TypeError:
        return False
    return not any(isinstance(value, bytes) for value in row.values())


def _check(name: str, row: dict[str, Any]) -> None:
    """Without a checksum, damage shows only as a wrong digest or as something that no import would take."""
    body: Any = json.loads(row["body"]) if "body" in row else None
    match name:
        case "manifests":
            manifests.parse(body, row["kind"])
            verify("digest", row["digest"], manifest_digest(body))
            _NAME(row["slug"])
            _EXTRA(json.loads(row["extra"]))
        case "projects":
            _NAME(row["slug"])
            manifests.parse(body, "SoftwareProject")
        case "sources":
            _NAME(row["slug"])
            _SOURCE(body)
        case "artifacts":
            verify("digest", row["digest"], Bundle().add_samples(body))
        case "arrivals":
            _ARRIVAL(row)
        case "corrections":
            _CORRECTION(row)
        case "notes":
            _NOTE(row)
            NOTE_SHAPES[row["type"]](body)
