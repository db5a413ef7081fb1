"""Flash attention, for both ragged prefill and MLA.

A task owns a tile of query rows, all the heads of a KV head side by side, and a range of keys. It takes them
in steps, and each step fetches what later ones will need, the next task's included.
"""

from collections.abc import Callable

from torch import Tensor

from .attention_operands import (
    KEY_BLOCK,
    QUERIES,
    QUEUE,
    STATE,
    TABLE_SIZE,
    TABLES,
    TILES,
    WEIGHT_ROWS,
    Panel,
    enqueue_keys,
    enqueue_rows,
    find_keys,
    key_words,
    stage_keys,
)
from .attention_state import finish_splits, write_panel
from .attention_step import Block, attend_panel, stages_keys
from .compiler import Floats, inline
from .host import HAS_BF16_DOT, PANEL
from .memory import Buffer, borrow
from .packing import whole_vectors
from .prefetch import TO_READ, TO_WRITE, clear, drain, enqueue
from .records import ABSENT, SIZE_MASK, layout, packer
from .schedule import (
    REQUEST_BYTES,
    SUMMARY_BYTES,
    Attention,
    Job,
    Summary,
    Tile,
    find_tile,
    schedule,
    state_floats,
    tile_at,
)
from .threads import NO_TASK, Kernel, claim_early
from .tile import WORD
from .vectors import address_of, as_ints, ceil_div, floats_at, ints_at

BLOCK_BYTES = 256 << 10
TILE_BYTES = layout(Tile).size

_pack_attention, _read_summary = packer(Attention), layout(Summary).unpack_from


@inline
def _find_panel(tile: Tile, step: int) -> Panel:
    head, index = divmod(step, ceil_div(tile.rows, tile.panel_rows))
    first = index * tile.panel_rows
    return Panel(tile.first_head + head, tile.first_row + first, min(tile.panel_rows, tile.rows - first))


@inline
def _enqueue_block(job: Job, block: Block, first: int, end: int, scratch: Floats) -> None:
    table = ints_at(block.table) + first
    enqueue_keys(job.attention, tile_at(block.tile), table, end - first, as_ints(scratch + QUEUE))


@inline
def _enqueue_queries(job: Job, block: Block, step: int, scratch: Floats) -> None:
    tile = tile_at(block.tile)
    if block.start == tile.first_key:
        enqueue_rows(
            job, tile, _find_panel(tile, step), job.attention.q, job.attention.head_dim, TO_READ, scratch
        )


@inline
def _enqueue_ahead(job: Job, block: Block, later: Block, step: int, steps: int, scratch: Floats) -> None:
    """Queues the next step's queries, and this step's share of the later block."""
    if step + 1 < steps:
        _enqueue_queries(job, block, step + 1, scratch)
    elif later.tile:
        _enqueue_queries(job, later, 0, scratch)
    if later.tile:
        _enqueue_block(job, later, later.keys * step // steps, later.keys * (step + 1) // steps, scratch)


@inline
def _attend_block(job: Job, block: Block, later: Block, scratch: Floats) -> None:
    attention, tile, queue = job.attention, tile_at(block.tile), as_ints(scratch + QUEUE)
    steps, are_packed = tile.heads * ceil_div(tile.rows, tile.panel_rows), False
    begins = block.start == tile.first_key
    writes = block.start + block.keys == tile.end_key and tile.partial == 0
    queries, state = scratch + QUERIES, floats_at(tile.partial) if tile.partial else scratch + STATE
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
            write_panel(job, tile, panel.head, panel.first_row, panel.rows, state, scratch)
        # Panels that begin and end in this block share their place, which then stays in the nearest cache.
        if not (begins and writes):
            queries = queries + whole_vectors(panel.rows) * key_words(job)[1]
            state = state + state_size


@inline
def _find_block(job: Job, tile_address: int, table: int, start: int) -> Block:
    """Blocks of several heads are shorter, so that two of them still fit the L2 cache."""
    attention, tile = job.attention, tile_at(tile_address)
    size = tile.heads * (attention.head_dim + attention.value_dim) * (attention.k.kind & SIZE_MASK)
    most = KEY_BLOCK if tile.heads == 1 else min(max(BLOCK_BYTES // size & -8, 16), KEY_BLOCK)
    count = min(most, tile.end_key - start)
    find_keys(job, tile, start, count, ints_at(table))
    return Block(tile_address, table, start, count)


@inline
def _find_first_block(job: Job, task: int, tile_address: int, table: int) -> Block:
    if task == NO_TASK:
        return Block(0, 0, 0, 0)
    find_tile(job, task, tile_at(tile_address))
    return _find_block(job, tile_address, table, tile_at(tile_address).first_key)


@Kernel
def attend_tiles(job: Job, task: int, scratch: Floats) -> None:
    for row in range(PANEL):
        as_ints(scratch + WEIGHT_ROWS)[row] = row * WORD
    block = _find_first_block(job, task, address_of(scratch + TILES), address_of(scratch + TABLES))
    spare_tile, spare_table = block.tile + TILE_BYTES, block.table + 8 * TABLE_SIZE
    clear(as_ints(scratch + QUEUE))
    _enqueue_queries(job, block, 0, scratch)
    _enqueue_block(job, block, 0, block.keys // tile_at(block.tile).heads, scratch)
    drain(as_ints(scratch + QUEUE))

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


def prepare(attention: Attention, is_bf16: bool, table_name: str) -> Callable[..., None]:
    """Returns a function of the views' tensors, in order, which computes the outputs.

    `table_name` is what the caller calls its page table.
    """
    job = schedule.pack(ABSENT, _pack_attention(*attention), is_bf16 and HAS_BF16_DOT)
    least_bytes = SUMMARY_BYTES + attention.batch * REQUEST_BYTES

    def attend(*tensors: Tensor | None) -> None:
        plan = borrow(least_bytes)
        while True:
            message = schedule.bind(job, (plan, *tensors))
            schedule.run(message, 1, 0)
            bad_argument, plan_bytes, tasks, work, request, value, lowest, highest = _read_summary(
                plan.memory
            )
            if bad_argument:
                name = ("qo_indptr", "kv_indptr", "kv_lens", "kv_starts", table_name)[bad_argument - 1]
                raise ValueError(
                    f"{name}: expected a value from {lowest} to {highest} for request {request}, got {value}"
                )
            if plan_bytes <= plan.size:
                return attend_tiles.run(message, tasks, work)
            plan = Buffer(plan_bytes)

    return attend
