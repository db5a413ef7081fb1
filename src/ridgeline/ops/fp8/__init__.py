"""The query, key and value projections in block-scaled FP8, with RMSNorm over heads."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...backends.fp8_format import count_blocks
from .. import checks
from ..dispatch import Op, Options, Repeat, on_rows
from ..qkv import allocate_heads, check_input, check_projection
from .format import Fp8Weight

MAX_NORM_WIDTH = 512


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
    weights, scales = zip(*map(_unpack, (q_weight, k_weight, v_weight)), strict=True)
    tensors = (x, *weights, *scales, q_bias, k_bias, v_bias, q_norm_weight, k_norm_weight)
    q, k, v = _PROJECT(tensors, (eps, head_dim))
    return q, k, v


def quantize_fp8_weight(weight: Tensor) -> Fp8Weight:
    """Quantises a float `[N, K]` weight once, exactly as `fp8_qkv_projection` would in each call."""
    data, scale = _QUANTIZE((weight,), ())
    return Fp8Weight(data, scale)


def _unpack(weight: Tensor | Fp8Weight) -> tuple[Tensor, Tensor | None]:
    return (weight.data, weight.scale) if isinstance(weight, Fp8Weight) else (weight, None)


def _check(x: Tensor, *others: Any) -> Options:
    weights, scales, biases, norm_weights, eps, head_dim = _group(others)
    head_dim = check_input(x, head_dim)
    for name, weight, scale, bias in zip("qkv", weights, scales, biases, strict=True):
        _check_weight(name, x, weight, scale, bias, head_dim)
    for name, norm_weight in zip("qk", norm_weights, strict=True):
        if norm_weight is not None:
            checks.tensor(f"{name}_norm_weight", norm_weight, (x.dtype,), (head_dim,), x.device)
            checks.integer("head_dim (with a norm)", head_dim, 1, MAX_NORM_WIDTH)
    eps = checks.number("eps", eps)
    if eps < 0:
        raise ValueError(f"eps: expected at least 0, got {eps}")
    return eps, head_dim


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


def _group(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments after x, as weights, scales, biases, norm weights, eps and head_dim."""
    return arguments[:3], arguments[3:6], arguments[6:9], arguments[9:11], *arguments[11:]


def _project(backend: ModuleType, outputs: list[Tensor], x: Tensor, *others: Any) -> Repeat | None:
    *tensors, eps, head_dim = _group(others)
    return on_rows(backend.fp8_qkv_projection, x, *tensors, head_dim, eps, tuple(outputs))


def _check_quantize(weight: Tensor) -> Options:
    checks.tensor("weight", weight, checks.FLOATS, ("N", "K"))
    return ()


def _allocate_quantized(weight: Tensor) -> list[Tensor]:
    rows, columns = weight.shape
    return [
        weight.new_empty((rows, columns), dtype=torch.float8_e4m3fn),
        weight.new_empty((count_blocks(rows), count_blocks(columns)), dtype=torch.float32),
    ]


def _quantize(backend: ModuleType, outputs: list[Tensor], weight: Tensor) -> None:
    backend.quantize_fp8_weight(weight, *outputs)


_PROJECT = Op(
    "fp8_qkv_projection(Tensor x, Tensor q_weight, Tensor k_weight, Tensor v_weight, "
    "Tensor? q_scale, Tensor? k_scale, Tensor? v_scale, Tensor? q_bias, Tensor? k_bias, Tensor? v_bias, "
    "Tensor? q_norm_weight, Tensor? k_norm_weight, float eps, SymInt head_dim)",
    __name__,
    _check,
    allocate_heads,
    _project,
)
_QUANTIZE = Op(
    "quantize_fp8_weight(Tensor weight)", __name__, _check_quantize, _allocate_quantized, _quantize
)
