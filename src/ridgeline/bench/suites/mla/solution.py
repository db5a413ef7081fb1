"""Our GPU kernel behind the official signature. It is copied into `solution.json`."""

import torch
from torch import Tensor

from ....ops.checks import lse_scale
from ....ops.mla import gpu


def run(
    q_nope: Tensor,
    q_pe: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    sm_scale: float,
) -> tuple[Tensor, Tensor]:
    out, lse = q_nope.new_empty(q_nope.shape), q_nope.new_empty(q_nope.shape[:2], dtype=torch.float32)
    gpu.mla_decode(
        q_nope,
        q_pe,
        ckv_cache,
        kpe_cache,
        kv_indptr,
        kv_indices,
        block_table=None,
        kv_lens=None,
        sm_scale=float(sm_scale),
        lse_scale=lse_scale(2),
        out=out,
        lse=lse,
    )
    return out, lse
