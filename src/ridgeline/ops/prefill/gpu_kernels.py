"""Prefill's kernels in plain Triton."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.tools.ragged_tma import load_ragged

from ...backends.gpu import softmax
from ...backends.gpu.launch import (
    StridedVector,
    head_pointers,
    let_next_kernel_start,
    offset,
    prefetch,
    wait_for_previous_kernel,
)
from ...backends.gpu.paging import find_slots, flag_bad_pages, slot_offsets
from ...backends.gpu.tile_math import add_logits, dot
from .gpu_requests import (
    VARYING,
    Requests,
    VisibleKeys,
    count_tiles,
    find_split,
    find_tile,
    place_rows,
    visible_keys,
)
from .gpu_scores import normalize, weigh


class PagedHeads(NamedTuple):
    """A `[pages, slots, heads, width]` cache."""

    pointer: Any
    page_stride: Any
    slot_stride: Any
    head_stride: Any
    column_stride: Any


class KeyBlocks(NamedTuple):
    """How `attend` reads keys and values. A compile-time value."""

    block_n: int
    page_size: int
    tma: bool
    prefetch: bool


@triton.jit
def _load_rows(pointers, live, WIDTH: tl.constexpr):
    mask = live[:, None]
    if pointers.shape[1] != WIDTH:
        mask &= tl.arange(0, pointers.shape[1]) < WIDTH
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def _load_keys(source, table, pages, head, kv_start, first, end, WIDTH: tl.constexpr, BLOCKS: tl.constexpr):
    """Reads a block of keys or values, zero from `end` on: a NaN there would survive a zero weight."""
    BLOCK_N: tl.constexpr = BLOCKS.block_n
    BLOCK_WIDTH: tl.constexpr = triton.next_power_of_2(WIDTH)
    keys, columns = first + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_WIDTH)
    if BLOCKS.tma:
        block = load_ragged(source, kv_start, end, [first, head, 0]).reshape(BLOCK_N, BLOCK_WIDTH)
    elif table is None:
        block = _load_rows(head_pointers(source, kv_start + keys, head, columns), keys < end, WIDTH)
    else:
        page, place, readable = find_slots(table, kv_start + keys, keys < end, pages, BLOCKS.page_size)
        rows = source.pointer + slot_offsets(source, page, place) + offset(head, source.head_stride)
        block = _load_rows(rows[:, None] + offset(columns, source.column_stride), readable, WIDTH)
    return block


@triton.jit(do_not_specialize=[*VARYING, "budget"])
def attend(
    q,
    k,
    v,
    block_table,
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
    partials,
    budget,
    CONSTANTS: tl.constexpr,
    BLOCKS: tl.constexpr,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    GROUP: tl.constexpr = CONSTANTS.group
    HEAD_DIM: tl.constexpr = CONSTANTS.head_dim
    VALUE_DIM: tl.constexpr = CONSTANTS.value_dim
    BLOCK_M: tl.constexpr = CONSTANTS.block_m
    BLOCK_N: tl.constexpr = BLOCKS.block_n
    BLOCK_D: tl.constexpr = triton.next_power_of_2(HEAD_DIM)
    BLOCK_V: tl.constexpr = triton.next_power_of_2(VALUE_DIM)
    let_next_kernel_start(OVERLAP)
    tile, kv_head = tl.program_id(0) // CONSTANTS.kv_heads, tl.program_id(0) % CONSTANTS.kv_heads
    if BLOCKS.prefetch:
        # Between them the programs fetch a small problem whole, while they wait for the indptr.
        guess = tile * BLOCK_M + tl.arange(0, BLOCK_M)
        near_query, near_key = tl.minimum(guess // GROUP, tokens - 1), tl.minimum(guess // GROUP, slots - 1)
        lines = tl.arange(0, 4)
        prefetch(head_pointers(q, near_query, kv_head * GROUP + guess % GROUP, lines * (HEAD_DIM // 4)))
        prefetch(head_pointers(k, near_key, kv_head, lines * (HEAD_DIM // 4)))
        prefetch(head_pointers(v, near_key, kv_head, lines * (VALUE_DIM // 4)))

    requests, lanes = Requests(indices, tokens, batch, slots, pages, page_rows), tl.arange(0, LANES)
    if partials is None:
        span, earlier = find_tile(tile, requests, lanes, CONSTANTS)
        split, splits = 0, 1
    else:
        span, earlier, split, splits = find_split(tile, requests, lanes, window, budget, CONSTANTS)
    request, _, q_len, kv_start, kv_len = span
    # Last rows first: under a causal mask they take longest.
    first_row = (count_tiles(span, CONSTANTS) - 1 - earlier) * BLOCK_M
    if first_row < 0:
        return
    rows = first_row + tl.arange(0, BLOCK_M)
    token, head, live = place_rows(span, rows, kv_head, GROUP)
    queries = _load_rows(head_pointers(q, token, head, tl.arange(0, BLOCK_D)), live, HEAD_DIM)

    begin, end, open_begin, open_end = visible_keys(span, first_row, window, CONSTANTS)
    if partials is not None:
        share = tl.cdiv(tl.maximum(end - begin, 0), splits * BLOCK_N) * BLOCK_N
        begin += split * share
        end = tl.minimum(end, begin + share)
    visible = VisibleKeys(begin, end, open_begin, open_end)
    table = None
    if block_table is not None:
        table = StridedVector(
            block_table.pointer + offset(request, block_table.row_stride), block_table.column_stride
        )
        bad_pages = flag_bad_pages(table, kv_start + begin, kv_start + end, pages, BLOCKS.page_size)

    peak, total = softmax.start(rows)
    acc = tl.zeros([BLOCK_M, BLOCK_V], tl.float32)
    # Given a split's `begin` as the loop's start, Triton 3.9 reads keys and values one element at a time.
    for done in range(0, end - begin, BLOCK_N):
        first = begin + done
        keys = _load_keys(k, table, pages, kv_head, kv_start, first, end, HEAD_DIM, BLOCKS)
        values = _load_keys(v, table, pages, kv_head, kv_start, first, end, VALUE_DIM, BLOCKS)
        logits = add_logits(queries, keys, tl.zeros([BLOCK_M, BLOCK_N], tl.float32))
        position, within = rows // GROUP + kv_len - q_len, tl.arange(0, BLOCK_N)
        weights, decay, peak, total = weigh(
            logits, peak, total, position, within, first, visible, window, scoring, CONSTANTS
        )
        acc = dot(weights.to(values.dtype), values, acc * decay[:, None])

    broken = kv_len < 0
    if block_table is not None:
        broken |= tl.max(bad_pages) != 0
    has_sink = live & (request >= 0) & (request < batch) & (split == 0)
    result, row_lse = normalize(acc, peak, total, sinks, head, has_sink, broken, scoring, CONSTANTS)
    columns = tl.arange(0, BLOCK_V)
    inside = live[:, None] & (columns < VALUE_DIM)
    if partials is None or splits == 1:
        tl.store(
            head_pointers(out, token, head, columns), result.to(out.pointer.dtype.element_ty), mask=inside
        )
        if lse is not None:
            lse_pointers = lse + offset(token, GROUP * CONSTANTS.kv_heads) + head
            tl.store(lse_pointers, row_lse * scoring.lse_scale, mask=live)
    else:
        part_rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
        tl.store(partials.results + offset(part_rows, VALUE_DIM)[:, None] + columns, result, mask=inside)
        tl.store(partials.lses + part_rows, row_lse, mask=live)


@triton.jit(do_not_specialize=[*VARYING, "budget"])
def merge_splits(
    indices,
    tokens,
    batch,
    slots,
    pages,
    page_rows,
    out,
    lse,
    window,
    scoring,
    partials,
    budget,
    CONSTANTS: tl.constexpr,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """The slots that shared out a tile's keys in `attend` now share out its rows."""
    KV_HEADS: tl.constexpr = CONSTANTS.kv_heads
    GROUP: tl.constexpr = CONSTANTS.group
    VALUE_DIM: tl.constexpr = CONSTANTS.value_dim
    BLOCK_M: tl.constexpr = CONSTANTS.block_m
    BLOCK_V: tl.constexpr = triton.next_power_of_2(VALUE_DIM)
    slot, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    requests, lanes = Requests(indices, tokens, batch, slots, pages, page_rows), tl.arange(0, LANES)
    span, earlier, split, splits = find_split(slot, requests, lanes, window, budget, CONSTANTS)
    first_row = (count_tiles(span, CONSTANTS) - 1 - earlier) * BLOCK_M
    rows = tl.where(first_row < 0, 0, tl.minimum(span.q_len * GROUP - first_row, BLOCK_M))
    columns, first_part = tl.arange(0, BLOCK_V), (tl.program_id(0) - split * KV_HEADS) * BLOCK_M
    wait_for_previous_kernel(OVERLAP)
    for row in range(split * tl.num_programs(1) + tl.program_id(1), rows, splits * tl.num_programs(1)):
        result, row_lse = softmax.merge_parts(
            partials, first_part + row, splits, KV_HEADS * BLOCK_M, VALUE_DIM, columns, BLOCK_PARTS=32
        )
        token, head, _ = place_rows(span, first_row + row + tl.arange(0, 1), kv_head, GROUP)
        merged = result[None, :].to(out.pointer.dtype.element_ty)
        tl.store(head_pointers(out, token, head, columns), merged, mask=columns < VALUE_DIM)
        if lse is not None:
            tl.store(lse + offset(token, KV_HEADS * GROUP) + head, row_lse * scoring.lse_scale)
