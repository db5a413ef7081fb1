"""Quantises activations and weights to block-scaled FP8, all in one launch.

A program takes 128 columns of one band of rows. Bands of 128 rows run through each weight in turn, and
shorter ones then through the activations.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...backends.gpu.fp8_rounding import BLOCK, to_fp8
from ...backends.gpu.launch import StridedMatrix, cdiv, let_next_kernel_start, offset, strided
from ...backends.gpu.operand import Operand
from ...backends.gpu.plan import Plan
from ...backends.gpu.tile_math import load_tile, store_tile

TOKENS_PER_PROGRAM = tl.constexpr(32)


class Quantized(NamedTuple):
    source: Operand
    data: Operand  # its rows are contiguous, and the same distance apart in all of a launch's tensors
    scale: Operand  # contiguous; for activations [K / 128, tokens rounded up to 256]


def room_for_activations(plan: Plan, x: Operand) -> Quantized:
    tokens, depth = x.shape
    return _make_room(plan, x, cdiv(depth, BLOCK.value), cdiv(tokens, 256) * 256)


def room_for_weight(plan: Plan, weight: Operand) -> Quantized:
    return _make_room(plan, weight, *(cdiv(size, BLOCK.value) for size in weight.shape))


def _make_room(plan: Plan, source: Operand, *scale_shape: int) -> Quantized:
    stride = cdiv(source.shape[1], 16) * 16  # TMA needs aligned rows
    data = plan.workspace(torch.float8_e4m3fn, *source.shape, row_stride=stride)
    return Quantized(source, data, plan.workspace(torch.float32, *scale_shape))


def quantize(plan: Plan, activations: Quantized | None, weights: Sequence[Quantized], warps: int = 8) -> None:
    """With activations, the next kernel may start before this one ends."""
    first = activations or weights[0]
    tokens, depth = 0 if activations is None else activations.source.shape[0], first.source.shape[1]
    heights = tuple(weight.source.shape[0] for weight in weights)
    bands = cdiv(tokens, TOKENS_PER_PROGRAM.value) + sum(cdiv(height, BLOCK.value) for height in heights)
    plan.launch(
        _quantize,
        (bands * cdiv(depth, BLOCK.value),),
        x=activations and strided(StridedMatrix, activations.source),
        x_data=activations and activations.data,
        x_scale=activations and activations.scale,
        tokens=tokens,
        weights=tuple(strided(StridedMatrix, weight.source) for weight in weights) or None,
        weight_data=tuple(weight.data for weight in weights) or None,
        weight_scales=tuple(weight.scale for weight in weights) or None,
        SIZES=Sizes(heights, depth, data_stride=first.data.stride(0)),
        ROUNDS_TWICE=plan.gpu.rounds_fp8_twice,
        OVERLAP=plan.gpu.overlaps_launches and tokens > 0,
        num_warps=warps if weights else 4,
    )


class Sizes(NamedTuple):
    heights: tuple[int, ...]  # of the weights
    depth: int
    data_stride: int


@triton.jit
def _quantize_block(
    weight, data, scale, band, step, HEIGHT: tl.constexpr, SIZES: tl.constexpr, ROUNDS_TWICE: tl.constexpr
):
    """Does nothing unless `band` is one of this weight's."""
    if band >= 0 and band * BLOCK < HEIGHT:
        tile = load_tile(weight, band * BLOCK, step * BLOCK, HEIGHT, SIZES.depth, BLOCK, BLOCK, False)
        quantized, block_scale = to_fp8(tile, None, ROUNDS_TWICE)
        rows, columns = band * BLOCK + tl.arange(0, BLOCK), step * BLOCK + tl.arange(0, BLOCK)
        store_tile(data, rows, columns, quantized, HEIGHT, SIZES.depth, SIZES.data_stride)
        tl.store(scale + band * tl.cdiv(SIZES.depth, BLOCK) + step + tl.zeros([1, 1], tl.int32), block_scale)


@triton.jit(do_not_specialize=["tokens"])
def _quantize(
    x,
    x_data,
    x_scale,
    tokens,
    weights,
    weight_data,
    weight_scales,
    SIZES: tl.constexpr,
    ROUNDS_TWICE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    DEPTH: tl.constexpr = SIZES.depth
    STEPS: tl.constexpr = (DEPTH + BLOCK - 1) // BLOCK
    let_next_kernel_start(OVERLAP)
    band, step = tl.program_id(0) // STEPS, tl.program_id(0) % STEPS
    for i in tl.static_range(len(SIZES.heights)):
        _quantize_block(
            weights[i], weight_data[i], weight_scales[i], band, step, SIZES.heights[i], SIZES, ROUNDS_TWICE
        )
        band -= (BLOCK - 1 + SIZES.heights[i]) // BLOCK
    if x is not None:
        if band >= 0:
            row = band * TOKENS_PER_PROGRAM
            tile = load_tile(x, row, step * BLOCK, tokens, DEPTH, TOKENS_PER_PROGRAM, BLOCK, False)
            quantized, scales = to_fp8(tile, 1, ROUNDS_TWICE)
            rows, columns = row + tl.arange(0, TOKENS_PER_PROGRAM), step * BLOCK + tl.arange(0, BLOCK)
            store_tile(x_data, rows, columns, quantized, tokens, DEPTH, SIZES.data_stride)
            tl.store(x_scale + offset(step, tl.cdiv(tokens, 256) * 256) + rows[:, None], scales)
