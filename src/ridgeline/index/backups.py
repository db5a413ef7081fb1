"""Whole copies of an index, and the rules for what a copy or an export may replace."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from . import find, repair, schema, store
from .schema import Db
from .staging import replacing

_DATABASE = b"SQLite format 3\0"
_LOGS = (b"\x37\x7f\x06\x82", b"\x37\x7f\x06\x83", b"\xd9\xd5\x05\xf9")  # write-ahead, and rollback


def check_destination(path: Path, index: Path, *, exporting: bool) -> None:
    """Refuses a path that a backup or an export must not replace.

    Call it before opening the index: closing any handle on a file drops the process's locks on it.
    """
    own = {Path(f"{index.resolve()}{ending}") for ending in store.FILES}
    if path.resolve() in own or (path.exists() and path.samefile(index)):
        raise ValueError(f"{path} is the index itself")
    if path.is_file():
        with path.open("rb") as file:
            header = file.read(100)
        if header.startswith((_DATABASE, *_LOGS)) and (exporting or not _is_backup(header)):
            raise ValueError(f"{path} is a database that this would destroy; choose another name")
    elif not exporting and (path.exists() or str(path) == "-"):
        raise ValueError(f"a backup must go to a regular file, not {path}")


def _is_backup(header: bytes) -> bool:
    """Ours, not from a later release, and not in write-ahead mode, as every index is."""
    version, application = int.from_bytes(header[60:64]), int.from_bytes(header[68:72])
    ours = application == schema.APPLICATION_ID and version <= schema.SCHEMA_VERSION
    return header.startswith(_DATABASE) and ours and header[18:20] == b"\1\1"


def require_runs(db: Db) -> int:
    """Returns the number of runs, or raises for none: an empty index must not replace a good copy."""
    if not (runs := find.count(db)):
        raise ValueError("the index has no runs, so nothing was written")
    return runs


def back_up(index: Path, path: Path) -> int:
    """A snapshot in one file, of the index's own version and with what is still in the write-ahead log.

    Returns its number of runs.
    """
    with store.as_stored(index) as db, store.current(db, index, whole=path.exists()) as current:
        runs = require_runs(current)
        with replacing(path) as staged, _copy(db, staged, "DELETE") as copy:
            _verify(copy if current is db else current)
    return runs


def restore(backup: Db, index: Path) -> Path | None:
    """Make the index a copy of the backup. What was there is renamed, not deleted; returns its new name."""
    require_runs(backup)
    index = index.resolve()
    kept, existed = store.unused_name(index, "replaced"), index.exists()
    # The logs go too: SQLite would apply one that stayed behind to the new file.
    aside = {Path(f"{index}{ending}"): Path(f"{kept}{ending}") for ending in store.FILES}
    with replacing(index, aside) as staged, _copy(backup, staged, "WAL") as copy:
        _verify(copy)
    return kept if existed else None


@contextmanager
def _copy(db: Db, path: Path, journal: str) -> Iterator[Db]:
    with closing(schema.connect(path)) as copy:
        schema.copy(db, copy, journal)
        yield copy


def _verify(copy: Db) -> None:
    """A damaged index is refused, so that it never replaces a sound one."""
    repair.verify(copy)
    repair.verify_search(copy)
