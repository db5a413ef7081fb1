"""Ragged prefill in Triton: one launch, and a second to merge the requests whose keys were split."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.ragged_tma import create_ragged_descriptor

from ...backends.gpu.hopper import THREE_WARPGROUPS
from ...backends.gpu.launch import (
    Heads,
    StridedMatrix,
    StridedVector,
    cdiv,
    fits_tma,
    has_aligned_rows,
    load_vector,
    next_power_of_2,
    strided,
)
from ...backends.gpu.operand import Operand
from ...backends.gpu.paging import page_span
from ...backends.gpu.plan import Plan, planned
from ...backends.gpu.softmax import LOG2_E, Partials
from .gpu_config import CHOOSER, PrefillShape, budget_key_splits
from .gpu_kernels import KeyBlocks, PagedHeads, attend, merge_splits
from .gpu_requests import Constants, Indices
from .gpu_scores import Scoring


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
    shape = PrefillShape(q.itemsize, kv_heads, group, block_d, block_v, block_table is not None)
    sizes = (tokens, max(batch, 1), max(longest, 1))
    config = CHOOSER.choose(gpu, shape, sizes)

    tiles = tokens * group // config.block_m + batch + 2
    tma = config.tma and block_table is None and k.shape[0] <= 2**30 and fits_tma(gpu, k, v)
    indices = [t and _contiguous(plan, t) for t in (qo_indptr, kv_indptr, kv_lens, kv_starts, page_ids)]
    shared: dict[str, Any] = {
        "indices": Indices(*indices),
        "tokens": tokens,
        "batch": batch,
        "slots": slots,
        "pages": pages,
        "page_rows": page_rows,
        "out": strided(Heads, out),
        "lse": lse,
        "window": window_left and min(window_left, 2**30),
        "scoring": Scoring(sm_scale * LOG2_E, softcap and softcap * LOG2_E, lse_scale),
    }
    constants = Constants(kv_heads, group, head_dim, value_dim, causal, sm_scale > 1e-30, config.block_m)
    if config.hopper and tma and has_aligned_rows(q, out):
        from . import gpu_hopper

        plan.launch(
            gpu_hopper.attend,
            (min(tiles * kv_heads, gpu.multiprocessors),),
            q=strided(Heads, q),
            k=gpu_hopper.describe_keys(k, config.block_n, block_d),
            v=gpu_hopper.describe_keys(v, config.block_n, block_v),
            sinks=strided(StridedVector, sinks),
            **shared,
            tiles=tiles * kv_heads,
            CONSTANTS=constants._replace(block_m=gpu_hopper.BLOCK_M),
            STAGES=config.stages,
            TAKE_TURNS=config.take_turns,
            **THREE_WARPGROUPS,
        )
        return

    if tma:
        keys = create_ragged_descriptor(k, [config.block_n, 1, block_d])
        values = create_ragged_descriptor(v, [config.block_n, 1, block_v])
    else:
        keys, values = (strided(Heads if block_table is None else PagedHeads, cache) for cache in (k, v))
    budget, partials = budget_key_splits(gpu, shape, config, sizes), None
    if budget:
        lses = plan.workspace(torch.float32, 2 * budget * kv_heads * config.block_m)
        partials = Partials(plan.workspace(torch.float32, lses.numel(), value_dim), lses)
    overlap = budget > 0 and gpu.overlaps_launches
    shared.update(
        partials=partials,
        budget=budget,
        CONSTANTS=constants,
        LANES=32 if batch <= 30 else 128,
        OVERLAP=overlap,
    )
    prefetch = config.prefetch and block_table is None and not tma and slots > 0
    plan.launch(
        attend,
        ((2 * budget + tiles) * kv_heads,),
        q=strided(Heads, q),
        k=keys,
        v=values,
        block_table=strided(StridedMatrix, block_table),
        sinks=strided(StridedVector, sinks),
        **shared,
        BLOCKS=KeyBlocks(config.block_n, page_size, tma, prefetch),
        num_warps=config.warps,
        num_stages=config.stages,
        maxnreg=config.registers or None,
    )
    if budget:
        row_groups = cdiv(min(config.block_m, tokens * group // max(batch, 1) + 1), 8)
        plan.launch(
            merge_splits, (2 * budget * kv_heads, row_groups), **shared, num_warps=4, launch_pdl=overlap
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
    plan.launch(
        _pack, (cdiv(count, 128),), indices=StridedVector(indices, stride), packed=packed, count=count
    )
    return packed


@triton.jit(do_not_specialize=["count"])
def _pack(indices, packed, count):
    places = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(packed + places, load_vector(indices, places, places < count), mask=places < count)
