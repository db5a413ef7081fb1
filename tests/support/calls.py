"""A call of a public op that can be moved, varied, run and checked against its float64 oracle."""

from dataclasses import dataclass

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import ridgeline
from ridgeline import reference
from ridgeline.bench.suites.routing.expected import ROUTING_TIE, check_routing
from ridgeline.measure import check
from ridgeline.measure.hardware import lacks_fp8

from .layouts import LAYOUTS, same_bits


@dataclass(frozen=True)
class Call:
    op: str
    arguments: dict

    def __getitem__(self, name):
        return self.arguments[name]

    @property
    def tensors(self):
        return [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, torch.Tensor)]

    def but(self, **changes):
        return Call(self.op, self.arguments | changes)

    def map(self, function):
        return Call(self.op, tree_map_only(torch.Tensor, function, self.arguments))

    def on(self, backend, *layouts):
        """A copy on the back end's device; its tensors take the given layouts in turn."""
        names = iter((layouts or ("contiguous",)) * len(self.tensors))
        return self.map(lambda tensor: LAYOUTS[next(names)](tensor.to(backend.device)))

    def load(self, other):
        """Overwrite the tensors, in place, with those of a call of the same shapes."""
        for mine, theirs in zip(self.tensors, other.tensors, strict=True):
            mine.copy_(theirs)

    def run(self):
        if "fp8" in self.op and any(lacks_fp8(tensor.device) for tensor in self.tensors):
            pytest.skip("needs a GPU with FP8")
        return getattr(ridgeline, self.op)(**self.arguments)

    def plain(self, **options):
        inputs = {name: value for name, value in self.arguments.items() if name != "out"}
        return getattr(reference, self.op)(**inputs, **options)

    def oracle(self):
        return self.map(_to_float64).plain()

    def check(self, result=None):
        """Hold `result`, by default that of running the call, to the contract's accuracy, and return it."""
        result = self.run() if result is None else result
        _CHECKS[self.op](self, result)
        return result


def _to_float64(tensor):
    # FP8 data stays as it is: widening it would make it a weight to be quantised.
    return tensor.double() if tensor.is_floating_point() and tensor.element_size() > 1 else tensor


def _check_out_and_lse(result, oracle, plain_out, plain_lse):
    check.check_rows("out", result[0], oracle[0], plain_out)
    check.check_layout("lse", result[1], plain_lse.shape, torch.float32)
    # An lse is a logarithm: near 0, fp32's relative tolerance on the sum is an absolute one on the lse.
    tolerance = check.row_tolerance(oracle[1], plain_lse).clamp_min(check.FP32_TOLERANCE)
    check.check_within("lse", result[1], oracle[1], tolerance)


def _check_attention(call, result):
    dtype = call.tensors[0].dtype
    oracle, plain = call.oracle(), call.plain(compute_dtype=dtype)
    if call["return_lse"]:
        _check_out_and_lse(result, oracle, plain[0], call.plain()[1])
    else:
        check.check_rows("out", result, oracle, plain)


def _check_merge(call, result):
    _check_out_and_lse(result, call.oracle(), *call.plain())


def _check_projections(call, result):
    for name, actual, oracle, plain in zip("qkv", result, call.oracle(), call.plain(), strict=True):
        check.check_rows(name, actual, oracle, plain)


def _check_quantization(call, result):
    expected = call.map(torch.Tensor.cpu).plain()
    assert same_bits(result.scale, expected.scale)
    assert same_bits(result.data, expected.data)


def _check_routing(call, result):
    options = call.map(_to_float64).arguments
    logits = options.pop("logits") if "logits" in options else options.pop("x") @ options.pop("weight").T
    check_routing(result.weights, result.ids, logits, **options)

    scores = logits.softmax(-1) if options.get("scoring") == "softmax" else logits.sigmoid()
    keys = (scores if options["bias"] is None else scores + options["bias"]).gather(-1, result.ids.long())
    assert (result.ids[..., :-1].diff() > 0).all(), "all ids but the last must ascend"
    assert not (keys[..., -1:] > keys + ROUTING_TIE).any(), "the weakest expert must come last"


_CHECKS = {
    "ragged_prefill": _check_attention,
    "mla_decode": _check_attention,
    "merge_attention": _check_merge,
    "qkv_projection": _check_projections,
    "fp8_qkv_projection": _check_projections,
    "quantize_fp8_weight": _check_quantization,
    "route_experts": _check_routing,
    "grouped_topk": _check_routing,
}
