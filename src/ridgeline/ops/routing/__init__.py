"""Group-limited top-k expert routing."""

from types import ModuleType

import torch
from torch import Tensor

from .. import checks
from ..declaration import Arguments
from ..dispatch import Op, Repeat, on_rows
from .rule import MAX_EXPERTS, Routing, Rule

__all__ = ["Routing", "grouped_topk", "route_experts"]


_ROUTE = Op()
_SELECT = Op()


@_ROUTE.declare
def route_experts(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    top_k: int,
    num_groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    scoring: str = "sigmoid",
    group_score: str = "top2",
    renormalize: bool = True,
    ids_dtype: torch.dtype = torch.int64,
) -> Routing:
    """Applies `grouped_topk` to the fp32 logits `x·weightᵀ`, for `x [..., K]` and `weight [E, K]`.

    `weight` and `bias` may be fp32 beside a narrower x, and keep their precision.
    """
    return _allocate(x, top_k, ids_dtype)


@_SELECT.declare
def grouped_topk(
    logits: Tensor,
    bias: Tensor | None = None,
    *,
    top_k: int,
    num_groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    scoring: str = "sigmoid",
    group_score: str = "top2",
    renormalize: bool = True,
    ids_dtype: torch.dtype = torch.int64,
) -> Routing:
    """Chooses each token's `top_k` experts from its `top_groups` best groups. Ties go to the lower id.

    Args:
        logits: `[..., E]`.
        bias: `[E]`, added to the scores for choosing, but not to the weights.
        top_k: experts per token.
        num_groups: equal groups of consecutive experts.
        top_groups: groups kept per token.
        scale: multiplies the weights.
        scoring: "sigmoid" or "softmax", which turns logits into scores.
        group_score: "top2" scores a group by the sum of its two best experts, "max" by its best.
        renormalize: divide the chosen scores by their sum.
        ids_dtype: `torch.int64` or `torch.int32`.

    Returns:
        fp32 `weights` and `ids`, both `[..., top_k]`, in a deterministic order.
    """
    return _allocate(logits, top_k, ids_dtype)


def _allocate(x: Tensor, top_k: int, ids_dtype: torch.dtype) -> Routing:
    *tokens, _ = x.shape
    return Routing(
        x.new_empty(*tokens, top_k, dtype=torch.float32), x.new_empty(*tokens, top_k, dtype=ids_dtype)
    )


@_ROUTE.check
def _check_route(args: Arguments) -> None:
    width = checks.filled("width of x", checks.tensor("x", args.x, checks.FLOATS, None)[-1])
    experts, _ = checks.tensor("weight", args.weight, checks.FLOATS, ("E", width), args.x.device)
    checks.integer("experts of weight", experts, 1, MAX_EXPERTS)
    _check_rule(args, experts, args.x.device)


@_SELECT.check
def _check_select(args: Arguments) -> None:
    experts = checks.tensor("logits", args.logits, checks.FLOATS, None)[-1]
    checks.integer("experts of logits", experts, 1, MAX_EXPERTS)
    _check_rule(args, experts, args.logits.device)


def _check_rule(args: Arguments, experts: int, device: torch.device) -> None:
    if args.bias is not None:
        checks.tensor("bias", args.bias, checks.FLOATS, (experts,), device)
    num_groups = checks.integer("num_groups", args.num_groups, 1)
    if experts % num_groups:
        raise ValueError(f"num_groups: expected a divisor of the {experts} experts, got {num_groups}")
    top_groups = checks.integer("top_groups", args.top_groups, 1, num_groups)
    checks.integer("top_k", args.top_k, 1, top_groups * (experts // num_groups))
    checks.choice("scoring", args.scoring, ("sigmoid", "softmax"), str)
    checks.choice("group_score", args.group_score, ("top2", "max"), str)
    checks.flag("renormalize", args.renormalize)
    if args.ids_dtype not in checks.INDICES:
        raise TypeError(f"ids_dtype: expected torch.int32 or torch.int64, got {args.ids_dtype!r}")
    checks.number("scale", args.scale)


@_ROUTE.fill
def _route(backend: ModuleType, args: Arguments, outputs: list[Tensor]) -> Repeat | None:
    rule = _make_rule(args, args.weight.shape[0])
    return on_rows(backend.route_experts, args.x, args.weight, args.bias, rule, *outputs)


@_SELECT.fill
def _select(backend: ModuleType, args: Arguments, outputs: list[Tensor]) -> Repeat | None:
    rule = _make_rule(args, args.logits.shape[-1])
    return on_rows(backend.grouped_topk, args.logits, args.bias, rule, *outputs)


def _make_rule(args: Arguments, experts: int) -> Rule:
    return Rule(
        top_k=args.top_k,
        num_groups=args.num_groups,
        top_groups=args.top_groups,
        scale=args.scale,
        softmax=bool(args.scoring == "softmax"),
        top2=bool(args.group_score == "top2" and experts > args.num_groups),
        renormalize=args.renormalize,
    )
