"""Whole copies of an index, and the rules for what a copy or an export may replace."""

import sqlite3
from contextlib import closing
from itertools import count
from pathlib import Path

from . import find, repair, schema
from .schema import Db
from .staging import replacing

_FILES = ("", "-wal", "-shm")  # endings of an index's own file, its write-ahead log and that log's index


def check_destination(path: Path, index: Path, *, exporting: bool) -> None:
    """Refuses a path that a backup or an export must not replace.

    Call it before opening the index: closing any handle on a file drops the process's locks on it.
    """
    own = {Path(f"{index.resolve()}{ending}") for ending in _FILES}
    if path.resolve() in own or (path.exists() and path.samefile(index)):
        raise ValueError(f"{path} is the index itself")
    if path.is_file():
        with path.open("rb") as file:
            header = file.read(19)
        # A backup is a database too, but only one that is written to is in write-ahead mode.
        if header.startswith(b"SQLite format 3\0") and (exporting or header[18:] == b"\2"):
            raise ValueError(f"{path} is a database that this would destroy; choose another name")
    elif not exporting and (path.exists() or str(path) == "-"):
        raise ValueError(f"a backup must go to a regular file, not {path}")


def require_runs(db: Db) -> int:
    """Returns the number of runs, or raises for none: an empty index must not replace a good copy."""
    if not (runs := find.count(db)):
        raise ValueError("the index has no runs, so nothing was written")
    return runs


def back_up(db: Db, path: Path) -> int:
    """A snapshot in one file, with what is still in the write-ahead log. Returns its number of runs."""
    runs = require_runs(db)
    with replacing(path) as staged:
        _copy(db, staged)
    return runs


def restore(backup: Db, index: Path) -> Path | None:
    """Make the index a copy of the backup. What was there is renamed, not deleted; returns its new name."""
    require_runs(backup)
    index = index.resolve()
    names = (Path(f"{index}.replaced-{number}") for number in count(1))
    kept = next(name for name in names if not name.exists()) if index.exists() else None
    with replacing(index) as staged:
        _copy(backup, staged)
        for ending in _FILES:  # SQLite would apply a log that stayed behind to the new file
            if (file := Path(f"{index}{ending}")).exists():
                file.rename(f"{kept}{ending}") if kept else file.unlink()
    return kept


def _copy(db: Db, path: Path) -> None:
    """A damaged index is refused, so that it never replaces a sound one."""
    with closing(schema.connect(path)) as copy:
        try:
            db.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")
        except sqlite3.OperationalError as error:  # such as a full disk
            raise OSError(None, str(error)) from None
        repair.verify(copy)
        repair.verify_search(copy)
