"""A wrong type or dtype raises TypeError and anything else ValueError, before any back end runs."""

import math

import pytest
import torch

import ridgeline as rl
from support.cases import SAMPLES

WRONG_TYPES = {
    "prefill": [
        ("causal", 1, "int"),
        ("return_lse", "yes", "str"),
        ("sm_scale", "0.1", "str"),
        ("sm_scale", torch.tensor(0.1), "Tensor"),
        ("window_left", 2.0, "float"),
        ("window_left", True, "bool"),
        ("softcap", "30", "str"),
        ("lse_base", "e", "str"),
        ("sinks", torch.zeros(4, dtype=torch.int32), "int32"),
        ("k", torch.Tensor.half, "float16"),
        ("v", torch.Tensor.float, "float32"),
        ("q", torch.Tensor.to_sparse, "sparse"),
        ("qo_indptr", torch.Tensor.short, "int16"),
        ("out", torch.empty(6, 4, 64), "float32"),
    ],
    "mla": [
        ("sm_scale", None, "NoneType"),
        ("q_pe", torch.Tensor.half, "float16"),
        ("ckv_cache", lambda cache: cache.to(torch.float8_e4m3fn), "float8_e4m3fn"),
        ("out", torch.empty(6, 16, 128), "float32"),
    ],
    "merge": [("out_b", torch.Tensor.half, "float16"), ("lse_a", torch.Tensor.bfloat16, "bfloat16")],
    "qkv": [
        ("head_dim", 64.0, "float"),
        ("k_weight", torch.Tensor.float, "float32"),
        ("v_bias", torch.Tensor.float, "float32"),
    ],
    "fp8": [
        ("q_weight", lambda weight: weight.to(torch.float8_e4m3fn), "no scale"),
        ("k_norm_weight", torch.Tensor.float, "float32"),
        ("eps", None, "NoneType"),
    ],
    "fp8-prequantized": [
        ("k_weight", lambda weight: weight._replace(scale=weight.scale.bfloat16()), "bfloat16"),
        ("v_weight", lambda weight: weight._replace(data=weight.data.to(torch.float8_e5m2)), "float8_e5m2"),
    ],
    "topk": [
        ("top_k", 8.0, "float"),
        ("num_groups", None, "NoneType"),
        ("scoring", 0, "int"),
        ("renormalize", 1, "int"),
        ("scale", "1", "str"),
        ("ids_dtype", torch.int16, "int16"),
    ],
}

WRONG_VALUES = {
    "prefill": [
        ("window_left", -1, "-1.*None"),
        ("softcap", 0, "0.*None"),
        ("softcap", -1.0, "-1"),
        ("sm_scale", math.nan, "nan"),
        ("sm_scale", math.inf, "inf"),
        ("lse_base", 10, "10"),
        ("q", lambda q: q[:, :3], "3"),
        ("k", lambda k: k[..., :48], "48"),
        ("v", lambda v: v[..., :40], "40"),
        ("v", lambda v: v.repeat(1, 1, 5), "320"),
        ("v", lambda v: v[1:], "32"),
        ("kv_indptr", lambda bounds: bounds[1:], "3"),
        ("qo_indptr", lambda bounds: bounds[:0], "0"),
        ("kv_lens", torch.ones(3, dtype=torch.int32), "Tensor"),
        ("kv_starts", torch.ones(3, dtype=torch.int32), "Tensor"),
        ("sinks", torch.zeros(2), "2"),
        ("out", torch.empty(6, 4, 32, dtype=torch.bfloat16), "32"),
        ("out", torch.empty(64, dtype=torch.bfloat16).expand(6, 4, 64), "strides"),
        ("out", torch.empty(6, 160, dtype=torch.bfloat16).unfold(1, 64, 32), "strides"),
        ("out", torch.empty(576, dtype=torch.bfloat16).as_strided((6, 4, 64), (64, 64, 1)), "strides"),
        ("out", torch.empty(1536, dtype=torch.bfloat16).as_strided((6, 4, 64), (255, 64, 1)), "strides"),
    ],
    "prefill-paged": [
        ("kv_lens", None, "None"),
        ("kv_indptr", torch.zeros(4, dtype=torch.int32), "Tensor"),
        ("block_table", lambda table: table[1:], "2"),
        ("kv_starts", torch.zeros(4, dtype=torch.int32), "4"),
        ("k", lambda k: k[:, :0], "0"),
    ],
    "mla": [
        ("kv_lens", None, "None"),
        ("kv_indices", None, "None"),
        ("kv_indptr", lambda bounds: bounds[1:], "6"),
        ("q_pe", lambda q: q[..., :24], "24"),
        ("q_nope", lambda q: q[..., :96], "96"),
        ("kpe_cache", lambda cache: cache[:, :3], "3"),
        ("lse_base", 10, "10"),
        ("out", torch.empty(6, 1, 16, 128, dtype=torch.bfloat16), "6, 1, 16"),
    ],
    "merge": [("out_b", lambda out: out[1:], "5"), ("lse_b", torch.Tensor.t, "4, 6"), ("lse_base", 1, "1")],
    "qkv": [
        ("head_dim", 0, "0"),
        ("k_weight", lambda weight: weight[:100], "100"),
        ("q_weight", torch.Tensor.t, "192, 256"),
        ("q_bias", lambda bias: bias[:128], "128"),
    ],
    "fp8": [("q_norm_weight", lambda weight: weight[:32], "32"), ("eps", -1.0, "-1")],
    "fp8-prequantized": [("q_weight", lambda weight: weight._replace(scale=weight.scale[:1]), "1, 2")],
    "route": [("weight", lambda weight: weight.repeat(5, 1), "1280"), ("weight", torch.Tensor.t, "192, 256")],
    "topk": [
        ("logits", lambda logits: logits.repeat(1, 5), "1280"),
        ("top_k", 0, "0"),
        ("top_k", 129, "129"),
        ("num_groups", 7, "7"),
        ("top_groups", 9, "9"),
        ("scoring", "tanh", "tanh"),
        ("group_score", "sum", "sum"),
        ("scale", math.inf, "inf"),
        ("bias", lambda bias: bias[:255], "255"),
    ],
}

