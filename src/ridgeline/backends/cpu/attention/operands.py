"""An attention task's scratch, and how its queries, keys and values get there."""

from typing import NamedTuple

from ..jit.compiler import Floats, Ints, group, inline, routine
from ..jit.elements import locate_head, read_index
from ..jit.instruction_sets import LANES
from ..jit.memory import carve
from ..jit.prefetch import TO_READ, enqueue_listed, queue_floats, translate
from ..jit.structs import SIZE_MASK, View, layout
from ..jit.vectors import address_of, as_ints, whole_vectors
from ..matmul.packing import transpose_listed
from ..matmul.tiles import count_words, holds_words, stage_row
from ..matmul.tiles.arguments import WORD
from ..matmul.tiles.registers import PANEL
from .call import Attention, AttentionJob, QueryTile, request_at
from .schedule import DECODE_ROWS, TILE_ROWS, TILE_VALUES

KEY_BLOCK = 128
MAX_DIM, MAX_ROPE_DIM = 512, 64


@group
class Panel(NamedTuple):
    """Up to `PANEL` rows of a tile, for one KV head."""

    head: int
    first_row: int  # in the request
    rows: int


class KeyWords(NamedTuple):
    """A staged key or query is `| head_dim | rope_dim |`, each part as words in whole vectors."""

    rope_start: int
    end: int


# A block's table is five lists, each with an int for every key. The last three hold addresses.
PAGES, SLOTS, KEY_ROWS, ROPE_ROWS, VALUE_ROWS, TABLE_SIZE = range(0, 6 * KEY_BLOCK, KEY_BLOCK)

