"""Grouped-query attention over a ragged batch."""

import math
from types import ModuleType
from typing import Any, Literal, overload

import torch
from torch import Tensor

from .. import checks
from ..dispatch import Op, Options, Repeat

MAX_SOFTCAP = 10**18  # the kernels scale a cap and its reciprocal, which must stay within fp32
MAX_HEAD_DIM = 256
HEAD_DIMS = tuple(range(16, MAX_HEAD_DIM + 1, 16))


@overload
def ragged_prefill(
    q: Tensor, k: Tensor, v: Tensor, qo_indptr: Tensor, kv_indptr: Tensor | None = None,
    *, return_lse: Literal[False] = False, **options: Any,
) -> Tensor: ...  # fmt: skip
@overload
def ragged_prefill(
    q: Tensor, k: Tensor, v: Tensor, qo_indptr: Tensor, kv_indptr: Tensor | None = None,
    *, return_lse: Literal[True], **options: Any,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def ragged_prefill(  # type: ignore[misc]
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
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes `softmax(sm_scale · q·kᵀ) · v` for each request of a ragged batch.

    Args:
        q: `[Tq, Hq, D]`. Request b owns rows `qo_indptr[b]:qo_indptr[b + 1]`.
        k: `[Tk, Hkv, D]`, or a cache `[pages, page_size, Hkv, D]`.
        v: like k, with a last axis of Dv.
        qo_indptr: `[B + 1]`.
        kv_indptr: `[B + 1]`, for ragged k and v. Defaults to `qo_indptr`.
        causal: query i, at position `p = i + kv_len - q_len`, sees only keys `j <= p`.
        sm_scale: defaults to `1 / sqrt(D)`.
        block_table: `[B, n]`, each request's pages in a cache.
        kv_lens: `[B]`, the end of each request's slots in a cache.
        kv_starts: `[B]`, their start. Defaults to 0.
        window_left: a query sees only keys `j >= p - window_left`.
        softcap: maps a scaled logit s to `softcap · tanh(s / softcap)`.
        sinks: `[Hq]`, one more logit per head, which carries no value.
        return_lse: also return the fp32 log of each row's summed exponentials, `[Tq, Hq]`.
        lse_base: 2 or `math.e`.
        out: `[Tq, Hq, Dv]`, to be overwritten and returned.
    """
    is_square = kv_indptr is None and block_table is None
    tensors = (
        q,
        k,
        v,
        qo_indptr,
        qo_indptr if is_square else kv_indptr,
        block_table,
        kv_lens,
        kv_starts,
        sinks,
    )
    outputs = _OP(tensors, (is_square, causal, sm_scale, window_left, softcap, lse_base, return_lse), out)
    return (outputs[0], outputs[1]) if return_lse else outputs[0]


def _check(
    q: Tensor, k: Tensor, v: Tensor, qo_indptr: Tensor, kv_indptr: Tensor | None, block_table: Tensor | None,
    kv_lens: Tensor | None, kv_starts: Tensor | None, sinks: Tensor | None,
    is_square: bool, causal: bool, sm_scale: float | None, window_left: int | None, softcap: float | None,
    lse_base: float, return_lse: bool, out: Tensor | None = None,
) -> Options:  # fmt: skip
    tokens, heads, head_dim = checks.tensor("q", q, checks.FLOATS, ("Tq", "Hq", "D"))
    device, dtype = q.device, (q.dtype,)
    (bounds,) = checks.tensor("qo_indptr", qo_indptr, checks.INDICES, ("B + 1",), device)
    checks.filled("length of qo_indptr", bounds)
    if block_table is None:
        checks.absent("without a block_table", kv_lens=kv_lens, kv_starts=kv_starts)
        *slots, kv_heads, _ = checks.tensor("k", k, dtype, ("Tk", "Hkv", head_dim), device)
        if is_square:
            checks.tensor("k (with no kv_indptr)", k, dtype, (tokens, "Hkv", head_dim))
        checks.tensor("kv_indptr", kv_indptr, checks.INDICES, (bounds,), device)
    else:
        checks.absent("with a block_table", kv_indptr=kv_indptr)
        checks.present("with a block_table", kv_lens=kv_lens)
        *slots, kv_heads, _ = checks.tensor("k", k, dtype, ("pages", "page_size", "Hkv", head_dim), device)
        checks.filled("page size of k", slots[1])
        checks.tensor("block_table", block_table, checks.INDICES, (bounds - 1, "n"), device)
        checks.tensor("kv_lens", kv_lens, checks.INDICES, (bounds - 1,), device)
        if kv_starts is not None:
            checks.tensor("kv_starts", kv_starts, checks.INDICES, (bounds - 1,), device)
    value_dim = checks.tensor("v", v, dtype, (*slots, kv_heads, "Dv"), device)[-1]
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"q: expected a multiple of k's {kv_heads} heads, got {heads}")
    for name, width in (("q", head_dim), ("v", value_dim)):
        if width % 16 or not 0 < width <= MAX_HEAD_DIM:
            raise ValueError(f"{name}: expected a head size of 16, 32, ... {MAX_HEAD_DIM}, got {width}")

    checks.flag("causal", causal)
    checks.flag("return_lse", return_lse)
    if sm_scale is not None:
        sm_scale = checks.number("sm_scale", sm_scale)
    if window_left is not None:
        window_left = checks.integer("window_left", window_left, 0, hint="; None turns the window off")
    if softcap is not None:
        softcap = checks.number("softcap", softcap)
        if not 0 < softcap <= MAX_SOFTCAP:
            raise ValueError(
                f"softcap: expected a positive number up to {MAX_SOFTCAP:.0e}, got {softcap}; "
                "None turns the cap off"
            )
    if sinks is not None:
        checks.tensor("sinks", sinks, checks.FLOATS, (heads,), device)
    checks.output(out, (tokens, heads, value_dim), q)
    return is_square, causal, sm_scale, window_left, softcap, checks.lse_base(lse_base), return_lse


def _allocate(q: Tensor, k: Tensor, v: Tensor, *others: Any, out: Tensor | None = None) -> list[Tensor]:
    tokens, heads, _ = q.shape
    if out is None:
        out = q.new_empty(tokens, heads, v.shape[-1])
    return [out, q.new_empty(tokens, heads, dtype=torch.float32)] if others[-1] else [out]


def _fill(backend: ModuleType, outputs: list[Tensor], q: Tensor, *others: Any) -> Repeat | None:
    *inputs, _, causal, sm_scale, window_left, softcap, lse_base, return_lse = others
    if sm_scale is None:
        sm_scale = 1 / math.sqrt(q.shape[-1])
    options = (causal, sm_scale, window_left, softcap, checks.lse_scale(lse_base))
    return backend.ragged_prefill(q, *inputs, *options, outputs[0], outputs[1] if return_lse else None)


_OP = Op(
    "ragged_prefill(Tensor q, Tensor k, Tensor v, Tensor qo_indptr, Tensor? kv_indptr, Tensor? block_table, "
    "Tensor? kv_lens, Tensor? kv_starts, Tensor? sinks, bool is_square, bool causal, float? sm_scale, "
    "SymInt? window_left, float? softcap, float lse_base, bool return_lse)",
    __name__,
    _check,
    _allocate,
    _fill,
)
