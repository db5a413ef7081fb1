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
        self._launches: list[tuple[Callable[..., Any], Any]] = []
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

    def launch(self, kernel: Any, grid: tuple[int, ...], **named: Any) -> None:
        """Takes the kernel's arguments and Triton's options, by name.

        An operand may be an argument, an item of a tuple at any depth, or a descriptor's base.
        """
        grid = (*grid, 1, 1)[:3]
        arguments = [named.pop(name) for name in kernel.arg_names]
        options = named | {"enable_fp_fusion": True}  # newer Tritons fuse only when asked
        if self._takes_tensors:
            start = functools.partial(_specialize_and_start, kernel[grid], options)
        else:
            start = kernel.warmup(*arguments, grid=grid, **options)[grid]
        self._launches.append((start, _make_filler(arguments, keep_names=self._takes_tensors)))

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
        for launch, fill in self._launches:
            launch(*fill(pointers), stream=stream)


def takes_tensors() -> bool:
    """The interpreter has no compiled kernel to keep, and its guard needs each tensor's bounds."""
    return triton.knobs.runtime.interpret


def _specialize_and_start(start: Any, options: dict[str, Any], *arguments: Any, stream: None) -> None:
    start(*arguments, **options)


class _Address(int):
    """All that a launch reads of a descriptor's base."""

    data_ptr = int.__int__


def _make_filler(arguments: Sequence[Any], keep_names: bool) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Returns a function that gives the arguments with a call's pointers in place of the operands.

    It is one generated expression, such as `((pointers[0], kept_0, kept_1), kept_2)`, because a loop over the
    arguments would take longer than the launch. A compiled kernel doesn't need its tuples' field names.
    """
    kept: dict[str, Any] = {}

    def keep(value: Any) -> str:
        kept[name := f"kept_{len(kept)}"] = value
        return name

    def spell(item: Any) -> str:
        if type(item) is Operand:
            return f"pointers[{item.slot}]"
        if type(getattr(item, "base", None)) is Operand:
            return f"{keep(_descriptor_filler(item))}(pointers)"
        if isinstance(item, tuple) and "pointers" in (items := ", ".join(map(spell, item))):
            is_named = keep_names and type(item) is not tuple
            return f"{keep(type(item))}({items})" if is_named else f"({items},)"
        return keep(item)

    return eval(f"lambda pointers: {spell(tuple(arguments))}", kept)


def _descriptor_filler(template: Any) -> Callable[[Sequence[Any]], Any]:
    kind, fields, slot = type(template), vars(template), template.base.slot

    def fill_base(pointers: Sequence[Any]) -> Any:
        # Its constructor's checks take longer than a launch, and have passed on this layout.
        descriptor, base = object.__new__(kind), pointers[slot]
        descriptor.__dict__.update(fields, base=_Address(base) if type(base) is int else base)
        return descriptor

    return fill_base
