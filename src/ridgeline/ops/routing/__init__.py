"""Group-limited top-k expert routing."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import checks
from ..dispatch import Op, Options, Repeat, on_rows
from .rule import MAX_EXPERTS, Routing, Rule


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
    options = (top_k, num_groups, top_groups, scale, scoring, group_score, renormalize, ids_dtype)
    weights, ids = _ROUTE((x, weight, bias), options)
    return Routing(weights, ids)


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
    options = (top_k, num_groups, top_groups, scale, scoring, group_score, renormalize, ids_dtype)
    weights, ids = _SELECT((logits, bias), options)
    return Routing(weights, ids)


def _check_route(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Options:
    width = checks.filled("width of x", checks.tensor("x", x, checks.FLOATS, None)[-1])
    experts, _ = checks.tensor("weight", weight, checks.FLOATS, ("E", width), x.device)
    checks.integer("experts of weight", experts, 1, MAX_EXPERTS)
    return _check_options(experts, bias, x.device, *options)


def _check_select(logits: Tensor, bias: Tensor | None, *options: Any) -> Options:
    experts = checks.tensor("logits", logits, checks.FLOATS, None)[-1]
    checks.integer("experts of logits", experts, 1, MAX_EXPERTS)
    return _check_options(experts, bias, logits.device, *options)


def _check_options(
    experts: int,
    bias: Tensor | None,
    device: torch.device,
    top_k: int,
    num_groups: int,
    top_groups: int,
    scale: float,
    scoring: str,
    group_score: str,
    renormalize: bool,
    ids_dtype: torch.dtype,
) -> Options:
    if bias is not None:
        checks.tensor("bias", bias, checks.FLOATS, (experts,), device)
    num_groups = checks.integer("num_groups", num_groups, 1)
    if experts % num_groups:
        raise ValueError(f"num_groups: expected a divisor of the {experts} experts, got {num_groups}")
    top_groups = checks.integer("top_groups", top_groups, 1, num_groups)
    top_k = checks.integer("top_k", top_k, 1, top_groups * (experts // num_groups))
    checks.choice("scoring", scoring, ("sigmoid", "softmax"), str)
    checks.choice("group_score", group_score, ("top2", "max"), str)
    checks.flag("renormalize", renormalize)
    if ids_dtype not in checks.INDICES:
        raise TypeError(f"ids_dtype: expected torch.int32 or torch.int64, got {ids_dtype!r}")
    scale = checks.number("scale", scale)
    return top_k, num_groups, top_groups, scale, scoring, group_score, renormalize, ids_dtype


def _make_rule(experts: int, options: Options) -> Rule:
    top_k, num_groups, top_groups, scale, scoring, group_score, renormalize, _ = options
    top2 = bool(group_score == "top2" and experts > num_groups)
    return Rule(top_k, num_groups, top_groups, scale, bool(scoring == "softmax"), top2, renormalize)


def _allocate(x: Tensor, *others: Any) -> list[Tensor]:
    *tokens, _ = x.shape
    top_k, ids_dtype = others[-8], others[-1]
    return [x.new_empty(*tokens, top_k, dtype=torch.float32), x.new_empty(*tokens, top_k, dtype=ids_dtype)]


def _route(
    backend: ModuleType, outputs: list[Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> Repeat | None:
    return on_rows(backend.route_experts, x, weight, bias, _make_rule(weight.shape[0], options), *outputs)


def _select(
    backend: ModuleType, outputs: list[Tensor], logits: Tensor, bias: Tensor | None, *options: Any
) -> Repeat | None:
    return on_rows(backend.grouped_topk, logits, bias, _make_rule(logits.shape[-1], options), *outputs)


_OPTIONS = (
    "Tensor? bias, SymInt top_k, SymInt num_groups, SymInt top_groups, float scale, str scoring, "
    "str group_score, bool renormalize, ScalarType ids_dtype"
)
_ROUTE = Op(f"route_experts(Tensor x, Tensor weight, {_OPTIONS})", __name__, _check_route, _allocate, _route)
_SELECT = Op(f"grouped_topk(Tensor logits, {_OPTIONS})", __name__, _check_select, _allocate, _select)
