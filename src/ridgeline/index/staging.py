"""Replaces a file in one step, so that a failure or a kill leaves the earlier one."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

_PREFIX = ".ridgeline-partial-"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to write, which takes the place of `path` when the block ends without an error."""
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
            staged.replace(target)
    except OSError as error:
        error.filename = str(path)  # not the temporary file's
        raise


def _clear_abandoned(folder: Path) -> None:
    """What killed processes left. In a container, one of them may have had this process's id."""
    for entry in folder.glob(f"{_PREFIX}*"):
        owner = re.match(rf"{re.escape(_PREFIX)}([0-9]{{1,9}})-", entry.name)
        if owner and (int(owner[1]) == os.getpid() or not psutil.pid_exists(int(owner[1]))):
            shutil.rmtree(entry, ignore_errors=True)
