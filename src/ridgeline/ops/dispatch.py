"""Registers ops with torch.library and sends each call to its device's back end.

A model repeats a call in every layer with nothing changed but addresses and values. So what depends only on a
call's signature (its tensors' layouts and its options) is worked out once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling, is_dynamo_compiling

from .._eager import resolve_imports
from .._shield import shielded
from .declaration import Arguments, Declaration, as_outputs, as_result
from .observers import is_observed
from .storage import Extent, find_unbacked, last_overlaps, measure, require_backed
from .transforms import is_transformed, register_transforms

BACKENDS = {"cpu": "cpu", "cuda": "gpu"}
MOST_SIGNATURES = 1024  # for each op

Tensors = tuple[Any, ...]
Options = tuple[Any, ...]
Repeat = Callable[..., None]
Check = Callable[[Arguments], None]
Fill = Callable[[ModuleType, Arguments, list[Tensor]], Repeat | None]
Output = tuple[tuple[Any, ...], torch.dtype | None]

_LIBRARY = torch.library.Library("ridgeline", "DEF")
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


@dataclass(slots=True)
class _Call:
    """What is known of a signature."""

    options: Options
    extents: list[Extent]
    written: list[int]  # the places of the tensors that the op writes to
    outputs: list[Output] | None = None  # those that have to be allocated
    repeat: Repeat | None = None


class Op:
    """An op, put together by three decorators: `declare`, `check` and `fill`."""

    def __init__(self) -> None:
        self._checked: dict[Any, _Call] = {}

    def declare[Function: Callable[..., Any]](self, function: Function) -> Function:
        """Makes the public function from one with its name, annotated signature and docstring.

        The body is given checked arguments, and returns the result with its tensors empty and contiguous. In
        place of a named tuple, it is given that tuple's first field. The first tensor can't be None.
        """
        self._declared = declared = Declaration(function)
        name = _LIBRARY.define(declared.schema(), tags=(torch.Tag.pt2_compliant_tag,))
        self._registered = getattr(torch.ops.ridgeline, name).default
        as_schema = as_result if declared.written else list

        def run(*flat: Any) -> Any:
            if is_dynamo_compiling():
                return torch.compiler.disable(run)(*flat)
            return as_schema(self._run_dispatched(*flat))

        def allocate(*flat: Any) -> Any:
            return as_schema(declared.allocate(declared.arguments(*flat)))

        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(self._registered, allocate, lib=_LIBRARY)
        register_transforms(self._registered, allocate, declared.written)
        return declared.forward_to(self._call)

    def check(self, function: Check) -> Check:
        """`function(args)` raises if the arguments are bad. It reads no tensor's values."""
        self._check = function
        return function

    def fill(self, function: Fill) -> Fill:
        """`function(backend, args, outputs)` computes the op with its `cpu` or `gpu` module.

        It may return `repeat(*tensors, *outputs)`, which then stands in for it on that signature.
        That must keep no tensor, and so not `args`.
        """
        self._fill = function
        return function

    def _call(self, tensors: Tensors, options: Options, out: Tensor | None) -> list[Tensor]:
        """Returns the outputs, the first of them in `out` if that is given."""
        if not is_compiling() and (outputs := self._run_directly(tensors, options, out)) is not None:
            return outputs
        options = self._accept(tensors, options, out)
        return _copy_first(as_outputs(self._registered(*tensors, *options)), out)

    def _accept(self, tensors: Tensors, options: Options, out: Tensor | None = None) -> Options:
        self._check(self._declared.arguments(*tensors, *options, out))
        return self._declared.convert(options)

    def _run_directly(self, tensors: Tensors, options: Options, out: Tensor | None) -> list[Tensor] | None:
        """Returns None if the call needs PyTorch's dispatcher."""
        if is_dynamo_compiling():
            # After a graph break, torch.compile would compile each function below, down to Numba's own.
            # As a decorator, `disable` would take a second to import and slow every call.
            return torch.compiler.disable(self._run_directly)(tensors, options, out)
        if is_observed():
            return None
        given = tensors if out is None else (*tensors, out)
        try:
            signature = _signature(given, options)
            call = self._checked.get(signature)
        except (RuntimeError, TypeError):
            return None  # a tensor without strides or an unhashable option, which the check names
        if call is None:
            if signature is None:
                return None
            options = self._accept(tensors, options, out)
            if tensors[0].is_meta:
                return None
            call = self._remember(signature, given, options)
        if find_unbacked(given, call.extents) is not None:
            return None
        if out is not None:
            if last_overlaps(given, call.extents):
                return _copy_first(self._run_dispatched(*tensors, *call.options), out)
            increment_version(out)
        return self._run(call, tensors, out)

    def _run_dispatched(self, *arguments: Any) -> list[Tensor]:
        """Checks again, since an exported program takes tensors of any dtype or device."""
        names = self._declared.tensor_names
        tensors, options = arguments[: len(names)], arguments[len(names) :]
        signature = _signature(tensors, options)
        call = self._checked.get(signature) or self._remember(
            signature, tensors, self._accept(tensors, options)
        )
        require_backed(names, tensors, call.extents)
        return self._run(call, tensors)

    def _remember(self, signature: Any, tensors: Tensors, options: Options) -> _Call:
        written = [place for place in self._declared.written if tensors[place] is not None]
        call = _Call(options, measure(tensors), written)
        if signature is not None:
            if len(self._checked) >= MOST_SIGNATURES:
                self._checked.clear()
            self._checked[signature] = call
        return call

    def _run(self, call: _Call, tensors: Tensors, out: Tensor | None = None) -> list[Tensor]:
        first = tensors[0]
        if first.is_cuda and first.get_device() != torch.cuda.current_device():
            with torch.cuda.device(first.device):
                return self._run(call, tensors, out)
        if call.written:
            increment_version([tensors[place] for place in call.written])
        outputs, repeat = [] if out is None else [out], call.repeat
        arguments = None if repeat else self._declared.arguments(*tensors, *call.options, out)
        if call.outputs is None:
            allocated = self._declared.allocate(arguments)[len(outputs) :]
            call.outputs = [_describe_output(output, first) for output in allocated]
            outputs += allocated
        else:
            for sizes, dtype in call.outputs:
                outputs.append(first.new_empty(*sizes, dtype=dtype) if dtype else first.new_empty(*sizes))
        if repeat is not None:
            repeat(*tensors, *outputs)
        elif any(map(Tensor.numel, outputs)) or any(tensors[place].numel() for place in call.written):
            call.repeat = self._fill(self._find_backend(first), arguments, outputs)
        return outputs

    def _find_backend(self, tensor: Tensor) -> ModuleType:
        if not (tensor.is_cpu or tensor.is_cuda):
            raise ValueError(f"expected tensors on a CPU or a CUDA device, got {tensor.device}")
        return _import_backend(self._declared.package, BACKENDS["cpu" if tensor.is_cpu else "cuda"])


