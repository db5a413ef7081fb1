import math

import torch
from torch import Tensor

QUERY_CHUNK = 512  # bounds the score matrix


def ragged_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor | None = None,
    *,
    causal: bool = True,
    sm_scale: float | None = None,
    block_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
    window_left: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    lse_base: float = 2,
    out: Tensor | None = None,
    compute_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`compute_dtype` is that of the two products: pass q's to see the error of eager PyTorch."""
    wide = torch.promote_types(q.dtype, torch.float32)
    compute_dtype = compute_dtype or wide
    sm_scale = q.shape[-1] ** -0.5 if sm_scale is None else sm_scale
    result = q.new_zeros((*q.shape[:2], v.shape[-1]))
    lse = q.new_full(q.shape[:2], -math.inf, dtype=wide)
    q_bounds = qo_indptr.tolist()
    kv_bounds = q_bounds if kv_indptr is None else kv_indptr.tolist()

    for request in range(len(q_bounds) - 1):
        if block_table is None or kv_lens is None:
            keys, values = (t[kv_bounds[request] : kv_bounds[request + 1]] for t in (k, v))
        else:
            start = 0 if kv_starts is None else int(kv_starts[request])
            keys, values = (read_slots(t, block_table[request], start, int(kv_lens[request])) for t in (k, v))
        keys, values = keys.to(compute_dtype), values.to(compute_dtype)

        q_end = q_bounds[request + 1]
        for first in range(q_bounds[request], q_end, QUERY_CHUNK):
            rows = slice(first, min(first + QUERY_CHUNK, q_end))
            positions = torch.arange(rows.start, rows.stop, device=q.device) - q_end + len(keys)
            distance = positions[:, None] - torch.arange(len(keys), device=q.device)
            visible = distance >= 0 if causal else torch.ones_like(distance, dtype=torch.bool)
            if window_left is not None:
                visible &= distance <= window_left
            queries = q[rows].to(compute_dtype)
            result[rows], lse[rows] = attend(queries, keys, values, visible, sm_scale, softcap, sinks)

    result = result if out is None else out.copy_(result)
    return (result, lse / math.log(lse_base)) if return_lse else result


def read_slots(cache: Tensor, pages: Tensor, start: int, end: int) -> Tensor:
    slots = torch.arange(start, end, device=cache.device)
    return cache[pages[slots // cache.shape[1]], slots % cache.shape[1]]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    sm_scale: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and natural lse of `q [n, Hq, D]` over `k, v [m, Hkv, ·]`, given `visible [n, m]`."""
    wide = torch.promote_types(q.dtype, torch.float32)
    groups = q.unflatten(1, (k.shape[1], -1))
    logits = torch.einsum("nhgd,mhd->hgnm", groups, k).to(wide) * sm_scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    logits = logits.masked_fill(~visible, -math.inf)
    lse = logits.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.to(wide).view(k.shape[1], -1, 1))
    weights = torch.exp(logits - lse.masked_fill(lse == -math.inf, 0)[..., None])
    v = v.masked_fill(~visible.any(0)[:, None, None], 0)  # a weight of 0 would not hide a stale NaN
    out = torch.einsum("hgnm,mhd->nhgd", weights.to(v.dtype), v)
    return out.flatten(1, 2), lse.flatten(0, 1).T
