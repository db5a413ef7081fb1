"""The SQLite file. Each use is one transaction, so readers see a snapshot and a kill leaves no half write."""

import os
import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path

from . import schema
from .schema import APPLICATION_ID, SCHEMA_VERSION, Db

WAIT_S = 600  # for another writer
_NEEDS = "3.25 or later, with FTS5 and JSON"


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
def reading(path: Path | None = None, *, untouched: bool = False) -> Iterator[Db]:
    """An index that doesn't exist yet reads as an empty one, and is not created.

    One from an earlier release is upgraded: in memory if it is read-only or to stay `untouched`.
    """
    path, version = location(path), 0
    with _explained(path):
        if path.exists():
            with _reader(path) as db:
                if (version := _version(db, path)) == SCHEMA_VERSION:
                    yield db
                    return
        if not version:
            with closing(schema.connect()) as db:
                schema.create(db)
                yield db
        elif untouched or is_read_only(path):
            changed = tuple(file.stat().st_mtime_ns for file in (path, _log(path)) if file.exists())
            with closing(schema.in_memory(_upgraded(path, changed))) as db:
                yield db
        else:
            with writing(path):
                pass
            with _reader(path) as db:
                yield db


@contextmanager
def writing(path: Path | None = None) -> Iterator[Db]:
    """Commits when the block ends, unless it raises. Writers take turns."""
    path = location(path)
    if is_read_only(path):
        raise Unavailable(f"can't write to the index {path}: it or its folder is read-only")
    with _explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(schema.connect(path)) as db:
            db.execute("BEGIN")
            _version(db, path)  # before anything changes in a file that isn't ours
            db.execute("COMMIT")
            db.execute("PRAGMA foreign_keys = ON")
            db.execute(schema.LARGE_CACHE)
            _take_turn(db)
            _make_current(db, path)
            yield db
            db.execute("COMMIT")


def _make_current(db: Db, path: Path) -> None:
    if not (version := _version(db, path)):
        schema.create(db)
    elif version < SCHEMA_VERSION:
        from .upgrades import upgrade  # slow to import, and rarely needed

        upgrade(db, version)
    schema.keep_checksums(db)


@lru_cache(maxsize=1)  # a server would otherwise do it for every request
def _upgraded(path: Path, changed: tuple[int, ...]) -> Db:
    with _reader(path) as db:
        copy = schema.in_memory(db)
    copy.execute("BEGIN")
    _make_current(copy, path)
    copy.execute("COMMIT")
    return copy


def _log(path: Path) -> Path:
    return Path(f"{path.resolve()}-wal")


@contextmanager
def _reader(path: Path) -> Iterator[Db]:
    """SQLite makes a log even to read. In a read-only folder it can't, and beside a read-only file it leaves
    one that stops later writers. So an idle read-only index is read without locks, and watched for change.
    """
    before = path.stat().st_mtime_ns
    unlocked = is_read_only(path) and not _log(path).exists()
    try:
        with closing(schema.connect(path, immutable=unlocked)) as db:
            db.execute("BEGIN")
            yield db
    finally:
        if unlocked and path.stat().st_mtime_ns != before:
            raise Unavailable(f"the index {path} changed while it was being read; try again")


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


def _version(db: Db, path: Path) -> int:
    """0 for an empty file."""
    application, version = (
        db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")
    )
    if application != APPLICATION_ID:
        if db.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise Unavailable(f"{path} is another program's database, not a Ridgeline index")
        return 0
    if version > SCHEMA_VERSION:
        raise Unavailable(
            f"{path} has schema version {version}, newer than this Ridgeline's {SCHEMA_VERSION}; "
            "upgrade Ridgeline"
        )
    if version < 1:
        raise sqlite3.DatabaseError(f"its schema version is {version}")
    if version == SCHEMA_VERSION:
        schema.check_columns(db)
    return version


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    if path.is_dir():
        raise Unavailable(f"{path} is a folder; name the index's file, such as {path / 'index.db'}")
    try:
        yield
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        # Without SQLite's code, it came from one of our checks or from stored text that isn't UTF-8.
        code = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")
        if code.startswith("SQLITE_CORRUPT") and not isinstance(error, sqlite3.ProgrammingError):
            advice = "try `ridgeline index rebuild`, or else `ridgeline index restore` a backup"
            raise Unavailable(f"the index {path} is damaged ({error!s:.100}); {advice}") from None
        needs = f" (this is SQLite {sqlite3.sqlite_version}; the index needs {_NEEDS})"
        lacking = re.match("no such (module|function|table: json_each)", str(error))
        raise Unavailable(f"can't use the index {path}: {error}{needs * bool(lacking)}") from None
