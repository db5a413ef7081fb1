"""The vector width and the product instruction follow the processor, so older ones run other code."""

import platform

import llvmlite.binding as llvm
import pytest

from backends.cpu.workloads import TESTS, run_python
from ridgeline.backends.cpu import host
from ridgeline.ops.qkv import cpu as qkv_cpu
from support.cases import qkv

RUN_TILINGS = """
import sys, pytest
from ridgeline.backends.cpu import host
from ridgeline.ops.qkv import cpu as qkv_cpu
from support.cases import qkv
print(host.LANES, host.HAS_BF16_DOT)
sys.exit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", "--backend", "cpu", sys.argv[1]]))
"""


def check_tilings(**environment):
    """Returns the lanes and whether bf16 pairs were multiplied."""
    return run_python(
        "-c", RUN_TILINGS, TESTS / "backends/cpu" / "test_tilings.py", **environment
    ).splitlines()[0]


@pytest.mark.skipif(not host.HAS_AVX512, reason="the other tests already run on narrow vectors")
def test_results_are_right_when_held_to_avx2():
    assert check_tilings(ATEN_CPU_CAPABILITY="avx2") == "8 False"


@pytest.mark.skipif(not host.HAS_BF16_DOT, reason="the other tests already run without bf16 products")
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
    monkeypatch.setattr(qkv_cpu, "HAS_MATRIX_UNIT", True)
    monkeypatch.delattr(qkv_cpu, "project")
    qkv(3, 50, biases="qv").check()
