"""Which rows and keys a prefill program takes.

A row is a (token, head) pair, and a tile is `block_m` consecutive rows of one request and one KV head. So the
heads of a group share each key that they load. With groups of four heads and tiles of eight rows:

    token   0       1       2       | 3       4       |
    head    0 1 2 3 0 1 2 3 0 1 2 3 | 0 1 2 3 0 1 2 3 |
    tile    [-------------] [-----] | [-------------] |
            request 0               | request 1       |

The grid comes from shapes alone, and each program finds its request in the indptr. `lanes` is an `arange`:
that many requests are read at a time.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...backends.gpu.launch import offset
from ...backends.gpu.splitting import skip_counts

# Arguments that change from call to call, and must not each compile a kernel. Triton would specialise on
# them inside a tuple, so a kernel takes them one by one and makes `Requests` itself.
VARYING = ["tokens", "batch", "slots", "pages", "page_rows", "window"]


class Constants(NamedTuple):
    """What the prefill kernels are compiled for."""

    kv_heads: int
    group: int
    head_dim: int
    value_dim: int
    causal: bool
    positive_scale: bool
    block_m: int


class Indices(NamedTuple):
    qo_indptr: Any
    kv_indptr: Any
    kv_lens: Any
    kv_starts: Any
    page_ids: Any  # given if each request has one page; the cache is then read as ragged rows


class Requests(NamedTuple):
    indices: Indices
    tokens: Any
    batch: Any
    slots: Any  # no request's keys go past this
    pages: Any
    page_rows: Any  # rows from one page to the next, with `page_ids`


class RequestSpan(NamedTuple):
    """A request's queries and keys. `kv_len` is -1 if its indices are bad."""

    request: Any
    q_start: Any
    q_len: Any
    kv_start: Any
    kv_len: Any


class VisibleKeys(NamedTuple):
    """Some row of a tile sees the keys in [begin, end), and all see those in [open_begin, open_end)."""

    begin: Any
    end: Any
    open_begin: Any
    open_end: Any


@triton.jit
def _read(requests, b):
    """Returns the spans of requests b.

    Requests -1 and `batch` own the rows before the first request and after the last, and have no keys.
    """
    qo_indptr, kv_indptr, kv_lens, kv_starts, page_ids = requests.indices
    tokens, batch = requests.tokens, requests.batch
    real = (b >= 0) & (b < batch)
    raw_start = tl.load(qo_indptr + b, (b >= 0) & (b <= batch), other=0)
    raw_end = tl.load(qo_indptr + b + 1, b < batch, other=0)
    if kv_indptr is not None:
        key_start, key_end = tl.load(kv_indptr + b, real, other=0), tl.load(kv_indptr + b + 1, real, other=0)
    else:
        key_start = b * 0 if kv_starts is None else tl.load(kv_starts + b, real, other=0)
        key_end = tl.load(kv_lens + b, real, other=0)
    start = tl.minimum(tl.maximum(raw_start, 0), tokens).to(tl.int32)
    end = tl.where(b < batch, tl.minimum(tl.maximum(raw_end, 0), tokens).to(tl.int32), tokens)
    bad = real & ((raw_start < 0) | (raw_end > tokens))
    bad |= (key_start < 0) | (key_end < key_start) | (key_end > requests.slots)
    kv_start, kv_len = key_start.to(tl.int32), (key_end - key_start).to(tl.int32)
    if page_ids is not None:
        page = tl.load(page_ids + b, real, other=0)
        bad |= (kv_len > 0) & ((page < 0) | (page >= requests.pages))
        kv_start += tl.where(kv_len > 0, page.to(tl.int32) * requests.page_rows, 0)
    return RequestSpan(b, start, end - start, tl.where(bad, 0, kv_start), tl.where(bad, -1, kv_len))


