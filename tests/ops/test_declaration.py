"""What follows from an op's signature, shown on throwaway ops that write to their inputs."""

import inspect
import pickle
import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import Tensor

import ridgeline as rl
from backends.cpu.workloads import run_python
from ridgeline.ops import checks
from ridgeline.ops.declaration import Written
from ridgeline.ops.dispatch import Op

_ADD, _SWAP = Op(), Op()


@_ADD.declare
def add_into(x: Tensor, total: Written, *, times: int = 1, spare: Written | None = None) -> None:
    return None


@_ADD.check
def _check_add(args):
    checks.tensor("total", args.total, (args.x.dtype,), args.x.shape)
    checks.writable("total", args.total)
    checks.integer("times", args.times, 1)


@_ADD.fill
def _add(backend, args, outputs):
    times = args.times
    assert type(times) is int

    def repeat(x, total, spare):
        for target in (total, spare):
            if target is not None:
                backend.memory(target)[...] += times * backend.memory(x)

    repeat(args.x, args.total, args.spare)
    return repeat


@_SWAP.declare
def swap_into(x: Tensor, target: Written) -> Tensor:
    return target.new_empty(target.shape)


@_SWAP.check
def _check_swap(args):
    checks.tensor("target", args.target, (args.x.dtype,), args.x.shape)


@_SWAP.fill
def _swap(backend, args, outputs):
    backend.memory(outputs[0])[...] = backend.memory(args.target)
    backend.memory(args.target)[...] = backend.memory(args.x)


@pytest.fixture(autouse=True)
def cpu_module(monkeypatch):
    """Like a kernel, it writes where PyTorch can't see."""
    module = ModuleType(f"{__name__}.cpu")
    module.memory = lambda tensor: np.from_dlpack(torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor)))
    monkeypatch.setitem(sys.modules, module.__name__, module)


def test_the_schema_has_the_tensors_first_and_marks_those_that_are_written():
    assert str(torch.ops.ridgeline.add_into.default._schema) == (
        "ridgeline::add_into(Tensor x, Tensor(total!) total, Tensor(spare!)? spare, SymInt times) -> ()"
    )


@pytest.mark.parametrize(
    "add",
    [add_into, lambda x, total, times: torch.ops.ridgeline.add_into(x, total, None, times)],
    ids=["direct", "dispatched"],
)
def test_every_write_is_made_and_shown_to_autograd(add):
    total, weight = torch.zeros(3), torch.ones(3, requires_grad=True)
    for expected in (2, 4):
        loss = (weight * total).sum()
        assert add(torch.ones(3), total, times=np.int64(2)) is None
        assert total.tolist() == [expected] * 3
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_target_whose_elements_overlap_is_refused():
    with pytest.raises(ValueError, match=r"^total: expected axes that neither overlap"):
        add_into(torch.ones(3), torch.zeros(1).expand(3))


@pytest.mark.parametrize(
    ("name", "others"), [("add_into", (None, 2)), ("add_into", (torch.zeros(4), 1)), ("swap_into", ())]
)
def test_opcheck(name, others):
    results = torch.library.opcheck(
        getattr(torch.ops.ridgeline, name), (torch.ones(4), torch.zeros(4), *others)
    )
    assert list(results.values()) == ["SUCCESS"] * 4


def test_a_compiled_graph_keeps_the_writes_in_order():
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def run(x, cache):
        add_into(x, cache[0], times=2, spare=cache[1])
        return swap_into(x, cache[1]) + cache[0]

    cache = torch.zeros(2, 5)
    assert run(torch.ones(5), cache).tolist() == [4] * 5
    assert cache.tolist() == [[2] * 5, [1] * 5]


def test_a_gradient_through_a_written_tensor_is_refused():
    x, cache = torch.ones(3, requires_grad=True), torch.zeros(2, 3)
    add_into(x, cache[0], spare=cache[1])
    assert cache.tolist() == [[1] * 3] * 2
    for result in (cache, swap_into(x, torch.zeros(3))):
        with pytest.raises(RuntimeError, match="inference only"):
            result.sum().backward()


def test_vmap_writes_to_each_item_and_to_nothing_shared():
    x, totals = torch.arange(6.0).view(2, 3), torch.ones(2, 3)
    torch.vmap(lambda x, total: add_into(x, total) or x)(x, totals)
    assert torch.equal(torch.vmap(swap_into)(x, totals), x + 1)
    assert torch.equal(totals, x)
    with pytest.raises(ValueError, match="every tensor that the op writes to"):
        torch.vmap(swap_into, in_dims=(0, None))(x, totals[0])


def test_an_annotation_that_no_schema_has_is_refused():
    def function(x: Tensor, size: int | str) -> Tensor: ...

    with pytest.raises(TypeError, match=r"^size: expected the annotation"):
        Op().declare(function)


def test_the_public_function_looks_like_its_declaration():
    parameters = inspect.signature(rl.merge_attention).parameters
    assert (parameters["out_a"].annotation, parameters["lse_base"].default) == (Tensor, 2)
    assert rl.merge_attention.__doc__.startswith("Returns the `(out, lse)`")
    assert pickle.loads(pickle.dumps(rl.merge_attention)) is rl.merge_attention
    with pytest.raises(TypeError, match=r"^merge_attention\(\) missing 4"):
        rl.merge_attention()


def test_every_op_is_exported_with_its_own_reference():
    assert {*rl.__all__} == {*rl.reference.__all__, "Fp8Weight", "Routing", "reference"} <= {*dir(rl)}
    for name in rl.reference.__all__:
        assert getattr(rl.reference, name).__module__ == f"{getattr(rl, name).__module__}.reference"
    assert not hasattr(rl, "checks")


def test_looking_for_anything_but_an_op_leaves_pytorch_unloaded():
    code = """
import sys, ridgeline
from ridgeline import index
print(hasattr(ridgeline, "_private"), "torch" in sys.modules)
"""
    assert run_python("-c", code).split() == ["False", "False"]
