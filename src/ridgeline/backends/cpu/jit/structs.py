"""Named tuples as C structures: Python packs one to bytes, and kernel code reads its fields by name.

Every field takes 8 bytes, and a nested struct lies in place. Kernel code reads a bool as an int.
"""

import functools
import struct
from typing import Any, NamedTuple, cast

import numba
import numpy as np
import torch
from torch import Tensor


@functools.cache
def _dtype(cls: type) -> np.dtype:
    words: dict[type, type] = {int: np.int64, bool: np.int64, float: np.float64}
    return np.dtype([(name, words.get(kind) or _dtype(kind)) for name, kind in cls.__annotations__.items()])


def struct_type(cls: type) -> Any:
    return numba.from_dtype(_dtype(cls))


@functools.cache
def layout(cls: type) -> struct.Struct:
    """The struct's format. A nested struct is given as its packed bytes."""
    codes: dict[type, str] = {int: "q", bool: "q", float: "d"}
    fields = cls.__annotations__.values()
    return struct.Struct("".join(codes.get(kind) or f"{layout(kind).size}s" for kind in fields))


@functools.cache
def address_words(cls: type, start: int = 0) -> dict[str, int]:
    """Where each of the struct's views, nested ones included, keeps its address, in 8-byte words."""
    found = {}
    for name, kind in cls.__annotations__.items():
        word = start + _dtype(cls).fields[name][1] // 8  # type: ignore[index]
        if kind is View:
            found[name] = word
        elif issubclass(kind, tuple):
            found |= address_words(kind, word)
    return found


def pack[Struct: tuple](value: Struct) -> Struct:
    """Packs a struct, ready to be a field of another."""
    return layout(type(value)).pack(*value)  # type: ignore[return-value]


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
    """A tensor's memory, as four axes. Strides count elements, and are 0 for the axes that the tensor lacks.

    rank 1:                   [step]
    rank 2:        [row,       step]
    rank 3:        [row, head, step]
    rank 4: [block, row, head, step]
    """

    address: int
    kind: int  # 0 for an absent tensor
    block: int
    row: int
    head: int
    step: int


# By rank. The padding leaves the missing strides 0.
_PACKERS = [struct.Struct(fields).pack for fields in ("2q32x", "2q24xq", "2q8xq8xq", "2q8x3q", "6q")]
_pack_view = layout(View).pack
ABSENT = cast(View, bytes(layout(View).size))


def view(tensor: Tensor | None) -> View:
    """Packs a tensor's View. The caller keeps the tensor alive."""
    if tensor is None:
        return ABSENT
    strides = tensor.stride()
    return _PACKERS[len(strides)](tensor.data_ptr(), KINDS[tensor.dtype], *strides)  # type: ignore[return-value]


def view_of(address: int, kind: int, *, block: int = 0, row: int = 0, head: int = 0, step: int = 1) -> View:
    return _pack_view(address, kind, block, row, head, step)  # type: ignore[return-value]
