"""Moving rows into and out of a product, in the ways that are the same for every tile."""

from llvmlite import ir

from ..jit.compiler import FLOATS, INT, INTS, VOID, Floats, Ints, inline, primitive, routine
from ..jit.elements import locate, write
from ..jit.emit import emit_offset, emit_shuffle, emit_store, i64
from ..jit.instruction_sets import LANES
from ..jit.structs import View
from ..jit.vectors import emit_load_vector, fill, load, splat
from .tiles import stage_row, write_two
from .tiles.arguments import WORD


@inline
def stage_bias(bias: View, first: int, count: int, target: Floats) -> None:
    """Converts part of a bias to floats. An absent one is 0."""
    if bias.kind:
        stage_row(False, bias, locate(bias, 0, first), count, target)
    else:
        fill(target, count, 0.0)


@routine
def write_rows(view: View, starts: Ints, rows: int, count: int, values: Floats, factors: Floats) -> None:
    """Rounds rows of `count` floats, each times its factor, into the rows at those addresses."""
    kind, dense = view.kind, count & -(2 * LANES) if view.step == 1 else 0
    for row in range(rows):
        start, line, factor = starts[row], values + row * count, splat(factors[row])
        for at in range(0, dense, 2 * LANES):
            write_two(start, at, kind, load(line + at) * factor, load(line + at + LANES) * factor)
    for at in range(dense, count, LANES):
        for row in range(rows):
            write(view, starts[row], at, count, load(values + row * count + at) * factors[row])


def _emit_transposed(
    builder: ir.IRBuilder, sources: list[ir.Value], target: ir.Value, target_step: ir.Value
) -> None:
    rows = [emit_load_vector(builder, source) for source in sources]
    # Each round swaps one bit of the row number with the same bit of the lane number.
    for bit in (1 << power for power in range(LANES.bit_length() - 1)):
        low = [lane - bit + LANES if lane & bit else lane for lane in range(LANES)]
        high = [lane + LANES if lane & bit else lane + bit for lane in range(LANES)]
        rows = [
            emit_shuffle(builder, rows[row & ~bit], rows[row | bit], high if row & bit else low)
            for row in range(LANES)
        ]
    for row, vector in enumerate(rows):
        emit_store(builder, emit_offset(builder, target, builder.mul(i64(row), target_step)), vector)


@primitive(VOID, INT, INT, FLOATS, INT)
def _transpose_square(
    builder: ir.IRBuilder, source: ir.Value, source_step: ir.Value, target: ir.Value, target_step: ir.Value
) -> None:
    sources = [builder.add(source, builder.mul(i64(row), source_step)) for row in range(LANES)]
    _emit_transposed(builder, sources, target, target_step)


@primitive(VOID, INTS, INT, FLOATS, INT)
def transpose_listed(
    builder: ir.IRBuilder, rows: ir.Value, offset: ir.Value, target: ir.Value, target_step: ir.Value
) -> None:
    """Turns the vector at `offset` from each of `LANES` addresses into a column."""
    sources = [builder.add(builder.load(emit_offset(builder, rows, row)), offset) for row in range(LANES)]
    _emit_transposed(builder, sources, target, target_step)


@routine
def transpose(source: int, source_step: int, words: int, target: Floats, target_step: int) -> None:
    """Turns `LANES` rows, `source_step` bytes apart, into columns. `words` is rounded up to whole vectors."""
    for at in range(0, words, LANES):
        _transpose_square(source + WORD * at, source_step, target + at * target_step, target_step)
