"""Every way of dividing a call gives the right result, the same bits, and no read outside its tensors."""

import ctypes
import mmap

import pytest
import torch

from backends.cpu.workloads import TILINGS
from support.backends import poisoned_allocations
from support.layouts import same_bits

each_tiling = pytest.mark.parametrize("build", TILINGS.values(), ids=TILINGS)


def before_a_guard_page(tensor):
    """A copy that ends where readable memory does."""
    size = tensor.nbytes + -tensor.nbytes % mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def with_gaps(tensor):
    return tensor.new_empty((*tensor.shape, 2))[..., 0].copy_(tensor)


@each_tiling
def test_any_number_of_threads_gives_the_same_right_bits(build):
    call = build().map(before_a_guard_page)
    with poisoned_allocations():
        expected = call.check()
        for threads in (1, 3, 16):
            torch.set_num_threads(threads)
            assert same_bits(call.run(), expected)


@each_tiling
def test_strided_inputs_are_staged(build):
    with poisoned_allocations():
        build().map(with_gaps).check()
