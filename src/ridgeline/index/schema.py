"""The index's tables, and the checksum that ends each row. SQLite has none of its own."""

import sqlite3
import zlib
from collections.abc import Sequence
from contextlib import closing
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

# It covers schema.sql and what listing.py and ranking.py derive. Every earlier version must keep opening, so
# raising it takes a step in upgrades.py and a new file in tests/index/stored.
SCHEMA_VERSION = 2
APPLICATION_ID = int.from_bytes(b"RdgI")

ORIGINAL_TABLES = ("manifests", "projects", "sources", "artifacts", "arrivals", "corrections", "notes")
DERIVED_TABLES = ("runs", "boards")  # and `search`, whose terms SQLite checks against its own index of them
LARGE_CACHE = "PRAGMA cache_size = -262144"  # KiB

Db = sqlite3.Connection


def connect(path: Path | None = None, *, immutable: bool = False) -> Db:
    """Without a path, an empty database in memory."""
    address = f"{path.absolute().as_uri()}?immutable={immutable:d}" if path else ":memory:"
    db = sqlite3.connect(address, uri=True, isolation_level=None, timeout=30, check_same_thread=False)
    db.row_factory = sqlite3.Row
    db.execute("PRAGMA temp_store = MEMORY")
    db.create_function("checksum", -1, lambda *values: checksum(values), deterministic=True)
    return db


def in_memory(db: Db) -> Db:
    db.backup(copy := connect())
    return copy


def copy(db: Db, target: Db, journal: str) -> None:
    """Page by page, so with any damage. The copy gets this journal mode."""
    try:
        db.backup(target)
        target.execute(f"PRAGMA journal_mode = {journal}")
    except sqlite3.OperationalError as error:  # such as a full disk
        raise OSError(None, str(error)) from None


def create(db: Db) -> None:
    """Whichever tables and indexes are missing."""
    # Statement by statement: `executescript` would commit first.
    for statement in resources.files(__package__).joinpath("schema.sql").read_text().split(";\n"):
        db.execute(statement)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")


def _columns(db: Db) -> dict[str, list[str]]:
    return {
        table: [column[0] for column in db.execute(f"SELECT * FROM {table} LIMIT 0").description]
        for table in ORIGINAL_TABLES + DERIVED_TABLES
    }


@cache
def columns() -> dict[str, list[str]]:
    """The columns' names, by table."""
    with closing(connect()) as db:
        create(db)
        return _columns(db)


def check_columns(db: Db) -> None:
    if _columns(db) != columns():
        raise sqlite3.DatabaseError("a table's columns have changed")


def checksum(values: tuple[Any, ...]) -> int:
    return zlib.crc32(ascii(values).encode())  # unlike `repr`, the same under every version of Unicode


def checked[Row: (sqlite3.Row, Sequence[Any])](row: Row) -> Row:
    """A whole row, as `SELECT *` gives it, if it is as it was written."""
    if checksum(tuple(row[:-1])) != row[-1]:
        raise sqlite3.DatabaseError(f"the row {row[0]!r:.24} fails its checksum")
    return row


def checksum_of(table: str, prefix: str = "") -> str:
    """The SQL expression for the checksum of a row of this table."""
    return f"checksum({', '.join(prefix + name for name in columns()[table][:-1])})"


def keep_checksums(db: Db) -> None:
    """From now on, this connection's writes set them. A row that was damaged before an update stays so."""
    for table, names in columns().items():
        update, value = f"UPDATE {table} SET checksum", checksum_of(table)
        db.execute(
            f"""CREATE TEMP TRIGGER IF NOT EXISTS {table}_inserted AFTER INSERT ON {table}
                BEGIN {update} = {value} WHERE rowid = new.rowid; END"""
        )
        db.execute(
            f"""CREATE TEMP TRIGGER IF NOT EXISTS {table}_updated
                AFTER UPDATE OF {", ".join(names[:-1])} ON {table}
                WHEN old.checksum = {checksum_of(table, "old.")}
                BEGIN {update} = {value} WHERE rowid = new.rowid; END"""
        )
