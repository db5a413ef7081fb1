"""A product as its kernels see it, and the scratch of a task.

The weights' rows are the columns of the results. They are cut into bands, numbered across all the weights:

    part 0                          part 1            part 2
    | band 0 | band 1 | band 2 |3|  | band 4 | 5 |    | band 6 | band 7 |

A task takes some bands and some tokens, and walks the summed axis a chunk at a time.
"""

from typing import NamedTuple

from ...fp8_format import BLOCK
from ..jit.compiler import group, inline
from ..jit.elements import locate, read_index
from ..jit.instruction_sets import LANES
from ..jit.memory import carve
from ..jit.prefetch import queue_floats
from ..jit.structs import View
from ..jit.threads import item_of
from .tiles.registers import PANEL

CHUNK = 512  # words of the summed axis that are multiplied at a time
STAGED_STEP = CHUNK + LANES  # padded, so that staged rows don't compete for the same cache sets
STAGED_COLUMNS = 256  # the most that a task keeps staged
MAX_BAND = BLOCK
MAX_SUMS = 2048 * MAX_BAND  # of a task
FEW_ROWS = 12  # up to here, a vector of tokens would be too empty
MAX_STRAYS = LANES // 2  # tokens past the last whole vector that get dot products instead
STREAM_CHUNK = 8192  # elements of the summed axis that are streamed at a time

AT = carve(
    token_rows=2 * FEW_ROWS,  # addresses, for dot products
    weight_rows=2 * MAX_BAND,  # addresses
    queue=queue_floats(2 * PANEL + MAX_BAND + 2 * CHUNK),
    scales=max(STREAM_CHUNK // BLOCK, STAGED_COLUMNS),  # of the weights' blocks
    factors=2 * CHUNK // BLOCK * PANEL,  # [block, token]: the weights' scale times the token's
    bias=MAX_BAND,
    lines=LANES * STAGED_STEP,  # a vector of tokens, on their way into or out of a transposition
    strays=MAX_STRAYS * STAGED_STEP,
    panel=CHUNK * PANEL,  # [word, token]
    staged=max(STAGED_COLUMNS * STAGED_STEP, FEW_ROWS * (STREAM_CHUNK + LANES)),  # weights, or a few tokens
    sums=MAX_SUMS,
)


class Part(NamedTuple):
    """One weight, with its epilogue."""

    weight: View
    scale: View
    bias: View
    norm: View
    out: View
    format: int  # its place in `WEIGHT_FORMATS`
    columns: int
    first_band: int
    end_band: int
    head_dim: int  # of the norm, or 0
    eps: float


class Product(NamedTuple):
    """The job. Its parts follow it in memory."""

    x: View
    gather: View  # the row of x for each token; without it, token i is row i
    quantized: View  # the tokens in FP8, if the weights' format asks for that
    rows: int
    depth: int
    parts: int
    pairs: bool
    streams: bool  # the tokens are few, and meet the weights in dot products
    stages: bool  # the weights have to be converted to words
    band: int  # columns in a whole band
    bands: int
    task_rows: int
    task_bands: int


@group
class Span(NamedTuple):
    start: int
    length: int


part_at = item_of(Product, Part)


@inline
def find_part(job: Product, band: int) -> Part:
    index = 0
    while band >= part_at(job, index).end_band:
        index += 1
    return part_at(job, index)


@inline
def find_columns(job: Product, part: Part, band: int) -> Span:
    """The band's columns within its part."""
    first = (band - part.first_band) * job.band
    return Span(first, min(job.band, part.columns - first))


@inline
def locate_token(job: Product, token: int, column: int) -> int:
    return locate(job.x, read_index(job.gather, 0, token) if job.gather.kind else token, column)
