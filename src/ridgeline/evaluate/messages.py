"""What the child processes say. It travels as JSON and is validated on arrival."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import FiniteFloat

Status = Literal[
    "PASSED",
    "INCORRECT_SHAPE",
    "INCORRECT_DTYPE",
    "INCORRECT_NUMERICAL",
    "RUNTIME_ERROR",
    "INVALID_REFERENCE",
    "REWARD_HACK",
    "COMPILE_ERROR",
    "TIMEOUT",
]


@dataclass
class Errors:
    """A trace's `correctness`."""

    max_relative_error: float = 0.0
    max_absolute_error: float = 0.0
    has_nan: bool = False
    has_inf: bool = False


@dataclass
class Failure(Exception):  # noqa: N818
    """Ends a workload. The log's first line is the cause."""

    status: Status
    log: str
    errors: Errors | None = None


@dataclass
class Machine:
    device: str
    hardware: str
    libs: dict[str, str]
    record: dict[str, Any]  # as the index describes it
    warning: str | None = None


@dataclass
class Handle:
    """How another process reaches an arena: by CUDA's handle, or else through the file that both hold."""

    size: int
    cuda: str | None = None


@dataclass
class Slot:
    """A tensor's place in the arena."""

    offset: int
    nbytes: int
    dtype: str
    shape: list[int]
    strides: list[int]


@dataclass
class Staged:
    """One call's inputs, and where its outputs go."""

    arena: Handle
    inputs: list[Slot | bool | int | float | None]
    outputs: list[Slot]
    busy_us: float


@dataclass
class Called:
    wall_us: FiniteFloat
    threads: int
    layouts: list[tuple[str, list[int]]]  # each output's dtype and shape


@dataclass
class Outcome:
    """One workload's verdict and figures."""

    index: int
    status: Status
    machine: Machine
    timestamp: str
    log: str = ""
    errors: Errors | None = None
    samples_us: list[float] = field(default_factory=list)
    reference_samples_us: list[float] = field(default_factory=list)
    limit_us: float | None = None
    interpreted: bool = False
    under_limit: bool = False
    staging: str | None = None  # if it is kept

    @property
    def is_timed(self) -> bool:
        """Whether its time may count in means, scores and rankings."""
        return self.status == "PASSED" and not self.interpreted and not self.under_limit
