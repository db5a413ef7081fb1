"""The query, key and value projections, with bias."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from .... import ops, reference
from ....measure.hardware import onednn_linear
from ....measure.problem import Call, Case, ExpectedRows, Inputs, Peer, Suite
from ..drawing import SHAPES, Draw, label, oracle_dtype
from ..peer_tools import in_each_dtype, onednn_weight

ROW_CHUNK = 512
LLAMA_8B = {"hidden": 4096, "q_heads": 32, "kv_heads": 8, "head_dim": 128}


@dataclass(frozen=True)
class QkvCase(Case):
    batch: int
    seq_len: int
    hidden: int
    q_heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype = torch.bfloat16

    official: ClassVar[dict[str, Any]] = SHAPES["qkv"]["constants"]

    @property
    def name(self) -> str:
        model = f"k{self.hidden} n{sum(self.widths)}" if self.hidden != self.official["hidden"] else None
        return label(f"{self.batch}x{self.seq_len}", self.dtype, model)

    @property
    def tokens(self) -> int:
        return self.batch * self.seq_len

    @property
    def widths(self) -> list[int]:
        return [heads * self.head_dim for heads in (self.q_heads, self.kv_heads, self.kv_heads)]

    @property
    def flops(self) -> int:
        return 2 * self.tokens * self.hidden * sum(self.widths)

    @property
    def bytes(self) -> int:
        width = sum(self.widths)
        return (self.tokens * (self.hidden + width) + width * (self.hidden + 1)) * self.dtype.itemsize

    def inputs(self, device: torch.device | str, seed: int = 0) -> Inputs:
        return self._draw(Draw(device, self.dtype, seed))

    def _draw(self, draw: Draw) -> Inputs:
        inputs = {"x": draw.normal(self.batch, self.seq_len, self.hidden), "head_dim": self.head_dim}
        for name, width in zip("qkv", self.widths, strict=True):
            inputs |= {f"{name}_weight": draw.weight(width, self.hidden), f"{name}_bias": draw.normal(width)}
        return inputs

    def run(self, inputs: Inputs) -> Any:
        return ops.qkv_projection(**inputs)

    def expected(self, inputs: Inputs) -> ExpectedRows:
        return self._expected(reference.qkv_projection, inputs)

    def _expected(self, project: Callable[..., Any], inputs: Inputs) -> ExpectedRows:
        x = inputs["x"]
        return ExpectedRows(
            "qkv", project(**inputs | {"x": x.to(oracle_dtype(self, x.device))}), project(**inputs)
        )

    def split(self, packed: Tensor) -> tuple[Tensor, ...]:
        """Views of q, k and v in a packed product."""
        heads = packed.view(self.batch, self.seq_len, -1, self.head_dim)
        return heads.split([self.q_heads, self.kv_heads, self.kv_heads], 2)

    def peers(self, device: torch.device) -> dict[str, Peer]:
        found: dict[str, Peer] = {"three-addmm": partial(three_addmm, self)}
        packed = partial(packed_addmm, self)
        if device.type == "cuda":
            return {"addmm": partial(packed, compute=self.dtype), **found}
        if self.tokens > ROW_CHUNK and self.dtype != torch.float32:
            found["chunked-fp32"] = partial(packed, compute=torch.float32, chunk=ROW_CHUNK)
        return in_each_dtype("addmm", packed, self.dtype) | found | {"onednn-fp32": partial(onednn, self)}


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


def _wide(tokens: int, **changes: Any) -> QkvCase:
    return QkvCase(1, tokens, **QkvCase.official | changes)


SUITE = Suite(
    "qkv",
    full=[QkvCase(**case, **QkvCase.official) for case in SHAPES["qkv"]["cases"]],
    spread=[0, 1, 3, 5, 7, 10, 12, 15],
    wide=[
        *(_wide(tokens) for tokens in (1, 8, 64)),
        *(_wide(tokens, **LLAMA_8B) for tokens in (1, 4, 16, 64, 1024)),
        _wide(300, hidden=896, q_heads=14, kv_heads=2, head_dim=64),
        *(_wide(tokens, dtype=dtype) for dtype in (torch.float16, torch.float32) for tokens in (16, 1024)),
    ],
)
