"""MLA decode on the CPU: attention with one KV head, whose key is `[ckv, kpe]` and whose value is `ckv`."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...backends.cpu.attention.call import NO_WINDOW, Attention
from ...backends.cpu.attention.prepare import prepare
from ...backends.cpu.jit.structs import ABSENT, FP32, KINDS, View, view, view_of

# The views that the op's tensors and outputs fill. `ckv_cache` fills two, and only one table is given.
_VIEWS = ("q", "q_rope", "k", "v", "k_rope", "kv_indptr", "page_table", "page_table", "kv_lens", "out", "lse")


def mla_decode(
    q_nope: Tensor,
    q_pe: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indptr: Tensor | None,
    kv_indices: Tensor | None,
    block_table: Tensor | None,
    kv_lens: Tensor | None,
    sm_scale: float,
    lse_scale: float,
    out: Tensor,
    lse: Tensor | None,
) -> Callable[..., None]:
    batch, *tokens, heads, latent_dim = q_nope.shape
    view_rows = view if tokens else _view_one_token
    pages, page_size, rope_dim = kpe_cache.shape
    page_table = block_table if kv_indices is None else kv_indices
    latents = _view_cache(ckv_cache)
    attention = Attention(
        q=view_rows(q_nope),
        q_rope=view_rows(q_pe),
        k=latents,
        k_rope=_view_cache(kpe_cache),
        v=latents,
        out=view_rows(out),
        lse=ABSENT if lse is None else view_of(lse.data_ptr(), FP32, block=lse.stride(0), row=heads, head=1),
        sinks=ABSENT,
        qo_indptr=ABSENT,
        kv_indptr=view(kv_indptr),
        kv_lens=view(kv_lens),
        kv_starts=ABSENT,
        page_table=view(page_table),
        batch=batch,
        tokens=tokens[0] if tokens else 1,
        kv_heads=1,
        group=heads,
        head_dim=latent_dim,
        rope_dim=rope_dim,
        value_dim=latent_dim,
        pages=pages,
        page_size=page_size,
        entries=0 if page_table is None else page_table.shape[-1],
        causal=True,
        window=NO_WINDOW,
        sm_scale=sm_scale,
        softcap=0.0,
        lse_scale=lse_scale,
    )
    table_name = "block_table" if kv_indices is None else "kv_indices"
    attend = prepare(attention, q_nope.dtype == torch.bfloat16, table_name, _VIEWS)

    def repeat(q_nope: Tensor, q_pe: Tensor, ckv_cache: Tensor, *others: Tensor | None) -> None:
        attend(q_nope, q_pe, ckv_cache, ckv_cache, *others)

    repeat(q_nope, q_pe, ckv_cache, kpe_cache, kv_indptr, kv_indices, block_table, kv_lens, out, lse)
    return repeat


def _view_one_token(rows: Tensor) -> View:
    request, head, step = rows.stride()
    return view_of(rows.data_ptr(), KINDS[rows.dtype], block=request, head=head, step=step)


def _view_cache(cache: Tensor) -> View:
    page, slot, step = cache.stride()
    return view_of(cache.data_ptr(), KINDS[cache.dtype], block=page, row=slot, step=step)
