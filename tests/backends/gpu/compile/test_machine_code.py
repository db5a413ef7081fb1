"""What the default configurations compile to, on every case of the suites."""

import re
from functools import partial

import pytest
import torch

from ridgeline.bench.suites import SUITES
from support import blank_calls as calls
from support.stand_in import GPUS, compiling_for, recording_launches

BLANK_CALLS = {
    "prefill": lambda case: calls.prefill(sum(case.q_lens), len(case.q_lens)),
    "mla": lambda case: calls.mla(sum(case.lengths), len(case.lengths)),
    "qkv": lambda case: calls.qkv(case.tokens),
    "routing": lambda case: calls.routing(case.tokens),
    "fp8": lambda case: calls.fp8(case.tokens),
}
MOST_LAUNCHES = {"prefill": 1, "mla": 2, "qkv": 1, "routing": 2, "fp8": 2}
PRODUCT_KERNELS = {"attend", "multiply_tile"}

# The whole-warpgroup and tensor-memory instructions take at least 64 rows; smaller tiles use the warp's own.
TENSOR_CORES = {90: r"\b[HQ]GMMA\b", 100: r"\bUTC[HQ]MMA\b"}
SMALL_TENSOR_CORES = r"\b[HQ]MMA\b"
WIDE_LOAD = r"\b(UTMALDG|LDGSTS\S*\.128|LDG\S*\.128)"


@pytest.mark.parametrize("capability", [90, 100])
@pytest.mark.parametrize("suite", BLANK_CALLS)
def test_default_configurations(suite, capability):
    gpu, seen = GPUS[capability], {}
    for case in SUITES[suite].full:
        with compiling_for(gpu) as kernels:
            BLANK_CALLS[suite](case)
        assert 1 <= len(kernels) <= MOST_LAUNCHES[suite], case.name
        assert sum(kernel.name in PRODUCT_KERNELS for kernel in kernels) == 1, case.name
        seen = {kernel.compiled.hash: (case, kernel) for kernel in kernels} | seen

    for case, kernel in seen.values():
        where = f"{kernel.name} on {case.name}"
        assert kernel.spills == 0, where
        assert kernel.shared_memory <= gpu.shared_memory, where
        if kernel.name in PRODUCT_KERNELS:
            product = SMALL_TENSOR_CORES if kernel.config.block_m < 64 else TENSOR_CORES[capability]
            loops = [*kernel.loops, kernel.sass]  # a short loop may be unrolled whole
            main_loop = min((loop for loop in loops if re.search(product, loop)), key=len, default=None)
            assert main_loop is not None, where
            assert re.search(WIDE_LOAD, main_loop), where


SERVING_CALLS = {
    "dense-decode": partial(calls.prefill, 1, 1, 8000, 8000),
    "paged-decode": partial(calls.prefill, 4, 4, 8000, 16),
    "windowed-decode": partial(calls.prefill, 4, 4, 8000, window_left=4095),
    "paged-chunk": partial(calls.prefill, 512, 1, 8000, 16),
    "paged-mla": partial(calls.mla, 8000, 4, page_size=16),
}


@pytest.mark.parametrize("name", SERVING_CALLS)
def test_caches_are_read_ahead_in_wide_pieces(name):
    with compiling_for(GPUS[90]) as kernels:
        SERVING_CALLS[name]()
    assert kernels[0].spills == 0
    assert any("MMA" in loop and re.search(r"LDGSTS\S*\.128", loop) for loop in kernels[0].loops)


SWEEPS = {
    "prefill": (lambda n: calls.prefill(n, 1 + n // 300), 8),
    "decode": (lambda n: calls.prefill(1, 1, n, n), 5),
    "paged-decode": (lambda n: calls.prefill(4, 4, n, 16), 7),
    "mla": (lambda n: calls.mla(4 * n, 4), 8),
    "qkv": (calls.qkv, 12),
    "routing": (calls.routing, 14),
    "fp8": (calls.fp8, 10),
}


@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep_over_lengths_compiles_few_variants(name):
    call, most = SWEEPS[name]
    with recording_launches(GPUS[90]) as launches:
        for length in torch.logspace(0, 14, 150, base=2).int().tolist():
            call(length)
    assert 1 <= len({launch.variant for launch in launches}) <= most
