"""The kernel of a product.

Tokens lie across a vector's lanes, so weights are never transposed, and are read in place if they hold words.
A task takes its steps in this order, and each step prefetches for the next:

    for each chunk of the summed axis:
        for each panel of the task's tokens:
            for each of the task's bands:
                sums[column, token] += weights[column, chunk] · panel[chunk, token]
"""

from typing import NamedTuple

from ...fp8_format import BLOCK
from ..jit.compiler import Floats, Ints, inline, routine
from ..jit.elements import locate
from ..jit.instruction_sets import LANES
from ..jit.prefetch import TO_READ, TO_WRITE, clear, enqueue, spread
from ..jit.structs import FP32, SIZE_MASK, View
from ..jit.threads import Kernel
from ..jit.vectors import address_of, as_ints, ceil_div, fill, load, store, whole_vectors
from .dots import DOT_COLUMNS, Dots, Streams, add_dots
from .epilogues import write_lines, write_sums
from .fp8_tokens import find_quantized_panel, find_token_scales
from .packing import stage_bias
from .product import (
    AT,
    CHUNK,
    MAX_BAND,
    MAX_STRAYS,
    STAGED_STEP,
    STREAM_CHUNK,
    Part,
    Product,
    Span,
    find_columns,
    find_part,
    locate_token,
)
from .tiles import count_words, multiply
from .tiles.arguments import ADD, ADD_SCALED_BLOCKS, SET, WORD, Left, Right, Size, Target
from .tiles.registers import PANEL
from .tokens import list_tokens, pack_tokens
from .weight_formats import find_scales, stage_weights

PIECE = 1024  # bytes of a quantised panel that are prefetched at once
BLOCKS_PER_CHUNK = 2 * CHUNK // BLOCK


class Step(NamedTuple):
    """One product of a task: a band of weights by a panel of tokens, over a chunk of the summed axis."""

    start: int
    row: int
    band: int


class Region(NamedTuple):
    """A task's tokens and bands."""

    row: int
    end_row: int
    band: int
    end_band: int
    chunk: int  # in elements


@inline
def _next_panel(task: Region, step: Step) -> Step:
    if step.row + PANEL < task.end_row:
        return Step(step.start, step.row + PANEL, task.band)
    return Step(step.start + task.chunk, task.row, task.band)


@inline
def _next_step(task: Region, step: Step) -> Step:
    if step.band + 1 < task.end_band:
        return Step(step.start, step.row, step.band + 1)
    return _next_panel(task, step)


@inline
def _find_chunk(job: Product, task: Region, step: Step) -> Span:
    return Span(step.start, min(task.chunk, job.depth - step.start))


@inline
def _find_tokens(task: Region, step: Step) -> Span:
    return Span(step.row, min(PANEL, task.end_row - step.row))


@inline
def _enqueue_rows(queue: Ints, view: View, rows: Span, columns: Span, purpose: int) -> None:
    for row in range(rows.start, rows.start + rows.length):
        enqueue(queue, locate(view, row, columns.start), columns.length * (view.kind & SIZE_MASK), purpose)


