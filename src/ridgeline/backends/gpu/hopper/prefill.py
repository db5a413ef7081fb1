"""Prefill for long requests, persistent and warp-specialised.

One warp streams keys and values through TMA. Two warpgroups take 64 rows of a tile each, and work out one
block's softmax while the tensor cores multiply the block before it by its values.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices

from .. import ragged, softmax
from ..launch import offset
from ..operand import Operand
from .common import (
    accumulator_layout,
    across,
    async_load,
    barrier,
    down,
    make_barriers,
    operand_layout,
    row_layout,
    signal,
    tile_layout,
    tma_load,
)


def describe_keys(keys: Operand, block_n: int, width: int) -> TensorDescriptor:
    """Reads as zero past a request's end: a NaN there would survive a zero weight."""
    (rows, heads, _), (row_stride, head_stride, _) = keys.shape, keys.strides
    by_head = keys.as_strided((heads, rows, keys.shape[2]), (head_stride, row_stride, 1))
    plain = create_ragged_descriptor(by_head, [1, block_n, width], ragged_dim=1)
    return TensorDescriptor(keys, plain.shape, plain.strides, plain.block_shape, tile_layout(width, 2, 5))


@gluon.jit(do_not_specialize=[*ragged.VARYING, "tiles"])
def attend(
    q, k, v, tokens, batch, slots, qo_indptr, kv_indptr, kv_lens, kv_starts, page_ids, pages, page_rows,
    sinks, out, lse, window, scale, softcap, lse_scale,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, HEAD_DIM: gl.constexpr, VALUE_DIM: gl.constexpr,
    CAUSAL: gl.constexpr, POSITIVE_SCALE: gl.constexpr,
    tiles, STAGES: gl.constexpr, TAKE_TURNS: gl.constexpr,
):  # fmt: skip
    keys, values = _make_ring(k, STAGES), _make_ring(v, STAGES)
    BLOCK_D: gl.constexpr = k.block_shape[4]
    queries = gl.allocate_shared_memory(k.dtype, [2, 64, BLOCK_D], operand_layout(BLOCK_D, 16))
    turns = make_barriers(2, 1)
    fence_async_shared()
    requests = (tokens, batch, slots, qo_indptr, kv_indptr, kv_lens, kv_starts, page_ids, pages, page_rows)
    SHAPE: gl.constexpr = (KV_HEADS, GROUP, CAUSAL, HEAD_DIM, VALUE_DIM, POSITIVE_SCALE, TAKE_TURNS)
    gl.warp_specialize(
        [
            (_consume, (0, keys, values, requests, tiles, window, SHAPE, queries, turns, q, sinks, out, lse,
                        scale, softcap, lse_scale)),
            (_consume, (1, keys, values, requests, tiles, window, SHAPE, queries, turns, q, sinks, out, lse,
                        scale, softcap, lse_scale)),
            (_produce, (keys, values, requests, tiles, window, SHAPE, k, v)),
        ],
        [4, 1],
        [232, 40],
    )  # fmt: skip


@gluon.jit
def _make_ring(source, STAGES: gl.constexpr):
    """Returns the slots, and the barriers that tell when each is full and when it is empty."""
    ROWS: gl.constexpr = source.block_shape[3]
    WIDTH: gl.constexpr = source.block_shape[4]
    slots = gl.allocate_shared_memory(source.dtype, [STAGES, ROWS, WIDTH], operand_layout(WIDTH, 16))
    return slots, make_barriers(STAGES, 1), make_barriers(STAGES, 2)


