"""A projection task's scratch, and how its weights and tokens get there and its sums get out."""

from typing import NamedTuple

from .compiler import Floats, Ints, inline, routine
from .dots import DOT_COLUMNS
from .elements import locate, read_float, store_dense, write
from .fp8 import BLOCK, block_scale, stage_quantized_row
from .host import LANES, PANEL
from .memory import carve
from .packing import count_words, holds_words, stage_bias, stage_row, transpose, whole_vectors
from .prefetch import enqueue, queue_floats
from .records import SIZE_MASK, View
from .tile import WORD
from .vectors import address_of, as_ints, fill, load

CHUNK = 512  # words of the summed axis that are multiplied at a time
STAGED_STEP = CHUNK + LANES  # padded, so that staged rows don't compete for the same cache sets
STAGED_COLUMNS = 256
MAX_SUMS = 2048 * BLOCK
FEW_ROWS = 12  # up to here, a vector of tokens would be too empty
MAX_STRAYS = LANES // 2  # tokens beyond whole vectors that get dot products
STREAM_CHUNK = 8192
STREAM_STEP = STREAM_CHUNK + LANES

# Offsets in a worker's scratch.
X_ROWS, WEIGHT_ROWS, QUEUE, SCALES, FACTORS, BIAS, LINES, STRAYS, TOKENS, WEIGHTS, SUMS = carve(
    2 * FEW_ROWS,
    2 * max(BLOCK, DOT_COLUMNS),
    queue_floats(2 * PANEL + BLOCK + 2 * CHUNK),
    max(STREAM_CHUNK // BLOCK, STAGED_COLUMNS),
    2 * CHUNK // BLOCK * PANEL,
    BLOCK,
    LANES * STAGED_STEP,
    MAX_STRAYS * STAGED_STEP,
    CHUNK * PANEL,
    max(STAGED_COLUMNS * STAGED_STEP, FEW_ROWS * STREAM_STEP),
    MAX_SUMS,
)


class Projection(NamedTuple):
    weight: View
    scale: View  # of an e4m3 weight
    bias: View
    out: View
    columns: int
    first_band: int
    end_band: int


class Product(NamedTuple):
    x: View
    panels: int  # with FP8, the address of x's quantised panels, which stand in for it; else 0
    x_scales: int  # the address of their scales: for each block, the rows in whole vectors
    rows: int
    depth: int
    pairs: bool
    streams: bool  # few rows, which meet the weights in dot products
    stages: bool  # the weights are not words as they lie
    band: int  # the columns of one output that are multiplied at a time
    bands: int
    task_rows: int
    task_bands: int
    first: Projection
    second: Projection
    third: Projection


@inline
def find_part(job: Product, band: int) -> Projection:
    return job.first if band < job.first.end_band else job.second if band < job.second.end_band else job.third


@inline
def find_columns(job: Product, band: int) -> tuple[int, int]:
    """The band's first column in its projection, and its width."""
    part = find_part(job, band)
    column = (band - part.first_band) * job.band
    return column, min(job.band, part.columns - column)


@inline
def find_panel(panels: int, rows: int, words: int, row: int, word: int) -> tuple[int, int]:
    """The address of a word in the panel that starts at `row`, and the panel's width."""
    width = min(PANEL, whole_vectors(rows - row))
    return panels + (row * whole_vectors(words) + word * width) * WORD, width


@inline
def read_scales(part: Projection, column: int, columns: int, start: int, count: int, scales: Floats) -> None:
    """Finds the FP8 scales of a chunk of weights."""
    for at in range(0, count, BLOCK):
        if part.scale.kind:
            scales[at // BLOCK] = read_float(part.scale, column // BLOCK, (start + at) // BLOCK)
        else:
            corner = locate(part.weight, 0, column, 0, start + at)
            scales[at // BLOCK] = block_scale(part.weight, corner, columns, min(BLOCK, count - at))


@routine
def stage_weights(job: Product, band: int, start: int, count: int, scales: Floats, target: Floats) -> None:
    """Converts a band's chunk of weights to words."""
    part = find_part(job, band)
    column, columns = find_columns(job, band)
    if job.panels:
        read_scales(part, column, columns, start, count, scales)
    for at in range(columns):
        source, line = locate(part.weight, 0, column + at, 0, start), target + at * STAGED_STEP
        if job.panels and not part.scale.kind:
            stage_quantized_row(part.weight, source, count, scales, job.pairs != 0, line)
        else:
            stage_row(part.weight, source, count, job.pairs != 0, line)


@routine
def pack_tokens(job: Product, row: int, rows: int, start: int, count: int, scratch: Floats) -> None:
    """Transposes a chunk of up to a panel of tokens."""
    x, pairs, lines = job.x, job.pairs != 0, scratch + LINES
    words, in_place = count_words(count, pairs), holds_words(x, pairs) and count % (2 * LANES) == 0
    for first in range(0, rows, LANES):
        source, step = locate(x, 0, row + first, 0, start), x.row * (x.kind & SIZE_MASK)
        if not in_place or first + LANES > rows:
            for lane in range(LANES):
                if first + lane < rows:
                    stage_row(x, source + lane * step, count, pairs, lines + lane * STAGED_STEP)
                else:
                    fill(lines + lane * STAGED_STEP, words, 0.0)
            source, step = address_of(lines), STAGED_STEP * WORD
        transpose(source, step, words, scratch + TOKENS + first, whole_vectors(rows))


@routine
def find_tokens(
    job: Product, row: int, rows: int, start: int, count: int, staged: Floats, scratch: Floats
) -> None:
    """Lists the addresses of a few tokens' words, staging them if need be. The last fills a group of dots."""
    found, pairs = as_ints(scratch + X_ROWS), job.pairs != 0
    for at in range(rows):
        found[at] = locate(job.x, 0, row + at, 0, start)
        if not holds_words(job.x, pairs):
            line = staged + at * (count_words(count, pairs) + LANES)
            stage_row(job.x, found[at], count, pairs, line)
            found[at] = address_of(line)
    for at in range(rows, rows + -rows % DOT_COLUMNS):
        found[at] = found[rows - 1]


@inline
def write_tokens(
    part: Projection, row: int, rows: int, column: int, columns: int, lines: Floats, bias: Floats
) -> None:
    """Adds the bias to each row's line of `BLOCK` sums, and rounds it into the output."""
    out, kind, dense = part.out, part.out.kind, columns & -LANES
    for lane in range(rows):
        start, line = locate(out, 0, row + lane, 0, column), lines + lane * BLOCK
        for at in range(0, dense, LANES):
            store_dense(start + at * (kind & SIZE_MASK), kind, load(line + at) + load(bias + at))
        if dense < columns:
            write(out, start, dense, columns, load(line + dense) + load(bias + dense))


@routine
def write_sums(job: Product, band: int, row: int, rows: int, sums: Floats, scratch: Floats) -> None:
    """Writes a band's sums for a panel of tokens, which lie column by column."""
    part = find_part(job, band)
    column, columns = find_columns(job, band)
    lines, width = scratch + LINES, whole_vectors(rows)
    stage_bias(part.bias, column, columns, scratch + BIAS)
    for first in range(0, rows, LANES):
        for at in range(0, columns, LANES):
            transpose(address_of(sums + at * width + first), width * WORD, LANES, lines + at, BLOCK)
        write_tokens(part, row + first, min(LANES, rows - first), column, columns, lines, scratch + BIAS)


@inline
def enqueue_rows(
    queue: Ints, view: View, first: int, end: int, column: int, count: int, purpose: int
) -> None:
    for row in range(first, end):
        enqueue(queue, locate(view, 0, row, 0, column), count * (view.kind & SIZE_MASK), purpose)


@inline
def list_rows(first: int, step: int, count: int, scratch: Floats) -> Ints:
    """The addresses of evenly spaced rows of weights."""
    found = as_ints(scratch + WEIGHT_ROWS)
    for at in range(count):
        found[at] = first + at * step
    return found
