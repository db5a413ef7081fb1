"""Measured times and rates, and the scores derived from them. Needs no PyTorch. Times are microseconds."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import geometric_mean, median
from typing import Literal

Status = Literal["ok", "wrong", "error", "unsupported"]


@dataclass
class KernelTime:
    """Medians for one of a call's GPU kernels; `start_us` counts from the start of the call's first."""

    name: str
    start_us: float
    duration_us: float


@dataclass
class Timing:
    """One contender's outcome. Unless the status is "ok" it has a reason and no samples."""

    status: Status = "ok"
    reason: str | None = None
    samples_us: list[float] = field(default_factory=list)
    mode: Literal["eager", "graph"] = "eager"
    host_us: float | None = None
    kernels: list[KernelTime] = field(default_factory=list)

    @property
    def median_us(self) -> float:
        return median(self.samples_us)


@dataclass
class Limits:
    """The best rates that PyTorch reached on the device during the run."""

    bytes_per_s: float = 0.0
    flops_per_s: dict[str, float] = field(default_factory=dict)  # by operand dtype


def sol_score(latency: float, baseline: float, limit: float) -> float:
    """SOL-ExecBench's score: 0.5 for the baseline's latency, and 1 for the hardware's limit."""
    headroom = baseline - limit
    # Data left in a cache can beat the limit by so much that the formula would change sign.
    if headroom <= 0 or latency - limit + headroom <= 0:
        return float(latency <= limit)
    return headroom / (latency - limit + headroom)


def geomean(values: Iterable[float | None]) -> float | None:
    """The geometric mean of the values that are not None or 0, if there are any."""
    known = [value for value in values if value]
    return geometric_mean(known) if known else None
