"""Makes the interpreter's arithmetic that of a GPU.

As shipped it holds bf16 and FP8 values as raw bits and computes on those, rounds conversions wrongly, rounds
`fma` twice, lets NaN win `maximum`, and gives TF32 products full precision.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, ScanOps, TensorHandle, _get_np_dtype

FP8 = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
FP8_VALUES = {name: torch.arange(256).to(torch.uint8).view(fp8).float().numpy() for name, fp8 in FP8.items()}
TF32_BITS = np.uint32(0xFFFFE000)

_stock_cast = InterpreterBuilder.cast_impl
_stock_binary = InterpreterBuilder.binary_op
_stock_unary = InterpreterBuilder.unary_op
_stock_dot = InterpreterBuilder.create_dot


def _is_raw_bits(dtype: tl.dtype) -> bool:
    return dtype.scalar.name in ("bf16", *FP8)


def _widen(x: TensorHandle) -> TensorHandle:
    match x.dtype.scalar.name:
        case "bf16":
            return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        case name if name in FP8:
            return TensorHandle(FP8_VALUES[name][x.data], tl.float32)
    return x


def _convert(
    builder: InterpreterBuilder, x: TensorHandle, dtype: tl.dtype, rounding: Any = None
) -> TensorHandle:
    if rounding is not None and rounding.name != "RTNE":
        raise NotImplementedError(f"only rounding to nearest even is modelled, got {rounding.name}")
    x, dtype = _widen(x), dtype.scalar
    if not _is_raw_bits(dtype):
        return _stock_cast(builder, x, dtype)
    values = torch.from_numpy(x.data.astype(np.float32))
    if dtype.is_bf16():
        bits = values.bfloat16().view(torch.uint16)
    else:
        largest = torch.finfo(FP8[dtype.name]).max
        bits = values.clamp(-largest, largest).to(FP8[dtype.name]).view(torch.uint8)
    return TensorHandle(bits.numpy(), dtype)


def _narrow(builder: InterpreterBuilder, result: TensorHandle, dtype: tl.dtype) -> TensorHandle:
    """Round a result computed on widened operands back to their type."""
    if result.data.dtype == bool:  # as shipped, a comparison keeps its operands' type and broadcasts as that
        return TensorHandle(result.data, tl.int1)
    return _convert(builder, result, dtype) if _is_raw_bits(dtype) else result


def _binary(
    builder: InterpreterBuilder, a: TensorHandle, b: TensorHandle, op: Callable[..., Any]
) -> TensorHandle:
    return _narrow(builder, _stock_binary(builder, _widen(a), _widen(b), op), a.dtype)


def _unary(builder: InterpreterBuilder, x: TensorHandle, op: Callable[..., Any]) -> TensorHandle:
    return _narrow(builder, _stock_unary(builder, _widen(x), op), x.dtype)


def _dot(
    builder: InterpreterBuilder,
    a: TensorHandle,
    b: TensorHandle,
    acc: TensorHandle,
    precision: Any,
    *rest: Any,
) -> TensorHandle:
    if a.dtype.scalar.is_fp32() and precision.name == "TF32":
        a, b = (TensorHandle((x.data.view(np.uint32) & TF32_BITS).view(np.float32), x.dtype) for x in (a, b))
    return _stock_dot(builder, _widen(a), _widen(b), acc, precision, *rest)


def _fma(builder: InterpreterBuilder, a: TensorHandle, b: TensorHandle, c: TensorHandle) -> TensorHandle:
    x, y, z = (_widen(h).data.astype(np.float64) for h in (a, b, c))
    product = x * y  # exact: 48 bits at most
    total = product + z
    # Rounding the sum to odd keeps the second rounding, to the operands' type, from seeing a false tie.
    z_part = total - product
    error = (product - (total - z_part)) + (z - z_part)
    nudge = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    total = np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total)
    return _convert(builder, TensorHandle(total, tl.float64), c.dtype)


def _clamp(
    builder: InterpreterBuilder, x: TensorHandle, low: TensorHandle, high: TensorHandle, propagate_nan: Any
) -> TensorHandle:
    above, below = (np.fmax, np.fmin) if propagate_nan.name == "NONE" else (np.maximum, np.minimum)
    return builder.binary_op(builder.binary_op(x, low, above), high, below)


def _all_ones(builder: InterpreterBuilder, dtype: tl.dtype) -> TensorHandle:
    return TensorHandle(~np.zeros(1, _get_np_dtype(dtype)), dtype.scalar)


def _summed_in_fp32(stock: Callable[..., Any]) -> Callable[..., Any]:
    def summed(operation: Any, x: tl.tensor) -> Any:
        if not _is_raw_bits(x.dtype):
            return stock(operation, x)
        total = stock(operation, x.to(tl.float32))
        return [part.to(x.dtype) for part in total] if isinstance(total, list) else total.to(x.dtype)

    return summed


def install() -> None:
    builder = InterpreterBuilder
    builder.cast_impl = builder.create_fp_to_fp = _convert
    builder.binary_op = _binary
    builder.unary_op = _unary
    builder.create_dot = _dot
    builder.create_fma = _fma
    builder.create_clampf = _clamp
    builder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    builder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    builder.get_bf16 = lambda self, value: _convert(self, self.get_fp32(value), tl.bfloat16)
    builder.get_all_ones_value = _all_ones
    ReduceOps.sum = _summed_in_fp32(ReduceOps.sum)
    ScanOps.cumsum = _summed_in_fp32(ScanOps.cumsum)
