"""The query, key and value projections on the CPU."""

from collections.abc import Callable

from torch import Tensor

from ...backends.cpu.matmul.core import project
from ...backends.cpu.matmul.epilogues import Epilogue
from ...backends.cpu.matmul.weight_formats import Weight


def qkv_projection(
    x: Tensor, weights: tuple[Tensor, ...], biases: tuple[Tensor | None, ...], outs: tuple[Tensor, ...]
) -> Callable[..., None] | None:
    multiply = project(x, list(map(Weight, weights)), list(map(Epilogue, outs, biases)))
    if multiply is None:
        return None
    return lambda x, wq, wk, wv, bq, bk, bv, *outs: multiply(
        x, weights=(wq, wk, wv), biases=(bq, bk, bv), outs=outs
    )
