"""Tells the code that PyTorch and Transformers ship from code that someone has put in its place.

A patch may be older than this module, and `functools.wraps` copies names, so a function's globals decide.
"""

from types import BuiltinFunctionType
from typing import Any

import torch
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

# Transformers decorates its layers with the `kernels` library.
TRUSTED = ("transformers.", "kernels.", f"{__package__}.")
# The homes of PyTorch's default-device mode and of torch.export's modes, which change no result.
TRUSTED_MODES = (
    "torch.utils._device",
    "torch.fx.experimental.proxy_tensor",
    "torch.export.",
    "torch._export.",
)


def is_trusted(function: Any) -> bool:
    """Whether the function, and all that it wraps, is Transformers' or ours."""
    while _home(function).startswith(TRUSTED):
        if (function := getattr(function, "__wrapped__", None)) is None:
            return True
    return False


def is_patched(module: nn.Module, kind: type, method: str) -> bool:
    """Whether the module's method is any but the one in the source of `kind`."""
    return method in module.__dict__ or _home(getattr(type(module), method)) != kind.__module__


def is_call_patched(module: nn.Module) -> bool:
    """Whether calling the module may do anything but what its class's source says."""
    kind = type(module)
    return (
        is_patched(module, kind, "forward")
        or is_patched(module, nn.Module, "_call_impl")
        or not isinstance(nn.functional.linear, BuiltinFunctionType)
        # torch.export patches every module's call, only to watch it.
        or (not torch.compiler.is_compiling() and is_patched(module, nn.Module, "__call__"))
    )


def is_intercepted() -> bool:
    """Whether a mode is active that may change, or count, the PyTorch calls that an op would skip."""
    if torch._C._len_torch_function_stack():
        for mode in _get_current_function_mode_stack():
            if not type(mode).__module__.startswith(TRUSTED_MODES):
                return True
    # torch.compile traces with dispatch modes off. PyTorch's tracers call their own "infra".
    if torch.compiler.is_dynamo_compiling() or not torch._C._len_torch_dispatch_stack():
        return False
    return not all(mode.is_infra_mode() for mode in _get_current_dispatch_mode_stack())


def _home(function: Any) -> str:
    return getattr(function, "__globals__", {}).get("__name__", "")
