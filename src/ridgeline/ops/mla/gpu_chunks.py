"""Cuts a decode batch's tokens into chunks of one length, on the device, and finds each program's chunk.

Chunks are numbered through the requests in order, and that number is a chunk's slot in the workspace:

    request   0                    | 1 | 2
    tokens    ######## ######## ## | # | ######## ###
    slot      0        1        2  | 3 | 4        5

`lanes` is an `arange`: that many requests are read at a time.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...backends.gpu.launch import StridedVector, load_vector, offset
from ...backends.gpu.splitting import skip_counts

# Arguments that change from call to call, and must not each compile a kernel. Triton would specialise on
# them inside a tuple, so a kernel takes them one by one and makes `Requests` itself.
VARYING = ["batch", "width", "full_chunks"]


class Constants(NamedTuple):
    """What the MLA kernels are compiled for."""

    queries: int  # for each request
    heads: int
    latent: int
    rope: int
    grain: int  # a chunk's length is a multiple of this
    shortest: int
    lanes: int
    overlap: bool  # the merge starts while the attention is running


class Lengths(NamedTuple):
    kv_indptr: Any
    indptr_stride: Any
    kv_lens: Any
    lens_stride: Any
    page_size: Any


class Requests(NamedTuple):
    """The `VARYING` arguments, then `Lengths`: flat, since Triton 3.6 loses constants in nested tuples."""

    batch: Any
    width: Any  # entries in a row of the page table
    full_chunks: Any  # at most this many chunks have the full length
    kv_indptr: Any
    indptr_stride: Any
    kv_lens: Any
    lens_stride: Any
    page_size: Any


class Chunk(NamedTuple):
    request: Any  # `batch` if the slot is idle
    length: Any  # of the whole request, or -1 if that is out of range
    begin: Any
    end: Any


class QueryRows(NamedTuple):
    """A `[requests, queries, heads, width]` tensor."""

    pointer: Any
    request_stride: Any
    query_stride: Any
    head_stride: Any
    column_stride: Any


@triton.jit
def read_lengths(requests, request):
    """Returns where the requests' pages start in `kv_indices`, and their token counts: -1 if out of range."""
    real = request < requests.batch
    if requests.kv_indptr is None:
        start, end = 0, requests.width
    else:
        indptr = StridedVector(requests.kv_indptr, requests.indptr_stride)
        start, end = load_vector(indptr, request, real), load_vector(indptr, request + 1, real)
    if requests.kv_lens is None:
        length = end - start
    else:
        length = load_vector(StridedVector(requests.kv_lens, requests.lens_stride), request, real)
    good = (start >= 0) & (end >= start) & (end <= requests.width) & (length >= 0) & (length < 2**30)
    if requests.kv_lens is not None:
        good &= length <= offset(end - start, requests.page_size)
    return start, tl.where(good, length, -1).to(tl.int32)


@triton.jit
def count_chunks(requests, request, chunk_length):
    """An empty or bad request still gets one chunk, which writes its result."""
    _, length = read_lengths(requests, request)
    return tl.where(request < requests.batch, tl.maximum((length + chunk_length - 1) // chunk_length, 1), 0)


@triton.jit
def choose_length(requests, lanes, CONSTANTS: tl.constexpr):
    """Returns the least multiple of the grain that gives at most `full_chunks` whole chunks."""
    GRAIN: tl.constexpr = CONSTANTS.grain
    grains = lanes * 0
    for first in range(0, requests.batch, lanes.shape[0]):
        _, length = read_lengths(requests, first + lanes)
        grains += (length + GRAIN - 1) // GRAIN
    each = (tl.sum(grains, 0) + requests.full_chunks - 1) // requests.full_chunks
    return tl.maximum(each * GRAIN, CONSTANTS.shortest)


@triton.jit
def find_chunk(slot, requests, table, lanes, CONSTANTS: tl.constexpr, SPLIT: tl.constexpr):
    """Returns a slot's chunk, and its request's page ids. Without SPLIT, a chunk is a whole request."""
    request, first_slot = slot, slot
    if SPLIT:
        chunk_length = choose_length(requests, lanes, CONSTANTS)
        request, first_slot = 0, 0
        for first in range(0, requests.batch, lanes.shape[0]):
            counts = count_chunks(requests, first + lanes, chunk_length)
            request, first_slot = skip_counts(slot, counts, first, request, first_slot)
    table_start, length = read_lengths(requests, request)
    begin, end = 0, length
    if SPLIT:
        begin = (slot - first_slot) * chunk_length
        end = tl.minimum(begin + chunk_length, length)
    if requests.kv_indptr is None:
        page_ids = StridedVector(table.pointer + offset(request, table.row_stride), table.column_stride)
    else:
        page_ids = StridedVector(table.pointer + offset(table_start, table.stride), table.stride)
    return Chunk(request, length, begin, end), page_ids


@triton.jit
def row_pointers(tensor, request, rows, columns, HEADS: tl.constexpr):
    """Points into `QueryRows`, whose queries and heads `rows` numbers together."""
    start = (
        tensor.pointer + offset(request, tensor.request_stride) + offset(rows // HEADS, tensor.query_stride)
    )
    return start + offset(rows % HEADS, tensor.head_stride) + offset(columns, tensor.column_stride)


@triton.jit
def store_result(result, rows, columns, chunk, slot, out, partials, CONSTANTS: tl.constexpr):
    """A chunk that is its whole request writes the output itself, and any other a partial result."""
    ROWS: tl.constexpr = CONSTANTS.queries * CONSTANTS.heads
    if partials is None or (chunk.begin == 0) & (chunk.end == chunk.length):
        pointers = row_pointers(out, chunk.request, rows, columns, CONSTANTS.heads)
        tl.store(pointers, result.to(out.pointer.dtype.element_ty), mask=rows < ROWS)
    else:
        starts = (offset(slot, ROWS) + rows) * CONSTANTS.latent
        tl.store(partials.results + starts + columns, result, mask=rows < ROWS)


@triton.jit
def store_lse(row_lse, rows, chunk, slot, lse, lse_scale, partials, CONSTANTS: tl.constexpr):
    """The lse that goes with `store_result`."""
    ROWS: tl.constexpr = CONSTANTS.queries * CONSTANTS.heads
    if partials is None or (chunk.begin == 0) & (chunk.end == chunk.length):
        if lse is not None:
            tl.store(lse + offset(chunk.request, ROWS) + rows, row_lse * lse_scale, mask=rows < ROWS)
    else:
        tl.store(partials.lses + offset(slot, ROWS) + rows, row_lse, mask=rows < ROWS)
