"""The mla suite's cases: their inputs, right answers, and FLOP and byte counts."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .... import ops, reference
from ... import catalog
from ...contract import Case, Inputs, label
from ...draw import Draw, page_counts
from ...oracle import ExpectedRows, expected_attention

OFFICIAL = catalog.facts("mla")
# Drawing half a billion values takes a CPU seconds, so the cache repeats itself after this many rows.
# It is prime, so that no fault in the arithmetic of offsets is likely to land on an equal row.
DISTINCT_ROWS = 65521


@dataclass(frozen=True)
class MlaCase(Case):
    lengths: tuple[int, ...]
    heads: int
    latent_dim: int
    rope_dim: int
    page_size: int
    pages: int
    sm_scale: float
    dtype: torch.dtype = torch.bfloat16

    @property
    def name(self) -> str:
        return label(
            f"b{len(self.lengths)} kv{sum(self.lengths)}",
            self.dtype,
            f"h{self.heads}" if self.heads != OFFICIAL["constants"]["heads"] else None,
            f"page{self.page_size}" if self.page_size > 1 else None,
        )

    @property
    def axes(self) -> dict[str, int]:
        return super().axes | {"batch": len(self.lengths), "kv_tokens": sum(self.lengths)}

    @property
    def flops(self) -> int:
        return 2 * sum(self.lengths) * self.heads * (2 * self.latent_dim + self.rope_dim)

    @property
    def bytes(self) -> int:
        row, rows = self.latent_dim + self.rope_dim, len(self.lengths) * self.heads
        floats = sum(self.lengths) * row + rows * (row + self.latent_dim)
        return floats * self.dtype.itemsize + 4 * (rows + sum(page_counts(self.lengths, self.page_size)))

    def inputs(self, device: torch.device | str, seed: int = 0) -> Inputs:
        draw = Draw(device, self.dtype, seed)
        counts = page_counts(self.lengths, self.page_size)
        slots = self.pages * self.page_size
        ckv, kpe = _cache(draw.device, self.dtype, slots, self.latent_dim, self.rope_dim)
        return {
            "q_nope": draw.normal(len(self.lengths), self.heads, self.latent_dim),
            "q_pe": draw.normal(len(self.lengths), self.heads, self.rope_dim),
            "ckv_cache": ckv.view(self.pages, self.page_size, -1),
            "kpe_cache": kpe.view(self.pages, self.page_size, -1),
            "kv_indptr": draw.indptr(counts),
            "kv_indices": draw.distinct(sum(counts), self.pages),
            "kv_lens": draw.integers(self.lengths) if self.page_size > 1 else None,
            "sm_scale": self.sm_scale,
            "return_lse": True,
        }

    def run(self, inputs: Inputs) -> Any:
        return ops.mla_decode(**inputs)

    def expected(self, inputs: Inputs) -> ExpectedRows:
        return expected_attention(self, reference.mla_decode, inputs, ["q_nope", "q_pe"])


@lru_cache(maxsize=1)
def _cache(device: torch.device, dtype: torch.dtype, slots: int, *widths: int) -> list[Tensor]:
    """The official cache is 1.1 GB, so consecutive cases share it."""
    draw = Draw(device, dtype, seed=DISTINCT_ROWS)
    repeats = -(-slots // DISTINCT_ROWS)
    return [draw.normal(min(slots, DISTINCT_ROWS), width).repeat(repeats, 1)[:slots] for width in widths]


def _official(batch: int, total_tokens: int) -> MlaCase:
    base = OFFICIAL["base_lengths"][str(batch)]
    each, remainder = divmod(total_tokens - sum(base), batch)
    lengths = tuple(length + each + (request < remainder) for request, length in enumerate(base))
    return MlaCase(lengths, **OFFICIAL["constants"])


def _wide(lengths: list[int], page_size: int = 1, **changes: Any) -> MlaCase:
    layout = {"page_size": page_size, "pages": 2**19 // page_size}
    return MlaCase(tuple(lengths), **OFFICIAL["constants"] | layout | changes)


_MIXED = [300 + 97 * request for request in range(16)]

FULL = [_official(**case) for case in OFFICIAL["cases"]]
SPREAD = [0, 4, 9, 14, 15, 20, 30, 31, 38, 46]
WIDE = [
    _wide([2000], 64, heads=128),
    _wide(_MIXED, 64, heads=128),
    _wide(_MIXED, 64, heads=64),
    _wide(_MIXED, 16),
    _wide(_MIXED, 64),
    _wide([32000]),
    _wide([32000] * 4, 64),
    _wide([32000] + [64] * 255, 16),
    _wide(_MIXED, dtype=torch.float16),
    _wide(_MIXED, dtype=torch.float32),
]
