"""Working memory: each worker's scratch, and buffers that last for one call."""

import ctypes
import itertools
import threading

import numpy as np

from .host import CACHE_LINE

SCRATCH_BYTES = (2 << 20) - CACHE_LINE  # for each worker, after a line that its kernel keeps
SPARE_BYTES = 3 << 20  # for each calling thread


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
    """The workers' tiles, kept for each calling thread because fresh pages are slow to touch."""

    buffer = Buffer(0)

    def __init__(self) -> None:
        self.spare = Buffer(SPARE_BYTES)

    def reserve(self, workers: int) -> Buffer:
        if self.buffer.size < workers * (CACHE_LINE + SCRATCH_BYTES):
            self.buffer = Buffer(workers * (CACHE_LINE + SCRATCH_BYTES))
        return self.buffer


def borrow(size: int) -> Buffer:
    """A buffer that is the calling thread's until it borrows another. A small one needs no allocation."""
    return scratches.spare if size <= SPARE_BYTES else Buffer(size)


def carve(*sizes: int) -> list[int]:
    """Lays out regions of that many floats in a worker's scratch, and returns their aligned offsets."""
    line = CACHE_LINE // 4
    *offsets, end = itertools.accumulate((size + -size % line for size in sizes), initial=0)
    if 4 * end > SCRATCH_BYTES:
        raise ValueError(f"expected tiles of at most {SCRATCH_BYTES} bytes, got {4 * end}")
    return offsets


scratches = _Scratch()
