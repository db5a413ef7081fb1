"""Gluon's names, and the layouts that our kernels share.

The names move between Triton releases, so kernels take every one from here.
"""

from functools import cache

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...._eager import resolve_imports
from ..operand import Operand

mbarrier, async_copy, fence_async_shared = hopper.mbarrier, hopper.async_copy, hopper.fence_async_shared
warpgroup_mma, warpgroup_mma_wait = hopper.warpgroup_mma, hopper.warpgroup_mma_wait
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(hopper.tma, "async_load", None) or hopper.tma.async_copy_global_to_shared
async_load = getattr(hopper.async_copy, "async_load", None) or hopper.async_copy.async_copy_global_to_shared


def describe(tensor: Operand, *block: int) -> TensorDescriptor:
    layout = tile_layout(block[-1], tensor.itemsize, len(block))
    return TensorDescriptor(tensor, list(tensor.shape), list(tensor.stride()), list(block), layout)


@cache
def tile_layout(columns: int, itemsize: int, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(columns * itemsize, 128) if rank > 1 else 0, 8 * itemsize, rank=rank)


@gluon.constexpr_function
def operand_layout(columns, bits):
    return gl.NVMMASharedLayout(min(columns * bits // 8, 128), bits, rank=2)


@gluon.constexpr_function
def accumulator_layout(columns, operand_bits, warpgroups=1):
    """Warpgroups divide the columns between them."""
    return gl.NVMMADistributedLayout(
        [3, 0], [4, warpgroups], [16, columns // warpgroups, 256 // operand_bits]
    )


@gluon.constexpr_function
def row_layout(columns, bits, warps):
    """Each thread holds 16 bytes of a row, and as few rows as whole cache lines allow."""
    across = min(columns * bits // 128, 8)
    return gl.BlockedLayout([1, 128 // bits], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def down(COUNT: gl.constexpr, LAYOUT: gl.constexpr):
    return gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def across(COUNT: gl.constexpr, LAYOUT: gl.constexpr):
    return gl.arange(0, COUNT, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def signal(target, pred):
    barrier()  # one thread arrives for all four warps
    mbarrier.arrive(target, pred=pred)


resolve_imports(__name__)
