"""Strict comparisons with a higher-precision oracle. One wrong row is a failure."""

import math

import torch
from torch import Tensor

FP32_TOLERANCE = 1e-5


class Mismatch(Exception):  # noqa: N818
    """A result that the oracle rejects."""


def check_rows(name: str, actual: Tensor, oracle: Tensor, plain: Tensor) -> None:
    """Hold every row (the last axis) to twice plain PyTorch's error plus one ulp of its largest value."""
    check_layout(name, actual, plain.shape, plain.dtype)
    check_within(name, actual, oracle, row_tolerance(oracle, plain))


def check_layout(name: str, actual: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if actual.shape != shape or actual.dtype != dtype:
        raise Mismatch(f"{name}: expected {dtype} {list(shape)}, got {actual.dtype} {list(actual.shape)}")


def row_tolerance(oracle: Tensor, plain: Tensor) -> Tensor:
    """The error that `check_rows` allows in each row, shaped `[..., 1]`."""
    info = torch.finfo(plain.dtype)
    peak = row_peak(oracle).clamp_min(info.tiny)
    ulp = peak * FP32_TOLERANCE if info.bits >= 32 else peak.log2().floor().exp2() * info.eps
    return 2 * row_peak(plain.to(oracle.dtype) - oracle) + ulp


def row_peak(values: Tensor) -> Tensor:
    """Each row's largest finite magnitude, so that an overflow never widens a tolerance."""
    if values.shape[-1] == 0:
        return values.new_zeros(*values.shape[:-1], 1)
    return values.abs().nan_to_num_(nan=0.0, posinf=0.0).amax(-1, keepdim=True)


def check_within(name: str, actual: Tensor, oracle: Tensor, tolerance: Tensor) -> None:
    """Require `|actual - oracle| <= tolerance`, with infinities and NaN exactly where the oracle has them."""
    actual = actual.to(oracle.device, oracle.dtype)
    error = (actual - oracle).abs_()
    wrong = ~(error <= tolerance)
    if not wrong.any():
        return
    wrong &= (actual != oracle) & ~(actual.isnan() & oracle.isnan())
    if not wrong.any():
        return
    excess = (error / tolerance).nan_to_num_(nan=math.inf).masked_fill_(~wrong, -1)
    at = tuple(int(i) for i in torch.unravel_index(excess.argmax(), excess.shape))
    rows = wrong.any(-1)
    raise Mismatch(
        f"{name}{list(at)}: got {actual[at]:.7g}, expected {oracle[at]:.7g} within "
        f"{tolerance.expand_as(error)[at]:.3g} ({int(rows.sum())} of {rows.numel()} rows wrong)"
    )
