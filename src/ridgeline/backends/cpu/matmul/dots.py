"""Dot products, which serve a few rows by streaming the weights in place instead of packing them.

Their vectors run along the summed axis, so each result ends with a sum across lanes.
"""

from functools import partial
from itertools import product
from typing import NamedTuple

from llvmlite import ir

from ..jit.compiler import INT, INTS, VOID, Floats, Ints, group, primitive, routine
from ..jit.emit import emit_offset, emit_prefetch, emit_shuffle, emit_switch, filled, i64
from ..jit.host import PREFETCH_LEVEL
from ..jit.instruction_sets import LANES, REGISTERS
from ..jit.vectors import emit_load_vector, emit_splat, floats
from .tiles import BF16_TILE, PAIRS_BF16
from .tiles.arguments import WORD
from .tiles.registers import emit_sums
from .weight_formats import WEIGHT_FORMATS, Stream, emit_load_words

DOT_COLUMNS = 4  # rows of weights that are streamed at once
PREFETCH_BYTES = 2048  # ahead of each stream, which carries it across pages

# Words that the bf16 tile multiplies as they lie have a kind of their own here.
_PAIRS = 0
_STREAMS = {_PAIRS: Stream(WORD, emit_load_words, BF16_TILE.emit_multiply_add)} if PAIRS_BF16 else {}
_STREAMS |= {kind: stream for format in WEIGHT_FORMATS.values() for kind, stream in format.streams.items()}


@group
class Streams(NamedTuple):
    """`DOT_COLUMNS` dense rows of weights."""

    rows: Ints  # their addresses
    kind: int
    scales: Floats  # for each block along the rows, if their format has any


@group
class Dots(NamedTuple):
    """The dot product of row i with stream j is added to `sums[i * row_step + j * stream_step]`."""

    sums: Floats
    row_step: int
    stream_step: int


def _count_rows(stream: Stream) -> int:
    """How many rows the registers hold the sums of. Several vectors of each weight leave few."""
    return (REGISTERS - 1) // (DOT_COLUMNS + 1) if stream.vectors == 1 else 2


@primitive(INT, INT)
def _tallest(builder: ir.IRBuilder, kind: ir.Value) -> ir.Value:
    heights = {known: partial(i64, _count_rows(stream)) for known, stream in _STREAMS.items()}
    return emit_switch(builder, kind, heights)


def _emit_lane_sums(builder: ir.IRBuilder, vectors: list[ir.Value]) -> ir.Value:
    """A short vector of each vector's sum."""
    count = len(vectors)
    while vectors[0].type.count > count or len(vectors) > 1:
        # Each round adds neighbouring lanes, and joins neighbouring vectors while there are several.
        lanes = vectors[0].type.count * min(len(vectors), 2)
        vectors = [
            builder.fadd(*(emit_shuffle(builder, a, b, range(odd, lanes, 2)) for odd in (0, 1)))
            for a, b in zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        ]
    return vectors[0]


@primitive(VOID, INTS, INT, INT, Streams, Dots)
def _add_dots(
    builder: ir.IRBuilder, rows: ir.Value, count: ir.Value, depth: ir.Value, weights: Streams, target: Dots
) -> None:
    def emit_tile(height: int, stream: Stream) -> None:
        starts = [builder.load(emit_offset(builder, rows, row)) for row in range(height)]
        places = [builder.load(emit_offset(builder, weights.rows, column)) for column in range(DOT_COLUMNS)]

        def load_weights(start: ir.Value, word: ir.Value) -> list[ir.Value]:
            place = builder.add(start, builder.mul(word, i64(stream.lane_bytes)))
            emit_prefetch(builder, builder.add(place, i64(PREFETCH_BYTES)), PREFETCH_LEVEL)
            return stream.emit_load(builder, place)

        def load_inputs(word: ir.Value) -> list[ir.Value]:
            inputs = [
                emit_load_vector(builder, builder.add(start, builder.mul(word, i64(WORD))))
                for start in starts
            ]
            if not stream.block:
                return inputs
            place = emit_offset(builder, weights.scales, builder.udiv(word, i64(stream.block)))
            scale = emit_splat(builder, builder.load(place))
            return [builder.fmul(vector, scale) for vector in inputs]

        def advance(word: ir.Value, sums: list[ir.Value]) -> list[ir.Value]:
            columns = [load_weights(start, word) for start in places]
            for at, vectors in enumerate(zip(*columns, strict=True)):
                pairings = product(vectors, load_inputs(builder.add(word, i64(at * LANES))))
                sums = [
                    stream.emit_multiply_add(builder, vector, weight, total)
                    for (weight, vector), total in zip(pairings, sums, strict=True)
                ]
            return sums

        zeros = [filled(floats, 0)] * (height * DOT_COLUMNS)
        sums = emit_sums(builder, zeros, i64(0), depth, i64(stream.vectors * LANES), advance)
        for row in range(height):
            line = emit_offset(builder, target.sums, builder.mul(i64(row), target.row_step))
            dots = _emit_lane_sums(builder, sums[row::height])
            for column in range(DOT_COLUMNS):
                place = emit_offset(builder, line, builder.mul(i64(column), target.stream_step))
                builder.store(
                    builder.fadd(builder.load(place), builder.extract_element(dots, i64(column))), place
                )

    def emit_heights(stream: Stream) -> None:
        heights = range(1, 1 + _count_rows(stream))
        emit_switch(builder, count, {height: partial(emit_tile, height, stream) for height in heights})

    emit_switch(
        builder, weights.kind, {kind: partial(emit_heights, stream) for kind, stream in _STREAMS.items()}
    )


@routine
def add_dots(pairs: bool, rows: Ints, count: int, depth: int, weights: Streams, target: Dots) -> None:
    """Multiplies the words at each of `count` addresses by each stream.

    `depth` counts words, and is a multiple of what a stream loads at once.
    """
    streams = Streams(weights.rows, _PAIRS if pairs else weights.kind, weights.scales)
    tallest = _tallest(streams.kind)
    for row in range(0, count, tallest):
        dots = Dots(target.sums + row * target.row_step, target.row_step, target.stream_step)
        _add_dots(rows + row, min(count - row, tallest), depth, streams, dots)
