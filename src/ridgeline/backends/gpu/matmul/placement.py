"""Which weight, rows, columns and steps along K a tile covers.

The weights stand side by side, and each starts a new column of tiles. Tiles are numbered down bands of row
tiles, so that programs running together share lines of L2. With two weights and bands of two:

              weight 0     weight 1
            +----+----+--+ +----+
    band 0  |  0 |  2 | 4| |  6 |
            |  1 |  3 | 5| |  7 |
    band 1  |  8 | 10 |12| | 14 |
            |  9 | 11 |13| | 15 |
            +----+----+--+ +----+
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Tiling(NamedTuple):
    """How a product is cut up. Kernels take it as a compile-time value."""

    widths: tuple[int, ...]  # each weight's output columns
    first_tiles: tuple[int, ...]  # each weight's first column of tiles
    tiles_across: int
    depth: int
    steps: int  # blocks along K
    block_m: int
    block_n: int
    block_k: int
    span: int  # the columns that a tile writes: `block_n`, or one head where heads don't divide that
    band: int
    splits: int
    stages: int


@triton.jit
def locate(tile, tokens, TILING: tl.constexpr):
    """Returns the number of a tile's weight, that weight's width, and the tile's first row and column."""
    BAND: tl.constexpr = TILING.band
    ACROSS: tl.constexpr = TILING.tiles_across
    if BAND == 1:
        down, across = tile // ACROSS, tile % ACROSS
    else:
        first, within = tile // (BAND * ACROSS) * BAND, tile % (BAND * ACROSS)
        height = tl.minimum((tokens + TILING.block_m - 1) // TILING.block_m - first, BAND)
        down, across = first + within % height, within // height
    which, first_tile = 0, 0
    width = tl.cast(TILING.widths[0], tl.int32)
    for later in tl.static_range(1, len(TILING.widths)):
        reached = across >= TILING.first_tiles[later]
        which += reached.to(tl.int32)
        width = tl.where(reached, TILING.widths[later], width)
        first_tile = tl.where(reached, TILING.first_tiles[later], first_tile)
    return which, width, down * TILING.block_m, (across - first_tile) * TILING.span


@triton.jit
def pick(which, options):
    """`options[which]`, for a number that is known only at run time."""
    picked = options[0]
    for later in tl.static_range(1, len(options)):
        picked = tl.where(which == later, options[later], picked)
    return picked


@triton.jit
def pick_fields(which, options):
    """`pick` for options that are tuples themselves."""
    fields = ()  # type: tuple
    for field in tl.static_range(len(options[0])):
        picked = options[0][field]
        for later in tl.static_range(1, len(options)):
            picked = tl.where(which == later, options[later][field], picked)
        fields += (picked,)
    return fields


@triton.jit
def pick_descriptor(which, first, second, third):
    """`pick` for TMA descriptors, which `tl.where` can't take."""
    picked = first
    if second is not None:
        if which == 1:
            picked = second
    if third is not None:
        if which == 2:
            picked = third
    return picked