FAULTS = [
    pytest.param(error, op, *fault, id=f"{op}-{fault[0]}-{fault[2]}")
    for error, table in ((TypeError, WRONG_TYPES), (ValueError, WRONG_VALUES))
    for op, faults in table.items()
    for fault in faults
]

every_op = pytest.mark.parametrize("op", SAMPLES)


def assert_refused(call, name, value, error, arrived):
    with pytest.raises(error, match=rf"\b{name}\b.*expected .*got .*{arrived}"):
        call.but(**{name: value}).run()


def tensor_arguments(call):
    return [(name, value) for name, value in call.arguments.items() if isinstance(value, torch.Tensor)]


@pytest.mark.parametrize(("error", "op", "name", "value", "arrived"), FAULTS)
def test_the_error_names_the_argument_and_what_arrived(error, op, name, value, arrived):
    call = SAMPLES[op](6)
    assert_refused(call, name, value(call[name]) if callable(value) else value, error, arrived)


@every_op
def test_every_tensor_is_checked_for_type_and_dtype(op):
    call = SAMPLES[op](6)
    for name, tensor in tensor_arguments(call):
        assert_refused(call, name, [0], TypeError, "list")
        assert_refused(call, name, tensor.double(), TypeError, "float64")


@every_op
def test_every_tensor_is_checked_for_rank(op):
    call = SAMPLES[op](6)
    for name, tensor in tensor_arguments(call):
        assert_refused(call, name, tensor.new_zeros(()), ValueError, "")


@pytest.mark.parametrize("op", [op for op in SAMPLES if op != "quantize"])
def test_every_tensor_is_checked_for_device(op):
    call = SAMPLES[op](6)
    for name, tensor in tensor_arguments(call)[1:]:
        assert_refused(call, name, tensor.to("meta"), ValueError, "meta")


def test_mla_refuses_more_than_128_heads():
    call = SAMPLES["mla"](6)
    call = call.but(q_pe=call["q_pe"].repeat(1, 9, 1))
    assert_refused(call, "q_nope", call["q_nope"].repeat(1, 9, 1), ValueError, "144")


def test_mla_refuses_two_page_lists():
    call = SAMPLES["mla"](6).but(block_table=torch.zeros(6, 1, dtype=torch.int32))
    assert_refused(call, "kv_indptr", call["kv_indptr"], ValueError, "Tensor")


def test_mla_has_no_default_scale():
    with pytest.raises(TypeError, match="sm_scale"):
        rl.mla_decode(*SAMPLES["mla"](6).tensors[:6])
