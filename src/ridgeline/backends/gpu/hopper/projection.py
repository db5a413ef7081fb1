"""The projection kernel, persistent and warp-specialised.

One warp keeps a ring of shared-memory slots full through TMA, and two warpgroups multiply. They either share
each tile's rows, or take turns at whole tiles so that one's epilogue hides behind the other's product.
"""

from collections.abc import Sequence
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from .. import parts
from ..launch import let_next_kernel_start, offset, wait_for_previous_kernel
from ..matmul import store_tile
from ..operand import Operand
from ..plan import Plan
from ..rules import ProductConfig
from .common import accumulator_layout, across, describe, down, make_barriers, row_layout, signal, tma_load


def project(
    plan: Plan,
    config: ProductConfig,
    tiles: int,
    x: Operand,
    weights: Sequence[Operand],
    x_scale: Operand | None,
    others: Sequence[Any],
    waits: bool,
) -> None:
    descriptors = [describe(weight, config.block_n, config.block_k) for weight in weights]
    scales = x_scale and describe(x_scale.as_strided([x_scale.numel()], [1]), config.block_m)
    plan.launch(
        _project, (min(tiles, plan.gpu.multiprocessors),),
        describe(x, config.block_m, config.block_k), *(*descriptors, None, None)[:3],
        scales, *others, config.take_turns, tiles, num_warps=4, maxnreg=168, launch_pdl=waits,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["tokens", "tiles"])
