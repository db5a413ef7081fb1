"""Compiles kernels through their real launch path for a GPU that isn't there, and reads the machine code."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from ridgeline.backends.gpu import device, tables
from ridgeline.ops import dispatch

GPUS = {
    80: device.Gpu("NVIDIA A100-SXM4-80GB", 80, 108, 166912),
    89: device.Gpu("NVIDIA L40S", 89, 142, 101376),
    90: device.Gpu("NVIDIA H100 80GB HBM3", 90, 132, 232448),
    100: device.Gpu("NVIDIA B200", 100, 148, 232448),
    120: device.Gpu("NVIDIA GeForce RTX 5090", 120, 170, 101376),
}


@dataclass
class Kernel:
    compiled: object
    config: tuple | None  # what the op chose

    @property
    def name(self):
        return self.compiled.name

    @property
    def shared_memory(self):
        return self.compiled.metadata.shared

    def _inspect(self, tool, *flags):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.compiled.asm["cubin"])
            file.flush()
            return subprocess.run(
                [tool.path, *flags, file.name], capture_output=True, text=True, check=True
            ).stdout

    @cached_property
    def sass(self):
        return self._inspect(triton.knobs.nvidia.nvdisasm, "-c")

    @cached_property
    def registers(self):
        return int(re.search(r"REG:(\d+)", self._inspect(triton.knobs.nvidia.cuobjdump, "-res-usage"))[1])

    @property
    def spills(self):
        return len(re.findall(r"\b(?:STL|LDL)\b", self.sass))

    @property
    def loops(self):
        """The text between each backward branch and its target."""
        labels = {label[1]: label.start() for label in re.finditer(r"^(\.L_x_\d+):", self.sass, re.MULTILINE)}
        branches = re.finditer(r"\bBRA\b[^;]*`\((\.L_x_\d+)\)", self.sass)
        return [self.sass[labels[b[1]] : b.end()] for b in branches if labels[b[1]] < b.start()]


class _Driver:
    def __init__(self, gpu, slot):
        self.gpu, self.slot, self.utils = gpu, slot, self

    def get_current_device(self):
        return self.slot  # Triton keeps one cache for each device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.gpu.capability, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": self.gpu.shared_memory}

    def load_binary(self, *args):
        return 1, 1, 0, 0, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, src, metadata):
        return lambda *args: None


@contextmanager
def compiling_for(gpu):
    """Sends ops on CPU tensors to the compiler, and yields the list of kernels that they launch."""
    launched, configs = [], [None]
    run = triton.JITFunction.run

    def note(choice):
        configs.append(choice.config)
        return choice.config

    def run_and_record(*args, **kwargs):
        launched.append(Kernel(run(*args, **kwargs), configs[-1]))
        return launched[-1].compiled

    with (
        _standing_in(gpu),
        tables.intercept(note),
        mock.patch.object(triton.JITFunction, "run", run_and_record),
    ):
        yield launched


class Launch(NamedTuple):
    variant: tuple  # the kernel, the device and all that Triton specialised it on
    grid: tuple
    arguments: tuple
    stream: int | None = None


@contextmanager
def recording_launches(gpu):
    """Yields the list of launches that the ops make, and compiles nothing."""
    launches, variants, run = [], [], triton.JITFunction.run

    def skip(key, fn, compile, **_):
        variants.append((fn.jit_function, compile["device"], key))
        return True

    @dataclass
    class Compiled:
        variant: tuple

        def __getitem__(self, grid):
            return lambda *args, stream=None: launches.append(Launch(self.variant, grid, args, stream))

    def specialize(kernel, *args, grid, warmup, **options):
        run(kernel, *args, grid=grid, warmup=True, **options)
        compiled = Compiled(variants[-1])
        return compiled if warmup else compiled[grid](*args)

    with (
        _standing_in(gpu, slot=0),
        triton.knobs.runtime.scope(),
        mock.patch.object(triton.JITFunction, "run", specialize),
    ):
        triton.knobs.runtime.jit_cache_hook = skip
        yield launches


@contextmanager
def _standing_in(gpu, slot=None):
    tables.forget()  # and so the plans, which hold another driver's kernels
    triton.runtime.driver.set_active(_Driver(gpu, gpu.capability if slot is None else slot))
    with (
        mock.patch.dict(dispatch.BACKENDS, cpu="gpu"),
        mock.patch.object(device, "describe", return_value=gpu),
    ):
        yield
