"""A kept plan launches just what Triton would have, had it been given the call's own tensors."""

import gc
import weakref
from functools import partial
from importlib import import_module
from itertools import pairwise
from unittest import mock

import pytest
import torch
import triton
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ridgeline.backends.gpu import device, plan, tables
from ridgeline.backends.gpu.matmul.config import ProductConfig, ProductShape
from ridgeline.ops import dispatch
from support import blank_calls as calls
from support.stand_in import GPUS, recording_launches

CALLS = {
    "prefill": ("prefill.ragged_prefill", partial(calls.prefill, 7, sinks=calls.empty(32))),
    "prefill-tma": ("prefill.ragged_prefill", partial(calls.prefill, 2048, widths=(16, 16))),
    "prefill-paged": ("prefill.ragged_prefill", partial(calls.prefill, 4, 4, 8000, 16)),
    "prefill-dense": ("prefill.ragged_prefill", partial(calls.prefill, 2, 2, 600, 600, widths=(16, 16))),
    "mla": ("mla.mla_decode", partial(calls.mla, 500, 3)),
    "mla-table": ("mla.mla_decode", partial(calls.mla, 500, 3, page_size=16)),
    "merge": ("merge.merge_attention", partial(calls.merge, 5)),
    "qkv": ("qkv.qkv_projection", partial(calls.qkv, 5, 64)),
    "qkv-tma": ("qkv.qkv_projection", partial(calls.qkv, 1024, 64)),
    "routing": ("routing.route_experts", partial(calls.routing, 5, 1024)),
    "topk": ("routing.grouped_topk", partial(calls.topk, 5)),
    "fp8": ("fp8.fp8_qkv_projection", partial(calls.fp8, 5, 200, (2, 1, 1))),
    "fp8-prequantized": ("fp8.fp8_qkv_projection", partial(calls.fp8, 5, 256, (2, 1, 1), prequantized=True)),
}
OTHER_DTYPES = {torch.bfloat16: torch.float16, torch.int32: torch.int64, torch.int64: torch.int32}


@pytest.fixture
def launches():
    with recording_launches(GPUS[90]) as recorded:
        yield recorded


class Call:
    """An op's function in gpu.py, with the arguments that a blank call gives it."""

    def __init__(self, name, launches):
        (op, function), self.launches = CALLS[name][0].split("."), launches
        module = import_module(f"ridgeline.ops.{op}.gpu")
        forgetful = mock.patch.object(dispatch, "_signature", return_value=None)
        with forgetful, mock.patch.object(module, function) as spy:
            CALLS[name][1]()
        self.function = getattr(module, function)
        self.leaves, self.structure = tree_flatten(spy.call_args.args)

    def mapped(self, change):
        return [change(leaf) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]

    def run(self, leaves):
        self.launches.clear()
        self.function(*tree_unflatten(leaves, self.structure))
        return self.launches.copy()

    def check(self, leaves):
        kept = self.run(leaves)
        with tables.intercept(lambda choice: choice.config), mock.patch.object(plan, "takes_tensors"):
            assert_same(kept, self.run(leaves), {leaf.data_ptr() for leaf in leaves if torch.is_tensor(leaf)})
        return kept


def flatten(launches):
    for item in tree_leaves([launch.arguments for launch in launches]):
        if hasattr(item, "base") and not torch.is_tensor(item):
            yield from (item.base, type(item), vars(item) | {"base": None})
        else:
            yield item


def assert_same(kept, direct, addresses):
    assert kept
    assert [launch[:2] for launch in kept] == [launch[:2] for launch in direct]
    workspaces = set()
    for ours, theirs in zip(flatten(kept), flatten(direct), strict=True):
        if not torch.is_tensor(theirs):
            assert (type(ours), ours) == (type(theirs), theirs)
        elif theirs.data_ptr() in addresses:
            assert ours == theirs.data_ptr()
        else:
            assert ours % 16 == 0
            workspaces.add((ours, ours + theirs.untyped_storage().nbytes(), theirs.data_ptr()))
    assert len(workspaces) == len({theirs for *_, theirs in workspaces})
    assert all(before[1] <= after[0] for before, after in pairwise(sorted(workspaces)))


