"""Expert routing on the CPU: fp32 logits a slab at a time, then a choice with one token in each lane."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...backends.cpu.jit.compiler import Floats, inline
from ...backends.cpu.jit.elements import locate, store_index
from ...backends.cpu.jit.instruction_sets import LANES
from ...backends.cpu.jit.memory import borrow, carve
from ...backends.cpu.jit.structs import SIZE_MASK, View, pack, view
from ...backends.cpu.jit.threads import ELEMENT_WORK, Kernel
from ...backends.cpu.jit.vectors import (
    INFINITY,
    LOG2_E,
    absolute,
    address_of,
    exp2,
    fill,
    floats_at,
    load,
    maximum,
    splat,
    store,
    where_less,
    whole_vectors,
)
from ...backends.cpu.matmul.core import cut_slabs, project
from ...backends.cpu.matmul.epilogues import Epilogue
from ...backends.cpu.matmul.packing import stage_bias, transpose
from ...backends.cpu.matmul.tiles import stage_row
from ...backends.cpu.matmul.tiles.arguments import WORD
from ...backends.cpu.matmul.tiles.registers import PANEL
from ...backends.cpu.matmul.weight_formats import Weight
from .cpu_ranking import TAKEN, best_two, rank, take_best, unrank, where_higher
from .rule import MAX_EXPERTS, Rule

SLAB_TOKENS = 8192  # whose logits are held at a time

AT = carve(
    bias=MAX_EXPERTS,
    places=LANES,  # of one choice in each token's output
    logits=MAX_EXPERTS * LANES,  # [token, expert]
    scores=MAX_EXPERTS * LANES,  # [expert, token], like the ranks
    ranks=MAX_EXPERTS * LANES,
    group_ranks=MAX_EXPERTS * LANES,  # [group, token]
    ids=MAX_EXPERTS * LANES,  # [choice, token], like the weights
    weights=MAX_EXPERTS * LANES,
)


class Selection(NamedTuple):
    logits: View
    bias: View
    weights: View  # contiguous, like the ids
    ids: View
    rule: Rule
    tokens: int
    experts: int


@inline
def _load_logits(job: Selection, first: int, tokens: int, scratch: Floats) -> None:
    step = whole_vectors(job.experts)
    for lane in range(tokens):
        start = locate(job.logits, first + lane, 0)
        stage_row(False, job.logits, start, job.experts, scratch + AT.logits + lane * step)
    fill(scratch + AT.logits + tokens * step, (LANES - tokens) * step, 0.0)
    transpose(address_of(scratch + AT.logits), step * WORD, job.experts, scratch + AT.scores, LANES)


@inline
def _apply_sigmoid(scores: Floats, experts: int) -> None:
    for at in range(0, experts * LANES, LANES):
        logits = load(scores + at)
        decay = exp2(absolute(logits) * -LOG2_E)
        store(scores + at, where_less(logits, 0.0, decay, 1.0) / (decay + 1.0))


@inline
def _apply_softmax(scores: Floats, experts: int) -> None:
    peak, total = splat(-INFINITY), splat(0.0)
    for at in range(0, experts * LANES, LANES):
        peak = maximum(load(scores + at), peak)
    for at in range(0, experts * LANES, LANES):
        power = exp2((load(scores + at) - peak) * LOG2_E)
        total = total + power
        store(scores + at, power)
    for at in range(0, experts * LANES, LANES):
        store(scores + at, load(scores + at) / total)


@inline
def _keep_best_groups(rule: Rule, experts: int, scratch: Floats) -> None:
    """Marks the other groups' experts as taken."""
    size, ranks, group_ranks = experts // rule.num_groups, scratch + AT.ranks, scratch + AT.group_ranks
    for group in range(rule.num_groups):
        first, second = best_two(ranks + group * size * LANES, size)
        store(group_ranks + group * LANES, rank(unrank(first) + unrank(second)) if rule.top2 else first)
    for _ in range(rule.top_groups):
        take_best(group_ranks, rule.num_groups, scratch + AT.ids)
    for group in range(rule.num_groups):
        group_rank = load(group_ranks + group * LANES)
        for at in range(group * size * LANES, (group + 1) * size * LANES, LANES):
            store(ranks + at, where_higher(group_rank, TAKEN, TAKEN, load(ranks + at)))


