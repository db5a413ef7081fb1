"""The register tile under every matrix product.

Operands are 32-bit words. A word is one fp32 number or, with `pairs`, two bf16 numbers that are neighbours
along the summed axis. Sums are fp32 either way.
"""

from collections.abc import Callable
from functools import partial

from llvmlite import ir
from numba.core import cgutils

from .compiler import BOOL, FLOAT, FLOATS, INT, INTS, Floats, Ints, call, primitive, routine
from .elements import emit_switch, pairs_of_bfloats
from .fp8 import BLOCK
from .host import HAS_AVX512, HAS_BF16_DOT, LANES, PANEL, PANEL_VECTORS
from .prefetch import emit_advance, emit_is_waiting
from .vectors import (
    ceil_div,
    emit_fma,
    emit_load,
    emit_offset,
    emit_shuffle,
    emit_splat,
    emit_store,
    f32,
    filled,
    floats,
    i64,
)

WORD = 4
STRIP = 6  # rows of the widest tile
PREFETCH_INTERVAL = 16  # steps along the summed axis

# How a tile's sums meet what the target holds.
SET = 0  # sums * scale
ADD = 1  # target + sums * scale
ADD_SCALED_BLOCKS = 2  # target + sums * factors, with a panel of factors for each FP8 block
RESCALE_AND_ADD = 3  # target * factors + sums, with a factor for each row

# The heights compiled for each width in vectors. Narrow tiles are taller, to hide the multiplier's latency.
_HEIGHTS: dict[int, tuple[int, ...]] = dict.fromkeys(range(2, PANEL_VECTORS), (8, 4, 3, 2, 1))
_HEIGHTS[1] = (12, 8, 4, 2, 1)
_HEIGHTS[PANEL_VECTORS] = tuple(range(STRIP, 0, -1))

# A tile one vector wide loads a word for every product, and loads are scarcer than multipliers. Its folded
# form takes two steps at once: each column gets two lanes, which are added at the end.
_FOLDED = 0  # stands for a width
_HEIGHTS[_FOLDED] = (8 if HAS_AVX512 else 6, 4, 2, 1)
_ZIPS = [
    [quad + first + lane for quad in range(0, LANES, 4) for lane in (0, LANES, 1, LANES + 1)]
    for first in (0, 2)
]
_UNZIPS = [
    [quad + odd + lane for quad in range(0, LANES, 4) for lane in (0, 2, LANES, LANES + 2)] for odd in (0, 1)
]

Sums = list[ir.Value]


def emit_multiply_add(
    builder: ir.IRBuilder, a: ir.Value, b: ir.Value, total: ir.Value, pairs: bool
) -> ir.Value:
    if not pairs:
        return emit_fma(builder, a, b, total)
    a, b = (builder.bitcast(operand, pairs_of_bfloats) for operand in (a, b))
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", floats, total, a, b)


def emit_sums(
    builder: ir.IRBuilder, sums: Sums, start: ir.Value, end: ir.Value, stride: ir.Value,
    advance: Callable[[ir.Value, Sums], Sums],
) -> Sums:  # fmt: skip
    """Carries vectors through `advance(step, sums)` for each step of a range that is not empty."""
    before, loop, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    step, carried = builder.phi(i64), [builder.phi(floats) for _ in sums]
    advanced, following = advance(step, carried), builder.add(step, stride)
    for phi, first, later in zip([step, *carried], [start, *sums], [following, *advanced], strict=True):
        phi.add_incoming(first, before)
        phi.add_incoming(later, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, end), loop, after)
    builder.position_at_end(after)
    return advanced


def _emit_opaque(builder: ir.IRBuilder, offset: ir.Value) -> ir.Value:
    """Hides an offset's origin, or LLVM would spend an addition on every row's pointer at every step."""
    return builder.asm(ir.FunctionType(i64, [i64]), "", "=r,0", [offset], side_effect=False)


