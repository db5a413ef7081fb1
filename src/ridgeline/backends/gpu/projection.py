"""The kernel under the three projections: `x·Wᵀ`, with optional FP8 scales, bias and norm, in one launch."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from . import hopper, parts
from .launch import (
    cdiv,
    fits_tma,
    let_next_kernel_start,
    offset,
    strided,
    synchronize_warps,
    tiled,
    wait_for_previous_kernel,
)
from .matmul import dot, load_tile, store_tile
from .operand import Operand
from .plan import Plan
from .quantize import to_fp8
from .rules import ProductConfig

ABSENT = (None, None, None)


def project(
    plan: Plan,
    config: ProductConfig,
    x: Operand,
    weights: Sequence[Operand],
    outs: Sequence[Operand],
    biases: Sequence[Operand | None] = ABSENT,
    x_scale: Operand | None = None,
    scales: Sequence[Operand | None] = ABSENT,
    norm_weights: Sequence[Operand | None] = ABSENT,
    head_dim: int = 1,
    eps: float = 0.0,
) -> None:
    """Takes one weight or three, and a contiguous `[config.splits · tokens, width]` output for each.

    An FP8 x comes with `x_scale [K / 128, padded tokens]`, from the kernel launched just before. Weights
    without `scales` are then quantised tile by tile. A lone weight's output is for the kernel launched next.
    """
    gpu, (tokens, depth) = plan.gpu, x.shape
    block_m, block_n, block_k = config.block_m, config.block_n, config.block_k
    widths = [weight.shape[0] for weight in weights]
    span = block_n if block_n % head_dim == 0 else head_dim  # a tile holds whole heads, for the norm
    tiles = cdiv(tokens, block_m) * sum(cdiv(width, span) for width in widths) * config.splits
    tma = config.tma and fits_tma(gpu, x, *weights)
    waits, releases = (
        gpu.overlaps_launches and x_scale is not None,
        gpu.overlaps_launches and len(weights) == 1,
    )
    padding = ABSENT[len(weights) :]
    others = (
        *map(strided, scales), *_optional(biases), *_optional(norm_weights), *outs, *padding, tokens, eps,
        *(*widths, 0, 0)[:3], depth, head_dim, span, block_m, block_n, block_k, config.band, config.splits,
        config.stages, waits, releases,
    )  # fmt: skip
    exact = x_scale is not None and outs[0].dtype != torch.bfloat16
    if config.hopper and tma and x.dtype == weights[0].dtype and head_dim in (1, block_n) and not exact:
        hopper.kernels().projection.project(plan, config, tiles, x, weights, x_scale, others, waits)
    else:
        plan.launch(
            _project, (tiles,),
            tiled(x, block_m, block_k, tma), *[tiled(weight, block_n, block_k, tma) for weight in weights],
            *padding,
            strided(x_scale), *others, tma, gpu.rounds_fp8_twice, gpu.has_tensor_memory,
            num_warps=config.warps, launch_pdl=waits,
        )  # fmt: skip


def _optional(vectors: Sequence[Operand | None]) -> Sequence[Any]:
    """Gives three vectors one type, `(pointer, stride, present)`, unless all are absent."""
    for given in vectors:
        if given is not None:
            return [(given, 1, 0) if vector is None else (vector, vector.stride(0), 1) for vector in vectors]
    return ABSENT


@triton.jit(do_not_specialize=["tokens"])
def _project(
    x, q_weight, k_weight, v_weight, x_scale, q_scale, k_scale, v_scale, q_bias, k_bias, v_bias,
    q_norm, k_norm, v_norm, q, k, v, tokens, eps,
    Q_WIDTH: tl.constexpr, K_WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    HEAD_DIM: tl.constexpr, SPAN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, BAND: tl.constexpr, SPLITS: tl.constexpr, STAGES: tl.constexpr,
    WAITS: tl.constexpr, RELEASES: tl.constexpr, TMA: tl.constexpr, ROUNDS_TWICE: tl.constexpr,
    TENSOR_MEMORY: tl.constexpr,
):  # fmt: skip
    let_next_kernel_start(RELEASES)
    tile, split = tl.program_id(0) // SPLITS, tl.program_id(0) % SPLITS
    part, width, row, column = parts.locate(tile, tokens, Q_WIDTH, K_WIDTH, V_WIDTH, BLOCK_M, SPAN, BAND)
    rows, columns = row + tl.arange(0, BLOCK_M), column + tl.arange(0, BLOCK_N)
    end = tl.minimum(column + SPAN, width)
    if TMA or k_weight is None:
        weight = parts.pick_descriptor(part, q_weight, k_weight, v_weight)
    else:
        weight = parts.pick_strided(part, q_weight, k_weight, v_weight)

    wait_for_previous_kernel(WAITS)
    if q_bias is not None:
        bias = parts.load_optional(parts.pick_strided(part, q_bias, k_bias, v_bias), columns, columns < end)
    if q_scale is not None:
        scale = parts.pick_strided(part, q_scale, k_scale, v_scale)
        block = column // 128 if 128 % SPAN == 0 else tl.minimum(columns, width - 1)[None, :] // 128
        scales = scale[0] + offset(block, scale[1])
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    first_step, end_step = parts.share_steps(split, (DEPTH + BLOCK_K - 1) // BLOCK_K, SPLITS)
    for step in tl.range(first_step, end_step, num_stages=STAGES):
        a = load_tile(x, row, step * BLOCK_K, tokens, DEPTH, BLOCK_M, BLOCK_K, TMA)
        b = load_tile(weight, column, step * BLOCK_K, width, DEPTH, BLOCK_N, BLOCK_K, TMA)
        if x_scale is None:
            acc = dot(a, b.T, acc)
        else:
            row_scale = tl.load(x_scale[0] + offset(step, x_scale[1]) + rows)
            if q_scale is None:
                b, column_scale = to_fp8(b, None, ROUNDS_TWICE)
            else:
                column_scale = tl.load(scales + offset(step, scale[2]))
            if q.dtype.element_ty != tl.bfloat16:
                # FP8 tensor cores keep about 14 bits of a sum, which is enough only for a bf16 result.
                a, b = a.to(tl.float16), b.to(tl.float16)
            acc += tl.dot(a, b.T) * (row_scale[:, None] * column_scale)
            if TENSOR_MEMORY:
                # Triton 3.6 lets the next product overwrite this one while other warps still read it.
                synchronize_warps()

    if q_bias is not None:
        acc += bias.to(tl.float32)[None, :]
    y = acc.to(q.dtype.element_ty)
    if q_norm is not None:
        norm_weight = parts.pick_strided(part, q_norm, k_norm, v_norm)
        if norm_weight[2] != 0:
            y = parts.normalize(y, norm_weight, tl.arange(0, BLOCK_N), eps, HEAD_DIM, SPAN)
    store_tile(
        parts.pick(part, q, k, v) + offset(split * tokens, width), rows, columns, y, tokens, end, width
    )
