"""The configurations worth trying for a call. One that doesn't compile or fit is dropped later."""

from typing import Any

from ...backends.gpu.device import Gpu
from ...backends.gpu.tables import CHOOSERS, Choice, vary


def candidates(gpu: Gpu, choice: Choice, hopper: bool) -> list[Any]:
    """The current configuration comes first. Others use the Gluon kernels only if `hopper` allows."""
    offered = CHOOSERS[choice.op].candidates(gpu, choice)
    others = (config for config in offered if hopper or not getattr(config, "hopper", False))
    return list(dict.fromkeys([choice.config, *others]))


def refinements(op: str, best: Any) -> list[Any]:
    return [config for values in CHOOSERS[op].refinements for config in vary([best], **values)]
