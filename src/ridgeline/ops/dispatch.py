"""Registers ops with torch.library and sends each call to its device's back end.

A model repeats a call in every layer with nothing changed but addresses and values. So what depends only on a
call's signature (its tensors' layouts and its options) is worked out once.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .._eager import resolve_imports
from .._shield import shielded
from .observers import is_observed
from .storage import Extent, find_unbacked, last_overlaps, measure, require_backed
from .transforms import is_transformed, register_transforms

BACKENDS = {"cpu": "cpu", "cuda": "gpu"}
MOST_SIGNATURES = 1024  # for each op

Tensors = tuple[Any, ...]
Options = tuple[Any, ...]
Repeat = Callable[..., None]
Output = tuple[tuple[Any, ...], torch.dtype | None]

_LIBRARY = torch.library.Library("ridgeline", "DEF")
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


@dataclass(slots=True)
class _Call:
    """What is known of a signature."""

    options: Options
    extents: list[Extent]
    outputs: list[Output] | None = None  # those that have to be allocated
    repeat: Repeat | None = None


class Op:
    """An op whose arguments are tensors, of which all but the first may be None, and then options.

    `check(*arguments)` reads no tensor's values. It returns the options as the schema's types, and must
    accept those too. Given them, `allocate(*arguments)` returns empty, contiguous outputs, and
    `fill(backend, outputs, *arguments)` computes them.
    `fill` may return `repeat(*tensors, *outputs)`, which then stands in for it on that signature.
    """

    def __init__(
        self,
        schema: str,
        package: str,
        check: Callable[..., Options],
        allocate: Callable[..., list[Tensor]],
        fill: Callable[..., Repeat | None],
    ) -> None:
        self._package, self._check, self._allocate, self._fill = package, check, allocate, fill
        self._tensor_names = re.findall(r"Tensor\?? (\w+)", schema)
        self._checked: dict[Any, _Call] = {}
        name = _LIBRARY.define(f"{schema} -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
        self._registered = getattr(torch.ops.ridgeline, name).default
        _LIBRARY.impl(name, self._run_dispatched, "CompositeExplicitAutograd")
        torch.library.register_fake(self._registered, allocate, lib=_LIBRARY)
        register_transforms(self._registered, allocate)

    def __call__(self, tensors: Tensors, options: Options, out: Tensor | None = None) -> list[Tensor]:
        """Returns the outputs, the first of them in `out` if that is given."""
        if not is_compiling() and (outputs := self._run_directly(tensors, options, out)) is not None:
            return outputs
        options = self._check(*tensors, *options, *(() if out is None else (out,)))
        return _copy_first(self._registered(*tensors, *options), out)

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
            options = self._check(*tensors, *options, *given[len(tensors) :])
            if tensors[0].is_meta:
                return None
            call = self._remember(signature, given, options)
        if find_unbacked(given, call.extents) is not None:
            return None
        if out is not None:
            if last_overlaps(given, call.extents):
                return _copy_first(self._run_dispatched(*tensors, *call.options), out)
            torch.autograd.graph.increment_version(out)
        return self._run(call, tensors, out)

    def _run_dispatched(self, *arguments: Any) -> list[Tensor]:
        """Checks again, since an exported program takes tensors of any dtype or device."""
        if is_dynamo_compiling():
            return torch.compiler.disable(self._run_dispatched)(*arguments)
        count = len(self._tensor_names)
        tensors = arguments[:count]
        signature = _signature(tensors, arguments[count:])
        call = self._checked.get(signature) or self._remember(signature, tensors, self._check(*arguments))
        require_backed(self._tensor_names, tensors, call.extents)
        return self._run(call, tensors)

    def _remember(self, signature: Any, tensors: Tensors, options: Options) -> _Call:
        call = _Call(options, measure(tensors))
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
        outputs = [] if out is None else [out]
        if call.outputs is None:
            allocate = self._allocate if out is None else partial(self._allocate, out=out)
            allocated = allocate(*tensors, *call.options)[len(outputs) :]
            call.outputs = [_describe_output(output, first) for output in allocated]
            outputs += allocated
        else:
            for sizes, dtype in call.outputs:
                outputs.append(first.new_empty(*sizes, dtype=dtype) if dtype else first.new_empty(*sizes))
        if call.repeat is not None:
            call.repeat(*tensors, *outputs)
        elif any(map(Tensor.numel, outputs)):
            call.repeat = self._fill(self._find_backend(first.device), outputs, *tensors, *call.options)
        return outputs

    def _find_backend(self, device: torch.device) -> ModuleType:
        if device.type not in BACKENDS:
            raise ValueError(f"expected tensors on a CPU or a CUDA device, got {device}")
        return _import_backend(self._package, BACKENDS[device.type])


def on_rows(fill: Callable[..., Repeat | None], x: Tensor, *others: Any) -> Repeat | None:
    """Calls a back end's function with x's leading axes flattened, which back ends don't see."""
    rows = x if x.ndim == 2 else x.flatten(0, -2) if x.ndim > 2 else x[None]
    repeat = fill(rows, *others)
    return repeat if rows.data_ptr() == x.data_ptr() else None  # a copy has to be made every time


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
