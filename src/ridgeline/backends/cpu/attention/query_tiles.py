"""The kernel of attention.

A task owns a tile of query rows and a range of keys. It takes them in steps, and each step prefetches what
later ones will need, the next task's included.
"""

from ..jit.compiler import Floats, inline
from ..jit.prefetch import TO_READ, TO_WRITE, clear, drain, enqueue
from ..jit.structs import SIZE_MASK, layout
from ..jit.threads import NO_TASK, Kernel, claim_early
from ..jit.vectors import address_of, as_ints, ceil_div, floats_at, ints_at, whole_vectors
from ..matmul.tiles.arguments import WORD
from ..matmul.tiles.registers import PANEL
from .call import AttentionJob, QueryTile, state_floats, tile_at
from .operands import (
    AT,
    KEY_BLOCK,
    TABLE_SIZE,
    Panel,
    enqueue_keys,
    enqueue_rows,
    find_keys,
    key_words,
    stage_keys,
)
from .schedule import find_tile
from .state import finish_splits, write_panel
from .step import Block, attend_panel, stages_keys

BLOCK_BYTES = 256 << 10
TILE_BYTES = layout(QueryTile).size


@inline
def _find_panel(tile: QueryTile, step: int) -> Panel:
    head, index = divmod(step, ceil_div(tile.rows, tile.panel_rows))
    first = index * tile.panel_rows
    return Panel(tile.first_head + head, tile.first_row + first, min(tile.panel_rows, tile.rows - first))


@inline
def _enqueue_block(job: AttentionJob, block: Block, first: int, end: int, scratch: Floats) -> None:
    table = ints_at(block.table) + first
    enqueue_keys(job.attention, tile_at(block.tile), table, end - first, as_ints(scratch + AT.queue))


@inline
def _enqueue_queries(job: AttentionJob, block: Block, step: int, scratch: Floats) -> None:
    tile = tile_at(block.tile)
    if block.start == tile.first_key:
        enqueue_rows(
            job, tile, _find_panel(tile, step), job.attention.q, job.attention.head_dim, TO_READ, scratch
        )


@inline
def _enqueue_ahead(
    job: AttentionJob, block: Block, later: Block, step: int, steps: int, scratch: Floats
) -> None:
    """Queues the next step's queries, and an equal piece of the later block."""
    if step + 1 < steps:
        _enqueue_queries(job, block, step + 1, scratch)
    elif later.tile:
        _enqueue_queries(job, later, 0, scratch)
    if later.tile:
        _enqueue_block(job, later, later.keys * step // steps, later.keys * (step + 1) // steps, scratch)


@inline
def _attend_block(job: AttentionJob, block: Block, later: Block, scratch: Floats) -> None:
    attention, tile, queue = job.attention, tile_at(block.tile), as_ints(scratch + AT.queue)
    steps, are_packed = tile.heads * ceil_div(tile.rows, tile.panel_rows), False
    begins = block.start == tile.first_key
    writes = block.start + block.keys == tile.end_key and tile.partial == 0
    queries, state = scratch + AT.queries, floats_at(tile.partial) if tile.partial else scratch + AT.state
    for step in range(steps):
        panel = _find_panel(tile, step)
        state_size = state_floats(panel.rows, attention.value_dim)
        clear(queue)
        if writes:
            enqueue_rows(job, tile, panel, attention.out, attention.value_dim, TO_WRITE, scratch)
        elif begins and tile.partial:
            enqueue(queue, address_of(state), state_size * WORD, TO_WRITE)
        _enqueue_ahead(job, block, later, step, steps, scratch)

        if panel.first_row == tile.first_row:
            are_packed = False
            if stages_keys(job):
                stage_keys(job, panel.head, ints_at(block.table), block.keys, scratch)
        are_packed |= attend_panel(job, block, panel, are_packed, queries, state, scratch)
        if writes:
            write_panel(job, tile, panel, state, scratch)
        # A panel that begins and ends in this block leaves its memory to the next, in the nearest cache.
        if not (begins and writes):
            queries = queries + whole_vectors(panel.rows) * key_words(job).end
            state = state + state_size


@inline
def _find_block(job: AttentionJob, tile_address: int, table: int, start: int) -> Block:
    """Blocks of several heads are shorter, so that two of them still fit the L2 cache."""
    attention, tile = job.attention, tile_at(tile_address)
    size = tile.heads * (attention.head_dim + attention.value_dim) * (attention.k.kind & SIZE_MASK)
    most = KEY_BLOCK if tile.heads == 1 else min(max(BLOCK_BYTES // size & -8, 16), KEY_BLOCK)
    count = min(most, tile.end_key - start)
    find_keys(job, tile, start, count, ints_at(table))
    return Block(tile_address, table, start, count)


@inline
def _find_first_block(job: AttentionJob, task: int, tile_address: int, table: int) -> Block:
    if task == NO_TASK:
        return Block(0, 0, 0, 0)
    find_tile(job, task, tile_at(tile_address))
    return _find_block(job, tile_address, table, tile_at(tile_address).first_key)


@Kernel
def attend_tiles(job: AttentionJob, task: int, scratch: Floats) -> None:
    for row in range(PANEL):
        as_ints(scratch + AT.weight_rows)[row] = row * WORD
    block = _find_first_block(job, task, address_of(scratch + AT.tiles), address_of(scratch + AT.tables))
    spare_tile, spare_table = block.tile + TILE_BYTES, block.table + 8 * TABLE_SIZE
    clear(as_ints(scratch + AT.queue))
    _enqueue_queries(job, block, 0, scratch)
    _enqueue_block(job, block, 0, block.keys // tile_at(block.tile).heads, scratch)
    drain(as_ints(scratch + AT.queue))

    while block.tile:
        tile, end = tile_at(block.tile), block.start + block.keys
        if end < tile.end_key:
            later = _find_block(job, block.tile, spare_table, end)
        else:
            later = _find_first_block(job, claim_early(scratch), spare_tile, spare_table)
            spare_tile = block.tile
        _attend_block(job, block, later, scratch)
        if end == tile.end_key and tile.partial:
            finish_splits(job, tile, scratch)
        block, spare_table = later, block.table
