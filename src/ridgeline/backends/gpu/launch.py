"""How tensors reach kernels, and how a kernel overlaps the one before it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from .device import Gpu
from .operand import Operand

# On Blackwell, some drivers encode a descriptor wrongly if its tensor has gaps and is smaller than this.
SMALLEST_GAPPED_BYTES = 128 * 1024


class StridedVector(NamedTuple):
    pointer: Any
    stride: Any


class StridedMatrix(NamedTuple):
    pointer: Any
    row_stride: Any
    column_stride: Any


class Heads(NamedTuple):
    """A `[tokens, heads, width]` tensor."""

    pointer: Any
    token_stride: Any
    head_stride: Any
    column_stride: Any


def strided(group: Callable[..., Any], tensor: Operand | None) -> Any:
    """Kernels take a tensor as a named tuple of its pointer and strides, such as `StridedMatrix`."""
    return None if tensor is None else group(tensor, *tensor.stride())


def fits_tma(gpu: Gpu, *tensors: Operand) -> bool:
    """Whether the tensor memory accelerator can address all these tensors."""
    for tensor in tensors:
        *outer, inner = tensor.stride()
        if inner != 1 or tensor.data_ptr() % 16 or not tensor.numel():
            return False
        if any(stride == 0 or stride * tensor.itemsize % 16 for stride in outer):
            return False
        if gpu.capability >= 100 and tensor.numel() * tensor.itemsize < SMALLEST_GAPPED_BYTES:
            if not tensor.is_contiguous():
                return False
    return True


def has_aligned_rows(*tensors: Operand) -> bool:
    """Whether Triton will know that these tensors' rows are contiguous and start on 16 bytes."""
    return all(t.stride(-1) == 1 and math.gcd(t.data_ptr(), *t.stride()[:-1]) % 16 == 0 for t in tensors)


# Triton's own two are slow to call from Python.
def cdiv(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


@triton.jit
def offset(index, stride):
    return tl.cast(index, tl.int64) * stride


@triton.jit
def load_vector(vector, index, mask):
    return tl.load(vector.pointer + offset(index, vector.stride), mask=mask, other=0)


@triton.jit
def head_pointers(heads, token, head, columns):
    """Points into `Heads`: a row for each (token, head) pair."""
    rows = heads.pointer + offset(token, heads.token_stride) + offset(head, heads.head_stride)
    return rows[:, None] + offset(columns, heads.column_stride)[None, :]


@triton.jit
def prefetch(pointers):
    """Starts fetching into L2, so that a load whose address isn't known yet finds its data there."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


@triton.jit
def synchronize_warps():
    """Unlike `tl.debug_barrier`, this leaves the loop around it pipelined."""
    tl.inline_asm_elementwise("bar.sync 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def let_next_kernel_start(OVERLAP: tl.constexpr):
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_previous_kernel(OVERLAP: tl.constexpr):
    """Under `launch_pdl`, every program calls this before it reads the last kernel's results."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
