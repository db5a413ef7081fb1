"""Rounds a tile to block-scaled FP8, bit for bit as the reference does."""

import triton
import triton.language as tl

from .. import fp8_format

BLOCK = tl.constexpr(fp8_format.BLOCK)
SCALE_PER_UNIT = tl.constexpr(1 / fp8_format.E4M3_MAX)
MIN_SCALE = tl.constexpr(fp8_format.MIN_SCALE)


@triton.jit
def round_to_odd(values):
    """Cuts to fp16's precision, setting the last bit if any was lost. Two more roundings then act as one."""
    bits = values.to(tl.int32, bitcast=True)
    return ((bits | ((bits & 0x1FFF) + 0x1FFF)) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def to_fp8(tile, AXIS: tl.constexpr, ROUNDS_TWICE: tl.constexpr):
    """Returns a quantised tile and its scale: one for each row if AXIS is 1, or one in all if None."""
    # As integers, NaNs are the largest magnitudes, so they reach the scale as they do in PyTorch.
    if tile.dtype == tl.float32:
        largest = tl.max(tile.to(tl.int32, bitcast=True) & 0x7FFFFFFF, AXIS, keep_dims=True)
    else:
        largest = tl.max(tile.to(tl.int16, bitcast=True) & 0x7FFF, AXIS, keep_dims=True).to(tl.int16)
    scale = largest.to(tile.dtype, bitcast=True).to(tl.float32) * SCALE_PER_UNIT
    scale = tl.maximum(scale, MIN_SCALE, propagate_nan=tl.PropagateNan.ALL)
    # One correction with an exactly rounded reciprocal gives the exactly rounded quotient.
    reciprocal = tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
    values = tile.to(tl.float32)
    quotient = values * reciprocal
    excess = tl.fma(quotient, tl.broadcast_to(scale, tile.shape), values * -1.0)
    quotient = tl.fma(excess, tl.broadcast_to(reciprocal * -1.0, tile.shape), quotient)
    return (round_to_odd(quotient) if ROUNDS_TWICE else quotient).to(tl.float8e4nv), scale
