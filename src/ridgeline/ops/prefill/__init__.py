"""Grouped-query attention over a ragged batch."""

import math
from types import ModuleType
from typing import Any, Literal, overload

import torch
from torch import Tensor

from .. import checks
from ..declaration import Arguments
from ..dispatch import Op, Repeat

__all__ = ["ragged_prefill"]

MAX_SOFTCAP = 10**18  # the kernels scale a cap and its reciprocal, which must stay within fp32
MAX_HEAD_DIM = 256
HEAD_DIMS = tuple(range(16, MAX_HEAD_DIM + 1, 16))

_OP = Op()


@overload
def ragged_prefill(*tensors: Tensor | None, return_lse: Literal[False] = False, **options: Any) -> Tensor: ...
@overload
def ragged_prefill(
    *tensors: Tensor | None, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@_OP.declare  # type: ignore[misc]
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
    tokens, heads, _ = q.shape
    if out is None:
        out = q.new_empty(tokens, heads, v.shape[-1])
    return (out, q.new_empty(tokens, heads, dtype=torch.float32)) if return_lse else out


@_OP.check
def _check(args: Arguments) -> None:
    q, k = args.q, args.k
    tokens, heads, head_dim = checks.tensor("q", q, checks.FLOATS, ("Tq", "Hq", "D"))
    device, dtype = q.device, (q.dtype,)
    (bounds,) = checks.tensor("qo_indptr", args.qo_indptr, checks.INDICES, ("B + 1",), device)
    checks.filled("length of qo_indptr", bounds)
    if args.block_table is None:
        checks.absent("without a block_table", kv_lens=args.kv_lens, kv_starts=args.kv_starts)
        *slots, kv_heads, _ = checks.tensor("k", k, dtype, ("Tk", "Hkv", head_dim), device)
        if args.kv_indptr is None:
            checks.tensor("k (with no kv_indptr)", k, dtype, (tokens, "Hkv", head_dim))
        else:
            checks.tensor("kv_indptr", args.kv_indptr, checks.INDICES, (bounds,), device)
    else:
        checks.absent("with a block_table", kv_indptr=args.kv_indptr)
        checks.present("with a block_table", kv_lens=args.kv_lens)
        *slots, kv_heads, _ = checks.tensor("k", k, dtype, ("pages", "page_size", "Hkv", head_dim), device)
        checks.filled("page size of k", slots[1])
        checks.tensor("block_table", args.block_table, checks.INDICES, (bounds - 1, "n"), device)
        checks.tensor("kv_lens", args.kv_lens, checks.INDICES, (bounds - 1,), device)
        if args.kv_starts is not None:
            checks.tensor("kv_starts", args.kv_starts, checks.INDICES, (bounds - 1,), device)
    value_dim = checks.tensor("v", args.v, dtype, (*slots, kv_heads, "Dv"), device)[-1]
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"q: expected a multiple of k's {kv_heads} heads, got {heads}")
    for name, width in (("q", head_dim), ("v", value_dim)):
        if width % 16 or not 0 < width <= MAX_HEAD_DIM:
            raise ValueError(f"{name}: expected a head size of 16, 32, ... {MAX_HEAD_DIM}, got {width}")

    checks.flag("causal", args.causal)
    checks.flag("return_lse", args.return_lse)
    if args.sm_scale is not None:
        checks.number("sm_scale", args.sm_scale)
    if args.window_left is not None:
        checks.integer("window_left", args.window_left, 0, hint="; None turns the window off")
    if args.softcap is not None:
        softcap = checks.number("softcap", args.softcap)
        if not 0 < softcap <= MAX_SOFTCAP:
            raise ValueError(
                f"softcap: expected a positive number up to {MAX_SOFTCAP:.0e}, got {softcap}; "
                "None turns the cap off"
            )
    if args.sinks is not None:
        checks.tensor("sinks", args.sinks, checks.FLOATS, (heads,), device)
    checks.output(args.out, (tokens, heads, value_dim), q)
    checks.lse_base(args.lse_base)


@_OP.fill
def _fill(backend: ModuleType, args: Arguments, outputs: list[Tensor]) -> Repeat | None:
    shares_indptr = args.kv_indptr is None and args.block_table is None
    repeat = backend.ragged_prefill(
        args.q,
        args.k,
        args.v,
        args.qo_indptr,
        args.qo_indptr if shares_indptr else args.kv_indptr,
        args.block_table,
        args.kv_lens,
        args.kv_starts,
        args.sinks,
        args.causal,
        1 / math.sqrt(args.q.shape[-1]) if args.sm_scale is None else args.sm_scale,
        args.window_left,
        args.softcap,
        checks.lse_scale(args.lse_base),
        outputs[0],
        outputs[1] if args.return_lse else None,
    )
    if repeat is None or not shares_indptr:
        return repeat
    return lambda q, k, v, qo_indptr, _, *others: repeat(q, k, v, qo_indptr, qo_indptr, *others)
