"""The matrix core's kernel for sm_90, persistent and warp-specialised.

One warp keeps a ring of shared-memory slots full through TMA, and two warpgroups multiply. They either share
each tile's rows, or take turns at whole tiles so that one's epilogue hides behind the other's product.
"""

from typing import Any, NamedTuple

from ...._eager import resolve_imports
from ..fp8_rounding import BLOCK
from ..hopper.common import (
    accumulator_layout,
    across,
    down,
    fence_async_shared,
    gl,
    gluon,
    make_barriers,
    mbarrier,
    row_layout,
    signal,
    tma_load,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from ..launch import StridedMatrix, let_next_kernel_start, offset, wait_for_previous_kernel
from ..tile_math import store_tile
from .epilogue import OptionalVector, load_bias, normalize
from .placement import locate, pick, pick_descriptor, pick_fields


class OperandRing(NamedTuple):
    """Slots in shared memory, and the barriers that tell when each is full and when it is empty again."""

    x: Any
    weight: Any
    x_scale: Any
    full: Any
    empty: Any


class Finishing(NamedTuple):
    """All that is applied to the products. Each but `eps` is None or has an item for each weight."""

    scales: Any
    biases: Any
    norm_weights: Any
    outs: Any
    eps: Any


@gluon.jit(do_not_specialize=["tokens", "tiles"])
def multiply_tiles(
    x,
    descriptor_0,
    descriptor_1,
    descriptor_2,
    x_scale,
    scales,
    biases,
    norm_weights,
    outs,
    tokens,
    eps,
    tiles,
    TILING: gl.constexpr,
    WAITS: gl.constexpr,
    RELEASES: gl.constexpr,
    TAKE_TURNS: gl.constexpr,
):
    STAGES: gl.constexpr = TILING.stages
    BLOCK_M: gl.constexpr = TILING.block_m
    BLOCK_N: gl.constexpr = TILING.block_n
    BLOCK_K: gl.constexpr = TILING.block_k
    let_next_kernel_start(RELEASES)
    x_slots = gl.allocate_shared_memory(x.dtype, [STAGES, BLOCK_M, BLOCK_K], x.layout)
    weight_slots = gl.allocate_shared_memory(x.dtype, [STAGES, BLOCK_N, BLOCK_K], descriptor_0.layout)
    scale_slots = x_slots
    if x_scale is not None:
        scale_slots = gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK_M], x_scale.layout)
    full, empty = make_barriers(STAGES, 1), make_barriers(STAGES, 1 if TAKE_TURNS else 2)
    turns = make_barriers(2, 1)
    fence_async_shared()
    wait_for_previous_kernel(WAITS)

    ring = OperandRing(x_slots, weight_slots, scale_slots, full, empty)
    finishing = Finishing(scales, biases, norm_weights, outs, eps)
    gl.warp_specialize(
        [
            (_consume, (0, ring, turns, tiles, tokens, finishing, TILING, TAKE_TURNS)),
            (_consume, (1, ring, turns, tiles, tokens, finishing, TILING, TAKE_TURNS)),
            (_produce, (ring, tiles, tokens, x, x_scale, descriptor_0, descriptor_1, descriptor_2, TILING)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )


@gluon.jit
def _produce(ring, tiles, tokens, x, x_scale, descriptor_0, descriptor_1, descriptor_2, TILING: gl.constexpr):
    STAGES: gl.constexpr = TILING.stages
    # Every split takes as many steps. TMA reads zeros past the end of K.
    STEPS: gl.constexpr = (TILING.steps + TILING.splits - 1) // TILING.splits
    SCALE_BYTES: gl.constexpr = 0 if x_scale is None else x_scale.block_type.nbytes
    filled = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        which, _width, row, column = locate(tile // TILING.splits, tokens, TILING)
        split = tile % TILING.splits
        weight = pick_descriptor(which, descriptor_0, descriptor_1, descriptor_2)
        for step in range(split * STEPS, (split + 1) * STEPS):
            slot = filled % STAGES
            mbarrier.wait(ring.empty.index(slot), (filled // STAGES & 1) ^ 1)
            arrived = ring.full.index(slot)
            mbarrier.expect(arrived, x.block_type.nbytes + descriptor_0.block_type.nbytes + SCALE_BYTES)
            tma_load(x, [row, step * TILING.block_k], arrived, ring.x.index(slot))
            tma_load(weight, [column, step * TILING.block_k], arrived, ring.weight.index(slot))
            if x_scale is not None:
                padded_tokens = (tokens + 255) // 256 * 256
                tma_load(x_scale, [step * padded_tokens + row], arrived, ring.x_scale.index(slot))
            filled += 1


@gluon.jit
def _consume(
    GROUP: gl.constexpr,
    ring,
    turns,
    tiles,
    tokens,
    finishing,
    TILING: gl.constexpr,
    TAKE_TURNS: gl.constexpr,
):
    """Warpgroup GROUP's work. Its sums are `top`, 64 rows from row TOP of a tile, and maybe 64 more below."""
    STEPS: gl.constexpr = (TILING.steps + TILING.splits - 1) // TILING.splits
    BLOCK_N: gl.constexpr = TILING.block_n
    ROWS: gl.constexpr = TILING.block_m if TAKE_TURNS else TILING.block_m // 2
    TOP: gl.constexpr = 0 if TAKE_TURNS else GROUP * ROWS
    LAYOUT: gl.constexpr = accumulator_layout(BLOCK_N, ring.x.dtype.primitive_bitwidth)
    own_tiles = (tiles - gl.program_id(0) + gl.num_programs(0) - 1) // gl.num_programs(0)
    for index in range(GROUP if TAKE_TURNS else 0, own_tiles, 2 if TAKE_TURNS else 1):
        tile = gl.program_id(0) + index * gl.num_programs(0)
        which, width, row, column = locate(tile // TILING.splits, tokens, TILING)
        top = gl.zeros([64, BLOCK_N], gl.float32, LAYOUT)
        if finishing.scales is None:
            top = _add_bias(top, finishing.biases, which, column, width)
        if TAKE_TURNS:
            # A barrier's phase is one bit, so nobody may wait on a slot that is a whole lap ahead.
            mbarrier.wait(turns.index(GROUP), (index - 1) >> 1 & 1, pred=index > 0)
        if finishing.scales is None:
            next_turn = turns.index(1 - GROUP) if TAKE_TURNS else None
            top, bottom = _multiply(ring, index * STEPS, top, next_turn, STEPS, TOP, ROWS)
        else:
            scale = StridedMatrix(*pick_fields(which, finishing.scales))
            first_scale = scale.pointer + offset(column // BLOCK, scale.row_stride)
            top, bottom = _multiply_scaled(
                ring, index * STEPS, top, first_scale, scale.column_stride, STEPS, TOP, ROWS
            )
            if TAKE_TURNS:
                mbarrier.arrive(turns.index(1 - GROUP))
            # Last, as in the plain kernel, so that quantising weights ahead of time changes no bit.
            top = _add_bias(top, finishing.biases, which, column, width)
            bottom = _add_bias(bottom, finishing.biases, which, column, width)

        out = pick(which, finishing.outs) + offset(tile % TILING.splits * tokens, width)
        _finish(top, out, finishing, which, row + TOP, column, tokens, width)
        if ROWS == 128:
            _finish(bottom, out, finishing, which, row + TOP + 64, column, tokens, width)


@gluon.jit
def _pick_vector(which, vectors):
    """They are contiguous, which Triton 3.6 forgets on the way to a warpgroup, and then reads slowly."""
    pointer, _, present = pick_fields(which, vectors)
    return OptionalVector(pointer, 1, present)


@gluon.jit
def _add_bias(acc, biases, which, column, width):
    LAYOUT: gl.constexpr = acc.type.layout
    if biases is not None:
        bias = _pick_vector(which, biases)
        acc += load_bias(bias, column + across(acc.shape[1], LAYOUT), width).to(gl.float32)[None, :]
    return acc


@gluon.jit
def _multiply(ring, first, top, next_turn, STEPS: gl.constexpr, TOP: gl.constexpr, ROWS: gl.constexpr):
    """Adds STEPS slots' products to 64 or 128 rows, keeping one step in flight."""
    STAGES: gl.constexpr = ring.x.shape[0]
    bottom = top
    for used in range(first, first + STEPS):
        slot = used % STAGES
        mbarrier.wait(ring.full.index(slot), used // STAGES & 1)
        a, b = ring.x.index(slot), ring.weight.index(slot).permute((1, 0))
        top = warpgroup_mma(a.slice(TOP, 64), b, top, is_async=True)
        if ROWS == 128:
            bottom = warpgroup_mma(a.slice(TOP + 64, 64), b, bottom, is_async=True)
            top, bottom = warpgroup_mma_wait(2, (top, bottom))
        else:
            top = warpgroup_mma_wait(1, (top,))
        signal(ring.empty.index((used + STAGES - 1) % STAGES), used > first)
    if next_turn is not None:
        mbarrier.arrive(next_turn)
    if ROWS == 128:
        top, bottom = warpgroup_mma_wait(0, (top, bottom))
    else:
        top = warpgroup_mma_wait(0, (top,))
    signal(ring.empty.index((first + STEPS - 1) % STAGES), True)
    return top, bottom


@gluon.jit
def _multiply_scaled(
    ring, first, top, scales, scale_stride, STEPS: gl.constexpr, TOP: gl.constexpr, ROWS: gl.constexpr
):
    """`_multiply` for FP8. One warpgroup applies its scales while the other has the tensor cores."""
    STAGES: gl.constexpr = ring.x.shape[0]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, top.type.layout)
    bottom, product = top, gl.zeros_like(top)
    next_scale = gl.load(scales)
    for step in range(STEPS):
        weight_scale = next_scale
        next_scale = gl.load(scales + offset(gl.minimum(step + 1, STEPS - 1), scale_stride))
        slot = (first + step) % STAGES
        mbarrier.wait(ring.full.index(slot), (first + step) // STAGES & 1)
        a, b = ring.x.index(slot), ring.weight.index(slot).permute((1, 0))
        row_scales = ring.x_scale.index(slot)
        pending = warpgroup_mma(a.slice(TOP, 64), b, product, use_acc=False, is_async=True)
        scale = row_scales.slice(TOP, 64).load(BY_ROW) * weight_scale
        product = warpgroup_mma_wait(0, (pending,))
        if ROWS == 128:
            # Nothing is in flight, but without this the compiler delays the sum and runs out of registers.
            top = warpgroup_mma_wait(0, (top + product * scale[:, None],))
            pending = warpgroup_mma(a.slice(TOP + 64, 64), b, product, use_acc=False, is_async=True)
            scale = row_scales.slice(TOP + 64, 64).load(BY_ROW) * weight_scale
            product = warpgroup_mma_wait(0, (pending,))
            signal(ring.empty.index(slot), True)
            bottom += product * scale[:, None]
        else:
            signal(ring.empty.index(slot), True)
            top += product * scale[:, None]
    return top, bottom


@gluon.jit
def _finish(acc, out, finishing, which, row, column, tokens, width):
    BLOCK_N: gl.constexpr = acc.shape[1]
    y = acc.to(out.dtype.element_ty)
    if y.dtype != gl.float32:  # an accumulator's fp32 pairs already fill whole memory sectors
        y = gl.convert_layout(y, row_layout(BLOCK_N, 16, 4))
    LAYOUT: gl.constexpr = y.type.layout
    within = across(BLOCK_N, LAYOUT)
    if finishing.norm_weights is not None:
        norm_weight = _pick_vector(which, finishing.norm_weights)
        y = normalize(y, norm_weight, within, finishing.eps, BLOCK_N, BLOCK_N)
    store_tile(out, row + down(64, LAYOUT), column + within, y, tokens, width, width)


resolve_imports(__name__)
