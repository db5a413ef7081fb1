"""Turns rows of any dtype and stride into the words that the tiles multiply."""

from llvmlite import ir

from .compiler import FLOATS, INT, INTS, VOID, Floats, Ints, inline, primitive, routine
from .elements import emit_e4m3_as_bf16, load_dense, locate, pair_along, read, store_dense, write
from .host import HAS_BF16_DOT, LANES
from .records import BF16, E4M3, FP32, SIZE_MASK, View
from .vectors import (
    ceil_div,
    emit_load,
    emit_offset,
    emit_shuffle,
    emit_store,
    fill,
    floats_at,
    i16,
    i64,
    load,
    splat,
    store,
)


@inline
def count_words(count: int, pairs: bool) -> int:
    return (count + 1) >> 1 if pairs else count


@inline
def whole_vectors(count: int) -> int:
    return ceil_div(count, LANES) * LANES


@inline
def holds_words(view: View, pairs: bool) -> bool:
    """Whether the view's rows can be multiplied where they lie."""
    return view.step == 1 and view.kind == (BF16 if pairs else FP32)


@primitive(VOID, INT, FLOATS)
def _stage_e4m3_pairs(builder: ir.IRBuilder, address: ir.Value, target: ir.Value) -> None:
    """Turns a cache line of e4m3 numbers into two vectors of bf16 pairs."""
    if not HAS_BF16_DOT:
        return
    low, high = emit_e4m3_as_bf16(builder, address)
    for half in (0, 1):
        zipped = (32 * half + lane + byte for lane in range(32) for byte in (0, 64))
        emit_store(
            builder, emit_offset(builder, target, half * LANES), emit_shuffle(builder, low, high, zipped)
        )


@routine
def stage_row(view: View, start: int, count: int, pairs: bool, target: Floats) -> None:
    """Converts the `count` elements at address `start` to words, padded with zeros to whole vectors."""
    kind, size = view.kind, view.kind & SIZE_MASK
    if HAS_BF16_DOT and pairs:
        dense = count & -(2 * LANES) if view.step == 1 else 0
        looked_up = dense & -(4 * LANES) if kind == E4M3 else 0
        for at in range(0, looked_up, 4 * LANES):
            _stage_e4m3_pairs(start + at, target + (at >> 1))
        for at in range(looked_up, dense, 2 * LANES):
            place = start + at * size
            if kind == BF16:
                store(target + (at >> 1), load(floats_at(place)))
            else:
                store(
                    target + (at >> 1),
                    pair_along(load_dense(place, kind), load_dense(place + LANES * size, kind)),
                )
        for at in range(dense, count, 2 * LANES):
            store(
                target + (at >> 1),
                pair_along(read(view, start, at, count), read(view, start, at + LANES, count)),
            )
    else:
        dense = count & -LANES if view.step == 1 else 0
        for at in range(0, dense, LANES):
            store(target + at, load_dense(start + at * size, kind))
        for at in range(dense, count, LANES):
            store(target + at, read(view, start, at, count))


@inline
def stage_bias(bias: View, first: int, count: int, target: Floats) -> None:
    """Converts part of a bias to floats. An absent one is 0."""
    if bias.kind:
        stage_row(bias, locate(bias, 0, 0, 0, first), count, False, target)
    else:
        fill(target, count, 0.0)


@routine
def write_rows(view: View, starts: Ints, rows: int, count: int, values: Floats, factors: Floats) -> None:
    """Rounds rows of `count` floats, each times its factor, into the rows at those addresses."""
    kind, size = view.kind, view.kind & SIZE_MASK
    dense = count & -(2 * LANES) if view.step == 1 else 0
    for row in range(rows):
        start, line, factor = starts[row], values + row * count, splat(factors[row])
        for at in range(0, dense, 2 * LANES):
            first, second = load(line + at) * factor, load(line + at + LANES) * factor
            if HAS_BF16_DOT and kind == BF16:
                store(floats_at(start + 2 * at), pair_along(first, second))
            else:
                store_dense(start + at * size, kind, first)
                store_dense(start + (at + LANES) * size, kind, second)
    for at in range(dense, count, LANES):
        for row in range(rows):
            write(view, starts[row], at, count, load(values + row * count + at) * factors[row])


@primitive(VOID, INT, INT, FLOATS)
def zip_pairs(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, target: ir.Value) -> None:
    """Zips a vector of bf16 numbers from each address into two vectors of pairs."""
    a, b = (emit_load(builder, address, ir.VectorType(i16, 2 * LANES)) for address in (first, second))
    for start in (0, LANES):
        zipped = (start + lane + other for lane in range(LANES) for other in (0, 2 * LANES))
        emit_store(builder, emit_offset(builder, target, start), emit_shuffle(builder, a, b, zipped))


def _emit_transposed(
    builder: ir.IRBuilder, sources: list[ir.Value], target: ir.Value, target_step: ir.Value
) -> None:
    rows = [emit_load(builder, source) for source in sources]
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
        _transpose_square(source + 4 * at, source_step, target + at * target_step, target_step)
