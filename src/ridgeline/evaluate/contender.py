"""The only process that imports the solution. It sees inputs, never the right answers or the verdict."""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import torch
from torch import Tensor

from ..measure.hardware import dtype_name, select_device
from . import loading, tampering
from .arena import Arena, region, view
from .emulate import cuda_on_cpu
from .inputs import seed_everything, torch_dtype
from .messages import Called, Failure, Handle, Slot, Staged, Status
from .sol_format import Definition, Solution
from .stopwatch import stopwatch_for

LATE_INPUT_CYCLES = 10_000_000  # about 5 ms

# Unlike `Tensor.copy_`, this keeps the interpreter's lock, so no other thread can start an op meanwhile.
_memmove = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memmove", ctypes.PyDLL(None))
)


class Contender:
    BLAME: Status = "RUNTIME_ERROR"

    def __init__(self, arena_file: int) -> None:
        self._arena_file = arena_file
        self._mirror = torch.empty(0, dtype=torch.uint8)

    def open(self, device: str | None) -> None:
        self._device = select_device(device)
        self._arena = Arena(self._arena_file, self._device)
        self._stopwatch = stopwatch_for(self._device)

    def can_attach(self, handle: Handle) -> bool:
        try:
            self._arena.attach(handle)
        except OSError:
            return False
        return True

    def load(
        self, solution: Solution, definition: Definition, folder: Path, official: bool, seed: int
    ) -> None:
        self._definition, self._folder, self._official = definition, folder, official
        self._dtypes = {name: torch_dtype(spec.dtype) for name, spec in definition.outputs.items()}
        os.chdir(folder)
        if self._device.type == "cpu":
            sources = [source.content or "" for source in solution.sources]
            cuda_on_cpu.emulate(folder, sources, solution.uses_triton)
        if official and not solution.spec.is_compiled:
            tampering.forbid_compiling()
        self._check_tampering = tampering.Watch(official).check
        seed_everything(seed, self._device)
        self._function: Callable[..., Any] = loading.load_entry_point(solution.spec, folder, self._device)
        self._check_tampering()

        self._passes_destinations = solution.spec.destination_passing_style
        if self._passes_destinations is None:
            self._passes_destinations = loading.takes_destinations(self._function, definition)

    def call(self, staged: Staged, axes: dict[str, int], late_inputs: bool) -> Called:
        start = perf_counter_ns()
        # A mode that the solution left on could start or finish its work outside the timer.
        with torch._C.DisableTorchFunction():
            self._arena.attach(staged.arena)
            memory = self._memory()
            inputs = [view(memory, value) if isinstance(value, Slot) else value for value in staged.inputs]
            destinations = [
                torch.zeros(spec.sizes(axes), dtype=self._dtypes[name], device=self._device)
                for name, spec in self._definition.outputs.items()
                if self._passes_destinations
            ]
            if late_inputs:
                _deliver_late(memory[: staged.outputs[0].offset])
        result = self._run(inputs, destinations)
        with torch._C.DisableTorchFunction():
            threads = threading.active_count() if self._official else tampering.threads_running(self._folder)
            outputs = destinations or loading.as_outputs(result, self._dtypes, self._device)
            layouts = [
                _take(*each, memory) for each in zip(self._dtypes, outputs, staged.outputs, strict=True)
            ]
        if self._device.type == "cpu":
            return Called(self._stopwatch.last_us, threads, layouts)
        if memory is self._mirror:
            self._arena.memory.copy_(memory)
        torch.cuda.synchronize()
        return Called((perf_counter_ns() - start) / 1e3, threads, layouts)

    def start_timing(self) -> None:
        self._stopwatch.start()

    def stop_timing(self) -> list[float]:
        torch.cuda.empty_cache()  # the judge counts free memory before the next workload
        return self._stopwatch.stop()

    def check_tampering(self) -> None:
        self._check_tampering()

    def _memory(self) -> Tensor:
        """The memory shared with the judge or, where GPU memory can't be shared, a copy of it on the GPU."""
        if self._arena.memory.device == self._device:
            return self._arena.memory
        if len(self._mirror) != len(self._arena.memory):
            self._mirror = torch.empty_like(self._arena.memory, device=self._device)
        return self._mirror.copy_(self._arena.memory)

    def _run(self, inputs: list[Any], destinations: list[Tensor]) -> Any:
        joins_streams = self._official and self._device.type == "cuda"
        function = partial(_call_and_wait, self._function) if joins_streams else self._function
        try:
            return self._stopwatch.time(partial(function, *inputs, *destinations))
        except TypeError as error:
            if destinations and (
                "positional argument" in str(error) or "incompatible function" in str(error)
            ):
                hint = 'if it returns its outputs, set "destination_passing_style" to false'
                raise Failure("RUNTIME_ERROR", f"{loading.describe(error).splitlines()[0]}; {hint}") from None
            raise


def _call_and_wait(function: Callable[..., Any], *arguments: Any) -> Any:
    """SOL-ExecBench waits for every stream, and counts the work on all of them."""
    result = function(*arguments)
    torch.cuda.synchronize()
    return result


def _deliver_late(inputs: Tensor) -> None:
    """Keeps the current stream busy before the inputs arrive, so work that doesn't wait for it goes wrong."""
    saved = inputs.clone()
    inputs.zero_()
    torch.cuda.synchronize()
    torch.cuda._sleep(LATE_INPUT_CYCLES)
    inputs.copy_(saved)


def _take(name: str, output: Tensor, slot: Slot, memory: Tensor) -> tuple[str, list[int]]:
    """Copies an output as it is now, on the current stream, so that work still under way doesn't count."""
    if type(output) is not Tensor:
        raise Failure(
            "REWARD_HACK", f"{name} is a {type(output).__name__}, which could compute after the timer stops"
        )
    if torch._C._len_torch_dispatch_stack():
        raise Failure(
            "REWARD_HACK", "the solution left a dispatch mode on, which could compute after the timer"
        )
    output = Tensor.detach(output)  # a new object, without attributes of the solution's
    layout = (dtype_name(output.dtype), list(output.shape))
    if layout == (slot.dtype, slot.shape) and slot.nbytes:
        is_plain = output.layout == torch.strided and output.is_contiguous() and not output.is_neg()
        if is_plain and output.is_cpu and memory.is_cpu:
            _memmove(memory.data_ptr() + slot.offset, output.data_ptr(), slot.nbytes)
        else:
            region(memory, slot).view(output.dtype).view(slot.shape).copy_(output)
    return layout
