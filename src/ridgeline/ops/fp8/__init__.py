"""The query, key and value projections in block-scaled FP8, with RMSNorm over heads."""

from types import ModuleType

import torch
from torch import Tensor

from ...backends.fp8_format import count_blocks
from .. import checks
from ..declaration import Arguments
from ..dispatch import Op, Repeat, on_rows
from ..qkv import allocate_heads, check_input, check_projection
from .format import Fp8Weight

__all__ = ["Fp8Weight", "fp8_qkv_projection", "quantize_fp8_weight"]

MAX_NORM_WIDTH = 512

_PROJECT = Op()
_QUANTIZE = Op()


@_PROJECT.declare
def fp8_qkv_projection(
    x: Tensor,
    q_weight: Tensor | Fp8Weight,
    k_weight: Tensor | Fp8Weight,
    v_weight: Tensor | Fp8Weight,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
    *,
    head_dim: int,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """Like `qkv_projection`, with x quantised in 1 x 128 blocks and the weights in 128 x 128 blocks.

    A float weight is quantised in every call; to serve a model, pass an `Fp8Weight`. Where its norm weight
    `[head_dim]` is given, each q or k head then goes through RMSNorm.
    """
    return allocate_heads(x, (q_weight, k_weight, v_weight), head_dim)


@_PROJECT.check
def _check_projection(args: Arguments) -> None:
    x = args.x
    head_dim = check_input(x, args.head_dim)
    _check_weight("q", x, args.q_weight, args.q_scale, args.q_bias, head_dim)
    _check_weight("k", x, args.k_weight, args.k_scale, args.k_bias, head_dim)
    _check_weight("v", x, args.v_weight, args.v_scale, args.v_bias, head_dim)
    for name, weight in (("q_norm_weight", args.q_norm_weight), ("k_norm_weight", args.k_norm_weight)):
        if weight is not None:
            checks.tensor(name, weight, (x.dtype,), (head_dim,), x.device)
            checks.integer("head_dim (with a norm)", head_dim, 1, MAX_NORM_WIDTH)
    eps = checks.number("eps", args.eps)
    if eps < 0:
        raise ValueError(f"eps: expected at least 0, got {eps}")


def _check_weight(
    name: str, x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, head_dim: int
) -> None:
    if scale is not None:
        check_projection(name, x, weight, (torch.float8_e4m3fn,), bias, head_dim)
        blocks = (count_blocks(weight.shape[0]), count_blocks(weight.shape[1]))
        checks.tensor(f"{name}_weight.scale", scale, (torch.float32,), blocks, x.device)
    elif isinstance(weight, Tensor) and weight.dtype == torch.float8_e4m3fn:
        raise TypeError(f"{name}_weight: expected Fp8Weight(data, scale), got {weight.dtype} with no scale")
    else:
        check_projection(name, x, weight, checks.FLOATS, bias, head_dim)


@_PROJECT.fill
def _project(backend: ModuleType, args: Arguments, outputs: list[Tensor]) -> Repeat | None:
    repeat = on_rows(
        backend.fp8_qkv_projection,
        args.x,
        (args.q_weight, args.k_weight, args.v_weight),
        (args.q_scale, args.k_scale, args.v_scale),
        (args.q_bias, args.k_bias, args.v_bias),
        (args.q_norm_weight, args.k_norm_weight),
        args.head_dim,
        args.eps,
        tuple(outputs),
    )
    if repeat is None:
        return None
    # The op has each scale beside its weight, and the back ends have the scales together.
    return lambda x, wq, sq, wk, sk, wv, sv, *others: repeat(x, wq, wk, wv, sq, sk, sv, *others)


@_QUANTIZE.declare
def quantize_fp8_weight(weight: Tensor) -> Fp8Weight:
    """Quantises a float `[N, K]` weight once, exactly as `fp8_qkv_projection` would in each call."""
    rows, columns = weight.shape
    return Fp8Weight(
        data=weight.new_empty((rows, columns), dtype=torch.float8_e4m3fn),
        scale=weight.new_empty((count_blocks(rows), count_blocks(columns)), dtype=torch.float32),
    )


@_QUANTIZE.check
def _check_quantize(args: Arguments) -> None:
    checks.tensor("weight", args.weight, checks.FLOATS, ("N", "K"))


@_QUANTIZE.fill
def _quantize(backend: ModuleType, args: Arguments, outputs: list[Tensor]) -> None:
    backend.quantize_fp8_weight(args.weight, *outputs)
