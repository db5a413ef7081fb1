"""The tile for a few rows, which streams weights in place instead of packing them.

Its vectors run along the summed axis, so each result ends with a sum across lanes.
"""

from functools import partial
from itertools import product

from llvmlite import ir

from .compiler import BOOL, FLOATS, INT, INTS, VOID, Floats, Ints, primitive, routine
from .elements import E4M3_VECTORS, STORAGE, emit_load_dense, emit_load_e4m3, emit_switch
from .fp8 import BLOCK
from .host import HAS_BF16_DOT, LANES, PREFETCH_LEVEL, REGISTERS
from .records import E4M3, SIZE_MASK
from .tile import WORD, emit_multiply_add, emit_sums
from .vectors import (
    emit_load,
    emit_offset,
    emit_prefetch,
    emit_shuffle,
    emit_splat,
    filled,
    floats,
    i64,
)

DOT_COLUMNS = 4
DOT_ROWS = (REGISTERS - 1) // (DOT_COLUMNS + 1)
E4M3_ROWS = DOT_ROWS if E4M3_VECTORS == 1 else 2  # several vectors of each weight leave few registers
PREFETCH_BYTES = 2048  # ahead of each stream, which carries it across pages
_PAIRS = 0  # stands for a kind: bf16 weights that are multiplied as they are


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


@primitive(VOID, INT, INT, BOOL, INT, INTS, INTS, INT, FLOATS, FLOATS, INT, INT)
def _add_dots(
    builder: ir.IRBuilder, rows: ir.Value, depth: ir.Value, pairs: ir.Value, a: ir.Value, a_rows: ir.Value,
    weights: ir.Value, kind: ir.Value, scales: ir.Value, c: ir.Value, c_step: ir.Value,
    spacing: ir.Value,
) -> None:  # fmt: skip
    def emit_tile(height: int, known: int) -> None:
        starts = [builder.add(a, builder.load(emit_offset(builder, a_rows, row))) for row in range(height)]
        streams = [builder.load(emit_offset(builder, weights, column)) for column in range(DOT_COLUMNS)]
        size, count = known & SIZE_MASK or WORD, E4M3_VECTORS if known == E4M3 else 1

        def load_weights(place: ir.Value) -> list[ir.Value]:
            emit_prefetch(builder, builder.add(place, i64(PREFETCH_BYTES)), PREFETCH_LEVEL)
            if known == E4M3:
                return emit_load_e4m3(builder, place)
            return [emit_load(builder, place) if known == _PAIRS else emit_load_dense(builder, place, known)]

        def load_inputs(word: ir.Value) -> list[ir.Value]:
            inputs = [
                emit_load(builder, builder.add(start, builder.mul(word, i64(WORD)))) for start in starts
            ]
            if known != E4M3:
                return inputs
            scale = emit_splat(
                builder, builder.load(emit_offset(builder, scales, builder.udiv(word, i64(BLOCK))))
            )
            return [builder.fmul(vector, scale) for vector in inputs]

        def advance(word: ir.Value, sums: list[ir.Value]) -> list[ir.Value]:
            columns = [load_weights(builder.add(stream, builder.mul(word, i64(size)))) for stream in streams]
            for at, vectors in enumerate(zip(*columns, strict=True)):
                pairings = product(vectors, load_inputs(builder.add(word, i64(at * LANES))))
                sums = [
                    emit_multiply_add(builder, vector, weight, total, known == _PAIRS)
                    for (weight, vector), total in zip(pairings, sums, strict=True)
                ]
            return sums

        zeros = [filled(floats, 0)] * (height * DOT_COLUMNS)
        sums = emit_sums(builder, zeros, i64(0), depth, i64(count * LANES), advance)
        for row in range(height):
            line = emit_offset(builder, c, builder.mul(i64(row), c_step))
            dots = _emit_lane_sums(builder, sums[row::height])
            for column in range(DOT_COLUMNS):
                place = emit_offset(builder, line, builder.mul(i64(column), spacing))
                builder.store(
                    builder.fadd(builder.load(place), builder.extract_element(dots, i64(column))), place
                )

    def emit_kind(known: int) -> None:
        heights = range(1, 1 + (E4M3_ROWS if known == E4M3 else DOT_ROWS))
        emit_switch(builder, rows, {height: partial(emit_tile, height, known) for height in heights})

    kinds = [_PAIRS, *STORAGE] if HAS_BF16_DOT else list(STORAGE)
    emit_switch(
        builder,
        builder.select(pairs, i64(_PAIRS), kind),
        {known: partial(emit_kind, known) for known in kinds},
    )


@routine
def add_dots(
    rows: int, depth: int, pairs: bool, a: int, a_rows: Ints,
    weights: Ints, kind: int, scales: Floats, c: Floats, c_step: int, spacing: int,
) -> None:  # fmt: skip
    """Adds to `c[i * c_step + j * spacing]` the dot product of the words at `a + a_rows[i]` with weight j.

    `weights` holds the addresses of `DOT_COLUMNS` dense rows, and `depth` counts words, in whole vectors.
    Rows of e4m3 have block `scales` and a depth of whole cache lines.
    """
    tallest = E4M3_ROWS if kind == E4M3 else DOT_ROWS
    for row in range(0, rows, tallest):
        height = min(rows - row, tallest)
        _add_dots(
            height, depth, pairs, a, a_rows + row, weights, kind, scales, c + row * c_step, c_step, spacing
        )
