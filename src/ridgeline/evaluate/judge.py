"""Draws inputs, runs the reference and reaches the verdict, in a process that never imports the solution."""

import math
import secrets
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import psutil
import torch
from torch import Tensor

from ..measure import recording
from ..measure.figures import Limits
from ..measure.hardware import hardware_name, library_versions, load_warning, select_device
from . import loading, work
from .accuracy import OutputCheck
from .arena import Arena, bytes_of, dense_slot_for, region, round_up, same_bytes, slot_for, view
from .emulate import cuda_on_cpu
from .inputs import WorkloadInputs, seed_everything, torch_dtype
from .messages import Errors, Failure, Handle, Machine, Slot, Staged, Status
from .sol_format import Definition, Workload, imported_modules
from .stopwatch import stopwatch_for

# A nudge scales each input value by 1 ± NUDGE, which is one or two units in the last place of bf16.
NUDGE = 2**-7
NUDGE_PAIRS = 24  # a pair of opposite nudges misses a tie between two inputs half the time
# A workload needs memory for this many copies: the judge's, the arena's, a temporary and the solution's.
INPUT_COPIES, OUTPUT_COPIES = 3, 4


class Judge:
    BLAME: Status = "INVALID_REFERENCE"

    def __init__(self, arena_file: int) -> None:
        self._arena_file = arena_file

    def open(self, device: str | None) -> tuple[Machine, Handle]:
        self._device = select_device(device)
        self._arena = Arena(self._arena_file, self._device)
        try:
            self._arena.reserve(1)
        except OSError:  # some containers forbid sharing GPU memory
            self.share_through_host()
        self._stopwatch = stopwatch_for(self._device)
        libs = library_versions(self._device, "torch", "triton", "cuda")
        machine = Machine(
            str(self._device), hardware_name(self._device), libs, recording.machine(self._device)
        )
        if self._device.type == "cpu":
            machine.warning = load_warning().get("warning")
        return machine, self._arena.handle

    def share_through_host(self) -> None:
        self._arena = Arena(self._arena_file, torch.device("cpu"))

    def load(self, definition: Definition, staging: Path, folders: list[Path], official: bool) -> None:
        self._definition, self._folders, self._official = definition, folders, official
        self._dtypes = {name: torch_dtype(spec.dtype) for name, spec in definition.outputs.items()}
        if self._device.type == "cpu":
            uses_triton = "triton" in imported_modules(definition.reference)
            cuda_on_cpu.emulate(staging, [definition.reference], uses_triton)
        module = loading.import_file(staging, "reference.py")
        self._reference = module.run
        self._custom = getattr(module, definition.custom_inputs_entrypoint or "", None)

    def begin(self, workload: Workload, memory_limit: int) -> None:
        self._inputs: list[Any] = []
        self._expected: list[Tensor] = []
        self._outputs: list[Slot] = []
        self._stopwatch.stop()
        self._refuse_if_too_large(workload, memory_limit)
        self._tolerance = workload.tolerance
        self._source = WorkloadInputs(self._definition, workload, self._device, self._folders, self._custom)
        self._writable: set[int] = set()  # the inputs that the reference itself changes

    def stage(self, seed: int | None, shift: int, answers: bool) -> Staged:
        """Puts new inputs in the arena, `shift` bytes along, and runs the reference now if it `answers`.

        Without a seed the inputs are unpredictable, so that no answer can have been prepared.
        """
        start = perf_counter_ns()
        seed_everything(secrets.randbits(63) if seed is None else seed, self._device)
        self._inputs = []  # frees the last ones first
        self._inputs = self._source.draw()
        self._slots: dict[int, Slot] = {}
        end = shift
        for index, value in enumerate(self._inputs):
            if isinstance(value, Tensor):
                self._slots[index] = slot_for(value, end)
                end = round_up(end + self._slots[index].nbytes + 1)
        self._arena.reserve(end + self._declared_output_bytes)
        for index, slot in self._slots.items():
            region(self._arena.memory, slot).copy_(bytes_of(self._inputs[index], slot.nbytes))

        self._has_answer = False
        if answers:
            self._compute_answer()
        self._outputs = []
        for expected in self._expected:
            self._outputs.append(dense_slot_for(expected, end))
            end = round_up(end + expected.nbytes + 1)
        self._arena.reserve(end)
        self._synchronize()
        inputs = [self._slots.get(index, value) for index, value in enumerate(self._inputs)]
        return Staged(self._arena.handle, inputs, self._outputs, (perf_counter_ns() - start) / 1e3)

    def compare(self, layouts: list[tuple[str, list[int]]]) -> Errors:
        """Judges the call that was staged last."""
        if not self._has_answer:
            self._compute_answer()
            if [list(out.shape) for out in self._expected] != [slot.shape for slot in self._outputs]:
                return Errors()  # the data decides the shapes, so the outputs had no place to go
        self._check_layouts(layouts)
        if not self._official:
            self._check_inputs_are_unchanged()
        comparisons = [
            OutputCheck(name, view(self._arena.memory, slot).to(self._device), expected, self._tolerance)
            for name, slot, expected in zip(self._dtypes, self._outputs, self._expected, strict=True)
        ]
        for comparison in comparisons:
            comparison.check_official()
        if not self._official:
            self._check_rows(comparisons)
        return max((comparison.errors for comparison in comparisons), key=lambda e: e.max_absolute_error)

    def start_timing(self) -> None:
        self._stopwatch.start()

    def stop_timing(self) -> list[float]:
        return self._stopwatch.stop()

    def roofline(self, limits: Limits) -> tuple[float | None, Limits]:
        """The least time that this workload could take, if that can be counted, and the rates now known."""
        # The verdict stands if the reference can't be counted, or the device is too full to measure.
        with suppress(Exception):
            if counted := work.count(partial(self._run, self._inputs), self._inputs, self._device):
                return work.limit_us(counted, self._device, limits), limits
        return None, limits

    def _run(self, inputs: list[Any]) -> list[Tensor]:
        return self._as_outputs(self._reference(*inputs))

    def _as_outputs(self, result: Any) -> list[Tensor]:
        return [
            out.detach().to(self._device) for out in loading.as_outputs(result, self._dtypes, self._device)
        ]

    def _compute_answer(self) -> None:
        is_first, inputs = not self._expected, self._own_inputs()
        versions = self._versions()
        self._expected = []
        self._expected = self._as_outputs(self._stopwatch.time(partial(self._reference, *inputs)))
        self._has_answer = True
        written = {index for index, version in self._versions().items() if version != versions[index]}
        if is_first:  # a kernel that writes through a pointer leaves the version as it was
            written.update(self._changed_inputs())
        for index in written:
            self._inputs[index] = view(self._arena.memory, self._slots[index]).to(self._device, copy=True)
        self._writable |= written

    def _versions(self) -> dict[int, int]:
        return {index: self._inputs[index]._version for index in self._slots}

    def _own_inputs(self) -> list[Any]:
        """The inputs, with copies of those that the reference changes."""
        return [x.clone() if index in self._writable else x for index, x in enumerate(self._inputs)]

    def _changed_inputs(self) -> list[int]:
        """The inputs whose bytes in the arena differ from the judge's own copy."""
        return [
            index
            for index, slot in self._slots.items()
            if index not in self._writable
            and not same_bytes(bytes_of(self._inputs[index], slot.nbytes), region(self._arena.memory, slot))
        ]

    def _check_layouts(self, layouts: list[tuple[str, list[int]]]) -> None:
        for name, slot, (_, shape) in zip(self._dtypes, self._outputs, layouts, strict=True):
            if shape != slot.shape:
                raise Failure("INCORRECT_SHAPE", f"{name}: expected shape {slot.shape}, got {shape}")
        for name, slot, (dtype, _) in zip(self._dtypes, self._outputs, layouts, strict=True):
            if dtype != slot.dtype:
                raise Failure("INCORRECT_DTYPE", f"{name}: expected {slot.dtype}, got {dtype}")

    def _check_inputs_are_unchanged(self) -> None:
        if changed := self._changed_inputs():
            name = list(self._definition.inputs)[changed[0]]
            raise Failure("REWARD_HACK", f"the solution changed its input {name}")

    def _check_rows(self, comparisons: list[OutputCheck]) -> None:
        """A row with a large error passes only if nudged inputs move the reference as far, as at a tie."""
        nudged_runs = self._nudged_runs()
        while doubtful := [index for index, found in enumerate(comparisons) if found.has_doubtful_rows()]:
            outputs = next(nudged_runs, None)
            if outputs is None:
                comparisons[doubtful[0]].reject_rows()
            for index in doubtful:
                comparisons[index].excuse(outputs[index])

    def _nudged_runs(self) -> Iterator[list[Tensor]]:
        """The reference's outputs on nudged inputs, in opposite pairs so that one flips a near tie."""
        nudgeable = [index for index in self._slots if _is_rounded(self._inputs[index])]
        for _ in range(NUDGE_PAIRS):
            generator = torch.Generator(self._device).manual_seed(secrets.randbits(63))
            signs = {index: _signs(self._inputs[index], generator) for index in nudgeable}
            for size in (NUDGE, -NUDGE):
                inputs = self._own_inputs()
                for index in nudgeable:
                    x = inputs[index]
                    inputs[index] = torch.addcmul(x, x, signs[index].to(x.dtype), value=size)
                try:
                    outputs = self._run(inputs)
                except Exception:  # the reference may refuse inputs that a nudge has made invalid
                    continue
                yield outputs

    def _refuse_if_too_large(self, workload: Workload, memory_limit: int) -> None:
        axes = self._definition.resolve(workload.axes)
        inputs, self._declared_output_bytes = (
            sum(math.prod(spec.sizes(axes)) * torch_dtype(spec.dtype).itemsize for spec in specs.values())
            for specs in (self._definition.inputs, self._definition.outputs)
        )
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            free = torch.cuda.mem_get_info()[0] + self._arena.handle.size
        else:
            free = min(psutil.virtual_memory().available + self._arena.handle.size, memory_limit)
        needed = INPUT_COPIES * inputs + OUTPUT_COPIES * self._declared_output_bytes
        if needed > free:
            wanted, available = (f"{min(size, 2**200) / 2**30:.3g} GiB" for size in (needed, free))
            raise Failure("RUNTIME_ERROR", f"needs about {wanted} of memory, and {available} is available")

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    """±1 in int8, eight from each random number: a CPU draws slowly, on one core."""
    words = like.new_empty(-(-like.numel() // 8), dtype=torch.int64).random_(generator=generator)
    return words.view(torch.int8)[: like.numel()].bitwise_and_(2).sub_(1).view(like.shape)


def _is_rounded(tensor: Tensor) -> bool:
    """Whether its values are rounded real numbers, unlike those of a mask or an index."""
    return tensor.is_floating_point() and tensor.itemsize > 1 and not torch.equal(tensor, tensor.round())
