"""Checks the back end's fp16 conversions against PyTorch's: every number, and every way to round."""

from typing import NamedTuple

import torch

import ridgeline as rl
from ridgeline.backends.cpu.jit.compiler import Floats
from ridgeline.backends.cpu.jit.elements import read, write
from ridgeline.backends.cpu.jit.instruction_sets import LANES
from ridgeline.backends.cpu.jit.structs import View, view
from ridgeline.backends.cpu.jit.threads import Kernel


class Copy(NamedTuple):
    source: View
    target: View
    count: int


@Kernel
def convert(job: Copy, task: int, scratch: Floats) -> None:
    for at in range(0, job.count, LANES):
        write(
            job.target, job.target.address, at, job.count, read(job.source, job.source.address, at, job.count)
        )


def check(source, dtype):
    actual, expected = torch.empty_like(source, dtype=dtype), source.to(dtype)
    convert(Copy(view(source), view(actual), len(source)), 1, 0)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit(), source.signbit())


check(torch.arange(-(2**15), 2**15).short().view(torch.float16), torch.float32)
# Each fp32 that could be a tie or exact in fp16, and its two neighbours.
near_ties = torch.arange(-(2**31), 2**31, 2**12)[:, None] + torch.tensor([-1, 0, 1])
check(near_ties.flatten().int().view(torch.float32), torch.float16)

ones, lse = torch.ones(1, 1, 16, dtype=torch.float16), torch.zeros(1, 1)
assert torch.equal(rl.merge_attention(ones, lse, 3 * ones, lse)[0], 2 * ones)
