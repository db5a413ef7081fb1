"""Paged MLA decode in Triton.

The batch's tokens are cut into chunks of one length, worked out on the device, so that a skewed batch or a
batch of one fills the chip. A program loads each cache row of its chunk once, as key and as value for all
its heads. A second kernel merges the requests that got several chunks.
"""

from typing import cast

import torch
import triton
import triton.language as tl

from ...backends.gpu import chunks, hopper, rules, softmax
from ...backends.gpu.launch import (
    cdiv,
    has_aligned_rows,
    let_next_kernel_start,
    offset,
    prefetch,
    strided,
    wait_for_previous_kernel,
)
from ...backends.gpu.matmul import add_logits, dot
from ...backends.gpu.operand import Operand
from ...backends.gpu.paging import find_slots, flag_bad_pages, page_span, slot_offsets
from ...backends.gpu.plan import Plan, planned


@planned
def mla_decode(
    plan: Plan,
    q_nope: Operand,
    q_pe: Operand,
    ckv_cache: Operand,
    kpe_cache: Operand,
    kv_indptr: Operand | None,
    kv_indices: Operand | None,
    block_table: Operand | None,
    kv_lens: Operand | None,
    sm_scale: float,
    lse_scale: float,
    out: Operand,
    lse: Operand | None,
) -> None:
    if len(q_nope.shape) == 3:
        q_nope, q_pe, out = q_nope.unsqueeze(1), q_pe.unsqueeze(1), out.unsqueeze(1)
    gpu = plan.gpu
    batch, queries, heads, latent = q_nope.shape
    pages, page_size, rope = kpe_cache.shape
    table = cast(Operand, block_table if kv_indices is None else kv_indices)
    rows, width = queries * heads, table.shape[-1]
    most_tokens = max(table.numel() * page_size, 1)
    inputs = (q_nope, q_pe, ckv_cache, kpe_cache)
    shape = rules.MlaShape(q_nope.itemsize, rows, latent, rope, has_aligned_rows(*inputs))
    config = rules.MLA.choose(gpu, shape, (batch, most_tokens))

    row_tiles = cdiv(rows, config.block_m)
    split = width * page_size > config.shortest
    grain = min(config.block_n, config.shortest)
    full_chunks = min(
        rules.count_whole_chunks(gpu.multiprocessors * config.occupancy // row_tiles, batch),
        cdiv(most_tokens + batch * grain, config.shortest),
    )
    slots, parts, part_lses = batch, None, None
    if split:
        # Each request may end in a partial chunk. The bound holds even if a bad indptr repeats tokens.
        slots += full_chunks
        parts = plan.workspace(torch.float32, slots, rows, latent)
        part_lses = plan.workspace(torch.float32, slots, rows)
    overlap = split and gpu.overlaps_launches

    common = (
        *(strided(kv_indptr) or (None, 0)), *(strided(kv_lens) or (None, 0)), batch, width, page_size,
        full_chunks,
        strided(out), lse, parts, part_lses, lse_scale,
        queries, heads, latent, grain, config.shortest,
        32 if batch <= 32 else 64, overlap,
    )  # fmt: skip
    attend = hopper.kernels().mla.attend if config.hopper else _attend
    plan.launch(
        attend, (slots * row_tiles,),
        *map(strided, inputs), strided(table), pages, sm_scale * softmax.LOG2_E, *common,
        rope, page_span(page_size, width), config.block_m, config.stages,
        config.prefetch and table.stride() == (1,) and width > 0,
        num_warps=config.warps,
    )  # fmt: skip
    if split:
        columns = min(config.merge_columns, latent)
        plan.launch(
            _merge_chunks,
            (batch * rows, latent // columns),
            *common,
            columns,
            config.merge_parts,
            num_warps=config.merge_warps,
            launch_pdl=overlap,
        )


@triton.jit(do_not_specialize=["pages", "batch", "width", "full_chunks"])
def _attend(
    q_nope, q_pe, ckv_cache, kpe_cache, table, pages, scale,
    kv_indptr, indptr_stride, kv_lens, lens_stride, batch, width, page_size, full_chunks, out, lse, parts,
    part_lses, lse_scale,
    QUERIES: tl.constexpr, HEADS: tl.constexpr, LATENT: tl.constexpr, GRAIN: tl.constexpr,
    SHORTEST: tl.constexpr, BLOCK_B: tl.constexpr, OVERLAP: tl.constexpr,
    ROPE: tl.constexpr, PAGE_SIZE: tl.constexpr, BLOCK_M: tl.constexpr, STAGES: tl.constexpr,
    PREFETCH: tl.constexpr,
):  # fmt: skip
    ROWS: tl.constexpr = QUERIES * HEADS
    ROW_TILES: tl.constexpr = (ROWS + BLOCK_M - 1) // BLOCK_M
    BLOCK_N: tl.constexpr = GRAIN if GRAIN < 32 else 32
    let_next_kernel_start(OVERLAP)
    slot, row_tile = tl.program_id(0) // ROW_TILES, tl.program_id(0) % ROW_TILES
    if PREFETCH:
        # Between them the programs fetch the page ids, while they wait for the lengths.
        prefetch(table[0] + tl.minimum((tl.program_id(0) * 64 + tl.arange(0, 64)) * 16, width - 1))
    lengths = (kv_indptr, indptr_stride, kv_lens, lens_stride, batch, width, page_size)
    request, page_ids, length, begin, end = chunks.find(
        slot, lengths, table, tl.arange(0, BLOCK_B),
        full_chunks, GRAIN, SHORTEST, parts is not None,
    )  # fmt: skip
    if request >= batch:
        return

    head_rows = row_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    rows, latent, rope = head_rows[:, None], tl.arange(0, LATENT)[None, :], tl.arange(0, ROPE)[None, :]
    query = tl.load(chunks.row_pointers(q_nope, request, rows, latent, HEADS), mask=rows < ROWS, other=0.0)
    pe_pointers = chunks.row_pointers(q_pe, request, rows, rope, HEADS)
    query_pe = tl.load(pe_pointers, mask=rows < ROWS, other=0.0)
    bad_pages = flag_bad_pages(page_ids, begin, end, pages, PAGE_SIZE)

    peak, total = softmax.start(head_rows)
    acc = tl.zeros([BLOCK_M, LATENT], tl.float32)
    for first in tl.range(begin, end, BLOCK_N, num_stages=STAGES):
        keys = first + tl.arange(0, BLOCK_N)
        page, place, readable = find_slots(page_ids, keys, keys < end, pages, PAGE_SIZE)
        ckv_rows = ckv_cache[0] + slot_offsets(ckv_cache, page, place)[:, None]
        kpe_rows = kpe_cache[0] + slot_offsets(kpe_cache, page, place)[:, None]
        ckv = tl.load(ckv_rows + offset(latent, ckv_cache[3]), mask=readable[:, None], other=0.0)
        kpe = tl.load(kpe_rows + offset(rope, kpe_cache[3]), mask=readable[:, None], other=0.0)
        if query.dtype == tl.float32:
            # Keeping this too in shared memory would take more than the smaller GPUs have.
            query_pe = tl.load(pe_pointers, mask=rows < ROWS, other=0.0, volatile=True)
        logits = add_logits(query, ckv, add_logits(query_pe, kpe, tl.zeros([BLOCK_M, BLOCK_N], tl.float32)))
        logits = tl.where(keys[None, :] <= length - QUERIES + rows // HEADS, logits * scale, float("-inf"))
        weights, decay, peak, total = softmax.advance(logits, 1.0, peak, total, 1)
        acc = dot(weights.to(ckv.dtype), ckv, acc * decay[:, None])

    factor, row_lse = softmax.finish(peak, total, (length < 0) | (tl.max(bad_pages) != 0))
    chunks.store_result(
        acc * factor[:, None], row_lse, rows, head_rows, latent, request, slot,
        (begin == 0) & (end == length),
        out, lse, parts, part_lses, lse_scale, ROWS, HEADS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["batch", "width", "full_chunks"])
def _merge_chunks(
    kv_indptr, indptr_stride, kv_lens, lens_stride, batch, width, page_size, full_chunks, out, lse, parts,
    part_lses, lse_scale,
    QUERIES: tl.constexpr, HEADS: tl.constexpr, LATENT: tl.constexpr, GRAIN: tl.constexpr,
    SHORTEST: tl.constexpr, BLOCK_B: tl.constexpr, OVERLAP: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, BLOCK_PARTS: tl.constexpr,
):  # fmt: skip
    ROWS: tl.constexpr = QUERIES * HEADS
    request, row = tl.program_id(0) // ROWS, tl.program_id(0) % ROWS
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    # Working the schedule out again costs nothing while the first kernel runs.
    lengths, lanes = (
        (kv_indptr, indptr_stride, kv_lens, lens_stride, batch, width, page_size),
        tl.arange(0, BLOCK_B),
    )
    chunk = chunks.choose_length(lengths, lanes, full_chunks, GRAIN, SHORTEST)
    earlier = tl.zeros([BLOCK_B], tl.int32)
    for first in range(0, request, BLOCK_B):
        earlier += tl.where(first + lanes < request, chunks.count(lengths, first + lanes, chunk), 0)
    first_row = offset(tl.sum(earlier), ROWS) + row
    count = chunks.count(lengths, request, chunk)

    wait_for_previous_kernel(OVERLAP)
    if count > 1:
        result, row_lse = softmax.merge_parts(
            parts + first_row * LATENT, part_lses + first_row, count, ROWS, LATENT, columns, BLOCK_PARTS
        )
        tl.store(chunks.row_pointers(out, request, row, columns, HEADS), result.to(out[0].dtype.element_ty))
        if lse is not None:
            tl.store(
                lse + tl.program_id(0) + tl.arange(0, 1), row_lse * lse_scale, mask=tl.program_id(1) == 0
            )
