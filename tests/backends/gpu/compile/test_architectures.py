"""Every kernel compiles for every architecture. Triton itself refuses one whose shared memory doesn't fit."""

from functools import partial

import pytest
import torch

from ridgeline.backends.gpu import tables
from support import blank_calls as calls
from support.gpu_core import project_rows
from support.stand_in import GPUS, compiling_for

FP16, FP32 = torch.float16, torch.float32

CALLS = {
    "prefill-tiny": partial(calls.prefill, 7),
    "prefill-large": partial(calls.prefill, 12000, 10),
    "prefill-medium-256": partial(calls.prefill, 600, 3, widths=(256, 256), dtype=FP16),
    "prefill-large-256": partial(calls.prefill, 12000, 10, widths=(256, 256)),
    "prefill-large-paged-192": partial(calls.prefill, 4096, 2, 8000, 16, heads=(28, 4), widths=(192, 128)),
    "prefill-decode-options": partial(
        calls.prefill, 40, 40, 8000, 16, heads=(8, 1), window_left=4095, softcap=30.0, sinks=calls.empty(8)
    ),
    "prefill-fp32-256": partial(calls.prefill, 300, widths=(256, 256), dtype=FP32),
    "prefill-fp32": partial(calls.prefill, 300, dtype=FP32, causal=False),
    "mla-tiny": partial(calls.mla, 8),
    "mla-large": partial(calls.mla, 70000, 64),
    "mla-128-heads": partial(calls.mla, 4000, 4, (2, 128), 64, dtype=FP16),
    "mla-narrow": partial(calls.mla, 500, 3, (5,), 16, (128, 16)),
    "mla-fp32": partial(calls.mla, 500, dtype=FP32),
    "merge": partial(calls.merge, 100),
    "qkv-one-row": partial(calls.qkv, 1),
    "qkv-small": partial(calls.qkv, 131),
    "qkv-large": partial(calls.qkv, 8192),
    "qkv-fp32": partial(calls.qkv, 1000, hidden=200, dtype=FP32),
    "routing-small": partial(calls.routing, 8, weight_dtype=FP32),
    "routing-large": partial(calls.routing, 16384),
    "routing-mixed": partial(calls.routing, 4096, experts=1024, groups=(1, 1), dtype=FP16, weight_dtype=FP32),
    "topk": partial(calls.topk, 100),
    "fp8-decode": partial(calls.fp8, 1, prequantized=True),
    "fp8-small": partial(calls.fp8, 128),
    "fp8-large": partial(calls.fp8, 4096),
    "fp8-head-96": partial(calls.fp8, 300, 200, (4, 1, 1), 96, FP16),
    "fp8-head-512": partial(calls.fp8, 300, 256, (2, 1, 1), 512),
    "fp8-fp32": partial(calls.fp8, 300, 256, (4, 1, 1), 64, FP32),
}


@pytest.mark.parametrize("capability", GPUS)
@pytest.mark.parametrize("name", CALLS)
def test_compiles_and_fits(name, capability):
    gpu = GPUS[capability]
    with compiling_for(gpu) as kernels:
        if name.startswith("fp8") and capability < 89:
            with pytest.raises(ValueError, match=r"FP8.*sm_80"):
                CALLS[name]()
            return
        CALLS[name]()
    assert kernels
    if name in ("prefill-fp32", "prefill-fp32-256", "mla-fp32"):
        # Each operand is held in two pieces, so a poor tile spills hundreds of times.
        assert kernels[0].spills <= 32
    assert max(kernel.shared_memory for kernel in kernels) <= gpu.shared_memory


@pytest.mark.parametrize("capability", [80, 90, 100])
def test_the_matrix_core_compiles_for_many_weights_and_gathered_rows(capability):
    weights, outs = [calls.empty(256, 4096)] * 5, [calls.empty(300, 256)] * 5
    with compiling_for(GPUS[capability]) as kernels:
        project_rows(calls.empty(100, 4096), calls.indices(300), weights, [None] * 5, outs)
    (kernel,) = kernels
    assert kernel.spills == 0
    assert any("MMA" in loop and "LDGSTS" in loop for loop in kernel.loops)


HOPPER_TILES = {
    "prefill-large": {"block_n": 128, "stages": 2},
    "mla-large": {"block_n": 64, "stages": 2},
    "fp8-large": {},
}


@pytest.mark.parametrize("name", HOPPER_TILES)
def test_the_gluon_kernels_compile(name):
    """No default uses them, and Gluon's names move between releases."""
    forced = tables.intercept(lambda choice: choice.config._replace(hopper=True, **HOPPER_TILES[name]))
    with compiling_for(GPUS[90]) as kernels, forced:
        CALLS[name]()
    (kernel,) = (kernel for kernel in kernels if kernel.compiled.src.fn.is_gluon())
    assert "GMMA" in kernel.sass
    assert kernel.spills == 0


@pytest.mark.parametrize("capability", [90, 100, 120])
def test_fp32_is_rounded_to_fp8_in_one_step(capability):
    """Going through fp16 would round twice, which the interpreter can't see."""
    with compiling_for(GPUS[capability]) as kernels:
        calls.fp8(128)
    assert "cvt.rn.satfinite.e4m3x2.f32" in kernels[0].compiled.asm["ptx"]