def on_rows(fill: Callable[..., Repeat | None], x: Tensor, *others: Any) -> Repeat | None:
    """Calls a back end's function with x's leading axes flattened, which back ends don't see."""
    rows = x if x.ndim == 2 else x.flatten(0, -2) if x.ndim > 2 else x[None]
    repeat = fill(rows, *others)
    is_copy = rows is not x and rows.data_ptr() != x.data_ptr()
    return None if is_copy else repeat  # a copy has to be made every time


@cache
def _import_backend(package: str, name: str) -> ModuleType:
    def load() -> ModuleType:
        backend = import_module(f".{name}", package)
        resolve_imports("ridgeline.ops", "ridgeline.backends")
        return backend

    return shielded(load)


def _signature(tensors: Tensors, options: Options) -> tuple[Any, ...] | None:
    """All that checks and back ends may depend on, or None if a tensor needs the dispatcher."""
    needs_graph = torch.is_grad_enabled()
    # Types too, because 1, 1.0 and True are equal.
    signature = [BACKENDS["cpu"], torch.get_num_threads(), *options, *map(type, options)]
    for tensor in tensors:
        if tensor is None:
            signature.append(None)
        elif type(tensor) not in _PLAIN_TENSORS or (needs_graph and tensor.requires_grad) or tensor.is_neg():
            return None
        else:
            signature += tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu or tensor.device
    return tuple(signature)


def _describe_output(output: Tensor, first: Tensor) -> Output:
    """What `first.new_empty` parses fastest: bare sizes, and a dtype only where it differs."""
    return tuple(output.shape) or ((),), None if output.dtype == first.dtype else output.dtype


def _copy_first(outputs: list[Tensor], out: Tensor | None) -> list[Tensor]:
    if out is None:
        return outputs
    # `copy_` doesn't check that its target has memory.
    if not is_compiling() and type(out) in _PLAIN_TENSORS and not out.is_meta and not is_transformed(out):
        require_backed(["out"], [out], measure([out]))
    return [out.copy_(outputs[0]), *outputs[1:]]
