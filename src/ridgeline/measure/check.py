"""Strict comparisons with a higher-precision oracle. One wrong row is a failure."""

import math

import torch
from torch import Tensor

FP32_TOLERANCE = 1e-5
ROUTING_TIE = 1e-5
ROUTING_WEIGHT_TOLERANCE = 1e-4


class Mismatch(Exception):  # noqa: N818
    """A result that the oracle rejects."""


def check_rows(name: str, actual: Tensor, oracle: Tensor, plain: Tensor) -> None:
    """Hold every row (the last axis) to twice plain PyTorch's error plus one ulp of its largest value."""
    check_layout(name, actual, plain.shape, plain.dtype)
    check_within(name, actual, oracle, row_tolerance(oracle, plain))


def check_layout(name: str, actual: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if actual.shape != shape or actual.dtype != dtype:
        raise Mismatch(f"{name}: expected {dtype} {list(shape)}, got {actual.dtype} {list(actual.shape)}")


def row_tolerance(oracle: Tensor, plain: Tensor) -> Tensor:
    """The error that `check_rows` allows in each row, shaped `[..., 1]`."""
    info = torch.finfo(plain.dtype)
    peak = row_peak(oracle).clamp_min(info.tiny)
    ulp = peak * FP32_TOLERANCE if info.bits >= 32 else peak.log2().floor().exp2() * info.eps
    return 2 * row_peak(plain.to(oracle.dtype) - oracle) + ulp


def row_peak(values: Tensor) -> Tensor:
    """Each row's largest finite magnitude, so that an overflow never widens a tolerance."""
    if values.shape[-1] == 0:
        return values.new_zeros(*values.shape[:-1], 1)
    return values.abs().nan_to_num_(nan=0.0, posinf=0.0).amax(-1, keepdim=True)


def check_within(name: str, actual: Tensor, oracle: Tensor, tolerance: Tensor) -> None:
    """Require `|actual - oracle| <= tolerance`, with infinities and NaN exactly where the oracle has them."""
    actual = actual.to(oracle.device, oracle.dtype)
    error = (actual - oracle).abs_()
    wrong = ~(error <= tolerance)
    if not wrong.any():
        return
    wrong &= (actual != oracle) & ~(actual.isnan() & oracle.isnan())
    if not wrong.any():
        return
    excess = (error / tolerance).nan_to_num_(nan=math.inf).masked_fill_(~wrong, -1)
    at = tuple(int(i) for i in torch.unravel_index(excess.argmax(), excess.shape))
    rows = wrong.any(-1)
    raise Mismatch(
        f"{name}{list(at)}: got {actual[at]:.7g}, expected {oracle[at]:.7g} within "
        f"{tolerance.expand_as(error)[at]:.3g} ({int(rows.sum())} of {rows.numel()} rows wrong)"
    )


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
