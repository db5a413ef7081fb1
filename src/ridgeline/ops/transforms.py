"""The ops under PyTorch's transforms: they map over a batch, and refuse to give a derivative."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .declaration import as_outputs, as_result

Allocate = Callable[..., Any]

_LIBRARY = torch.library.Library("ridgeline", "FRAGMENT")


def register_transforms(op: Any, allocate: Allocate, written: Sequence[int]) -> None:
    """`written` has the places of the arguments that the op writes to."""
    # `register_autograd` would drop tangents without a word.
    _LIBRARY.impl(op, partial(_run_without_derivatives, op, written), "Autograd", with_keyset=True)
    torch.library.register_vmap(op, partial(_run_each, op, allocate, written), lib=_LIBRARY)


def is_transformed(tensor: Tensor) -> bool:
    """Whether this is one of `torch.func`'s wrappers, which have no memory of their own."""
    return torch.func.debug_unwrap(tensor, recurse=False) is not tensor


def _run_each(
    op: Any,
    allocate: Allocate,
    written: Sequence[int],
    batch: Any,
    axes: Sequence[int | None],
    *arguments: Any,
) -> tuple[Any, Any]:
    """One call for each item, so an item's bits are those that it would have alone."""
    if any(arguments[place] is not None and axes[place] is None for place in written):
        raise ValueError(f"{op.name()}: expected vmap to map over every tensor that the op writes to")

    def replace(pick: Callable[[Tensor], Tensor]) -> list[Any]:
        pairs = zip(arguments, axes, strict=True)
        return [value if axis is None else pick(value.movedim(axis, 0)) for value, axis in pairs]

    if batch.batch_size == 0:
        item_outputs = as_outputs(allocate(*replace(lambda items: items.new_empty(items.shape[1:]))))
        outputs = [output.new_empty(0, *output.shape) for output in item_outputs]
    else:
        results = [op(*replace(partial(torch.select, dim=0, index=at))) for at in range(batch.batch_size)]
        outputs = [torch.stack(parts) for parts in zip(*map(as_outputs, results), strict=True)]
    return as_result(outputs) if written else outputs, 0 if outputs else None


def _run_without_derivatives(op: Any, written: Sequence[int], keys: Any, *arguments: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():  # as the frame after a graph break, not as part of a graph
        return torch.compiler.disable(_run_without_derivatives)(op, written, keys, *arguments)
    tensors = [value for value in arguments if isinstance(value, Tensor)]
    if any(unpack_dual(tensor).tangent is not None for tensor in tensors):
        _refuse("forward-mode derivative")
    tracked = [tensor for tensor in tensors if tensor.requires_grad] if torch.is_grad_enabled() else ()
    if not tracked:
        return op.redispatch(keys.remove(keys.highestPriorityTypeId()), *arguments)
    if any(map(is_transformed, tracked)):
        _refuse("backward")  # `torch.func` tracks only what it is about to differentiate
    outputs = _NoBackward.apply(op, *arguments)
    if not written:
        return list(outputs)
    for place in written:
        if arguments[place] is not None:
            _Overwritten.apply(arguments[place], *tracked)
    return as_result(outputs)


class _NoBackward(torch.autograd.Function):
    """Lets parameters that require a gradient through, until someone asks for it."""

    @staticmethod
    def forward(ctx: Any, op: Any, *arguments: Any) -> tuple[Tensor, ...]:
        _note_differentiable(ctx, op, *arguments)
        return tuple(as_outputs(op(*arguments)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        # torch.compile traces this ahead of time, so the refusal is an op that fails only when it runs.
        refuse = partial(torch.ops.ridgeline.no_backward, list(gradients))
        return tuple(like and refuse(*like) for like in ctx.differentiable)


class _Overwritten(_NoBackward):
    """Puts the same refusal in the history of a tensor that an op has written to."""

    @staticmethod
    def forward(ctx: Any, target: Tensor, *sources: Tensor) -> Any:
        _note_differentiable(ctx, target, *sources)
        ctx.mark_dirty(target)
        return target


def _note_differentiable(ctx: Any, *inputs: Any) -> None:
    ctx.differentiable = [
        (value.shape, value.dtype) if isinstance(value, Tensor) and value.requires_grad else None
        for value in inputs
    ]


def _refuse(derivative: str) -> NoReturn:
    raise RuntimeError(f"Ridgeline's ops are for inference only and have no {derivative}")


_LIBRARY.define("no_backward(Tensor[] gradients, SymInt[] shape, ScalarType dtype) -> Tensor")
_LIBRARY.impl("no_backward", lambda *_: _refuse("backward"), "CompositeExplicitAutograd")
torch.library.register_fake(
    "ridgeline::no_backward",
    lambda gradients, shape, dtype: gradients[0].new_empty(shape, dtype=dtype),
    lib=_LIBRARY,
)
torch.library.register_vmap("ridgeline::no_backward", lambda *_: _refuse("backward"), lib=_LIBRARY)
