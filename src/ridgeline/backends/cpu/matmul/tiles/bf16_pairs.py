"""AVX-512 BF16's tile: a word is two bf16 numbers that are neighbours along the summed axis, k.

    a row of words:       | k0 k1 | k2 k3 | k4 k5 | ...
    a line of a panel:    | k0 k1 | k0 k1 | k0 k1 | ...
                           column 0, 1,      2

`fp32` says what each function does.
"""

from llvmlite import ir

from ...jit.compiler import FLOATS, INT, VOID, Floats, Ints, inline, primitive, routine
from ...jit.elements import load_dense, read
from ...jit.emit import emit_load, emit_offset, emit_shuffle, emit_store, i16
from ...jit.instruction_sets import LANES
from ...jit.instructions import avx512
from ...jit.structs import BF16, E4M3, SIZE_MASK, View
from ...jit.vectors import VECTOR, Vector, floats, floats_at, load, splat, store
from . import fp32
from .registers import PANEL, register_tile

PER_WORD = 2
emit_multiply_add = avx512.emit_dot_pairs
multiply = register_tile(__name__, emit_multiply_add, PER_WORD)

E4M3_VECTORS = 4
emit_load_e4m3 = avx512.emit_load_e4m3


@primitive(VECTOR, VECTOR, VECTOR)
def _pair_along(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Rounds to pairs: (a0, a1), (a2, a3) and so on, then the same of b."""
    return builder.bitcast(avx512.emit_two_to_bf16(builder, a, b), floats)


@primitive(VECTOR, VECTOR, VECTOR)
def _pair_across(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Rounds to pairs: (a0, b0), (a1, b1) and so on."""
    both = avx512.emit_two_to_bf16(builder, a, b)
    zipped = (lane + half for lane in range(LANES) for half in (0, LANES))
    return builder.bitcast(emit_shuffle(builder, both, both, zipped), floats)


def _emit_store_zipped(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, target: ir.Value) -> None:
    """Stores a0, b0, a1, b1 and so on, which fill two vectors."""
    count = a.type.count
    for half in (0, 1):
        zipped = (half * count // 2 + lane + other for lane in range(count // 2) for other in (0, count))
        emit_store(builder, emit_offset(builder, target, half * LANES), emit_shuffle(builder, a, b, zipped))


@primitive(VOID, INT, INT, FLOATS)
def _zip_rows(builder: ir.IRBuilder, even: ir.Value, odd: ir.Value, target: ir.Value) -> None:
    """Zips a register of bf16 numbers from each address into two vectors of pairs."""
    a, b = (emit_load(builder, address, ir.VectorType(i16, 2 * LANES)) for address in (even, odd))
    _emit_store_zipped(builder, a, b, target)


@primitive(VOID, INT, FLOATS)
def _stage_e4m3(builder: ir.IRBuilder, address: ir.Value, target: ir.Value) -> None:
    """Turns a register of e4m3 numbers into two vectors of pairs."""
    low, high = avx512.emit_e4m3_as_bf16(builder, address)
    _emit_store_zipped(builder, low, high, target)


@inline
def store_along(row: Floats, at: int, first: Vector, second: Vector) -> None:
    store(row + (at >> 1), _pair_along(first, second))


@inline
def store_across(panel: Floats, line: int, step: int, even: Vector, odd: Vector) -> None:
    store(panel + (line >> 1) * step, _pair_across(even, odd))


@routine
def stage_row(view: View, start: int, count: int, target: Floats) -> None:
    kind, size = view.kind, view.kind & SIZE_MASK
    dense = count & -(2 * LANES) if view.step == 1 else 0
    looked_up = dense & -(4 * LANES) if kind == E4M3 else 0
    for at in range(0, looked_up, 4 * LANES):
        _stage_e4m3(start + at, target + (at >> 1))
    for at in range(looked_up, dense, 2 * LANES):
        place = start + at * size
        if kind == BF16:
            store(target + (at >> 1), load(floats_at(place)))
        else:
            store_along(target, at, load_dense(place, kind), load_dense(place + LANES * size, kind))
    for at in range(dense, count, 2 * LANES):
        store_along(target, at, read(view, start, at, count), read(view, start, at + LANES, count))


@routine
def pack_panel(view: View, offset: int, rows: Ints, count: int, width: int, target: Floats) -> None:
    """The elements are bf16."""
    dense, zipped = (count & -2, width & -(2 * LANES)) if view.step == 1 else (0, 0)
    for line in range(0, dense, 2):
        first, second, words = rows[line] + offset, rows[line + 1] + offset, target + (line >> 1) * PANEL
        for at in range(0, PANEL, 2 * LANES):
            if at < zipped:
                _zip_rows(first + 2 * at, second + 2 * at, words + at)
    for line in range(dense if zipped == width else 0, count, 2):
        for at in range(zipped if line < dense else 0, width, LANES):
            even = read(view, rows[line] + offset, at, width)
            odd = read(view, rows[line + 1] + offset, at, width) if line + 1 < count else splat(0.0)
            store_across(target + at, line, PANEL, even, odd)


@inline
def write_two(start: int, at: int, kind: int, first: Vector, second: Vector) -> None:
    if kind == BF16:
        store_along(floats_at(start), at, first, second)
    else:
        fp32.write_two(start, at, kind, first, second)
