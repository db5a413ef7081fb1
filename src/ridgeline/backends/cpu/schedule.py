"""Checks an attention call's indices and divides it into tasks, from lengths alone.

The division ignores the number of threads, so results don't depend on it.
"""

# Kernel code assigns to the fields of records, which are tuples to a type checker.
# mypy: disable-error-code="misc"

from typing import NamedTuple

from .compiler import Floats, inline, routine
from .elements import locate, read_index, write
from .host import CACHE_LINE, LANES, PANEL
from .packing import whole_vectors
from .records import View, layout
from .threads import Kernel, record_at
from .tile import WORD
from .vectors import INFINITY, ceil_div, floats_at, splat

TILE_ROWS = 256  # query rows of a task; a row is one token of one head
TILE_VALUES = 256 * 256  # their output elements
DECODE_ROWS = 16  # with no more rows than this per KV head, a task takes several heads
# A task is split along its keys if it is more than a share of the call. Larger calls have more shares.
MIN_SHARES, MAX_SHARES, WORK_PER_SHARE = 8, 64, 1 << 24
MIN_SPLIT_KEYS = 128
SPLIT_KEYS_PER_ROW = 8  # keeps the partial results smaller than the keys they summarise
FEW_TASKS = 4  # a request that is most of the call gets shorter tiles until it has this many tasks
FEW_KEYS = 96  # with no more, and so no splits, short panels compute far fewer hidden scores
SET_UP_KEYS = 32  # packing a row and writing it cost about as much as this many keys
NO_WINDOW = 1 << 60


class Attention(NamedTuple):
    """Queries and outputs are [request, token, head, ·]; keys and values [page, slot, head, ·]."""

    q: View
    k: View
    v: View
    qo_indptr: View  # without it, each request has `tokens` tokens
    kv_indptr: View  # into the rows of ragged keys, or into a flat page table
    page_table: View
    kv_lens: View
    kv_starts: View
    sinks: View
    out: View
    lse: View
    q_rope: View  # a second part of the queries and keys
    k_rope: View
    batch: int
    tokens: int
    kv_heads: int
    group: int  # query heads per KV head
    head_dim: int
    rope_dim: int
    value_dim: int
    pages: int
    page_size: int  # 0 for ragged keys
    entries: int  # the length of the page table's last axis, or the rows of ragged keys
    causal: bool
    window: int
    sm_scale: float
    softcap: float  # or 0
    lse_scale: float


class Job(NamedTuple):
    plan: View  # a Summary, a Request for each request, then the partial results of splits
    attention: Attention
    pairs: bool


class Summary(NamedTuple):
    bad_argument: int  # one of those below, or 0
    plan_bytes: int
    tasks: int
    work: int
    bad_request: int
    bad_value: int
    lowest: int
    highest: int


QO_INDPTR, KV_INDPTR, KV_LENS, KV_STARTS, PAGE_TABLE = range(1, 6)


class Request(NamedTuple):
    finished_tasks: int  # first, because it is counted through a pointer
    first_token: int
    q_len: int
    first_entry: int  # in the page table, or in the rows of ragged keys
    first_slot: int
    kv_len: int
    first_task: int
    tasks: int
    tile_rows: int
    task_heads: int
    splits: int
    partials: int  # an address


class Tile(NamedTuple):
    """A task: query rows of one request, for consecutive KV heads, over a range of keys."""

    request: int
    first_head: int
    heads: int
    first_row: int
    rows: int
    panel_rows: int
    first_key: int
    end_key: int
    split: int
    partial: int  # the address of a split's state, or 0


SUMMARY_BYTES, REQUEST_BYTES = layout(Summary).size, layout(Request).size
_summary_at, _request_at, tile_at = record_at(Summary), record_at(Request), record_at(Tile)


@inline
def request_address(job: Job, index: int) -> int:
    return job.plan.address + SUMMARY_BYTES + index * REQUEST_BYTES


@inline
def request_at(job: Job, index: int) -> Request:
    return _request_at(request_address(job, index))


@inline
def tile_rows(attention: Attention) -> int:
    return TILE_ROWS if TILE_ROWS * attention.value_dim <= TILE_VALUES else TILE_ROWS // 2


