"""CUDA's math library, which the interpreter lacks, computed by PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.interpreter import TensorHandle, interpreter_semantic

SAME_NAME = (
    "abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor "
    "fmod hypot isinf isnan lgamma log log10 log1p log2 pow rsqrt sin sinh sqrt tan tanh trunc"
)
FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in SAME_NAME.split()},
    "rint": torch.round,
    "nearbyint": torch.round,
    "round": lambda x: (x.double().abs() + 0.5).floor().copysign(x),
    "div_rn": torch.div,
    "rcp_rn": torch.reciprocal,
    "sqrt_rn": torch.sqrt,
    "fast_cosf": torch.cos,
    "fast_dividef": torch.div,
    "fast_expf": torch.exp,
    "fast_logf": torch.log,
    "fast_sinf": torch.sin,
    "fast_tanhf": torch.tanh,
}


def _apply(function: Callable[..., torch.Tensor], *arguments: Any) -> Any:
    operands = [interpreter_semantic.to_tensor(x) for x in arguments]
    if any(x.dtype.is_floating() and x.dtype.primitive_bitwidth < 32 for x in operands):
        raise TypeError(f"libdevice takes fp32 and fp64, got {', '.join(str(x.dtype) for x in operands)}")
    values = [torch.from_numpy(np.array(x.handle.data)) for x in operands]
    result = function(*values)
    dtype = tl.int1 if result.dtype == torch.bool else operands[0].dtype
    data = (result if dtype == tl.int1 else result.to(values[0].dtype)).numpy()
    is_block = any(x.type.is_block() for x in operands)
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)) if is_block else dtype)


def _missing(name: str, *arguments: Any) -> None:
    raise NotImplementedError(f"needs an NVIDIA GPU: the interpreter has no libdevice.{name}")


def install() -> None:
    for name in {*FUNCTIONS, *(name for name in vars(libdevice) if not name.startswith("_"))}:
        function = partial(_apply, FUNCTIONS[name]) if name in FUNCTIONS else partial(_missing, name)
        setattr(libdevice, name, function)
        setattr(tl.extra.cuda.libdevice, name, function)
