"""Joins attention results over disjoint keys."""

from types import ModuleType

import torch
from torch import Tensor

from .. import checks
from ..declaration import Arguments
from ..dispatch import Op, Repeat

__all__ = ["merge_attention"]


_OP = Op()


@_OP.declare
def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, *, lse_base: float = 2
) -> tuple[Tensor, Tensor]:
    """Returns the `(out, lse)` over the union of two disjoint sets of keys, from the result over each.

    Outputs are `[..., D]` and lses fp32 `[...]`, in `lse_base` (2 or `math.e`). A part whose lse is -inf
    contributes nothing, whatever its output holds.
    """
    return out_a.new_empty(out_a.shape), lse_a.new_empty(lse_a.shape)


@_OP.check
def _check(args: Arguments) -> None:
    shape = checks.tensor("out_a", args.out_a, checks.FLOATS, None)
    checks.filled("width of out_a", shape[-1])
    checks.tensor("out_b", args.out_b, (args.out_a.dtype,), shape, args.out_a.device)
    checks.tensor("lse_a", args.lse_a, (torch.float32,), shape[:-1], args.out_a.device)
    checks.tensor("lse_b", args.lse_b, (torch.float32,), shape[:-1], args.out_a.device)
    checks.lse_base(args.lse_base)


@_OP.fill
def _fill(backend: ModuleType, args: Arguments, outputs: list[Tensor]) -> Repeat | None:
    out, lse = outputs
    out_a, lse_a, out_b, lse_b = args.out_a, args.lse_a, args.out_b, args.lse_b
    if out.ndim != 3:
        rows = (-1, lse.shape[-1] if lse.ndim else 1)
        out_a, out_b, out = (t.reshape(*rows, out.shape[-1]) for t in (out_a, out_b, out))
        lse_a, lse_b, lse = (t.reshape(rows) for t in (lse_a, lse_b, lse))
    repeat = backend.merge_attention(out_a, lse_a, out_b, lse_b, checks.lse_scale(args.lse_base), out, lse)
    return repeat if out is outputs[0] else None  # reshaping may copy, which has to be done every time
