"""Joins attention results over disjoint keys."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import checks
from ..dispatch import Op, Options


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, *, lse_base: float = 2
) -> tuple[Tensor, Tensor]:
    """Returns the `(out, lse)` over the union of two disjoint sets of keys, from the result over each.

    Outputs are `[..., D]` and lses fp32 `[...]`, in `lse_base` (2 or `math.e`). A part whose lse is -inf
    contributes nothing, whatever its output holds.
    """
    out, lse = _OP((out_a, lse_a, out_b, lse_b), (lse_base,))
    return out, lse


def _check(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, lse_base: float) -> Options:
    shape = checks.tensor("out_a", out_a, checks.FLOATS, None)
    checks.filled("width of out_a", shape[-1])
    checks.tensor("out_b", out_b, (out_a.dtype,), shape, out_a.device)
    checks.tensor("lse_a", lse_a, (torch.float32,), shape[:-1], out_a.device)
    checks.tensor("lse_b", lse_b, (torch.float32,), shape[:-1], out_a.device)
    return (checks.lse_base(lse_base),)


def _allocate(out_a: Tensor, lse_a: Tensor, *others: Any) -> list[Tensor]:
    return [out_a.new_empty(out_a.shape), lse_a.new_empty(lse_a.shape)]


def _fill(
    backend: ModuleType,
    outputs: list[Tensor],
    out_a: Tensor,
    lse_a: Tensor,
    out_b: Tensor,
    lse_b: Tensor,
    lse_base: float,
) -> None:
    out, lse = outputs
    if out.ndim != 3:
        rows = (-1, lse.shape[-1] if lse.ndim else 1)
        out_a, out_b, out = (t.reshape(*rows, out.shape[-1]) for t in (out_a, out_b, out))
        lse_a, lse_b, lse = (t.reshape(rows) for t in (lse_a, lse_b, lse))
    backend.merge_attention(out_a, lse_a, out_b, lse_b, checks.lse_scale(lse_base), out, lse)


_OP = Op(
    "merge_attention(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, float lse_base)",
    __name__,
    _check,
    _allocate,
    _fill,
)
