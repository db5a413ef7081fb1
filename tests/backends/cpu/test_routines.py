"""Each routine runs its own code, whatever it is called and however Numba is set up."""

import runpy

import pytest
import torch

from backends.cpu.workloads import run_python
from ridgeline.backends.cpu.jit import cache, compiler

FILL = """
from typing import NamedTuple

from ridgeline.backends.cpu.jit.compiler import Floats
from ridgeline.backends.cpu.jit.threads import Kernel
from ridgeline.backends.cpu.jit.vectors import floats_at

class Job(NamedTuple):
    target: int

@Kernel
def fill(job: Job, task: int, scratch: Floats) -> None:
    floats_at(job.target)[0] = {}
"""


@pytest.fixture
def fill(tmp_path, monkeypatch):
    """Defines a kernel named `fill` in a module, and returns what it writes."""
    monkeypatch.setattr(cache, "folder", lambda: tmp_path)
    monkeypatch.setattr(compiler, "_routines", compiler._routines.copy())

    def define_and_run(module, value):
        (path := tmp_path / f"{module}.py").write_text(FILL.format(value))
        names, target = runpy.run_path(str(path), run_name=module), torch.zeros(1)
        names["fill"](names["Job"](target.data_ptr()), 1, 0)
        return target.item()

    return define_and_run


def test_two_modules_may_use_one_name_and_one_module_may_not(fill):
    assert [fill("first", 1), fill("second", 2)] == [1, 2]
    with pytest.raises(ValueError, match=r"first\.fill twice"):
        fill("first", 3)


def test_code_that_the_key_does_not_cover_is_not_cached(fill):
    assert fill("outsider", 1) == 1
    del compiler._routines["outsider.fill"]  # as in a new process
    assert fill("outsider", 2) == 2


MERGE = """
import numba, torch, ridgeline
ones, lse = torch.ones(1, 1, 16), torch.zeros(1, 1)
print(ridgeline.merge_attention(ones, lse, 3 * ones, lse)[0].mean().item())
print(type(numba.njit(lambda: 0)).__name__)
"""


def test_disabling_numbas_jit_affects_only_the_users_functions(tmp_path):
    printed = run_python("-c", MERGE, NUMBA_DISABLE_JIT=1, RIDGELINE_CACHE=tmp_path)
    assert printed.split() == ["2.0", "function"]


def test_unoptimised_code_without_avx_runs_in_a_second_process_too(tmp_path):
    for _ in range(2):
        printed = run_python("-c", MERGE, NUMBA_OPT=0, NUMBA_ENABLE_AVX=0, RIDGELINE_CACHE=tmp_path)
        assert printed.split()[0] == "2.0"
