"""Ragged prefill in Triton: one launch, and a second to merge the requests whose keys were split."""

import torch
import triton
import triton.language as tl
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged

from ...backends.gpu import hopper, ragged, rules, softmax
from ...backends.gpu.launch import (
    cdiv,
    fits_tma,
    has_aligned_rows,
    let_next_kernel_start,
    load_vector,
    next_power_of_2,
    offset,
    prefetch,
    strided,
    wait_for_previous_kernel,
)
from ...backends.gpu.matmul import add_logits, dot
from ...backends.gpu.operand import Operand
from ...backends.gpu.paging import find_slots, flag_bad_pages, page_span, slot_offsets
from ...backends.gpu.plan import Plan, planned
from ...backends.gpu.ragged import head_pointers


@planned
def ragged_prefill(
    plan: Plan,
    q: Operand,
    k: Operand,
    v: Operand,
    qo_indptr: Operand,
    kv_indptr: Operand | None,
    block_table: Operand | None,
    kv_lens: Operand | None,
    kv_starts: Operand | None,
    sinks: Operand | None,
    causal: bool,
    sm_scale: float,
    window_left: int | None,
    softcap: float | None,
    lse_scale: float,
    out: Operand,
    lse: Operand | None,
) -> None:
    gpu = plan.gpu
    tokens, heads, head_dim = q.shape
    kv_heads, value_dim = v.shape[-2:]
    group, batch = heads // kv_heads, qo_indptr.shape[0] - 1
    slots = pages = k.shape[0]
    page_size, page_rows, page_ids = 1, 0, None
    if block_table is not None:
        slots = min(block_table.shape[1] * k.shape[1], 2**30)
        if block_table.shape[1] == 1 and (page_rows := _count_page_rows(k, v)):
            k, v, page_ids, block_table = _as_rows(k, page_rows), _as_rows(v, page_rows), block_table, None
        else:
            page_size = page_span(k.shape[1], block_table.shape[1])
    longest = slots if window_left is None else min(slots, window_left + tokens)
    block_d, block_v = next_power_of_2(head_dim), next_power_of_2(value_dim)
    shape = rules.PrefillShape(q.itemsize, kv_heads, group, block_d, block_v, block_table is not None)
    sizes = (tokens, max(batch, 1), max(longest, 1))
    config = rules.PREFILL.choose(gpu, shape, sizes)

    tiles = tokens * group // config.block_m + batch + 2
    tma = config.tma and block_table is None and k.shape[0] <= 2**30 and fits_tma(gpu, k, v)
    indices = [t and _contiguous(plan, t) for t in (qo_indptr, kv_indptr, kv_lens, kv_starts, page_ids)]
    window = window_left and min(window_left, 2**30)
    common = (
        tokens, batch, slots, *indices, pages, page_rows, strided(sinks), strided(out), lse, window,
        sm_scale * softmax.LOG2_E,
        softcap and softcap * softmax.LOG2_E, lse_scale, kv_heads, group, head_dim, value_dim, causal,
        sm_scale > 1e-30,
    )  # fmt: skip
    if config.hopper and tma and has_aligned_rows(q, out):
        explicit = hopper.kernels().prefill
        describe = explicit.describe_keys
        plan.launch(
            explicit.attend, (min(tiles * kv_heads, gpu.multiprocessors),),
            strided(q), describe(k, config.block_n, block_d), describe(v, config.block_n, block_v),
            *common, tiles * kv_heads, config.stages, config.take_turns, num_warps=4, maxnreg=168,
        )  # fmt: skip
        return

    if tma:
        keys = create_ragged_descriptor(k, [config.block_n, 1, block_d])
        values = create_ragged_descriptor(v, [config.block_n, 1, block_v])
    else:
        keys, values = strided(k), strided(v)
    budget = rules.budget_key_splits(gpu, shape, config, sizes)
    parts = part_lses = None
    if budget:
        part_lses = plan.workspace(torch.float32, 2 * budget * kv_heads * config.block_m)
        parts = plan.workspace(torch.float32, part_lses.numel(), value_dim)
    overlap = budget > 0 and gpu.overlaps_launches
    common = (*common, 32 if batch <= 30 else 128, parts, part_lses, budget, config.block_m, block_v, overlap)
    plan.launch(
        _attend, ((2 * budget + tiles) * kv_heads,),
        strided(q), keys, values, strided(block_table), page_size, *common, config.block_n, block_d,
        tma, config.prefetch and block_table is None and not tma and slots > 0,
        num_warps=config.warps, num_stages=config.stages, maxnreg=config.registers or None,
    )  # fmt: skip
    if budget:
        row_groups = cdiv(min(config.block_m, tokens * group // max(batch, 1) + 1), 8)
        plan.launch(
            _merge_splits, (2 * budget * kv_heads, row_groups), *common, num_warps=4, launch_pdl=overlap
        )


def _count_page_rows(k: Operand, v: Operand) -> int:
    """How many rows apart the pages of both caches are, or 0 if that is no whole number."""
    rows = k.stride(0) // max(k.stride(1), 1)
    whole = all(cache.stride(0) == rows * cache.stride(1) for cache in (k, v))
    return rows if whole and k.numel() and rows * k.shape[0] + k.shape[1] <= 2**30 else 0


def _as_rows(cache: Operand, page_rows: int) -> Operand:
    pages, page_size, *row = cache.shape
    return cache.as_strided(((pages - 1) * page_rows + page_size, *row), cache.stride()[1:])


def _contiguous(plan: Plan, indices: Operand) -> Operand:
    count, stride = indices.shape[0], indices.stride(0)
    if count <= 1 or stride == 1:
        return indices
    packed = plan.workspace(indices.dtype, count)
    plan.launch(_pack, (cdiv(count, 128),), (indices, stride), packed, count)
    return packed


@triton.jit(do_not_specialize=["count"])
def _pack(indices, packed, count):
    places = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(packed + places, load_vector(indices, places, places < count), mask=places < count)


@triton.jit
def _load_rows(pointers, live, WIDTH: tl.constexpr):
    mask = live[:, None]
    if pointers.shape[1] != WIDTH:
        mask &= tl.arange(0, pointers.shape[1]) < WIDTH
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def _load_keys(
    source, paging, head, kv_start, first, end,
    WIDTH: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_WIDTH: tl.constexpr, PAGE_SIZE: tl.constexpr,
    TMA: tl.constexpr,
):  # fmt: skip
    """Reads a block of keys or values, zero from `end` on: a NaN there would survive a zero weight."""
    keys, columns = first + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_WIDTH)
    if TMA:
        block = load_ragged(source, kv_start, end, [first, head, 0]).reshape(BLOCK_N, BLOCK_WIDTH)
    elif paging is None:
        block = _load_rows(head_pointers(source, kv_start + keys, head, columns), keys < end, WIDTH)
    else:
        page, place, readable = find_slots(paging[0], kv_start + keys, keys < end, paging[1], PAGE_SIZE)
        rows = source[0] + slot_offsets(source, page, place) + offset(head, source[3])
        block = _load_rows(rows[:, None] + offset(columns, source[4]), readable, WIDTH)
    return block


@triton.jit(do_not_specialize=[*ragged.VARYING, "budget"])
def _attend(
    q, k, v, block_table, PAGE_SIZE: tl.constexpr,
    tokens, batch, slots, qo_indptr, kv_indptr, kv_lens, kv_starts, page_ids, pages, page_rows,
    sinks, out, lse, window, scale, softcap, lse_scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    CAUSAL: tl.constexpr, POSITIVE_SCALE: tl.constexpr, BLOCK_B: tl.constexpr,
    parts, part_lses, budget, BLOCK_M: tl.constexpr, BLOCK_V: tl.constexpr, OVERLAP: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, TMA: tl.constexpr, PREFETCH: tl.constexpr,
):  # fmt: skip
    let_next_kernel_start(OVERLAP)
    tile, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    if PREFETCH:
        # Between them the programs fetch a small problem whole, while they wait for the indptr.
        guess = tile * BLOCK_M + tl.arange(0, BLOCK_M)
        near_query, near_key = tl.minimum(guess // GROUP, tokens - 1), tl.minimum(guess // GROUP, slots - 1)
        lines = tl.arange(0, 4)
        prefetch(head_pointers(q, near_query, kv_head * GROUP + guess % GROUP, lines * (HEAD_DIM // 4)))
        prefetch(head_pointers(k, near_key, kv_head, lines * (HEAD_DIM // 4)))
        prefetch(head_pointers(v, near_key, kv_head, lines * (VALUE_DIM // 4)))

    requests = (tokens, batch, slots, qo_indptr, kv_indptr, kv_lens, kv_starts, page_ids, pages, page_rows)
    lanes = tl.arange(0, BLOCK_B)
    if parts is None:
        span, earlier = ragged.find_tile(tile, requests, lanes, GROUP, BLOCK_M)
        split, splits = 0, 1
    else:
        span, earlier, split, splits = ragged.find_part(tile, requests, lanes, window, budget, GROUP, BLOCK_M)
    request, _, q_len, kv_start, kv_len = span
    # Last rows first: under a causal mask they take longest.
    first_row = (ragged.count_tiles(q_len, GROUP, BLOCK_M) - 1 - earlier) * BLOCK_M
    if first_row < 0:
        return
    rows = first_row + tl.arange(0, BLOCK_M)
    token, head, live = ragged.place_rows(span, rows, kv_head, GROUP)
    queries = _load_rows(head_pointers(q, token, head, tl.arange(0, BLOCK_D)), live, HEAD_DIM)

    begin, end, open_begin, open_end = ragged.visible_keys(span, first_row, window, CAUSAL, GROUP, BLOCK_M)
    if parts is not None:
        share = tl.cdiv(tl.maximum(end - begin, 0), splits * BLOCK_N) * BLOCK_N
        begin += split * share
        end = tl.minimum(end, begin + share)
    paging = None
    if block_table is not None:
        table = (block_table[0] + offset(request, block_table[1]), block_table[2])
        bad_pages = flag_bad_pages(table, kv_start + begin, kv_start + end, pages, PAGE_SIZE)
        paging = (table, pages)

    peak, total = softmax.start(rows)
    acc = tl.zeros([BLOCK_M, BLOCK_V], tl.float32)
    # Given a split's `begin` as the loop's start, Triton 3.9 reads keys and values one element at a time.
    for done in range(0, end - begin, BLOCK_N):
        first = begin + done
        keys = _load_keys(
            k, paging, kv_head, kv_start, first, end, HEAD_DIM, BLOCK_N, BLOCK_D, PAGE_SIZE, TMA
        )
        values = _load_keys(
            v, paging, kv_head, kv_start, first, end, VALUE_DIM, BLOCK_N, BLOCK_V, PAGE_SIZE, TMA
        )
        weights, decay, peak, total = ragged.weigh(
            add_logits(queries, keys, tl.zeros([BLOCK_M, BLOCK_N], tl.float32)), peak, total,
            rows // GROUP + kv_len - q_len, tl.arange(0, BLOCK_N), first, (begin, end, open_begin, open_end),
            window, scale, softcap, CAUSAL, POSITIVE_SCALE,
        )  # fmt: skip
        acc = dot(weights.to(values.dtype), values, acc * decay[:, None])

    broken = kv_len < 0
    if block_table is not None:
        broken |= tl.max(bad_pages) != 0
    has_sink = live & (request >= 0) & (request < batch) & (split == 0)
    result, row_lse = ragged.normalize(
        acc, peak, total, sinks, head, has_sink, broken, scale, softcap, POSITIVE_SCALE
    )
    columns = tl.arange(0, BLOCK_V)
    inside = live[:, None] & (columns < VALUE_DIM)
    if parts is None or splits == 1:
        tl.store(head_pointers(out, token, head, columns), result.to(out[0].dtype.element_ty), mask=inside)
        if lse is not None:
            tl.store(lse + offset(token, KV_HEADS * GROUP) + head, row_lse * lse_scale, mask=live)
    else:
        part_rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
        tl.store(parts + offset(part_rows, VALUE_DIM)[:, None] + columns, result, mask=inside)
        tl.store(part_lses + part_rows, row_lse, mask=live)


@triton.jit(do_not_specialize=[*ragged.VARYING, "budget"])
def _merge_splits(
    tokens, batch, slots, qo_indptr, kv_indptr, kv_lens, kv_starts, page_ids, pages, page_rows,
    sinks, out, lse, window, scale, softcap, lse_scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    CAUSAL: tl.constexpr, POSITIVE_SCALE: tl.constexpr, BLOCK_B: tl.constexpr,
    parts, part_lses, budget, BLOCK_M: tl.constexpr, BLOCK_V: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The slots that shared out a tile's keys now share out its rows."""
    slot, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    requests = (tokens, batch, slots, qo_indptr, kv_indptr, kv_lens, kv_starts, page_ids, pages, page_rows)
    lanes = tl.arange(0, BLOCK_B)
    span, earlier, split, splits = ragged.find_part(slot, requests, lanes, window, budget, GROUP, BLOCK_M)
    first_row = (ragged.count_tiles(span[2], GROUP, BLOCK_M) - 1 - earlier) * BLOCK_M
    rows = tl.where(first_row < 0, 0, tl.minimum(span[2] * GROUP - first_row, BLOCK_M))
    columns, first_part = tl.arange(0, BLOCK_V), (tl.program_id(0) - split * KV_HEADS) * BLOCK_M
    wait_for_previous_kernel(OVERLAP)
    for row in range(split * tl.num_programs(1) + tl.program_id(1), rows, splits * tl.num_programs(1)):
        result, row_lse = softmax.merge_parts(
            parts + offset(first_part + row, VALUE_DIM), part_lses + first_part + row, splits,
            KV_HEADS * BLOCK_M,
            VALUE_DIM, columns, 32,
        )  # fmt: skip
        token, head, _ = ragged.place_rows(span, first_row + row + tl.arange(0, 1), kv_head, GROUP)
        tl.store(
            head_pointers(out, token, head, columns),
            result[None, :].to(out[0].dtype.element_ty),
            mask=columns < VALUE_DIM,
        )
        if lse is not None:
            tl.store(lse + offset(token, KV_HEADS * GROUP) + head, row_lse * lse_scale)
