"""MLA decode's main kernel, with both products transposed.

A warpgroup's product has 64 rows. Putting tokens and latent columns there, and the few heads across, wastes
none of it, and both products read the cache rows straight from shared memory.
"""

from ..._eager import resolve_imports
from ...backends.gpu import softmax
from ...backends.gpu.hopper.common import (
    accumulator_layout,
    across,
    async_copy,
    async_load,
    barrier,
    down,
    fence_async_shared,
    gl,
    gluon,
    operand_layout,
    row_layout,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from ...backends.gpu.launch import let_next_kernel_start, load_vector, prefetch
from ...backends.gpu.paging import slot_offsets
from .gpu_chunks import VARYING, Requests, find_chunk, row_pointers, store_lse, store_result


@gluon.jit
def _read_pages(page_ids, first, end, page_size, LAYOUT: gl.constexpr):
    keys = first + down(64, LAYOUT)
    return load_vector(page_ids, keys // page_size, keys < end)


@gluon.jit
def _fetch(
    ckv_slot, kpe_slot, ckv_cache, kpe_cache, page, first, end, pages, page_size, LAYOUT: gl.constexpr
):
    """Starts copying 64 cache rows, zero from `end` on. Returns which of them have a bad page id."""
    keys = first + down(64, LAYOUT)
    in_range = (page >= 0) & (page < pages)
    if first < end:
        readable = ((keys < end) & in_range)[:, None]
        kpe_rows = kpe_cache.pointer + slot_offsets(kpe_cache, page, keys % page_size)
        ckv_rows = ckv_cache.pointer + slot_offsets(ckv_cache, page, keys % page_size)
        async_load(kpe_slot, kpe_rows[:, None] + across(kpe_slot.shape[1], LAYOUT)[None, :], readable)
        async_load(ckv_slot, ckv_rows[:, None] + across(ckv_slot.shape[1], LAYOUT)[None, :], readable)
    async_copy.commit_group()
    return ((keys < end) & ~in_range).to(gl.int32)


@gluon.jit(do_not_specialize=[*VARYING, "pages"])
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
    CONSTANTS: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    BLOCK_M: gl.constexpr,
    STAGES: gl.constexpr,
    PREFETCH: gl.constexpr,
):
    HEADS: gl.constexpr = CONSTANTS.heads
    LATENT: gl.constexpr = CONSTANTS.latent
    ROPE: gl.constexpr = CONSTANTS.rope
    LANES: gl.constexpr = CONSTANTS.lanes
    ROWS: gl.constexpr = HEADS * CONSTANTS.queries
    ROW_TILES: gl.constexpr = (ROWS + BLOCK_M - 1) // BLOCK_M
    WARPS: gl.constexpr = gl.num_warps()
    LOADS: gl.constexpr = row_layout(ROPE, 16, WARPS)
    SUMS: gl.constexpr = accumulator_layout(BLOCK_M, 16, WARPS // 4)
    # Every warp works out the schedule for itself, which needs no barrier.
    PER_WARP: gl.constexpr = gl.BlockedLayout([LANES // 32], [32], [WARPS], [0])
    dtype: gl.constexpr = q_nope.pointer.dtype.element_ty

    let_next_kernel_start(CONSTANTS.overlap)
    slot, row_tile = gl.program_id(0) // ROW_TILES, gl.program_id(0) % ROW_TILES
    if PREFETCH:
        prefetch(
            table.pointer + gl.minimum((gl.program_id(0) * 64 + gl.arange(0, 64, PER_WARP)) * 16, width - 1)
        )
    requests, lanes = Requests(batch, width, full_chunks, *lengths), gl.arange(0, LANES, PER_WARP)
    chunk, page_ids = find_chunk(slot, requests, table, lanes, CONSTANTS, partials is not None)
    request, length, begin, end = chunk
    if request >= batch:
        return

    page = _read_pages(page_ids, begin, end, PAGE_SIZE, LOADS)
    next_page = _read_pages(page_ids, begin + 64, end, PAGE_SIZE, LOADS)
    query = gl.allocate_shared_memory(dtype, [BLOCK_M, LATENT], operand_layout(LATENT, 16))
    query_pe = gl.allocate_shared_memory(dtype, [BLOCK_M, ROPE], operand_layout(ROPE, 16))
    ckv = gl.allocate_shared_memory(dtype, [STAGES, 64, LATENT], operand_layout(LATENT, 16))
    kpe = gl.allocate_shared_memory(dtype, [STAGES, 64, ROPE], operand_layout(ROPE, 16))
    weights = gl.allocate_shared_memory(dtype, [64, BLOCK_M], operand_layout(BLOCK_M * 4 // WARPS, 16))
    rows = row_tile * BLOCK_M + down(BLOCK_M, LOADS)[:, None]
    async_load(query, row_pointers(q_nope, request, rows, across(LATENT, LOADS)[None, :], HEADS), rows < ROWS)
    async_load(query_pe, row_pointers(q_pe, request, rows, across(ROPE, LOADS)[None, :], HEADS), rows < ROWS)

    head_rows = row_tile * BLOCK_M + across(BLOCK_M, SUMS)
    last_visible = gl.minimum(length - CONSTANTS.queries + head_rows // HEADS, end - 1)
    peak, total = softmax.start(head_rows)
    acc = gl.zeros([LATENT, BLOCK_M], gl.float32, SUMS)
    bad_pages = gl.zeros([64], gl.int32, gl.SliceLayout(1, LOADS))
    # The first STAGES - 1 rounds only fetch.
    for step in range((end - begin + 63) // 64 + STAGES - 1):
        first = begin + step * 64
        ckv_slot, kpe_slot = ckv.index(step % STAGES), kpe.index(step % STAGES)
        bad_pages |= _fetch(
            ckv_slot, kpe_slot, ckv_cache, kpe_cache, page, first, end, pages, PAGE_SIZE, LOADS
        )
        page, next_page = next_page, _read_pages(page_ids, first + 128, end, PAGE_SIZE, LOADS)
        if step >= STAGES - 1:
            async_copy.wait_group(STAGES - 1)
            fence_async_shared()
            barrier()
            keys, keys_pe = ckv.index((step + 1) % STAGES), kpe.index((step + 1) % STAGES)
            logits = gl.zeros([64, BLOCK_M], gl.float32, SUMS)
            logits = warpgroup_mma(keys_pe, query_pe.permute((1, 0)), logits, use_acc=False, is_async=True)
            logits = warpgroup_mma(keys, query.permute((1, 0)), logits, is_async=True)
            visible = (first - (STAGES - 1) * 64 + down(64, SUMS))[:, None] <= last_visible[None, :]
            logits = gl.where(visible, warpgroup_mma_wait(0, (logits,)) * scale, float("-inf"))
            exponentials, decay, peak, total = softmax.advance(logits, 1.0, peak, total, 0)
            weights.store(exponentials.to(dtype))
            fence_async_shared()
            barrier()
            acc = warpgroup_mma(keys.permute((1, 0)), weights, acc * decay[None, :])
            barrier()
    async_copy.commit_group()
    async_copy.wait_group(0)

    factor, row_lse = softmax.finish(peak, total, (length < 0) | (gl.max(bad_pages, 0) != 0))
    STORES: gl.constexpr = gl.BlockedLayout([4, 1], [32, 1], [1, WARPS], [0, 1])
    result = gl.convert_layout(acc * factor[None, :], STORES)
    stored_rows, columns = row_tile * BLOCK_M + across(BLOCK_M, STORES), down(LATENT, STORES)
    store_result(result, stored_rows[None, :], columns[:, None], chunk, slot, out, partials, CONSTANTS)
    store_lse(row_lse, head_rows, chunk, slot, lse, lse_scale, partials, CONSTANTS)


resolve_imports(__name__)
