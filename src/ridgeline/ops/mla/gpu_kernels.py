"""MLA decode's kernels in plain Triton."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...backends.gpu import softmax
from ...backends.gpu.launch import let_next_kernel_start, offset, prefetch, wait_for_previous_kernel
from ...backends.gpu.paging import find_slots, flag_bad_pages, slot_offsets
from ...backends.gpu.tile_math import add_logits, dot
from .gpu_chunks import (
    VARYING,
    Requests,
    choose_length,
    count_chunks,
    find_chunk,
    row_pointers,
    store_lse,
    store_result,
)


class PagedRows(NamedTuple):
    """A `[pages, slots, width]` cache."""

    pointer: Any
    page_stride: Any
    slot_stride: Any
    column_stride: Any


@triton.jit(do_not_specialize=[*VARYING, "pages"])
def attend(
    q_nope,
    q_pe,
    ckv_cache,
    kpe_cache,
    table,
    pages,
    scale,
    lengths,
    batch,
    width,
    full_chunks,
    out,
    lse,
    lse_scale,
    partials,
    CONSTANTS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    STAGES: tl.constexpr,
    PREFETCH: tl.constexpr,
):
    HEADS: tl.constexpr = CONSTANTS.heads
    LATENT: tl.constexpr = CONSTANTS.latent
    ROWS: tl.constexpr = HEADS * CONSTANTS.queries
    ROW_TILES: tl.constexpr = (ROWS + BLOCK_M - 1) // BLOCK_M
    BLOCK_N: tl.constexpr = CONSTANTS.grain if CONSTANTS.grain < 32 else 32
    let_next_kernel_start(CONSTANTS.overlap)
    slot, row_tile = tl.program_id(0) // ROW_TILES, tl.program_id(0) % ROW_TILES
    if PREFETCH:
        # Between them the programs fetch the page ids, while they wait for the lengths.
        prefetch(table.pointer + tl.minimum((tl.program_id(0) * 64 + tl.arange(0, 64)) * 16, width - 1))
    requests, lanes = Requests(batch, width, full_chunks, *lengths), tl.arange(0, CONSTANTS.lanes)
    chunk, page_ids = find_chunk(slot, requests, table, lanes, CONSTANTS, partials is not None)
    request, length, begin, end = chunk
    if request >= batch:
        return

    head_rows = row_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    rows, latent, rope = (
        head_rows[:, None],
        tl.arange(0, LATENT)[None, :],
        tl.arange(0, CONSTANTS.rope)[None, :],
    )
    query = tl.load(row_pointers(q_nope, request, rows, latent, HEADS), mask=rows < ROWS, other=0.0)
    pe_pointers = row_pointers(q_pe, request, rows, rope, HEADS)
    query_pe = tl.load(pe_pointers, mask=rows < ROWS, other=0.0)
    bad_pages = flag_bad_pages(page_ids, begin, end, pages, PAGE_SIZE)

    peak, total = softmax.start(head_rows)
    acc = tl.zeros([BLOCK_M, LATENT], tl.float32)
    for first in tl.range(begin, end, BLOCK_N, num_stages=STAGES):
        keys = first + tl.arange(0, BLOCK_N)
        page, place, readable = find_slots(page_ids, keys, keys < end, pages, PAGE_SIZE)
        ckv_rows = ckv_cache.pointer + slot_offsets(ckv_cache, page, place)[:, None]
        kpe_rows = kpe_cache.pointer + slot_offsets(kpe_cache, page, place)[:, None]
        ckv = tl.load(ckv_rows + offset(latent, ckv_cache.column_stride), mask=readable[:, None], other=0.0)
        kpe = tl.load(kpe_rows + offset(rope, kpe_cache.column_stride), mask=readable[:, None], other=0.0)
        if query.dtype == tl.float32:
            # Keeping this too in shared memory would take more than the smaller GPUs have.
            query_pe = tl.load(pe_pointers, mask=rows < ROWS, other=0.0, volatile=True)
        logits = add_logits(query, ckv, add_logits(query_pe, kpe, tl.zeros([BLOCK_M, BLOCK_N], tl.float32)))
        visible = keys[None, :] <= length - CONSTANTS.queries + rows // HEADS
        logits = tl.where(visible, logits * scale, float("-inf"))
        weights, decay, peak, total = softmax.advance(logits, 1.0, peak, total, 1)
        acc = dot(weights.to(ckv.dtype), ckv, acc * decay[:, None])

    factor, row_lse = softmax.finish(peak, total, (length < 0) | (tl.max(bad_pages) != 0))
    store_result(acc * factor[:, None], rows, latent, chunk, slot, out, partials, CONSTANTS)
    store_lse(row_lse, head_rows, chunk, slot, lse, lse_scale, partials, CONSTANTS)


@triton.jit(do_not_specialize=VARYING)
def merge_chunks(
    lengths,
    batch,
    width,
    full_chunks,
    out,
    lse,
    lse_scale,
    partials,
    CONSTANTS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
):
    LANES: tl.constexpr = CONSTANTS.lanes
    ROWS: tl.constexpr = CONSTANTS.queries * CONSTANTS.heads
    request, row = tl.program_id(0) // ROWS, tl.program_id(0) % ROWS
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    # Working the chunks out again costs nothing while `attend` is still running.
    requests, lanes = Requests(batch, width, full_chunks, *lengths), tl.arange(0, LANES)
    chunk_length = choose_length(requests, lanes, CONSTANTS)
    earlier = tl.zeros([LANES], tl.int32)
    for first in range(0, request, LANES):
        earlier += tl.where(first + lanes < request, count_chunks(requests, first + lanes, chunk_length), 0)
    first_row = offset(tl.sum(earlier), ROWS) + row
    count = count_chunks(requests, request, chunk_length)

    wait_for_previous_kernel(CONSTANTS.overlap)
    if count > 1:
        result, row_lse = softmax.merge_parts(
            partials, first_row, count, ROWS, CONSTANTS.latent, columns, BLOCK_PARTS
        )
        pointers = row_pointers(out, request, row, columns, CONSTANTS.heads)
        tl.store(pointers, result.to(out.pointer.dtype.element_ty))
        if lse is not None:
            tl.store(
                lse + tl.program_id(0) + tl.arange(0, 1), row_lse * lse_scale, mask=tl.program_id(1) == 0
            )
