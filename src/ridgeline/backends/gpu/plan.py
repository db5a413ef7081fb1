"""Works out a call's launches once, and repeats them for later calls that differ only in addresses.

The code that plans, and Triton when it specialises, get nothing but the key that the plan is kept under. So
no plan depends on anything that could differ when it is used again.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from . import device, tables
from .operand import ALIGNMENT, Operand

MOST_LAYOUTS = 1024
WORKSPACE_ALIGNMENT = 256


def planned(build: Callable[..., None]) -> Callable[..., Callable[..., None]]:
    """Turns `build(plan, ...)`, which takes an `Operand` for each tensor, into a function on the tensors.

    That returns `repeat(*tensors)`, for calls with the same shapes, strides, dtypes, device and options.
    """
    signature = inspect.signature(build)

    def call(*arguments: Any, **named: Any) -> Callable[..., None]:
        if named:
            arguments = signature.bind(None, *arguments, **named).args[1:]
        tensors: list[Tensor] = []
        repeat = _prepare(build, _describe(arguments, tensors))
        repeat(*tensors)
        return repeat

    return call


def _describe(arguments: Sequence[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
    layout = []
    for item in arguments:
        if isinstance(item, Tensor):
            tensors.append(item)
            item = (Operand, item.get_device(), item.shape, item.stride(), item.dtype)
        elif type(item) is tuple or type(item) is list:
            item = _describe(item, tensors)
        layout.append(item)
    return tuple(layout)


@functools.lru_cache(maxsize=MOST_LAYOUTS)
def _prepare(build: Callable[..., None], layout: tuple[Any, ...]) -> Callable[..., None]:
    plans: dict[Any, Plan] = {}

    def repeat(*given: Tensor | None) -> None:
        tensors = [tensor for tensor in given if tensor is not None]
        addresses = list(map(Tensor.data_ptr, tensors))
        misalignments = tuple(a % ALIGNMENT for a in addresses) if math.gcd(*addresses) % ALIGNMENT else ()
        gpu, revision = device.describe(tensors[0].device), tables.revision()
        plan = plans.get((gpu, revision, misalignments))
        if plan is None:
            plan = _make_plan(build, layout, gpu, misalignments)
            if revision is not None:
                plans[gpu, revision, misalignments] = plan
        plan.run(tensors, addresses)

    return repeat


def _make_plan(
    build: Callable[..., None], layout: tuple[Any, ...], gpu: device.Gpu, misalignments: tuple[int, ...]
) -> "Plan":
    devices: list[int] = []
    arguments = _as_operands(layout, misalignments, devices)
    if len(set(devices)) > 1:
        # Triton checks this for tensors, but not for the bare addresses that it gets here.
        names = sorted({"cpu" if index < 0 else f"cuda:{index}" for index in devices})
        raise ValueError(f"expected all tensors on one device, got {' and '.join(names)}")
    plan = Plan(gpu, devices[0], len(devices))
    build(plan, *arguments)
    return plan


def _as_operands(item: Any, misalignments: tuple[int, ...], devices: list[int]) -> Any:
    if type(item) is not tuple:
        return item
    if not item or item[0] is not Operand:
        return tuple([_as_operands(inner, misalignments, devices) for inner in item])
    _, index, shape, strides, dtype = item
    slot = len(devices)
    devices.append(index)
    return Operand(slot, shape, strides, dtype, misalignments[slot] if misalignments else 0)


class Plan:
    """The workspaces and launches of one call. Once built it never changes, so threads may share it."""

    def __init__(self, gpu: device.Gpu, device_index: int, tensor_count: int) -> None:
        self.gpu, self._device_index, self._tensor_count = gpu, device_index, tensor_count
        self._workspaces: list[Operand] = []
        self._offsets: list[int] = []
        self._bytes = 0
        self._launches: list[_Launch] = []
        self._takes_tensors = takes_tensors()

    def workspace(self, dtype: torch.dtype, *shape: int, row_stride: int | None = None) -> Operand:
        """Uninitialised memory for this call alone, contiguous but for the rows' padding."""
        strides, size = [1], row_stride or shape[-1]
        for extent in reversed(shape[:-1]):
            strides.insert(0, size)
            size *= extent
        operand = Operand(self._tensor_count + len(self._workspaces), shape, tuple(strides), dtype)
        self._workspaces.append(operand)
        self._offsets.append(self._bytes)
        self._bytes += size * dtype.itemsize + -size * dtype.itemsize % WORKSPACE_ALIGNMENT
        return operand

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        """An operand may be an argument, the first item of a tuple, or a descriptor's base."""
        grid = (*grid, 1, 1)[:3]
        options["enable_fp_fusion"] = True  # newer Tritons fuse only when asked
        if self._takes_tensors:
            start = functools.partial(_specialize_and_start, kernel[grid], options)
        else:
            start = kernel.warmup(*arguments, grid=grid, **options)[grid]
        self._launches.append(_Launch(start, arguments))

    def run(self, tensors: list[Tensor], pointers: list[Any]) -> None:
        first, stream = tensors[0], None
        if self._takes_tensors:
            spaces = (first.new_empty_strided(w.shape, w.strides, dtype=w.dtype) for w in self._workspaces)
            pointers = [*tensors, *spaces]
        else:
            stream = triton.runtime.driver.active.get_current_stream(self._device_index)
            if self._offsets:
                workspace = first.new_empty(self._bytes, dtype=torch.uint8)  # held until all is launched
                start = workspace.data_ptr()
                pointers += [start + offset for offset in self._offsets]
        for launch in self._launches:
            launch.start(*launch.fill(pointers), stream=stream)


def takes_tensors() -> bool:
    """The interpreter has no compiled kernel to keep, and its guard needs each tensor's bounds."""
    return triton.knobs.runtime.interpret


def _specialize_and_start(start: Any, options: dict[str, Any], *arguments: Any, stream: None) -> None:
    start(*arguments, **options)


class _Address(int):
    """All that a launch reads of a descriptor's base."""

    data_ptr = int.__int__


class _Launch:
    """A kernel's arguments, with gaps for the pointers."""

    def __init__(self, start: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self.start, self._arguments = start, list(arguments)
        self._bare, self._in_tuples, self._in_descriptors = [], [], []
        for position, argument in enumerate(arguments):
            if type(argument) is Operand:
                self._bare.append((position, argument.slot))
            elif type(argument) is tuple:
                self._in_tuples.append((position, argument[0].slot, argument[1:]))
            elif hasattr(argument, "base"):
                self._in_descriptors.append((position, argument.base.slot, type(argument), vars(argument)))

    def fill(self, pointers: Sequence[Any]) -> list[Any]:
        arguments = self._arguments.copy()
        for position, slot in self._bare:
            arguments[position] = pointers[slot]
        for position, slot, others in self._in_tuples:
            arguments[position] = (pointers[slot],) + others  # noqa: RUF005 - faster than unpacking
        for position, slot, kind, fields in self._in_descriptors:
            base = pointers[slot]
            # Its constructor's checks take longer than a launch, and have passed on this layout.
            arguments[position] = descriptor = object.__new__(kind)
            descriptor.__dict__.update(fields, base=_Address(base) if type(base) is int else base)
        return arguments
