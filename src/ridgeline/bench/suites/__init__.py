"""A folder for each op's benchmark, whose `__init__.py` defines a `SUITE`."""

from importlib import import_module

import torch

from ...measure.hardware import lacks_fp8
from .. import catalog
from ..contract import Selection, Suite, matches

SUITES: dict[str, Suite] = {
    name: import_module(f".{catalog.folder(name).name}", __name__).SUITE for name in catalog.names()
}


def select_cases(
    names: list[str], full: bool, wide: bool, globs: list[str], device: torch.device
) -> Selection:
    """With no names, takes every suite that the device can run."""
    selection: Selection = {}
    for name in names or [name for name in SUITES if not (catalog.needs_fp8(name) and lacks_fp8(device))]:
        if name not in SUITES:
            raise ValueError(f"no suite {name!r}; choose from {', '.join(SUITES)}")
        suite = SUITES[name]
        official = suite.full if full or (globs and not wide) else () if wide else suite.default
        cases = [*official, *(suite.wide if wide else ())]
        if cases := [case for case in cases if matches(case.name, globs or ["*"])]:
            selection[name] = cases
    if not selection:
        raise ValueError(f"no case matches {', '.join(map(repr, globs))}")
    return selection
