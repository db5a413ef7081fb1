"""The five benchmark problems: their cases, inputs, right answers, peers, and FLOP and byte counts."""

import torch

from ...measure.hardware import lacks_fp8
from ...measure.problem import Plan, Suite, matches
from . import fp8, mla, prefill, qkv, routing

SUITES: dict[str, Suite] = {module.SUITE.name: module.SUITE for module in (prefill, mla, qkv, routing, fp8)}


def select_cases(names: list[str], full: bool, wide: bool, globs: list[str], device: torch.device) -> Plan:
    """With no names, takes every suite that the device can run."""
    plan: Plan = {}
    for name in names or [name for name in SUITES if not (name == "fp8" and lacks_fp8(device))]:
        if name not in SUITES:
            raise ValueError(f"no suite {name!r}; choose from {', '.join(SUITES)}")
        suite = SUITES[name]
        official = suite.full if full or (globs and not wide) else () if wide else suite.default
        cases = [*official, *(suite.wide if wide else ())]
        if cases := [case for case in cases if matches(case.name, globs or ["*"])]:
            plan[name] = cases
    if not plan:
        raise ValueError(f"no case matches {', '.join(map(repr, globs))}")
    return plan
