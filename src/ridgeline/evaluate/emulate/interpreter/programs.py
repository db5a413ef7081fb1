"""Runs a kernel's programs in place, with arguments and loop indices typed as the compiler types them."""

import ast
import dataclasses
import inspect
import itertools
import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partialmethod
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.autotuner import Autotuner

GRID_LIMITS = (2**31 - 1, 65535, 65535)

# Encloses a launch. It gets the arguments by name and the programs' ids, which it may reorder in place.
Supervisor = Callable[[dict[str, Any], list[tuple[int, ...]]], AbstractContextManager[Any]]


def _to_kernel_value(value: Any) -> Any:
    if isinstance(value, tl.constexpr):
        return value.value
    if isinstance(value, tuple):
        return stock._tuple_create(value, [_to_kernel_value(item) for item in value])
    if isinstance(value, bool):
        return stock.interpreter_semantic.to_tensor(value)
    if isinstance(value, float):
        return tl.tensor(stock.interpreter_builder.get_fp32(value), tl.float32)
    return stock._implicit_cvt(value)


def _run(
    kernel: Any, supervise: Supervisor | None, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any
) -> None:
    if warmup:
        return
    body = kernel.rewrite()
    bound = inspect.signature(body).bind(*args, **{k: v for k, v in kwargs.items() if k in kernel.arg_names})
    bound.apply_defaults()
    given = bound.arguments
    constexprs = stock.GridExecutor(body, kernel.arg_names, grid).constexprs
    values = {name: x if name in constexprs else _to_kernel_value(x) for name, x in given.items()}

    grid = (*(grid(given) if callable(grid) else grid), 1, 1)[:3]
    if any(size > limit for size, limit in zip(grid, GRID_LIMITS, strict=True)):
        raise ValueError(f"grid {grid} exceeds CUDA's limits {GRID_LIMITS}")
    programs = list(itertools.product(*map(range, grid)))

    stock.interpreter_builder.set_grid_dim(*grid)
    supervision = supervise(given, programs) if supervise else nullcontext()
    with supervision, np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN")
        for program in programs:
            stock.interpreter_builder.set_grid_idx(*program)
            body(**values)


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function.rewrite()(*args, **kwargs)


def _runtime_range(*limits: Any, step: Any = None, **hints: Any) -> Iterator[Any]:
    """A loop whose index is a tensor as wide as its widest bound, so that it overflows as on a GPU."""
    bounds = [stock.interpreter_semantic.to_tensor(x) for x in (*limits, step) if x is not None]
    wide = any(x.dtype.primitive_bitwidth == 64 for x in bounds)
    for i in range(*bounds):
        yield tl.full((), i, tl.int64 if wide else tl.int32)


def _visit_for(transformer: ast.NodeTransformer, loop: ast.For) -> ast.For:
    transformer.generic_visit(loop)
    if isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) in ("range", "tl.range"):
        loop.iter.func = ast.Name("_runtime_range", ast.Load())
    return loop


def _inline_asm(asm: str, constraints: str, args: Any, dtype: Any, is_pure: bool, pack: int) -> Any:
    """A prefetch changes no value, and a program's warps run as one here, so those two can be left out."""
    if "prefetch" not in asm and asm != "bar.sync 0;":
        raise NotImplementedError(f"needs an NVIDIA GPU: the interpreter cannot run {asm!r}")
    return tl.full(args[0].shape if args else (), 0, dtype)


def _patch_language() -> None:
    """Swap the language's built-ins once; the interpreter would do it again at every function call."""
    stock._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    tl.tensor.__index__ = lambda x: int(x.handle.data.item())
    # Compile-time arguments arrive as plain ints here, so they can stand to the left of a constexpr.
    tl.constexpr.__rmod__ = lambda divisor, x: tl.constexpr(x % divisor.value)
    tl.extra.cuda.gdc_wait = tl.extra.cuda.gdc_launch_dependents = lambda: None
    tl.inline_asm_elementwise = _inline_asm


def install(supervise: Supervisor | None) -> None:
    _patch_language()
    builder = stock.interpreter_builder
    # The overflow checks triple the cost of integer arithmetic and are never reported outside debug mode.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    stock.InterpretedFunction.run = partialmethod(_run, supervise)
    stock.InterpretedFunction.__call__ = _call
    stock.ASTTransformer.visit_For = _visit_for
    # Rewritten kernels see the globals of the interpreter's module.
    stock._runtime_range = _runtime_range
    # With nothing to time, every configuration ties and the first wins.
    Autotuner._bench = lambda *args, **kwargs: [0.0, 0.0, 0.0]
    Autotuner.check_disk_cache = lambda tuner, key, configs, choose: choose()
