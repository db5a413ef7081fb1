"""An attention task's scratch, and how its queries, keys and values get there."""

from typing import NamedTuple

from .compiler import Floats, Ints, inline, routine
from .elements import load_dense, locate, pair_across, read, read_index
from .host import HAS_BF16_DOT, LANES, PANEL
from .memory import carve
from .packing import count_words, holds_words, stage_row, transpose_listed, whole_vectors, zip_pairs
from .prefetch import TO_READ, enqueue_listed, queue_floats, translate
from .records import SIZE_MASK, View, layout
from .schedule import DECODE_ROWS, TILE_ROWS, TILE_VALUES, Attention, Job, Tile, request_at
from .tile import WORD
from .vectors import address_of, as_ints, splat, store

KEY_BLOCK = 128
MAX_DIM, MAX_ROPE_DIM = 512, 64


class Panel(NamedTuple):
    """Up to `PANEL` rows of a tile, for one KV head."""

    head: int
    first_row: int  # in the request
    rows: int


# A block's table lists its keys' pages and slots, then the addresses of the keys, rope parts and values.
PAGES, SLOTS, KEY_ROWS, ROPE_ROWS, VALUE_ROWS, TABLE_SIZE = range(0, 6 * KEY_BLOCK, KEY_BLOCK)

# Offsets in a worker's scratch.
(
    TILES, TABLES, STAGED_ROWS, WEIGHT_ROWS, PANEL_ROWS, QUEUE, DECAYS, SCORES, KEYS, VALUES, QUERIES, STATE
) = carve(
    2 * layout(Tile).size // WORD,  # this block's and the next one's
    2 * 2 * TABLE_SIZE,  # likewise
    2 * KEY_BLOCK,
    2 * PANEL,
    2 * PANEL,
    queue_floats(3 * PANEL + 3 * TILE_ROWS // DECODE_ROWS * KEY_BLOCK),
    2 * PANEL,
    max(KEY_BLOCK * PANEL, LANES * MAX_DIM),  # queries are staged here too
    KEY_BLOCK * (MAX_DIM + MAX_ROPE_DIM + LANES),
    KEY_BLOCK * MAX_DIM,
    TILE_VALUES + TILE_ROWS * MAX_ROPE_DIM,
    2 * TILE_ROWS + TILE_VALUES,
)  # fmt: skip


@inline
def key_words(job: Job) -> tuple[int, int]:
    """Where the rope part starts in a staged key or query, and where it ends."""
    rope_start = whole_vectors(count_words(job.attention.head_dim, job.pairs != 0))
    return rope_start, rope_start + whole_vectors(count_words(job.attention.rope_dim, job.pairs != 0))


@inline
def head_offset(view: View, head: int) -> int:
    return head * view.head * (view.kind & SIZE_MASK)


@routine
def find_rows(job: Job, tile: Tile, head: int, first_row: int, rows: int, view: View, found: Ints) -> None:
    """Lists a panel's addresses in the queries or the outputs. The last is repeated to fill a vector."""
    group, size = job.attention.group, view.kind & SIZE_MASK
    (token, member), head_step, token_step = divmod(first_row, group), view.head * size, view.row * size
    start = locate(view, tile.request, request_at(job, tile.request).first_token + token, head * group, 0)
    for row in range(rows):
        found[row] = start + member * head_step
        member += 1
        if member == group:
            start, member = start + token_step, 0
    for row in range(rows, whole_vectors(rows)):
        found[row] = found[rows - 1]


@inline
def list_rows(job: Job, tile: Tile, panel: Panel, view: View, scratch: Floats) -> Ints:
    found = as_ints(scratch + PANEL_ROWS)
    find_rows(job, tile, panel.head, panel.first_row, panel.rows, view, found)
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
                    stage_row(view, found[row], count, pairs, line)
                found[row] = address_of(line)
        for at in range(0, words, LANES):
            transpose_listed(found + first, at * WORD, target + at * width + first, width)


@inline
def pack_queries(job: Job, tile: Tile, panel: Panel, target: Floats, scratch: Floats) -> None:
    attention, pairs, staged = job.attention, job.pairs != 0, scratch + SCORES
    found = list_rows(job, tile, panel, attention.q, scratch)
    pack_rows(attention.q, found, panel.rows, attention.head_dim, pairs, target, staged)
    if attention.rope_dim:
        found = list_rows(job, tile, panel, attention.q_rope, scratch)
        target = target + key_words(job)[0] * whole_vectors(panel.rows)
        pack_rows(attention.q_rope, found, panel.rows, attention.rope_dim, pairs, target, staged)


@inline
def _list_slots(view: View, pages: Ints, slots: Ints, count: int, found: Ints) -> None:
    size = view.kind & SIZE_MASK
    start, page_step, slot_step = view.address, view.block * size, view.row * size
    for key in range(count):
        found[key] = start + pages[key] * page_step + slots[key] * slot_step


@routine
def find_keys(job: Job, tile: Tile, start: int, count: int, table: Ints) -> None:
    """Fills a block's table, for KV head 0."""
    attention, request = job.attention, request_at(job, tile.request)
    page_size, pages, slots = attention.page_size, table + PAGES, table + SLOTS
    if page_size:
        entry, slot = divmod(request.first_slot + start, page_size)
        for key in range(count):
            pages[key], slots[key] = (
                read_index(attention.page_table, tile.request, request.first_entry + entry),
                slot,
            )
            entry, slot = (entry, slot + 1) if slot + 1 < page_size else (entry + 1, 0)
    else:
        for key in range(count):
            pages[key], slots[key] = 0, request.first_entry + start + key
    _list_slots(attention.k, pages, slots, count, table + KEY_ROWS)
    _list_slots(attention.k_rope, pages, slots, count, table + ROPE_ROWS)
    _list_slots(attention.v, pages, slots, count, table + VALUE_ROWS)


@inline
def _enqueue_heads(queue: Ints, view: View, rows: Ints, count: int, tile: Tile, width: int) -> None:
    together = tile.heads if view.head == width else 1
    for head in range(tile.first_head, tile.first_head + tile.heads, together):
        enqueue_listed(
            queue, rows, count, head_offset(view, head), together * width * (view.kind & SIZE_MASK), TO_READ
        )


@routine
def enqueue_keys(attention: Attention, tile: Tile, table: Ints, count: int, queue: Ints) -> None:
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
    job: Job, tile: Tile, panel: Panel, view: View, width: int, purpose: int, scratch: Floats
) -> None:
    """Queues a panel of the queries or the outputs."""
    found = list_rows(job, tile, panel, view, scratch)
    enqueue_listed(as_ints(scratch + QUEUE), found, panel.rows, 0, width * (view.kind & SIZE_MASK), purpose)