@inline
def state_floats(rows: int, value_dim: int) -> int:
    """The size of one KV head's softmax state: for each panel, its maxima, sums and weighted values."""
    return 2 * whole_vectors(rows) + rows * value_dim


@inline
def visible_keys(
    attention: Attention, request: Request, first_token: int, last_token: int
) -> tuple[int, int]:
    """The range of keys that any of those tokens of the request sees. It may be empty or reversed."""
    offset = request.kv_len - request.q_len
    end = last_token + offset + 1 if attention.causal else request.kv_len
    return max(0, first_token + offset - attention.window), end


@inline
def _is_outside(summary: Summary, argument: int, index: int, value: int, lowest: int, highest: int) -> bool:
    if lowest <= value <= highest:
        return False
    summary.bad_argument, summary.bad_request, summary.bad_value = argument, index, value
    summary.lowest, summary.highest = lowest, highest
    return True


@inline
def _read_span(summary: Summary, argument: int, indptr: View, index: int, size: int) -> tuple[int, int]:
    start, end = read_index(indptr, 0, index), read_index(indptr, 0, index + 1)
    if not _is_outside(summary, argument, index, start, 0, size):
        _is_outside(summary, argument, index, end, start, size)
    return start, end - start


@inline
def _read_request(attention: Attention, index: int, request: Request, summary: Summary) -> None:
    """Fills in the request's extents, or the summary's complaint."""
    request.first_token, request.q_len = 0, attention.tokens
    if attention.qo_indptr.kind:
        request.first_token, request.q_len = _read_span(
            summary, QO_INDPTR, attention.qo_indptr, index, attention.tokens
        )
    request.first_entry, entries = 0, attention.entries
    if attention.kv_indptr.kind and not summary.bad_argument:
        request.first_entry, entries = _read_span(summary, KV_INDPTR, attention.kv_indptr, index, entries)
    if summary.bad_argument:
        return

    capacity = entries * max(attention.page_size, 1)
    end = read_index(attention.kv_lens, 0, index) if attention.kv_lens.kind else capacity
    start = read_index(attention.kv_starts, 0, index) if attention.kv_starts.kind else 0
    if _is_outside(summary, KV_LENS, index, end, 0, capacity) or _is_outside(
        summary, KV_STARTS, index, start, 0, end
    ):
        return
    request.first_slot, request.kv_len = start, end - start

    # Only pages that will be read: a server may have freed those behind the window.
    start += visible_keys(attention, request, 0, 0)[0]
    if attention.page_size and request.q_len and start < end:
        for entry in range(start // attention.page_size, ceil_div(end, attention.page_size)):
            page = read_index(attention.page_table, index, request.first_entry + entry)
            if _is_outside(summary, PAGE_TABLE, index, page, 0, attention.pages - 1):
                return


@inline
def _count_scores(attention: Attention, request: Request) -> int:
    """Roughly how many scores the request computes for each KV head, with a share for its rows' set-up."""
    keys = min(request.kv_len, attention.window + request.q_len)
    if attention.causal:
        keys -= min(request.q_len, keys) // 2
    return whole_vectors(request.q_len * attention.group) * (keys + SET_UP_KEYS)


@inline
def _count_splits(keys: int, rows: int, wanted: int) -> int:
    """A power of two that grows as the root of the keys: each split has a set-up and a serial merge."""
    shortest, splits = max(MIN_SPLIT_KEYS, SPLIT_KEYS_PER_ROW * rows), 1
    while splits < wanted and max(2 * splits, splits * splits) * shortest <= keys:
        splits *= 2
    return splits


@inline
def _clear_unowned_rows(job: Job) -> None:
    """Writes the results of the tokens before the first request and after the last."""
    attention, first, end = job.attention, 0, 0
    if attention.batch:
        last = request_at(job, attention.batch - 1)
        first, end = request_at(job, 0).first_token, last.first_token + last.q_len
    for index in range(attention.tokens - (end - first)):
        token = index if index < first else index + (end - first)
        for head in range(attention.kv_heads * attention.group):
            start = locate(attention.out, 0, token, head, 0)
            for at in range(0, attention.value_dim, LANES):
                write(attention.out, start, at, attention.value_dim, splat(0.0))
            if attention.lse.kind:
                floats_at(locate(attention.lse, 0, token, head, 0))[0] = -INFINITY


@Kernel
def schedule(job: Job, task: int, scratch: Floats) -> None:
    attention, summary = job.attention, _summary_at(job.plan.address)
    summary.bad_argument = summary.tasks = 0
    summary.plan_bytes = ceil_div(SUMMARY_BYTES + attention.batch * REQUEST_BYTES, CACHE_LINE) * CACHE_LINE
    scores = 0
    for index in range(attention.batch):
        request = request_at(job, index)
        _read_request(attention, index, request, summary)
        if summary.bad_argument:
            return
        scores += attention.kv_heads * _count_scores(attention, request)
    if attention.qo_indptr.kind:
        _clear_unowned_rows(job)
    summary.work = scores * (attention.head_dim + attention.rope_dim + attention.value_dim)
    shares = min(max(summary.work // WORK_PER_SHARE, MIN_SHARES), MAX_SHARES)

    for index in range(attention.batch):
        request = request_at(job, index)
        rows = request.q_len * attention.group
        tiles = ceil_div(rows, tile_rows(attention))
        request.task_heads = (
            min(attention.kv_heads, tile_rows(attention) // DECODE_ROWS) if rows <= DECODE_ROWS else 1
        )
        request.splits, request.partials, request.finished_tasks = 1, job.plan.address + summary.plan_bytes, 0
        if tiles == 1:
            start, end = visible_keys(attention, request, 0, request.q_len - 1)
            wanted = ceil_div(shares * request.task_heads * _count_scores(attention, request), scores)
            request.splits = _count_splits(end - start, rows, wanted)
        if request.splits > 1:
            summary.plan_bytes += (
                request.splits * attention.kv_heads * state_floats(rows, attention.value_dim) * WORD
            )
        request.tile_rows = tile_rows(attention)
        if request.splits == 1 and 2 * attention.kv_heads * _count_scores(attention, request) > scores:
            while attention.kv_heads * tiles < FEW_TASKS and request.tile_rows > 2 * DECODE_ROWS:
                request.tile_rows //= 2
                tiles = ceil_div(rows, request.tile_rows)
        request.first_task = summary.tasks
        request.tasks = ceil_div(attention.kv_heads, request.task_heads) * tiles * request.splits
        summary.tasks += request.tasks


@inline
def _find_request(job: Job, task: int) -> int:
    low, high = 0, job.attention.batch - 1
    while low < high:
        middle = (low + high + 1) >> 1
        if request_at(job, middle).first_task <= task:
            low = middle
        else:
            high = middle - 1
    return low


@routine
def find_tile(job: Job, task: int, tile: Tile) -> None:
    attention, tile.request = job.attention, _find_request(job, task)
    request = request_at(job, tile.request)
    all_rows, height = request.q_len * attention.group, request.tile_rows
    tiles = ceil_div(all_rows, height)
    head_group, part = divmod(task - request.first_task, tiles * request.splits)
    tile.split = split = part if request.splits > 1 else 0
    tile.first_head = head_group * request.task_heads
    tile.heads = min(request.task_heads, attention.kv_heads - tile.first_head)
    tile.first_row = (tiles - 1 - (part - split)) * height  # causal tiles grow longer, and long ones go first
    tile.rows = min(height, all_rows - tile.first_row)

    last_token = (tile.first_row + tile.rows - 1) // attention.group
    low, high = visible_keys(attention, request, tile.first_row // attention.group, last_token)
    keys, size = max(high - low, 0), state_floats(tile.rows, attention.value_dim) * WORD
    tile.first_key = low + keys * split // request.splits
    tile.end_key = low + keys * (split + 1) // request.splits
    tile.panel_rows, tile.partial = PANEL // 2 if keys <= FEW_KEYS else PANEL, 0
    if request.splits > 1:
        tile.partial = request.partials + (split * attention.kv_heads + tile.first_head) * size
