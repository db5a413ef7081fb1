"""The online softmax, in base 2.

Scores are stored key by key with one query row in each lane, so maxima and sums never cross lanes. The
state of a row is its largest score so far, the sum of `2^(score - largest)`, and its values weighted alike.
"""

from ..jit.compiler import Floats, inline
from ..jit.instruction_sets import LANES
from ..jit.vectors import INFINITY, Vector, exp2, lane_numbers, load, maximum, splat, store, tanh, where_less
from ..matmul.tiles import store_across

LOWEST = -3.4028234663852886e38


@inline
def cap_scores(scores: Floats, count: int, cap: float) -> None:
    """Maps scores, already divided by the cap, to `cap · tanh(score)`."""
    for at in range(0, count, LANES):
        store(scores + at, tanh(load(scores + at)) * cap)


@inline
def hide_unseen_keys(
    scores: Floats, step: int, keys: int, row: int, group: int, earliest: int, latest: int
) -> None:
    """Masks a vector of rows, from `row`. Row r sees keys from `earliest` to `latest`, plus `r // group`."""
    rows = lane_numbers() + row
    for key in range(min(earliest + (row + LANES - 1) // group, keys)):
        place = scores + key * step
        store(place, where_less(rows, (key - earliest + 1) * group, load(place), -INFINITY))
    for key in range(max(latest + row // group + 1, 0), keys):
        place = scores + key * step
        store(place, where_less(rows, (key - latest) * group, -INFINITY, load(place)))


@inline
def shift_for(largest: Vector) -> Vector:
    """What to subtract from scores. It is finite, so that a row with no key yet gets weights of 0."""
    return maximum(largest, LOWEST)


@inline
def absorb_scores(
    scores: Floats, step: int, keys: int, pairs: bool, maxima: Floats, sums: Floats, decays: Floats
) -> None:
    """Replaces one vector of rows' scores with words of weights, and updates the rows' state.

    `decays` receives the factor by which each row's earlier values shrink.
    """
    if keys & 1:
        store(scores + keys * step, -INFINITY)
    before = load(maxima)
    even, odd = before, before
    for key in range(0, keys, 2):
        even, odd = maximum(load(scores + key * step), even), maximum(load(scores + (key + 1) * step), odd)
    largest = maximum(even, odd)
    shift, total = shift_for(largest), splat(0.0)
    for key in range(0, keys, 2):
        even, odd = exp2(load(scores + key * step) - shift), exp2(load(scores + (key + 1) * step) - shift)
        total = total + (even + odd)
        store_across(pairs, scores, key, step, even, odd)
    decay = exp2(before - shift)
    store(maxima, largest)
    store(sums, load(sums) * decay + total)
    store(decays, decay)


@inline
def merge_weights(a: Vector, b: Vector) -> tuple[Vector, Vector, Vector]:
    """The larger of two parts' maxima, and the factor that brings each part to it."""
    largest = maximum(a, b)
    shift = shift_for(largest)
    return largest, exp2(a - shift), exp2(b - shift)
