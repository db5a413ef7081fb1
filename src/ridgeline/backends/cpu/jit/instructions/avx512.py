"""AVX-512's own instructions. All but `emit_exp2` also need its BF16 and VBMI extensions."""

import math
import struct
from collections.abc import Callable

from llvmlite import ir

from ..emit import call, constant, emit_load, f32, filled, i8, i16, i32


class _BFloatType(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_FLOATS, _BYTES = ir.VectorType(f32, 16), ir.VectorType(i8, 64)
_BFLOATS, _PAIRS = ir.VectorType(_BFloatType(), 16), ir.VectorType(_BFloatType(), 32)


def emit_exp2(builder: ir.IRBuilder, x: ir.Value, of_fraction: Callable[[ir.Value], ir.Value]) -> ir.Value:
    """2^x, given a function for 2^f on [0, 1)."""
    every_lane, round_down = (filled(_FLOATS, 0), i16(-1), i32(4)), i32(9)
    fraction = call(builder, "llvm.x86.avx512.mask.reduce.ps.512", _FLOATS, x, round_down, *every_lane)
    return call(builder, "llvm.x86.avx512.mask.scalef.ps.512", _FLOATS, of_fraction(fraction), x, *every_lane)


def emit_to_bf16(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    rounded = call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", _BFLOATS, vector)
    return builder.bitcast(rounded, ir.VectorType(i16, 16))


def emit_two_to_bf16(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Rounds two vectors into one: the first's numbers, then the second's."""
    both = call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _PAIRS, second, first)
    return builder.bitcast(both, ir.VectorType(i16, 32))


def emit_dot_pairs(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
    """Adds to each lane of `total` the dot product of that lane's bf16 pairs in `a` and `b`."""
    a, b = (builder.bitcast(operand, _PAIRS) for operand in (a, b))
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, total, a, b)


def _emit_look_up(builder: ir.IRBuilder, low: ir.Value, high: ir.Value, indices: ir.Value) -> ir.Value:
    """Picks bytes from a table of 128, which is given as two halves."""
    return call(builder, "llvm.x86.avx512.vpermi2var.qi.512", _BYTES, low, indices, high)


def _e4m3_as_bf16(magnitude: int) -> tuple[int, int]:
    """The low byte and the high one."""
    exponent, fraction = divmod(magnitude, 8)
    value = math.ldexp(fraction + 8, exponent - 10) if exponent else math.ldexp(fraction, -9)
    return struct.unpack("2xbb", struct.pack("<f", math.nan if magnitude == 0x7F else value))


def emit_e4m3_as_bf16(builder: ir.IRBuilder, address: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The low bytes and the high bytes of 64 e4m3 numbers, as bf16."""
    raw = emit_load(builder, address, _BYTES)
    low, high = (
        _emit_look_up(builder, constant(i8, table[:64]), constant(i8, table[64:]), raw)
        for table in zip(*map(_e4m3_as_bf16, range(128)), strict=True)
    )
    return low, builder.or_(high, builder.and_(raw, filled(_BYTES, -128)))


def emit_load_e4m3(builder: ir.IRBuilder, address: ir.Value) -> list[ir.Value]:
    """64 e4m3 numbers, as four fp32 vectors."""
    low, high = emit_e4m3_as_bf16(builder, address)
    upper_halves = constant(ir.IntType(1), [0, 0, 1, 1] * 16)
    vectors = []
    for first in range(0, 64, 16):
        order = constant(i8, (first + lane + byte for lane in range(16) for byte in (0, 0, 0, 64)))
        spread = _emit_look_up(builder, low, high, order)
        vectors.append(builder.bitcast(builder.select(upper_halves, spread, filled(_BYTES, 0)), _FLOATS))
    return vectors
