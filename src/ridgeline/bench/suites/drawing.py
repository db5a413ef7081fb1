"""What the suites share: the official shapes, seeded inputs and the oracle's precision."""

import json
from collections.abc import Callable, Iterable, Sequence
from importlib import resources
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ...measure.problem import Case, ExpectedRows, Inputs

SHAPES: dict[str, Any] = json.loads(resources.files(__package__).joinpath("shapes.json").read_text())
SHORT_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
SYNTHETIC_LENGTHS = "The official cases' totals are the benchmark's; their per-request lengths are synthetic."
CPU_FLOAT64_FLOPS = 100e9


class Draw:
    """Seeded random tensors, made on the device."""

    def __init__(self, device: torch.device | str, dtype: torch.dtype, seed: int) -> None:
        self.device, self.dtype = torch.device(device), dtype
        self.generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, std: float = 1.0) -> Tensor:
        values = torch.randn(shape, device=self.device, generator=self.generator)
        return values.mul_(std).to(self.dtype)

    def weight(self, rows: int, columns: int) -> Tensor:
        return self.normal(rows, columns, std=columns**-0.5)

    def distinct(self, count: int, below: int) -> Tensor:
        return torch.randperm(below, device=self.device, generator=self.generator)[:count].int()

    def integers(self, values: Iterable[int]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=self.device)

    def indptr(self, lengths: Iterable[int]) -> Tensor:
        return self.integers(accumulate(lengths, initial=0))


def page_counts(lengths: Sequence[int], page_size: int) -> list[int]:
    return [-(-length // page_size) for length in lengths]


def oracle_dtype(case: Case, device: torch.device) -> torch.dtype:
    """float64, except where a CPU would take too long. fp32 is still 2¹³ times finer than a 16-bit output."""
    too_slow = device.type == "cpu" and case.flops > CPU_FLOAT64_FLOPS and case.dtype.itemsize == 2
    return torch.float32 if too_slow else torch.float64


def label(shape: str, dtype: torch.dtype, *details: str | None) -> str:
    """A case's name. It mentions only what differs from the official cases."""
    dtype_name = None if dtype == torch.bfloat16 else SHORT_NAMES[dtype]
    return " ".join(filter(None, [shape, *details, dtype_name]))


def expected_attention(
    case: Case, reference: Callable[..., Any], inputs: Inputs, queries: Sequence[str]
) -> ExpectedRows:
    """The references compute in their queries' precision, so the caches are never widened whole."""
    dtype = oracle_dtype(case, inputs[queries[0]].device)
    oracle = reference(**inputs | {name: inputs[name].to(dtype) for name in queries})
    out = reference(**inputs, compute_dtype=case.dtype)[0]
    # lse is an fp32 output, so its plain counterpart is computed in fp32.
    lse = oracle[1] if dtype == torch.float32 else reference(**inputs)[1]
    # Peers compute lse too, but each in its own layout and base.
    return ExpectedRows(["out", "lse"], oracle, [out, lse], ours_only="lse")
