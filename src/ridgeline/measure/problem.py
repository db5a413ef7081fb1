"""What the harness needs from a problem: cases, their right answers, and other ways to solve them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Protocol

import torch
from torch import Tensor

from .check import Mismatch, check_layout, check_within, row_peak, row_tolerance

Inputs = dict[str, Any]
Call = Callable[[], Any]
# A peer does its untimed set-up (planning, packing weights) and returns the call to be timed.
Peer = Callable[[Inputs], Call]

PEER_ROW_ERROR = 0.25
PEER_TOTAL_ERROR = 0.05


class Unsupported(Exception):  # noqa: N818
    """A peer can't take this case, or isn't installed."""


class Expected(Protocol):
    """A case's right answer, computed once. Both checks raise `Mismatch`."""

    @property
    def dtype(self) -> torch.dtype: ...

    def check(self, result: Any) -> None: ...

    def check_peer(self, result: Any) -> None:
        """A looser check, which catches a peer called wrongly but allows for its cheaper arithmetic."""


class ExpectedRows:
    """Named outputs under the per-row rule. Peers are checked on those not in `ours_only`."""

    def __init__(
        self, names: Sequence[str], oracle: Iterable[Tensor], plain: Iterable[Tensor], ours_only: str = ""
    ) -> None:
        self._ours_only = ours_only
        self._outputs = [
            (name, exact, row_tolerance(exact, rounded), rounded.dtype)
            for name, exact, rounded in zip(names, oracle, plain, strict=True)
        ]
        self.dtype = self._outputs[0][1].dtype

    def check(self, result: Sequence[Tensor]) -> None:
        for actual, (name, oracle, tolerance, dtype) in zip(result, self._outputs, strict=True):
            check_layout(name, actual, oracle.shape, dtype)
            check_within(name, actual, oracle, tolerance)

    def check_peer(self, result: Sequence[Tensor]) -> None:
        outputs = [output for output in self._outputs if output[0] != self._ours_only]
        for actual, (name, oracle, _, dtype) in zip(result[: len(outputs)], outputs, strict=True):
            check_layout(name, actual, oracle.shape, dtype)
            check_within(name, actual, oracle, PEER_ROW_ERROR * row_peak(oracle))
            error = float(torch.dist(actual.to(oracle.dtype), oracle) / oracle.norm())
            if error > PEER_TOTAL_ERROR:
                raise Mismatch(f"{name}: relative error {error:.2g}, over {PEER_TOTAL_ERROR}")


class Case(ABC):
    """One shape of a problem."""

    dtype: torch.dtype

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def flops(self) -> int:
        """The multiplications and additions of the products that the answer needs."""

    @property
    @abstractmethod
    def bytes(self) -> int:
        """The inputs that the answer needs, read once, and the outputs, written once."""

    @property
    def matrix_dtype(self) -> torch.dtype:
        """The operands' dtype, which decides the matrix rate that limits the case."""
        return self.dtype

    @abstractmethod
    def inputs(self, device: torch.device | str, seed: int = 0) -> Inputs:
        """The op's arguments by name. They may be shared between cases, so nobody may change them."""

    @abstractmethod
    def run(self, inputs: Inputs) -> Any:
        """Call the op under test."""

    @abstractmethod
    def expected(self, inputs: Inputs) -> Expected: ...

    @abstractmethod
    def peers(self, device: torch.device) -> dict[str, Peer]: ...


@dataclass(frozen=True)
class Suite:
    name: str
    full: Sequence[Case]
    spread: Sequence[int]  # the positions in `full` that a quick run takes
    wide: Sequence[Case]
    note: str = ""

    @property
    def default(self) -> Sequence[Case]:
        return [self.full[index] for index in self.spread]


Plan = dict[str, Sequence[Case]]  # the cases to run, by suite


def matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)
