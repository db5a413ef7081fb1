"""The SQLite file. Each use is one transaction, so readers see a snapshot and a kill leaves no half write."""

import os
import re
import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from itertools import count
from pathlib import Path

from . import schema
from .schema import APPLICATION_ID, SCHEMA_VERSION, Db
from .staging import replacing

WAIT_S = 600  # for another writer
FILES = ("", "-wal", "-shm", "-journal")  # endings of an index's own file and of SQLite's beside it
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
def reading(path: Path | None = None, *, untouched: bool = False, whole: bool = False) -> Iterator[Db]:
    """An index that doesn't exist yet reads as an empty one, and is not created.

    One from an earlier release is upgraded: in memory if it is read-only or to stay `untouched`. With
    `whole`, an upgrade in memory refuses damaged records instead of leaving them out.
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
            with closing(schema.in_memory(_last_upgraded(path, changed, whole))) as db:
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
            if 0 < _version(db, path) < SCHEMA_VERSION:
                _upgrade_in_place(db, path)
                _take_turn(db)
            if not _version(db, path):
                schema.create(db)
            schema.keep_checksums(db)
            yield db
            db.execute("COMMIT")


@contextmanager
def as_stored(path: Path) -> Iterator[Db]:
    """To read an index of any version, without upgrading it."""
    with _explained(path), _reader(path) as db:
        yield db


@contextmanager
def current(db: Db, path: Path, *, whole: bool) -> Iterator[Db]:
    """What `as_stored` gave, or else a copy in memory with today's schema."""
    if _version(db, path) == SCHEMA_VERSION:
        yield db
    else:
        with closing(_upgraded(db, path, whole)) as copy:
            yield copy


def unused_name(path: Path, label: str) -> Path:
    """Such as `index.db.replaced-1`."""
    names = (f"{path.resolve()}.{label}-{number}" for number in count(1))
    return Path(next(name for name in names if not any(os.path.lexists(name + end) for end in FILES)))


def keep(path: Path, label: str) -> Path:
    """Copy the index beside itself, as it was before the caller's open transaction. Returns the copy."""
    kept = unused_name(path, label)
    with _reader(path) as db, replacing(kept) as staged, closing(schema.connect(staged)) as copy:
        _version(db, path)  # takes the lock, for which a copy would wait without end
        staged.chmod(path.stat().st_mode)
        schema.copy(db, copy, "WAL")
    return kept


def report(set_aside: list[str], kept: Path) -> None:
    if set_aside:
        print(f"Set aside, and kept in {kept}:", *set_aside, sep="\n  ", file=sys.stderr)


def _upgrade_in_place(db: Db, path: Path) -> None:
    """Commits, so that a write that then fails doesn't leave another copy each time."""
    from .upgrades import upgrade  # slow to import, and rarely needed

    version = _version(db, path)
    set_aside = upgrade(db, version)
    kept = keep(path, f"v{version}")
    db.execute("COMMIT")
    print(
        f"Upgraded the index to version {SCHEMA_VERSION}. Version {version} is kept as {kept}.",
        file=sys.stderr,
    )
    report(set_aside, kept)


def _upgraded(db: Db, path: Path, whole: bool) -> Db:
    from .upgrades import upgrade

    version, copy = _version(db, path), schema.in_memory(db)
    if not version:
        schema.create(copy)
        return copy
    copy.execute("BEGIN")
    set_aside = upgrade(copy, version)
    copy.execute("COMMIT")
    if set_aside and whole:
        copy.close()
        raise sqlite3.DatabaseError(set_aside[0])
    report(set_aside, path)
    return copy


@lru_cache(maxsize=1)  # a server would otherwise do it for every request
def _last_upgraded(path: Path, changed: tuple[int, ...], whole: bool) -> Db:
    with _reader(path) as db:
        return _upgraded(db, path, whole)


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
