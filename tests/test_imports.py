"""Imports point one way."""

import ast
import sys
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "src" / "ridgeline"
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}

# A module belongs to the longest of these names that its own starts with. Any may import `_cache` and the
# other private modules at the top of the package.
MAY_IMPORT = {
    "backends": set(),
    "backends.cpu": {"backends"},
    "backends.gpu": {"backends"},
    "ops": {"backends", "backends.cpu", "backends.gpu"},
    "reference": {"ops"},
    "transformers": {"ops"},
    "index": set(),
    "index.formats": {"index"},
    "index.web": {"index"},
    "measure": {"index"},
    "bench": {"measure", "index", "index.formats"},
    "bench.suites": {"bench", "measure", "ops", "reference", "backends"},
    "bench.reports": {"bench", "measure", "index"},
    "bench.benchmark": {"bench", "bench.reports", "measure"},
    "bench.export": {"bench"},
    "bench.tuning": {"bench", "measure", "backends.gpu"},
    "evaluate.emulate": set(),
    "evaluate": {"evaluate.emulate", "measure", "index"},
}
MAY_IMPORT["cli"] = set(MAY_IMPORT) - {"ops", "reference", "transformers", "backends.cpu"}


def part_of(module):
    return max((part for part in MAY_IMPORT if f"{module}.".startswith(f"{part}.")), key=len, default=None)


@cache
def imports(path):
    """Each dotted name that the file imports, at its top, in a function or only for type checkers."""
    package, names = ".".join(path.relative_to(PACKAGE.parent).parts[:-1]), set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names |= {f"{module}.{alias.name}" for alias in node.names}
    return names


def our_imports(module):
    """The modules of this package that it imports, or takes a name from."""
    names = [name.partition(".")[2] for name in imports(MODULES[module]) if name.startswith("ridgeline.")]
    return {name if name in MODULES else name.rpartition(".")[0] or "__init__" for name in names} - {module}


def test_every_public_module_has_its_place():
    assert [module for module in MODULES if not part_of(module) and not module.startswith("_")] == []


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_each_part_imports_only_those_below_it(part):
    modules, allowed = (
        [module for module in MODULES if part_of(module) == part],
        MAY_IMPORT[part] | {part, None},
    )
    assert modules
    assert [
        (one, other) for one in modules for other in our_imports(one) if part_of(other) not in allowed
    ] == []


def test_the_parts_form_no_circle():
    TopologicalSorter(MAY_IMPORT).prepare()


@pytest.mark.parametrize("package", sorted({part.partition(".")[0] for part in MAY_IMPORT}))
def test_the_modules_form_no_circle(package):
    inside = [module for module in MODULES if module.partition(".")[0] == package]
    TopologicalSorter({module: our_imports(module) for module in inside}).prepare()


def libraries(*patterns):
    names = {name for pattern in patterns for path in PACKAGE.glob(pattern) for name in imports(path)}
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {"ridgeline"}


def test_the_ops_need_only_pytorch_numpy_and_their_compilers():
    assert libraries("ops/*/gpu*.py", "backends/gpu/**/*.py") == {"torch", "triton"}
    assert libraries("ops/**/*.py", "backends/**/*.py") == {"llvmlite", "numba", "numpy", "torch", "triton"}


def test_the_index_never_imports_pytorch():
    assert not libraries("index/**/*.py") & {"numba", "torch", "triton"}