def variations(tensor):
    yield torch.empty_like(tensor)
    for skipped in (1, 8 // tensor.itemsize or 1):
        yield tensor.new_empty(tensor.numel() + skipped)[skipped:].view(tensor.shape)
    yield tensor.new_empty(*tensor.shape[:-1], tensor.shape[-1] + 1)[..., :-1]
    yield tensor.new_empty(*tensor.shape, 2)[..., 0]
    if tensor.dtype in OTHER_DTYPES:
        yield torch.empty_like(tensor, dtype=OTHER_DTYPES[tensor.dtype])


@pytest.mark.parametrize("name", CALLS)
def test_other_addresses_alignments_strides_and_dtypes(name, launches):
    call, variants = Call(name, launches), set()
    for index, leaf in enumerate(call.leaves):
        for changed in variations(leaf) if torch.is_tensor(leaf) else []:
            call.run(call.leaves)
            kept = call.check([*call.leaves[:index], changed, *call.leaves[index + 1 :]])
            variants.update(launch.variant for launch in kept)
    assert len(variants) > 5


@pytest.mark.parametrize("name", CALLS)
def test_a_plan_made_for_aliased_tensors_serves_separate_ones(name, launches):
    call, alike = Call(name, launches), {}
    call.check(call.mapped(lambda tensor: alike.setdefault((tensor.shape, tensor.dtype), tensor)))
    with mock.patch.object(triton.JITFunction, "warmup", side_effect=AssertionError("planned again")):
        call.check(call.mapped(torch.empty_like))


def test_a_repeat_notices_another_alignment(launches):
    call = Call("mla", launches)
    repeat = call.function(*call.leaves)
    shifted = call.mapped(lambda tensor: list(variations(tensor))[1])
    expected = [launch.variant for launch in call.check(shifted)]
    launches.clear()
    repeat(*(leaf for leaf in shifted if leaf is None or torch.is_tensor(leaf)))
    assert [launch.variant for launch in launches] == expected
    assert expected != [launch.variant for launch in call.run(call.leaves)]


def test_other_sizes_and_options(launches):
    for tokens, scale in ((7, 1.0), (9, 1.0), (9, -2.0), (7, 1.0)):
        with mock.patch.dict(
            CALLS, one=(CALLS["prefill"][0], partial(calls.prefill, tokens, sm_scale=scale))
        ):
            call = Call("one", launches)
        call.check(call.leaves)


class OnSecondGpu(torch.Tensor):
    def get_device(self):
        return 1


def test_each_device_has_its_own_kernels_and_its_current_stream(launches):
    call, driver = Call("routing", launches), triton.runtime.driver.active
    for stream in (10, 20):
        driver.get_current_stream = lambda index, stream=stream: stream + (index == 1)
        for driver.slot, leaves in ((0, call.leaves), (1, call.mapped(lambda t: t.as_subclass(OnSecondGpu)))):
            used = {(launch.variant[1], launch.stream) for launch in call.run(leaves)}
            assert used == {(driver.slot, stream + driver.slot)}


def test_tensors_on_two_devices_are_refused(launches):
    call = Call("qkv", launches)
    call.run(call.leaves)
    with pytest.raises(ValueError, match="one device, got cpu and cuda:1"):
        call.run([*call.leaves[:-1], call.leaves[-1].as_subclass(OnSecondGpu)])


def test_a_new_table_replaces_kept_plans(launches, tmp_path, monkeypatch):
    monkeypatch.setenv("RIDGELINE_CACHE", str(tmp_path))
    call = Call("qkv", launches)
    (before,) = call.run(call.leaves)
    winner = tables.Choice("qkv", ProductShape(2, 2, 1536, 64), (5,), ProductConfig(16, 64, 64, 4, 2))
    tables.save(tables.user_folder(), device.describe(None), [winner])
    assert (before.grid[0], call.run(call.leaves)[0].grid[0]) == (1536 // 32, 1536 // 64)
    tables.forget()


def test_a_plan_keeps_no_tensor_alive(launches):
    call = Call("fp8", launches)
    leaves = call.mapped(torch.empty_like)
    watched = [weakref.ref(leaf) for leaf in leaves if torch.is_tensor(leaf)]
    gc.disable()
    try:
        call.run(leaves)
        del leaves
        assert [reference() for reference in watched] == [None] * len(watched)
    finally:
        gc.enable()
