"""Reading and writing tensors of any dtype and strides, as fp32 vectors.

The kind is a run-time value. LLVM hoists its test out of loops, or drops it where it is a constant.
"""

from collections.abc import Callable

from llvmlite import ir
from numba.core import cgutils

from .compiler import FLOAT, INT, VOID, inline, primitive
from .emit import (
    call,
    emit_load,
    emit_offset,
    emit_pointer,
    emit_store,
    emit_switch,
    f32,
    filled,
    i8,
    i16,
    i32,
    i64,
)
from .instruction_sets import INSTRUCTION_SET, LANES
from .structs import BF16, E4M3, FP16, FP32, INT32, INT64, SIZE_MASK, View
from .vectors import VECTOR, Vector, floats

STORAGE = {BF16: i16, FP16: i16, FP32: f32, E4M3: i8}
# An e4m3 number's bits, moved into an fp16, read as the number divided by this, subnormals included.
E4M3_OVER_FP16 = 256.0


def emit_for_kind(builder: ir.IRBuilder, kind: ir.Value, emit: Callable[[int], ir.Value | None]) -> ir.Value:
    return emit_switch(builder, kind, {known: lambda known=known: emit(known) for known in STORAGE})  # type: ignore[misc]


def _emit_e4m3_as_fp16(builder: ir.IRBuilder, raw: ir.Value) -> ir.Value:
    """The fp16 bits of e4m3 numbers divided by `E4M3_OVER_FP16`."""
    shorts = ir.VectorType(i16, raw.type.count)
    # The sign lands in bits 15 and 14. Adding one to a NaN's magnitude carries into bit 14, which is then
    # the only case where that bit must end up set.
    moved = builder.shl(builder.sext(raw, shorts), filled(shorts, 7))
    carry = builder.xor(builder.add(moved, filled(shorts, 0x80)), moved)
    return builder.or_(
        builder.and_(moved, filled(shorts, 0xBFFF)), builder.and_(carry, filled(shorts, 0x4000))
    )


def emit_widen(builder: ir.IRBuilder, raw: ir.Value, kind: int) -> ir.Value:
    """Converts stored elements to fp32."""
    wide, bits = (ir.VectorType(element, raw.type.count) for element in (f32, i32))
    if kind == BF16:
        return builder.bitcast(builder.shl(builder.zext(raw, bits), filled(bits, 16)), wide)
    if kind == FP16:
        return INSTRUCTION_SET.emit_from_fp16(builder, raw)
    if kind == E4M3:
        return builder.fmul(
            emit_widen(builder, _emit_e4m3_as_fp16(builder, raw), FP16), filled(wide, E4M3_OVER_FP16)
        )
    return raw


def emit_narrow(builder: ir.IRBuilder, vector: ir.Value, kind: int) -> ir.Value:
    """Rounds fp32 to the nearest stored element, ties to even. For e4m3 the values must be exact already."""
    stored, shorts = ir.VectorType(STORAGE[kind], LANES), ir.VectorType(i16, LANES)
    if kind == BF16:
        return INSTRUCTION_SET.emit_to_bf16(builder, vector)
    if kind == FP16:
        return INSTRUCTION_SET.emit_to_fp16(builder, vector)
    if kind == E4M3:
        is_nan = builder.fcmp_unordered("uno", vector, vector)
        bits = emit_narrow(builder, builder.fmul(vector, filled(floats, 1 / E4M3_OVER_FP16)), FP16)
        sign = builder.and_(builder.lshr(bits, filled(shorts, 8)), filled(shorts, 0x80))
        rounded = builder.or_(builder.lshr(bits, filled(shorts, 7)), sign)
        return builder.trunc(builder.select(is_nan, filled(shorts, 0x7F), rounded), stored)
    return vector


def emit_load_dense(builder: ir.IRBuilder, address: ir.Value, kind: int, count: int = LANES) -> ir.Value:
    return emit_widen(builder, emit_load(builder, address, ir.VectorType(STORAGE[kind], count)), kind)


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


@inline
def locate(view: View, row: int, column: int) -> int:
    """The address of an element of a matrix. A vector has only row 0."""
    return view.address + (row * view.row + column * view.step) * (view.kind & SIZE_MASK)


@inline
def locate_head(view: View, block: int, row: int, head: int) -> int:
    """The address of a head's first element."""
    return view.address + (block * view.block + row * view.row + head * view.head) * (view.kind & SIZE_MASK)


@inline
def read_float(view: View, row: int, column: int) -> float:
    return _load_float(locate(view, row, column), view.kind)


@inline
def read_index(view: View, row: int, column: int) -> int:
    return _load_index(locate(view, row, column), view.kind)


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
