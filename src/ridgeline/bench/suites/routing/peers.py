"""Other ways to compute the routing suite. Each call returns weights and ids."""

from functools import partial

import torch
from torch import Tensor

from ....measure.hardware import onednn_linear
from ....measure.timer import Call
from ...contract import Inputs, Peer
from ...peer_tools import compiled, flashinfer, in_each_dtype, onednn_weight, varying
from .cases import RoutingCase

ROW_CHUNK = 256


def peers(case: RoutingCase, device: torch.device) -> dict[str, Peer]:
    if device.type == "cuda":
        return {"compiled": partial(compiled_chain, case), "flashinfer": partial(flashinfer_topk, case)}
    found = in_each_dtype("whole", partial(eager_chain, case), case.dtype, chunk=case.tokens)
    if case.tokens > ROW_CHUNK and case.dtype != torch.float32:
        found["chunked-fp32"] = partial(eager_chain, case, compute=torch.float32, chunk=ROW_CHUNK)
    found["onednn-fp32"] = partial(eager_chain, case, compute=torch.float32, chunk=ROW_CHUNK, onednn=True)
    return found


def _top_two_sum(groups: Tensor) -> Tensor:
    """Two passes of `max`, which beat `topk` on short rows and can be fused."""
    best, at = groups.max(-1, keepdim=True)
    others = groups.masked_fill(torch.arange(groups.shape[-1], device=at.device) == at, -torch.inf)
    return best[..., 0] + others.amax(-1)


def _weights(chosen: Tensor, scale: float) -> Tensor:
    return chosen * (scale / (chosen.sum(1, keepdim=True) + 1e-20))


def eager_chain(
    case: RoutingCase, inputs: Inputs, compute: torch.dtype, chunk: int, onednn: bool = False
) -> Call:
    """The weight is converted ahead of time, and x `chunk` rows at a time."""
    x, weight, bias = inputs["x"], inputs["weight"], inputs["bias"].float()
    weight = onednn_weight(weight, min(chunk, len(x))) if onednn else weight.to(compute).T

    def call() -> tuple[Tensor, Tensor]:
        logits = x.new_empty((len(x), case.experts), dtype=compute)
        for rows, out in zip(x.split(chunk), logits.split(chunk), strict=True):
            if onednn:
                out.copy_(onednn_linear(rows.to(compute), weight))
            else:
                torch.mm(rows.to(compute), weight, out=out)
        scores = logits.float().sigmoid_()
        keys = scores + bias
        if case.num_groups == 1:
            ids = keys.topk(case.top_k, sorted=False).indices
        else:
            groups = keys.unflatten(1, (case.num_groups, -1))
            size = groups.shape[2]
            kept = _top_two_sum(groups).topk(case.top_groups, sorted=False).indices
            candidates = groups.gather(1, kept[..., None].expand(-1, -1, size)).flatten(1)
            at = candidates.topk(case.top_k, sorted=False).indices
            ids = kept.gather(1, at // size) * size + at % size
        return _weights(scores.gather(1, ids), case.scale), ids

    return call


def _fusable_chain(
    logits: Tensor, bias: Tensor, top_k: int, num_groups: int, top_groups: int, scale: float
) -> tuple[Tensor, Tensor]:
    """Written without `topk`, which the compiler would leave to a slow library kernel."""
    keys = logits.sigmoid() + bias
    if num_groups > 1:
        groups = keys.unflatten(1, (num_groups, -1))
        strength = _top_two_sum(groups)
        mine, other = strength[:, :, None], strength[:, None, :]
        order = torch.arange(num_groups, device=keys.device)
        rank = ((other > mine) | ((other == mine) & (order < order[:, None]))).sum(2, keepdim=True)
        keys = groups.masked_fill(rank >= top_groups, -torch.inf).flatten(1)
    experts = torch.arange(keys.shape[1], device=keys.device)
    picks = []
    for _ in range(top_k):
        picks.append(keys.argmax(1, keepdim=True))
        keys = keys.masked_fill(experts == picks[-1], -torch.inf)
    ids = torch.cat(picks, 1)
    return _weights(logits.gather(1, ids).sigmoid(), scale), ids


def _logits(inputs: Inputs) -> Call:
    x, weight = inputs["x"], inputs["weight"].T
    if x.dtype == torch.float32:
        return partial(torch.mm, x, weight)
    return partial(torch.mm, x, weight, out_dtype=torch.float32)


def compiled_chain(case: RoutingCase, inputs: Inputs) -> Call:
    logits = _logits(inputs)
    select = partial(compiled(_fusable_chain), bias=inputs["bias"].float(), **case.options)
    select(varying(logits(), 0))  # compiles now, so that a failure is not retried on every case
    return lambda: select(varying(logits(), 0))


def flashinfer_topk(case: RoutingCase, inputs: Inputs) -> Call:
    select = flashinfer("flashinfer.fused_moe").fused_topk_deepseek
    if case.num_groups == 1 and case.experts <= 384 and case.top_k <= 8:
        select = partial(select, skip_check=True)  # its kernel takes one group, but its Python check doesn't
    logits, bias = _logits(inputs), inputs["bias"].float()
    weights = bias.new_empty(case.tokens, case.top_k)
    ids = torch.empty_like(weights, dtype=torch.int32)

    def call() -> tuple[Tensor, Tensor]:
        select(logits(), bias, case.num_groups, case.top_groups, case.top_k, case.scale, weights, ids, True)
        return weights, ids

    call()  # builds the module
    return call
