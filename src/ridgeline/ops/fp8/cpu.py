"""The FP8 projections on the CPU: quantise x, multiply, then normalise the heads in place."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...backends.cpu.compiler import Floats, inline
from ...backends.cpu.elements import (
    load_dense,
    load_some,
    locate,
    read,
    round_to,
    store_dense,
    store_some,
    write,
)
from ...backends.cpu.fp8 import block_scale, quantize, stage_quantized_row
from ...backends.cpu.host import HAS_BF16_DOT, LANES, PANEL
from ...backends.cpu.matmul import can_stream, project
from ...backends.cpu.matmul_operands import MAX_SUMS, find_panel
from ...backends.cpu.memory import borrow, carve
from ...backends.cpu.packing import count_words, transpose, whole_vectors
from ...backends.cpu.records import KINDS, SIZE_MASK, View, view, view_of
from ...backends.cpu.threads import ELEMENT_WORK, Kernel
from ...backends.cpu.tile import WORD
from ...backends.cpu.vectors import address_of, ceil_div, fill, floats_at, fma, lane_sum, splat
from .format import BLOCK, count_blocks

TASK_HEADS = 256
STREAMED_ROWS = 6  # beyond this, converting each weight once and multiplying panels is faster
SLAB_ROWS = MAX_SUMS // BLOCK  # tokens that are held quantised at a time
CHUNK = 16 * BLOCK
LINE_STEP = CHUNK + LANES

# Offsets in a worker's scratch.
SCALES, LINES = carve(CHUNK // BLOCK, LANES * LINE_STEP)


class Quantization(NamedTuple):
    source: View
    data: View
    scales: View  # without them, data receives the values times their scale
    rows: int
    columns: int
    block_rows: int
    task_rows: int


@Kernel
def quantize_rows(job: Quantization, task: int, scratch: Floats) -> None:
    source, data = job.source, job.data
    first, end = task * job.task_rows, min((task + 1) * job.task_rows, job.rows)
    while first < end:
        rows = min(job.block_rows, end - first)
        for column in range(0, job.columns, BLOCK):
            count = min(BLOCK, job.columns - column)
            scale = block_scale(source, locate(source, 0, first, 0, column), rows, count)
            factor = 1.0 if job.scales.kind else scale
            if job.scales.kind:
                floats_at(locate(job.scales, 0, first // job.block_rows, 0, column // BLOCK))[0] = scale
            for row in range(first, first + rows):
                start, target = locate(source, 0, row, 0, column), locate(data, 0, row, 0, column)
                for at in range(0, count, LANES):
                    write(data, target, at, count, quantize(read(source, start, at, count), scale) * factor)
        first += rows


class Packing(NamedTuple):
    x: View
    panels: int
    scales: int
    rows: int
    depth: int
    pairs: bool


@Kernel
def quantize_tokens(job: Packing, task: int, scratch: Floats) -> None:
    """Quantises a chunk of one vector of tokens into their panel."""
    x, pairs, lines = job.x, job.pairs != 0, scratch + LINES
    vector, chunk = divmod(task, ceil_div(job.depth, CHUNK))
    row, start = vector * LANES, chunk * CHUNK
    count = min(CHUNK, job.depth - start)
    for lane in range(LANES):
        source, line = locate(x, 0, row + lane, 0, start), lines + lane * LINE_STEP
        present = row + lane < job.rows
        for at in range(0, count, BLOCK):
            scale = block_scale(
                x, locate(x, 0, row + lane, 0, start + at), int(present), min(BLOCK, count - at)
            )
            floats_at(job.scales)[(start + at) // BLOCK * whole_vectors(job.rows) + row + lane] = scale
            scratch[SCALES + at // BLOCK] = scale
        if present:
            stage_quantized_row(x, source, count, scratch + SCALES, pairs, line)
        else:
            fill(line, count_words(count, pairs), 0.0)
    words, word = count_words(job.depth, pairs), count_words(start, pairs)
    panel, width = find_panel(job.panels, job.rows, words, row - row % PANEL, word)
    transpose(
        address_of(lines), LINE_STEP * WORD, count_words(count, pairs), floats_at(panel) + row % PANEL, width
    )


class Norms(NamedTuple):
    q: View  # contiguous, like k
    k: View
    q_weight: View
    k_weight: View
    q_heads: int  # of all tokens; 0 without a norm
    k_heads: int
    width: int
    eps: float


@inline
def _normalize_head(start: int, weight: View, width: int, eps: float) -> None:
    kind, size, squares = weight.kind, weight.kind & SIZE_MASK, splat(0.0)
    for at in range(0, width, LANES):
        values = load_some(start + at * size, kind, 1, width - at)
        squares = fma(values, values, squares)
    factor = 1 / math.sqrt(lane_sum(squares) / width + eps)
    dense = width & -LANES if weight.step == 1 else 0
    for at in range(0, dense * size, LANES * size):
        normal = round_to(load_dense(start + at, kind) * factor, kind)
        store_dense(start + at, kind, normal * load_dense(weight.address + at, kind))
    for at in range(dense, width, LANES):
        normal = round_to(load_some(start + at * size, kind, 1, width - at) * factor, kind)
        store_some(start + at * size, kind, 1, width - at, normal * read(weight, weight.address, at, width))


@Kernel
def normalize_heads(job: Norms, task: int, scratch: Floats) -> None:
    for head in range(task * TASK_HEADS, min((task + 1) * TASK_HEADS, job.q_heads + job.k_heads)):
        is_q = head < job.q_heads
        weight = job.q_weight if is_q else job.k_weight
        size = job.width * (weight.kind & SIZE_MASK)
        start = job.q.address + head * size if is_q else job.k.address + (head - job.q_heads) * size
        _normalize_head(start, weight, job.width, job.eps)


def fp8_qkv_projection(
    x: Tensor,
    weights: tuple[Tensor, ...],
    scales: tuple[Tensor | None, ...],
    biases: tuple[Tensor | None, ...],
    norm_weights: tuple[Tensor | None, ...],
    head_dim: int,
    eps: float,
    outs: tuple[Tensor, ...],
) -> Callable[..., None] | None:
    rows, depth = x.shape
    if rows > STREAMED_ROWS or any(scale is None for scale in scales) or not can_stream(rows, depth, weights):
        _project_slabs(x, weights, scales, biases, outs)
        _normalize(outs[:2], norm_weights, head_dim, eps)
        return None

    # Weights that stream in place meet an x that already carries its scales.
    data = x.new_empty((rows, depth), dtype=torch.float32)
    dequantize = _quantize(x, data, None, block_rows=1)
    multiply = project(data, weights, biases, outs, scales)
    normalize = _normalize(outs[:2], norm_weights, head_dim, eps)

    def repeat(*tensors: Tensor | None) -> None:
        x, wq, wk, wv, sq, sk, sv, bq, bk, bv, q_norm, k_norm, q, k, v = tensors
        data = borrow(rows * depth * WORD)
        dequantize(x, data)
        multiply(data, wq, sq, bq, q, wk, sk, bk, k, wv, sv, bv, v)
        normalize(q, k, q_norm, k_norm)

    return repeat


def _normalize(
    outs: tuple[Tensor, ...], weights: tuple[Tensor | None, ...], head_dim: int, eps: float
) -> Callable[..., None]:
    (q, k), (q_weight, k_weight) = outs, weights
    q_heads = 0 if q_weight is None else q.numel() // head_dim
    k_heads = 0 if k_weight is None else k.numel() // head_dim
    if not (heads := q_heads + k_heads):
        return lambda *tensors: None
    q_view, k_view = (view_of(out.data_ptr(), KINDS[out.dtype]) for out in outs)
    job = Norms(q_view, k_view, view(q_weight), view(k_weight), q_heads, k_heads, head_dim, eps)
    return normalize_heads(job, -(-heads // TASK_HEADS), heads * head_dim * ELEMENT_WORK)


def _project_slabs(
    x: Tensor,
    weights: tuple[Tensor, ...],
    scales: tuple[Tensor | None, ...],
    biases: tuple[Tensor | None, ...],
    outs: tuple[Tensor, ...],
) -> None:
    rows, depth = x.shape
    slab = -(-rows // (-(-rows // SLAB_ROWS) * LANES)) * LANES
    words = -(-count_words(depth, HAS_BF16_DOT) // LANES) * LANES
    panels = borrow(slab * (words + count_blocks(depth)) * WORD)
    x_scales = panels.address + slab * words * WORD
    for first in range(0, rows, slab):
        tokens, *targets = x, *outs
        if slab < rows:
            tokens, *targets = (whole.view(rows, -1)[first : first + slab] for whole in (x, *outs))
        job = Packing(view(tokens), panels.address, x_scales, tokens.shape[0], depth, HAS_BF16_DOT)
        quantize_tokens(job, -(-job.rows // LANES) * -(-depth // CHUNK), job.rows * depth * ELEMENT_WORK)
        project(tokens, weights, biases, targets, scales, panels.address, x_scales)


def quantize_fp8_weight(weight: Tensor, data: Tensor, scale: Tensor) -> None:
    _quantize(weight, data, scale, block_rows=BLOCK)


def _quantize(source: Tensor, data: Tensor, scales: Tensor | None, block_rows: int) -> Callable[..., None]:
    rows, columns = source.shape
    task_rows = max(block_rows, 16)  # so that no two threads share a cache line of scales
    job = Quantization(view(source), view(data), view(scales), rows, columns, block_rows, task_rows)
    return quantize_rows(job, -(-rows // task_rows), rows * columns * ELEMENT_WORK)
