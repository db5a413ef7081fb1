"""The reference behind the official signature. It is copied into `definition.json`."""

from typing import Any

import torch
from torch import Tensor

from ....ops.mla.reference import mla_decode
from ...reference_inputs import draw_indptr, draw_normal

SM_SCALE = 0.1352337747812271


def draw_inputs(axes: dict[str, int], device: torch.device) -> dict[str, Any]:
    batch, pages, tokens = axes["batch_size"], axes["num_pages"], axes["num_kv_indices"]
    indices = torch.randperm(pages, dtype=torch.int32, device=device)[:tokens]

    def draw_cache(width: int) -> Tensor:
        """Unused pages are zeros: there are a million, and a CPU takes seconds to draw them."""
        cache = torch.zeros(pages, 1, width, dtype=torch.bfloat16, device=device)
        return cache.index_put_((indices,), draw_normal(device, tokens, 1, width))

    return {
        "q_nope": draw_normal(device, batch, axes["heads"], axes["latent_dim"]),
        "q_pe": draw_normal(device, batch, axes["heads"], axes["rope_dim"]),
        "ckv_cache": draw_cache(axes["latent_dim"]),
        "kpe_cache": draw_cache(axes["rope_dim"]),
        "kv_indptr": draw_indptr(batch, tokens, device),
        "kv_indices": indices,
        "sm_scale": SM_SCALE,
    }


def run(
    q_nope: Tensor,
    q_pe: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    sm_scale: float,
) -> Any:
    return mla_decode(
        q_nope, q_pe, ckv_cache, kpe_cache, kv_indptr, kv_indices, sm_scale=sm_scale, return_lse=True
    )
