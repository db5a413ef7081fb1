"""The reference behind the official signature. It is copied into `definition.json`."""

from typing import Any

import torch
from torch import Tensor

from ....ops.prefill.reference import ragged_prefill
from ...reference_inputs import draw_indptr, draw_normal


def draw_inputs(axes: dict[str, int], device: torch.device) -> dict[str, Any]:
    requests, head_dim = axes["len_indptr"] - 1, axes["head_dim"]
    return {
        "q": draw_normal(device, axes["total_q"], axes["q_heads"], head_dim),
        "k": draw_normal(device, axes["total_kv"], axes["kv_heads"], head_dim),
        "v": draw_normal(device, axes["total_kv"], axes["kv_heads"], head_dim),
        "qo_indptr": draw_indptr(requests, axes["total_q"], device),
        "kv_indptr": draw_indptr(requests, axes["total_kv"], device),
        "sm_scale": head_dim**-0.5,
    }


def run(q: Tensor, k: Tensor, v: Tensor, qo_indptr: Tensor, kv_indptr: Tensor, sm_scale: float) -> Any:
    return ragged_prefill(q, k, v, qo_indptr, kv_indptr, sm_scale=sm_scale, return_lse=True)