@inline
def _enqueue_next(job: Product, task: Region, step: Step, part: Part, columns: Span, queue: Ints) -> None:
    """Queues the next step's weights, some of the next panel, and the output if this step writes it."""
    clear(queue)
    later = _next_step(task, step)
    if later.start < job.depth and (later.row == task.row or not job.stages):
        later_part = find_part(job, later.band)
        weight_rows = find_columns(job, later_part, later.band)
        _enqueue_rows(queue, later_part.weight, weight_rows, _find_chunk(job, task, later), TO_READ)

    # Each of the steps on this panel fetches an equal piece of the next one.
    later, turn, turns = _next_panel(task, step), step.band - task.band, task.end_band - task.band
    if later.start < job.depth:
        count, rows = _find_chunk(job, task, later).length, _find_tokens(task, later).length
        if job.quantized.kind:
            panel = find_quantized_panel(job, later.row, later.start)
            pieces = count_words(count, job.pairs != 0) * panel.step * WORD // PIECE
            for piece in range(pieces * turn // turns, pieces * (turn + 1) // turns):
                enqueue(queue, address_of(panel.words) + piece * PIECE, PIECE, TO_READ)
        else:
            for token in range(later.row + rows * turn // turns, later.row + rows * (turn + 1) // turns):
                enqueue(
                    queue, locate_token(job, token, later.start), count * (job.x.kind & SIZE_MASK), TO_READ
                )

    if step.start + task.chunk >= job.depth:
        _enqueue_rows(queue, part.out, _find_tokens(task, step), columns, TO_WRITE)


@inline
def _combine_scales(job: Product, tokens: Span, chunk: Span, scales: Floats, factors: Floats) -> None:
    """Multiplies each block's weight scale by its tokens' scales."""
    for block in range(ceil_div(chunk.length, BLOCK)):
        token_scales = find_token_scales(job, chunk.start // BLOCK + block) + tokens.start
        for at in range(0, tokens.length, LANES):
            store(factors + block * PANEL + at, load(token_scales + at) * scales[block])


@inline
def _take_step(job: Product, task: Region, step: Step, scratch: Floats) -> None:
    pairs, quantized, queue = job.pairs != 0, job.quantized.kind != 0, as_ints(scratch + AT.queue)
    part = find_part(job, step.band)
    columns = find_columns(job, part, step.band)
    tokens, chunk = _find_tokens(task, step), _find_chunk(job, task, step)
    words, width = count_words(chunk.length, pairs), whole_vectors(tokens.length)
    # Strays are the last few tokens, which would leave most of a vector empty. They get dot products.
    strays = tokens.length % LANES
    if strays > MAX_STRAYS or chunk.length % (2 * LANES) or quantized:
        strays = 0
    packed, stray_rows = tokens.length - strays, as_ints(scratch + AT.token_rows)

    # Staged weights that meet only one panel, and sums that span only one chunk, aren't needed by a later
    # step. All steps then use the same memory for them, which stays in the nearest cache.
    turn = step.band - task.band
    slot = turn if task.end_row - task.row > PANEL else 0
    scales, sums = scratch + AT.scales + slot * BLOCKS_PER_CHUNK, scratch + AT.sums
    if task.chunk < job.depth:
        sums = sums + ((step.row - task.row) * (task.end_band - task.band) + turn * width) * job.band

    weight = part.weight
    first_weight, spacing = locate(weight, columns.start, chunk.start), weight.row * (weight.kind & SIZE_MASK)
    if job.stages:
        staged = scratch + AT.staged + slot * job.band * STAGED_STEP
        if step.row == task.row:
            stage_weights(job, step.band, chunk, scales, staged)
        first_weight, spacing = address_of(staged), STAGED_STEP * WORD

    panel, mode = Right(scratch + AT.panel, whole_vectors(packed)), ADD if chunk.start else SET
    if quantized:
        panel, mode = find_quantized_panel(job, tokens.start, chunk.start), ADD_SCALED_BLOCKS
        _combine_scales(job, tokens, chunk, scales, scratch + AT.factors)
        if chunk.start == 0:
            fill(sums, columns.length * width, 0.0)
    elif turn == 0:
        pack_tokens(job, Span(tokens.start, packed), chunk, scratch)
        list_tokens(job, Span(tokens.start + packed, strays), chunk, scratch + AT.strays, stray_rows)

    _enqueue_next(job, task, step, part, columns, queue)
    weight_rows = as_ints(scratch + AT.weight_rows)
    for column in range(columns.length):
        weight_rows[column] = first_weight + column * spacing
    if packed:
        spread(queue, columns.length * words * panel.step // LANES)
        multiply(
            pairs,
            Size(rows=columns.length, columns=panel.step, depth=words),
            Left(base=0, rows=weight_rows, step=WORD),
            panel,
            Target(sums=sums, step=width, mode=mode, scale=1.0, factors=scratch + AT.factors),
            queue,
        )
    if strays and chunk.start == 0:
        for column in range(columns.length):
            store(sums + packed + column * width, 0.0)
    for first in range(0, strays, DOT_COLUMNS):
        streams = Streams(rows=stray_rows + first, kind=FP32, scales=scales)
        dots = Dots(sums=sums + packed + first, row_step=width, stream_step=1)
        add_dots(pairs, weight_rows, columns.length, words, streams, dots)
    if chunk.start + chunk.length == job.depth:
        write_sums(job, step.band, tokens, sums, scratch)


@routine
def multiply_panels(job: Product, row: int, band: int, end_band: int, scratch: Floats) -> None:
    chunk = 2 * CHUNK if job.pairs else CHUNK
    task, step = Region(row, min(row + job.task_rows, job.rows), band, end_band, chunk), Step(0, row, band)
    while step.start < job.depth:
        _take_step(job, task, step, scratch)
        step = _next_step(task, step)


@routine
def multiply_streamed(job: Product, band: int, scratch: Floats) -> None:
    """Multiplies all of a few tokens by a band, with dot products."""
    part = find_part(job, band)
    columns = find_columns(job, part, band)
    tokens, pairs = Span(0, job.rows), job.pairs != 0
    weight, sums, token_rows = part.weight, scratch + AT.sums, as_ints(scratch + AT.token_rows)
    streams = Streams(rows=as_ints(scratch + AT.weight_rows), kind=weight.kind, scales=scratch + AT.scales)
    # Each stream takes consecutive rows: a few long streams are fetched faster than many short ones.
    stream_rows = ceil_div(columns.length, DOT_COLUMNS)
    fill(sums, job.rows * MAX_BAND, 0.0)
    for start in range(0, job.depth, STREAM_CHUNK):
        chunk = Span(start, min(STREAM_CHUNK, job.depth - start))
        if job.quantized.kind:
            for token in range(job.rows):
                token_rows[token] = locate(job.quantized, token, start)
        else:
            list_tokens(job, tokens, chunk, scratch + AT.staged, token_rows)
        find_scales(part.format, part, columns, chunk, streams.scales)
        for first in range(stream_rows):
            for stream in range(DOT_COLUMNS):
                row = columns.start + min(first + stream * stream_rows, columns.length - 1)
                streams.rows[stream] = locate(weight, row, start)
            dots = Dots(sums=sums + first, row_step=MAX_BAND, stream_step=stream_rows)
            add_dots(pairs, token_rows, job.rows, count_words(chunk.length, pairs), streams, dots)
    stage_bias(part.bias, columns.start, columns.length, scratch + AT.bias)
    write_lines(part, columns, tokens, sums, scratch + AT.bias)


@Kernel
def multiply_region(job: Product, task: int, scratch: Floats) -> None:
    if job.streams:
        multiply_streamed(job, task, scratch)
    else:
        down, across = divmod(task, ceil_div(job.bands, job.task_bands))
        band = across * job.task_bands
        multiply_panels(job, down * job.task_rows, band, min(band + job.task_bands, job.bands), scratch)
