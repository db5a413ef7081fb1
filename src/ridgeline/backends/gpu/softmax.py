"""The online softmax under both attentions, and the merge of results over split keys. Logs are base 2."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .launch import offset

LOG2_E = 1.4426950408889634


class Partials(NamedTuple):
    """Results over parts of the keys, in fp32: contiguous rows, and an lse for each."""

    results: Any
    lses: Any


@triton.jit
def start(rows):
    """Returns each row's running `(peak, total)`. The peak is finite, so rows with no key need no guard."""
    zero = (rows * 0).to(tl.float32)
    return zero - 3.0e38, zero


@triton.jit
def advance(logits, scale, peak, total, AXIS: tl.constexpr):
    """Takes in `logits · scale`, for scale > 0. Returns their weights, older ones' decay, and the state.

    The peak stays unscaled: against a rounded product, a huge logit would not cancel.
    """
    new_peak = tl.maximum(peak, tl.max(logits, AXIS))
    weights = tl.exp2((logits - tl.expand_dims(new_peak, AXIS)) * scale)
    decay = tl.exp2((peak - new_peak) * scale)
    return weights, decay, new_peak, total * decay + tl.sum(weights, AXIS)


@triton.jit
def finish(peak, total, broken):
    """Returns the factor that normalises each row's sum, and its lse. Both are NaN if `broken`."""
    total = tl.where(broken, float("nan"), total)
    return tl.where(total == 0, 0.0, 1 / total), peak + tl.log2(total)


@triton.jit
def merge_parts(partials, row, count, part_stride, WIDTH: tl.constexpr, columns, BLOCK_PARTS: tl.constexpr):
    """Merges a row's `count` partial results, `part_stride` rows apart from `row` on.

    Returns `columns` of the result, and the lse.
    """
    parts, lses = partials.results + offset(row, WIDTH), partials.lses + row
    peak, total = start(tl.arange(0, 1))
    acc = tl.zeros(columns.shape, tl.float32)
    for first in range(0, count, BLOCK_PARTS):
        part = first + tl.arange(0, BLOCK_PARTS)[:, None]
        rows = offset(part, part_stride)
        lse = tl.load(lses + rows, mask=part < count, other=float("-inf"))
        values = tl.load(
            parts + rows * WIDTH + columns[None, :], (part < count) & (columns < WIDTH), other=0.0
        )
        weights, decay, peak, total = advance(lse, 1.0, peak, total, 0)
        acc = acc * decay + tl.sum(weights * values, 0)
    factor, lse = finish(peak, total, False)
    return acc * factor, lse
