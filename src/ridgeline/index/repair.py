"""Checks a whole index for damage, and derives its lists, ranks and search terms afresh."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import zip_longest
from typing import Any

from . import listing, ranking, salvage, schema
from .ingest import list_run
from .lookup import intact, load, load_body
from .schema import DERIVED_TABLES, ORIGINAL_TABLES, Db, checked


def verify(db: Db) -> None:
    """The file's structure and every row's checksum."""
    db.execute(schema.LARGE_CACHE)
    if (finding := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
        raise sqlite3.DatabaseError(finding.splitlines()[-1])
    _check_rows(db, ORIGINAL_TABLES + DERIVED_TABLES)


def verify_search(copy: Db) -> None:
    """Checks the full-text table, which SQLite before 3.44 skips. That needs a writable copy."""
    copy.execute("INSERT INTO search (search) VALUES ('integrity-check')")


def check(db: Db) -> None:
    """Checks the whole index without changing it. Its derived tables must be what a rebuild gives."""
    verify(db)
    with closing(schema.in_memory(db)) as copy:
        copy.execute("BEGIN")
        verify_search(copy)
        schema.keep_checksums(copy)
        rebuild(copy)
        if any(stored != fresh for stored, fresh in zip_longest(_derived(db), _derived(copy))):
            raise sqlite3.DatabaseError("its lists or ranks don't follow from its records")


def mend(db: Db) -> list[str]:
    """Takes out damaged records and rebuilds. Returns a line for each; the caller must keep a copy."""
    db.execute("PRAGMA defer_foreign_keys = ON")
    db.execute("REINDEX")  # SQLite can't delete a row that its indexes have lost
    set_aside = salvage.set_aside(db)
    rebuild(db)
    return set_aside


def rebuild(db: Db) -> None:
    """Inside the caller's transaction. It refuses if a record itself is damaged."""
    _check_rows(db, ORIGINAL_TABLES)
    db.execute("PRAGMA defer_foreign_keys = ON")  # notes and corrections outlast their runs' rows
    db.execute("REINDEX")
    for table in DERIVED_TABLES:
        db.execute(f"DELETE FROM {table}")
    db.execute("DROP TABLE search")
    schema.create(db)
    with intact():
        for (digest,) in db.execute("SELECT digest FROM artifacts").fetchall():
            load_body(db, "artifacts", digest)
        for (digest,) in db.execute("SELECT digest FROM manifests").fetchall():
            load(db, digest, rehash=True)
        ids = []
        for arrival in db.execute("SELECT * FROM arrivals ORDER BY id").fetchall():
            if (run := load(db, arrival["digest"])) is None:
                raise sqlite3.DatabaseError(f"{arrival['digest']:.19} has lost its manifest")
            list_run(db, dict(arrival), run.manifest["spec"])
            ids.append(arrival["id"])
    listing.describe(db, ids)
    for (group,) in db.execute("SELECT DISTINCT grp FROM runs").fetchall():
        ranking.rerank(db, group)


def _check_rows(db: Db, tables: Iterable[str]) -> None:
    for table in tables:
        for row in db.execute(f"SELECT * FROM {table}"):
            checked(row)


def _derived(db: Db) -> Iterator[Any]:
    for table in DERIVED_TABLES:
        yield from map(tuple, db.execute(f"SELECT * FROM {table} ORDER BY 1"))
    for run_id, terms in db.execute("SELECT rowid, terms FROM search ORDER BY rowid"):
        yield run_id, set(terms.split())
