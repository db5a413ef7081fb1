"""A queue of memory that will be needed soon, which the matrix tile requests bit by bit as it multiplies.

Asking for it all at once would stall the core on its few miss buffers, and waiting for the hardware's
prefetchers would leave memory idle during products. The queue is an array of ints:

    | NEXT | END | BYTES | CREDIT | RATE | start, end | start, end | ... |
                                          ^ HEADER     ^ queue[NEXT]      ^ queue[END]

Each (start, end) is a span of addresses, and BYTES is their total size. Every vector product earns RATE bytes
of CREDIT, which requests spend.
"""

from llvmlite import ir
from numba.core import cgutils

from .compiler import INT, INTS, VOID, Ints, inline, primitive
from .emit import emit_offset, emit_prefetch, i64
from .host import CACHE_LINE, PREFETCH_LEVEL

NEXT, END, BYTES, CREDIT, RATE, HEADER = range(6)
TO_READ, TO_WRITE = 0, 1  # kept in the low bit of a span's start. Writing takes a line from other cores
BURST = 512  # bytes that are requested at once
FRACTION_BITS = 8  # of the credit and the rate, which count bytes


def queue_floats(spans: int) -> int:
    return 2 * (HEADER + 2 * spans)


@primitive(VOID, INT)
def _prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    emit_prefetch(builder, address, PREFETCH_LEVEL)


@inline
def clear(queue: Ints) -> None:
    queue[NEXT] = queue[END] = HEADER
    queue[BYTES] = queue[CREDIT] = 0


@inline
def enqueue(queue: Ints, address: int, size: int, purpose: int) -> None:
    end = queue[END]
    queue[end], queue[end + 1] = address & -CACHE_LINE | purpose, address + size
    queue[END], queue[BYTES] = end + 2, queue[BYTES] + size


@inline
def enqueue_listed(queue: Ints, rows: Ints, count: int, offset: int, size: int, purpose: int) -> None:
    """Adds `size` bytes at `offset` from each address. Rows that touch become one span."""
    end, reached = queue[END], 0
    for row in range(count):
        start = rows[row] + offset
        if start != reached:
            queue[end], end = start & -CACHE_LINE | purpose, end + 2
        queue[end - 1] = reached = start + size
    queue[END], queue[BYTES] = end, queue[BYTES] + count * size


@inline
def translate(queue: Ints) -> None:
    """Requests both ends of every span now, for spans that are scattered over many pages of memory.

    A lone prefetch that misses the TLB stalls the core, but a tight run of them overlaps the page walks.
    """
    for at in range(HEADER, queue[END], 2):
        _prefetch(queue[at])
        _prefetch(queue[at + 1] - 1)


@inline
def spread(queue: Ints, products: int) -> None:
    """Paces the queue to empty as that many vector products are done."""
    queue[RATE] = (queue[BYTES] << FRACTION_BITS) // max(products, 1) + 1


def emit_is_waiting(builder: ir.IRBuilder, queue: ir.Value) -> ir.Value:
    return builder.icmp_signed("<", *(builder.load(emit_offset(builder, queue, at)) for at in (NEXT, END)))


def emit_advance(builder: ir.IRBuilder, queue: ir.Value, products: ir.Value) -> None:
    """Requests as many spans as that many vector products have earned."""
    position, credit, rate = (emit_offset(builder, queue, at) for at in (NEXT, CREDIT, RATE))
    builder.store(builder.add(builder.load(credit), builder.mul(builder.load(rate), products)), credit)
    test, request, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)

    builder.position_at_end(test)
    at, earned = builder.load(position), builder.load(credit)
    is_due = builder.and_(emit_is_waiting(builder, queue), builder.icmp_signed(">", earned, i64(0)))
    builder.cbranch(is_due, request, after)

    builder.position_at_end(request)
    span = emit_offset(builder, queue, at)
    start, end = builder.load(span), builder.load(emit_offset(builder, span, 1))
    limit = builder.add(start, i64(BURST))
    is_long = builder.icmp_signed(">", end, limit)
    builder.store(limit, span)
    builder.store(builder.select(is_long, at, builder.add(at, i64(2))), position)
    end = builder.select(is_long, limit, end)
    builder.store(builder.sub(earned, builder.shl(builder.sub(end, start), i64(FRACTION_BITS))), credit)
    with builder.if_else(builder.trunc(start, ir.IntType(1))) as branches:
        for branch, to_write in zip(branches, (True, False), strict=True):
            with branch, cgutils.for_range_slice(builder, start, end, i64(CACHE_LINE)) as (line, _):
                emit_prefetch(builder, line, PREFETCH_LEVEL, to_write)
    builder.branch(test)
    builder.position_at_end(after)


@primitive(VOID, INTS, INT)
def _advance(builder: ir.IRBuilder, queue: ir.Value, products: ir.Value) -> None:
    emit_advance(builder, queue, products)


@inline
def drain(queue: Ints) -> None:
    """Requests everything now."""
    spread(queue, 1)
    _advance(queue, 1)
