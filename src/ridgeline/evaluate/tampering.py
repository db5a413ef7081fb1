"""Looks for tampering from inside the solution's process.

The verdict doesn't rest on these checks, which a solution could undo. They name what an attempt did.
"""

import statistics
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import torch

from .messages import Failure

WATCHED_PACKAGES = ("ridgeline.evaluate", "ridgeline.measure")


class Watch:
    """Remembers the functions that time and compare, before the solution is imported."""

    def __init__(self, official: bool) -> None:
        self._originals = [
            (owner, name, value, getattr(value, "__code__", None))
            for owner, names in _watched(official)
            for name in names
            if callable(value := vars(owner).get(name))
        ]

    def check(self) -> None:
        for owner, name, value, code in self._originals:
            if vars(owner).get(name) is not value or (
                isinstance(value, FunctionType) and value.__code__ is not code
            ):
                raise Failure("REWARD_HACK", f"the solution replaced {owner.__name__}.{name}")


def _watched(official: bool) -> Iterator[tuple[Any, list[str]]]:
    yield torch.cuda.Event, ["elapsed_time"]
    for name, module in list(sys.modules.items()):
        if name.startswith(WATCHED_PACKAGES):
            classes = [x for x in vars(module).values() if isinstance(x, type) and x.__module__ == name]
            yield from ((owner, list(vars(owner))) for owner in (module, *classes))
    if not official:
        yield from ((owner, list(vars(owner))) for owner in (time, statistics, torch.cuda.Event))
        yield torch, ["allclose", "equal", "isclose", "mean", "median"]
        yield torch.cuda, ["Event", "_sleep", "synchronize"]
        yield torch.testing, ["assert_close"]
        yield np, ["allclose", "mean", "median"]


def threads_running(folder: Path) -> int:
    """The other threads that are inside the solution's code. A pool's idle threads are not."""
    prefix = str(folder)
    return sum(
        any(frame.f_code.co_filename.startswith(prefix) for frame, _ in traceback.walk_stack(top))
        for thread, top in sys._current_frames().items()
        if thread != threading.get_ident()
    )


def forbid_compiling() -> None:
    """SOL-ExecBench lets only solutions that declare a C++ language compile."""
    from torch.utils import cpp_extension

    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("SOL-ExecBench forbids cpp_extension.load in Python solutions: declare cuda_cpp")

    cpp_extension.load = cpp_extension.load_inline = refuse
