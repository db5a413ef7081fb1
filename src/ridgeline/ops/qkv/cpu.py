"""The query, key and value projections on the CPU."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...backends.cpu.host import HAS_MATRIX_UNIT
from ...backends.cpu.matmul import project
from ...backends.cpu.matmul_operands import FEW_ROWS


def qkv_projection(
    x: Tensor, weights: tuple[Tensor, ...], biases: tuple[Tensor | None, ...], outs: tuple[Tensor, ...]
) -> Callable[..., None] | None:
    if HAS_MATRIX_UNIT and _suits_onednn(x, weights):
        with torch.no_grad():
            for weight, bias, out in zip(weights, biases, outs, strict=True):
                rows = out.view(len(x), len(weight))
                if bias is None:
                    torch.mm(x, weight.T, out=rows)
                else:
                    torch.addmm(bias, x, weight.T, out=rows)
        return None
    repeat = project(x, weights, biases, outs)
    return lambda x, wq, wk, wv, bq, bk, bv, q, k, v: repeat(
        x, wq, None, bq, q, wk, None, bk, k, wv, None, bv, v
    )


def _suits_onednn(x: Tensor, weights: tuple[Tensor, ...]) -> bool:
    """PyTorch would copy a weight with gaps in it."""
    return (
        x.dtype == torch.bfloat16 and len(x) > FEW_ROWS and all(weight.is_contiguous() for weight in weights)
    )
