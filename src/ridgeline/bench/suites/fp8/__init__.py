"""The three projections in block-scaled FP8, with RMSNorm over each query and key head."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from .... import ops, reference
from ....measure.problem import ExpectedRows, Inputs, Peer, Suite
from ..drawing import SHAPES, Draw
from ..qkv import LLAMA_8B, QkvCase
from . import peers


@dataclass(frozen=True)
class Fp8Case(QkvCase):
    eps: float = 1e-6
    prequantized: bool = False

    official: ClassVar[dict[str, Any]] = SHAPES["fp8"]["constants"]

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
        # Officially all ones, which would pass a kernel that ignores them. Signs round the same way.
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

    def peers(self, device: torch.device) -> dict[str, Peer]:
        return peers.peers(self, device)


def _wide(tokens: int, **changes: Any) -> Fp8Case:
    return Fp8Case(1, tokens, **Fp8Case.official | changes)


SUITE = Suite(
    "fp8",
    full=[Fp8Case(**case, **Fp8Case.official) for case in SHAPES["fp8"]["cases"]],
    spread=[0, 3, 6],
    wide=[
        *(_wide(tokens) for tokens in (1, 64)),
        *(_wide(tokens, prequantized=True) for tokens in (1, 16, 64, 1024)),
        *(_wide(tokens, prequantized=True, **LLAMA_8B) for tokens in (1, 8, 512)),
        _wide(256, dtype=torch.float16, **LLAMA_8B),
    ],
)