@gluon.jit
def _find(tile, requests, SHAPE: gl.constexpr):
    """Returns a tile's span and first row. Past its request's tiles, it has no rows and no keys."""
    PER_WARP: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    span, earlier = ragged.find_tile(tile // SHAPE[0], requests, gl.arange(0, 32, PER_WARP), SHAPE[1], 128)
    count = ragged.count_tiles(span[2], SHAPE[1], 128)
    idle = earlier >= count
    # Lengths rise and fall without jumps, so programs that take every n-th tile get equal work.
    row_tile = gl.where(2 * earlier < count, 2 * earlier, 2 * (count - earlier) - 1)
    span = (span[0], span[1], gl.where(idle, 0, span[2]), span[3], gl.where(idle, 0, span[4]))
    return span, gl.where(idle, 0, row_tile * 128)


@gluon.jit
def _count_steps(visible, BLOCK_N: gl.constexpr):
    return gl.maximum((visible[1] - visible[0] + BLOCK_N - 1) // BLOCK_N, 1)


@gluon.jit
def _fill(ring, filled, source, head, kv_start, end, first):
    slots, full, empty = ring
    slot = filled % slots.shape[0]
    mbarrier.wait(empty.index(slot), (filled // slots.shape[0] & 1) ^ 1)
    mbarrier.expect(full.index(slot), source.block_type.nbytes)
    outer, inner, row = to_ragged_indices(kv_start, gl.maximum(end, 0), first)
    target = slots.index(slot).reshape(source.block_shape)
    tma_load(source, [outer, inner, head, row, 0], full.index(slot), target)


@gluon.jit
def _produce(keys, values, requests, tiles, window, SHAPE: gl.constexpr, k, v):
    BLOCK_N: gl.constexpr = keys[0].shape[1]
    filled = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        span, first_row = _find(tile, requests, SHAPE)
        visible = ragged.visible_keys(span, first_row, window, SHAPE[2], SHAPE[1], 128)
        head, steps = tile % SHAPE[0], _count_steps(visible, BLOCK_N)
        # Keys run one block ahead of values, as they are used.
        for step in range(steps + 1):
            first = visible[0] + step * BLOCK_N
            if step < steps:
                _fill(keys, filled + step, k, head, span[3], visible[1], first)
            if step > 0:
                _fill(values, filled + step - 1, v, head, span[3], visible[1], first - BLOCK_N)
        filled += steps


@gluon.jit
def _take(ring, used):
    slots, full, _ = ring
    mbarrier.wait(full.index(used % slots.shape[0]), used // slots.shape[0] & 1)
    return slots.index(used % slots.shape[0])


@gluon.jit
def _release(ring, used):
    signal(ring[2].index(used % ring[0].shape[0]), True)


@gluon.jit
def _fetch_queries(query, q, tile, span, first_row, SHAPE: gl.constexpr):
    LOADS: gl.constexpr = row_layout(query.shape[1], 16, 4)
    token, head, live = ragged.place_rows(span, first_row + down(64, LOADS), tile % SHAPE[0], SHAPE[1])
    columns = across(query.shape[1], LOADS)
    async_load(
        query, ragged.head_pointers(q, token, head, columns), live[:, None] & (columns < SHAPE[3])[None, :]
    )
    async_copy.commit_group()


@gluon.jit
def _consume(
    HALF: gl.constexpr, keys, values, requests, tiles, window, SHAPE: gl.constexpr, queries, turns, q,
    sinks, out, lse,
    scale, softcap, lse_scale,
):  # fmt: skip
    GROUP: gl.constexpr = SHAPE[1]
    TAKE_TURNS: gl.constexpr = SHAPE[6]
    BLOCK_N: gl.constexpr = keys[0].shape[1]
    BLOCK_V: gl.constexpr = values[0].shape[2]
    LOGITS: gl.constexpr = accumulator_layout(BLOCK_N, 16)
    SUMS: gl.constexpr = accumulator_layout(BLOCK_V, 16)
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SUMS)
    STORES: gl.constexpr = row_layout(BLOCK_V, 16, 4)
    query, within = queries.index(HALF), across(BLOCK_N, LOGITS)
    zeros = gl.zeros([64, BLOCK_N], gl.float32, LOGITS)

    used = 0
    next_span, next_row = _find(gl.program_id(0), requests, SHAPE)
    _fetch_queries(query, q, gl.program_id(0), next_span, next_row + HALF * 64, SHAPE)
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        span, first_row = next_span, next_row + HALF * 64
        visible = ragged.visible_keys(span, next_row, window, SHAPE[2], GROUP, 128)
        position = (first_row + down(64, LOGITS)) // GROUP + span[4] - span[2]
        peak, total = softmax.start(position)
        async_copy.wait_group(0)
        fence_async_shared()
        barrier()

        logits = warpgroup_mma(query, _take(keys, used).permute((1, 0)), zeros, use_acc=False)
        _release(keys, used)
        exponentials, decay, peak, total = ragged.weigh(
            logits,
            peak,
            total,
            position,
            within,
            visible[0],
            visible,
            window,
            scale,
            softcap,
            SHAPE[2],
            SHAPE[5],
        )
        weights = gl.convert_layout(exponentials.to(query.dtype), WEIGHTS)
        acc = gl.zeros([64, BLOCK_V], gl.float32, SUMS)
        for step in range(1, _count_steps(visible, BLOCK_N)):
            key_block = _take(keys, used + 1).permute((1, 0))
            if TAKE_TURNS:
                mbarrier.wait(turns.index(HALF), (used - tile // gl.num_programs(0) + 1 - HALF) & 1)
            pending = warpgroup_mma(query, key_block, zeros, use_acc=False, is_async=True)
            acc *= gl.convert_layout(decay, BY_ROW)[:, None]
            summing = warpgroup_mma(weights, _take(values, used), acc, is_async=True)
            if TAKE_TURNS:
                signal(turns.index(1 - HALF), True)
            logits = warpgroup_mma_wait(1, (pending,))
            _release(keys, used + 1)
            exponentials, decay, peak, total = ragged.weigh(
                logits, peak, total, position, within, visible[0] + step * BLOCK_N, visible, window, scale,
                softcap, SHAPE[2], SHAPE[5],
            )  # fmt: skip
            _take(values, used)  # passes at once, but stops the assembler from moving the next wait up
            acc, _, exponentials = warpgroup_mma_wait(0, (summing, weights, exponentials))
            _release(values, used)
            weights = gl.convert_layout(exponentials.to(query.dtype), WEIGHTS)
            used += 1

        acc *= gl.convert_layout(decay, BY_ROW)[:, None]
        summing = warpgroup_mma(weights, _take(values, used), acc, is_async=True)
        next_span, next_row = _find(tile + gl.num_programs(0), requests, SHAPE)
        _fetch_queries(query, q, tile + gl.num_programs(0), next_span, next_row + HALF * 64, SHAPE)
        acc, _ = warpgroup_mma_wait(0, (summing, weights))
        _release(values, used)
        used += 1

        token, head, live = ragged.place_rows(span, first_row + down(64, SUMS), tile % SHAPE[0], GROUP)
        result, row_lse = ragged.normalize(
            acc, gl.convert_layout(peak, BY_ROW), gl.convert_layout(total, BY_ROW), sinks, head,
            live & (span[0] >= 0) & (span[0] < requests[1]), span[4] < 0, scale, softcap, SHAPE[5],
        )  # fmt: skip
        if lse is not None:
            gl.store(lse + offset(token, SHAPE[0] * GROUP) + head, row_lse * lse_scale, mask=live)
        columns = across(BLOCK_V, STORES)
        out_token, out_head, stored = ragged.place_rows(
            span, first_row + down(64, STORES), tile % SHAPE[0], GROUP
        )
        gl.store(
            ragged.head_pointers(out, out_token, out_head, columns),
            gl.convert_layout(result.to(query.dtype), STORES),
            mask=stored[:, None] & (columns < SHAPE[4])[None, :],
        )
    async_copy.wait_group(0)