@inline
def stage_keys(job: Job, head: int, table: Ints, count: int, scratch: Floats) -> None:
    attention, pairs = job.attention, job.pairs != 0
    rope_start, words = key_words(job)
    for key in range(count):
        # An odd number of vectors spreads over the cache's sets.
        line = scratch + KEYS + key * (words | LANES)
        as_ints(scratch + STAGED_ROWS)[key] = address_of(line)
        start = table[KEY_ROWS + key] + head_offset(attention.k, head)
        stage_row(attention.k, start, attention.head_dim, pairs, line)
        if attention.rope_dim:
            stage_row(attention.k_rope, table[ROPE_ROWS + key], attention.rope_dim, pairs, line + rope_start)


@routine
def pack_values(
    v: View, offset: int, rows: Ints, count: int, width: int, pairs: bool, target: Floats
) -> None:
    """Copies up to a panel's width of a block's values, as words."""
    if HAS_BF16_DOT and pairs:
        dense, zipped = (count & -2, width & -(2 * LANES)) if v.step == 1 else (0, 0)
        for key in range(0, dense, 2):
            first, second, line = rows[key] + offset, rows[key + 1] + offset, target + (key >> 1) * PANEL
            for at in range(0, PANEL, 2 * LANES):
                if at < zipped:
                    zip_pairs(first + 2 * at, second + 2 * at, line + at)
        for key in range(dense if zipped == width else 0, count, 2):
            for at in range(zipped if key < dense else 0, width, LANES):
                even = read(v, rows[key] + offset, at, width)
                odd = read(v, rows[key + 1] + offset, at, width) if key + 1 < count else splat(0.0)
                store(target + (key >> 1) * PANEL + at, pair_across(even, odd))
    elif v.step == 1:
        kind, size = v.kind, v.kind & SIZE_MASK
        for key in range(count):
            start = rows[key] + offset
            for at in range(0, PANEL, LANES):
                if at < width:
                    store(target + key * PANEL + at, load_dense(start + at * size, kind))
    else:
        for key in range(count):
            stage_row(v, rows[key] + offset, width, False, target + key * PANEL)
