"""Compares an output with the reference's: by SOL-ExecBench's rule, and row by row at the row's own scale."""

import math
from collections.abc import Iterator
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from .emulate.fp4 import FP4, unpack_fp4
from .messages import Errors, Failure
from .sol_format import Tolerance

CHUNK_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 26}
# A row's error may reach these shares of its spread (mean deviation) and of its size (mean magnitude).
SPREAD_SHARE = 0.25
SIZE_SHARE = 0.01
NARROW_ROW = 8  # a row with fewer elements is given at least the whole output's spread and size
NEGLIGIBLE_ROW = 1e-3  # an error under this share of the whole output's size always passes
ELEMENT_FACTOR = 4  # one element may be this many times as wrong as its row's mean
SENSITIVITY_FACTOR = 3  # times how far rounding the inputs moves the reference's own row


class OutputCheck:
    """Compares one output. A row is its last axis, or one element if it is a vector."""

    def __init__(self, name: str, actual: Tensor, expected: Tensor, tolerance: Tolerance) -> None:
        self._name, self._tolerance, self._dtype = name, tolerance, expected.dtype
        if expected.dtype == FP4:
            actual, expected = unpack_fp4(actual), unpack_fp4(expected)
        self._shape = expected.shape
        self._actual, self._expected = _as_rows(actual), _as_rows(expected)
        self._row_errors = self._allowed = self._moved = torch.empty(0)
        self.errors = Errors()

    def check_official(self) -> None:
        if not self._expected.numel():
            return
        atol, rtol = self._tolerance.max_atol, self._tolerance.max_rtol
        parts, row_errors = [], []
        for actual, expected in self._chunks(self._actual):
            error, size = (actual - expected).abs_(), expected.abs()
            row_errors.append(_row_error(error, size))
            missed = (error > size * rtol + atol).count_nonzero()
            relative = (error / size.clamp(min=max(atol, 1e-30))).amax()
            figures = [error.amax(), relative, actual.abs().amax(), size.amax()]
            parts.append([*torch.stack(figures).tolist(), int(missed)])
        self._row_errors = torch.cat(row_errors)
        if not all(math.isfinite(part[2]) and math.isfinite(part[3]) for part in parts):
            self._reject_non_finite()
        absolute, relative_peak, actual_peak, expected_peak, _ = map(max, zip(*parts, strict=True))
        if expected_peak and not actual_peak:
            norm = math.hypot(*(float(chunk.double().norm()) for _, chunk in self._chunks(self._actual)))
            self.errors = Errors(norm, norm)
            self._reject("it is all zeros")
        largest = torch.finfo(torch.float32).max
        self.errors = Errors(min(relative_peak, largest), min(absolute, largest))

        count, misses = self._expected.numel(), sum(part[4] for part in parts)
        if (count - misses) / count < (ratio := self._tolerance.required_matched_ratio):
            allowance = f"atol {atol:g} and rtol {rtol:g} ({1 - ratio:.3g} of them may be)"
            self._reject(f"{misses} of {count} elements are outside {allowance}")
        if (cap := self._tolerance.max_error_cap) is not None and absolute > cap:
            self._reject(f"the error is over the cap of {cap:g}", rtol=0)

    def has_doubtful_rows(self) -> bool:
        """After `check_official`: whether any row's error is large for what the row holds."""
        if not self.errors.max_absolute_error:
            return False
        if not self._allowed.numel():
            self._allowed = self._allowance()
            self._moved = torch.zeros_like(self._allowed)
        return bool(self._excess().amax() > 0)

    def excuse(self, nudged: Tensor) -> None:
        """Widens each row's allowance. `nudged` is the reference's output on inputs changed by a rounding."""
        nudged = unpack_fp4(nudged) if nudged.dtype == FP4 else nudged
        if nudged.shape == self._shape:
            chunks = self._chunks(_as_rows(nudged))
            moved = torch.cat(
                [_row_error((other - expected).abs_(), expected.abs()) for other, expected in chunks]
            )
            self._moved = torch.maximum(self._moved, moved.nan_to_num_(nan=0.0, posinf=0.0))

    def reject_rows(self) -> NoReturn:
        excess = self._excess()
        count = f"{int((excess > 0).sum())} of {len(excess)} rows are wrong"
        self._reject(f"{count}, though the tolerance allows it (see --official)", int(excess.argmax()))

    def _excess(self) -> Tensor:
        return self._row_errors - self._allowed - SENSITIVITY_FACTOR * self._moved

    def _allowance(self) -> Tensor:
        parts = []
        for _, expected in self._chunks(self._expected):
            mean = expected.mean(1, keepdim=True)
            parts.append(torch.stack([mean[:, 0], expected.abs().mean(1), (expected - mean).abs_().mean(1)]))
        means, size, spread = torch.cat(parts, 1).nan_to_num_(nan=math.inf)
        if self._expected.shape[1] < NARROW_ROW:
            size = size.clamp(min=size.mean())
            spread = spread.clamp(min=spread.mean() + (means - means.mean()).abs().mean())
        atol, rtol = self._tolerance.max_atol, self._tolerance.max_rtol
        own_scale = SPREAD_SHARE * spread + (SIZE_SHARE + min(rtol, SPREAD_SHARE)) * size
        allowed = torch.minimum(own_scale, 2 * (rtol * size + atol)) + NEGLIGIBLE_ROW * size.mean()
        if self._dtype.is_floating_point:
            info = None if self._dtype == FP4 else torch.finfo(self._dtype)
            allowed += (size + info.tiny) * info.eps if info else size * SPREAD_SHARE
        # An output that is all zeros has no scale but the workload's.
        return torch.where(size.any(), allowed, atol).nan_to_num_(nan=math.inf)

    def _chunks(self, other: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Rows of `other` and of the reference in fp32, few enough for the temporaries to stay in cache."""
        rows = max(CHUNK_ELEMENTS[self._expected.device.type] // self._expected.shape[1], 1)
        for start in range(0, len(other), rows):
            actual, expected = (
                other[start : start + rows].float(),
                self._expected[start : start + rows].float(),
            )
            if self._tolerance.allow_negative_inf:
                both = actual.isneginf() & expected.isneginf()
                actual, expected = actual.masked_fill(both, 0), expected.masked_fill(both, 0)
            yield actual, expected

    def _reject_non_finite(self) -> NoReturn:
        has_nan = any(a.isnan().any() or b.isnan().any() for a, b in self._chunks(self._actual))
        self.errors = Errors(has_nan=has_nan, has_inf=not has_nan)
        self._reject("NaN or infinity, on either side, never matches")

    def _reject(self, reason: str, row: int | None = None, rtol: float | None = None) -> NoReturn:
        """Names the element, in `row` if one is given, that is furthest outside the tolerance."""
        rtol = (self._tolerance.max_rtol if row is None else 0) if rtol is None else rtol
        peaks = [
            ((a - b).abs_() - rtol * b.abs()).nan_to_num_(nan=math.inf).max(1)
            for a, b in self._chunks(self._actual)
        ]
        row = int(torch.cat([peak.values for peak in peaks]).argmax()) if row is None else row
        column = int(torch.cat([peak.indices for peak in peaks])[row])
        index = [int(i) for i in np.unravel_index(row * self._expected.shape[1] + column, self._shape)]
        got, expected = (float(tensor[row, column].float()) for tensor in (self._actual, self._expected))
        log = f"{self._name}{index}: got {got:.7g}, expected {expected:.7g}; {reason}"
        raise Failure("INCORRECT_NUMERICAL", log, self.errors)


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor.reshape(tensor.numel(), 1)


def _row_error(error: Tensor, size: Tensor) -> Tensor:
    """Each row's mean error, or more if one element is far out even for its own magnitude."""
    return torch.maximum(error.mean(1), torch.sub(error, size, alpha=SPREAD_SHARE).amax(1) / ELEMENT_FACTOR)
