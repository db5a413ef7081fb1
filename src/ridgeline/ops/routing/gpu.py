"""Expert routing in Triton: a tensor-core product split along K, then a selection kernel that overlaps it."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...backends.gpu.launch import (
    StridedVector,
    cdiv,
    load_vector,
    next_power_of_2,
    offset,
    strided,
    wait_for_previous_kernel,
)
from ...backends.gpu.matmul import Projection, multiply
from ...backends.gpu.matmul.config import ProductShape
from ...backends.gpu.operand import Operand
from ...backends.gpu.plan import Plan, planned
from .gpu_config import CHOOSER

if TYPE_CHECKING:
    from .rule import Rule

# Scores are ranked as integers of the same order, which leaves room for these two below -inf.
EXCLUDED = tl.constexpr(-(2**31))
NOT_A_NUMBER = tl.constexpr(-(2**31) + 1)


class Logits(NamedTuple):
    """Partial sums, `[splits, tokens, experts]`."""

    pointer: Any
    split_stride: Any
    token_stride: Any
    expert_stride: Any


@planned
def route_experts(
    plan: Plan,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    rule: "Rule",
    weights: Operand,
    ids: Operand,
) -> None:
    (tokens, depth), experts = x.shape, weight.shape[0]
    # Other mixtures of dtypes are multiplied as fp32.
    native = x.dtype == weight.dtype or (x.dtype, weight.dtype) == (torch.bfloat16, torch.float32)
    itemsizes = (x.itemsize, weight.itemsize) if native else (4, 4)
    config = CHOOSER.choose(plan.gpu, ProductShape(*itemsizes, experts, depth), (tokens,))
    logits = plan.workspace(torch.float32, config.splits, tokens, experts)
    multiply(plan, config, x, [Projection(weight, logits)], feeds_next_kernel=True)
    _launch_selection(plan, logits, bias, rule, weights, ids, config.select_rows, plan.gpu.overlaps_launches)


@planned
def grouped_topk(
    plan: Plan, logits: Operand, bias: Operand | None, rule: "Rule", weights: Operand, ids: Operand
) -> None:
    _launch_selection(plan, logits.unsqueeze(0), bias, rule, weights, ids, 1, False)


def _launch_selection(
    plan: Plan,
    logits: Operand,
    bias: Operand | None,
    rule: "Rule",
    weights: Operand,
    ids: Operand,
    rows: int,
    overlap: bool,
) -> None:
    splits, tokens, experts = logits.shape
    groups = 1 if rule.top_groups == rule.num_groups else rule.num_groups
    plan.launch(
        _select,
        (cdiv(tokens, rows),),
        logits=strided(Logits, logits),
        bias=strided(StridedVector, bias),
        weights=weights,
        ids=ids,
        tokens=tokens,
        scale=rule.scale,
        SPLITS=splits,
        GROUPS=groups,
        GROUP_SIZE=experts // groups,
        TOP_GROUPS=rule.top_groups,
        TOP_K=rule.top_k,
        SOFTMAX=rule.softmax,
        TOP2=rule.top2,
        RENORMALIZE=rule.renormalize,
        BLOCK_ROWS=rows,
        BLOCK_GROUPS=next_power_of_2(groups),
        BLOCK_SIZE=next_power_of_2(experts // groups),
        OVERLAP=overlap,
        num_warps=1,  # which keeps every reduction free of barriers
        launch_pdl=overlap,
    )


@triton.jit
def _flip_negatives(bits):
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _to_key(score):
    return tl.where(score == score, _flip_negatives(score.to(tl.int32, bitcast=True)), NOT_A_NUMBER)


@triton.jit
def _to_score(key):
    return _flip_negatives(key).to(tl.float32, bitcast=True)


@triton.jit
def _choose(keys, K: tl.constexpr):
    """Returns which of each row's keys are its K best, and their places: in order, but the weakest last."""
    threshold = tl.max(keys, 1, keep_dims=True)
    for _ in range(K - 1):
        reached = keys >= threshold
        next_best = tl.max(tl.where(reached, EXCLUDED, keys), 1, keep_dims=True)
        threshold = tl.where(tl.sum(reached.to(tl.int32), 1, keep_dims=True) >= K, threshold, next_best)
    # One running sum counts both the keys above the threshold (high half) and those tied with it (low half).
    above, tied = keys > threshold, keys == threshold
    marks = tl.where(above, 1 << 16, tied.to(tl.int32))
    earlier = tl.cumsum(marks, 1) - marks
    earlier_ties = earlier & 0xFFFF
    last_tie = K - 1 - (tl.sum(marks, 1, keep_dims=True) >> 16)
    place = tl.where(
        tied & (earlier_ties == last_tie), K - 1, (earlier >> 16) + tl.minimum(earlier_ties, last_tie)
    )
    return above | (tied & (earlier_ties <= last_tie)), place


@triton.jit
def _score_groups(keys, TOP2: tl.constexpr):
    best = tl.max(keys, 2)
    if TOP2:
        is_best = keys == best[:, :, None]
        second = tl.where(
            tl.sum(is_best.to(tl.int32), 2) > 1, best, tl.max(tl.where(is_best, EXCLUDED, keys), 2)
        )
        best = tl.where(best == EXCLUDED, EXCLUDED, _to_key(_to_score(best) + _to_score(second)))
    return best


@triton.jit(do_not_specialize=["tokens"])
def _select(
    logits,
    bias,
    weights,
    ids,
    tokens,
    scale,
    SPLITS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr,
    TOP2: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    lanes = tl.arange(0, BLOCK_GROUPS * BLOCK_SIZE)[None, :]
    if GROUP_SIZE == BLOCK_SIZE or GROUPS == 1:
        experts, real = lanes, lanes < GROUPS * GROUP_SIZE
    else:
        experts = lanes // BLOCK_SIZE * GROUP_SIZE + lanes % BLOCK_SIZE
        real = (lanes // BLOCK_SIZE < GROUPS) & (lanes % BLOCK_SIZE < GROUP_SIZE)
    if bias is not None:
        shift = load_vector(bias, experts, real).to(tl.float32)

    wait_for_previous_kernel(OVERLAP)
    pointers = logits.pointer + offset(rows, logits.token_stride) + offset(experts, logits.expert_stride)
    summed = tl.load(pointers, mask=real & (rows < tokens), other=0.0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        summed += tl.load(
            pointers + offset(split, logits.split_stride), mask=real & (rows < tokens), other=0.0
        )
    if SOFTMAX:
        summed = tl.where(real, summed, float("-inf"))
        scores = tl.exp(summed - tl.max(summed, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    else:
        scores = tl.sigmoid(summed)

    keys = tl.where(real, _to_key(scores if bias is None else scores + shift), EXCLUDED)
    if GROUPS > 1:
        grouped = keys.reshape(BLOCK_ROWS, BLOCK_GROUPS, BLOCK_SIZE)
        kept, _ = _choose(_score_groups(grouped, TOP2), TOP_GROUPS)
        keys = tl.where(kept[:, :, None], grouped, EXCLUDED).reshape(keys.shape)
    chosen, place = _choose(keys, TOP_K)

    if RENORMALIZE:
        scale /= tl.sum(tl.where(chosen, scores, 0.0), 1, keep_dims=True) + 1e-20
    targets = offset(rows, TOP_K) + place
    tl.store(weights + targets, scores * scale, mask=chosen & (rows < tokens))
    tl.store(ids + targets, experts, mask=chosen & (rows < tokens))