AT = carve(
    tiles=2 * layout(QueryTile).size // WORD,  # this block's and the next one's
    tables=2 * 2 * TABLE_SIZE,  # this block's and the next one's
    staged_rows=2 * KEY_BLOCK,  # the addresses of staged keys
    weight_rows=2 * PANEL,  # each row's offset in a line of scores
    panel_rows=2 * PANEL,  # a panel's addresses in the queries or the outputs
    queue=queue_floats(3 * PANEL + 3 * TILE_ROWS // DECODE_ROWS * KEY_BLOCK),
    decays=2 * PANEL,
    scores=max(KEY_BLOCK * PANEL, LANES * MAX_DIM),  # [key, row]; queries are staged here too
    keys=KEY_BLOCK * (MAX_DIM + MAX_ROPE_DIM + LANES),  # [key, word], if they need converting
    values=KEY_BLOCK * MAX_DIM,  # [panel of columns, key, column]
    queries=TILE_VALUES + TILE_ROWS * MAX_ROPE_DIM,  # [panel, word, row]
    state=2 * TILE_ROWS + TILE_VALUES,
)


@inline
def key_words(job: AttentionJob) -> KeyWords:
    rope_start = whole_vectors(count_words(job.attention.head_dim, job.pairs != 0))
    return KeyWords(
        rope_start, rope_start + whole_vectors(count_words(job.attention.rope_dim, job.pairs != 0))
    )


@inline
def head_offset(view: View, head: int) -> int:
    return head * view.head * (view.kind & SIZE_MASK)


@routine
def find_rows(job: AttentionJob, tile: QueryTile, panel: Panel, view: View, found: Ints) -> None:
    """Lists a panel's addresses in the queries or the outputs. The last is repeated to fill a vector."""
    (head, first_row, rows), members, size = panel, job.attention.group, view.kind & SIZE_MASK
    (token, member), head_step, token_step = divmod(first_row, members), view.head * size, view.row * size
    start = locate_head(view, tile.request, request_at(job, tile.request).first_token + token, head * members)
    for row in range(rows):
        found[row] = start + member * head_step
        member += 1
        if member == members:
            start, member = start + token_step, 0
    for row in range(rows, whole_vectors(rows)):
        found[row] = found[rows - 1]


@inline
def list_rows(job: AttentionJob, tile: QueryTile, panel: Panel, view: View, scratch: Floats) -> Ints:
    found = as_ints(scratch + AT.panel_rows)
    find_rows(job, tile, panel, view, found)
    return found


@routine
def pack_rows(
    view: View, found: Ints, rows: int, count: int, pairs: bool, target: Floats, staged: Floats
) -> None:
    """Transposes the listed rows of `count` elements into a panel of words."""
    words, width = count_words(count, pairs), whole_vectors(rows)
    for first in range(0, rows, LANES):
        if not holds_words(view, pairs) or words % LANES:
            for row in range(first, first + LANES):
                line = staged + (min(row, rows - 1) - first) * whole_vectors(words)
                if row < rows:
                    stage_row(pairs, view, found[row], count, line)
                found[row] = address_of(line)
        for at in range(0, words, LANES):
            transpose_listed(found + first, at * WORD, target + at * width + first, width)


@inline
def pack_queries(job: AttentionJob, tile: QueryTile, panel: Panel, target: Floats, scratch: Floats) -> None:
    attention, pairs, staged = job.attention, job.pairs != 0, scratch + AT.scores
    found = list_rows(job, tile, panel, attention.q, scratch)
    pack_rows(attention.q, found, panel.rows, attention.head_dim, pairs, target, staged)
    if attention.rope_dim:
        found = list_rows(job, tile, panel, attention.q_rope, scratch)
        target = target + key_words(job).rope_start * whole_vectors(panel.rows)
        pack_rows(attention.q_rope, found, panel.rows, attention.rope_dim, pairs, target, staged)


@inline
def _list_slots(view: View, pages: Ints, slots: Ints, count: int, found: Ints) -> None:
    size = view.kind & SIZE_MASK
    start, page_step, slot_step = view.address, view.block * size, view.row * size
    for key in range(count):
        found[key] = start + pages[key] * page_step + slots[key] * slot_step


@routine
def find_keys(job: AttentionJob, tile: QueryTile, start: int, count: int, table: Ints) -> None:
    """Fills a block's table, for KV head 0."""
    attention, request = job.attention, request_at(job, tile.request)
    page_size, pages, slots = attention.page_size, table + PAGES, table + SLOTS
    if page_size:
        entry, slot = divmod(request.first_slot + start, page_size)
        for key in range(count):
            pages[key] = read_index(attention.page_table, tile.request, request.first_entry + entry)
            slots[key] = slot
            entry, slot = (entry, slot + 1) if slot + 1 < page_size else (entry + 1, 0)
    else:
        for key in range(count):
            pages[key], slots[key] = 0, request.first_entry + start + key
    _list_slots(attention.k, pages, slots, count, table + KEY_ROWS)
    _list_slots(attention.k_rope, pages, slots, count, table + ROPE_ROWS)
    _list_slots(attention.v, pages, slots, count, table + VALUE_ROWS)


@inline
def _enqueue_heads(queue: Ints, view: View, rows: Ints, count: int, tile: QueryTile, width: int) -> None:
    together = tile.heads if view.head == width else 1
    for head in range(tile.first_head, tile.first_head + tile.heads, together):
        enqueue_listed(
            queue, rows, count, head_offset(view, head), together * width * (view.kind & SIZE_MASK), TO_READ
        )


@routine
def enqueue_keys(attention: Attention, tile: QueryTile, table: Ints, count: int, queue: Ints) -> None:
    """Queues keys from a block's table, with their values, for all the tile's heads."""
    _enqueue_heads(queue, attention.k, table + KEY_ROWS, count, tile, attention.head_dim)
    if attention.rope_dim:
        _enqueue_heads(queue, attention.k_rope, table + ROPE_ROWS, count, tile, attention.rope_dim)
    if attention.v.address != attention.k.address:
        _enqueue_heads(queue, attention.v, table + VALUE_ROWS, count, tile, attention.value_dim)
    if attention.page_size:
        translate(queue)


@inline
def enqueue_rows(
    job: AttentionJob, tile: QueryTile, panel: Panel, view: View, width: int, purpose: int, scratch: Floats
) -> None:
    """Queues a panel of the queries or the outputs."""
    found = list_rows(job, tile, panel, view, scratch)
    enqueue_listed(
        as_ints(scratch + AT.queue), found, panel.rows, 0, width * (view.kind & SIZE_MASK), purpose
    )


@inline
def stage_keys(job: AttentionJob, head: int, table: Ints, count: int, scratch: Floats) -> None:
    attention, pairs = job.attention, job.pairs != 0
    rope_start, words = key_words(job)
    for key in range(count):
        # Lines an odd number of vectors apart don't compete for the same cache sets.
        line = scratch + AT.keys + key * (words | LANES)
        as_ints(scratch + AT.staged_rows)[key] = address_of(line)
        start = table[KEY_ROWS + key] + head_offset(attention.k, head)
        stage_row(pairs, attention.k, start, attention.head_dim, line)
        if attention.rope_dim:
            stage_row(pairs, attention.k_rope, table[ROPE_ROWS + key], attention.rope_dim, line + rope_start)
