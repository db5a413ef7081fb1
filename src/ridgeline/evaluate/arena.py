"""Memory that the judge and the contender both see. Tensors pass through it as raw bytes."""

import ctypes
import math
import mmap
import os
from functools import cache
from types import SimpleNamespace

import torch
from torch import Tensor

from ..measure.hardware import dtype_name
from .messages import Handle, Slot

ALIGNMENT = 256
MIN_BYTES = 2 << 20  # CUDA shares whole pages of this size


class Arena:
    def __init__(self, file: int, device: torch.device) -> None:
        self._file, self._device = file, device
        self.handle = Handle(0)
        self.memory = torch.empty(0, dtype=torch.uint8)

    def reserve(self, size: int) -> None:
        """Grows, keeping its contents. Old GPU memory isn't freed: the other process may have it mapped."""
        if size <= self.handle.size:
            return
        size = round_up(max(size, self.handle.size * 3 // 2), MIN_BYTES)
        if self._device.type == "cuda":
            memory, self.handle = _export_from_gpu(size, self._device)
            memory[: len(self.memory)] = self.memory
            self.memory = memory
        else:
            os.ftruncate(self._file, size)
            self.attach(Handle(size))

    def attach(self, handle: Handle) -> None:
        if handle == self.handle:
            return
        if handle.cuda is None:
            self.memory = torch.frombuffer(mmap.mmap(self._file, handle.size), dtype=torch.uint8)
        else:
            self.memory = _import_to_gpu(handle.cuda, handle.size, self._device)
        self.handle = handle


def round_up(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


def slot_for(tensor: Tensor, offset: int) -> Slot:
    """A place that keeps the tensor's strides."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    nbytes = (last + 1) * tensor.itemsize if tensor.numel() else 0
    return Slot(offset, nbytes, dtype_name(tensor.dtype), list(tensor.shape), list(tensor.stride()))


def dense_slot_for(tensor: Tensor, offset: int) -> Slot:
    shape = list(tensor.shape)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return Slot(offset, tensor.nbytes, dtype_name(tensor.dtype), shape, strides)


def bytes_of(tensor: Tensor, nbytes: int) -> Tensor:
    start = int(tensor.storage_offset()) * tensor.itemsize
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage(), start, (nbytes,), (1,))


def region(memory: Tensor, slot: Slot) -> Tensor:
    return memory[slot.offset : slot.offset + slot.nbytes]


def view(memory: Tensor, slot: Slot) -> Tensor:
    """The slot's tensor, on a storage of its own, as if it had been allocated there."""
    tensor = memory.new_empty(0, dtype=getattr(torch, slot.dtype))
    storage = memory.untyped_storage()[slot.offset : slot.offset + max(slot.nbytes, tensor.itemsize)]
    return tensor.set_(storage, 0, slot.shape, slot.strides)


def same_bytes(a: Tensor, b: Tensor) -> bool:
    if len(a) % 8 == 0 and a.storage_offset() % 8 == 0 and b.storage_offset() % 8 == 0 and len(a):
        a, b = a.view(torch.int64), b.view(torch.int64)
    return torch.equal(a, b.to(a.device))


# PyTorch's own sharing would expose the whole block of its allocator, where the right answer may lie.
class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _cuda(function: str, *arguments: object) -> None:
    if code := getattr(_driver(), function)(*arguments):
        raise OSError(f"{function} failed with CUDA error {code}")


def _export_from_gpu(size: int, device: torch.device) -> tuple[Tensor, Handle]:
    torch.cuda.empty_cache()
    torch.zeros(1, device=device).item()  # makes the device's context current
    pointer, handle = ctypes.c_uint64(), _IpcHandle()
    _cuda("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(size))
    _cuda("cuIpcGetMemHandle", ctypes.byref(handle), pointer)
    return _wrap(pointer.value, size, device), Handle(size, bytes(handle).hex())


def _import_to_gpu(encoded: str, size: int, device: torch.device) -> Tensor:
    torch.zeros(1, device=device).item()
    pointer, lazy_peer_access = ctypes.c_uint64(), 1
    handle = _IpcHandle.from_buffer_copy(bytes.fromhex(encoded))
    _cuda("cuIpcOpenMemHandle_v2", ctypes.byref(pointer), handle, lazy_peer_access)
    return _wrap(pointer.value, size, device)


def _wrap(pointer: int, size: int, device: torch.device) -> Tensor:
    interface = {"shape": (size,), "typestr": "|u1", "data": (pointer, False), "version": 2}
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
    if memory.data_ptr() != pointer:
        raise OSError("PyTorch copied the shared memory")
    return memory