@primitive(INT, INT, INT, INT, BOOL, INT, INTS, INT, FLOATS, INT, FLOATS, INT, INT, FLOAT, FLOATS, INTS)
def _multiply_top_rows(
    builder: ir.IRBuilder, rows: ir.Value, vectors: ir.Value, depth: ir.Value, pairs: ir.Value,
    a: ir.Value, a_rows: ir.Value, a_step: ir.Value, b: ir.Value, b_step: ir.Value,
    c: ir.Value, c_step: ir.Value, mode: ir.Value, scale: ir.Value, factors: ir.Value, queue: ir.Value,
) -> ir.Value:  # fmt: skip
    """Runs the tallest tile that fits, and returns its height."""

    def emit_products(
        starts: list[ir.Value], width: int, paired: bool, begin: ir.Value, end: ir.Value
    ) -> Sums:
        height = len(starts)
        interval = builder.select(emit_is_waiting(builder, queue), i64(PREFETCH_INTERVAL), depth)
        folded = width == _FOLDED

        def take_step(step: ir.Value, sums: Sums) -> Sums:
            line = emit_offset(builder, b, builder.mul(step, b_step))
            if folded:
                even, odd = emit_load(builder, line), emit_load(builder, emit_offset(builder, line, b_step))
                columns = [emit_shuffle(builder, even, odd, lanes) for lanes in _ZIPS]
            else:
                columns = [emit_load(builder, emit_offset(builder, line, at * LANES)) for at in range(width)]
            along = _emit_opaque(builder, builder.mul(step, a_step))
            advanced: Sums = []
            for start in starts:
                word = emit_load(builder, builder.add(start, along), ir.DoubleType() if folded else f32)
                word = builder.bitcast(emit_splat(builder, word, LANES // 2 if folded else LANES), floats)
                for column in columns:
                    advanced.append(emit_multiply_add(builder, word, column, sums[len(advanced)], paired))
            return advanced

        def take_interval(first: ir.Value, sums: Sums) -> Sums:
            steps = call(builder, "llvm.smin.i64", i64, interval, builder.sub(end, first))
            emit_advance(builder, queue, builder.mul(steps, i64(height * (width or 1))))
            return emit_sums(builder, sums, first, builder.add(first, steps), i64(1 + folded), take_step)

        zeros = [filled(floats, 0)] * (height * (width or 2))
        sums = emit_sums(builder, zeros, begin, end, interval, take_interval)
        if not folded:
            return sums
        return [
            builder.fadd(*(emit_shuffle(builder, low, high, lanes) for lanes in _UNZIPS))
            for low, high in zip(sums[::2], sums[1::2], strict=True)
        ]

    def emit_update(sums: Sums, width: int, block: ir.Value, known: int) -> None:
        scales = [emit_splat(builder, scale)] * width
        if known == ADD_SCALED_BLOCKS:
            line = emit_offset(builder, factors, builder.mul(block, i64(PANEL)))
            scales = [emit_load(builder, emit_offset(builder, line, at * LANES)) for at in range(width)]
        for row in range(len(sums) // width):
            if known == RESCALE_AND_ADD:
                scales = [emit_splat(builder, builder.load(emit_offset(builder, factors, row)))] * width
            line = emit_offset(builder, c, builder.mul(i64(row), c_step))
            for at, total in enumerate(sums[row * width : (row + 1) * width]):
                place = emit_offset(builder, line, at * LANES)
                if known == SET:
                    result = builder.fmul(total, scales[at])
                elif known == RESCALE_AND_ADD:
                    result = emit_fma(builder, emit_load(builder, place), scales[at], total)
                else:
                    result = emit_fma(builder, total, scales[at], emit_load(builder, place))
                emit_store(builder, place, result)

    def emit_tile(height: int, width: int, paired: bool) -> ir.Value:
        starts = [builder.add(a, builder.load(emit_offset(builder, a_rows, row))) for row in range(height)]
        is_blocked = builder.icmp_signed("==", mode, i64(ADD_SCALED_BLOCKS))
        length = builder.select(is_blocked, i64(BLOCK >> paired), depth)
        with cgutils.for_range_slice(builder, i64(0), depth, length) as (begin, block):
            end = call(builder, "llvm.smin.i64", i64, builder.add(begin, length), depth)
            update = partial(emit_update, emit_products(starts, width, paired, begin, end), width or 1, block)
            emit_switch(builder, mode, {known: partial(update, known) for known in range(4)})
        return i64(height)

    def emit_width(width: int, paired: bool) -> ir.Value:
        *taller, height = (i64(height) for height in _HEIGHTS[width])
        for candidate in reversed(taller):
            height = builder.select(builder.icmp_signed(">=", rows, candidate), candidate, height)
        tiles = {known: partial(emit_tile, known, width, paired) for known in _HEIGHTS[width]}
        return emit_switch(builder, height, tiles)

    def emit_format(paired: bool) -> ir.Value:
        return emit_switch(
            builder, vectors, {width: partial(emit_width, width, paired) for width in _HEIGHTS}
        )

    formats = {int(paired): partial(emit_format, paired) for paired in (False, HAS_BF16_DOT)}
    return emit_switch(builder, pairs, formats)


@routine
def multiply(
    rows: int, columns: int, depth: int, pairs: bool,
    a: int, a_rows: Ints, a_step: int,
    b: Floats, b_step: int,
    c: Floats, c_step: int, mode: int, scale: float, factors: Floats, queue: Ints,
) -> None:  # fmt: skip
    """Updates `c[i * c_step + j]` with the sum over k of `A[i, k] * b[k * b_step + j]`, as `mode` says.

    `A[i, k]` is the word at address `a + a_rows[i] + k * a_step`, so its rows may lie anywhere. `columns` is
    at most a panel and is rounded up to whole vectors. `depth` counts words and is positive. Meanwhile the
    prefetch queue advances.
    """
    vectors = ceil_div(columns, LANES)
    if vectors == 1 and a_step == WORD and depth % 2 == 0:
        vectors = _FOLDED
    row = 0
    while row < rows:
        # Two tiles of 4 rows beat one of 6 and one of 2, which can't hide the multiplier's latency.
        most = 4 if rows - row == 8 and vectors == PANEL_VECTORS else rows - row
        row += _multiply_top_rows(
            most, vectors, depth, pairs, a, a_rows + row, a_step, b, b_step,
            c + row * c_step, c_step, mode, scale, factors + (row if mode == RESCALE_AND_ADD else 0), queue,
        )  # fmt: skip
