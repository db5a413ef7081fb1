"""The prefill suite's cases: their inputs, right answers, and FLOP and byte counts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from .... import ops, reference
from ... import catalog
from ...contract import Case, Inputs, label
from ...draw import Draw, page_counts
from ...oracle import ExpectedRows, expected_attention

OFFICIAL = catalog.facts("prefill")
ORACLE_CHUNK = 48


class QueryChunk(NamedTuple):
    request: int
    rows: slice
    keys: slice  # rows of k and v, or the request's slots if they are paged


@dataclass(frozen=True)
class PrefillCase(Case):
    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    q_heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    page_size: int | None = None
    window_left: int | None = None
    dtype: torch.dtype = torch.bfloat16

    @property
    def name(self) -> str:
        dims = f"d{self.head_dim}" + (f"/{self.value_dim}" if self.value_dim != self.head_dim else "")
        heads = {"q_heads": self.q_heads, "kv_heads": self.kv_heads, "head_dim": self.head_dim}
        return label(
            f"b{len(self.q_lens)} q{sum(self.q_lens)}",
            self.dtype,
            f"kv{sum(self.kv_lens)}" if self.kv_lens != self.q_lens else None,
            f"h{self.q_heads}/{self.kv_heads} {dims}" if heads != OFFICIAL["constants"] else None,
            f"page{self.page_size}" if self.page_size else None,
            f"window{self.window_left}" if self.window_left is not None else None,
        )

    @property
    def axes(self) -> dict[str, int]:
        totals = {"batch": len(self.q_lens), "tokens": sum(self.q_lens), "kv_tokens": sum(self.kv_lens)}
        return super().axes | totals

    def _visible(self, keys: int, queries: int = 1) -> int:
        """How many of a request's `keys` are in the window of any of its last `queries` positions."""
        return keys if self.window_left is None else min(keys, self.window_left + queries)

    @property
    def flops(self) -> int:
        pairs = sum(
            self._visible(kv_len - back)
            for q_len, kv_len in zip(self.q_lens, self.kv_lens, strict=True)
            for back in range(q_len)
        )
        return 2 * pairs * self.q_heads * (self.head_dim + self.value_dim)

    @property
    def bytes(self) -> int:
        row = (self.head_dim + self.value_dim) * self.dtype.itemsize
        keys = sum(map(self._visible, self.kv_lens, self.q_lens))
        return sum(self.q_lens) * self.q_heads * (row + 4) + keys * self.kv_heads * row

    def inputs(self, device: torch.device | str, seed: int = 0) -> Inputs:
        draw = Draw(device, self.dtype, seed)
        if self.page_size is None:
            slots: tuple[int, ...] = (sum(self.kv_lens),)
            layout = {"kv_indptr": draw.indptr(self.kv_lens)}
        else:
            counts = page_counts(self.kv_lens, self.page_size)
            slots = (sum(counts), self.page_size)
            pages = list(draw.distinct(sum(counts), sum(counts)).split(counts))
            layout = {"block_table": pad_sequence(pages, True), "kv_lens": draw.integers(self.kv_lens)}
        return {
            "q": draw.normal(sum(self.q_lens), self.q_heads, self.head_dim),
            "k": draw.normal(*slots, self.kv_heads, self.head_dim),
            "v": draw.normal(*slots, self.kv_heads, self.value_dim),
            "qo_indptr": draw.indptr(self.q_lens),
            **layout,
            "sm_scale": self.head_dim**-0.5,
            "window_left": self.window_left,
            "return_lse": True,
        }

    def run(self, inputs: Inputs) -> Any:
        return ops.ragged_prefill(**inputs)

    def expected(self, inputs: Inputs) -> ExpectedRows:
        if inputs["q"].is_cpu:
            inputs = self._as_short_requests(inputs)
        return expected_attention(self, reference.ragged_prefill, inputs, ["q"])

    def _as_short_requests(self, inputs: Inputs) -> Inputs:
        """The same problem with a request per chunk of queries, so that the scores fit a CPU's cache."""
        chunks = list(self.chunks(ORACLE_CHUNK))
        integers = inputs["qo_indptr"].new_tensor
        if self.page_size is None:
            # All the keys become one page.
            cache = {
                "k": inputs["k"][None],
                "v": inputs["v"][None],
                "block_table": integers([[0]] * len(chunks)),
            }
        else:
            cache = {"block_table": inputs["block_table"][[chunk.request for chunk in chunks]]}
        return (
            inputs
            | cache
            | {
                "qo_indptr": integers([0, *(chunk.rows.stop for chunk in chunks)]),
                "kv_indptr": None,
                "kv_starts": integers([chunk.keys.start for chunk in chunks]),
                "kv_lens": integers([chunk.keys.stop for chunk in chunks]),
            }
        )

    def chunks(self, size: int) -> Iterator[QueryChunk]:
        """Each request's queries, at most `size` at a time, with only the keys that they can see."""
        q_end = kv_end = 0
        for request, (q_len, kv_len) in enumerate(zip(self.q_lens, self.kv_lens, strict=True)):
            q_end += q_len
            kv_end = kv_len if self.page_size else kv_end + kv_len
            for first in range(q_end - q_len, q_end, size):
                last = min(first + size, q_end)
                unseen = q_end - last
                count = self._visible(kv_len - unseen, last - first)
                yield QueryChunk(request, slice(first, last), slice(kv_end - unseen - count, kv_end - unseen))


def _case(lengths: list[int], kv_lens: list[int] | None = None, **changes: Any) -> PrefillCase:
    fields = OFFICIAL["constants"] | changes
    return PrefillCase(
        tuple(lengths), tuple(kv_lens or lengths), **{"value_dim": fields["head_dim"]} | fields
    )


_MIXED = [700, 45, 1200, 103]

FULL = [_case(**case) for case in OFFICIAL["cases"]]
SPREAD = [0, 3, 6, 8, 13, 15, 16, 17, 19]
WIDE = [
    *(
        _case([q_len] * batch, [8000] * batch, page_size=page_size)
        for q_len, batch in [(1, 1), (1, 8), (512, 1)]
        for page_size in (None, 16, 64)
    ),
    _case([1], [32000]),
    _case([1] * 256, [32000] + [64] * 255, page_size=16),
    _case([2048] + [8] * 255),
    _case(_MIXED, head_dim=64),
    _case(_MIXED, kv_heads=32, head_dim=96),
    _case(_MIXED, q_heads=16, kv_heads=16, head_dim=192, value_dim=128),
    _case(_MIXED, q_heads=8, kv_heads=4, head_dim=256),
    _case(_MIXED, q_heads=28, kv_heads=4),
    _case([4096], window_left=127),
    _case([4096], window_left=1023),
    _case([1] * 8, [8000] * 8, window_left=1023),
    _case(_MIXED, dtype=torch.float16),
    _case(_MIXED, dtype=torch.float32),
]
