"""Replaces a file in one step, so that a failure or a kill leaves the earlier one."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

_PREFIX = ".ridgeline-partial-"


@contextmanager
def replacing(path: Path, aside: Mapping[Path, Path] | None = None) -> Iterator[Path]:
    """Gives a file to write, which takes the place of `path` when the block ends without an error.

    `aside` gives new names to files that must make way for it. They move only once it is on the disk.
    """
    target = path.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _clear_abandoned(target.parent)
        mode = target.stat().st_mode if target.exists() else None
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f"{_PREFIX}{os.getpid()}-") as folder:
            yield (staged := Path(folder, target.name))
            with staged.open("r+b") as file:
                os.fsync(file.fileno())
            if mode is not None:
                staged.chmod(mode)
            _swap(staged, target, aside or {})
    except OSError as error:
        error.filename = str(path)  # not the temporary file's
        raise


def _swap(staged: Path, target: Path, aside: Mapping[Path, Path]) -> None:
    try:
        for old, new in aside.items():
            if old.exists():
                old.replace(new)
        staged.replace(target)
    except BaseException:
        for old, new in reversed(list(aside.items())):
            if new.exists():
                new.replace(old)
        raise


def _is_running(pid: int) -> bool:
    if os.name != "posix":  # where signal 0 is not a mere question
        return True
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)  # it may be another user's
    return True


def _clear_abandoned(folder: Path) -> None:
    """What killed processes left. In a container, one of them may have had this process's id."""
    for entry in folder.glob(f"{_PREFIX}*"):
        owner = re.match(rf"{re.escape(_PREFIX)}([0-9]{{1,9}})-", entry.name)
        if owner and (int(owner[1]) == os.getpid() or not _is_running(int(owner[1]))):
            shutil.rmtree(entry, ignore_errors=True)
