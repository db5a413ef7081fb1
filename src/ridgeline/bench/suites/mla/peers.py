"""Other ways to compute the mla suite. Each call returns the output and an lse."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ....measure.timer import Call, Unsupported
from ...contract import Inputs, Peer
from ...draw import page_counts
from ...peer_tools import (
    FLASHINFER_BACKENDS,
    compiled,
    flashinfer,
    flashinfer_wrapper,
    in_each_dtype,
    varying,
)
from .cases import MlaCase

TOKEN_CHUNK = 1024
MAX_PADDING = 16
TYPICAL_LENGTH = 1024


def peers(case: MlaCase, device: torch.device) -> dict[str, Peer]:
    if device.type == "cuda":
        found = {f"flashinfer-{name}": partial(flashinfer_mla, case, name) for name in FLASHINFER_BACKENDS}
        return {**found, "compiled": partial(compiled_batch, case)}
    loop = partial(per_request, case)
    chunked = in_each_dtype("chunked", loop, case.dtype, chunk=TOKEN_CHUNK)
    return {
        **in_each_dtype("gather", loop, case.dtype, chunk=max(case.lengths)),
        **(chunked if max(case.lengths) > TOKEN_CHUNK else {}),
        **(in_each_dtype("padded", partial(padded_batch, case), case.dtype) if len(case.lengths) > 1 else {}),
    }


def _slots(case: MlaCase, inputs: Inputs) -> list[Tensor]:
    """Each request's rows in the flattened cache."""
    pages = inputs["kv_indices"].long()
    slots = pages[:, None] * case.page_size + torch.arange(case.page_size, device=pages.device)
    requests = slots.split(page_counts(case.lengths, case.page_size))
    return [rows.flatten()[:length] for rows, length in zip(requests, case.lengths, strict=True)]


def _operands(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return (
        inputs["q_nope"],
        inputs["q_pe"],
        inputs["ckv_cache"].flatten(0, 1),
        inputs["kpe_cache"].flatten(0, 1),
    )


def _normalize(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Softmax and lse for the price of one exponential each."""
    weights = logits.softmax(-1, dtype=torch.float32)
    return weights.to(logits.dtype), logits.amax(-1) - weights.amax(-1).log()


def per_request(case: MlaCase, inputs: Inputs, compute: torch.dtype, chunk: int) -> Call:
    """A gather and two products for each request, `chunk` tokens at a time."""
    q_nope, q_pe, ckv_cache, kpe_cache = _operands(inputs)
    requests = [slots.split(chunk) for slots in _slots(case, inputs)]

    def attend(nope: Tensor, rope: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        ckv, kpe = ckv_cache.index_select(0, slots).to(compute), kpe_cache.index_select(0, slots).to(compute)
        weights, lse = _normalize((rope @ kpe.T).addmm_(nope, ckv.T, beta=case.sm_scale, alpha=case.sm_scale))
        return weights @ ckv, lse

    def request(nope: Tensor, rope: Tensor, chunks: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        if len(chunks) == 1:
            return attend(nope, rope, chunks[0])
        outs, lses = zip(*(attend(nope, rope, slots) for slots in chunks), strict=True)
        shares, lse = _normalize(torch.stack(lses, 1))
        return (shares.to(compute)[:, None] @ torch.stack(outs, 1))[:, 0], lse

    def call() -> tuple[Tensor, Tensor]:
        outs, lses = zip(*map(request, q_nope.to(compute), q_pe.to(compute), requests), strict=True)
        return torch.stack(outs).to(case.dtype), torch.stack(lses)

    return call


def _padded_slots(case: MlaCase, inputs: Inputs) -> Tensor:
    """`[batch, length]`, with -1 as padding. A multiple of 8 keeps the products' operands aligned."""
    if len(case.lengths) * max(case.lengths) > MAX_PADDING * sum(case.lengths):
        raise Unsupported(f"padding would multiply the work by over {MAX_PADDING}")
    slots = pad_sequence(_slots(case, inputs), batch_first=True, padding_value=-1)
    return torch.nn.functional.pad(slots, (0, -slots.shape[1] % 8), value=-1)


def _attend_padded(
    q_nope: Tensor, q_pe: Tensor, ckv_cache: Tensor, kpe_cache: Tensor, slots: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    rows = slots.clamp(min=0)
    ckv, kpe = (torch.embedding(cache, rows).to(q_nope.dtype) for cache in (ckv_cache, kpe_cache))
    logits = torch.baddbmm(q_pe @ kpe.mT, q_nope, ckv.mT, beta=scale, alpha=scale)
    weights, lse = _normalize(logits.masked_fill(slots[:, None] < 0, -torch.inf))
    return (weights @ ckv).to(ckv_cache.dtype), lse


def padded_batch(case: MlaCase, inputs: Inputs, compute: torch.dtype) -> Call:
    q_nope, q_pe, ckv, kpe = _operands(inputs)
    slots = _padded_slots(case, inputs)
    return lambda: _attend_padded(q_nope.to(compute), q_pe.to(compute), ckv, kpe, slots, case.sm_scale)


def compiled_batch(case: MlaCase, inputs: Inputs) -> Call:
    q_nope, q_pe, ckv, kpe = _operands(inputs)
    slots = _padded_slots(case, inputs)
    attend = partial(compiled(_attend_padded), varying(q_nope, 0), varying(q_pe, 0), ckv, kpe)
    # The compiler chooses its tiles for the first size that it sees, which must not be a tiny one.
    attend(varying(slots.new_zeros(len(slots), TYPICAL_LENGTH), 0, 1), case.sm_scale)
    return partial(attend, varying(slots, 0, 1), case.sm_scale)


def flashinfer_mla(case: MlaCase, backend: str, inputs: Inputs) -> Call:
    q_nope, indptr = inputs["q_nope"], inputs["kv_indptr"]
    wrapper = flashinfer_wrapper(flashinfer("flashinfer.mla").BatchMLAPagedAttentionWrapper, backend, q_nope)
    wrapper.plan(
        qo_indptr=indptr.new_tensor(range(len(indptr))),
        kv_indptr=indptr,
        kv_indices=inputs["kv_indices"],
        kv_len_arr=indptr.new_tensor(case.lengths),
        num_heads=case.heads,
        head_dim_ckv=case.latent_dim,
        head_dim_kpe=case.rope_dim,
        page_size=case.page_size,
        causal=False,
        sm_scale=case.sm_scale,
        q_data_type=case.dtype,
        kv_data_type=case.dtype,
    )
    return partial(
        wrapper.run, q_nope, inputs["q_pe"], inputs["ckv_cache"], inputs["kpe_cache"], return_lse=True
    )
