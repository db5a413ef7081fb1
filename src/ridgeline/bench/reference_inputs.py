"""Input generators for the suites' `reference.py`, which `ridgeline solution --problem` copies this into.

The copy's text identifies the problem in the index, so editing the code starts new comparison groups.
"""

from itertools import accumulate

import torch
from torch import Tensor

# Each request's length, by the number of requests and their total.
LENGTHS: dict[tuple[int, int], tuple[int, ...]] = {}


def draw_indptr(requests: int, total: int, device: torch.device) -> Tensor:
    even = [total // requests + (request < total % requests) for request in range(requests)]
    bounds = accumulate(LENGTHS.get((requests, total), even), initial=0)
    return torch.tensor(list(bounds), dtype=torch.int32, device=device)


def draw_normal(device: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)
