"""The routing suite's cases: their inputs, right answers, and FLOP and byte counts."""

from dataclasses import dataclass
from typing import Any

import torch

from .... import ops
from ... import catalog
from ...contract import Case, Inputs, label
from ...draw import Draw
from .expected import ExpectedRouting

OFFICIAL = catalog.facts("routing")


@dataclass(frozen=True)
class RoutingCase(Case):
    tokens: int
    hidden: int
    experts: int
    num_groups: int
    top_groups: int
    top_k: int
    scale: float
    dtype: torch.dtype = torch.bfloat16

    @property
    def name(self) -> str:
        official = all(getattr(self, key) == value for key, value in OFFICIAL["constants"].items())
        return label(f"t{self.tokens}", self.dtype, None if official else f"k{self.hidden} e{self.experts}")

    @property
    def options(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("top_k", "num_groups", "top_groups", "scale")}

    @property
    def flops(self) -> int:
        return 2 * self.tokens * self.hidden * self.experts

    @property
    def bytes(self) -> int:
        floats = (self.tokens + self.experts) * self.hidden + self.experts
        return floats * self.dtype.itemsize + self.tokens * self.top_k * (4 + 8)

    def inputs(self, device: torch.device | str, seed: int = 0) -> Inputs:
        draw = Draw(device, self.dtype, seed)
        return {
            "x": draw.normal(self.tokens, self.hidden),
            "weight": draw.weight(self.experts, self.hidden),
            "bias": draw.normal(self.experts),
            **self.options,
        }

    def run(self, inputs: Inputs) -> Any:
        return ops.route_experts(**inputs)

    def expected(self, inputs: Inputs) -> ExpectedRouting:
        return ExpectedRouting(
            inputs["x"].double() @ inputs["weight"].double().T, inputs["bias"], self.options
        )


def _case(tokens: int, **changes: Any) -> RoutingCase:
    return RoutingCase(tokens, **OFFICIAL["constants"] | changes)


_UNGROUPED = {"num_groups": 1, "top_groups": 1}

FULL = [_case(**case) for case in OFFICIAL["cases"]]
SPREAD = [0, 5, 8, 11, 13, 15]
WIDE = [
    *(_case(tokens, hidden=7168) for tokens in (1, 8, 64, 512)),
    *(_case(tokens, hidden=2048, experts=64, top_k=6, **_UNGROUPED) for tokens in (16, 4096)),
    *(_case(tokens, hidden=7168, experts=384, **_UNGROUPED) for tokens in (16, 4096)),
    _case(2048, hidden=5120, experts=160, top_groups=3, top_k=6),
    _case(2048, dtype=torch.float16),
    _case(2048, dtype=torch.float32),
]
