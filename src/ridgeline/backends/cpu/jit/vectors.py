"""Vectors of 32-bit lanes for kernel code, with pointers and the few scalar operations Numba lacks."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from llvmlite import ir
from numba.core import types
from numba.core.typeconv import Conversion
from numba.core.types.misc import CPointer
from numba.extending import lower_builtin, lower_cast, models, register_model, type_callable

from .compiler import FLOAT, FLOATS, INT, INTS, VOID, Floats, Ints, inline, primitive
from .emit import (
    call,
    constant,
    emit_fma,
    emit_fold,
    emit_load,
    emit_maximum,
    emit_offset,
    emit_pointer,
    emit_shuffle,
    emit_store,
    f32,
    filled,
    i32,
    i64,
)
from .instruction_sets import INSTRUCTION_SET, LANES

floats, words = ir.VectorType(f32, LANES), ir.VectorType(i32, LANES)
INFINITY = float("inf")
LOG2_E = 1.4426950408889634


class Vector(Protocol):
    """`LANES` fp32 values. A number beside a vector, or passed for one, stands for every lane."""

    def __add__(self, other: "Vector | float") -> "Vector": ...
    def __sub__(self, other: "Vector | float") -> "Vector": ...
    def __mul__(self, other: "Vector | float") -> "Vector": ...
    def __truediv__(self, other: "Vector | float") -> "Vector": ...


class _VectorType(types.Type):
    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Number) else None


VECTOR = _VectorType("ridgeline.Vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, floats))


def emit_splat(builder: ir.IRBuilder, value: ir.Value, count: int = LANES) -> ir.Value:
    single = builder.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, i32(0))
    return emit_shuffle(builder, single, single, [0] * count)


def emit_load_vector(builder: ir.IRBuilder, place: ir.Value) -> ir.Value:
    return emit_load(builder, place, floats)


@lower_cast(types.Number, _VectorType)
def _splat_number(context: Any, builder: ir.IRBuilder, source: Any, target: Any, value: ir.Value) -> ir.Value:
    return emit_splat(builder, context.cast(builder, value, source, FLOAT))


def _define_arithmetic(operation: Callable[..., Any], instruction: str) -> None:
    type_callable(operation)(lambda context: lambda a, b: VECTOR if a == VECTOR else None)

    @lower_builtin(operation, _VectorType, types.Any)
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return getattr(builder, instruction)(
            values[0], context.cast(builder, values[1], signature.args[1], VECTOR)
        )


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")


@type_callable(operator.add)
def _type_pointer_sum(context: Any) -> Callable[..., Any]:
    return lambda a, b: a if a in (FLOATS, INTS) and isinstance(b, types.Integer) else None


@lower_builtin(operator.add, CPointer, types.Integer)
def _lower_pointer_sum(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    return emit_offset(builder, values[0], context.cast(builder, values[1], signature.args[1], INT))


@primitive(FLOATS, INT)
def floats_at(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return emit_pointer(builder, address, f32)


@primitive(INTS, INT)
def ints_at(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return emit_pointer(builder, address, i64)


@primitive(INTS, FLOATS)
def as_ints(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return emit_pointer(builder, pointer, i64)


@primitive(INT, FLOATS)
def address_of(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.ptrtoint(pointer, i64)


@primitive(INT, INTS, INT)
def fetch_add(builder: ir.IRBuilder, counter: ir.Value, amount: ir.Value) -> ir.Value:
    """Atomically adds to a counter and returns the old count."""
    return builder.atomic_rmw("add", counter, amount, "acq_rel")


@inline
def increment(counter: Ints) -> int:
    return fetch_add(counter, 1)


@primitive(INT, INT, INT)
def ceil_div(builder: ir.IRBuilder, count: ir.Value, size: ir.Value) -> ir.Value:
    """For a count that is not negative and a positive size."""
    return builder.udiv(builder.add(count, builder.sub(size, i64(1))), size)


@inline
def whole_vectors(count: int) -> int:
    """Rounds a count up to a multiple of `LANES`."""
    return ceil_div(count, LANES) * LANES


@primitive(VECTOR, FLOATS)
def load(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return emit_load_vector(builder, pointer)


@primitive(VOID, FLOATS, VECTOR)
def store(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value) -> None:
    emit_store(builder, pointer, vector)


@primitive(VECTOR, VECTOR)
def splat(builder: ir.IRBuilder, number: ir.Value) -> ir.Value:
    return number


@primitive(VECTOR)
def lane_numbers(builder: ir.IRBuilder) -> ir.Value:
    return constant(f32, range(LANES))


fma = primitive(VECTOR, VECTOR, VECTOR, VECTOR)(emit_fma)
maximum = primitive(VECTOR, VECTOR, VECTOR)(emit_maximum)


@primitive(VECTOR, VECTOR)
def absolute(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fabs.v{LANES}f32", floats, vector)


@primitive(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def where_less(
    builder: ir.IRBuilder, a: ir.Value, b: ir.Value, then: ir.Value, otherwise: ir.Value
) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@primitive(FLOAT, VECTOR)
def lane_sum(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return emit_fold(builder, vector, ir.IRBuilder.fadd)


@primitive(FLOAT, VECTOR)
def lane_max(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return emit_fold(builder, vector, emit_maximum)


# Minimax fit of 2^f on [0, 1), highest power first: exactly 1 at 0, relative error below 1e-7.
_EXP2_COEFFICIENTS = (0.00186713057, 0.00901702925, 0.0557999139, 0.24016445, 0.693151312, 1.0)


def _emit_exp2_of_fraction(builder: ir.IRBuilder, fraction: ir.Value) -> ir.Value:
    power = filled(floats, _EXP2_COEFFICIENTS[0])
    for coefficient in _EXP2_COEFFICIENTS[1:]:
        power = emit_fma(builder, power, fraction, filled(floats, coefficient))
    return power


@primitive(VECTOR, VECTOR)
def exp2(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """2^x for x <= 0 or NaN. Subnormal results, which are slow to compute with, become 0."""
    power = INSTRUCTION_SET.emit_exp2(builder, x, partial(_emit_exp2_of_fraction, builder))
    return builder.select(builder.fcmp_ordered("<", x, filled(floats, -126)), filled(floats, 0), power)


@primitive(VECTOR, VECTOR)
def _exponent(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """The power of two that is nearest in ratio to a positive normal number."""
    above_root_half = builder.sub(builder.bitcast(x, words), filled(words, 0x3F3504F3))
    return builder.sitofp(builder.ashr(above_root_half, filled(words, 23)), floats)


@inline
def log2(x: Vector) -> Vector:
    """For x >= 1 or NaN, by the series of atanh."""
    whole = _exponent(x)
    rest = x * exp2(whole * -1.0)
    ratio = (rest - 1.0) / (rest + 1.0)
    square = ratio * ratio
    series = fma(fma(fma(fma(square, 1 / 9, 1 / 7), square, 1 / 5), square, 1 / 3), square, 1.0)
    return fma(ratio * series, 2 * LOG2_E, whole)


@inline
def tanh(x: Vector) -> Vector:
    square = x * x
    series = fma(fma(fma(fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3), square, 1.0)
    decay = exp2(absolute(x) * (-2 * LOG2_E))
    magnitude = (splat(1.0) - decay) / (decay + 1.0)
    # The quotient cancels near 0, where the series is exact.
    return where_less(square, 1 / 16, x * series, where_less(x, 0.0, magnitude * -1.0, magnitude))


@inline
def fill(target: Floats, count: int, value: float) -> None:
    """Sets `count` floats, rounded up to whole vectors."""
    for at in range(0, count, LANES):
        store(target + at, value)
