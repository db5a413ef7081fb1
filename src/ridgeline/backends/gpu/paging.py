"""Reads a paged cache through its table, safely whatever the table holds."""

import triton
import triton.language as tl

from .launch import load_vector, offset


def page_span(page_size: int, table_width: int) -> int:
    """The page size that a kernel is compiled with, which makes dividing by it cheap.

    With one page a request, as in a dense cache, the size changes as the cache grows. Any larger one finds
    the same slots, so those all share a kernel.
    """
    return page_size if table_width > 1 or page_size == 1 else 2**30


@triton.jit
def find_slots(table, slots, live, pages, page_size):
    """Returns the page of each slot, its place there, and whether it may be read."""
    page = load_vector(table, slots // page_size, live)
    return page, slots % page_size, live & (page >= 0) & (page < pages)


@triton.jit
def flag_bad_pages(table, first_slot, end_slot, pages, page_size):
    """Returns a vector that is non-zero somewhere if one of these slots has a page id out of range.

    Run ahead of the main loop, this also brings the ids into cache for it.
    """
    end = tl.where(end_slot > first_slot, (end_slot - 1) // page_size + 1, 0)
    bad = tl.zeros([256], tl.int32)
    for first in range(first_slot // page_size, end, 256):
        entries = first + tl.arange(0, 256)
        page = load_vector(table, entries, entries < end)
        bad |= ((entries < end) & ((page < 0) | (page >= pages))).to(tl.int32)
    return bad


@triton.jit
def slot_offsets(cache, page, place):
    return offset(page, cache.page_stride) + offset(place, cache.slot_stride)
