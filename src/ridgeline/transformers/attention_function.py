"""The attention function that Transformers calls in every layer."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ..ops import mla_decode, ragged_prefill
from ..ops.checks import FLOATS
from ..ops.dispatch import BACKENDS
from ..ops.prefill import HEAD_DIMS
from .layout import Layout, additive, keep_apart, whole_rows
from .overlay import Overlay
from .patches import is_intercepted

NAME = "ridgeline"
# Room for a run of guessed tokens. A GPU compiles `mla_decode` anew for each number of queries.
MAX_LATENT_QUERIES = 32

# Tensors that reach the attention function only because a model passes all its keywords down.
BYSTANDERS = frozenset(
    (
        "cache_position",
        "cu_seq_lens_k",
        "cu_seq_lens_q",
        "labels",
        "length",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "mm_token_type_ids",
        "num_items_in_batch",
        "offset_mapping",
        "position_ids",
        "seq_idx",
        "shift_labels",
        "special_tokens_mask",
        "token_type_ids",
    )
)


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Layout | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """The `AttentionInterface` function: `[B, heads, length, ·]` in, `[B, length, heads, ·]` out.

    Under an overlay that `is_latent`, key and value are DeepSeek's cache: the latents and the rotary keys.
    """
    is_latent = False
    if isinstance(module, Overlay):
        module, is_latent = module.underlying, module.is_latent
    for name, option in options.items():
        if name not in BYSTANDERS and isinstance(option, Tensor):
            raise ValueError(
                f"{name}: Ridgeline's attention can't apply this; use another attn_implementation"
            )
    mask = _complete_mask(module, query, key, attention_mask, options)
    device, wants_weights = query.device.type, options.get("output_attentions", False)
    fits = (
        isinstance(mask, Layout)
        and not (dropout or wants_weights or is_training(module) or is_intercepted())
        and query.dtype in FLOATS
        and device in BACKENDS
    )
    if is_latent:
        if fits and isinstance(mask, Layout) and _is_decoding(mask):
            return _attend_to_latents(module, query, key, value, mask), None
        key, value = module.expand_kv(key, value)
    (batch, heads, q_length, head_dim), value_dim = query.shape, value.shape[-1]
    if fits and isinstance(mask, Layout) and head_dim in HEAD_DIMS and value_dim in HEAD_DIMS:
        if torch.is_autocast_enabled(device):
            query, key, value = (t.to(torch.get_autocast_dtype(device)) for t in (query, key, value))
        out = _attend_to_keys(query, key, value, mask, sm_scale=scaling, softcap=softcap, sinks=s_aux)
        return out.view(batch, q_length, heads, value_dim), None

    sdpa = partial(sdpa_attention_forward, module, query, key, value, dropout=dropout, scaling=scaling)
    suits_sdpa = softcap is None and s_aux is None and not wants_weights
    if suits_sdpa and isinstance(mask, Layout) and mask.needs_no_mask():
        return sdpa(None, is_causal=mask.causal)
    dense = mask.to_dense() if isinstance(mask, Layout) else mask
    if suits_sdpa:
        return sdpa(dense)
    if dense.dtype == torch.bool:
        dense = additive(dense, query.dtype)
    arguments = {"dropout": dropout, "scaling": scaling, "softcap": softcap, "s_aux": s_aux}
    return _eager_attention(module)(module, query, key, value, dense, **arguments)


def is_training(module: torch.nn.Module) -> bool:
    """The ops have no backward, so a module in training keeps to its own code."""
    return module.training and torch.is_grad_enabled()


def _complete_mask(
    module: Any, query: Tensor, key: Tensor, mask: Layout | Tensor | None, options: dict[str, Any]
) -> Layout | Tensor:
    """Spells out what a missing mask means, and adds flash-attention's boundaries of packed sequences."""
    batch, _, q_length, _ = query.shape
    kv_length, device = key.shape[2], query.device
    if mask is None:
        causal = options.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        window = options.get("sliding_window") if causal else None
        window_left = None if window is None else window - 1
        # As in `sdpa`, whose masks are None for a prompt at the start of a longer static cache.
        end = q_length if causal and 1 < q_length < kv_length else kv_length
        mask = whole_rows(batch, q_length, kv_length, end, window_left, bool(causal), device)
    if isinstance(mask, Layout):
        # The mask is sized by one layer's cache. Another's differs once a cache is cut or a layer removed.
        if mask.kv_length != kv_length and mask.keeps_every_key():
            sizes = mask.batch, mask.q_length, kv_length, kv_length
            mask = whole_rows(*sizes, mask.window_left, mask.causal, device)
        if mask.kv_length != kv_length and mask.kv_length != 1:
            raise ValueError(
                f"attention_mask: expected a mask for {kv_length} keys, got one for {mask.kv_length}"
            )
        if mask.ends.device != device:
            mask = mask.to(device)
        if (
            mask.batch != batch
            or mask.q_length != q_length
            or mask.kv_length != kv_length
            or key.shape[0] != batch
        ):
            mask = mask.to_dense()  # the model counts on broadcasting
    if (bounds := options.get("cu_seq_lens_q")) is None:
        return mask
    if batch != 1 or q_length != kv_length:
        raise ValueError(
            f"cu_seq_lens_q: expected one row of packed sequences and no earlier keys, got {batch} rows "
            f"of {q_length} queries and {kv_length} keys"
        )
    return keep_apart(mask, bounds.to(device, torch.int32))


