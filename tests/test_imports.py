"""Imports point one way."""

import ast
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[1] / "src"

MAY_IMPORT = {
    "backends": set(),
    "ops": {"backends"},
    "reference": {"ops"},
    "transformers": {"ops"},
    "index": set(),
    "measure": {"index"},
    "bench": {"backends", "index", "measure", "ops", "reference"},
    "evaluate": {"index", "measure"},
    "cli": {"backends", "bench", "evaluate", "index", "measure"},
}
PARTS = {path.stem for path in SOURCE.glob("ridgeline/[a-z]*") if path.is_dir() or path.suffix == ".py"}


def imports(*patterns):
    """Yields each matching file's name with each dotted name that it imports, lazily or not."""
    for path in (path for pattern in patterns for path in SOURCE.glob(f"ridgeline/{pattern}")):
        package = ".".join(path.relative_to(SOURCE).parts[:-1])
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((path.name, [*module.split("."), alias.name]) for alias in node.names)


@pytest.mark.parametrize("part", sorted(PARTS))
def test_each_part_imports_only_those_below_it(part):
    used = {name[1] for _, name in imports(f"{part}.py", f"{part}/**/*.py") if name[0] == "ridgeline"}
    assert (used & PARTS) - {part} <= MAY_IMPORT[part]


def libraries(*patterns):
    return {name[0] for _, name in imports(*patterns)} - sys.stdlib_module_names - {"ridgeline"}


def test_the_ops_need_only_pytorch_numpy_and_their_compilers():
    assert libraries("ops/*/gpu.py", "backends/gpu/**/*.py") == {"torch", "triton"}
    assert libraries("ops/**/*.py", "backends/**/*.py") == {"llvmlite", "numba", "numpy", "torch", "triton"}


def test_the_index_never_imports_pytorch():
    assert not libraries("index/**/*.py") & {"numba", "torch", "triton"}
