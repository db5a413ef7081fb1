"""Quantises activations and weights to block-scaled FP8, all in one launch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .launch import cdiv, let_next_kernel_start, offset, strided
from .matmul import load_tile, store_tile
from .operand import Operand
from .plan import Plan

BLOCK = 128
TOKENS_PER_PROGRAM = 32


class Job(NamedTuple):
    source: Operand
    data: Operand  # its rows are contiguous, and the same distance apart in all jobs
    scale: Operand  # contiguous; for activations [K / 128, tokens rounded up to 256]


def activation_job(plan: Plan, x: Operand) -> Job:
    tokens, depth = x.shape
    return _job(plan, x, cdiv(depth, 128), cdiv(tokens, 256) * 256)


def weight_job(plan: Plan, weight: Operand) -> Job:
    return _job(plan, weight, cdiv(weight.shape[0], 128), cdiv(weight.shape[1], 128))


def _job(plan: Plan, source: Operand, *scale_shape: int) -> Job:
    stride = cdiv(source.shape[1], 16) * 16  # TMA needs aligned rows
    data = plan.workspace(torch.float8_e4m3fn, *source.shape, row_stride=stride)
    return Job(source, data, plan.workspace(torch.float32, *scale_shape))


def quantize(plan: Plan, activations: Job | None, weights: Sequence[Job], warps: int = 8) -> None:
    """Takes up to three weights. With activations, the next kernel may overlap this one."""
    gpu, first = plan.gpu, activations or weights[0]
    tokens, depth = 0 if activations is None else activations.source.shape[0], first.source.shape[1]
    jobs = [activations, *weights, None, None, None][:4]
    tensors = [t for job in jobs for t in ((strided(job[0]), job[1], job[2]) if job else (None, None, None))]
    heights = [0 if job is None else job.source.shape[0] for job in jobs[1:]]
    bands = cdiv(tokens, TOKENS_PER_PROGRAM) + sum(cdiv(height, 128) for height in heights)
    plan.launch(
        _quantize, (bands * cdiv(depth, 128),),
        *tensors, tokens, *heights, depth, first.data.stride(0), BLOCK, TOKENS_PER_PROGRAM,
        gpu.rounds_fp8_twice, gpu.overlaps_launches and tokens > 0, num_warps=warps if weights else 4,
    )  # fmt: skip


@triton.jit
def round_to_odd(values):
    """Cuts to fp16's precision, setting the last bit if any was lost. Two more roundings then act as one."""
    bits = values.to(tl.int32, bitcast=True)
    return ((bits | ((bits & 0x1FFF) + 0x1FFF)) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def to_fp8(tile, AXIS: tl.constexpr, ROUNDS_TWICE: tl.constexpr):
    """Returns a quantised tile and its scale: one for each row if AXIS is 1, or one in all if None."""
    # As integers, NaNs are the largest magnitudes, so they reach the scale as they do in PyTorch.
    if tile.dtype == tl.float32:
        largest = tl.max(tile.to(tl.int32, bitcast=True) & 0x7FFFFFFF, AXIS, keep_dims=True)
    else:
        largest = tl.max(tile.to(tl.int16, bitcast=True) & 0x7FFF, AXIS, keep_dims=True).to(tl.int16)
    scale = largest.to(tile.dtype, bitcast=True).to(tl.float32) * (1 / 448)
    scale = tl.maximum(scale, 1e-12, propagate_nan=tl.PropagateNan.ALL)
    # One correction with an exactly rounded reciprocal gives the exactly rounded quotient.
    reciprocal = tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
    values = tile.to(tl.float32)
    quotient = values * reciprocal
    excess = tl.fma(quotient, tl.broadcast_to(scale, tile.shape), values * -1.0)
    quotient = tl.fma(excess, tl.broadcast_to(reciprocal * -1.0, tile.shape), quotient)
    return (round_to_odd(quotient) if ROUNDS_TWICE else quotient).to(tl.float8e4nv), scale


@triton.jit
def _quantize_weight(weight, data, scale, band, step, HEIGHT: tl.constexpr, FORMAT: tl.constexpr):
    """Quantises a block if `band` is one of this weight's. Returns the band's number in the jobs after it."""
    DEPTH: tl.constexpr = FORMAT[0]
    BLOCK: tl.constexpr = FORMAT[2]
    if weight is not None:
        if band >= 0 and band * BLOCK < HEIGHT:
            tile = load_tile(weight, band * BLOCK, step * BLOCK, HEIGHT, DEPTH, BLOCK, BLOCK, False)
            quantized, block_scale = to_fp8(tile, None, FORMAT[3])
            within = tl.arange(0, BLOCK)
            store_tile(
                data, band * BLOCK + within, step * BLOCK + within, quantized, HEIGHT, DEPTH, FORMAT[1]
            )
            tl.store(scale + band * tl.cdiv(DEPTH, BLOCK) + step + tl.zeros([1, 1], tl.int32), block_scale)
    return band - (HEIGHT + BLOCK - 1) // BLOCK


@triton.jit(do_not_specialize=["tokens"])
def _quantize(
    x, x_data, x_scale, a, a_data, a_scale, b, b_data, b_scale, c, c_data, c_scale, tokens,
    A_HEIGHT: tl.constexpr, B_HEIGHT: tl.constexpr, C_HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr, TOKENS_PER_PROGRAM: tl.constexpr,
    ROUNDS_TWICE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    let_next_kernel_start(OVERLAP)
    STEPS: tl.constexpr = (DEPTH + BLOCK - 1) // BLOCK
    FORMAT: tl.constexpr = (DEPTH, STRIDE, BLOCK, ROUNDS_TWICE)
    band, step = tl.program_id(0) // STEPS, tl.program_id(0) % STEPS
    band = _quantize_weight(a, a_data, a_scale, band, step, A_HEIGHT, FORMAT)
    band = _quantize_weight(b, b_data, b_scale, band, step, B_HEIGHT, FORMAT)
    band = _quantize_weight(c, c_data, c_scale, band, step, C_HEIGHT, FORMAT)
    if x is not None:
        if band >= 0:
            row = band * TOKENS_PER_PROGRAM
            tile = load_tile(x, row, step * BLOCK, tokens, DEPTH, TOKENS_PER_PROGRAM, BLOCK, False)
            quantized, scales = to_fp8(tile, 1, ROUNDS_TWICE)
            rows = row + tl.arange(0, TOKENS_PER_PROGRAM)
            store_tile(x_data, rows, step * BLOCK + tl.arange(0, BLOCK), quantized, tokens, DEPTH, STRIDE)
            tl.store(x_scale + offset(step, tl.cdiv(tokens, 256) * 256) + rows[:, None], scales)
