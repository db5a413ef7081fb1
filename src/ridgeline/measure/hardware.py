"""Chooses a device and describes it."""

import os
import platform
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import torch

from .gpu_timer import GpuTimer
from .timer import CpuTimer, Timer, Unsupported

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
