"""Picking the best of some floats in each lane, where NaN ranks last and ties go to the lower index.

A rank is a 32-bit integer that orders like its float and keeps every bit of it. It travels in a Vector.
"""

from llvmlite import ir

from ...backends.cpu.jit.compiler import Floats, inline, primitive
from ...backends.cpu.jit.emit import call, filled
from ...backends.cpu.jit.instruction_sets import LANES
from ...backends.cpu.jit.vectors import VECTOR, Vector, floats, load, splat, store, words

_TAKEN = -(2**31)
_NAN = _TAKEN + 1
TAKEN = -0.0  # the float with the bits of the lowest integer


def _emit_flip_negatives(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """Converts sign and magnitude to two's complement, or back."""
    bits = builder.bitcast(vector, words)
    is_negative = builder.icmp_signed("<", bits, filled(words, 0))
    return builder.select(is_negative, builder.sub(filled(words, _TAKEN), bits), bits)


@primitive(VECTOR, VECTOR)
def rank(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    is_nan = builder.fcmp_unordered("uno", values, values)
    ranks = builder.select(is_nan, filled(words, _NAN), _emit_flip_negatives(builder, values))
    return builder.bitcast(ranks, floats)


@primitive(VECTOR, VECTOR)
def unrank(builder: ir.IRBuilder, ranks: ir.Value) -> ir.Value:
    return builder.bitcast(_emit_flip_negatives(builder, ranks), floats)


@primitive(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def where_higher(
    builder: ir.IRBuilder, a: ir.Value, b: ir.Value, then: ir.Value, otherwise: ir.Value
) -> ir.Value:
    is_higher = builder.icmp_signed(">", builder.bitcast(a, words), builder.bitcast(b, words))
    return builder.select(is_higher, then, otherwise)


@primitive(VECTOR, VECTOR, VECTOR)
def _higher(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    a, b = builder.bitcast(a, words), builder.bitcast(b, words)
    return builder.bitcast(call(builder, f"llvm.smax.v{LANES}i32", words, a, b), floats)


@inline
def best_two(ranks: Floats, count: int) -> tuple[Vector, Vector]:
    """The two highest of `count` vectors of ranks."""
    first, second = splat(TAKEN), splat(TAKEN)
    for at in range(count):
        candidate = load(ranks + at * LANES)
        first, second = (
            _higher(first, candidate),
            _higher(second, where_higher(candidate, first, first, candidate)),
        )
    return first, second


@inline
def take_best(ranks: Floats, count: int, found: Floats) -> None:
    """Marks each lane's highest rank as taken, and stores a vector of their indices."""
    best, best_index, index = splat(TAKEN), splat(0.0), splat(0.0)
    for at in range(count):
        candidate = load(ranks + at * LANES)
        best, best_index = _higher(best, candidate), where_higher(candidate, best, index, best_index)
        index = index + 1.0
    store(found, best_index)
    for lane in range(LANES):
        ranks[int(found[lane]) * LANES + lane] = TAKEN
