"""A case's right answer, from the op's reference run in higher precision."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..measure.check import Mismatch, check_layout, check_within, row_peak, row_tolerance
from .contract import Case, Inputs

# A peer's error may reach these fractions of a row's largest value, and of the whole output's norm.
PEER_ROW_ERROR = 0.25
PEER_TOTAL_ERROR = 0.05
CPU_FLOAT64_FLOPS = 100e9

Outputs = Tensor | Iterable[Tensor]


def _listed(outputs: Outputs) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


class ExpectedRows:
    """Named outputs, each checked row by row. Peers aren't checked on the one named `ours_only`."""

    def __init__(self, names: Sequence[str], oracle: Outputs, plain: Outputs, ours_only: str = "") -> None:
        self._ours_only = ours_only
        self._outputs = [
            (name, exact, row_tolerance(exact, rounded), rounded.dtype)
            for name, exact, rounded in zip(names, _listed(oracle), _listed(plain), strict=True)
        ]
        self.dtype = self._outputs[0][1].dtype

    def check(self, result: Outputs) -> None:
        for actual, (name, oracle, tolerance, dtype) in zip(_listed(result), self._outputs, strict=True):
            check_layout(name, actual, oracle.shape, dtype)
            check_within(name, actual, oracle, tolerance)

    def check_peer(self, result: Outputs) -> None:
        outputs = [output for output in self._outputs if output[0] != self._ours_only]
        for actual, (name, oracle, _, dtype) in zip(_listed(result)[: len(outputs)], outputs, strict=True):
            check_layout(name, actual, oracle.shape, dtype)
            check_within(name, actual, oracle, PEER_ROW_ERROR * row_peak(oracle))
            error = float(torch.dist(actual.to(oracle.dtype), oracle) / oracle.norm())
            if error > PEER_TOTAL_ERROR:
                raise Mismatch(f"{name}: relative error {error:.2g}, over {PEER_TOTAL_ERROR}")


def oracle_dtype(case: Case, device: torch.device) -> torch.dtype:
    """float64, except where a CPU would take too long. fp32 is still 2¹³ times finer than a 16-bit output."""
    too_slow = device.type == "cpu" and case.flops > CPU_FLOAT64_FLOPS and case.dtype.itemsize == 2
    return torch.float32 if too_slow else torch.float64


def expected_attention(
    case: Case, reference: Callable[..., Any], inputs: Inputs, queries: Sequence[str]
) -> ExpectedRows:
    """For an attention op that returns `(out, lse)`. `queries` names the inputs to widen for the oracle.

    The references compute in their queries' precision, so the caches need not be widened.
    """
    dtype = oracle_dtype(case, inputs[queries[0]].device)
    oracle = reference(**inputs | {name: inputs[name].to(dtype) for name in queries})
    out = reference(**inputs, compute_dtype=case.dtype)[0]
    # lse is an fp32 output, so its plain counterpart is computed in fp32.
    lse = oracle[1] if dtype == torch.float32 else reference(**inputs)[1]
    # Peers compute lse too, but each in its own layout and base.
    return ExpectedRows(["out", "lse"], oracle, [out, lse], ours_only="lse")
