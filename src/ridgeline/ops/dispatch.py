"""Registers ops with torch.library and sends each call to its device's back end.

A model repeats a call in every layer with nothing changed but addresses and values. So what depends only on a
call's signature (its tensors' layouts and its options) is worked out once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

BACKENDS = {"cpu": "cpu", "cuda": "gpu"}
MOST_SIGNATURES = 1024  # for each op

Tensors = tuple[Any, ...]
Options = tuple[Any, ...]
Repeat = Callable[..., None]

_LIBRARY = torch.library.Library("ridgeline", "DEF")
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


@dataclass(slots=True)
class _Call:
    """What is known of a signature."""

    options: Options
    repeat: Repeat | None = None


class Op:
    """An op whose arguments are tensors, of which all but the first may be None, and then options.

    `check(*arguments)` reads no tensor's values. It returns the options as the schema's types, and must
    accept those too. Given them, `allocate(*arguments)` returns the empty outputs, and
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
        self._tensor_count = schema.count("Tensor")
        self._checked: dict[Any, _Call] = {}
        name = _LIBRARY.define(f"{schema} -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
        self._registered = getattr(torch.ops.ridgeline, name).default
        _LIBRARY.impl(name, self._run_dispatched, "CompositeExplicitAutograd")
        torch.library.register_fake(self._registered, allocate, lib=_LIBRARY)
        torch.library.register_autograd(self._registered, _backward, setup_context=_note_inputs, lib=_LIBRARY)

    def __call__(self, tensors: Tensors, options: Options, out: Tensor | None = None) -> list[Tensor]:
        """Returns the outputs, the first of them in `out` if that is given."""
        signature = call = None
        if not torch.compiler.is_compiling() and not _is_observed():
            try:
                signature = _signature(tensors if out is None else (*tensors, out), options)
                call = self._checked.get(signature)
            except (RuntimeError, TypeError):
                signature = None  # a tensor without strides or an unhashable option, which the check names
        if call is None:
            if torch.jit.is_tracing():
                raise RuntimeError("Ridgeline's ops don't support torch.jit.trace; use torch.export")
            options = self._check(*tensors, *options, *(() if out is None else (out,)))
            if signature is None or tensors[0].is_meta:
                return _copy_first(self._registered(*tensors, *options), out)
            call = self._remember(signature, options)
        if out is not None:
            if _shares_memory(out, tensors):
                return _copy_first(self._run_dispatched(*tensors, *call.options), out)
            torch.autograd.graph.increment_version(out)
        return self._run(call, tensors, out)

    def _run_dispatched(self, *arguments: Any) -> list[Tensor]:
        """Checks again, since an exported program takes tensors of any dtype or device."""
        tensors, options = arguments[: self._tensor_count], arguments[self._tensor_count :]
        signature = _signature(tensors, options)
        return self._run(
            self._checked.get(signature) or self._remember(signature, self._check(*arguments)), tensors
        )

    def _remember(self, signature: Any, options: Options) -> _Call:
        call = _Call(options)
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
        arguments = tensors + call.options
        outputs = self._allocate(*arguments) if out is None else self._allocate(*arguments, out=out)
        if call.repeat is not None:
            call.repeat(*tensors, *outputs)
        elif any(map(Tensor.numel, outputs)):
            call.repeat = self._fill(self._find_backend(first.device), outputs, *arguments)
        return outputs

    def _find_backend(self, device: torch.device) -> ModuleType:
        if device.type not in BACKENDS:
            raise ValueError(f"expected tensors on a CPU or a CUDA device, got {device}")
        return _import_backend(self._package, BACKENDS[device.type])


# After a graph break, torch.compile would compile each function below these, down to Numba's own. It still
# follows them from a caller. `torch.compiler.disable` would prevent that, and takes a second to import.
for _entry in (Op.__call__, Op._run_dispatched):
    _skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(_entry.__code__, eval_frame._FrameExecStrategy(_skip, _skip))


def on_rows(fill: Callable[..., Repeat | None], x: Tensor, *others: Any) -> Repeat | None:
    """Calls a back end's function with x's leading axes flattened, which back ends don't see."""
    rows = x if x.ndim == 2 else x.flatten(0, -2) if x.ndim > 2 else x[None]
    repeat = fill(rows, *others)
    return repeat if rows.data_ptr() == x.data_ptr() else None  # a copy has to be made every time


@cache
def _import_backend(package: str, name: str) -> ModuleType:
    return import_module(f".{name}", package)


def _is_observed() -> bool:
    """Whether a mode needs calls to pass PyTorch's dispatcher, which costs more than a small kernel."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd._profiler_enabled()
    )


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


def _copy_first(outputs: list[Tensor], out: Tensor | None) -> list[Tensor]:
    return outputs if out is None else [out.copy_(outputs[0]), *outputs[1:]]


def _shares_memory(out: Tensor, tensors: Tensors) -> bool:
    """By address, since NumPy and DLPack give each view of one buffer a storage of its own."""
    written = out.untyped_storage()
    start, size = written.data_ptr(), written.nbytes()
    for tensor in tensors:
        if tensor is not None:
            read = tensor.untyped_storage()
            if -read.nbytes() < read.data_ptr() - start < size:
                return True
    return False


def _note_inputs(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    ctx.differentiable = [
        (value.shape, value.dtype) if isinstance(value, Tensor) and value.requires_grad else None
        for value in inputs
    ]


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    # torch.compile traces this ahead of time, so the refusal is an op that fails only when it runs.
    return tuple(like and torch.ops.ridgeline.no_backward(gradients, *like) for like in ctx.differentiable)


def _refuse_backward(gradients: list[Tensor], shape: list[int], dtype: torch.dtype) -> Tensor:
    raise RuntimeError("Ridgeline's ops are for inference only and have no backward")


_LIBRARY.define("no_backward(Tensor[] gradients, SymInt[] shape, ScalarType dtype) -> Tensor")
_LIBRARY.impl("no_backward", _refuse_backward, "CompositeExplicitAutograd")
torch.library.register_fake(
    "ridgeline::no_backward",
    lambda gradients, shape, dtype: gradients[0].new_empty(shape, dtype=dtype),
    lib=_LIBRARY,
)
