"""One step of attention: a panel of query rows goes through a block of keys.

It multiplies keys by queries, runs the online softmax and multiplies weights by values.
"""

from typing import NamedTuple

from ..jit.compiler import Floats, Ints, inline, routine
from ..jit.instruction_sets import LANES
from ..jit.prefetch import spread
from ..jit.structs import SIZE_MASK
from ..jit.vectors import LOG2_E, address_of, as_ints, fill, ints_at, whole_vectors
from ..matmul.tiles import count_words, holds_words, multiply, pack_panel
from ..matmul.tiles.arguments import ADD, RESCALE_AND_ADD, SET, WORD, Left, Right, Size, Target
from ..matmul.tiles.registers import PANEL
from .call import NO_WINDOW, AttentionJob, request_at, tile_at, visible_keys
from .operands import (
    AT,
    KEY_BLOCK,
    KEY_ROWS,
    ROPE_ROWS,
    VALUE_ROWS,
    Panel,
    head_offset,
    key_words,
    pack_queries,
)
from .softmax import absorb_scores, cap_scores, hide_unseen_keys
from .state import start_softmax


class Block(NamedTuple):
    """Consecutive keys of a tile."""

    tile: int  # an address, or 0 if there is no block
    table: int  # the address of its table
    start: int
    keys: int


@routine
def weigh_scores(
    job: AttentionJob, position: int, member: int, rows: int, keys: int, state: Floats, scratch: Floats
) -> None:
    """Masks a panel's scores and turns them into weights.

    The panel starts at query head `member` of its group, in the token at `position` from the first key.
    """
    attention, width = job.attention, whole_vectors(rows)
    if attention.softcap:
        cap_scores(scratch + AT.scores, keys * width, attention.softcap * LOG2_E)
    earliest, latest = position - attention.window, position if attention.causal else NO_WINDOW
    for lane in range(0, rows, LANES):
        scores = scratch + AT.scores + lane
        hide_unseen_keys(scores, width, keys, member + lane, attention.group, earliest, latest)
        absorb_scores(
            scores,
            width,
            keys,
            job.pairs != 0,
            state + lane,
            state + width + lane,
            scratch + AT.decays + lane,
        )


@inline
def stages_keys(job: AttentionJob) -> bool:
    attention, pairs = job.attention, job.pairs != 0
    return not holds_words(attention.k, pairs) or (
        attention.rope_dim != 0 and not holds_words(attention.k_rope, pairs)
    )


@inline
def _score_keys(
    job: AttentionJob, panel: Panel, table: Ints, low: int, keys: int, queries: Floats, scratch: Floats
) -> None:
    """Multiplies keys of the block, from its key `low`, by a panel of queries."""
    attention, pairs, width = job.attention, job.pairs != 0, whole_vectors(panel.rows)
    rope_start, scores, queue = key_words(job).rope_start, scratch + AT.scores, as_ints(scratch + AT.queue)
    scale = attention.sm_scale / attention.softcap if attention.softcap else attention.sm_scale * LOG2_E
    key_base, rope_base = head_offset(attention.k, panel.head), 0
    key_rows, rope_rows = table + KEY_ROWS, table + ROPE_ROWS
    if stages_keys(job):
        key_rows = rope_rows = as_ints(scratch + AT.staged_rows)
        key_base, rope_base = 0, rope_start * WORD
    multiply(
        pairs,
        Size(rows=keys, columns=width, depth=count_words(attention.head_dim, pairs)),
        Left(base=key_base, rows=key_rows + low, step=WORD),
        Right(words=queries, step=width),
        Target(sums=scores, step=width, mode=SET, scale=scale, factors=scores),
        queue,
    )
    if attention.rope_dim:
        multiply(
            pairs,
            Size(rows=keys, columns=width, depth=count_words(attention.rope_dim, pairs)),
            Left(base=rope_base, rows=rope_rows + low, step=WORD),
            Right(words=queries + rope_start * width, step=width),
            Target(sums=scores, step=width, mode=ADD, scale=scale, factors=scores),
            queue,
        )


@inline
def _add_values(
    job: AttentionJob,
    block: Block,
    panel: Panel,
    low: int,
    keys: int,
    are_packed: bool,
    sums: Floats,
    scratch: Floats,
) -> None:
    """Multiplies a panel's weights by values of the block, from its key `low`."""
    attention, pairs, tile = job.attention, job.pairs != 0, tile_at(block.tile)
    mode = SET if block.start == tile.first_key else RESCALE_AND_ADD
    v, decays = attention.v, scratch + AT.decays
    weights = Left(
        base=address_of(scratch + AT.scores),
        rows=as_ints(scratch + AT.weight_rows),
        step=whole_vectors(panel.rows) * WORD,
    )
    for column in range(0, attention.value_dim, PANEL):
        columns = min(PANEL, attention.value_dim - column)
        # Packed values are kept only if another panel of rows will need them.
        values = scratch + AT.values + (column * KEY_BLOCK if tile.rows > tile.panel_rows else 0)
        if not are_packed:
            offset = (panel.head * v.head + column * v.step) * (v.kind & SIZE_MASK)
            pack_panel(pairs, v, offset, ints_at(block.table) + VALUE_ROWS, block.keys, columns, values)
        multiply(
            pairs,
            Size(rows=panel.rows, columns=columns, depth=count_words(keys, pairs)),
            weights,
            Right(words=values + count_words(low, pairs) * PANEL, step=PANEL),
            Target(sums=sums + column, step=attention.value_dim, mode=mode, scale=1.0, factors=decays),
            as_ints(scratch + AT.queue),
        )


@inline
def attend_panel(
    job: AttentionJob,
    block: Block,
    panel: Panel,
    are_packed: bool,
    queries: Floats,
    state: Floats,
    scratch: Floats,
) -> bool:
    """Adds a block's keys to a panel's state. Returns whether it saw any, which packs the values."""
    attention, tile = job.attention, tile_at(block.tile)
    request, width = request_at(job, tile.request), whole_vectors(panel.rows)
    token, member = divmod(panel.first_row, attention.group)
    low, high = visible_keys(attention, request, token, token + (member + panel.rows - 1) // attention.group)
    low, high = max(low - block.start, 0) & -2, min(high - block.start, block.keys)
    words = width * key_words(job).end + panel.rows * count_words(attention.value_dim, job.pairs != 0)
    spread(as_ints(scratch + AT.queue), (high - low) * words // LANES)
    if block.start == tile.first_key:
        pack_queries(job, tile, panel, queries, scratch)
        start_softmax(attention, tile, panel, state)
        if low >= high:
            fill(state + 2 * width, panel.rows * attention.value_dim, 0.0)
    if low < high:
        _score_keys(job, panel, ints_at(block.table), low, high - low, queries, scratch)
        position = token + request.kv_len - request.q_len - (block.start + low)
        weigh_scores(job, position, member, panel.rows, high - low, state, scratch)
        _add_values(job, block, panel, low, high - low, are_packed, state + 2 * width, scratch)
    return low < high
