"""The fp8 suite's cases: their inputs, right answers, and FLOP and byte counts."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from .... import ops, reference
from ... import catalog
from ...contract import Inputs
from ...draw import Draw
from ...oracle import ExpectedRows
from ..qkv.cases import LLAMA_8B, QkvCase

OFFICIAL = catalog.facts("fp8")


@dataclass(frozen=True)
class Fp8Case(QkvCase):
    eps: float = 1e-6
    prequantized: bool = False

    official: ClassVar[dict[str, Any]] = OFFICIAL["constants"]

    @property
    def name(self) -> str:
        return super().name + " prequantized" * self.prequantized

    @property
    def bytes(self) -> int:
        return super().bytes - self.prequantized * self.hidden * sum(self.widths) * (self.dtype.itemsize - 1)

    @property
    def matrix_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn

    def _draw(self, draw: Draw) -> Inputs:
        inputs: Inputs = super()._draw(draw) | {"eps": self.eps}
        # The official norm weights are all 1, which would pass a kernel that ignores them. ±1 rounds alike.
        for name in "qk":
            signs = draw.normal(self.head_dim)
            inputs[f"{name}_norm_weight"] = torch.ones_like(signs).copysign(signs)
        if self.prequantized:
            for name in "qkv":
                data, scale = reference.quantize_fp8_weight(inputs[f"{name}_weight"])
                inputs[f"{name}_weight"] = ops.Fp8Weight(data, scale.contiguous())
        return inputs

    def run(self, inputs: Inputs) -> Any:
        return ops.fp8_qkv_projection(**inputs)

    def expected(self, inputs: Inputs) -> ExpectedRows:
        return self._expected(reference.fp8_qkv_projection, inputs)


def _wide(tokens: int, **changes: Any) -> Fp8Case:
    return Fp8Case(1, tokens, **Fp8Case.official | changes)


FULL = [Fp8Case(**case, **Fp8Case.official) for case in OFFICIAL["cases"]]
SPREAD = [0, 3, 6]
WIDE = [
    *(_wide(tokens) for tokens in (1, 64)),
    *(_wide(tokens, prequantized=True) for tokens in (1, 16, 64, 1024)),
    *(_wide(tokens, prequantized=True, **LLAMA_8B) for tokens in (1, 8, 512)),
    _wide(256, dtype=torch.float16, **LLAMA_8B),
]
