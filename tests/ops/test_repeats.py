"""A call that has an earlier one's signature skips the checks and the planning, and nothing else."""

import weakref

import pytest
import torch
from torch.utils._pytree import tree_map

import ridgeline as rl
from ridgeline.ops import dispatch, merge
from support import cases
from support.backends import poisoned_allocations
from support.cases import SAMPLES
from support.layouts import same_bits

every_op = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)


@every_op
@pytest.mark.parametrize(("tokens", "layout"), [(5, "contiguous"), (15, "misaligned")])
def test_a_repeat_reads_and_writes_its_own_tensors(backend, sample, tokens, layout):
    first, second = (sample(tokens).on(backend, layout) for _ in range(2))
    earlier = first.run()
    kept = tree_map(torch.clone, earlier)
    for tensor in first.tensors:
        tensor.zero_()
    with poisoned_allocations():
        second.check()
    assert same_bits(earlier, kept)


@every_op
def test_no_tensor_is_kept(backend, sample):
    call = sample(13).on(backend)
    alive = [weakref.ref(tensor) for tensor in (*call.tensors, *call.run(), *call.run())]
    del call
    assert not any(reference() is not None for reference in alive)


def test_arguments_that_were_one_tensor_may_differ_later(backend):
    call = cases.prefill([3, 8], [8, 3], causal=False).on(backend)
    call.but(v=call["k"], kv_indptr=call["qo_indptr"]).check()
    call.check()


def test_tokens_that_must_be_copied_are_copied_again(backend):
    for _ in range(2):
        call = cases.qkv(3, 5).on(backend)
        call.but(x=call["x"].transpose(0, 1)).check()


def test_a_repeat_clears_the_rows_that_it_does_not_own(backend):
    call = cases.prefill([4, 5]).on(backend)
    call.check()
    with poisoned_allocations():
        call.but(qo_indptr=call["qo_indptr"].clamp(2, 7)).check()


@pytest.mark.parametrize(
    "change", [{"top_k": True}, {"top_k": 1.0}, {"top_k": [1]}, {"renormalize": 1}], ids=str
)
def test_an_equal_option_of_another_type_is_still_refused(change):
    logits, options = torch.randn(2, 8), {"top_k": 1, "renormalize": True}
    rl.grouped_topk(logits, **options)
    with pytest.raises(TypeError, match=f"^{next(iter(change))}: expected"):
        rl.grouped_topk(logits, **options | change)


def test_a_repeat_that_needs_a_gradient_reaches_autograd():
    logits = torch.randn(2, 8)
    assert not rl.grouped_topk(logits, top_k=1).weights.requires_grad
    assert rl.grouped_topk(logits.requires_grad_(), top_k=1).weights.requires_grad


def test_signatures_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_SIGNATURES", 4)
    for rows in range(1, 10):
        cases.merge(rows, width=48).check()
    assert len(merge._OP._checked) <= 4
