"""One step of attention: a panel of query rows goes through a block of keys.

It multiplies keys by queries, runs the online softmax and multiplies weights by values.
"""

from typing import NamedTuple

from .attention_operands import (
    DECAYS,
    KEY_BLOCK,
    KEY_ROWS,
    QUEUE,
    ROPE_ROWS,
    SCORES,
    STAGED_ROWS,
    VALUE_ROWS,
    VALUES,
    WEIGHT_ROWS,
    Panel,
    head_offset,
    key_words,
    pack_queries,
    pack_values,
)
from .attention_state import start_softmax
from .compiler import Floats, Ints, inline, routine
from .elements import locate
from .host import LANES, PANEL
from .packing import count_words, holds_words, whole_vectors
from .prefetch import spread
from .schedule import (
    NO_WINDOW,
    Job,
    request_at,
    tile_at,
    visible_keys,
)
from .softmax import absorb_scores, cap_scores, hide_unseen_keys
from .tile import ADD, RESCALE_AND_ADD, SET, WORD, multiply
from .vectors import LOG2_E, address_of, as_ints, fill, ints_at


class Block(NamedTuple):
    """Consecutive keys of a tile."""

    tile: int  # an address, or 0 if there is no block
    table: int  # likewise
    start: int
    keys: int


@routine
def weigh_scores(
    job: Job, position: int, member: int, rows: int, keys: int, state: Floats, scratch: Floats
) -> None:
    """Masks a panel's scores and weighs them. Its first row is that `member` of the token at `position`."""
    attention, width = job.attention, whole_vectors(rows)
    if attention.softcap:
        cap_scores(scratch + SCORES, keys * width, attention.softcap * LOG2_E)
    earliest, latest = position - attention.window, position if attention.causal else NO_WINDOW
    for lane in range(0, rows, LANES):
        scores = scratch + SCORES + lane
        hide_unseen_keys(scores, width, keys, member + lane, attention.group, earliest, latest)
        absorb_scores(
            scores, width, keys, job.pairs != 0, state + lane, state + width + lane, scratch + DECAYS + lane
        )


@inline
def stages_keys(job: Job) -> bool:
    attention, pairs = job.attention, job.pairs != 0
    return not holds_words(attention.k, pairs) or (
        attention.rope_dim != 0 and not holds_words(attention.k_rope, pairs)
    )


@inline
def _score_keys(
    job: Job, panel: Panel, table: Ints, low: int, keys: int, queries: Floats, scratch: Floats
) -> None:
    """Multiplies keys of the block, from its key `low`, by a panel of queries."""
    attention, pairs, width = job.attention, job.pairs != 0, whole_vectors(panel.rows)
    rope_start, scores, queue = key_words(job)[0], scratch + SCORES, as_ints(scratch + QUEUE)
    scale = attention.sm_scale / attention.softcap if attention.softcap else attention.sm_scale * LOG2_E
    key_base, rope_base = head_offset(attention.k, panel.head), 0
    key_rows, rope_rows = table + KEY_ROWS, table + ROPE_ROWS
    if stages_keys(job):
        key_rows = rope_rows = as_ints(scratch + STAGED_ROWS)
        key_base, rope_base = 0, rope_start * WORD
    multiply(
        keys, width, count_words(attention.head_dim, pairs), pairs, key_base, key_rows + low, WORD,
        queries, width, scores, width, SET, scale, scores, queue,
    )  # fmt: skip
    if attention.rope_dim:
        multiply(
            keys, width, count_words(attention.rope_dim, pairs), pairs, rope_base, rope_rows + low, WORD,
            queries + rope_start * width, width, scores, width, ADD, scale, scores, queue,
        )  # fmt: skip


@inline
def _add_values(
    job: Job, block: Block, panel: Panel, low: int, keys: int, are_packed: bool, sums: Floats, scratch: Floats
) -> None:
    """Multiplies a panel's weights by values of the block, from its key `low`."""
    attention, pairs, tile = job.attention, job.pairs != 0, tile_at(block.tile)
    mode = SET if block.start == tile.first_key else RESCALE_AND_ADD
    for column in range(0, attention.value_dim, PANEL):
        columns = min(PANEL, attention.value_dim - column)
        # A single panel of rows uses each panel of values at once, so they can share their place.
        values = scratch + VALUES + (column * KEY_BLOCK if tile.rows > tile.panel_rows else 0)
        if not are_packed:
            offset = locate(attention.v, 0, 0, panel.head, column) - attention.v.address
            pack_values(
                attention.v, offset, ints_at(block.table) + VALUE_ROWS, block.keys, columns, pairs, values
            )
        multiply(
            panel.rows, columns, count_words(keys, pairs), pairs,
            address_of(scratch + SCORES), as_ints(scratch + WEIGHT_ROWS), whole_vectors(panel.rows) * WORD,
            values + count_words(low, pairs) * PANEL, PANEL,
            sums + column, attention.value_dim, mode, 1.0, scratch + DECAYS, as_ints(scratch + QUEUE),
        )  # fmt: skip


@inline
def attend_panel(
    job: Job, block: Block, panel: Panel, are_packed: bool, queries: Floats, state: Floats, scratch: Floats
) -> bool:
    """Adds a block's keys to a panel's state. Returns whether it saw any, which packs the values."""
    attention, tile = job.attention, tile_at(block.tile)
    request, width = request_at(job, tile.request), whole_vectors(panel.rows)
    token, member = divmod(panel.first_row, attention.group)
    low, high = visible_keys(attention, request, token, token + (member + panel.rows - 1) // attention.group)
    low, high = max(low - block.start, 0) & -2, min(high - block.start, block.keys)
    words = width * key_words(job)[1] + panel.rows * count_words(attention.value_dim, job.pairs != 0)
    spread(as_ints(scratch + QUEUE), (high - low) * words // LANES)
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
