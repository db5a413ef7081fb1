"""What the suites' peers share."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..measure.timer import Unsupported
from .contract import SHORT_NAMES, Peer

FLASHINFER_BACKENDS = ("fa2", "fa3")


def in_each_dtype(
    name: str, prepare: Callable[..., Any], dtype: torch.dtype, **options: Any
) -> dict[str, Peer]:
    """A CPU peer in the inputs' dtype and upcast to fp32: which is faster depends on the processor."""
    return {
        f"{name}-{SHORT_NAMES[compute]}": partial(prepare, compute=compute, **options)
        for compute in (dtype, torch.float32)
    }


def onednn_weight(weight: Tensor, rows: int) -> Tensor:
    """In fp32, and in the layout that `onednn_linear` would otherwise make on each call of so many rows."""
    if not torch.backends.mkldnn.is_available():
        raise Unsupported("this PyTorch has no oneDNN")
    return torch.ops.mkldnn._reorder_linear_weight(weight.float(), rows)


@cache
def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compiled for fixed sizes, except along the axes marked by `varying`."""
    torch._dynamo.config.recompile_limit = 64  # the wide cases have many model shapes
    return torch.compile(function, dynamic=False, fullgraph=True, options=options)


def varying(tensor: Tensor, *axes: int) -> Tensor:
    """An alias whose size along these axes may change without another compilation."""
    alias = tensor.detach()
    for axis in axes:
        if alias.shape[axis] > 1:
            torch._dynamo.mark_dynamic(alias, axis)
    return alias


def flashinfer(module: str = "flashinfer") -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise Unsupported(f"FlashInfer is not usable: {error}") from None


def flashinfer_wrapper(wrapper: Callable[..., Any], backend: str, like: Tensor) -> Any:
    require_half(like)
    if backend == "fa3" and torch.cuda.get_device_capability(like.device)[0] != 9:
        raise Unsupported("needs a Hopper GPU")
    return wrapper(_workspace(like.device), backend=backend)


@cache
def _workspace(device: torch.device) -> Tensor:
    return torch.zeros(512 << 20, dtype=torch.uint8, device=device)


def require_half(tensor: Tensor) -> None:
    if tensor.dtype == torch.float32:
        raise Unsupported("takes no fp32 inputs")
