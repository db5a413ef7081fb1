"""Refuse any access that is not to an element of one of the launch's argument tensors.

The gaps of a strided view count as outside, and the access is refused before it is made.
"""

import contextlib

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, _get_np_dtype, interpreter_semantic


class OutOfBoundsError(Exception):
    pass


class Region:
    """The bytes of one tensor's elements: runs of `run` bytes, repeated along `outer` (stride, size) axes."""

    def __init__(self, tensor):
        self.start = tensor.data_ptr()
        self.run = width = tensor.element_size()
        self.outer = []
        for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            if stride * width <= self.run and not self.outer:
                self.run += stride * width * (size - 1)
            elif size > 1:
                self.outer.insert(0, (stride * width, size))
        self.end = self.start + self.run + sum(stride * (size - 1) for stride, size in self.outer)

    def holds(self, addresses, width):
        offsets = addresses - self.start
        after_start = offsets >= 0
        for stride, size in self.outer:
            offsets = offsets - np.minimum(offsets // stride, size - 1) * stride
        return after_start & (offsets <= self.run - width)


_regions = {}


@contextlib.contextmanager
def confined_to(tensors):
    """Allow access to the elements of `tensors`, a dict by argument name, and to nothing else."""
    _regions.update({name: Region(tensor) for name, tensor in tensors.items() if tensor.numel()})
    try:
        yield
    finally:
        _regions.clear()


def _check(action, addresses, width):
    if not addresses.size:
        return
    strays = addresses.astype(np.int64)
    low, high = int(strays.min()), int(strays.max()) + width
    if np.bitwise_or.reduce(strays, axis=None) % width:
        raise OutOfBoundsError(f"misaligned {width}-byte {action}")
    for region in _regions.values():
        if not region.outer and region.start <= low and high <= region.end:
            return
        if region.start < high and low < region.end:
            strays = strays[~region.holds(strays, width)]
    if strays.size:
        first = int(strays.flat[0])
        name = min(_regions, key=lambda n: max(_regions[n].start - first, first - _regions[n].end))
        region = _regions[name]
        raise OutOfBoundsError(
            f"{action} outside the arguments at {strays.size} addresses; the first is byte "
            f"{first - region.start} of {name}, which spans {region.end - region.start}"
        )


def _check_pointers(action, pointers, mask=None):
    addresses = pointers.data
    if mask is not None:
        # Descriptors pass a bare array as the mask.
        addresses = addresses[np.asarray(mask.data, dtype=bool)]
    _check(action, addresses, max(1, pointers.get_element_ty().primitive_bitwidth // 8))


def _guard(method, action, pointers_at, mask_at=None):
    stock = getattr(InterpreterBuilder, method)

    def guarded(builder, *args, **kwargs):
        _check_pointers(action, args[pointers_at], None if mask_at is None else args[mask_at])
        return stock(builder, *args, **kwargs)

    setattr(InterpreterBuilder, method, guarded)


def _poison_masked_lanes():
    """A masked load without `other` is undefined on a GPU: give all ones (NaN, or -1) and not zeros."""
    stock = InterpreterBuilder.create_masked_load

    def load(builder, pointers, mask, other, *args, **kwargs):
        if other is None:
            dtype = pointers.get_element_ty()
            ones = np.full(pointers.data.shape, -1, f"i{_get_np_dtype(dtype).itemsize}")
            other = TensorHandle(ones.view(_get_np_dtype(dtype)), dtype)
        return stock(builder, pointers, mask, other, *args, **kwargs)

    InterpreterBuilder.create_masked_load = load


def _guard_prefetch():
    """Inline `prefetch` takes an address and, optionally, a predicate."""
    stock = tl.inline_asm_elementwise

    def guarded(asm, constraints, args, dtype, is_pure, pack):
        result = stock(asm, constraints, args, dtype, is_pure, pack)
        if "prefetch" not in asm:
            return result
        addresses, *predicate = np.broadcast_arrays(
            *(interpreter_semantic.to_tensor(x).handle.data for x in args)
        )
        _check("prefetch", addresses[predicate[0] != 0] if predicate else addresses, 1)
        return result

    tl.inline_asm_elementwise = guarded


def install():
    _poison_masked_lanes()
    _guard("create_masked_load", "load", pointers_at=0, mask_at=1)
    _guard("create_masked_store", "store", pointers_at=0, mask_at=2)
    _guard("create_atomic_rmw", "atomic", pointers_at=1, mask_at=3)
    _guard("create_atomic_cas", "atomic", pointers_at=0)
    _guard_prefetch()
