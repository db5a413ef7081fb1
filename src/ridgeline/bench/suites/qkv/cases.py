"""The qkv suite's cases: their inputs, right answers, and FLOP and byte counts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from .... import ops, reference
from ... import catalog
from ...contract import Case, Inputs, label
from ...draw import Draw
from ...oracle import ExpectedRows, oracle_dtype

OFFICIAL = catalog.facts("qkv")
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

    official: ClassVar[dict[str, Any]] = OFFICIAL["constants"]

    @property
    def name(self) -> str:
        model = f"k{self.hidden} n{sum(self.widths)}" if self.hidden != self.official["hidden"] else None
        return label(f"{self.batch}x{self.seq_len}", self.dtype, model)

    @property
    def tokens(self) -> int:
        return self.batch * self.seq_len

    @property
    def axes(self) -> dict[str, int]:
        return super().axes | {"tokens": self.tokens}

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


def _wide(tokens: int, **changes: Any) -> QkvCase:
    return QkvCase(1, tokens, **QkvCase.official | changes)


FULL = [QkvCase(**case, **QkvCase.official) for case in OFFICIAL["cases"]]
SPREAD = [0, 1, 3, 5, 7, 10, 12, 15]
WIDE = [
    *(_wide(tokens) for tokens in (1, 8, 64)),
    *(_wide(tokens, **LLAMA_8B) for tokens in (1, 4, 16, 64, 1024)),
    _wide(300, hidden=896, q_heads=14, kv_heads=2, head_dim=64),
    *(_wide(tokens, dtype=dtype) for dtype in (torch.float16, torch.float32) for tokens in (16, 1024)),
]
