"""Named tuples as C structures: Python packs one to bytes, and kernel code reads its fields by name."""

import functools
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numba
import numpy as np
import torch
from torch import Tensor


@functools.cache
def _dtype(record: type) -> np.dtype:
    words: dict[type, type] = {int: np.int64, bool: np.int64, float: np.float64}
    return np.dtype(
        [(name, words.get(kind) or _dtype(kind)) for name, kind in record.__annotations__.items()]
    )


def record_type(record: type) -> Any:
    return numba.from_dtype(_dtype(record))


@functools.cache
def layout(record: type) -> struct.Struct:
    """The record's format. A nested record is given as its packed bytes."""
    codes: dict[type, str] = {int: "q", bool: "q", float: "d"}
    fields = record.__annotations__.values()
    return struct.Struct("".join(codes.get(kind) or f"{layout(kind).size}s" for kind in fields))


def address_words(record: type, start: int = 0) -> Iterator[int]:
    """Where each of the record's views keeps its address, in 64-bit words."""
    if record is View:
        yield start
        return
    for name, kind in record.__annotations__.items():
        if issubclass(kind, tuple):
            yield from address_words(kind, start + _dtype(record).fields[name][1] // 8)  # type: ignore[index]


def packer(record: type) -> Callable[..., Any]:
    """Makes a function that packs the record's fields, ready to be a field of another."""
    return layout(record).pack


# An element's kind holds its size in bytes in the low four bits.
E4M3, BF16, FP16, FP32, INT32, INT64 = 0x01, 0x02, 0x12, 0x04, 0x14, 0x08
SIZE_MASK = 0x0F
KINDS = {
    torch.float8_e4m3fn: E4M3,
    torch.bfloat16: BF16,
    torch.float16: FP16,
    torch.float32: FP32,
    torch.int32: INT32,
    torch.int64: INT64,
}


class View(NamedTuple):
    """A tensor's memory. Strides count elements, and are 0 for the axes that the tensor lacks."""

    address: int
    kind: int  # 0 for an absent tensor
    block: int
    row: int
    head: int
    step: int


# By rank: [step], [row, step], [row, head, step] and [block, row, head, step].
_PACKERS = [struct.Struct(fields).pack for fields in ("2q32x", "2q24xq", "2q8xq8xq", "2q8x3q", "6q")]
ABSENT = cast(View, bytes(layout(View).size))


def view(tensor: Tensor | None) -> View:
    """Packs a tensor's View. The caller keeps the tensor alive."""
    if tensor is None:
        return ABSENT
    strides = tensor.stride()
    return _PACKERS[len(strides)](tensor.data_ptr(), KINDS[tensor.dtype], *strides)  # type: ignore[return-value]


def view_of(address: int, kind: int, *, block: int = 0, row: int = 0, head: int = 0, step: int = 1) -> View:
    return _PACKERS[4](address, kind, block, row, head, step)  # type: ignore[return-value]
