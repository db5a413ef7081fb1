"""The ops in plain PyTorch: slow, unchecked, and the definition of a right answer.

Each computes in fp32, or in float64 when its inputs are, on any device.
"""

from importlib import import_module
from inspect import isfunction
from typing import TYPE_CHECKING

from . import ops

if TYPE_CHECKING:
    from .ops import *  # noqa: F403 - a reference takes its op's arguments
else:
    __all__ = [name for name in ops.__all__ if isfunction(getattr(ops, name))]
    for _name in __all__:
        globals()[_name] = getattr(import_module(".reference", getattr(ops, _name).__module__), _name)
