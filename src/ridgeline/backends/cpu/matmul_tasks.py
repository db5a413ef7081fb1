"""A projection's kernel.

Tokens lie across a vector's lanes, so weights are never transposed, and are read in place if they hold words.
A task walks the summed axis in chunks, and in each passes its bands of weights over each panel of its tokens.
"""

from typing import NamedTuple

from .compiler import Floats, Ints, inline, routine
from .dots import DOT_COLUMNS, add_dots
from .elements import locate
from .fp8 import BLOCK
from .host import LANES, PANEL
from .matmul_operands import (
    BIAS,
    CHUNK,
    FACTORS,
    MAX_STRAYS,
    QUEUE,
    SCALES,
    STAGED_STEP,
    STRAYS,
    STREAM_CHUNK,
    SUMS,
    TOKENS,
    WEIGHT_ROWS,
    WEIGHTS,
    X_ROWS,
    Product,
    enqueue_rows,
    find_columns,
    find_panel,
    find_part,
    find_tokens,
    list_rows,
    pack_tokens,
    read_scales,
    stage_weights,
    write_sums,
    write_tokens,
)
from .packing import count_words, stage_bias, whole_vectors
from .prefetch import TO_READ, TO_WRITE, clear, enqueue, spread
from .records import FP32, SIZE_MASK
from .threads import Kernel
from .tile import ADD, ADD_SCALED_BLOCKS, SET, WORD, multiply
from .vectors import address_of, as_ints, ceil_div, fill, floats_at, load, store

SPAN = 1024  # bytes of a panel that are prefetched at once
BLOCKS_PER_CHUNK = 2 * CHUNK // BLOCK


class Step(NamedTuple):
    """One product of a task: a band of weights by a panel of tokens, over a chunk of the summed axis."""

    start: int
    row: int
    band: int


class Task(NamedTuple):
    row: int
    end_row: int
    band: int
    end_band: int
    chunk: int


@inline
def _next_panel(task: Task, step: Step) -> Step:
    if step.row + PANEL < task.end_row:
        return Step(step.start, step.row + PANEL, task.band)
    return Step(step.start + task.chunk, task.row, task.band)


@inline
def _next_step(task: Task, step: Step) -> Step:
    return (
        Step(step.start, step.row, step.band + 1)
        if step.band + 1 < task.end_band
        else _next_panel(task, step)
    )


