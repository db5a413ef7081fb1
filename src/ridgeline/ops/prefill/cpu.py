"""Ragged prefill on the CPU."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...backends.cpu.attention.call import NO_WINDOW, Attention
from ...backends.cpu.attention.prepare import prepare
from ...backends.cpu.jit.structs import ABSENT, FP32, view, view_of

# The view that each of the op's tensors and outputs fills.
_VIEWS = (
    "q",
    "k",
    "v",
    "qo_indptr",
    "kv_indptr",
    "page_table",
    "kv_lens",
    "kv_starts",
    "sinks",
    "out",
    "lse",
)


def ragged_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor | None,
    block_table: Tensor | None,
    kv_lens: Tensor | None,
    kv_starts: Tensor | None,
    sinks: Tensor | None,
    causal: bool,
    sm_scale: float,
    window_left: int | None,
    softcap: float | None,
    lse_scale: float,
    out: Tensor,
    lse: Tensor | None,
) -> Callable[..., None]:
    tokens, heads, head_dim = q.shape
    v_shape = v.shape
    attention = Attention(
        q=view(q),
        q_rope=ABSENT,
        k=view(k),
        k_rope=ABSENT,
        v=view(v),
        out=view(out),
        lse=ABSENT if lse is None else view_of(lse.data_ptr(), FP32, row=heads, head=1),
        sinks=view(sinks),
        qo_indptr=view(qo_indptr),
        kv_indptr=view(kv_indptr),
        kv_lens=view(kv_lens),
        kv_starts=view(kv_starts),
        page_table=view(block_table),
        batch=qo_indptr.numel() - 1,
        tokens=tokens,
        kv_heads=v_shape[-2],
        group=heads // v_shape[-2],
        head_dim=head_dim,
        rope_dim=0,
        value_dim=v_shape[-1],
        pages=v_shape[0],
        page_size=0 if block_table is None else v_shape[1],
        entries=v_shape[0] if block_table is None else block_table.shape[1],
        causal=causal,
        window=NO_WINDOW if window_left is None else min(window_left, NO_WINDOW),
        sm_scale=sm_scale,
        softcap=softcap or 0.0,
        lse_scale=lse_scale,
    )
    attend = prepare(attention, q.dtype == torch.bfloat16, "block_table", _VIEWS)
    attend(q, k, v, qo_indptr, kv_indptr, block_table, kv_lens, kv_starts, sinks, out, lse)
    return attend
