"""The references against values worked out by hand and against PyTorch's own operators."""

import math

import pytest
import torch
from torch.nn import functional as F

from ridgeline import reference
from ridgeline.measure.check import Mismatch
from support import cases
from support.cases import FP32

LOG2 = math.log(2)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=torch.float64), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    ("options", "weights", "sink"),
    [
        ({"sm_scale": LOG2}, [1, 2, 4], 0),
        ({"sm_scale": LOG2, "window_left": 1}, [0, 2, 4], 0),
        ({"sm_scale": LOG2, "sinks": doubles([math.log(9)])}, [1, 2, 4], 9),
        # tanh(ln 2) = 3/5 and tanh(ln 4) = 15/17
        ({"sm_scale": 5 * LOG2, "softcap": 5}, [1, math.exp(3), math.exp(75 / 17)], 0),
        ({}, [1, math.exp(1 / 2), math.e], 0),
    ],
    ids=["plain", "window", "sink", "softcap", "default-scale"],
)
def test_prefill_of_one_query_with_logits_0_1_2(options, weights, sink):
    q = doubles([[[1, 0, 0, 0]]])
    k = doubles([[[j, 5, 5, 5]] for j in range(3)])
    v = torch.eye(3, dtype=torch.float64)[:, None]
    bounds = cases.indptr([1]), cases.indptr([3])
    out, lse = reference.ragged_prefill(q, k, v, *bounds, return_lse=True, **options)
    total = sum(weights) + sink
    assert_same(out, [[[weight / total for weight in weights]]])
    assert_same(lse, [[math.log2(total)]])


@pytest.mark.parametrize("causal", [True, False])
def test_prefill_is_pytorchs_attention_per_request(causal):
    lengths = [600, 7]
    call = cases.prefill(lengths, heads=(6, 2), dims=(32, 16), causal=causal)
    requests = zip(*(call[name].double().transpose(0, 1).split(lengths, 1) for name in "qkv"), strict=True)
    expected = [F.scaled_dot_product_attention(*qkv, is_causal=causal, enable_gqa=True) for qkv in requests]
    assert_same(call.oracle()[0], torch.cat(expected, 1).transpose(0, 1))


def test_prefill_reads_slots_through_the_table():
    v = doubles([[0, 1], [10, 20], [100, 200]]).view(3, 2, 1, 1)
    paging = {
        "block_table": torch.tensor([[2, 0, 1]]),
        "kv_starts": torch.tensor([1]),
        "kv_lens": torch.tensor([5]),
    }
    out = reference.ragged_prefill(doubles([[[0]], [[0]]]), v, v, cases.indptr([2]), **paging)
    assert_same(out.flatten(), [(200 + 0 + 1) / 3, (200 + 0 + 1 + 10) / 4])


@pytest.mark.parametrize("stale", [math.nan, math.inf])
@pytest.mark.parametrize("causal", [True, False])
def test_prefill_ignores_what_lies_behind_the_window(stale, causal):
    q, k, v = torch.zeros(1, 1, 16), torch.zeros(4, 1, 16), torch.ones(4, 1, 16)
    k[:2] = v[:2] = stale
    bounds = cases.indptr([1]), cases.indptr([4])
    assert torch.equal(reference.ragged_prefill(q, k, v, *bounds, window_left=1, causal=causal), q + 1)


def test_mla_adds_both_products_and_returns_latents():
    ckv, kpe = doubles([[[1, 0]], [[9, 9]], [[0, 1]]]), doubles([[[0]], [[9]], [[3]]])
    pages = cases.indptr([2]), torch.tensor([2, 0])
    q_nope, q_pe = doubles([[[1, 0]]]), doubles([[[1]]])
    out, lse = reference.mla_decode(q_nope, q_pe, ckv, kpe, *pages, sm_scale=LOG2, return_lse=True)
    assert_same(out, [[[2 / 10, 8 / 10]]])
    assert_same(lse, [[math.log2(10)]])


def test_merge_weights_parts_by_their_sums():
    out, lse = reference.merge_attention(doubles([[10, 0]]), doubles([3]), doubles([[0, 10]]), doubles([1]))
    assert_same(out, [[8, 2]])
    assert_same(lse, [math.log2(10)])


def test_qkv_is_three_linear_layers():
    call = cases.qkv(2, 3, biases="qv").map(torch.Tensor.double)
    for name, output in zip("qkv", call.plain(), strict=True):
        assert_same(
            output, F.linear(call["x"], call[f"{name}_weight"], call[f"{name}_bias"]).view(2, 3, -1, 64)
        )


