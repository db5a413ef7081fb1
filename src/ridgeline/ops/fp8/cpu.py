"""The FP8 projections on the CPU, and the quantising of a weight ahead of them."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ...backends.cpu.jit.compiler import Floats
from ...backends.cpu.jit.elements import locate, read, write
from ...backends.cpu.jit.instruction_sets import LANES
from ...backends.cpu.jit.structs import View, view
from ...backends.cpu.jit.threads import ELEMENT_WORK, Kernel
from ...backends.cpu.jit.vectors import floats_at
from ...backends.cpu.matmul.core import project
from ...backends.cpu.matmul.epilogues import Epilogue, HeadNorm
from ...backends.cpu.matmul.quantize import block_scale, quantize
from ...backends.cpu.matmul.weight_formats import Weight
from ...backends.fp8_format import BLOCK, count_blocks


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
    formats = ["float-as-fp8" if scale is None else "fp8" for scale in scales]
    norms = [None if weight is None else HeadNorm(weight, eps) for weight in (*norm_weights, None)]
    multiply = project(
        x, list(map(Weight, weights, formats, scales)), list(map(Epilogue, outs, biases, norms))
    )
    if multiply is None:
        return None

    def repeat(*tensors: Tensor | None) -> None:
        x, wq, wk, wv, sq, sk, sv, bq, bk, bv, q_norm, k_norm, q, k, v = tensors
        multiply(
            x,
            weights=(wq, wk, wv),
            scales=(sq, sk, sv),
            biases=(bq, bk, bv),
            norms=(q_norm, k_norm, None),
            outs=(q, k, v),
        )

    return repeat


class Quantization(NamedTuple):
    weight: View
    data: View
    scale: View
    rows: int
    columns: int


@Kernel
def quantize_blocks(job: Quantization, task: int, scratch: Floats) -> None:
    """Quantises one row of blocks."""
    weight, data, first = job.weight, job.data, task * BLOCK
    rows = min(BLOCK, job.rows - first)
    for column in range(0, job.columns, BLOCK):
        count = min(BLOCK, job.columns - column)
        scale = block_scale(weight, locate(weight, first, column), rows, count)
        floats_at(locate(job.scale, task, column // BLOCK))[0] = scale
        for row in range(first, first + rows):
            start, target = locate(weight, row, column), locate(data, row, column)
            for at in range(0, count, LANES):
                write(data, target, at, count, quantize(read(weight, start, at, count), scale))


def quantize_fp8_weight(weight: Tensor, data: Tensor, scale: Tensor) -> None:
    rows, columns = weight.shape
    job = Quantization(weight=view(weight), data=view(data), scale=view(scale), rows=rows, columns=columns)
    quantize_blocks(job, count_blocks(rows), rows * columns * ELEMENT_WORK)
