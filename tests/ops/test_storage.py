"""A tensor keeps its shape when its memory is freed or cut short, as FSDP and offloading do."""

import contextlib

import pytest
import torch

import ridgeline as rl
from support.cases import SAMPLES
from support.layouts import same_bits

pytestmark = pytest.mark.backends("cpu", "cuda")

each_path = pytest.mark.parametrize(
    "path", [contextlib.nullcontext, lambda: torch.device("cpu")], ids=["direct", "dispatched"]
)


@contextlib.contextmanager
def cut(tensor, size):
    """Restores the storage, so that pytest can print the tensor."""
    storage = tensor.untyped_storage()
    kept = storage.clone()
    storage.resize_(size)
    try:
        yield
    finally:
        storage.resize_(kept.nbytes()).copy_(kept)


@each_path
@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
def test_each_argument_is_checked_on_first_and_repeated_calls(backend, sample, path):
    call = sample(11).on(backend).map(torch.clone)
    for _ in ("first", "repeated"):
        for tensor in call.tensors:
            for size in (0, tensor.nbytes - 1):
                message = rf"^\w+: expected a storage of at least {tensor.nbytes} bytes, got {size};"
                with cut(tensor, size), path(), pytest.raises(ValueError, match=message):
                    call.run()
        call.check()


@each_path
@pytest.mark.parametrize("name", ["k", "out"])
def test_a_view_of_freed_memory_is_named(backend, name, path):
    call = SAMPLES["prefill"](20).on(backend)
    call = call.but(out=torch.empty_like(call["q"]))
    call = call.but(**{name: torch.stack([call[name], call[name]])[1]})
    call.run()
    for size in (0, call[name].nbytes):
        with cut(call[name], size), path(), pytest.raises(ValueError, match=f"^{name}: expected a storage"):
            call.run()


def test_zeros_that_autograd_never_stored_are_read_as_zeros(backend):
    x = torch.ones(2, 8, device=backend.device, requires_grad=True)
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert not zeros.data_ptr()
    expected = rl.grouped_topk(torch.zeros(2, 8, device=backend.device), top_k=2)
    assert same_bits(rl.grouped_topk(zeros, top_k=2), expected)
