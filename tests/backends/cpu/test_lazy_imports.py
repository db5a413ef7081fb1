"""The ops work in a process that has made every one of Ridgeline's imports lazy."""

import json
import sys
from importlib.util import find_spec

import pytest

from backends.cpu.workloads import run_python
from ridgeline.bench.export import sol_files

LAZILY = """
import sys
sys.set_lazy_imports_filter(lambda importer, *_: (importer or "").startswith("ridgeline"))
sys.set_lazy_imports("all")
"""
ON_THE_CPU = """
import torch
import ridgeline.ops
ridgeline.ops
top = torch.ops.ridgeline.grouped_topk(torch.eye(4), None, 1, 1, 1, 1.0, "sigmoid", "max", True, torch.int64)
x = torch.ones(2, 16)
print(top[1].flatten().tolist(), ridgeline.qkv_projection(x, x, x, x, head_dim=2)[0].mean().item())
"""
IN_TRITON = """
import torch, types
import ridgeline
from support.backends import interpreted_as
with interpreted_as():
    ridgeline.qkv_projection(*torch.ones(4, 16, 16), head_dim=16)
modules = [module for name, module in list(sys.modules.items()) if name.startswith("ridgeline.backends")]
print(any(type(value) is types.LazyImportType for module in modules for value in vars(module).values()))
"""
IN_A_SOLUTION = """
import types
sys.path.insert(0, sys.argv[1])
import kernel
module = sys.modules["ridgeline_kernels.backends.gpu.matmul.kernel"]
print(any(type(value) is types.LazyImportType for value in vars(module).values()))
"""
pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports are new in 3.15")
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


def test_lazy_imports_reach_neither_numba_nor_cached_code(tmp_path):
    for _ in ("compiled", "cached"):
        assert run_python("-c", LAZILY + ON_THE_CPU, RIDGELINE_CACHE=tmp_path).strip() == "[0, 1, 2, 3] 16.0"


@needs_triton
def test_lazy_imports_do_not_reach_triton():
    assert run_python("-c", LAZILY + IN_TRITON, TRITON_INTERPRET=1).strip() == "False"


@needs_triton
def test_lazy_imports_do_not_reach_an_exported_solution(tmp_path):
    for source in json.loads(sol_files.solution("qkv"))["sources"]:
        (path := tmp_path / source["path"]).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source["content"], encoding="utf-8")
    assert run_python("-c", LAZILY + IN_A_SOLUTION, tmp_path).strip() == "False"
