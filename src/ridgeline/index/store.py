"""The SQLite file. Each use is one transaction, so readers see a snapshot and a kill leaves no half write."""

import os
import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib import resources
from pathlib import Path

# It covers schema.sql and what listing.py and ranking.py derive. Every earlier version must keep opening, so
# raising it takes a migration and a new file in tests/index/stored.
SCHEMA_VERSION = 1
APPLICATION_ID = int.from_bytes(b"RdgI")
_STAMP = {"application_id": APPLICATION_ID, "user_version": SCHEMA_VERSION}
WAIT_S = 600  # for another writer
_LARGE_CACHE = "PRAGMA cache_size = -262144"  # KiB
_NEEDS = "3.25 or later, with FTS5 and JSON"

Db = sqlite3.Connection


class NotFound(ValueError):  # noqa: N818
    """No such run, group or note."""


class Unavailable(ValueError):  # noqa: N818
    """The file can't be used as an index, at least not now."""


def location(path: Path | None = None) -> Path:
    if chosen := path or os.environ.get("RIDGELINE_DB"):
        return Path(chosen).expanduser()
    from platformdirs import user_data_path

    return user_data_path("ridgeline", appauthor=False) / "index.db"


def existing(path: Path | None = None) -> Path:
    """The location, for a use to which an empty index would be a wrong answer."""
    if not (path := location(path)).exists():
        raise Unavailable(f"there is no index at {path}")
    return path


def is_read_only(path: Path) -> bool:
    """The folder counts too, since SQLite keeps its log and locks beside the file."""
    return path.exists() and not all(os.access(each, os.W_OK) for each in (path, path.resolve().parent))


@contextmanager
def reading(path: Path | None = None) -> Iterator[Db]:
    """An index that doesn't exist yet reads as an empty one, and is not created."""
    path = location(path)
    with _explained(path):
        if path.exists():
            with _reader(path) as db:
                db.execute("BEGIN")
                if _has_schema(db, path):
                    yield db
                    return
        with closing(_connect(None)) as db:
            _create_schema(db)
            yield db


@contextmanager
def writing(path: Path | None = None) -> Iterator[Db]:
    """Commits when the block ends, unless it raises. Writers take turns."""
    path = location(path)
    if is_read_only(path):
        raise Unavailable(f"can't write to the index {path}: it or its folder is read-only")
    with _explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(_connect(path)) as db:
            db.execute("BEGIN")
            _has_schema(db, path)  # before anything changes in a file that isn't ours
            db.execute("COMMIT")
            db.execute("PRAGMA foreign_keys = ON")
            db.execute(_LARGE_CACHE)
            _take_turn(db)
            if not _has_schema(db, path):
                _create_schema(db)
            yield db
            db.execute("COMMIT")


@contextmanager
def _reader(path: Path) -> Iterator[Db]:
    """SQLite makes a log even to read. In a read-only folder it can't, and beside a read-only file it leaves
    one that stops later writers. So an idle read-only index is read without locks, and watched for change.
    """
    before, log = path.stat().st_mtime_ns, Path(f"{path.resolve()}-wal")
    unlocked = is_read_only(path) and not log.exists()
    try:
        with closing(_connect(path, immutable=unlocked)) as db:
            yield db
    finally:
        if unlocked and path.stat().st_mtime_ns != before:
            raise Unavailable(f"the index {path} changed while it was being read; try again")


def _connect(path: Path | None, *, immutable: bool = False) -> Db:
    address = f"{path.absolute().as_uri()}?immutable={immutable:d}" if path else ":memory:"
    db = sqlite3.connect(address, uri=True, isolation_level=None, timeout=30)
    db.row_factory = sqlite3.Row
    db.execute("PRAGMA temp_store = MEMORY")
    return db


def _take_turn(db: Db) -> None:
    # In short waits, because SQLite's own can't be interrupted and doesn't cover the change of journal.
    db.execute("PRAGMA busy_timeout = 200")
    deadline = time.monotonic() + WAIT_S
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("BEGIN IMMEDIATE")
            return
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _has_schema(db: Db, path: Path) -> bool:
    application, version = (db.execute(f"PRAGMA {name}").fetchone()[0] for name in _STAMP)
    if version > SCHEMA_VERSION and application == APPLICATION_ID:
        raise Unavailable(
            f"{path} has schema version {version}, newer than this Ridgeline's {SCHEMA_VERSION}; "
            "upgrade Ridgeline"
        )
    if application != APPLICATION_ID and db.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise Unavailable(f"{path} is another program's database, not a Ridgeline index")
    return application == APPLICATION_ID


def _create_schema(db: Db) -> None:
    # Statement by statement: `executescript` would commit first.
    for statement in resources.files(__package__).joinpath("schema.sql").read_text().split(";\n"):
        db.execute(statement)
    for name, value in _STAMP.items():
        db.execute(f"PRAGMA {name} = {value}")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    if path.is_dir():
        raise Unavailable(f"{path} is a folder; name the index's file, such as {path / 'index.db'}")
    try:
        yield
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        # Without SQLite's code, it came from lookup.py or from stored text that isn't UTF-8.
        code = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")
        if code.startswith("SQLITE_CORRUPT") and not isinstance(error, sqlite3.ProgrammingError):
            advice = "restore a copy, or import an export into a new file"
            raise Unavailable(f"the index {path} is damaged ({error!s:.100}); {advice}") from None
        needs = f" (this is SQLite {sqlite3.sqlite_version}; the index needs {_NEEDS})"
        lacking = re.match("no such (module|function|table: json_each)", str(error))
        raise Unavailable(f"can't use the index {path}: {error}{needs * bool(lacking)}") from None


def check_structure(db: Db) -> None:
    """Reads the whole file."""
    db.execute(_LARGE_CACHE)
    if (finding := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
        raise sqlite3.DatabaseError(finding.splitlines()[-1])
