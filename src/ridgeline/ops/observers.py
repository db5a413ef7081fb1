"""Whether something is watching PyTorch's calls, so that an op can't skip its dispatcher.

The dispatcher costs more than a small kernel, and PyTorch answers these questions only under private names.
Where a release lacks one, the answer is yes, which is slower and always right.
"""

from collections.abc import Callable

import torch
from torch.autograd import forward_ad


def _question(name: str, owner: object = torch._C) -> Callable[[], object]:
    return getattr(owner, name, lambda: True)


_has_dispatch_mode = _question("_len_torch_dispatch_stack")
_has_function_mode = _question("_is_torch_function_mode_enabled")
_has_transform = _question("_are_functorch_transforms_active")
_has_profiler = _question("_profiler_enabled", torch.autograd)
_has_tracer = getattr(torch._C, "_is_tracing", lambda: False)  # PyTorch is retiring TorchScript


def is_observed() -> object:
    return (
        _has_dispatch_mode()
        or _has_function_mode()
        or _has_transform()
        or _has_profiler()
        or _has_tracer()
        or getattr(forward_ad, "_current_level", 0) >= 0  # a plain tensor may now carry a tangent
    )
