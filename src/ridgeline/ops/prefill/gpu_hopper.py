"""Prefill for long requests, persistent and warp-specialised.

One warp streams keys and values through TMA. Two warpgroups take 64 rows of a tile each, and work out one
block's softmax while the tensor cores multiply the block before it by its values.
"""

from typing import Any, NamedTuple

from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices

from ..._eager import resolve_imports
from ...backends.gpu import softmax
from ...backends.gpu.hopper.common import (
    TensorDescriptor,
    accumulator_layout,
    across,
    async_copy,
    async_load,
    barrier,
    down,
    fence_async_shared,
    gl,
    gluon,
    make_barriers,
    mbarrier,
    operand_layout,
    row_layout,
    signal,
    tile_layout,
    tma_load,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from ...backends.gpu.launch import head_pointers, offset
from ...backends.gpu.operand import Operand
from .gpu_requests import VARYING, Requests, RequestSpan, count_tiles, find_tile, place_rows, visible_keys
from .gpu_scores import normalize, weigh

BLOCK_M = 128


class Ring(NamedTuple):
    """Slots in shared memory, and the barriers that tell when each is full and when it is empty again."""

    slots: Any
    full: Any
    empty: Any


class Work(NamedTuple):
    """What every warp needs to walk the same tiles."""

    key_ring: Ring
    value_ring: Ring
    requests: Requests
    tiles: Any
    window: Any


def describe_keys(keys: Operand, block_n: int, width: int) -> TensorDescriptor:
    """Reads as zero past a request's end: a NaN there would survive a zero weight."""
    (rows, heads, _), (row_stride, head_stride, _) = keys.shape, keys.strides
    by_head = keys.as_strided((heads, rows, keys.shape[2]), (head_stride, row_stride, 1))
    plain = create_ragged_descriptor(by_head, [1, block_n, width], ragged_dim=1)
    return TensorDescriptor(keys, plain.shape, plain.strides, plain.block_shape, tile_layout(width, 2, 5))


@gluon.jit(do_not_specialize=[*VARYING, "tiles"])
def attend(
    q,
    k,
    v,
    indices,
    tokens,
    batch,
    slots,
    pages,
    page_rows,
    sinks,
    out,
    lse,
    window,
    scoring,
    tiles,
    CONSTANTS: gl.constexpr,
    STAGES: gl.constexpr,
    TAKE_TURNS: gl.constexpr,
):
    requests = Requests(indices, tokens, batch, slots, pages, page_rows)
    work = Work(_make_ring(k, STAGES), _make_ring(v, STAGES), requests, tiles, window)
    BLOCK_D: gl.constexpr = k.block_shape[-1]
    queries = gl.allocate_shared_memory(k.dtype, [2, 64, BLOCK_D], operand_layout(BLOCK_D, 16))
    turns = make_barriers(2, 1)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consume, (0, work, queries, turns, q, sinks, out, lse, scoring, CONSTANTS, TAKE_TURNS)),
            (_consume, (1, work, queries, turns, q, sinks, out, lse, scoring, CONSTANTS, TAKE_TURNS)),
            (_produce, (work, k, v, CONSTANTS)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )


@gluon.jit
def _make_ring(source, STAGES: gl.constexpr):
    ROWS: gl.constexpr = source.block_shape[-2]
    WIDTH: gl.constexpr = source.block_shape[-1]
    slots = gl.allocate_shared_memory(source.dtype, [STAGES, ROWS, WIDTH], operand_layout(WIDTH, 16))
    return Ring(slots, make_barriers(STAGES, 1), make_barriers(STAGES, 2))


