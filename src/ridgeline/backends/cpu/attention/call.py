"""An attention call as its kernels see it.

A row is one query head of one token. For each KV head, a request's rows run through that head's group of
query heads, then through the tokens. Its scores are cut up like this:

                        keys →
                        | split 0           | split 1           |
                        | block   | block   | block   | block   |
    rows   tile  panel  |  step   |  step   |
     ↓           panel  |  step   |  step   |    ← one task
           tile  panel

The schedule is memory that lasts for one call:

    | Summary | Request 0 | Request 1 | ... | the states of splits: [request, split, KV head] |
"""

from typing import NamedTuple

from ..jit.compiler import inline
from ..jit.structs import View, layout
from ..jit.threads import struct_at
from ..jit.vectors import whole_vectors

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


class AttentionJob(NamedTuple):
    schedule: View
    attention: Attention
    pairs: bool


class Summary(NamedTuple):
    bad_argument: int  # one of `QO_INDPTR` to `PAGE_TABLE`, or 0
    schedule_bytes: int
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


class QueryTile(NamedTuple):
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
summary_at, _request_at, tile_at = struct_at(Summary), struct_at(Request), struct_at(QueryTile)


@inline
def request_address(job: AttentionJob, index: int) -> int:
    return job.schedule.address + SUMMARY_BYTES + index * REQUEST_BYTES


@inline
def request_at(job: AttentionJob, index: int) -> Request:
    return _request_at(request_address(job, index))


@inline
def state_floats(rows: int, value_dim: int) -> int:
    """The size of the softmax state of one KV head's rows.

    Each panel has these, with the maxima and sums padded to whole vectors:

    | maxima: [row] | sums: [row] | weighted values: [row, value_dim] |
    """
    return 2 * whole_vectors(rows) + rows * value_dim


@inline
def visible_keys(
    attention: Attention, request: Request, first_token: int, last_token: int
) -> tuple[int, int]:
    """The range of keys that any of those tokens of the request sees. It may be empty or reversed."""
    offset = request.kv_len - request.q_len
    end = last_token + offset + 1 if attention.causal else request.kv_len
    return max(0, first_token + offset - attention.window), end