def _project(
    x, q_weight, k_weight, v_weight, x_scale, q_scale, k_scale, v_scale, q_bias, k_bias, v_bias,
    q_norm, k_norm, v_norm, q, k, v, tokens, eps,
    Q_WIDTH: gl.constexpr, K_WIDTH: gl.constexpr, V_WIDTH: gl.constexpr, DEPTH: gl.constexpr,
    HEAD_DIM: gl.constexpr, SPAN: gl.constexpr, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr, BAND: gl.constexpr, SPLITS: gl.constexpr, STAGES: gl.constexpr,
    WAITS: gl.constexpr, RELEASES: gl.constexpr, TAKE_TURNS: gl.constexpr, tiles,
):  # fmt: skip
    let_next_kernel_start(RELEASES)
    x_slots = gl.allocate_shared_memory(x.dtype, [STAGES, BLOCK_M, BLOCK_K], x.layout)
    weight_slots = gl.allocate_shared_memory(x.dtype, [STAGES, BLOCK_N, BLOCK_K], q_weight.layout)
    scale_slots = x_slots
    if x_scale is not None:
        scale_slots = gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK_M], x_scale.layout)
    full, empty = make_barriers(STAGES, 1), make_barriers(STAGES, 1 if TAKE_TURNS else 2)
    turns = make_barriers(2, 1)
    fence_async_shared()
    wait_for_previous_kernel(WAITS)

    ring = (x_slots, weight_slots, scale_slots, full, empty, turns)
    SHAPE: gl.constexpr = (Q_WIDTH, K_WIDTH, V_WIDTH, (DEPTH + BLOCK_K - 1) // BLOCK_K, BAND, SPLITS)
    gl.warp_specialize(
        [
            (_consume, (0, ring, tiles, tokens, SHAPE, TAKE_TURNS, q_scale, k_scale, v_scale,
                        q_bias, k_bias, v_bias, q_norm, k_norm, v_norm, q, k, v, eps)),
            (_consume, (1, ring, tiles, tokens, SHAPE, TAKE_TURNS, q_scale, k_scale, v_scale,
                        q_bias, k_bias, v_bias, q_norm, k_norm, v_norm, q, k, v, eps)),
            (_produce, (ring, tiles, tokens, SHAPE, x, q_weight, k_weight, v_weight, x_scale)),
        ],
        [4, 1],
        [232, 40],
    )  # fmt: skip


@gluon.jit
def _locate(tile, tokens, ring, SHAPE: gl.constexpr):
    part, width, row, column = parts.locate(
        tile // SHAPE[5], tokens, SHAPE[0], SHAPE[1], SHAPE[2], ring[0].shape[1], ring[1].shape[1], SHAPE[4]
    )
    # Every split takes as many steps. TMA reads zeros past the end of K.
    return part, width, row, column, tile % SHAPE[5]


@gluon.jit
def _produce(ring, tiles, tokens, SHAPE: gl.constexpr, x, q_weight, k_weight, v_weight, x_scale):
    x_slots, weight_slots, scale_slots, full, empty, _ = ring
    STAGES: gl.constexpr = x_slots.shape[0]
    STEPS: gl.constexpr = (SHAPE[3] + SHAPE[5] - 1) // SHAPE[5]
    SCALE_BYTES: gl.constexpr = 0 if x_scale is None else x_scale.block_type.nbytes
    filled = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        part, _width, row, column, split = _locate(tile, tokens, ring, SHAPE)
        weight = parts.pick_descriptor(part, q_weight, k_weight, v_weight)
        for step in range(split * STEPS, (split + 1) * STEPS):
            slot = filled % STAGES
            mbarrier.wait(empty.index(slot), (filled // STAGES & 1) ^ 1)
            arrived = full.index(slot)
            mbarrier.expect(arrived, x.block_type.nbytes + q_weight.block_type.nbytes + SCALE_BYTES)
            tma_load(x, [row, step * x_slots.shape[2]], arrived, x_slots.index(slot))
            tma_load(weight, [column, step * x_slots.shape[2]], arrived, weight_slots.index(slot))
            if x_scale is not None:
                tma_load(
                    x_scale, [step * ((tokens + 255) // 256 * 256) + row], arrived, scale_slots.index(slot)
                )
            filled += 1


@gluon.jit
def _consume(
    GROUP: gl.constexpr, ring, tiles, tokens, SHAPE: gl.constexpr, TAKE_TURNS: gl.constexpr,
    q_scale, k_scale, v_scale, q_bias, k_bias, v_bias, q_norm, k_norm, v_norm, q, k, v, eps,
):  # fmt: skip
    STEPS: gl.constexpr = (SHAPE[3] + SHAPE[5] - 1) // SHAPE[5]
    BLOCK_N: gl.constexpr = ring[1].shape[1]
    ROWS: gl.constexpr = ring[0].shape[1] if TAKE_TURNS else ring[0].shape[1] // 2
    TOP: gl.constexpr = 0 if TAKE_TURNS else GROUP * ROWS
    LAYOUT: gl.constexpr = accumulator_layout(BLOCK_N, ring[0].dtype.primitive_bitwidth)
    turns = ring[5]
    own_tiles = (tiles - gl.program_id(0) + gl.num_programs(0) - 1) // gl.num_programs(0)
    for index in range(GROUP if TAKE_TURNS else 0, own_tiles, 2 if TAKE_TURNS else 1):
        tile = gl.program_id(0) + index * gl.num_programs(0)
        part, width, row, column, split = _locate(tile, tokens, ring, SHAPE)
        top = gl.zeros([64, BLOCK_N], gl.float32, LAYOUT)
        if q_scale is None:
            top = _add_bias(top, part, column, width, q_bias, k_bias, v_bias)
        if TAKE_TURNS:
            # A barrier's phase is one bit, so nobody may wait on a slot that is a whole lap ahead.
            mbarrier.wait(turns.index(GROUP), (index - 1) >> 1 & 1, pred=index > 0)
        if q_scale is None:
            top, bottom = _multiply(
                ring, index * STEPS, top, STEPS, TOP, ROWS, 1 - GROUP if TAKE_TURNS else None
            )
        else:
            scale = parts.pick_strided(part, q_scale, k_scale, v_scale)
            scales = scale[0] + offset(column // 128, scale[1])
            top, bottom = _multiply_scaled(ring, index * STEPS, top, scales, scale[2], STEPS, TOP, ROWS)
            if TAKE_TURNS:
                mbarrier.arrive(turns.index(1 - GROUP))
            # Last, as in the plain kernel, so that quantising weights ahead of time changes no bit.
            top = _add_bias(top, part, column, width, q_bias, k_bias, v_bias)
            bottom = _add_bias(bottom, part, column, width, q_bias, k_bias, v_bias)

        out = parts.pick(part, q, k, v) + offset(split * tokens, width)
        _finish(top, out, part, row + TOP, column, tokens, width, q_norm, k_norm, v_norm, eps)
        if ROWS == 128:
            _finish(bottom, out, part, row + TOP + 64, column, tokens, width, q_norm, k_norm, v_norm, eps)


@gluon.jit
def _add_bias(acc, part, column, width, q_bias, k_bias, v_bias):
    LAYOUT: gl.constexpr = acc.type.layout
    if q_bias is not None:
        columns = column + across(acc.shape[1], LAYOUT)
        bias = parts.load_optional(parts.pick_strided(part, q_bias, k_bias, v_bias), columns, columns < width)
        acc += bias.to(gl.float32)[None, :]
    return acc


@gluon.jit
def _multiply(
    ring, first, top, STEPS: gl.constexpr, TOP: gl.constexpr, ROWS: gl.constexpr, NEXT: gl.constexpr
):
    """Adds STEPS slots' products to 64 or 128 rows, keeping one step in flight."""
    x_slots, weight_slots, _, full, empty, turns = ring
    STAGES: gl.constexpr = x_slots.shape[0]
    bottom = top
    for used in range(first, first + STEPS):
        slot = used % STAGES
        mbarrier.wait(full.index(slot), used // STAGES & 1)
        a, b = x_slots.index(slot), weight_slots.index(slot).permute((1, 0))
        top = warpgroup_mma(a.slice(TOP, 64), b, top, is_async=True)
        if ROWS == 128:
            bottom = warpgroup_mma(a.slice(TOP + 64, 64), b, bottom, is_async=True)
            top, bottom = warpgroup_mma_wait(2, (top, bottom))
        else:
            top = warpgroup_mma_wait(1, (top,))
        signal(empty.index((used + STAGES - 1) % STAGES), used > first)
    if NEXT is not None:
        mbarrier.arrive(turns.index(NEXT))
    if ROWS == 128:
        top, bottom = warpgroup_mma_wait(0, (top, bottom))
    else:
        top = warpgroup_mma_wait(0, (top,))
    signal(empty.index((first + STEPS - 1) % STAGES), True)
    return top, bottom


@gluon.jit
def _multiply_scaled(
    ring, first, top, scales, scale_stride, STEPS: gl.constexpr, TOP: gl.constexpr, ROWS: gl.constexpr
):
    """The same for FP8. One warpgroup applies its scales while the other has the tensor cores."""
    x_slots, weight_slots, scale_slots, full, empty, _ = ring
    STAGES: gl.constexpr = x_slots.shape[0]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, top.type.layout)
    bottom, product = top, gl.zeros_like(top)
    next_scale = gl.load(scales)
    for step in range(STEPS):
        weight_scale = next_scale
        next_scale = gl.load(scales + offset(gl.minimum(step + 1, STEPS - 1), scale_stride))
        slot = (first + step) % STAGES
        mbarrier.wait(full.index(slot), (first + step) // STAGES & 1)
        a, b = x_slots.index(slot), weight_slots.index(slot).permute((1, 0))
        row_scales = scale_slots.index(slot)
        pending = warpgroup_mma(a.slice(TOP, 64), b, product, use_acc=False, is_async=True)
        scale = row_scales.slice(TOP, 64).load(BY_ROW) * weight_scale
        product = warpgroup_mma_wait(0, (pending,))
        if ROWS == 128:
            # Nothing is in flight, but without this the compiler delays the sum and runs out of registers.
            top = warpgroup_mma_wait(0, (top + product * scale[:, None],))
            pending = warpgroup_mma(a.slice(TOP + 64, 64), b, product, use_acc=False, is_async=True)
            scale = row_scales.slice(TOP + 64, 64).load(BY_ROW) * weight_scale
            product = warpgroup_mma_wait(0, (pending,))
            signal(empty.index(slot), True)
            bottom += product * scale[:, None]
        else:
            signal(empty.index(slot), True)
            top += product * scale[:, None]
    return top, bottom


@gluon.jit
def _finish(acc, out, part, row, column, tokens, width, q_norm, k_norm, v_norm, eps):
    BLOCK_N: gl.constexpr = acc.shape[1]
    y = acc.to(out.dtype.element_ty)
    if y.dtype != gl.float32:  # an accumulator's fp32 pairs already fill whole memory sectors
        y = gl.convert_layout(y, row_layout(BLOCK_N, 16, 4))
    LAYOUT: gl.constexpr = y.type.layout
    within = across(BLOCK_N, LAYOUT)
    if q_norm is not None:
        norm_weight = parts.pick_strided(part, q_norm, k_norm, v_norm)
        if norm_weight[2] != 0:
            y = parts.normalize(y, norm_weight, within, eps, BLOCK_N, BLOCK_N)
    store_tile(out, row + down(64, LAYOUT), column + within, y, tokens, width, width)
