"""Runs the Hopper kernels in the interpreter, which knows no Gluon.

Layouts are ignored, and whatever is asynchronous happens at the worst time: a copy spoils its target at once
and lands only when awaited, and a product fails if its operands change before it is awaited. This finds wrong
indices, phases and early releases. It can't find a missing fence, or a race inside a warpgroup.
"""

import functools
import importlib
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import triton
import triton.experimental.gluon
import triton.language as tl
from triton.runtime.interpreter import TensorHandle
from triton.tools.tensor_descriptor import TensorDescriptor

import ridgeline

from .warps import Barrier, partitions

OPS = Path(ridgeline.__file__).with_name("ops")


class _InFlight(threading.local):
    def __init__(self):
        self.products, self.copies, self.groups = [], [], []


_in_flight = _InFlight()


def _values(x):
    return x.data if isinstance(x, Shared) else x.to(tl.float32).handle.data


def _tensor(values):
    return tl.tensor(TensorHandle(values, tl.float32), tl.block_type(tl.float32, list(values.shape)))


class Shared:
    def __init__(self, dtype, data):
        self.dtype, self.data, self.shape = dtype, data, data.shape

    def index(self, index):
        assert 0 <= range(index).stop < len(self.data)
        entry = self.data[index]
        return entry[0] if entry.dtype == object else Shared(self.dtype, entry)

    def slice(self, start, length):
        return Shared(self.dtype, self.data[start : start + length])

    def permute(self, order):
        return Shared(self.dtype, self.data.transpose(order))

    def reshape(self, shape):
        return Shared(self.dtype, self.data.reshape([int(size) for size in shape]))

    def load(self, layout):
        return _tensor(self.data.copy())

    def store(self, tensor):
        self.data[:] = _values(tensor)

    def start_copy(self, tensor):
        """Returns the function that completes the copy and counts its bytes."""
        assert tensor.dtype == self.dtype
        self.data[:] = np.nan
        return lambda: self.store(tensor) or self.data.size * self.dtype.primitive_bitwidth // 8


def _allocate(dtype, shape, layout):
    shape = [int(size) for size in shape]
    if layout is Barrier:
        return Shared(dtype, np.array([[Barrier()] for _ in range(shape[0])]))
    return Shared(dtype, np.full(shape, np.nan, np.float32))


def _init(barrier, count):
    barrier.count = barrier.waiting_for = count


def _expect(barrier, size):
    barrier.bytes += int(size)
    barrier.arrive()


def _arrive(barrier, pred=True):
    if pred:
        barrier.arrive()
        partitions.pause()


def _wait(barrier, phase, pred=True):
    if pred:
        partitions.pause(functools.partial(barrier.has_passed, range(phase).stop))


def _tma_load(source, coordinates, barrier, target):
    barrier.copies.append(target.start_copy(source.load(coordinates)))


def _async_load(target, pointers, mask):
    _in_flight.copies.append(target.start_copy(tl.load(pointers, mask, other=0.0)))


def _commit_group():
    _in_flight.groups.append(_in_flight.copies)
    _in_flight.copies = []


def _wait_group(outstanding):
    while len(_in_flight.groups) > outstanding:
        for land in _in_flight.groups.pop(0):
            land()


class Product:
    def __init__(self, a, b, acc):
        self.operands = [(view, view.copy()) for view in map(_values, (a, b))]
        self.sums = self.operands[0][0] @ self.operands[1][0] + acc


def _multiply(a, b, acc, use_acc=True, is_async=False):
    product = Product(a, b, 0 if not use_acc else acc.sums if isinstance(acc, Product) else _values(acc))
    _in_flight.products.append(product)
    return product if is_async else _await_products(0, [product])


def _await_products(outstanding, deps):
    while len(_in_flight.products) > outstanding:
        for view, at_start in _in_flight.products.pop(0).operands:
            assert np.array_equal(view, at_start, equal_nan=True), "an operand changed during its product"
    done = [_tensor(x.sums) if isinstance(x, Product) and x not in _in_flight.products else x for x in deps]
    return done[0] if len(done) == 1 else tuple(done)


def _jit(function=None, **options):
    if function is None:
        return _jit
    interpreted = triton.jit(function)
    interpreted.rewrite().__annotations__ = function.__annotations__  # as text, only `tl.constexpr` counts
    return interpreted


def _ignore(*args, **kwargs):
    return None


class _Language(SimpleNamespace):
    def __getattr__(self, name):
        return _ignore if name.endswith("Layout") else getattr(tl, name)


def _stand_ins():
    hopper = SimpleNamespace(
        mbarrier=SimpleNamespace(
            MBarrierLayout=lambda: Barrier, init=_init, expect=_expect, arrive=_arrive, wait=_wait
        ),
        tma=SimpleNamespace(async_load=_tma_load),
        async_copy=SimpleNamespace(
            async_load=_async_load, commit_group=_commit_group, wait_group=_wait_group
        ),
        fence_async_shared=_ignore,
        warpgroup_mma=_multiply,
        warpgroup_mma_wait=_await_products,
        TensorDescriptor=lambda *fields: TensorDescriptor(*fields[:4]),
    )
    language = _Language(
        __path__=[],
        allocate_shared_memory=_allocate,
        arange=lambda start, end, layout: tl.arange(start, end),
        zeros=lambda shape, dtype, layout: tl.zeros(shape, dtype),
        convert_layout=lambda tensor, layout: tensor,
        barrier=_ignore,
        num_warps=lambda: 4,
        warp_specialize=lambda calls, **budgets: partitions.run(calls),
    )
    return {
        "": SimpleNamespace(jit=_jit, constexpr_function=lambda function: function, language=language),
        ".language": language,
        ".language.nvidia": SimpleNamespace(hopper=hopper),
        ".language.nvidia.hopper": hopper,
        ".nvidia.hopper": hopper,
    }


GLUON_MODULES = [
    "ridgeline.backends.gpu.hopper.common",
    "ridgeline.backends.gpu.matmul.kernel_hopper",
    *(f"ridgeline.ops.{path.parent.name}.gpu_hopper" for path in OPS.glob("*/gpu_hopper.py")),
]


@functools.cache
def simulate():
    """Imports the Gluon kernels on the stand-ins, for the rest of the process."""
    tl.block_type.layout = tl.core.tensor_descriptor_base.layout = None
    with pytest.MonkeyPatch.context() as patch:
        for name, module in _stand_ins().items():
            patch.setitem(sys.modules, f"triton.experimental.gluon{name}", module)
        patch.setattr(triton.experimental, "gluon", sys.modules["triton.experimental.gluon"])
        for name in GLUON_MODULES:
            sys.modules.pop(name, None)
            importlib.import_module(name)
