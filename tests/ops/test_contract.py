"""What every op promises."""

import itertools
import math
from unittest.mock import Mock

import numba
import pytest
import torch
from torch.utils._pytree import tree_map

from ridgeline.backends.cpu.jit import cache
from support import cases
from support.backends import interpreted_as
from support.cases import SAMPLES
from support.layouts import LAYOUTS, same_bits

every_op = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
ops_with_out = pytest.mark.parametrize("sample", [SAMPLES["prefill"], SAMPLES["mla"]], ids=["prefill", "mla"])


@pytest.mark.sanitize
@every_op
def test_inputs_are_unchanged_and_results_repeat_to_the_bit(backend, sample):
    original = sample(20)
    call = original.on(backend)
    first = call.check()
    assert same_bits(call.run(), first)
    assert same_bits(call.tensors, original.tensors)


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda: cases.prefill([1, 2], [3000, 900]), id="prefill"),
        pytest.param(lambda: cases.mla([3000, 900]), id="mla"),
        pytest.param(lambda: cases.route(3, width=2064), id="route"),
    ],
)
def test_split_work_repeats_to_the_bit(backend, build):
    call = build().on(backend)
    first = call.run()
    assert all(same_bits(call.run(), first) for _ in range(2))


@pytest.mark.sanitize
@every_op
@pytest.mark.parametrize("layout", ["misaligned", "transposed"])
def test_awkward_strides(backend, sample, layout):
    sample(20).on(backend, layout).check()


@pytest.mark.backends("cpu", "interpreter")
@every_op
@pytest.mark.parametrize("layout", ["padded", "stepped"])
def test_gaps_between_elements_are_never_read(backend, sample, layout):
    sample(20).on(backend, layout).check()


@every_op
def test_a_broadcast_input(backend, sample):
    call = sample(20).on(backend)
    name, first = next(iter(call.arguments.items()))
    call.but(**{name: first[:1].expand_as(first)}).check()


@every_op
def test_zero_tokens_give_empty_outputs(backend, sample):
    call = sample(0).on(backend)
    for output, expected in zip(call.run(), call.plain(), strict=True):
        assert (output.shape, output.dtype, output.device) == (
            expected.shape,
            expected.dtype,
            expected.device,
        )
        assert not output.numel()


@every_op
def test_outputs_are_not_reused(backend, sample):
    call = sample(20).on(backend)
    first = call.run()
    kept = tree_map(torch.clone, first)
    call.load(sample(20))
    call.check()
    assert same_bits(first, kept)


@ops_with_out
@pytest.mark.parametrize("layout", ["contiguous", "misaligned", "transposed"])
def test_out_is_overwritten_and_returned(backend, sample, layout):
    call = sample(20).on(backend)
    out = LAYOUTS[layout](torch.full_like(call.tensors[0], math.nan))
    assert call.but(out=out).check()[0] is out


@ops_with_out
def test_nothing_around_out_is_written(backend, sample):
    call = sample(20).on(backend)
    rows, heads, width = call.tensors[0].shape
    buffer = torch.full((rows + 2, heads + 2, width + 32), 7.0, dtype=cases.BF16, device=backend.device)
    out = buffer[1:-1, 1:-1, 16:-16]
    assert call.but(out=out, return_lse=False).check() is out
    out.fill_(7)
    assert (buffer == 7).all()


@ops_with_out
def test_out_may_be_the_queries(backend, sample):
    call = sample(20).on(backend)
    expected = call.run()
    assert same_bits(call.but(out=call.tensors[0]).run(), expected)


@pytest.mark.parametrize("shift", [-100, 100])
def test_out_may_overlap_the_keys_through_another_storage(backend, shift):
    call = cases.prefill([260], heads=(1, 1), causal=False).on(backend)
    buffer = call["k"].new_empty(460, 1, 64)
    k, out = (torch.from_dlpack(buffer[start : start + 260]) for start in (100, 100 + shift))
    call.check(call.but(k=k.copy_(call["k"]), out=out).run())


@every_op
def test_parameters_are_accepted_and_backward_raises(backend, sample):
    call = sample(20).on(backend)
    result = call.map(lambda t: torch.nn.Parameter(t, requires_grad=t.dtype in cases.DTYPES)).run()
    assert same_bits([output.detach() for output in result], call.run())
    with pytest.raises(RuntimeError, match="inference only"):
        result[0].float().sum().backward()


@every_op
def test_inference_mode(backend, sample):
    with torch.inference_mode():
        sample(20).on(backend).check()


@every_op
def test_autocast_and_the_default_dtype_change_nothing(backend, sample, request):
    call = sample(20).on(backend)
    expected = call.run()
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float16)
    with torch.autocast(backend.device, torch.float16):
        assert same_bits(call.run(), expected)


def largest_allocation(call):
    if call.tensors[0].is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call.run()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call.run()
    return max(event.self_cpu_memory_usage for event in profile.function_events)


def with_spare_pages(call, *names):
    return call.but(**{name: torch.cat([call[name]] * 1000) for name in names})


LARGE_PARAMETERS = {
    "prefill": lambda: with_spare_pages(cases.prefill([2], [20], page_size=16), "k", "v"),
    "mla": lambda: with_spare_pages(cases.mla([20]), "ckv_cache", "kpe_cache"),
    "qkv": lambda: cases.qkv(2, width=1024, heads=(32, 1, 1)),
    "fp8": lambda: cases.fp8(2, width=2048, heads=(32, 1, 1), prequantized="qkv"),
    "route": lambda: cases.route(2, width=8192),
}


@pytest.mark.parametrize("build", LARGE_PARAMETERS.values(), ids=LARGE_PARAMETERS)
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_a_cache_or_weight_is_never_copied_whole(backend, build, layout):
    call = build().on(backend, layout)
    assert 0 < largest_allocation(call) < max(tensor.nbytes for tensor in call.tensors)


@pytest.mark.backends("interpreter")
@pytest.mark.parametrize(
    ("capability", "op"),
    [(80, op) for op in SAMPLES if not op.startswith(("fp8", "quantize"))]
    + list(itertools.product([89, 100, 120], SAMPLES)),
)
def test_the_configurations_of_other_gpus(backend, capability, op):
    with interpreted_as(capability):
        SAMPLES[op](150).on(backend).check()


@pytest.mark.backends("cpu")
@every_op
def test_a_sweep_over_lengths_needs_no_new_code(backend, sample, monkeypatch):
    """`tests/backends/gpu/compile` counts Triton's variants, with no GPU."""
    for tokens in (1, 300):
        sample(tokens).on(backend).run()
    read = Mock(wraps=cache.read)
    monkeypatch.setattr(cache, "read", read)
    with numba.core.event.install_recorder("numba:compile") as compilations:
        for tokens in [*range(2, 40), *range(40, 300, 13)]:
            sample(tokens).on(backend).run()
    assert not compilations.buffer
    read.assert_not_called()
