"""Our GPU kernel behind the official signature. It is copied into `solution.json`."""

import torch
from torch import Tensor

from ....ops.checks import lse_scale
from ....ops.prefill import gpu


def run(
    q: Tensor, k: Tensor, v: Tensor, qo_indptr: Tensor, kv_indptr: Tensor, sm_scale: float
) -> tuple[Tensor, Tensor]:
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    gpu.ragged_prefill(
        q,
        k,
        v,
        qo_indptr,
        kv_indptr,
        block_table=None,
        kv_lens=None,
        kv_starts=None,
        sinks=None,
        causal=True,
        sm_scale=float(sm_scale),
        window_left=None,
        softcap=None,
        lse_scale=lse_scale(2),
        out=out,
        lse=lse,
    )
    return out, lse
