"""The register tile: a few rows by a few vectors of sums, which stay in registers along the summed axis.

    left: rows anywhere        right: a panel               sums
    i  [ k → . . . . ]    ×    k [ vector | vector ]   =    i [ vector | vector ]
    ↓  [ . . . . . . ]         ↓ [ vector | vector ]        ↓ [ vector | vector ]

Each step loads one line of the panel, and multiplies it by one word of each left row, copied to every lane.
"""

from collections.abc import Callable
from functools import partial

from llvmlite import ir
from numba.core import cgutils

from ....fp8_format import BLOCK
from ...jit.compiler import INT, INTS, Ints, primitive, routine
from ...jit.emit import (
    call,
    emit_fma,
    emit_load,
    emit_offset,
    emit_shuffle,
    emit_store,
    emit_switch,
    f32,
    filled,
    i64,
)
from ...jit.instruction_sets import LANES, REGISTERS
from ...jit.prefetch import emit_advance, emit_is_waiting
from ...jit.vectors import ceil_div, emit_load_vector, emit_splat, floats
from .arguments import ADD_SCALED_BLOCKS, MODES, RESCALE_AND_ADD, SET, WORD, Left, Right, Size, Target

PANEL_VECTORS = REGISTERS // 8
PANEL = PANEL_VECTORS * LANES  # columns of the widest tile
STRIP = 6  # rows of the widest tile
PREFETCH_INTERVAL = 16  # steps along the summed axis

# The heights compiled for each width in vectors. Narrow tiles are taller, to hide the multiplier's latency.
_HEIGHTS: dict[int, tuple[int, ...]] = dict.fromkeys(range(2, PANEL_VECTORS), (8, 4, 3, 2, 1))
_HEIGHTS[1] = (12, 8, 4, 2, 1)
_HEIGHTS[PANEL_VECTORS] = tuple(range(STRIP, 0, -1))