@triton.jit
def find_tile(tile, requests, lanes, CONSTANTS: tl.constexpr):
    """Returns the tile's span, and how many of that request's tiles come before it: maybe all of them.

    Request b's tiles are numbered from `q_start · group // block_m + b + 1`, which needs no running sum and
    leaves at most one number unused. If the indptr decreases, no row's owner is certain, and one bad request
    owns them all.
    """
    GROUP: tl.constexpr = CONSTANTS.group
    BLOCK_M: tl.constexpr = CONSTANTS.block_m
    zero = lanes * 0
    request, q_start, q_len, kv_start, kv_len, decreases = zero, zero, zero, zero, zero, zero
    for first in range(-1, requests.batch + 1, lanes.shape[0]):
        b, start, count, key_start, key_count = _read(requests, first + lanes)
        hit = (b <= requests.batch) & (start * GROUP // BLOCK_M + b < tile)
        hit &= tile <= (start + count) * GROUP // BLOCK_M + b + 1
        request = tl.where(hit, b, request)
        q_start, q_len = tl.where(hit, start, q_start), tl.where(hit, count, q_len)
        kv_start, kv_len = tl.where(hit, key_start, kv_start), tl.where(hit, key_count, kv_len)
        decreases |= (count < 0).to(tl.int32)

    ordered = tl.max(decreases, 0) == 0
    span = RequestSpan(
        request=tl.where(ordered, tl.sum(request, 0), -1),
        q_start=tl.where(ordered, tl.sum(q_start, 0), 0),
        q_len=tl.where(ordered, tl.sum(q_len, 0), requests.tokens),
        kv_start=tl.where(ordered, tl.sum(kv_start, 0), 0),
        kv_len=tl.where(ordered, tl.sum(kv_len, 0), -1),
    )
    return span, tile - (span.q_start * GROUP // BLOCK_M + span.request + 1)


@triton.jit
def count_tiles(span, CONSTANTS: tl.constexpr):
    return (span.q_len * CONSTANTS.group + CONSTANTS.block_m - 1) // CONSTANTS.block_m


@triton.jit
def _count_keys(span, window):
    return tl.maximum(span.kv_len if window is None else tl.minimum(span.kv_len, window + span.q_len), 0)


@triton.jit
def _count_splits(span, window, chunk):
    return tl.maximum(_count_keys(span, window) - 1, 0) // chunk + 1


@triton.jit
def find_split(slot, requests, lanes, window, budget, CONSTANTS: tl.constexpr):
    """Like `find_tile`, and also returns which of how many splits of the tile's keys the slot takes.

    A request is split if its keys outnumber a `budget`-th of the batch's work. Its splits then take some of
    the first `2 · budget` slots, and its tiles in the later slots stay idle.
    """
    work, decreases = (lanes * 0).to(tl.int64), lanes * 0
    for first in range(0, requests.batch, lanes.shape[0]):
        spans = _read(requests, first + lanes)
        work += offset(count_tiles(spans, CONSTANTS), _count_keys(spans, window))
        decreases |= (spans.q_len < 0).to(tl.int32)
    chunk = tl.minimum(tl.maximum((tl.sum(work, 0) + budget - 1) // budget, 128), 2**30).to(tl.int32)
    chunk = tl.where(tl.max(decreases, 0) == 0, chunk, 2**31 - 1)

    if slot < 2 * budget:
        request, first_slot = 0, 0
        for first in range(0, requests.batch, lanes.shape[0]):
            spans = _read(requests, first + lanes)
            shares = _count_splits(spans, window, chunk)
            counts = tl.where(shares > 1, shares * count_tiles(spans, CONSTANTS), 0)
            request, first_slot = skip_counts(slot, counts, first, request, first_slot)
        span = _read(requests, tl.minimum(request, requests.batch))
        splits = _count_splits(span, window, chunk)
        earlier, split = (slot - first_slot) // splits, (slot - first_slot) % splits
        idle = splits == 1
    else:
        span, earlier = find_tile(slot - 2 * budget, requests, lanes, CONSTANTS)
        split, splits = 0, 1
        idle = _count_splits(span, window, chunk) > 1
    q_len = tl.where(idle, 0, span.q_len)
    return RequestSpan(span.request, span.q_start, q_len, span.kv_start, span.kv_len), earlier, split, splits


@triton.jit
def place_rows(span, rows, kv_head, GROUP: tl.constexpr):
    """Returns the token and the head of a request's rows, and whether they exist."""
    return span.q_start + rows // GROUP, kv_head * GROUP + rows % GROUP, rows < span.q_len * GROUP


@triton.jit
def visible_keys(span, first_row, window, CONSTANTS: tl.constexpr):
    q_len, kv_len = span.q_len, span.kv_len
    first_position = first_row // CONSTANTS.group + kv_len - q_len
    last_row = first_row + CONSTANTS.block_m - 1
    last_position = tl.minimum(last_row // CONSTANTS.group + kv_len - q_len, kv_len - 1)
    begin, open_begin, end, open_end = 0, 0, kv_len, kv_len
    if CONSTANTS.causal:
        end, open_end = last_position + 1, first_position + 1
    if window is not None:
        begin, open_begin = tl.maximum(first_position - window, 0), last_position - window
    return VisibleKeys(begin, end, open_begin, open_end)
