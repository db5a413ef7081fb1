"""Working memory: each worker's scratch, and buffers that last for one call."""

import ctypes
import itertools
import threading
from collections import namedtuple
from typing import Any

import numpy as np

from .host import CACHE_LINE

# | header: one cache line | worker 0's scratch | header | worker 1's scratch | ...
SCRATCH_BYTES = (2 << 20) - CACHE_LINE
SPARE_BYTES = 3 << 20


class Buffer:
    """Uninitialised memory, aligned to a cache line. NumPy asks for huge pages when it is large."""

    def __init__(self, size: int) -> None:
        self.size = size
        padded = np.empty(size + CACHE_LINE, np.uint8).data
        start = ctypes.addressof(ctypes.c_char.from_buffer(padded))
        self.memory, self.address = padded[-start % CACHE_LINE :], start + -start % CACHE_LINE

    def data_ptr(self) -> int:
        return self.address


class _Scratch(threading.local):
    """The workers' scratch, kept for each calling thread because fresh pages are slow to touch."""

    buffer = Buffer(0)

    def reserve(self, workers: int) -> Buffer:
        if self.buffer.size < workers * (CACHE_LINE + SCRATCH_BYTES):
            self.buffer = Buffer(workers * (CACHE_LINE + SCRATCH_BYTES))
        return self.buffer


class Spare(threading.local):
    """Lends a buffer for one call. Each calling thread keeps one, so a small loan needs no allocation."""

    def __init__(self) -> None:
        self._kept = Buffer(SPARE_BYTES)

    def borrow(self, size: int) -> Buffer:
        """The buffer is the thread's until it borrows from this spare again."""
        return self._kept if size <= SPARE_BYTES else Buffer(size)


def carve(**sizes: int) -> Any:
    """Lays out regions of that many floats in a worker's scratch. Returns their aligned offsets, by name."""
    line = CACHE_LINE // 4
    *offsets, end = itertools.accumulate((size + -size % line for size in sizes.values()), initial=0)
    if 4 * end > SCRATCH_BYTES:
        raise ValueError(f"expected regions of at most {SCRATCH_BYTES} bytes, got {4 * end}")
    return namedtuple("Offsets", sizes)._make(offsets)  # type: ignore[attr-defined]


scratches = _Scratch()
borrow = Spare().borrow  # for an op's own use: the matrix core has another
