"""The table of weight formats: for each, how one block along K is scaled and added to a tile's sums."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..fp8_rounding import to_fp8
from ..launch import offset, synchronize_warps
from ..tile_math import dot


class Scales(NamedTuple):
    """Pointers to a tile's scales for the first block along K, and the strides from block to block."""

    rows: Any
    row_step: Any
    columns: Any
    column_step: Any


class Arithmetic(NamedTuple):
    """What the GPU and the output's dtype ask of an FP8 product. A compile-time value."""

    exact: bool = False  # FP8 tensor cores keep about 14 bits of a sum, which is enough only for bf16
    rounds_twice: bool = False  # see `Gpu.rounds_fp8_twice`
    tensor_memory: bool = False  # see `Gpu.has_tensor_memory`


@triton.jit
def _add_scaled(acc, x, weight, row_scale, column_scale, ARITHMETIC: tl.constexpr):
    if ARITHMETIC.exact:
        x, weight = x.to(tl.float16), weight.to(tl.float16)
    acc += tl.dot(x, weight.T) * (row_scale[:, None] * column_scale)
    if ARITHMETIC.tensor_memory:
        # Triton 3.6 lets the next product overwrite this one while other warps still read it.
        synchronize_warps()
    return acc


class WeightFormat(NamedTuple):
    """A compile-time value. It holds no function, which Triton 3.6 couldn't report to a compile hook."""

    has_fp8_x: bool  # x is FP8, with a scale for each row and block, from the kernel launched just before
    quantizes: bool = False  # each block of a float weight is rounded to FP8 once it is loaded


FORMATS = {
    "float": WeightFormat(has_fp8_x=False),
    "fp8": WeightFormat(has_fp8_x=True),
    "float-as-fp8": WeightFormat(has_fp8_x=True, quantizes=True),
}


@triton.jit
def add_block(acc, x, weight, scales, step, FORMAT: tl.constexpr, ARITHMETIC: tl.constexpr):
    if FORMAT.has_fp8_x:
        row_scale = tl.load(scales.rows + offset(step, scales.row_step))
        if FORMAT.quantizes:
            weight, column_scale = to_fp8(weight, None, ARITHMETIC.rounds_twice)
        else:
            column_scale = tl.load(scales.columns + offset(step, scales.column_step))
        acc = _add_scaled(acc, x, weight, row_scale, column_scale, ARITHMETIC)
    else:
        acc = dot(x, weight.T, acc)
    return acc
