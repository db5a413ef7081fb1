"""Argument checks. Each error names the argument, what was expected and what arrived."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int32, torch.int64)
# An int, since under `dynamic=True` a global float makes torch.compile trace everything twice.
FP32_MAX = int(torch.finfo(torch.float32).max)
INT32_MAX = 2**31 - 1

Shape = Sequence[int | str]  # a name stands for an axis of any size


def tensor(
    name: str,
    value: object,
    dtypes: Sequence[torch.dtype],
    shape: Shape | None,
    device: torch.device | None = None,
) -> torch.Size:
    """Returns the shape of a tensor that fits. With `shape=None`, any but a scalar does."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name}: expected dtype {_either(dtypes)}, got {value.dtype}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name}: expected a dense tensor, got a sparse or nested one")
    if device is not None and value.device != device:
        raise ValueError(
            f"{name}: expected a tensor on {device}, like the first argument, got {value.device}"
        )
    actual = value.shape
    if shape is None:
        if not actual:
            raise ValueError(f"{name}: expected at least one axis, got a scalar")
        return actual
    if len(actual) == len(shape):
        for axis, expected in enumerate(shape):
            if type(expected) is not str and actual[axis] != expected:
                break
        else:
            return actual
    raise ValueError(f"{name}: expected shape [{', '.join(map(str, shape))}], got {list(actual)}")


def output(value: Tensor | None, shape: Shape, like: Tensor) -> None:
    if value is None:
        return
    tensor("out", value, (like.dtype,), shape, like.device)
    writable("out", value)


def writable(name: str, value: Tensor) -> None:
    """No two of its elements may share memory."""
    if value.is_contiguous():
        return
    # Each axis must step over all that the finer ones span. Pairwise, since symbolic strides can't be sorted.
    axes = [(size, stride) for size, stride in zip(value.shape, value.stride(), strict=True) if size > 1]
    for at, (_, stride) in enumerate(axes):
        if stride <= sum([(size - 1) * step for size, step in axes[:at] + axes[at + 1 :] if step <= stride]):
            raise ValueError(
                f"{name}: expected axes that neither overlap nor interleave, got strides {value.stride()}"
            )


def filled(name: str, size: int) -> int:
    """For an axis's size, which may be symbolic: an upper bound would constrain an exported program."""
    if size < 1:
        raise ValueError(f"{name}: expected at least 1, got {size}")
    return size


def integer(name: str, value: Any, least: int, most: int = INT32_MAX, hint: str = "") -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, Integral | torch.SymInt):
            raise TypeError(f"{name}: expected an int, got {type(value).__name__}")
        value = int(value)
    if not least <= value <= most:
        expected = f"{least} to {most}" if most < INT32_MAX or value > most else f"at least {least}"
        raise ValueError(f"{name}: expected {expected}, got {value}{hint}")
    return value


def number(name: str, value: Any) -> float:
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, Real | torch.SymFloat | torch.SymInt):
            raise TypeError(f"{name}: expected a number, got {type(value).__name__}")
        value = value if type(value) is int else float(value)  # an int may be too large to convert
    if not -FP32_MAX <= value <= FP32_MAX:
        raise ValueError(f"{name}: expected a number that is finite in fp32, got {value}")
    return float(value)


def flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        kind = f"{type(value).__module__}.{type(value).__name__}"  # NumPy's is also named bool
        raise TypeError(f"{name}: expected a bool, got {kind.removeprefix('builtins.')}")


def choice(name: str, value: object, options: Sequence[object], kind: type = object) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name}: expected {_either(options)}, got {type(value).__name__}")
    if value not in options:
        raise ValueError(f"{name}: expected {_either(options)}, got {value!r}")


def absent(reason: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name}: expected None {reason}, got {type(value).__name__}")


def present(reason: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is None:
            raise ValueError(f"{name}: expected a tensor {reason}, got None")


def lse_base(value: object) -> None:
    base = value if type(value) is int else number("lse_base", value)
    if base != 2 and base != math.e:
        raise ValueError(f"lse_base: expected 2 or math.e, got {value}")


def lse_scale(base: float) -> float:
    """Returns the factor that turns a base-2 logarithm into one in that base."""
    return math.log(2, base)


def _either(options: Sequence[object]) -> str:
    *others, last = map(repr, options)
    return f"{', '.join(others)} or {last}" if others else last
