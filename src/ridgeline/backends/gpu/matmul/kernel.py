"""The matrix core's kernel in plain Triton: a program for each tile and split."""

import triton
import triton.language as tl

from ..fp8_rounding import BLOCK
from ..launch import StridedMatrix, let_next_kernel_start, load_vector, offset, wait_for_previous_kernel
from ..tile_math import load_rows, load_tile, store_tile
from .epilogue import OptionalVector, load_bias, normalize
from .placement import locate, pick, pick_descriptor, pick_fields
from .weight_formats import Scales, add_block


@triton.jit(do_not_specialize=["tokens", "x_height"])
def multiply_tile(
    x,
    x_scale,
    x_rows,
    x_height,
    weights,
    # With TMA these stand in for `weights`. Triton 3.6 can't launch with descriptors inside a tuple.
    descriptor_0,
    descriptor_1,
    descriptor_2,
    scales,
    biases,
    norm_weights,
    outs,
    tokens,
    eps,
    TILING: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    FORMAT: tl.constexpr,
    ARITHMETIC: tl.constexpr,
    WAITS: tl.constexpr,
    RELEASES: tl.constexpr,
):
    BLOCK_M: tl.constexpr = TILING.block_m
    BLOCK_N: tl.constexpr = TILING.block_n
    BLOCK_K: tl.constexpr = TILING.block_k
    SPAN: tl.constexpr = TILING.span
    TMA: tl.constexpr = weights is None
    let_next_kernel_start(RELEASES)
    tile, split = tl.program_id(0) // TILING.splits, tl.program_id(0) % TILING.splits
    which, width, row, column = locate(tile, tokens, TILING)
    rows, columns = row + tl.arange(0, BLOCK_M), column + tl.arange(0, BLOCK_N)
    end = tl.minimum(column + SPAN, width)
    if norm_weights is not None:
        norm_weight = OptionalVector(*pick_fields(which, norm_weights))
    if TMA:
        weight = pick_descriptor(which, descriptor_0, descriptor_1, descriptor_2)
    else:
        weight = StridedMatrix(*pick_fields(which, weights))

    wait_for_previous_kernel(WAITS)
    if biases is not None:
        bias = load_bias(OptionalVector(*pick_fields(which, biases)), columns, end)
    sources = rows
    if x_rows is not None:
        sources = load_vector(x_rows, rows, rows < tokens)
        readable = (sources >= 0) & (sources < x_height)
        sources = tl.where(readable, sources, 0)
    block_scales = None
    if scales is not None:
        scale = StridedMatrix(*pick_fields(which, scales))
        block = column // BLOCK if BLOCK % SPAN == 0 else tl.minimum(columns, width - 1)[None, :] // BLOCK
        first_scales = scale.pointer + offset(block, scale.row_stride)
        block_scales = Scales(
            x_scale.pointer + sources, x_scale.row_stride, first_scales, scale.column_stride
        )
    elif x_scale is not None:
        block_scales = Scales(x_scale.pointer + sources, x_scale.row_stride, None, None)

    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    first_step, end_step = split * TILING.steps // TILING.splits, (split + 1) * TILING.steps // TILING.splits
    for step in tl.range(first_step, end_step, num_stages=TILING.stages):
        if x_rows is None:
            a = load_tile(x, row, step * BLOCK_K, tokens, TILING.depth, BLOCK_M, BLOCK_K, TMA)
        else:
            a = load_rows(x, sources, readable, step * BLOCK_K, TILING.depth, BLOCK_K)
        b = load_tile(weight, column, step * BLOCK_K, width, TILING.depth, BLOCK_N, BLOCK_K, TMA)
        acc = add_block(acc, a, b, block_scales, step, FORMAT, ARITHMETIC)

    if biases is not None:
        acc += bias.to(tl.float32)[None, :]
    y = acc.to(outs[0].dtype.element_ty)
    if norm_weights is not None:
        y = normalize(y, norm_weight, tl.arange(0, BLOCK_N), eps, HEAD_DIM, SPAN)
    store_tile(pick(which, outs) + offset(split * tokens, width), rows, columns, y, tokens, end, width)
