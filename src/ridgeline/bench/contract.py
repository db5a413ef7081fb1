"""What a suite gives the benchmark: cases, their right answers, and other ways to solve them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from fnmatch import fnmatchcase
from typing import Any, Protocol

import torch

from ..measure.timer import Call
from .official import OfficialProblem

Inputs = dict[str, Any]
# A peer does its untimed set-up (planning, packing weights) and returns the call to be timed.
Peer = Callable[[Inputs], Call]

SHORT_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
SYNTHETIC_LENGTHS = "The official cases' totals are the benchmark's; their per-request lengths are synthetic."


class Expected(Protocol):
    """A case's right answer, computed once. Both checks raise `Mismatch`."""

    @property
    def dtype(self) -> torch.dtype: ...

    def check(self, result: Any) -> None: ...

    def check_peer(self, result: Any) -> None:
        """A looser check, which catches a peer called wrongly but allows for its cheaper arithmetic."""


class Case(ABC):
    """One shape of an op's inputs. Write it as a frozen dataclass.

    Its fields that are not None identify it in the index, so give a new field a default of None.
    """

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

    @property
    def parameters(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)} if is_dataclass(self) else {}

    @property
    def axes(self) -> dict[str, int]:
        """The sizes by which the index finds the case, as in `case:tokens=2048`."""
        return {name: value for name, value in self.parameters.items() if type(value) is int}

    @abstractmethod
    def inputs(self, device: torch.device | str, seed: int = 0) -> Inputs:
        """The op's arguments by name. They may be shared between cases, so nobody may change them."""

    @abstractmethod
    def run(self, inputs: Inputs) -> Any:
        """Call the op under test."""

    @abstractmethod
    def expected(self, inputs: Inputs) -> Expected: ...


@dataclass(frozen=True)
class Suite:
    """One op's benchmark."""

    name: str
    full: Sequence[Case]  # what `--full` runs
    spread: Sequence[int]  # the positions in `full` that a default run takes
    wide: Sequence[Case]  # what `--wide` runs: the shapes of other models
    peers: Callable[[Any, torch.device], dict[str, Peer]]  # a case's peers on a device, by name
    function: str  # the op's name in `ridgeline`
    # For the index: `name[axis,...]:dtype` for each input, `->`, then each output. No dtype means the case's.
    signature: str
    problem: OfficialProblem | None = None  # what `ridgeline solution` exports
    note: str = ""  # shown under the suite's table

    @property
    def default(self) -> Sequence[Case]:
        return [self.full[index] for index in self.spread]


Selection = dict[str, Sequence[Case]]  # the cases to run, by suite


def label(shape: str, dtype: torch.dtype, *details: str | None) -> str:
    """A case's name: its shape, those `details` that are not None, and its dtype unless that is bf16."""
    dtype_name = None if dtype == torch.bfloat16 else SHORT_NAMES[dtype]
    return " ".join(filter(None, [shape, *details, dtype_name]))


def matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)
