"""Other ways to compute the prefill suite. Each call returns a tuple that starts with the output."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ....measure.gpu_timer import Eager
from ....measure.timer import Call, Unsupported
from ...contract import Inputs, Peer
from ...draw import page_counts
from ...peer_tools import FLASHINFER_BACKENDS, flashinfer, flashinfer_wrapper, in_each_dtype, require_half
from .cases import PrefillCase

QUERY_CHUNK = 256
PRODUCT_CHUNK = 96
# With more requests, a launch for each loses to the ragged kernels, and cuDNN builds a plan per length.
GPU_LOOP_REQUESTS = 5


def peers(case: PrefillCase, device: torch.device) -> dict[str, Peer]:
    if device.type == "cpu":
        fused = in_each_dtype("sdpa", partial(sdpa, case), case.dtype)
        return fused | in_each_dtype("products", partial(products, case), case.dtype)
    found: dict[str, Peer] = {"varlen_attn": partial(varlen_attn, case)}
    if len(case.q_lens) <= GPU_LOOP_REQUESTS or case.dtype == torch.float32:
        others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        found["sdpa"] = partial(_sdpa_on, others, case)
        found["cudnn"] = partial(cudnn, case)
    if len(case.q_lens) > 1:
        found["cudnn-ragged"] = partial(cudnn_ragged, case)
    return found | {
        f"flashinfer-{name}": partial(flashinfer_prefill, case, name) for name in FLASHINFER_BACKENDS
    }


def sdpa(case: PrefillCase, inputs: Inputs, compute: torch.dtype) -> Call:
    """`scaled_dot_product_attention` on each request, with masks and page lists made ahead of time."""
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    # The fused kernels want one head size, except cuDNN's and the memory-efficient one.
    if q.is_cpu and case.value_dim < case.head_dim:
        v = F.pad(v, (0, case.head_dim - case.value_dim))
    if q.is_cuda and compute == torch.float32:
        # The only fused fp32 kernel on a GPU has no grouped heads.
        k, v = (t.repeat_interleave(case.q_heads // case.kv_heads, -2) for t in (k, v))
    attend = partial(F.scaled_dot_product_attention, scale=inputs["sm_scale"], enable_gqa=True)
    pieces = list(
        _pieces(case, inputs, compute, max(case.q_lens) if case.window_left is None else QUERY_CHUNK)
    )

    def call() -> tuple[Tensor]:
        outs = []
        for rows, read, mask in pieces:
            keys, values = (read(t).transpose(0, 1)[None].to(compute) for t in (k, v))
            queries = q[rows].to(compute)
            if len(queries) == 1:
                # A KV head's query heads become the rows of one product.
                out = attend(queries.view(1, keys.shape[1], -1, case.head_dim), keys, values)
                out = out.reshape(1, case.q_heads, -1)
            else:
                out = attend(queries.transpose(0, 1)[None], keys, values, mask, is_causal=mask is None)
                out = out[0].transpose(0, 1)
            outs.append(out[..., : case.value_dim].to(q.dtype))
        return (outs[0] if len(outs) == 1 else torch.cat(outs),)

    return call


def products(case: PrefillCase, inputs: Inputs, compute: torch.dtype) -> Call:
    """Two batched products for each chunk of queries. In bf16 they reach oneDNN, which SDPA may not."""
    q, group, pieces = inputs["q"], case.q_heads // case.kv_heads, []
    for rows, read, _ in _pieces(case, inputs, compute, max(case.q_lens)):
        q_len, kv_len, chunks = rows.stop - rows.start, len(read(inputs["k"])), []
        for first in range(0, q_len, PRODUCT_CHUNK):
            count = min(PRODUCT_CHUNK, q_len - first)
            end = kv_len - q_len + first + count
            start = 0 if case.window_left is None else max(end - count - case.window_left, 0)
            mask = _mask(q, count, end - start, case.window_left, compute).repeat_interleave(group, 0)
            chunks.append((slice(rows.start + first, rows.start + first + count), slice(start, end), mask))
        pieces.append((read, chunks))

    def call() -> tuple[Tensor]:
        out = q.new_empty(len(q), case.kv_heads, group, case.value_dim)
        grouped = q.unflatten(1, (case.kv_heads, group)).transpose(0, 1)
        for read, chunks in pieces:
            k, v = (read(inputs[name]).transpose(0, 1).contiguous().to(compute) for name in "kv")
            for rows, keys, mask in chunks:
                queries = grouped[:, rows].flatten(1, 2).to(compute)
                weights = torch.baddbmm(mask, queries, k[:, keys].mT, alpha=inputs["sm_scale"]).softmax(-1)
                out[rows] = (weights @ v[:, keys]).unflatten(1, (-1, group)).transpose(0, 1)
        return (out.flatten(1, 2),)

    return call


def _mask(like: Tensor, q_len: int, kv_len: int, window: int | None, dtype: torch.dtype) -> Tensor:
    visible = like.new_ones(q_len, kv_len, dtype=dtype).tril(kv_len - q_len)
    return (visible if window is None else visible.triu(kv_len - q_len - window)).log()


def _pieces(
    case: PrefillCase, inputs: Inputs, compute: torch.dtype, size: int
) -> Iterator[tuple[slice, Callable[[Tensor], Tensor], Tensor | None]]:
    """For each `size` queries: their rows, how to read their keys, and a mask unless plainly causal."""
    window = case.window_left
    for request, rows, keys in case.chunks(size):
        q_len, kv_len = rows.stop - rows.start, keys.stop - keys.start
        mask = None
        if q_len > 1 and (kv_len > q_len or window is not None):
            mask = _mask(inputs["q"], q_len, kv_len, window, compute)
        if case.page_size is None:
            yield rows, partial(_read_rows, keys), mask
        else:
            first, offset = divmod(keys.start, case.page_size)
            pages = inputs["block_table"][request, first : -(-keys.stop // case.page_size)]
            yield rows, partial(_read_pages, pages, slice(offset, offset + kv_len)), mask


def _read_rows(rows: slice, tensor: Tensor) -> Tensor:
    return tensor[rows]


def _read_pages(pages: Tensor, rows: slice, cache: Tensor) -> Tensor:
    return cache.index_select(0, pages).flatten(0, 1)[rows]


def _sdpa_on(backends: list[SDPBackend], case: PrefillCase, inputs: Inputs) -> Call:
    call = sdpa(case, inputs, case.dtype)

    def restricted() -> tuple[Tensor]:
        with sdpa_kernel(backends):
            return call()

    return restricted


def cudnn(case: PrefillCase, inputs: Inputs) -> Call:
    require_half(inputs["q"])
    if min(case.kv_lens) == 1:
        raise Unsupported("PyTorch doesn't give cuDNN a single key")
    return _sdpa_on([SDPBackend.CUDNN_ATTENTION], case, inputs)


def _ragged_arguments(case: PrefillCase, inputs: Inputs) -> tuple[tuple[Tensor, ...], tuple[object, ...]]:
    require_half(inputs["q"])
    if case.page_size is not None:
        raise Unsupported("has no paging")
    lengths = (inputs["qo_indptr"], inputs["kv_indptr"], max(case.q_lens), max(case.kv_lens))
    return (inputs["q"], inputs["k"], inputs["v"]), lengths


def varlen_attn(case: PrefillCase, inputs: Inputs) -> Call:
    """The kernel behind `varlen_attn`, called directly: the wrapper launches a needless fill after it."""
    qkv, lengths = _ragged_arguments(case, inputs)
    if case.value_dim != case.head_dim:
        raise Unsupported("needs one head size")
    window = (
        {} if case.window_left is None else {"window_size_left": case.window_left, "window_size_right": 0}
    )
    forward = torch.ops.aten._flash_attention_forward.default
    return partial(forward, *qkv, *lengths, 0.0, not window, False, scale=inputs["sm_scale"], **window)


def cudnn_ragged(case: PrefillCase, inputs: Inputs) -> Call:
    qkv, lengths = _ragged_arguments(case, inputs)
    causal = max(case.q_lens) > 1
    if case.window_left is not None or (causal and case.q_lens != case.kv_lens):
        raise Unsupported("has only a top-left causal mask")
    forward = torch.ops.aten._cudnn_attention_forward.default
    # PyTorch may free this plan after each call, and a graph would go on pointing at its kernel.
    return Eager(partial(forward, *qkv, None, *lengths, True, 0.0, causal, False, scale=inputs["sm_scale"]))


def flashinfer_prefill(case: PrefillCase, backend: str, inputs: Inputs) -> Call:
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    options = {
        "num_qo_heads": case.q_heads,
        "num_kv_heads": case.kv_heads,
        "head_dim_qk": case.head_dim,
        "head_dim_vo": case.value_dim,
        "causal": True,
        "sm_scale": inputs["sm_scale"],
        "window_left": -1 if case.window_left is None else case.window_left,
        "q_data_type": q.dtype,
    }
    if case.page_size is None:
        wrapper = flashinfer_wrapper(flashinfer().BatchPrefillWithRaggedKVCacheWrapper, backend, q)
        wrapper.plan(inputs["qo_indptr"], inputs["kv_indptr"], **options)
        return partial(wrapper.run, q, k, v, return_lse=True)

    table, counts = inputs["block_table"], page_counts(case.kv_lens, case.page_size)
    wrapper = flashinfer_wrapper(flashinfer().BatchPrefillWithPagedKVCacheWrapper, backend, q)
    wrapper.plan(
        inputs["qo_indptr"],
        table.new_tensor([0, *accumulate(counts)]),
        torch.cat([row[:count] for row, count in zip(table, counts, strict=True)]),
        (inputs["kv_lens"] - 1) % case.page_size + 1,
        page_size=case.page_size,
        **options,
    )
    return partial(wrapper.run, q, (k, v), return_lse=True)