@inline
def _write_choice(job: Selection, first: int, tokens: int, scratch: Floats) -> None:
    """Writes the chosen experts by ascending id, except that the weakest stays last."""
    rule, ids, weights = job.rule, scratch + AT.ids, scratch + AT.weights
    end, total = rule.top_k * LANES, splat(0.0)
    for at in range(end):
        weights[at] = scratch[AT.scores + int(ids[at]) * LANES + at % LANES]
    for at in range(0, end, LANES):
        total = total + load(weights + at)
    for at in range(0, end, LANES):
        weight = load(weights + at) / (total + 1e-20) if rule.renormalize else load(weights + at)
        store(weights + at, weight * rule.scale)
        order, place = load(ids + at) if at + LANES < end else splat(INFINITY), splat(0.0)
        for other in range(0, end - LANES, LANES):
            place = place + where_less(load(ids + other), order, 1.0, 0.0)
        store(scratch + AT.places, place)
        for lane in range(tokens):
            target = (first + lane) * rule.top_k + int(scratch[AT.places + lane])
            floats_at(job.weights.address)[target] = weights[at + lane]
            store_index(
                job.ids.address + target * (job.ids.kind & SIZE_MASK), job.ids.kind, int(ids[at + lane])
            )


@Kernel
def choose_experts(job: Selection, task: int, scratch: Floats) -> None:
    rule, experts, scores, ranks = job.rule, job.experts, scratch + AT.scores, scratch + AT.ranks
    first, tokens = task * LANES, min(LANES, job.tokens - task * LANES)
    _load_logits(job, first, tokens, scratch)
    if rule.softmax:
        _apply_softmax(scores, experts)
    else:
        _apply_sigmoid(scores, experts)
    stage_bias(job.bias, 0, experts, scratch + AT.bias)
    for expert in range(experts):
        store(ranks + expert * LANES, rank(load(scores + expert * LANES) + scratch[AT.bias + expert]))
    if rule.top_groups < rule.num_groups:
        _keep_best_groups(rule, experts, scratch)
    for at in range(rule.top_k):
        take_best(ranks, experts, scratch + AT.ids + at * LANES)
    _write_choice(job, first, tokens, scratch)


def route_experts(
    x: Tensor, weight: Tensor, bias: Tensor | None, rule: Rule, weights: Tensor, ids: Tensor
) -> Callable[..., None] | None:
    tokens, experts = x.shape[0], weight.shape[0]
    if tokens > SLAB_TOKENS:
        for rows in cut_slabs(tokens, SLAB_TOKENS, PANEL):
            route_experts(x[rows], weight, bias, rule, weights[rows], ids[rows])
        return None
    logits = x.new_empty(tokens, experts, dtype=torch.float32)
    multiply = project(x, [Weight(weight)], [Epilogue(logits)])
    choose = grouped_topk(logits, bias, rule, weights, ids)
    if multiply is None:
        return None

    def repeat(x: Tensor, weight: Tensor, *others: Tensor | None) -> None:
        logits = borrow(tokens * experts * WORD)
        multiply(x, weights=(weight,), outs=(logits,))
        choose(logits, *others)

    return repeat


def grouped_topk(
    logits: Tensor, bias: Tensor | None, rule: Rule, weights: Tensor, ids: Tensor
) -> Callable[..., None]:
    tokens, experts = logits.shape
    job = Selection(
        logits=view(logits),
        bias=view(bias),
        weights=view(weights),
        ids=view(ids),
        rule=pack(rule),
        tokens=tokens,
        experts=experts,
    )
    return choose_experts(job, -(-tokens // LANES), tokens * experts * 4 * ELEMENT_WORK)
