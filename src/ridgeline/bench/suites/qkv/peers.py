"""Other ways to compute the qkv suite. Each call returns q, k and v."""

from functools import partial

import torch
from torch import Tensor

from ....measure.hardware import onednn_linear
from ....measure.timer import Call
from ...contract import Inputs, Peer
from ...peer_tools import in_each_dtype, onednn_weight
from .cases import QkvCase

ROW_CHUNK = 512


def peers(case: QkvCase, device: torch.device) -> dict[str, Peer]:
    found: dict[str, Peer] = {"three-addmm": partial(three_addmm, case)}
    packed = partial(packed_addmm, case)
    if device.type == "cuda":
        return {"addmm": partial(packed, compute=case.dtype), **found}
    if case.tokens > ROW_CHUNK and case.dtype != torch.float32:
        found["chunked-fp32"] = partial(packed, compute=torch.float32, chunk=ROW_CHUNK)
    return in_each_dtype("addmm", packed, case.dtype) | found | {"onednn-fp32": partial(onednn, case)}


def pack(inputs: Inputs, part: str) -> Tensor:
    return torch.cat([inputs[f"{name}_{part}"] for name in "qkv"])


def packed_addmm(case: QkvCase, inputs: Inputs, compute: torch.dtype, chunk: int | None = None) -> Call:
    """One product, with the weights concatenated and converted ahead of time."""
    x, weight, bias = (
        inputs["x"].flatten(0, 1),
        pack(inputs, "weight").to(compute).T,
        pack(inputs, "bias").to(compute),
    )
    if chunk is None:
        return lambda: case.split(torch.addmm(bias, x.to(compute), weight).to(case.dtype))

    def call() -> tuple[Tensor, ...]:
        out = x.new_empty(len(x), len(bias))
        for rows, target in zip(x.split(chunk), out.split(chunk), strict=True):
            target.copy_(torch.addmm(bias, rows.to(compute), weight))
        return case.split(out)

    return call


def onednn(case: QkvCase, inputs: Inputs) -> Call:
    x, bias = inputs["x"].flatten(0, 1), pack(inputs, "bias").float()
    weight = onednn_weight(pack(inputs, "weight"), len(x))
    return lambda: case.split(onednn_linear(x.float(), weight, bias).to(case.dtype))


def three_addmm(case: QkvCase, inputs: Inputs) -> Call:
    x, shape = inputs["x"].flatten(0, 1), (case.batch, case.seq_len, -1, case.head_dim)
    layers = [(inputs[f"{name}_bias"], inputs[f"{name}_weight"].T) for name in "qkv"]
    return lambda: [torch.addmm(bias, x, weight).view(shape) for bias, weight in layers]
