"""Checks an attention call's indices and divides it into tasks, from lengths alone.

The division ignores the number of threads, so results don't depend on it.
"""

from ..jit.compiler import Floats, inline, routine
from ..jit.elements import locate_head, read_index, write
from ..jit.host import CACHE_LINE
from ..jit.instruction_sets import LANES
from ..jit.structs import View
from ..jit.threads import Kernel
from ..jit.vectors import INFINITY, ceil_div, floats_at, splat, whole_vectors
from ..matmul.tiles.arguments import WORD
from ..matmul.tiles.registers import PANEL
from .call import (
    KV_INDPTR,
    KV_LENS,
    KV_STARTS,
    PAGE_TABLE,
    QO_INDPTR,
    REQUEST_BYTES,
    SUMMARY_BYTES,
    Attention,
    AttentionJob,
    QueryTile,
    Request,
    Summary,
    request_at,
    state_floats,
    summary_at,
    visible_keys,
)

# Kernel code assigns to the fields of structs, which are tuples to a type checker.
# mypy: disable-error-code="misc"


TILE_ROWS = 256  # query rows of a task; a row is one token of one head
TILE_VALUES = 256 * 256  # their output elements
DECODE_ROWS = 16  # with no more rows than this per KV head, a task takes several heads
# A share is an equal fraction of a call's work. A task that would be more than one is split along its keys.
MIN_SHARES, MAX_SHARES, WORK_PER_SHARE = 8, 64, 1 << 24
MIN_SPLIT_KEYS = 128
SPLIT_KEYS_PER_ROW = 8  # keeps the partial results smaller than the keys they summarise
FEW_TASKS = 4  # a request that is most of the call gets shorter tiles until it has this many tasks
# A panel scores every key that any of its rows sees. With this few keys, the causal mask would hide many of
# those scores, so panels are half as tall. It is below `MIN_SPLIT_KEYS`, since splits merge whole panels.
FEW_KEYS = 96
SET_UP_KEYS = 32  # packing a row and writing it cost about as much as this many keys


@inline
def tile_rows(attention: Attention) -> int:
    return TILE_ROWS if TILE_ROWS * attention.value_dim <= TILE_VALUES else TILE_ROWS // 2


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
    first_visible, _ = visible_keys(attention, request, 0, 0)
    start += first_visible
    if attention.page_size and request.q_len and start < end:
        for entry in range(start // attention.page_size, ceil_div(end, attention.page_size)):
            page = read_index(attention.page_table, index, request.first_entry + entry)
            if _is_outside(summary, PAGE_TABLE, index, page, 0, attention.pages - 1):
                return


@inline
def _count_scores(attention: Attention, request: Request) -> int:
    """Roughly the request's scores for each KV head, plus an allowance for its rows' set-up."""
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
def _clear_unowned_rows(job: AttentionJob) -> None:
    """Writes the results of the tokens before the first request and after the last."""
    attention, first, end = job.attention, 0, 0
    if attention.batch:
        last = request_at(job, attention.batch - 1)
        first, end = request_at(job, 0).first_token, last.first_token + last.q_len
    for index in range(attention.tokens - (end - first)):
        token = index if index < first else index + (end - first)
        for head in range(attention.kv_heads * attention.group):
            start = locate_head(attention.out, 0, token, head)
            for at in range(0, attention.value_dim, LANES):
                write(attention.out, start, at, attention.value_dim, splat(0.0))
            if attention.lse.kind:
                floats_at(locate_head(attention.lse, 0, token, head))[0] = -INFINITY


@Kernel
def schedule(job: AttentionJob, task: int, scratch: Floats) -> None:
    """Fills in `job.schedule`, as a single task."""
    attention, summary = job.attention, summary_at(job.schedule.address)
    summary.bad_argument = summary.tasks = 0
    summary.schedule_bytes = (
        ceil_div(SUMMARY_BYTES + attention.batch * REQUEST_BYTES, CACHE_LINE) * CACHE_LINE
    )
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
        request.splits, request.partials, request.finished_tasks = (
            1,
            job.schedule.address + summary.schedule_bytes,
            0,
        )
        if tiles == 1:
            start, end = visible_keys(attention, request, 0, request.q_len - 1)
            wanted = ceil_div(shares * request.task_heads * _count_scores(attention, request), scores)
            request.splits = _count_splits(end - start, rows, wanted)
        if request.splits > 1:
            summary.schedule_bytes += (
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
def _find_request(job: AttentionJob, task: int) -> int:
    low, high = 0, job.attention.batch - 1
    while low < high:
        middle = (low + high + 1) >> 1
        if request_at(job, middle).first_task <= task:
            low = middle
        else:
            high = middle - 1
    return low


@routine
def find_tile(job: AttentionJob, task: int, tile: QueryTile) -> None:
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
