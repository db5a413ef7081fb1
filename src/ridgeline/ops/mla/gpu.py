"""Paged MLA decode in Triton.

The batch's tokens are cut into chunks of one length, worked out on the device, so that a skewed batch or a
batch of one fills the chip. A program loads each cache row of its chunk once, as key and as value for all
its heads. A second kernel merges the requests that got several chunks.
"""

from typing import Any, cast

import torch

from ...backends.gpu.launch import StridedMatrix, StridedVector, cdiv, has_aligned_rows, strided
from ...backends.gpu.operand import Operand
from ...backends.gpu.paging import page_span
from ...backends.gpu.plan import Plan, planned
from ...backends.gpu.softmax import LOG2_E, Partials
from ...backends.gpu.splitting import count_whole_chunks
from . import gpu_kernels
from .gpu_chunks import Constants, Lengths, QueryRows
from .gpu_config import CHOOSER, MlaShape
from .gpu_kernels import PagedRows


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
    shape = MlaShape(
        q_nope.itemsize, rows, latent, rope, has_aligned_rows(q_nope, q_pe, ckv_cache, kpe_cache)
    )
    config = CHOOSER.choose(gpu, shape, (batch, most_tokens))

    row_tiles = cdiv(rows, config.block_m)
    split = width * page_size > config.shortest
    grain = min(config.block_n, config.shortest)
    full_chunks = min(
        count_whole_chunks(gpu.multiprocessors * config.occupancy // row_tiles, batch),
        cdiv(most_tokens + batch * grain, config.shortest),
    )
    slots, partials = batch, None
    if split:
        # Each request may end in a partial chunk. The bound holds even if a bad indptr repeats tokens.
        slots += full_chunks
        results = plan.workspace(torch.float32, slots, rows, latent)
        partials = Partials(results, plan.workspace(torch.float32, slots, rows))
    overlap, lanes = split and gpu.overlaps_launches, 32 if batch <= 32 else 64

    indptr, lens = (
        strided(StridedVector, vector) or StridedVector(None, 0) for vector in (kv_indptr, kv_lens)
    )
    shared: dict[str, Any] = {
        "lengths": Lengths(indptr.pointer, indptr.stride, lens.pointer, lens.stride, page_size),
        "batch": batch,
        "width": width,
        "full_chunks": full_chunks,
        "out": strided(QueryRows, out),
        "lse": lse,
        "lse_scale": lse_scale,
        "partials": partials,
        "CONSTANTS": Constants(queries, heads, latent, rope, grain, config.shortest, lanes, overlap),
    }
    attend = gpu_kernels.attend
    if config.hopper:
        from . import gpu_hopper

        attend = gpu_hopper.attend
    plan.launch(
        attend,
        (slots * row_tiles,),
        q_nope=strided(QueryRows, q_nope),
        q_pe=strided(QueryRows, q_pe),
        ckv_cache=strided(PagedRows, ckv_cache),
        kpe_cache=strided(PagedRows, kpe_cache),
        table=strided(StridedMatrix if kv_indices is None else StridedVector, table),
        pages=pages,
        scale=sm_scale * LOG2_E,
        **shared,
        PAGE_SIZE=page_span(page_size, width),
        BLOCK_M=config.block_m,
        STAGES=config.stages,
        PREFETCH=config.prefetch and table.stride() == (1,) and width > 0,
        num_warps=config.warps,
    )
    if split:
        columns = min(config.merge_columns, latent)
        plan.launch(
            gpu_kernels.merge_chunks,
            (batch * rows, latent // columns),
            **shared,
            BLOCK_COLUMNS=columns,
            BLOCK_PARTS=config.merge_parts,
            num_warps=config.merge_warps,
            launch_pdl=overlap,
        )
