"""The tile that every processor has: a word is one fp32 number. Its functions are those of every tile."""

from llvmlite import ir

from ...jit.compiler import Floats, Ints, inline, routine
from ...jit.elements import emit_load_dense, load_dense, read, store_dense
from ...jit.emit import emit_fma
from ...jit.instruction_sets import LANES
from ...jit.structs import E4M3, SIZE_MASK, View
from ...jit.vectors import Vector, store
from .registers import PANEL, register_tile

PER_WORD = 1
emit_multiply_add = emit_fma
multiply = register_tile(__name__, emit_multiply_add, PER_WORD)

E4M3_VECTORS = 1  # that `emit_load_e4m3` returns


def emit_load_e4m3(builder: ir.IRBuilder, address: ir.Value) -> list[ir.Value]:
    """Consecutive e4m3 numbers as fp32 vectors, as many as convert fastest together."""
    return [emit_load_dense(builder, address, E4M3)]


@inline
def store_along(row: Floats, at: int, first: Vector, second: Vector) -> None:
    """Stores two consecutive vectors of a row, from its element `at`, as words."""
    store(row + at, first)
    store(row + at + LANES, second)


@inline
def store_across(panel: Floats, line: int, step: int, even: Vector, odd: Vector) -> None:
    """Stores a vector from each of two neighbouring lines of a panel as words. `line` is the even one."""
    store(panel + line * step, even)
    store(panel + (line + 1) * step, odd)


@routine
def stage_row(view: View, start: int, count: int, target: Floats) -> None:
    """Converts the `count` elements at address `start` to words, padded with zeros to whole vectors."""
    kind, size = view.kind, view.kind & SIZE_MASK
    dense = count & -LANES if view.step == 1 else 0
    for at in range(0, dense, LANES):
        store(target + at, load_dense(start + at * size, kind))
    for at in range(dense, count, LANES):
        store(target + at, read(view, start, at, count))


@routine
def pack_panel(view: View, offset: int, rows: Ints, count: int, width: int, target: Floats) -> None:
    """Makes the `width` elements at `offset` from each of `count` addresses into a line of a panel."""
    if view.step == 1:
        kind, size = view.kind, view.kind & SIZE_MASK
        for line in range(count):
            start = rows[line] + offset
            for at in range(0, PANEL, LANES):
                if at < width:
                    store(target + line * PANEL + at, load_dense(start + at * size, kind))
    else:
        for line in range(count):
            stage_row(view, rows[line] + offset, width, target + line * PANEL)


@inline
def write_two(start: int, at: int, kind: int, first: Vector, second: Vector) -> None:
    """Rounds two consecutive vectors into the dense row at address `start`, from its element `at`."""
    store_dense(start + at * (kind & SIZE_MASK), kind, first)
    store_dense(start + (at + LANES) * (kind & SIZE_MASK), kind, second)
