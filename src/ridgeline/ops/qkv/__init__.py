"""The query, key and value projections of an attention layer, in one call."""

from types import ModuleType
from typing import Any

from torch import Tensor

from .. import checks
from ..dispatch import Op, Options, Repeat, on_rows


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
    q, k, v = _OP((x, q_weight, k_weight, v_weight, q_bias, k_bias, v_bias), (head_dim,))
    return q, k, v


def _check(x: Tensor, *others: Any) -> Options:
    head_dim = check_input(x, others[-1])
    for name, weight, bias in zip("qkv", others[:3], others[3:6], strict=True):
        check_projection(name, x, weight, (x.dtype,), bias, head_dim)
    return (head_dim,)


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


def allocate_heads(x: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> list[Tensor]:
    """The last argument is `head_dim`."""
    (*tokens, _), head_dim = x.shape, others[-1]
    return [x.new_empty(*tokens, weight.shape[0] // head_dim, head_dim) for weight in (q, k, v)]


def _fill(backend: ModuleType, outputs: list[Tensor], x: Tensor, *others: Any) -> Repeat | None:
    return on_rows(backend.qkv_projection, x, others[:3], others[3:6], tuple(outputs))


_OP = Op(
    "qkv_projection(Tensor x, Tensor q_weight, Tensor k_weight, Tensor v_weight, "
    "Tensor? q_bias, Tensor? k_bias, Tensor? v_bias, SymInt head_dim)",
    __name__,
    _check,
    allocate_heads,
    _fill,
)
