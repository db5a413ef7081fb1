"""The query, key and value projections of an attention layer, in one call."""

from types import ModuleType
from typing import Any

from torch import Tensor

from .. import checks
from ..declaration import Arguments
from ..dispatch import Op, Repeat, on_rows

__all__ = ["qkv_projection"]


_OP = Op()


@_OP.declare
def qkv_projection(
    x: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
    *,
    head_dim: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `x·Wᵀ + bias` for q, k and v, each `[..., heads, head_dim]` and rounded once.

    `x` is `[..., K]`, each weight `[N, K]` as in `nn.Linear` and each bias `[N]`, with N = heads · head_dim.
    """
    return allocate_heads(x, (q_weight, k_weight, v_weight), head_dim)


@_OP.check
def _check(args: Arguments) -> None:
    x = args.x
    head_dim = check_input(x, args.head_dim)
    check_projection("q", x, args.q_weight, (x.dtype,), args.q_bias, head_dim)
    check_projection("k", x, args.k_weight, (x.dtype,), args.k_bias, head_dim)
    check_projection("v", x, args.v_weight, (x.dtype,), args.v_bias, head_dim)


@_OP.fill
def _fill(backend: ModuleType, args: Arguments, outputs: list[Tensor]) -> Repeat | None:
    weights, biases = (args.q_weight, args.k_weight, args.v_weight), (args.q_bias, args.k_bias, args.v_bias)
    return on_rows(backend.qkv_projection, args.x, weights, biases, tuple(outputs))


def check_input(x: Tensor, head_dim: int) -> int:
    checks.filled("width of x", checks.tensor("x", x, checks.FLOATS, None)[-1])
    return checks.integer("head_dim", head_dim, 1)


def check_projection(
    name: str, x: Tensor, weight: Tensor, dtypes: tuple[Any, ...], bias: Tensor | None, head_dim: int
) -> None:
    rows, _ = checks.tensor(f"{name}_weight", weight, dtypes, ("N", x.shape[-1]), x.device)
    if rows == 0 or rows % head_dim:
        raise ValueError(
            f"{name}_weight: expected a positive multiple of head_dim={head_dim} rows, got {rows}"
        )
    if bias is not None:
        checks.tensor(f"{name}_bias", bias, (x.dtype,), (rows,), x.device)


def allocate_heads(x: Tensor, weights: tuple[Any, ...], head_dim: int) -> tuple[Tensor, Tensor, Tensor]:
    *tokens, _ = x.shape
    q, k, v = [x.new_empty(*tokens, weight.shape[0] // head_dim, head_dim) for weight in weights]
    return q, k, v
