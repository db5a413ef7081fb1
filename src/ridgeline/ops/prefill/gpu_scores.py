"""Turns prefill's logits into weights, and its sums into results. Logs are base 2."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...backends.gpu import softmax
from ...backends.gpu.launch import load_vector

LOG2_E = tl.constexpr(softmax.LOG2_E)


class Scoring(NamedTuple):
    scale: Any
    softcap: Any
    lse_scale: Any  # from base 2 to the caller's


@triton.jit
def _tanh(x):
    # Near zero the exponential form cancels, and a large cap would magnify that.
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def _remaining_scale(scoring, CONSTANTS: tl.constexpr):
    """The positive factor that `weigh` leaves to the softmax."""
    if scoring.softcap is not None:
        scale = scoring.softcap
    else:
        scale = scoring.scale if CONSTANTS.positive_scale else 1.0
    return scale


@triton.jit
def weigh(logits, peak, total, position, within, first, visible, window, scoring, CONSTANTS: tl.constexpr):
    """Caps and masks the logits of the keys `first + within`, and takes them into the softmax."""
    if scoring.softcap is not None:
        logits = _tanh(logits * (scoring.scale / scoring.softcap))
    elif not CONSTANTS.positive_scale:
        logits *= scoring.scale
    if first < visible.open_begin or first + within.shape[0] > visible.open_end:
        last = tl.minimum(position, visible.end - 1) if CONSTANTS.causal else position * 0 + visible.end - 1
        seen = within[None, :] <= (last - first)[:, None]
        if window is not None:
            seen &= within[None, :] >= (position - window - first)[:, None]
        logits = tl.where(seen, logits, float("-inf"))
    return softmax.advance(logits, _remaining_scale(scoring, CONSTANTS), peak, total, 1)


@triton.jit
def normalize(acc, peak, total, sinks, head, has_sink, broken, scoring, CONSTANTS: tl.constexpr):
    """Returns the rows' results and their lse."""
    peak = tl.where(total == 0, peak, peak * _remaining_scale(scoring, CONSTANTS))
    if sinks is not None:
        sink = tl.where(has_sink, load_vector(sinks, head, has_sink).to(tl.float32) * LOG2_E, float("-inf"))
        _, decay, peak, total = softmax.advance(sink[:, None], 1.0, peak, total, 1)
        acc *= decay[:, None]
    factor, lse = softmax.finish(peak, total, broken)
    return acc * factor[:, None], lse
