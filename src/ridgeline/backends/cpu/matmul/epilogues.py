"""How a product's fp32 sums become its outputs.

The bias is added as each band is written. A head may span bands, so its norm is a second pass, in place.
"""

import math
from typing import NamedTuple

from torch import Tensor

from ..jit.compiler import Floats, inline, routine
from ..jit.elements import load_dense, load_some, locate, read, round_to, store_dense, store_some, write
from ..jit.instruction_sets import LANES
from ..jit.structs import SIZE_MASK, View
from ..jit.threads import Kernel
from ..jit.vectors import address_of, fma, lane_sum, load, splat, whole_vectors
from .packing import stage_bias, transpose
from .product import AT, MAX_BAND, Part, Product, Span, find_columns, find_part, part_at
from .tiles.arguments import WORD

TASK_HEADS = 256


class HeadNorm(NamedTuple):
    """RMSNorm over each run of `len(weight)` columns. The weight has the output's dtype."""

    weight: Tensor
    eps: float


class Epilogue(NamedTuple):
    out: Tensor  # contiguous, with a token's columns together
    bias: Tensor | None = None
    norm: HeadNorm | None = None


@inline
def write_lines(part: Part, columns: Span, tokens: Span, lines: Floats, bias: Floats) -> None:
    """Adds the bias to a band's sums, which lie `[token, MAX_BAND]`, and rounds them into the output."""
    out, kind, dense = part.out, part.out.kind, columns.length & -LANES
    for token in range(tokens.length):
        start, line = locate(out, tokens.start + token, columns.start), lines + token * MAX_BAND
        for at in range(0, dense, LANES):
            store_dense(start + at * (kind & SIZE_MASK), kind, load(line + at) + load(bias + at))
        if dense < columns.length:
            write(out, start, dense, columns.length, load(line + dense) + load(bias + dense))


@routine
def write_sums(job: Product, band: int, tokens: Span, sums: Floats, scratch: Floats) -> None:
    """Writes the sums of a band for a panel of tokens, which lie `[column, token]`."""
    part = find_part(job, band)
    columns = find_columns(job, part, band)
    lines, width = scratch + AT.lines, whole_vectors(tokens.length)
    stage_bias(part.bias, columns.start, columns.length, scratch + AT.bias)
    for first in range(0, tokens.length, LANES):
        for at in range(0, columns.length, LANES):
            transpose(address_of(sums + at * width + first), width * WORD, LANES, lines + at, MAX_BAND)
        vector = Span(tokens.start + first, min(LANES, tokens.length - first))
        write_lines(part, columns, vector, lines, scratch + AT.bias)


@inline
def _normalize_head(start: int, weight: View, width: int, eps: float) -> None:
    kind, size, squares = weight.kind, weight.kind & SIZE_MASK, splat(0.0)
    for at in range(0, width, LANES):
        values = load_some(start + at * size, kind, 1, width - at)
        squares = fma(values, values, squares)
    factor = 1 / math.sqrt(lane_sum(squares) / width + eps)
    dense = width & -LANES if weight.step == 1 else 0
    for at in range(0, dense * size, LANES * size):
        normal = round_to(load_dense(start + at, kind) * factor, kind)
        store_dense(start + at, kind, normal * load_dense(weight.address + at, kind))
    for at in range(dense, width, LANES):
        normal = round_to(load_some(start + at * size, kind, 1, width - at) * factor, kind)
        store_some(start + at * size, kind, 1, width - at, normal * read(weight, weight.address, at, width))


@Kernel
def normalize_heads(job: Product, task: int, scratch: Floats) -> None:
    """Heads are numbered through all the tokens of each part that has a norm, in turn."""
    first = task * TASK_HEADS
    for index in range(job.parts):
        part = part_at(job, index)
        if part.head_dim:
            heads, size = (
                job.rows * part.columns // part.head_dim,
                part.head_dim * (part.out.kind & SIZE_MASK),
            )
            for head in range(max(first, 0), min(first + TASK_HEADS, heads)):
                _normalize_head(part.out.address + head * size, part.norm, part.head_dim, part.eps)
            first -= heads
