"""Multi-head latent attention over a paged cache, for decoding."""

from types import ModuleType
from typing import Any, Literal, overload

import torch
from torch import Tensor

from .. import checks
from ..declaration import Arguments
from ..dispatch import Op, Repeat

__all__ = ["mla_decode"]

MAX_HEADS = 128
LATENT_WIDTHS = (128, 256, 512)
ROPE_WIDTHS = (16, 32, 64)

_OP = Op()


@overload
def mla_decode(*tensors: Tensor | None, return_lse: Literal[False] = False, **options: Any) -> Tensor: ...
@overload
def mla_decode(
    *tensors: Tensor | None, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@_OP.declare  # type: ignore[misc]
def mla_decode(
    q_nope: Tensor,
    q_pe: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indptr: Tensor | None = None,
    kv_indices: Tensor | None = None,
    *,
    sm_scale: float,
    block_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    return_lse: bool = False,
    lse_base: float = 2,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes `softmax(sm_scale · (q_nope·ckvᵀ + q_pe·kpeᵀ)) · ckv` over each request's tokens.

    Args:
        q_nope: `[B, H, latent]`, or `[B, n, H, latent]` for a request's last n tokens, causally masked.
        q_pe: like q_nope, with a last axis of rope.
        ckv_cache: `[pages, page_size, latent]`.
        kpe_cache: `[pages, page_size, rope]`.
        kv_indptr: `[B + 1]`. Request b owns pages `kv_indices[kv_indptr[b]:kv_indptr[b + 1]]`.
        kv_indices: page ids.
        sm_scale: has no default, because DeepSeek's can't be derived from the shapes.
        kv_lens: `[B]` token counts. Required with a block table or a page size over 1.
        block_table: `[B, n]` page ids, instead of `kv_indptr` and `kv_indices`.
        return_lse: also return the fp32 log of each row's summed exponentials.
        lse_base: 2 or `math.e`.
        out: shaped like q_nope, to be overwritten and returned.
    """
    *rows, width = q_nope.shape  # plain ints are parsed faster than a torch.Size
    if out is None:
        out = q_nope.new_empty(*rows, width)
    return (out, q_nope.new_empty(*rows, dtype=torch.float32)) if return_lse else out


@_OP.check
def _check(args: Arguments) -> None:
    shape = checks.tensor("q_nope", args.q_nope, checks.FLOATS, None)
    if len(shape) not in (3, 4):
        raise ValueError(f"q_nope: expected shape [B, H, latent] or [B, n, H, latent], got {list(shape)}")
    device, dtype, batch = args.q_nope.device, (args.q_nope.dtype,), shape[0]
    rope = checks.tensor("q_pe", args.q_pe, dtype, (*shape[:-1], "rope"), device)[-1]
    checks.integer("heads of q_nope", shape[-2], 1, MAX_HEADS)
    checks.choice("width of q_nope", shape[-1], LATENT_WIDTHS)
    checks.choice("width of q_pe", rope, ROPE_WIDTHS)
    pages, page_size, _ = checks.tensor(
        "ckv_cache", args.ckv_cache, dtype, ("pages", "page_size", shape[-1]), device
    )
    checks.tensor("kpe_cache", args.kpe_cache, dtype, (pages, page_size, rope), device)
    checks.filled("page size of ckv_cache", page_size)

    if args.block_table is None:
        checks.present("without a block_table", kv_indptr=args.kv_indptr, kv_indices=args.kv_indices)
        checks.tensor("kv_indptr", args.kv_indptr, checks.INDICES, (batch + 1,), device)
        checks.tensor("kv_indices", args.kv_indices, checks.INDICES, ("n",), device)
    else:
        checks.absent("with a block_table", kv_indptr=args.kv_indptr, kv_indices=args.kv_indices)
        checks.tensor("block_table", args.block_table, checks.INDICES, (batch, "n"), device)
    if args.kv_lens is not None:
        checks.tensor("kv_lens", args.kv_lens, checks.INDICES, (batch,), device)
    elif args.block_table is not None or page_size > 1:
        checks.present("with a block_table or a page size over 1", kv_lens=args.kv_lens)
    checks.flag("return_lse", args.return_lse)
    checks.output(args.out, shape, args.q_nope)
    checks.number("sm_scale", args.sm_scale)
    checks.lse_base(args.lse_base)


@_OP.fill
def _fill(backend: ModuleType, args: Arguments, outputs: list[Tensor]) -> Repeat | None:
    return backend.mla_decode(
        args.q_nope,
        args.q_pe,
        args.ckv_cache,
        args.kpe_cache,
        args.kv_indptr,
        args.kv_indices,
        args.block_table,
        args.kv_lens,
        args.sm_scale,
        checks.lse_scale(args.lse_base),
        outputs[0],
        outputs[1] if args.return_lse else None,
    )
