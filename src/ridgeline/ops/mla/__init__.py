"""Multi-head latent attention over a paged cache, for decoding."""

from types import ModuleType
from typing import Any, Literal, overload

import torch
from torch import Tensor

from .. import checks
from ..dispatch import Op, Options, Repeat

MAX_HEADS = 128
LATENT_WIDTHS = (128, 256, 512)
ROPE_WIDTHS = (16, 32, 64)


@overload
def mla_decode(
    q_nope: Tensor, q_pe: Tensor, ckv_cache: Tensor, kpe_cache: Tensor,
    kv_indptr: Tensor | None = None, kv_indices: Tensor | None = None,
    *, sm_scale: float, return_lse: Literal[False] = False, **options: Any,
) -> Tensor: ...  # fmt: skip
@overload
def mla_decode(
    q_nope: Tensor, q_pe: Tensor, ckv_cache: Tensor, kpe_cache: Tensor,
    kv_indptr: Tensor | None = None, kv_indices: Tensor | None = None,
    *, sm_scale: float, return_lse: Literal[True], **options: Any,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def mla_decode(  # type: ignore[misc]
    q_nope: Tensor,
    q_pe: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indptr: Tensor | None = None,
    kv_indices: Tensor | None = None,
    *,
    sm_scale: float,
    kv_lens: Tensor | None = None,
    block_table: Tensor | None = None,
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
    tensors = (q_nope, q_pe, ckv_cache, kpe_cache, kv_indptr, kv_indices, block_table, kv_lens)
    outputs = _OP(tensors, (sm_scale, lse_base, return_lse), out)
    return (outputs[0], outputs[1]) if return_lse else outputs[0]


def _check(
    q_nope: Tensor, q_pe: Tensor, ckv_cache: Tensor, kpe_cache: Tensor,
    kv_indptr: Tensor | None, kv_indices: Tensor | None, block_table: Tensor | None, kv_lens: Tensor | None,
    sm_scale: float, lse_base: float, return_lse: bool, out: Tensor | None = None,
) -> Options:  # fmt: skip
    shape = checks.tensor("q_nope", q_nope, checks.FLOATS, None)
    if len(shape) not in (3, 4):
        raise ValueError(f"q_nope: expected shape [B, H, latent] or [B, n, H, latent], got {list(shape)}")
    device, dtype, batch = q_nope.device, (q_nope.dtype,), shape[0]
    rope = checks.tensor("q_pe", q_pe, dtype, (*shape[:-1], "rope"), device)[-1]
    checks.integer("heads of q_nope", shape[-2], 1, MAX_HEADS)
    checks.choice("width of q_nope", shape[-1], LATENT_WIDTHS)
    checks.choice("width of q_pe", rope, ROPE_WIDTHS)
    pages, page_size, _ = checks.tensor(
        "ckv_cache", ckv_cache, dtype, ("pages", "page_size", shape[-1]), device
    )
    checks.tensor("kpe_cache", kpe_cache, dtype, (pages, page_size, rope), device)
    checks.filled("page size of ckv_cache", page_size)

    if block_table is None:
        checks.present("without a block_table", kv_indptr=kv_indptr, kv_indices=kv_indices)
        checks.tensor("kv_indptr", kv_indptr, checks.INDICES, (batch + 1,), device)
        checks.tensor("kv_indices", kv_indices, checks.INDICES, ("n",), device)
    else:
        checks.absent("with a block_table", kv_indptr=kv_indptr, kv_indices=kv_indices)
        checks.tensor("block_table", block_table, checks.INDICES, (batch, "n"), device)
    if kv_lens is not None:
        checks.tensor("kv_lens", kv_lens, checks.INDICES, (batch,), device)
    elif block_table is not None or page_size > 1:
        checks.present("with a block_table or a page size over 1", kv_lens=kv_lens)
    checks.flag("return_lse", return_lse)
    checks.output(out, shape, q_nope)
    return checks.number("sm_scale", sm_scale), checks.lse_base(lse_base), return_lse


def _allocate(q_nope: Tensor, *others: Any, out: Tensor | None = None) -> list[Tensor]:
    *rows, width = q_nope.shape  # plain ints are parsed faster than a torch.Size
    if out is None:
        out = q_nope.new_empty(*rows, width)
    return [out, q_nope.new_empty(*rows, dtype=torch.float32)] if others[-1] else [out]


def _fill(backend: ModuleType, outputs: list[Tensor], *arguments: Any) -> Repeat | None:
    *inputs, lse_base, return_lse = arguments
    lse = outputs[1] if return_lse else None
    return backend.mla_decode(*inputs, checks.lse_scale(lse_base), outputs[0], lse)


_OP = Op(
    "mla_decode(Tensor q_nope, Tensor q_pe, Tensor ckv_cache, Tensor kpe_cache, Tensor? kv_indptr, "
    "Tensor? kv_indices, Tensor? block_table, Tensor? kv_lens, float sm_scale, float lse_base, "
    "bool return_lse)",
    __name__,
    _check,
    _allocate,
    _fill,
)
