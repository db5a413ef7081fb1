"""The vector width and the product instruction follow the processor, so older ones run other code."""

import platform

import llvmlite.binding as llvm
import pytest

from backends.cpu.workloads import TESTS, run_python
from ridgeline.backends.cpu.jit.instruction_sets import INSTRUCTION_SETS, LANES, find_instruction_set
from ridgeline.backends.cpu.matmul import core
from ridgeline.backends.cpu.matmul.tiles import PAIRS_BF16
from support.cases import qkv, route

RUN_TILINGS = """
import sys, pytest
from ridgeline.backends.cpu.jit.instruction_sets import LANES
from ridgeline.backends.cpu.matmul.tiles import PAIRS_BF16
print(LANES, PAIRS_BF16)
sys.exit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", "--backend", "cpu", sys.argv[1]]))
"""


def check_tilings(**environment):
    """Returns the lanes and whether bf16 pairs were multiplied."""
    return run_python(
        "-c", RUN_TILINGS, TESTS / "backends/cpu" / "test_tilings.py", **environment
    ).splitlines()[0]


@pytest.mark.skipif(LANES == 8, reason="the other tests already run on narrow vectors")
def test_results_are_right_when_held_to_avx2():
    assert check_tilings(ATEN_CPU_CAPABILITY="avx2") == "8 False"


@pytest.mark.skipif(not PAIRS_BF16, reason="the other tests already run without bf16 products")
def test_results_are_right_on_avx512_without_bf16():
    flags = llvm.get_host_cpu_features().flatten().split(",")
    older = ",".join(
        flag for flag in flags if not any(new in flag for new in ("bf16", "fp16", "amx", "avx10"))
    )
    assert check_tilings(NUMBA_CPU_NAME="icelake-server", NUMBA_CPU_FEATURES=older) == "16 False"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 may lack F16C")
def test_fp16_is_exact_without_f16c(tmp_path):
    oldest = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""}
    run_python(TESTS / "backends/cpu" / "every_fp16.py", RIDGELINE_CACHE=tmp_path, **oldest)
    # Some builds of Python export these, and others abort.
    (code,) = (path.read_bytes() for path in tmp_path.glob("cpu/*/*"))
    assert b"__extendhfsf2" not in code
    assert b"__truncsfhf2" not in code


def test_a_matrix_unit_gets_the_large_bf16_projections(monkeypatch):
    monkeypatch.setattr(core, "INSTRUCTION_SET", INSTRUCTION_SETS["AMX"])
    monkeypatch.delattr(core, "_run_kernels")
    qkv(3, 50, biases="qv").check()


def test_a_matrix_unit_leaves_the_routers_logits_in_fp32(monkeypatch):
    monkeypatch.setattr(core, "INSTRUCTION_SET", INSTRUCTION_SETS["AMX"])
    monkeypatch.delattr(core, "_run_onednn")
    route(3, 51).check()


AVX512 = "f16c avx512f avx512bw avx512dq"


@pytest.mark.parametrize(
    ("architecture", "features", "name"),
    [
        ("x86_64", f"{AVX512} avx512vbmi avx512bf16 amx-bf16", "AMX"),
        ("x86_64", f"{AVX512} avx512vbmi avx512bf16", "AVX-512 BF16"),
        ("x86_64", f"{AVX512} avx512bf16", "AVX-512"),
        ("x86_64", "f16c avx2 avx512f", "AVX2"),
        ("x86_64", "avx", "SSE2"),
        ("aarch64", "neon bf16", "Arm BF16"),
        ("aarch64", "neon", "portable"),
    ],
)
def test_a_processor_gets_the_best_instruction_set_that_it_has(architecture, features, name):
    assert (
        find_instruction_set(f"{architecture}-linux", frozenset(features.split())) is INSTRUCTION_SETS[name]
    )