def _attend_to_keys(query: Tensor, key: Tensor, value: Tensor, mask: Layout, **options: Any) -> Tensor:
    queries, row_stride = query.transpose(1, 2).flatten(0, 1), key.shape[1] * mask.kv_length
    if mask.slots is None:
        key, value = key.transpose(1, 2), value.transpose(1, 2)
    else:
        key, value = _as_token_pages(key), _as_token_pages(value)
    results = [
        ragged_prefill(
            queries,
            key,
            value,
            part.qo_indptr,
            block_table=part.rows if part.slots is None else part.token_pages(row_stride)[0],
            kv_starts=part.starts,
            kv_lens=part.ends,
            causal=part.causal,
            window_left=part.window_left,
            **options,
        )
        for part in mask.parts or (mask,)
    ]
    return sum(results[1:], results[0])


def _as_token_pages(cache: Tensor) -> Tensor:
    """Views `[B, heads, length, D]` as pages of one token. Row b's begin at page `b · heads · length`."""
    batch, heads, length, width = cache.shape
    pages = ((batch - 1) * heads + 1) * length
    return cache.contiguous().as_strided((pages, 1, heads, width), (width, width, length * width, 1))


def _is_decoding(mask: Layout) -> bool:
    """Whether each row is one request with so few queries that expanding its keys would cost the most."""
    if mask.ends.shape[0] != mask.batch:
        return False
    return mask.q_length == 1 or (
        mask.causal
        and mask.window_left is None
        and statically_known_true(mask.q_length <= MAX_LATENT_QUERIES)  # a tracer's lengths stay free
        and statically_known_true(4 * mask.q_length <= mask.kv_length)
    )


def _attend_to_latents(
    module: Any, query: Tensor, latents: Tensor, rotary_keys: Tensor, mask: Layout
) -> Tensor:
    """Decodes with the up-projection applied to the queries and their results, rather than to every key."""
    weight = module.kv_b_proj.weight.unflatten(0, (query.shape[1], -1))
    key_weight, value_weight = weight.split((module.qk_nope_head_dim, module.v_head_dim), 1)
    q_nope, q_pe = query.transpose(1, 2).split((module.qk_nope_head_dim, module.qk_rope_head_dim), -1)
    block_table, kv_lens = mask.token_pages(mask.kv_length)  # so that a request can skip its padding
    absorbed = torch.bmm(q_nope.flatten(0, 1).transpose(0, 1), key_weight)
    out = mla_decode(
        absorbed.transpose(0, 1).unflatten(0, q_pe.shape[:2]),
        q_pe,
        latents.reshape(-1, 1, latents.shape[-1]),
        rotary_keys.reshape(-1, 1, rotary_keys.shape[-1]),
        block_table=block_table,
        kv_lens=kv_lens,
        sm_scale=module.scaling,
    )
    # With the weight transposed and second, a CPU takes four times as long in bf16.
    values = torch.bmm(value_weight, out.flatten(0, 1).permute(1, 2, 0))
    return values.permute(2, 0, 1).unflatten(0, out.shape[:2])


def _eager_attention(module: torch.nn.Module) -> Any:
    """Transformers defines each model's plain attention beside its layers."""
    for kind in type(module).__mro__:
        if function := getattr(sys.modules[kind.__module__], "eager_attention_forward", None):
            return function
    raise ValueError(f'{type(module).__name__} needs attn_implementation="eager" for this call')