@inline
def _enqueue_next(job: Product, task: Task, step: Step, queue: Ints) -> None:
    """Queues the next step's weights, this step's share of the next panel, and its output."""
    clear(queue)
    later, pairs = _next_step(task, step), job.pairs != 0
    if later.start < job.depth and (later.row == task.row or not job.stages):
        part = find_part(job, later.band)
        column, columns = find_columns(job, later.band)
        count = min(task.chunk, job.depth - later.start)
        enqueue_rows(queue, part.weight, column, column + columns, later.start, count, TO_READ)

    later, share, shares = _next_panel(task, step), step.band - task.band, task.end_band - task.band
    if later.start < job.depth:
        count, rows = min(task.chunk, job.depth - later.start), min(PANEL, task.end_row - later.row)
        if job.panels:
            words, word = count_words(job.depth, pairs), count_words(later.start, pairs)
            panel, width = find_panel(job.panels, job.rows, words, later.row, word)
            spans = count_words(count, pairs) * width * WORD // SPAN
            for span in range(spans * share // shares, spans * (share + 1) // shares):
                enqueue(queue, panel + span * SPAN, SPAN, TO_READ)
        else:
            first, end = later.row + rows * share // shares, later.row + rows * (share + 1) // shares
            enqueue_rows(queue, job.x, first, end, later.start, count, TO_READ)

    if step.start + task.chunk >= job.depth:
        part = find_part(job, step.band)
        column, columns = find_columns(job, step.band)
        enqueue_rows(
            queue, part.out, step.row, min(step.row + PANEL, task.end_row), column, columns, TO_WRITE
        )


@inline
def _combine_scales(
    job: Product, step: Step, count: int, width: int, scales: Floats, factors: Floats
) -> None:
    """Multiplies each block's weight scale by its tokens' scales."""
    for block in range(ceil_div(count, BLOCK)):
        x_scales = (
            floats_at(job.x_scales) + (step.start // BLOCK + block) * whole_vectors(job.rows) + step.row
        )
        for at in range(0, width, LANES):
            store(factors + block * PANEL + at, load(x_scales + at) * scales[block])


@inline
def _add_strays(
    job: Product, step: Step, strays: int, weight_rows: Ints, columns: int, words: int,
    sums: Floats, width: int, scratch: Floats,
) -> None:  # fmt: skip
    """Multiplies the last few tokens, which would leave most of a vector empty, by dot products."""
    if step.start == 0:
        for column in range(columns):
            store(sums + column * width, 0.0)
    for first in range(0, strays, DOT_COLUMNS):
        tokens = as_ints(scratch + X_ROWS) + first
        add_dots(columns, words, job.pairs != 0, 0, weight_rows, tokens, FP32, sums, sums + first, width, 1)


@inline
def _take_step(job: Product, task: Task, step: Step, scratch: Floats) -> None:
    pairs, queue = job.pairs != 0, as_ints(scratch + QUEUE)
    count, rows = min(task.chunk, job.depth - step.start), min(PANEL, task.end_row - step.row)
    words, width = count_words(count, pairs), whole_vectors(rows)
    strays = rows % LANES if rows % LANES <= MAX_STRAYS and count % (2 * LANES) == 0 and not job.panels else 0
    part = find_part(job, step.band)
    column, columns = find_columns(job, step.band)

    # What is used only once shares its place, which then stays in the nearest cache.
    band = step.band - task.band
    slot = band if task.end_row - task.row > PANEL else 0
    scales, sums = scratch + SCALES + slot * BLOCKS_PER_CHUNK, scratch + SUMS
    if task.chunk < job.depth:
        sums = sums + ((step.row - task.row) * (task.end_band - task.band) + band * width) * job.band

    weights, spacing = (
        locate(part.weight, 0, column, 0, step.start),
        part.weight.row * (part.weight.kind & SIZE_MASK),
    )
    if job.stages:
        staged = scratch + WEIGHTS + slot * job.band * STAGED_STEP
        if step.row == task.row:
            stage_weights(job, step.band, step.start, count, scales, staged)
        weights, spacing = address_of(staged), STAGED_STEP * WORD

    panel, mode = scratch + TOKENS, ADD if step.start else SET
    if job.panels:
        word = count_words(step.start, pairs)
        panel = floats_at(find_panel(job.panels, job.rows, count_words(job.depth, pairs), step.row, word)[0])
        mode = ADD_SCALED_BLOCKS
        _combine_scales(job, step, count, width, scales, scratch + FACTORS)
        if step.start == 0:
            fill(sums, columns * width, 0.0)
    elif band == 0:
        pack_tokens(job, step.row, rows - strays, step.start, count, scratch)
        find_tokens(job, step.row + rows - strays, strays, step.start, count, scratch + STRAYS, scratch)

    _enqueue_next(job, task, step, queue)
    weight_rows = list_rows(weights, spacing, columns, scratch)
    if rows > strays:
        filled = whole_vectors(rows - strays)
        spread(queue, columns * words * filled // LANES)
        multiply(
            columns, filled, words, pairs, 0, weight_rows, WORD,
            panel, filled, sums, width, mode, 1.0, scratch + FACTORS, queue,
        )  # fmt: skip
    if strays:
        _add_strays(job, step, strays, weight_rows, columns, words, sums + (rows - strays), width, scratch)
    if step.start + count == job.depth:
        write_sums(job, step.band, step.row, rows, sums, scratch)


@routine
def multiply_panels(job: Product, row: int, band: int, end_band: int, scratch: Floats) -> None:
    chunk = 2 * CHUNK if job.pairs else CHUNK
    task, step = Task(row, min(row + job.task_rows, job.rows), band, end_band, chunk), Step(0, row, band)
    while step.start < job.depth:
        _take_step(job, task, step, scratch)
        step = _next_step(task, step)


@routine
def multiply_streamed(job: Product, band: int, scratch: Floats) -> None:
    part = find_part(job, band)
    column, columns = find_columns(job, band)
    rows, pairs, sums = job.rows, job.pairs != 0, scratch + SUMS
    x_rows, weights = as_ints(scratch + X_ROWS), as_ints(scratch + WEIGHT_ROWS)
    # Each stream takes consecutive rows: a few long streams are fetched faster than many short ones.
    share = ceil_div(columns, DOT_COLUMNS)
    fill(sums, rows * BLOCK, 0.0)
    for start in range(0, job.depth, STREAM_CHUNK):
        count = min(STREAM_CHUNK, job.depth - start)
        find_tokens(job, 0, rows, start, count, scratch + WEIGHTS, scratch)
        if part.scale.kind:
            read_scales(part, column, columns, start, count, scratch + SCALES)
        for first in range(share):
            for at in range(DOT_COLUMNS):
                weights[at] = locate(part.weight, 0, column + min(first + at * share, columns - 1), 0, start)
            add_dots(
                rows, count_words(count, pairs), pairs, 0, x_rows,
                weights, part.weight.kind, scratch + SCALES, sums + first, BLOCK, share,
            )  # fmt: skip
    stage_bias(part.bias, column, columns, scratch + BIAS)
    write_tokens(part, 0, rows, column, columns, sums, scratch + BIAS)


@Kernel
def project_block(job: Product, task: int, scratch: Floats) -> None:
    if job.streams:
        multiply_streamed(job, task, scratch)
    else:
        row_block, group = divmod(task, ceil_div(job.bands, job.task_bands))
        band = group * job.task_bands
        multiply_panels(job, row_block * job.task_rows, band, min(band + job.task_bands, job.bands), scratch)
