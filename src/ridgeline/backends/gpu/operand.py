"""What a plan may know about a tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

ALIGNMENT = 16  # in bytes: the only one that Triton specialises on


@dataclass(slots=True, eq=False)
class Operand:
    """A tensor without its address, spelled as PyTorch and Triton expect."""

    slot: int  # which of the call's tensors, or after those, which of the plan's workspaces
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int = 0

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def numel(self) -> int:
        return math.prod(self.shape)

    def stride(self, axis: int | None = None) -> Any:
        return self.strides if axis is None else self.strides[axis]

    def is_contiguous(self) -> bool:
        return all(stride == math.prod(self.shape[axis + 1 :]) for axis, stride in enumerate(self.strides))

    def data_ptr(self) -> int:
        """An address no better aligned than any that this stands for."""
        return ALIGNMENT + self.misalignment

    def as_strided(self, shape: Sequence[int], strides: Sequence[int]) -> "Operand":
        return Operand(self.slot, tuple(shape), tuple(strides), self.dtype, self.misalignment)

    def unsqueeze(self, axis: int) -> "Operand":
        shape, strides = self.shape, self.strides
        return self.as_strided((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]))
