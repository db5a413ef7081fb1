"""The arguments of a tile's `multiply`, which updates the target with `Σₖ left[i, k] · right[k, j]`."""

from typing import NamedTuple

from ...jit.compiler import Floats, Ints, group

WORD = 4  # bytes

# How a tile's sums meet what the target holds.
SET = 0  # sums * scale
ADD = 1  # target + sums * scale
ADD_SCALED_BLOCKS = 2  # target + sums * factors, with a panel of factors for each FP8 block
RESCALE_AND_ADD = 3  # target * factors + sums, with a factor for each row
MODES = (SET, ADD, ADD_SCALED_BLOCKS, RESCALE_AND_ADD)


@group
class Size(NamedTuple):
    rows: int
    columns: int  # at most a panel; rounded up to whole vectors
    depth: int  # in words; positive


@group
class Left(NamedTuple):
    """`left[i, k]` is the word at address `base + rows[i] + k * step`, so its rows may lie anywhere."""

    base: int
    rows: Ints
    step: int


@group
class Right(NamedTuple):
    """`right[k, j]` is `words[k * step + j]`."""

    words: Floats
    step: int


@group
class Target(NamedTuple):
    """`sums[i * step + j]` meets the product as `mode` says."""

    sums: Floats
    step: int
    mode: int
    scale: float
    factors: Floats
