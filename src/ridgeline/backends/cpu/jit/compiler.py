"""Three ways to write kernel code: `primitive` (LLVM), `inline` (Numba) and `routine` (Numba, cached).

Dtypes, strides and options are run-time values, so each routine is compiled exactly once per machine.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Concatenate, Protocol, cast

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import BaseNamedTuple, BaseTuple
from numba.core.types.misc import CPointer
from numba.extending import intrinsic, register_jitable

from ...._shield import shielded
from . import cache, host
from .emit import call
from .structs import struct_type


class Pointer[Item](Protocol):
    """A kernel's pointer. Adding an int moves it by that many items."""

    def __add__(self, items: int) -> "Pointer[Item]": ...
    def __getitem__(self, index: int) -> Item: ...
    def __setitem__(self, index: int, value: Item) -> None: ...


Floats = Pointer[float]
Ints = Pointer[int]

INT, FLOAT, BOOL, VOID = types.int64, types.float32, types.boolean, types.void
FLOATS, INTS = CPointer(FLOAT), CPointer(INT)
_TYPES: dict[Any, Any] = {int: INT, float: types.float64, bool: BOOL, None: VOID, Floats: FLOATS, Ints: INTS}
_OPTIONS = {"error_model": "numpy", "_nrt": False}


def numba_type(annotation: Any) -> Any:
    return _TYPES[annotation] if annotation in _TYPES else struct_type(annotation)


def group[Group: type](cls: Group) -> Group:
    """Lets primitives and routines take this named tuple by value. Any other is a struct in memory."""
    fields = [numba_type(kind) for kind in cls.__annotations__.values()]
    _TYPES[cls] = BaseTuple.from_types(fields, cls)
    return cls


def _intrinsic(
    name: str, signature: inspect.Signature, result: Any, declared: list[Any], emit: Callable[..., Any]
) -> Callable[..., Any]:
    """Kernel code may pass the arguments by position or by name. `emit` gets a group as a tuple of values."""

    def convert(context: Any, builder: ir.IRBuilder, value: ir.Value, given: Any, wanted: Any) -> Any:
        if not isinstance(wanted, BaseNamedTuple):
            return value
        fields = zip(cgutils.unpack_tuple(builder, value), given, wanted, strict=True)
        return wanted.instance_class(*(context.cast(builder, *field) for field in fields))

    def generate(context: Any, builder: ir.IRBuilder, resolved: Any, values: Any) -> ir.Value:
        arguments = zip(values, resolved.args, declared, strict=True)
        value = emit(context, builder, *(convert(context, builder, *argument) for argument in arguments))
        return context.get_dummy_value() if result is VOID else value

    def resolve(*arguments: Any, **keywords: Any) -> Any:
        _, *given = signature.bind(*arguments, **keywords).args
        # Numba converts a number to the declared type, but not a named tuple's fields.
        accepted = (
            actual if _group_class(wanted) and _group_class(actual) is _group_class(wanted) else wanted
            for actual, wanted in zip(given, declared, strict=True)
        )
        return result(*accepted), generate

    resolve.__name__, resolve.__signature__ = name, signature  # type: ignore[attr-defined]
    return intrinsic(resolve)


def _group_class(kind: Any) -> type | None:
    return kind.instance_class if isinstance(kind, BaseNamedTuple) else None