@gluon.jit
def _find(tile, requests, CONSTANTS: gl.constexpr):
    """Returns a tile's span and first row. Past its request's tiles, it has no rows and no keys."""
    PER_WARP: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    span, earlier = find_tile(tile // CONSTANTS.kv_heads, requests, gl.arange(0, 32, PER_WARP), CONSTANTS)
    count = count_tiles(span, CONSTANTS)
    idle = earlier >= count
    # Row tiles go 0, 2, 4, ... 5, 3, 1. Their causal lengths so rise and fall without jumps, and programs
    # that take every n-th tile get equal work.
    row_tile = gl.where(2 * earlier < count, 2 * earlier, 2 * (count - earlier) - 1)
    q_len, kv_len = gl.where(idle, 0, span.q_len), gl.where(idle, 0, span.kv_len)
    first_row = gl.where(idle, 0, row_tile * CONSTANTS.block_m)
    return RequestSpan(span.request, span.q_start, q_len, span.kv_start, kv_len), first_row


@gluon.jit
def _count_steps(visible, BLOCK_N: gl.constexpr):
    return gl.maximum((visible.end - visible.begin + BLOCK_N - 1) // BLOCK_N, 1)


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
def _produce(work, k, v, CONSTANTS: gl.constexpr):
    keys, values, requests, tiles, window = work
    BLOCK_N: gl.constexpr = keys.slots.shape[1]
    filled = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        span, first_row = _find(tile, requests, CONSTANTS)
        visible = visible_keys(span, first_row, window, CONSTANTS)
        head, steps = tile % CONSTANTS.kv_heads, _count_steps(visible, BLOCK_N)
        # Keys run one block ahead of values, as they are used.
        for step in range(steps + 1):
            first = visible.begin + step * BLOCK_N
            if step < steps:
                _fill(keys, filled + step, k, head, span.kv_start, visible.end, first)
            if step > 0:
                _fill(values, filled + step - 1, v, head, span.kv_start, visible.end, first - BLOCK_N)
        filled += steps


@gluon.jit
def _take(ring, used):
    slots, full, _ = ring
    mbarrier.wait(full.index(used % slots.shape[0]), used // slots.shape[0] & 1)
    return slots.index(used % slots.shape[0])


@gluon.jit
def _release(ring, used):
    signal(ring.empty.index(used % ring.slots.shape[0]), True)


@gluon.jit
def _fetch_queries(query, q, tile, span, first_row, CONSTANTS: gl.constexpr):
    LOADS: gl.constexpr = row_layout(query.shape[1], 16, 4)
    rows, columns = first_row + down(64, LOADS), across(query.shape[1], LOADS)
    token, head, live = place_rows(span, rows, tile % CONSTANTS.kv_heads, CONSTANTS.group)
    inside = live[:, None] & (columns < CONSTANTS.head_dim)[None, :]
    async_load(query, head_pointers(q, token, head, columns), inside)
    async_copy.commit_group()


@gluon.jit
def _consume(
    HALF: gl.constexpr,
    work,
    queries,
    turns,
    q,
    sinks,
    out,
    lse,
    scoring,
    CONSTANTS: gl.constexpr,
    TAKE_TURNS: gl.constexpr,
):
    """One warpgroup's work: the upper or the lower half of each tile's rows."""
    keys, values, requests, tiles, window = work
    KV_HEADS: gl.constexpr = CONSTANTS.kv_heads
    GROUP: gl.constexpr = CONSTANTS.group
    BLOCK_N: gl.constexpr = keys.slots.shape[1]
    BLOCK_V: gl.constexpr = values.slots.shape[2]
    LOGITS: gl.constexpr = accumulator_layout(BLOCK_N, 16)
    SUMS: gl.constexpr = accumulator_layout(BLOCK_V, 16)
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SUMS)
    STORES: gl.constexpr = row_layout(BLOCK_V, 16, 4)
    query, within = queries.index(HALF), across(BLOCK_N, LOGITS)
    zeros = gl.zeros([64, BLOCK_N], gl.float32, LOGITS)

    used = 0
    next_span, next_row = _find(gl.program_id(0), requests, CONSTANTS)
    _fetch_queries(query, q, gl.program_id(0), next_span, next_row + HALF * 64, CONSTANTS)
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        span, first_row = next_span, next_row + HALF * 64
        visible = visible_keys(span, next_row, window, CONSTANTS)
        position = (first_row + down(64, LOGITS)) // GROUP + span.kv_len - span.q_len
        peak, total = softmax.start(position)
        async_copy.wait_group(0)
        fence_async_shared()
        barrier()

        logits = warpgroup_mma(query, _take(keys, used).permute((1, 0)), zeros, use_acc=False)
        _release(keys, used)
        exponentials, decay, peak, total = weigh(
            logits, peak, total, position, within, visible.begin, visible, window, scoring, CONSTANTS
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
            first = visible.begin + step * BLOCK_N
            exponentials, decay, peak, total = weigh(
                logits, peak, total, position, within, first, visible, window, scoring, CONSTANTS
            )
            _take(values, used)  # passes at once, but stops the assembler from moving the next wait up
            acc, _, exponentials = warpgroup_mma_wait(0, (summing, weights, exponentials))
            _release(values, used)
            weights = gl.convert_layout(exponentials.to(query.dtype), WEIGHTS)
            used += 1

        acc *= gl.convert_layout(decay, BY_ROW)[:, None]
        summing = warpgroup_mma(weights, _take(values, used), acc, is_async=True)
        next_span, next_row = _find(tile + gl.num_programs(0), requests, CONSTANTS)
        _fetch_queries(query, q, tile + gl.num_programs(0), next_span, next_row + HALF * 64, CONSTANTS)
        acc, _ = warpgroup_mma_wait(0, (summing, weights))
        _release(values, used)
        used += 1

        token, head, live = place_rows(span, first_row + down(64, SUMS), tile % KV_HEADS, GROUP)
        row_peak, row_total = gl.convert_layout(peak, BY_ROW), gl.convert_layout(total, BY_ROW)
        has_sink = live & (span.request >= 0) & (span.request < requests.batch)
        result, row_lse = normalize(
            acc, row_peak, row_total, sinks, head, has_sink, span.kv_len < 0, scoring, CONSTANTS
        )
        if lse is not None:
            gl.store(lse + offset(token, KV_HEADS * GROUP) + head, row_lse * scoring.lse_scale, mask=live)
        columns = across(BLOCK_V, STORES)
        out_token, out_head, stored = place_rows(span, first_row + down(64, STORES), tile % KV_HEADS, GROUP)
        gl.store(
            head_pointers(out, out_token, out_head, columns),
            gl.convert_layout(result.to(query.dtype), STORES),
            mask=stored[:, None] & (columns < CONSTANTS.value_dim)[None, :],
        )
    async_copy.wait_group(0)


resolve_imports(__name__)
