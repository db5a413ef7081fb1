"""Checks a choice of experts. Near ties make several choices right, so it isn't compared with one answer."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ....measure.check import Mismatch, check_layout, check_within, row_peak

ROUTING_TIE = 1e-5
ROUTING_WEIGHT_TOLERANCE = 1e-4
# Both tolerances, for a peer: enough for logits rounded to bf16, which PyTorch's CPU product can't avoid.
PEER_TOLERANCE = 0.02


@dataclass(frozen=True)
class ExpectedRouting:
    logits: Tensor
    bias: Tensor
    options: dict[str, Any]
    dtype: torch.dtype = torch.float64

    def check(self, result: Any) -> None:
        check_routing(result[0], result[1], self.logits, self.bias, **self.options)

    def check_peer(self, result: Any) -> None:
        loose: dict[str, Any] = {"tie": PEER_TOLERANCE, "weight_tolerance": PEER_TOLERANCE}
        check_routing(result[0], result[1].long(), self.logits, self.bias, **self.options | loose)


def check_routing(
    weights: Tensor,
    ids: Tensor,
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
    tie: float = ROUTING_TIE,
    weight_tolerance: float = ROUTING_WEIGHT_TOLERANCE,
) -> None:
    """Check a routing result against exact `logits [..., E]`; the other options are the op's own.

    The experts may come in any order, and may differ from the oracle's only among experts or groups
    whose scores are within `tie` of each other, as a fraction of the row's largest score.
    """
    shape = (*logits.shape[:-1], top_k)
    check_layout("weights", weights, shape, torch.float32)
    check_layout("ids", ids, shape, ids_dtype)
    logits = logits.double().reshape(-1, logits.shape[-1])
    ids = ids.to(logits.device, torch.int64).reshape(-1, top_k)
    _reject(((ids < 0) | (ids >= logits.shape[1])).any(1), ids, "an id is out of range")
    chosen = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, ids, True)
    _reject(chosen.sum(1) != top_k, ids, "an id is repeated")

    scores = logits.sigmoid() if scoring == "sigmoid" else logits.softmax(1)
    keys = scores if bias is None else scores + bias.to(scores)
    fp32 = torch.finfo(torch.float32)
    margin = tie * row_peak(scores) + 2 * fp32.eps * row_peak(keys) + fp32.tiny
    keys = keys.masked_fill(keys.isnan(), -math.inf)

    grouped = keys.unflatten(1, (num_groups, -1))
    chosen = chosen.view_as(grouped)
    used = chosen.any(2)
    passed_over = grouped.masked_fill(chosen, -math.inf).amax(2)
    has_better = passed_over > keys.gather(1, ids).amin(1, keepdim=True) + margin
    _reject((used & has_better).any(1), ids, "a better expert of a kept group was passed over")
    _reject(used.sum(1) > top_groups, ids, f"the experts span more than {top_groups} groups")

    # Find the best set of groups that would explain the choice, then see whether it is good enough.
    summed = min(2 if group_score == "top2" else 1, grouped.shape[2])
    strength = grouped.topk(summed, dim=2).values.sum(2).clamp(-fp32.max, fp32.max)
    preference = strength.masked_fill(has_better, -math.inf).masked_fill(used, math.inf)
    kept = torch.zeros_like(used).scatter_(1, preference.topk(top_groups, dim=1).indices, True)
    weakest_kept = strength.masked_fill(~kept, math.inf).amin(1, keepdim=True)
    unexplained = torch.where(kept, has_better, strength > weakest_kept + summed * margin)
    _reject(unexplained.any(1), ids, "a better group, or a better expert in one, was passed over")

    expected = scores.gather(1, ids)
    if renormalize:
        expected = expected / (expected.sum(1, keepdim=True) + 1e-20)
    expected = (expected * scale).view(shape)
    # The floor covers scores that underflow in fp32 and are then divided by 1e-20.
    check_within("weights", weights, expected, weight_tolerance * row_peak(expected) + 1e-15)


def _reject(wrong: Tensor, ids: Tensor, reason: str) -> None:
    if wrong.any():
        row = int(wrong.nonzero()[0])
        count = f"{int(wrong.sum())} of {len(wrong)} rows wrong"
        raise Mismatch(f"ids[{row}] = {ids[row].tolist()}: {reason} ({count})")
