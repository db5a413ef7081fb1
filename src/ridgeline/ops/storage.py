"""What an op must know of its tensors' memory, which can change while their layouts stay the same."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

Extent = tuple[int, int, int]  # a tensor's position among others, the elements that it spans, and their size


def measure(tensors: Sequence[Tensor | None]) -> list[Extent]:
    """Leaves out the tensors that are absent or empty."""
    return [
        (position, count if tensor.is_contiguous() else _span(tensor), tensor.itemsize)
        for position, tensor in enumerate(tensors)
        if tensor is not None and (count := tensor.numel())
    ]


def _span(tensor: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def find_unbacked(tensors: Sequence[Any], extents: list[Extent]) -> int | None:
    """The position of a tensor that reaches past its storage, as when FSDP or offloading has freed that."""
    for position, span, itemsize in extents:
        tensor = tensors[position]
        if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + span) * itemsize:
            return position
        if not tensor.data_ptr():  # autograd's zeros claim a size, but have no memory
            return position
    return None


def require_backed(names: Sequence[str], tensors: Sequence[Any], extents: list[Extent]) -> None:
    if (position := find_unbacked(tensors, extents)) is not None:
        tensor = tensors[position]
        needed = (tensor.storage_offset() + _span(tensor)) * tensor.itemsize
        held = tensor.untyped_storage().nbytes() if tensor.data_ptr() else 0
        raise ValueError(
            f"{names[position]}: expected a storage of at least {needed} bytes, got {held}; was it freed?"
        )


def last_overlaps(tensors: Sequence[Any], extents: list[Extent]) -> bool:
    """Whether the last tensor may share memory with another.

    By address, since NumPy and DLPack give each view of one buffer a storage of its own.
    """
    if not tensors[-1].numel():
        return False
    start, size = tensors[-1].data_ptr(), extents[-1][1] * extents[-1][2]
    for position, span, itemsize in extents[:-1]:
        if -span * itemsize < tensors[position].data_ptr() - start < size:
            return True
    return False
