"""Reading and writing tensors of any dtype and strides, as fp32 vectors.

The kind is a run-time value. LLVM hoists its test out of loops, or drops it where it is a constant.
"""

import math
import struct
from collections.abc import Callable, Mapping

from llvmlite import ir
from numba.core import cgutils

from .compiler import FLOAT, INT, VOID, call, inline, primitive
from .fp16 import emit_from_fp16, emit_to_fp16
from .host import CACHE_LINE, HAS_BF16_DOT, LANES
from .records import BF16, E4M3, FP16, FP32, INT32, INT64, SIZE_MASK, View
from .vectors import (
    VECTOR,
    Vector,
    constant,
    emit_load,
    emit_offset,
    emit_pointer,
    emit_shuffle,
    emit_store,
    f32,
    filled,
    floats,
    i8,
    i16,
    i32,
    i64,
    words,
)

STORAGE = {BF16: i16, FP16: i16, FP32: f32, E4M3: i8}
# An e4m3 number's bits, moved into an fp16, read as the number divided by this, subnormals included.
E4M3_OVER_FP16 = 256.0
E4M3_VECTORS = CACHE_LINE // LANES if HAS_BF16_DOT else 1


class BFloatType(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


bfloat = BFloatType()
pairs_of_bfloats = ir.VectorType(bfloat, 2 * LANES)


def emit_switch(
    builder: ir.IRBuilder, value: ir.Value, cases: Mapping[int, Callable[[], ir.Value | None]]
) -> ir.Value:
    """Runs the case for `value`, or the last one if none matches, and returns what that case returns."""
    blocks = {key: builder.append_basic_block() for key in cases}
    after = builder.append_basic_block()
    *tested, last = cases
    switch = builder.switch(value, blocks[last])
    for key in tested:
        switch.add_case(value.type(key), blocks[key])
    results = []
    for key, emit in cases.items():
        builder.position_at_end(blocks[key])
        results.append((emit(), builder.block))
        builder.branch(after)
    builder.position_at_end(after)
    if (first := results[0][0]) is None:
        return None
    merged = builder.phi(first.type)
    for result, block in results:
        merged.add_incoming(result, block)
    return merged


def emit_for_kind(builder: ir.IRBuilder, kind: ir.Value, emit: Callable[[int], ir.Value | None]) -> ir.Value:
    return emit_switch(builder, kind, {known: lambda known=known: emit(known) for known in STORAGE})  # type: ignore[misc]


def emit_e4m3_as_fp16(builder: ir.IRBuilder, raw: ir.Value) -> ir.Value:
    """The fp16 bits of e4m3 numbers divided by `E4M3_OVER_FP16`."""
    shorts = ir.VectorType(i16, raw.type.count)
    # The sign lands in bits 15 and 14. Adding one to a NaN's magnitude carries into bit 14, which is then
    # the only case where that bit must end up set.
    moved = builder.shl(builder.sext(raw, shorts), filled(shorts, 7))
    carry = builder.xor(builder.add(moved, filled(shorts, 0x80)), moved)
    return builder.or_(
        builder.and_(moved, filled(shorts, 0xBFFF)), builder.and_(carry, filled(shorts, 0x4000))
    )


def _e4m3_as_bf16(magnitude: int) -> tuple[int, int]:
    """The low byte and the high one."""
    exponent, fraction = divmod(magnitude, 8)
    value = math.ldexp(fraction + 8, exponent - 10) if exponent else math.ldexp(fraction, -9)
    return struct.unpack("2xbb", struct.pack("<f", math.nan if magnitude == 0x7F else value))


def emit_e4m3_as_bf16(builder: ir.IRBuilder, address: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Looks up the low and the high bytes of a cache line of e4m3 numbers. It needs `HAS_BF16_DOT`."""
    raw = emit_load(builder, address, ir.VectorType(i8, CACHE_LINE))
    low, high = (
        call(
            builder,
            "llvm.x86.avx512.vpermi2var.qi.512",
            raw.type,
            constant(i8, table[:64]),
            raw,
            constant(i8, table[64:]),
        )
        for table in zip(*map(_e4m3_as_bf16, range(128)), strict=True)
    )
    return low, builder.or_(high, builder.and_(raw, filled(raw.type, -128)))


def emit_widen(builder: ir.IRBuilder, raw: ir.Value, kind: int) -> ir.Value:
    """Converts stored elements to fp32."""
    wide, bits = (ir.VectorType(element, raw.type.count) for element in (f32, i32))
    if kind == BF16:
        return builder.bitcast(builder.shl(builder.zext(raw, bits), filled(bits, 16)), wide)
    if kind == FP16:
        return emit_from_fp16(builder, raw)
    if kind == E4M3:
        return builder.fmul(
            emit_widen(builder, emit_e4m3_as_fp16(builder, raw), FP16), filled(wide, E4M3_OVER_FP16)
        )
    return raw


def emit_narrow(builder: ir.IRBuilder, vector: ir.Value, kind: int) -> ir.Value:
    """Rounds fp32 to the nearest stored element, ties to even. For e4m3 the values must be exact already."""
    stored, shorts = ir.VectorType(STORAGE[kind], LANES), ir.VectorType(i16, LANES)
    is_nan = builder.fcmp_unordered("uno", vector, vector)
    if kind == BF16 and HAS_BF16_DOT:
        rounded = call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(bfloat, LANES), vector)
        return builder.bitcast(rounded, stored)
    if kind == BF16:
        bits = builder.bitcast(vector, words)
        odd = builder.and_(builder.lshr(bits, filled(words, 16)), filled(words, 1))
        rounded = builder.lshr(builder.add(builder.add(bits, filled(words, 0x7FFF)), odd), filled(words, 16))
        return builder.trunc(builder.select(is_nan, filled(words, 0x7FC0), rounded), stored)
    if kind == FP16:
        return emit_to_fp16(builder, vector)
    if kind == E4M3:
        bits = emit_narrow(builder, builder.fmul(vector, filled(floats, 1 / E4M3_OVER_FP16)), FP16)
        sign = builder.and_(builder.lshr(bits, filled(shorts, 8)), filled(shorts, 0x80))
        rounded = builder.or_(builder.lshr(bits, filled(shorts, 7)), sign)
        return builder.trunc(builder.select(is_nan, filled(shorts, 0x7F), rounded), stored)
    return vector


def emit_load_dense(builder: ir.IRBuilder, address: ir.Value, kind: int, count: int = LANES) -> ir.Value:
    return emit_widen(builder, emit_load(builder, address, ir.VectorType(STORAGE[kind], count)), kind)


def emit_load_e4m3(builder: ir.IRBuilder, address: ir.Value) -> list[ir.Value]:
    """Consecutive vectors of e4m3 numbers, as many as convert fastest together: `E4M3_VECTORS`."""
    if not HAS_BF16_DOT:
        return [emit_load_dense(builder, address, E4M3)]
    low, high = emit_e4m3_as_bf16(builder, address)
    upper_halves = constant(ir.IntType(1), [0, 0, 1, 1] * LANES)
    vectors = []
    for first in range(0, CACHE_LINE, LANES):
        order = constant(i8, (first + lane + byte for lane in range(LANES) for byte in (0, 0, 0, CACHE_LINE)))
        spread = call(builder, "llvm.x86.avx512.vpermi2var.qi.512", low.type, low, order, high)
        vectors.append(builder.bitcast(builder.select(upper_halves, spread, filled(low.type, 0)), floats))
    return vectors


def _emit_copy(builder: ir.IRBuilder, kind: int, count: ir.Value, *ends: tuple[ir.Value, ir.Value]) -> None:
    """Copies up to `LANES` elements, one by one, from the first (place, step) to the second."""
    with cgutils.for_range(builder, call(builder, "llvm.smin.i64", i64, count, i64(LANES))) as loop:
        source, target = (
            emit_offset(builder, emit_pointer(builder, place, STORAGE[kind]), builder.mul(loop.index, step))
            for place, step in ends
        )
        # Atomic, or LLVM unrolls and vectorises this rare path in every caller.
        builder.store(builder.load_atomic(source, "monotonic", kind & SIZE_MASK), target)


def _emit_is_dense(builder: ir.IRBuilder, step: ir.Value, count: ir.Value) -> ir.Value:
    return builder.and_(builder.icmp_signed("==", step, i64(1)), builder.icmp_signed(">=", count, i64(LANES)))


@primitive(VECTOR, INT, INT)
def load_dense(builder: ir.IRBuilder, address: ir.Value, kind: ir.Value) -> ir.Value:
    return emit_for_kind(builder, kind, lambda known: emit_load_dense(builder, address, known))


@primitive(VOID, INT, INT, VECTOR)
def store_dense(builder: ir.IRBuilder, address: ir.Value, kind: ir.Value, vector: ir.Value) -> None:
    emit_for_kind(
        builder, kind, lambda known: emit_store(builder, address, emit_narrow(builder, vector, known))
    )


@primitive(VECTOR, INT, INT, INT, INT)
def load_some(
    builder: ir.IRBuilder, address: ir.Value, kind: ir.Value, step: ir.Value, count: ir.Value
) -> ir.Value:
    """Reads up to `count` elements, `step` apart. The other lanes are 0."""

    def emit(known: int) -> ir.Value:
        def gather() -> ir.Value:
            buffer = cgutils.alloca_once(builder, floats, zfill=True)
            _emit_copy(builder, known, count, (address, step), (buffer, i64(1)))
            return emit_load_dense(builder, buffer, known)

        dense = _emit_is_dense(builder, step, count)
        return emit_switch(builder, dense, {1: lambda: emit_load_dense(builder, address, known), 0: gather})

    return emit_for_kind(builder, kind, emit)


@primitive(VOID, INT, INT, INT, INT, VECTOR)
def store_some(
    builder: ir.IRBuilder,
    address: ir.Value,
    kind: ir.Value,
    step: ir.Value,
    count: ir.Value,
    vector: ir.Value,
) -> None:
    """Writes up to `count` lanes, `step` apart."""

    def emit(known: int) -> None:
        raw = emit_narrow(builder, vector, known)

        def scatter() -> None:
            buffer = cgutils.alloca_once_value(builder, raw)
            _emit_copy(builder, known, count, (buffer, i64(1)), (address, step))

        emit_switch(
            builder,
            _emit_is_dense(builder, step, count),
            {1: lambda: emit_store(builder, address, raw), 0: scatter},
        )

    emit_for_kind(builder, kind, emit)


@primitive(VECTOR, VECTOR, INT)
def round_to(builder: ir.IRBuilder, vector: ir.Value, kind: ir.Value) -> ir.Value:
    return emit_for_kind(
        builder, kind, lambda known: emit_widen(builder, emit_narrow(builder, vector, known), known)
    )


@primitive(FLOAT, INT, INT)
def _load_float(builder: ir.IRBuilder, address: ir.Value, kind: ir.Value) -> ir.Value:
    single = emit_for_kind(builder, kind, lambda known: emit_load_dense(builder, address, known, 1))
    return builder.extract_element(single, i32(0))


@primitive(INT, INT, INT)
def _load_index(builder: ir.IRBuilder, address: ir.Value, kind: ir.Value) -> ir.Value:
    cases = {
        INT32: lambda: builder.sext(emit_load(builder, address, i32), i64),
        INT64: lambda: emit_load(builder, address, i64),
    }
    return emit_switch(builder, kind, cases)


@primitive(VOID, INT, INT, INT)
def store_index(builder: ir.IRBuilder, address: ir.Value, kind: ir.Value, index: ir.Value) -> None:
    cases = {
        INT32: lambda: emit_store(builder, address, builder.trunc(index, i32)),
        INT64: lambda: emit_store(builder, address, index),
    }
    emit_switch(builder, kind, cases)


def _emit_rounded_pairs(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    if not HAS_BF16_DOT:
        return filled(ir.VectorType(i16, 2 * LANES), 0)  # never run: this host has no products of pairs
    both = call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", pairs_of_bfloats, b, a)
    return builder.bitcast(both, ir.VectorType(i16, 2 * LANES))


@primitive(VECTOR, VECTOR, VECTOR)
def pair_along(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Rounds to bf16 pairs: (a0, a1), (a2, a3) and so on, then the same of b."""
    return builder.bitcast(_emit_rounded_pairs(builder, a, b), floats)


@primitive(VECTOR, VECTOR, VECTOR)
def pair_across(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Rounds to bf16 pairs: (a0, b0), (a1, b1) and so on."""
    both = _emit_rounded_pairs(builder, a, b)
    zipped = (lane + half for lane in range(LANES) for half in (0, LANES))
    return builder.bitcast(emit_shuffle(builder, both, both, zipped), floats)


@inline
def locate(view: View, block: int, row: int, head: int, column: int) -> int:
    offset = block * view.block + row * view.row + head * view.head + column * view.step
    return view.address + offset * (view.kind & SIZE_MASK)


@inline
def read_float(view: View, row: int, column: int) -> float:
    return _load_float(locate(view, 0, row, 0, column), view.kind)


@inline
def read_index(view: View, row: int, column: int) -> int:
    return _load_index(locate(view, 0, row, 0, column), view.kind)


@inline
def read(view: View, start: int, column: int, count: int) -> Vector:
    """The vector at `column` of a row of `count` elements that lies at address `start`."""
    kind, step = view.kind, view.step
    return load_some(start + column * step * (kind & SIZE_MASK), kind, step, count - column)


@inline
def write(view: View, start: int, column: int, count: int, vector: Vector) -> None:
    """The reverse of `read`."""
    kind, step = view.kind, view.step
    store_some(start + column * step * (kind & SIZE_MASK), kind, step, count - column, vector)
