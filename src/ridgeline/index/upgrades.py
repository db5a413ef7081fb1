"""Brings an index from an earlier release up to today's schema, inside the caller's transaction."""

from . import repair, schema
from .schema import Db


def upgrade(db: Db, version: int) -> None:
    if version < 2:
        _add_checksums(db)
    schema.keep_checksums(db)
    repair.rebuild(db)


def _add_checksums(db: Db) -> None:
    for table in ("manifests", "projects", "sources", "artifacts", "runs", "corrections", "notes"):
        db.execute(f"ALTER TABLE {table} ADD COLUMN checksum INTEGER")
    db.execute("DROP INDEX ranked_runs")
    schema.create(db)
    schema.check_columns(db)
    db.execute(
        "INSERT INTO arrivals SELECT id, digest, uid, published, measured_here, source, NULL FROM runs"
    )
    # Version 1 kept an export's stand-in for an unknown source, which then hid the source's real name.
    db.execute("DELETE FROM sources WHERE body = json_object('name', slug)")
    for table in schema.ORIGINAL_TABLES:
        db.execute(f"UPDATE {table} SET checksum = {schema.checksum_of(table)}")