def test_quantisation_rounds_to_even_within_each_block():
    weight = torch.zeros(129, 130)
    weight[0, :4], weight[127, 127] = torch.tensor([17, 19, -3.1, 2**-10]), 448
    weight[0, 128:], weight[128, 0] = torch.tensor([-896, 34]), 7
    data, scale = reference.quantize_fp8_weight(weight)
    assert torch.equal(scale, torch.tensor([[1, 2], [1 / 64, 1e-12]]))
    assert data[0, :4].tolist() == [16, 20, -3, 0]
    assert data[0, 128:].tolist() == [-448, 16]
    assert data[128, 0].item() == 448


def test_the_scale_is_a_product_with_the_rounded_reciprocal():
    peaks = 1 + torch.arange(128) / 128
    scale = reference.quantize_fp8_weight(peaks.repeat_interleave(128)[None]).scale[0]
    # fp32(1/448) is 9586981 / 2^32, and float64 holds its product with 8 bits exactly.
    assert torch.equal(scale, (peaks.double() * 9586981 / 2**32).float())
    assert not torch.equal(scale, (peaks.double() / 448).float())


def test_fp8_multiplies_quantised_values_then_normalises():
    # Each token has its own scale: 17 rounds to 16, and 38 to 2 · 20.
    x = doubles([[448, 17], [896, 38]])
    weight, bias = doubles([[0, 448], [0, 19]]), doubles([1, -1])
    norm = doubles([2, 3])
    q, k, v = reference.fp8_qkv_projection(
        x, weight, weight, weight, bias, bias, None, head_dim=2, q_norm_weight=norm, eps=0.5
    )
    product = doubles([[[16 * 448, 16 * 20]], [[40 * 448, 40 * 20]]])
    assert_same(v, product)
    assert_same(k, product + bias)
    assert_same(q, F.rms_norm(product + bias, [2], norm, eps=0.5))


@pytest.mark.parametrize(
    ("options", "ids", "weights"),
    [
        ({}, [0, 4], [0.9 / 1.7, 0.8 / 1.7]),
        ({"renormalize": False, "scale": 10}, [0, 4], [9, 8]),
        ({"top_k": 4, "renormalize": False}, [0, 2, 4, 3], [0.9, 0.6, 0.8, 0.6]),
        ({"num_groups": 3}, [2, 3], [0.5, 0.5]),
        ({"num_groups": 3, "group_score": "max"}, [0, 1], [0.9, 0.1]),
        ({"bias": doubles([0, 1, 0, 0, 0, 0])}, [1, 0], [0.1, 0.9]),
        # The softmax of log-odds is proportional to the odds: 9, 1/9, 3/2, 3/2, 4 and 1/4.
        ({"scoring": "softmax", "top_k": 1, "renormalize": False}, [0], [9 / (16 + 1 / 9 + 1 / 4)]),
    ],
    ids=["plain", "scaled", "order", "top2", "max", "bias", "softmax"],
)
def test_routing_of_six_experts(options, ids, weights):
    logits = doubles([0.9, 0.1, 0.6, 0.6, 0.8, 0.2]).logit()
    options = {"top_k": 2} | options
    for result in (
        reference.grouped_topk(logits, **options),
        reference.route_experts(doubles([2]), logits[:, None] / 2, **options),
    ):
        assert result.ids.tolist() == ids
        assert_same(result.weights, weights)


def drop_a_key(call):
    return call.but(kv_lens=call["kv_lens"] - 1)


@pytest.mark.parametrize(
    ("op", "spoil"),
    [
        ("prefill-paged", drop_a_key),
        ("prefill", lambda call: call.but(k=call["k"].flip(1), v=call["v"].flip(1))),
        ("prefill", lambda call: call.but(lse_base=math.e)),
        ("mla", drop_a_key),
        ("merge", lambda call: call.but(lse_base=math.e)),
        ("qkv", lambda call: call.but(k_bias=call["v_bias"])),
        ("fp8", lambda call: call.but(k_norm_weight=torch.ones_like(call["k_norm_weight"]))),
        ("quantize", lambda call: call.but(weight=call["weight"].to(FP32) * (1 + 2**-23))),
        ("route", lambda call: call.but(bias=None)),
        ("topk", lambda call: call.but(top_groups=5)),
    ],
)
def test_the_checks_pass_the_reference_and_fail_a_near_miss(op, spoil):
    call = cases.SAMPLES[op](20)
    call.check(call.plain())
    with pytest.raises((Mismatch, AssertionError)):
        call.check(spoil(call).plain())
