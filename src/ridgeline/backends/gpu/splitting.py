"""Shares requests' keys out among programs, where whole requests would leave the chip idle."""

import triton
import triton.language as tl


def count_whole_chunks(resident: int, unsplit: int) -> int:
    """How many chunks of keys fill `resident` programs, beside most `unsplit` requests' partial chunks."""
    return max(resident - unsplit * 3 // 4, resident // 2, 1)


@triton.jit
def _add(a, b):
    return a + b


@triton.jit
def skip_counts(slot, counts, first, request, first_slot):
    """One step of the search for the request that owns `slot`, when requests own consecutive slots.

    `counts` holds how many slots each request owns, from request `first` on. The search stands at `request`,
    whose slots start at `first_slot`. Returns those two, moved past the requests that end before `slot`.
    """
    before = (first_slot + tl.associative_scan(counts, 0, _add) <= slot) & (request == first)
    return request + tl.sum(before.to(tl.int32), 0), first_slot + tl.sum(tl.where(before, counts, 0), 0)