# A tile one vector wide loads a word for every product, and loads are scarcer than multipliers. Its folded
# form takes two steps at once: each column gets two lanes, which are added at the end.
_FOLDED = 0  # stands for a width
_HEIGHTS[_FOLDED] = (min(8, REGISTERS // 2 - 2), 4, 2, 1)
_ZIPS = [
    [quad + first + lane for quad in range(0, LANES, 4) for lane in (0, LANES, 1, LANES + 1)]
    for first in (0, 2)
]
_UNZIPS = [
    [quad + odd + lane for quad in range(0, LANES, 4) for lane in (0, 2, LANES, LANES + 2)] for odd in (0, 1)
]

Sums = list[ir.Value]
MultiplyAdd = Callable[[ir.IRBuilder, ir.Value, ir.Value, ir.Value], ir.Value]


def emit_sums(
    builder: ir.IRBuilder,
    sums: Sums,
    start: ir.Value,
    end: ir.Value,
    stride: ir.Value,
    advance: Callable[[ir.Value, Sums], Sums],
) -> Sums:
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


def register_tile(module: str, emit_multiply_add: MultiplyAdd, per_word: int) -> Callable[..., None]:
    """Makes a tile's `multiply`, from its instruction and the numbers that it packs in a word."""
    emit = partial(_emit_top_rows, emit_multiply_add=emit_multiply_add, per_word=per_word)

    @primitive(INT, Size, Left, Right, Target, INTS)
    def multiply_top_rows(
        builder: ir.IRBuilder, size: Size, left: Left, right: Right, target: Target, queue: ir.Value
    ) -> ir.Value:
        return emit(builder, size, left, right, target, queue)

    def multiply(size: Size, left: Left, right: Right, target: Target, queue: Ints) -> None:
        """Updates the target with the product. Meanwhile the prefetch queue advances."""
        vectors = ceil_div(size.columns, LANES)
        if vectors == 1 and left.step == WORD and size.depth % 2 == 0:
            vectors = _FOLDED
        row = 0
        while row < size.rows:
            # Two tiles of 4 rows beat one of 6 and one of 2, which can't hide the multiplier's latency.
            most = 4 if size.rows - row == 8 and vectors == PANEL_VECTORS else size.rows - row
            factors = target.factors + (row if target.mode == RESCALE_AND_ADD else 0)
            row += multiply_top_rows(
                Size(most, vectors, size.depth),
                Left(left.base, left.rows + row, left.step),
                right,
                Target(target.sums + row * target.step, target.step, target.mode, target.scale, factors),
                queue,
            )

    multiply.__module__, multiply.__qualname__ = module, "multiply"  # which name its machine code
    return routine(multiply)


def _emit_top_rows(
    builder: ir.IRBuilder,
    size: Size,
    left: Left,
    right: Right,
    target: Target,
    queue: ir.Value,
    *,
    emit_multiply_add: MultiplyAdd,
    per_word: int,
) -> ir.Value:
    """Runs the tallest tile that fits, and returns its height. Here `size.columns` counts vectors."""
    (rows, vectors, depth), scale = size, builder.fptrunc(target.scale, f32)

    def emit_products(starts: list[ir.Value], width: int, begin: ir.Value, end: ir.Value) -> Sums:
        height = len(starts)
        interval = builder.select(emit_is_waiting(builder, queue), i64(PREFETCH_INTERVAL), depth)
        folded = width == _FOLDED

        def take_step(step: ir.Value, sums: Sums) -> Sums:
            line = emit_offset(builder, right.words, builder.mul(step, right.step))
            if folded:
                even, odd = (
                    emit_load_vector(builder, line),
                    emit_load_vector(builder, emit_offset(builder, line, right.step)),
                )
                columns = [emit_shuffle(builder, even, odd, lanes) for lanes in _ZIPS]
            else:
                columns = [
                    emit_load_vector(builder, emit_offset(builder, line, at * LANES)) for at in range(width)
                ]
            along = _emit_opaque(builder, builder.mul(step, left.step))
            advanced: Sums = []
            for start in starts:
                word = emit_load(builder, builder.add(start, along), ir.DoubleType() if folded else f32)
                word = builder.bitcast(emit_splat(builder, word, LANES // 2 if folded else LANES), floats)
                for column in columns:
                    advanced.append(emit_multiply_add(builder, word, column, sums[len(advanced)]))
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
            line = emit_offset(builder, target.factors, builder.mul(block, i64(PANEL)))
            scales = [
                emit_load_vector(builder, emit_offset(builder, line, at * LANES)) for at in range(width)
            ]
        for row in range(len(sums) // width):
            if known == RESCALE_AND_ADD:
                scales = [
                    emit_splat(builder, builder.load(emit_offset(builder, target.factors, row)))
                ] * width
            line = emit_offset(builder, target.sums, builder.mul(i64(row), target.step))
            for at, total in enumerate(sums[row * width : (row + 1) * width]):
                place = emit_offset(builder, line, at * LANES)
                if known == SET:
                    result = builder.fmul(total, scales[at])
                elif known == RESCALE_AND_ADD:
                    result = emit_fma(builder, emit_load_vector(builder, place), scales[at], total)
                else:
                    result = emit_fma(builder, total, scales[at], emit_load_vector(builder, place))
                emit_store(builder, place, result)

    def emit_tile(height: int, width: int) -> ir.Value:
        starts = [
            builder.add(left.base, builder.load(emit_offset(builder, left.rows, row)))
            for row in range(height)
        ]
        is_blocked = builder.icmp_signed("==", target.mode, i64(ADD_SCALED_BLOCKS))
        length = builder.select(is_blocked, i64(BLOCK // per_word), depth)
        with cgutils.for_range_slice(builder, i64(0), depth, length) as (begin, block):
            end = call(builder, "llvm.smin.i64", i64, builder.add(begin, length), depth)
            finish = partial(emit_update, emit_products(starts, width, begin, end), width or 1, block)
            emit_switch(builder, target.mode, {known: partial(finish, known) for known in MODES})
        return i64(height)

    def emit_width(width: int) -> ir.Value:
        *taller, height = (i64(height) for height in _HEIGHTS[width])
        for candidate in reversed(taller):
            height = builder.select(builder.icmp_signed(">=", rows, candidate), candidate, height)
        tiles = {known: partial(emit_tile, known, width) for known in _HEIGHTS[width]}
        return emit_switch(builder, height, tiles)

    return emit_switch(builder, vectors, {width: partial(emit_width, width) for width in _HEIGHTS})
