"""Random inputs for the suites' cases and for the tests of the ops."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor


class Draw:
    """Random tensors, made on the device. With no seed, they come from PyTorch's global generator."""

    def __init__(self, device: torch.device | str, dtype: torch.dtype, seed: int | None = None) -> None:
        self.device, self.dtype = torch.device(device), dtype
        self.generator = None if seed is None else torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, std: float = 1.0) -> Tensor:
        values = torch.randn(shape, device=self.device, generator=self.generator)
        return values.mul_(std).to(self.dtype)

    def weight(self, rows: int, columns: int) -> Tensor:
        return self.normal(rows, columns, std=columns**-0.5)

    def distinct(self, count: int, below: int) -> Tensor:
        return torch.randperm(below, device=self.device, generator=self.generator)[:count].int()

    def integers(self, values: Iterable[int]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=self.device)

    def indptr(self, lengths: Iterable[int]) -> Tensor:
        return self.integers(accumulate(lengths, initial=0))


def page_counts(lengths: Sequence[int], page_size: int) -> list[int]:
    return [-(-length // page_size) for length in lengths]
