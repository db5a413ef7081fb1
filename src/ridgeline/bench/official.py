"""Describes a suite as SOL-ExecBench has it, for `ridgeline solution --problem`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Axes = dict[str, int]


@dataclass(frozen=True)
class OfficialProblem:
    """A tensor is written as its axes, then `:dtype` unless that is bf16. One without axes is a scalar."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    # Where the official tolerance varies by workload, these are its tightest.
    atol: float
    rtol: float
    constants: Axes
    workloads: list[Axes]
    small: list[Axes]  # workloads that Triton's interpreter checks in seconds
    small_constants: Axes = field(default_factory=dict)  # replace some of `constants` in those workloads
    expressions: dict[str, str] = field(default_factory=dict)  # axes that follow from others
    scalars: dict[str, float] = field(default_factory=dict)  # inputs with a fixed value
    lengths: list[tuple[int, ...]] = field(default_factory=list)  # of each workload's requests


def pick(constants: Mapping[str, Any], *names: str) -> Axes:
    return {name: constants[name] for name in names}