def primitive(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes `emit(builder, *values)` callable from kernel code. Each type is Numba's, or a `group`."""
    declared = [_TYPES.get(argument, argument) for argument in arguments]

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(emit)
        return _intrinsic(emit.__name__, signature, result, declared, lambda _, *values: emit(*values))

    return decorate


def inline[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Lets kernel code call the function, which is compiled into each caller."""
    return register_jitable(forceinline=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def one_of[**Arguments, Result](
    first: Callable[Arguments, Result], *others: Callable[Arguments, Result]
) -> Callable[Concatenate[int, Arguments], Result]:
    """Lets kernel code call `choose(index, *arguments)`, which runs the function at that index."""
    run: Any = first
    rest: Any = None if all(other is first for other in others) else one_of(*others)

    def run_first(index: int, *arguments: Any) -> Any:
        return run(*arguments)

    def choose(index: int, *arguments: Any) -> Any:
        return rest(index - 1, *arguments) if index else run(*arguments)

    return cast(Any, inline(choose if rest else run_first))


class Routine:
    """A function with the C calling convention, compiled and cached by itself and shared by its callers."""

    def __init__(
        self, function: Callable[..., Any], signature: Any, source: Callable[..., Any] | None = None
    ) -> None:
        """The routine is named after `source`, if the function merely wraps that."""
        source = source or function
        self.function, self.signature = function, signature
        self.symbol = f"{source.__module__}.{source.__qualname__}"
        if self.symbol in _routines:
            raise ValueError(f"expected each routine to have its own name, got {self.symbol} twice")
        _routines[self.symbol] = self
        # An edit to any other file would leave the cache's key as it is.
        self._is_cached = Path(inspect.getfile(source)) in cache.SOURCES
        self._code: bytes | None = None
        self._address = 0

    def address(self) -> int:
        if not self._address:
            code = shielded(self._find_code)
            named = [callee for callee in list(_routines.values()) if f"{callee.symbol}\0".encode() in code]
            addresses = {callee.symbol: callee.address() for callee in named if callee is not self}
            shielded(lambda: self._link(code, addresses))
        return self._address

    def _find_code(self) -> bytes:
        if self._code is None and self._is_cached:
            self._code = cache.read(self.symbol)
        if self._code is None:
            self._code = self._compile()
            # Under `NUMBA_OPT=0` the code still calls Numba's helpers, which only compiling loads.
            if self._is_cached and b"numba_" not in self._code:
                cache.write(self.symbol, self._code)
        return self._code

    def _link(self, code: bytes, callees: dict[str, int]) -> None:
        if self._address:
            return  # another thread came first, and may be running its copy
        for symbol, address in callees.items():
            llvm.add_symbol(symbol, address)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self._address = self._engine.get_function_address(self.symbol)

    def _compile(self) -> bytes:
        # Numba links what it compiles, which needs every symbol to exist. That copy is never run.
        for callee in list(_routines.values()):
            llvm.add_symbol(callee.symbol, callee._address or 1)
        with _jit_enabled():
            compiled = numba.cfunc(self.signature, **_OPTIONS)(self.function)
        module = llvm.parse_assembly(compiled.inspect_llvm())
        for value in (*module.functions, *module.global_variables):
            if value.name == compiled.native_name:
                value.name = self.symbol
            elif not value.is_declaration and not value.name.startswith("llvm."):
                value.linkage = "internal"
        # Dropping the dead exception paths leaves code that loads without Numba's slow start-up.
        machine = _target_machine()
        passes = llvm.create_new_module_pass_manager()
        passes.add_ipsccp_pass()
        passes.add_simplify_cfg_pass()
        passes.add_global_dead_code_eliminate_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return machine.emit_object(module)


def routine[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Lets kernel code call the function out of line. Its annotations give its types."""
    signature = inspect.signature(function)
    result, parameters = numba_type(signature.return_annotation), signature.parameters.values()
    declared = [numba_type(parameter.annotation) for parameter in parameters]
    symbol = Routine(function, result(*declared)).symbol

    def emit(context: Any, builder: ir.IRBuilder, *values: Any) -> ir.Value:
        arguments = (
            context.make_tuple(builder, kind, value) if _group_class(kind) else value
            for kind, value in zip(declared, values, strict=True)
        )
        return call(builder, symbol, context.get_value_type(result), *arguments)

    context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return _intrinsic(function.__name__, inspect.Signature([context, *parameters]), result, declared, emit)


@contextmanager
def _jit_enabled() -> Iterator[None]:
    """`NUMBA_DISABLE_JIT` runs a user's own functions as Python, which kernel code can't be."""
    numba.config.reload_config()  # or compiling would do so, and undo the change
    was_disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, False
    try:
        yield
    finally:
        numba.config.DISABLE_JIT = was_disabled


def _target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(host.TRIPLE)
    return target.create_target_machine(
        cpu=host.CPU_NAME,
        features=",".join(f"+{feature}" for feature in sorted(host.FEATURES)),
        opt=3,
        reloc="static" if target.name.startswith("x86") else "default",
        jit=True,
    )


_routines: dict[str, Routine] = {}
