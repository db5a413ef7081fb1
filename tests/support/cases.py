"""Builds calls on random CPU inputs, with pages shuffled and NaN wherever an op must not look.

Tests keep to the default sizes where they can, since each new one costs a GPU another compilation.
"""

import itertools
import math

import torch

from ridgeline import reference
from ridgeline.bench.draw import Draw

from .calls import Call

BF16, FP16, FP32 = DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def short_name(value):
    """A test id: `bfloat16` for a dtype, pytest's own choice for anything else."""
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else None


def randn(*shape, dtype=BF16, std=1.0):
    return Draw("cpu", dtype).normal(*shape, std=std)


def indptr(lengths, dtype=torch.int32, start=0):
    return torch.tensor(list(itertools.accumulate(lengths, initial=start)), dtype=dtype)


def _shuffled_table(ends, page_size, starts):
    """A block table that leaves page 0 unused and holds -1 past each length, and the slots in use."""
    counts = [math.ceil(end / page_size) for end in ends]
    table = torch.full((len(ends), max(counts, default=0) + 1), -1)
    used = torch.zeros(sum(counts) + 1, page_size, dtype=torch.bool)
    for row, pages, start, end in zip(
        table, (torch.randperm(sum(counts)) + 1).split(counts), starts, ends, strict=True
    ):
        row[: len(pages)] = pages
        slots = torch.arange(start, end)
        used[row[slots // page_size], slots % page_size] = True
    return table, used


def _cache(used, *shape, dtype):
    cache = randn(*used.shape, *shape, dtype=dtype)
    cache[~used] = math.nan
    return cache


def prefill(
    q_lens,
    kv_lens=None,
    *,
    heads=(4, 2),
    dims=(64, 64),
    dtype=BF16,
    index_dtype=torch.int32,
    page_size=None,
    kv_starts=None,
    **options,
):
    """`kv_lens` counts keys; in a cache they lie after `kv_starts` slots of padding."""
    arguments = {
        "q": randn(sum(q_lens), heads[0], dims[0], dtype=dtype),
        "qo_indptr": indptr(q_lens, index_dtype),
    }
    lengths = q_lens if kv_lens is None else kv_lens
    if page_size is None:
        used = torch.ones(sum(lengths), dtype=torch.bool)
        arguments["kv_indptr"] = None if kv_lens is None else indptr(kv_lens, index_dtype)
    else:
        starts = kv_starts or [0] * len(lengths)
        ends = [start + length for start, length in zip(starts, lengths, strict=True)]
        table, used = _shuffled_table(ends, page_size, starts)
        arguments["block_table"] = table.to(index_dtype)
        arguments["kv_lens"] = torch.tensor(ends, dtype=index_dtype)
        arguments["kv_starts"] = torch.tensor(starts, dtype=index_dtype) if kv_starts else None
    k, v = (_cache(used, heads[1], dim, dtype=dtype) for dim in dims)
    return Call("ragged_prefill", arguments | {"k": k, "v": v, "return_lse": True} | options)


def mla(
    lengths,
    *,
    heads=16,
    widths=(128, 32),
    queries=None,
    page_size=4,
    block_table=False,
    dtype=BF16,
    index_dtype=torch.int32,
    **options,
):
    table, used = _shuffled_table(lengths, page_size, [0] * len(lengths))
    rows = (len(lengths), heads) if queries is None else (len(lengths), queries, heads)
    arguments = {
        "q_nope": randn(*rows, widths[0], dtype=dtype),
        "q_pe": randn(*rows, widths[1], dtype=dtype),
        "ckv_cache": _cache(used, widths[0], dtype=dtype),
        "kpe_cache": _cache(used, widths[1], dtype=dtype),
        "sm_scale": sum(widths) ** -0.5,
        "return_lse": True,
    }
    if block_table:
        arguments["block_table"] = table.to(index_dtype)
    else:
        arguments["kv_indptr"] = indptr((table >= 0).sum(1).tolist(), index_dtype)
        arguments["kv_indices"] = table[table >= 0].to(index_dtype)
    if block_table or page_size > 1:
        arguments["kv_lens"] = torch.tensor(lengths, dtype=index_dtype)
    return Call("mla_decode", arguments | options)


def merge(*rows, width=64, dtype=BF16, **options):
    parts = {f"out_{part}": randn(*rows, width, dtype=dtype) for part in "ab"}
    parts |= {f"lse_{part}": randn(*rows, dtype=FP32, std=3) for part in "ab"}
    return Call("merge_attention", parts | options)


def qkv(*tokens, width=192, heads=(4, 2, 2), head_dim=64, biases="qkv", dtype=BF16):
    arguments = {"x": randn(*tokens, width, dtype=dtype), "head_dim": head_dim}
    for name, count in zip("qkv", heads, strict=True):
        arguments[f"{name}_weight"] = randn(count * head_dim, width, dtype=dtype, std=width**-0.5)
        arguments[f"{name}_bias"] = randn(count * head_dim, dtype=dtype) if name in biases else None
    return Call("qkv_projection", arguments)


def vary_blocks(matrix, block_rows):
    """Give each block its own magnitude, so that a scale from the wrong block shows."""
    rows, columns = matrix.shape
    factors = torch.empty(math.ceil(rows / block_rows), math.ceil(columns / 128)).uniform_(-2, 2).exp2()
    factors = factors[torch.arange(rows) // block_rows][:, torch.arange(columns) // 128]
    return (matrix * factors).to(matrix.dtype)


def fp8(*tokens, norms="qk", prequantized="", weight_dtype=None, **sizes):
    """`norms` and `prequantized` name the projections that have a norm weight and an `Fp8Weight`."""
    arguments = qkv(*tokens, **sizes).arguments
    x = arguments["x"]
    arguments["x"] = vary_blocks(x.view(-1, x.shape[-1]), 1).view(x.shape)
    for name in "qkv":
        weight = vary_blocks(arguments[f"{name}_weight"].to(weight_dtype or x.dtype), 128)
        arguments[f"{name}_weight"] = (
            reference.quantize_fp8_weight(weight) if name in prequantized else weight
        )
    for name in norms:
        arguments[f"{name}_norm_weight"] = 1 + randn(arguments["head_dim"], dtype=x.dtype, std=0.3)
    return Call("fp8_qkv_projection", arguments)


def quantize(rows, columns=192, dtype=BF16):
    return Call("quantize_fp8_weight", {"weight": vary_blocks(randn(rows, columns, dtype=dtype), 128)})


def _rule(experts, bias_dtype, options):
    bias = None if bias_dtype is None else randn(experts, dtype=bias_dtype, std=0.1)
    return {"bias": bias, "top_k": 8, "num_groups": 8, "top_groups": 4, "scale": 2.5} | options


def topk(*tokens, experts=256, dtype=FP32, bias_dtype=FP32, **options):
    logits = randn(*tokens, experts, dtype=dtype)
    return Call("grouped_topk", {"logits": logits} | _rule(experts, bias_dtype, options))


def route(*tokens, width=192, experts=256, dtype=BF16, weight_dtype=None, bias_dtype=FP32, **options):
    x = randn(*tokens, width, dtype=dtype)
    weight = randn(experts, width, dtype=weight_dtype or dtype, std=width**-0.5)
    return Call("route_experts", {"x": x, "weight": weight} | _rule(experts, bias_dtype, options))


def _thirds(tokens):
    return [tokens // 3, tokens // 3, tokens - tokens // 3 * 2]


# A typical call of every op, and of each way to hold keys and weights, for a number of tokens.
SAMPLES = {
    "prefill": lambda n: prefill(_thirds(n), [length + 9 for length in _thirds(n)]),
    "prefill-paged": lambda n: prefill(_thirds(n), [length + 9 for length in _thirds(n)], page_size=16),
    "mla": lambda n: mla([1 + 11 * i % 40 for i in range(min(n, 6 + n // 25))]),  # few: each costs a program
    "merge": lambda n: merge(n, 4),
    "qkv": qkv,
    "fp8": fp8,
    "fp8-prequantized": lambda n: fp8(n, prequantized="qkv"),
    "quantize": quantize,
    "route": route,
    "topk": topk,
}
