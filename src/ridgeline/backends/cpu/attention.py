"""Flash attention, for both ragged prefill and MLA.

A task owns a tile of query rows, all the heads of a KV head side by side, and a range of keys. A step takes
one panel of those rows through one block of keys: it multiplies keys by queries, runs the online softmax and
multiplies weights by values. Meanwhile it fetches what later steps will need, the next task's included.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .attention_operands import (
    DECAYS,
    KEY_BLOCK,
    KEY_ROWS,
    QUERIES,
    QUEUE,
    ROPE_ROWS,
    SCORES,
    STAGED_ROWS,
    STATE,
    TABLE_SIZE,
    TABLES,
    TILES,
    VALUE_ROWS,
    VALUES,
    WEIGHT_ROWS,
    Panel,
    enqueue_keys,
    enqueue_rows,
    find_keys,
    head_offset,
    key_words,
    pack_queries,
    pack_values,
    stage_keys,
)
from .attention_state import finish_splits, start_softmax, write_panel
from .compiler import Floats, Ints, inline, routine
from .elements import locate
from .host import HAS_BF16_DOT, LANES, PANEL
from .memory import Buffer, borrow
from .packing import count_words, holds_words, whole_vectors
from .prefetch import TO_READ, TO_WRITE, clear, drain, enqueue, spread
from .records import ABSENT, SIZE_MASK, layout, packer
from .schedule import (
    NO_WINDOW,
    REQUEST_BYTES,
    SUMMARY_BYTES,
    Attention,
    Job,
    Summary,
    Tile,
    find_tile,
    request_at,
    schedule,
    state_floats,
    visible_keys,
)
from .softmax import absorb_scores, cap_scores, hide_unseen_keys
from .threads import NO_TASK, Kernel, claim_early, record_at
from .tile import ADD, RESCALE_AND_ADD, SET, WORD, multiply
from .vectors import LOG2_E, address_of, as_ints, ceil_div, fill, floats_at, ints_at

BLOCK_BYTES = 192 << 10
TILE_BYTES = layout(Tile).size

_tile_at = record_at(Tile)
_pack_attention = packer(Attention)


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
def _stages_keys(job: Job) -> bool:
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
    if _stages_keys(job):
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
    attention, pairs, tile = job.attention, job.pairs != 0, _tile_at(block.tile)
    mode = SET if block.start == tile.first_key else RESCALE_AND_ADD
    for column in range(0, attention.value_dim, PANEL):
        columns = min(PANEL, attention.value_dim - column)
        # A single panel of rows uses each panel of values at once, so they can share their place.
        values = scratch + VALUES + (column * KEY_BLOCK if tile.rows > PANEL else 0)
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
def _attend_panel(
    job: Job, block: Block, panel: Panel, are_packed: bool, queries: Floats, state: Floats, scratch: Floats
) -> bool:
    """Adds a block's keys to a panel's state. Returns whether it saw any, which packs the values."""
    attention, tile = job.attention, _tile_at(block.tile)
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


@inline
def _find_panel(tile: Tile, step: int) -> Panel:
    head, index = divmod(step, ceil_div(tile.rows, PANEL))
    return Panel(
        tile.first_head + head, tile.first_row + index * PANEL, min(PANEL, tile.rows - index * PANEL)
    )


@inline
def _enqueue_block(job: Job, block: Block, first: int, end: int, scratch: Floats) -> None:
    table = ints_at(block.table) + first
    enqueue_keys(job.attention, _tile_at(block.tile), table, end - first, as_ints(scratch + QUEUE))


@inline
def _enqueue_queries(job: Job, block: Block, step: int, scratch: Floats) -> None:
    tile = _tile_at(block.tile)
    if block.start == tile.first_key:
        enqueue_rows(
            job, tile, _find_panel(tile, step), job.attention.q, job.attention.head_dim, TO_READ, scratch
        )


@inline
def _attend_block(job: Job, block: Block, later: Block, scratch: Floats) -> None:
    attention, tile, are_packed = job.attention, _tile_at(block.tile), False
    steps = tile.heads * ceil_div(tile.rows, PANEL)
    writes = block.start + block.keys == tile.end_key and tile.partial == 0
    queries, state = scratch + QUERIES, floats_at(tile.partial) if tile.partial else scratch + STATE
    for step in range(steps):
        panel = _find_panel(tile, step)
        clear(as_ints(scratch + QUEUE))
        if writes:
            enqueue_rows(job, tile, panel, attention.out, attention.value_dim, TO_WRITE, scratch)
        if tile.partial and block.start == tile.first_key:
            enqueue(
                as_ints(scratch + QUEUE),
                address_of(state),
                state_floats(panel.rows, attention.value_dim) * WORD,
                TO_WRITE,
            )
        if step + 1 < steps or later.tile:
            _enqueue_queries(job, block if step + 1 < steps else later, (step + 1) % steps, scratch)
        if later.tile:
            _enqueue_block(job, later, later.keys * step // steps, later.keys * (step + 1) // steps, scratch)

        if panel.first_row == tile.first_row:
            are_packed = False
            if _stages_keys(job):
                stage_keys(job, panel.head, ints_at(block.table), block.keys, scratch)
        are_packed |= _attend_panel(job, block, panel, are_packed, queries, state, scratch)
        if writes:
            write_panel(job, tile, panel.head, panel.first_row, panel.rows, state, scratch)
        # Panels that begin and end in this block share their place, which then stays in the nearest cache.
        if not (writes and block.start == tile.first_key):
            queries = queries + whole_vectors(panel.rows) * key_words(job)[1]
            state = state + state_floats(panel.rows, attention.value_dim)


@inline
def _find_block(job: Job, tile_address: int, table: int, start: int) -> Block:
    """Blocks of several heads are shorter, so that two of them still fit the L2 cache."""
    attention, tile = job.attention, _tile_at(tile_address)
    size = tile.heads * (attention.head_dim + attention.value_dim) * (attention.k.kind & SIZE_MASK)
    most = KEY_BLOCK if tile.heads == 1 else min(max(BLOCK_BYTES // size & -8, 16), KEY_BLOCK)
    count = min(most, tile.end_key - start)
    find_keys(job, tile, start, count, ints_at(table))
    return Block(tile_address, table, start, count)


@inline
def _find_first_block(job: Job, task: int, tile_address: int, table: int) -> Block:
    if task == NO_TASK:
        return Block(0, 0, 0, 0)
    find_tile(job, task, _tile_at(tile_address))
    return _find_block(job, tile_address, table, _tile_at(tile_address).first_key)


@Kernel
def attend_tiles(job: Job, task: int, scratch: Floats) -> None:
    for row in range(PANEL):
        as_ints(scratch + WEIGHT_ROWS)[row] = row * WORD
    block = _find_first_block(job, task, address_of(scratch + TILES), address_of(scratch + TABLES))
    spare_tile, spare_table = block.tile + TILE_BYTES, block.table + 8 * TABLE_SIZE
    clear(as_ints(scratch + QUEUE))
    _enqueue_queries(job, block, 0, scratch)
    _enqueue_block(job, block, 0, block.keys // _tile_at(block.tile).heads, scratch)
    drain(as_ints(scratch + QUEUE))

    while block.tile:
        tile, end = _tile_at(block.tile), block.start + block.keys
        if end < tile.end_key:
            later = _find_block(job, block.tile, spare_table, end)
        else:
            later = _find_first_block(job, claim_early(scratch), spare_tile, spare_table)
            spare_tile = block.tile
        _attend_block(job, block, later, scratch)
        if end == tile.end_key and tile.partial:
            finish_splits(job, tile, scratch)
        block, spare_table = later, block.table


def prepare(attention: Attention, is_bf16: bool, table_name: str) -> Callable[..., Summary]:
    """Returns a function of the views' tensors, in order, which computes the rows that requests own.

    `table_name` is what the caller calls its page table.
    """
    job = schedule.pack(ABSENT, _pack_attention(*attention), is_bf16 and HAS_BF16_DOT)
    least_bytes = SUMMARY_BYTES + attention.batch * REQUEST_BYTES

    def plan_in(plan: Buffer, tensors: tuple[Tensor | None, ...]) -> Summary:
        message = schedule.bind(job, (plan, *tensors))
        schedule.run(message, 1, 0)
        summary = plan.read(Summary)
        if summary.bad_argument:
            name = ("qo_indptr", "kv_indptr", "kv_lens", "kv_starts", table_name)[summary.bad_argument - 1]
            raise ValueError(
                f"{name}: expected a value from {summary.lowest} to {summary.highest} "
                f"for request {summary.bad_request}, got {summary.bad_value}"
            )
        if summary.plan_bytes > plan.size:
            return plan_in(Buffer(summary.plan_bytes), tensors)
        attend_tiles.run(message, summary.tasks, summary.work)
        return summary

    return lambda *tensors: plan_in(borrow(least_bytes), tensors)
