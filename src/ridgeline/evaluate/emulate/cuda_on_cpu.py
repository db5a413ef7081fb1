"""Lets code written for CUDA run on a CPU and give CUDA's answers. Each patch lasts for the whole process."""

import os
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .fp4 import FP4, unpack_fp4
from .needs import NeedsError

# What code that asks is told: an H100, but with few multiprocessors, so that persistent kernels loop.
STAND_IN = SimpleNamespace(
    name="Triton interpreter",
    major=9,
    minor=0,
    multi_processor_count=8,
    shared_memory_per_block_optin=232_448,
    warp_size=32,
    L2_cache_size=50 << 20,
    total_memory=80 << 30,
)

_libraries: list[torch.library.Library] = []  # a library's kernels last only as long as it does


def use_cuda_arithmetic() -> None:
    """Replaces kernels in PyTorch's dispatcher, so other ops run at full speed and `torch.compile` works."""
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings(action="ignore"):
        library.impl("topk", _topk, "CPU")
        library.impl("div.Tensor", _divide, "CPU")
        library.impl("div_.Tensor", _divide_in_place, "CPU")
        library.impl("_scaled_mm", _scaled_mm, "CPU")


def _divide(x: Any, divisor: Any) -> Tensor:
    """CUDA multiplies by a scalar's reciprocal, which can differ in the last bit."""
    if isinstance(x, Tensor) and not isinstance(divisor, Tensor) and divisor:
        return x * (1 / divisor)
    return torch.div(x, divisor, rounding_mode=None)


def _divide_in_place(x: Tensor, divisor: Any) -> Tensor:
    if not isinstance(divisor, Tensor) and divisor:
        return x.mul_(1 / divisor)
    return x.div_(divisor, rounding_mode=None)


def _topk(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """Unsorted, CUDA gives those that beat the k-th value in the order of their indices, then its equals."""
    values, indices = _sorted_topk(x, k, dim, largest)
    if sorted or not x.ndim or not values.numel():
        return values, indices
    last = values.narrow(dim, k - 1, 1)
    equal = (x == last) | (x.isnan() & last.isnan())
    better = ((x > last) | x.isnan() if largest else (x < last) | last.isnan()) & ~equal
    rank = (2 * better + equal).to(torch.int8)
    indices = rank.sort(stable=True, dim=dim, descending=True).indices.narrow(dim, 0, k).contiguous()
    return x.gather(dim, indices), indices


def _sorted_topk(x: Tensor, k: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    values, indices = torch.topk(x, k, dim, largest, out=(x.new_empty(0), x.new_empty(0, dtype=torch.int64)))
    return values, indices


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """The CPU's own takes one FP8 scale for a tensor or a row. This adds NVFP4."""
    if a.dtype == b.dtype == FP4 and scale_a.dtype == scale_b.dtype == torch.float8_e4m3fn:
        product = _dequantize_nvfp4(a, scale_a) @ _dequantize_nvfp4(b.T, scale_b).T
        return (product if bias is None else product + bias).to(out_dtype or a.dtype)
    out = a.new_empty(0, dtype=out_dtype)
    try:
        return torch._scaled_mm(
            a, b, scale_a, scale_b, bias, scale_result, out_dtype, use_fast_accum, out=out
        )
    except (RuntimeError, ValueError) as error:
        if "scaling" in str(error):
            raise NeedsError("an NVIDIA GPU for torch._scaled_mm with these scales") from None
        raise


def _dequantize_nvfp4(packed: Tensor, scales: Tensor) -> Tensor:
    """Each 16 values share a scale. cuBLAS keeps them in tiles of 128 rows by 4, stored as [32, 4, 4]."""
    blocks = unpack_fp4(packed).unflatten(1, (-1, 16))
    rows, columns, _ = blocks.shape
    tiles = scales.float().reshape(-(-rows // 128), -(-columns // 4), 32, 4, 4)
    grid = tiles.permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2)
    return (blocks * grid[:rows, :columns, None]).flatten(1)


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.cuda or func is Tensor.pin_memory:
            return args[0]
        if func == _IS_CUDA:
            return True
        if func is Tensor.to:
            args = [_cpu_for_cuda(argument) for argument in args]
        if kwargs and "device" in kwargs:
            kwargs = {**kwargs, "device": _cpu_for_cuda(kwargs["device"])}
        return func(*args, **kwargs or {})


_IS_CUDA = Tensor.is_cuda.__get__  # type: ignore[attr-defined]


def _cpu_for_cuda(value: Any) -> Any:
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


def redirect_devices() -> None:
    """Makes "cuda" mean the CPU. It costs microseconds an op, so it is only for code that names CUDA."""
    _OnCpu().__enter__()
    answers = {
        "synchronize": None,
        "set_device": None,
        "current_device": 0,
        "get_device_properties": STAND_IN,
        "get_device_name": STAND_IN.name,
        "get_device_capability": (STAND_IN.major, STAND_IN.minor),
        "is_current_stream_capturing": False,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    torch.cuda.device = _NoDeviceSwitch  # type: ignore[assignment, misc]


class _NoDeviceSwitch(nullcontext[Any]):
    pass


def interpret_triton(folder: Path) -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    import triton
    from triton.backends.compiler import GPUTarget

    from . import interpreter

    def refuse(*arguments: Any) -> NoReturn:
        raise NeedsError("an NVIDIA GPU: Triton's interpreter can't run Gluon or compiled kernels")

    interpreter.install()
    facts = {"multiprocessor_count": STAND_IN.multi_processor_count, "warpSize": STAND_IN.warp_size}
    facts |= {"max_shared_mem": STAND_IN.shared_memory_per_block_optin, "max_num_regs": 65536}
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=refuse,
        get_current_target=lambda: GPUTarget("cuda", STAND_IN.major * 10, STAND_IN.warp_size),
        get_active_torch_device=lambda: torch.device("cpu"),
        utils=SimpleNamespace(get_device_properties=lambda device: facts),
    )
    triton.runtime.driver.set_active(driver)
    # A kernel's wrapper often refuses to launch without a GPU. PyTorch itself must still see none.
    torch.cuda.is_available = lambda: sys._getframe(1).f_code.co_filename.startswith(str(folder))


def emulate(folder: Path, sources: list[str], interprets: bool) -> None:
    """For the code in `folder`, whose text is `sources`."""
    use_cuda_arithmetic()
    if interprets:
        interpret_triton(folder)
    if any("cuda" in source for source in sources):
        redirect_devices()
