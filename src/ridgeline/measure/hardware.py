"""Chooses a device, describes it and measures its limits."""

import os
import platform
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Protocol

import torch

from .gpu_timer import GpuTimer
from .problem import Call, Unsupported
from .results import Limits
from .timer import CpuTimer, Timer

PACKAGES = ("ridgeline", "triton", "numba", "flashinfer-python")


def select_device(name: str | None) -> torch.device:
    """The named device, made current; by default the GPU if there is one."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    choices = ["cpu", *(["cuda", *gpus] if gpus else [])]
    if name not in choices:
        raise ValueError(f"no device {name!r}; this machine has {', '.join(choices)}")
    if name in gpus:
        torch.cuda.set_device(name)
    return torch.device("cpu") if name == "cpu" else torch.device("cuda", torch.cuda.current_device())


def lacks_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """PyTorch gives its fp32 products to MKL, which on AMD processors is far from the hardware's rate."""
    if not torch.backends.mkldnn.is_available():
        raise Unsupported("this PyTorch has no oneDNN")
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def timer_for(device: torch.device) -> Timer:
    return GpuTimer(device) if device.type == "cuda" else CpuTimer()


def describe(device: torch.device, timer: Timer) -> dict[str, str]:
    return {
        "device": device.type,
        "hardware": hardware_name(device),
        "timer": timer.description,
        "versions": ", ".join(f"{name} {version}" for name, version in library_versions(device).items()),
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        **(load_warning() if device.type == "cpu" else {}),
    }


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs)"
    return f"{cpu_name()} ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"


def library_versions(device: torch.device, *only: str) -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if device.type == "cuda":
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {name: version for name, version in versions.items() if name in only or not only}


def load_warning() -> dict[str, str]:
    load = os.getloadavg()[0] if hasattr(os, "getloadavg") else 0.0
    if load < max((os.cpu_count() or 1) / 2, 1.5):
        return {}
    return {"warning": f"the load average is {load:.1f}; if other work is running, these times will mislead"}


def cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Counted(Protocol):
    """Work whose size is known. `problem.Case` describes each field."""

    @property
    def flops(self) -> int: ...
    @property
    def bytes(self) -> int: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def matrix_dtype(self) -> torch.dtype: ...


class Roofline:
    """The least time that a case could take. Each rate is measured when a case first needs it."""

    def __init__(self, device: torch.device, timer: Timer, *, brief: bool = False) -> None:
        """A `brief` one measures a CPU on smaller operands, in a fraction of a second."""
        self.device, self.timer = device, timer
        if device.type == "cuda":
            self._copy_elements, self._matrix_sizes = 2**28, [2048, 4096, 8192]
        elif brief:
            self._copy_elements, self._matrix_sizes = 2**24, [256, 768]
        else:
            self._copy_elements, self._matrix_sizes = 2**27, [256, 1024, 2048]
        self.limits = Limits()

    def memory_us(self, case: Counted) -> float:
        if not self.limits.bytes_per_s:
            source = torch.ones(self._copy_elements, device=self.device)
            target = torch.empty_like(source)
            copies: list[Call] = [partial(target.copy_, source), partial(torch.neg, source, out=target)]
            self.limits.bytes_per_s = 2 * source.nbytes / self._best_seconds(copies)
        return case.bytes / self.limits.bytes_per_s * 1e6

    def compute_us(self, case: Counted) -> float:
        dtypes = [case.matrix_dtype]
        if self.device.type == "cpu":
            # Narrow operands can always be widened, and FP8 values fit any 16-bit float.
            dtypes = [torch.float32, case.dtype, *[torch.bfloat16] * (case.matrix_dtype.itemsize == 1)]
        elif case.matrix_dtype.itemsize == 1 and lacks_fp8(self.device):
            dtypes = [case.dtype]
        return case.flops / max(map(self._matrix_rate, dtypes)) * 1e6

    def _matrix_rate(self, dtype: torch.dtype) -> float:
        rates, name = self.limits.flops_per_s, dtype_name(dtype)
        if name not in rates:
            for size in self._matrix_sizes:
                seconds = self._best_seconds(self._products(size, dtype))
                rates[name] = max(rates.get(name, 0), 2 * size**3 / seconds)
                if seconds > (0.002 if self.device.type == "cuda" else 0.05):
                    break  # the next size is 8 times slower or more, and no nearer the peak
        return rates[name]

    def _products(self, size: int, dtype: torch.dtype) -> list[Call]:
        generator = torch.Generator(self.device).manual_seed(0)
        # Random values, since a GPU multiplies zeros faster.
        a, b = torch.randn(2, size, size, device=self.device, generator=generator).to(dtype)
        if dtype.itemsize > 1:
            plain = partial(torch.mm, a, b.T, out=torch.empty_like(a))
            return [plain, partial(onednn_linear, a, b)] if a.is_cpu and dtype == torch.float32 else [plain]
        one = torch.ones((), device=self.device)
        return [partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)]

    def _best_seconds(self, calls: list[Call]) -> float:
        timings = self.timer.measure(dict(enumerate(calls)))
        samples = [sample for timing in timings.values() for sample in timing.samples_us]
        if not samples:
            raise RuntimeError(f"could not measure the device's limit: {timings[0].reason}")
        return min(samples) / 1e6
