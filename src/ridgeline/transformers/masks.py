"""Turns Transformers' description of a mask into a `Layout`, once per forward pass."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, prepare_padding_mask, sdpa_mask
from transformers.utils.import_utils import is_tracing

from .layout import Layout, additive, between, from_keys, from_spans, whole_rows

# Elements of a mask that are held at once while it is examined.
CHUNK = 1 << 24
# Transformers' makers of mask functions that leave each query one unbroken span of a causal mask.
NARROWING = frozenset(
    (
        "and_masks",
        "causal_mask_function",
        "chunked_overlay",
        "packed_sequence_mask_function",
        "remap_positions_for_packed_sequence",
        "sliding_window_overlay",
    )
)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | Layout | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Layout | Tensor | None:
    """The `AttentionMaskInterface` function. A mask that no layout can express comes back dense."""
    if isinstance(attention_mask, Layout):
        return attention_mask
    dense: Any = partial(
        sdpa_mask,
        batch_size=batch_size,
        kv_length=kv_length,
        kv_offset=kv_offset,
        mask_function=mask_function,
        use_vmap=options.get("use_vmap", False),
        allow_is_causal_skip=False,
        device=device,
    )
    window = options.get("local_size")
    window_left = None if window is None else window - 1
    first = q_offset - kv_offset  # the first query's own key
    is_plain = mask_function is causal_mask_function or _is_sliding_window(options)
    if is_plain and attention_mask is None:
        return whole_rows(batch_size, q_length, kv_length, first + q_length, window_left, True, device)

    # What remains depends on the masks' contents, which a tracer can't read.
    if not is_tracing(attention_mask):
        ends = (torch.arange(1, q_length + 1, device=device) + first).expand(batch_size, -1)
        earliest = torch.zeros_like(ends) if window is None else (ends - window).clamp(min=0)
        starts: Tensor | None
        if is_plain:
            starts = earliest
        elif q_length > 1 and not options.get("use_vmap") and _is_narrowed_causal(mask_function):
            starts = _bisect_starts(mask_function, earliest, ends, kv_offset, kv_length)
        else:
            starts = _find_starts(dense, q_offset, earliest, ends, kv_length)
        if starts is not None:
            if attention_mask is None:
                return from_spans(starts, ends, window_left, kv_length)
            padding: Any = prepare_padding_mask(attention_mask, kv_length, kv_offset)
            if layout := _without_padding(starts, ends, padding[:, kv_offset:][:, :kv_length], window_left):
                return layout
    mask = dense(
        q_length=q_length,
        q_offset=q_offset,
        attention_mask=attention_mask,
        local_size=window,
        allow_is_bidirectional_skip=options.get("allow_is_bidirectional_skip", False),
    )
    if mask is None:
        return None
    return from_keys(mask[:, 0, 0], mask[:, 0].sum(-1)) if q_length == 1 else additive(mask, dtype)


def _is_sliding_window(options: dict[str, Any]) -> bool:
    """Transformers allows the skip only for a causal mask with nothing on it but a window or chunks."""
    return (
        options.get("allow_is_causal_skip", False)
        and options.get("local_size") is not None
        and options["local_size"] == getattr(options.get("config"), "sliding_window", None)
        and options["local_size"] != getattr(options["config"], "attention_chunk_size", None)
    )


def _is_narrowed_causal(mask_function: Callable[..., Any]) -> bool:
    makers = set(_makers(mask_function))
    return "causal_mask_function" in makers and makers <= NARROWING


def _makers(function: Callable[..., Any]) -> Iterator[str | None]:
    """Names each part of a mask function. A part that isn't Transformers' own is None."""
    if not inspect.isfunction(function) or function.__module__ != causal_mask_function.__module__:
        yield None
        return
    yield function.__qualname__.partition(".")[0]
    for cell in function.__closure__ or ():
        held = cell.cell_contents
        for part in filter(callable, held if isinstance(held, tuple | list) else (held,)):
            yield from _makers(part)


def _bisect_starts(
    mask_function: Callable[..., Tensor], earliest: Tensor, ends: Tensor, kv_offset: int, kv_length: int
) -> Tensor:
    """Returns each query's first key without building the mask, which is quadratic in a packed row."""
    rows = torch.arange(len(ends), device=ends.device)[:, None]
    queries = ends - 1 + kv_offset
    low, high = earliest + kv_offset, queries
    for _ in range(kv_length.bit_length()):
        middle = (low + high) // 2
        is_seen = mask_function(rows, 0, queries, middle)
        low, high = torch.where(is_seen, low, middle + 1), torch.where(is_seen, middle, high)
    return high - kv_offset


def _find_starts(
    dense: Callable[..., Tensor], q_offset: int | Tensor, earliest: Tensor, ends: Tensor, kv_length: int
) -> Tensor | None:
    """Returns each query's first key, if every query sees just the keys from there up to its own."""
    batch, q_length = ends.shape
    step = max(1, CHUNK // (batch * kv_length))
    starts = torch.empty_like(earliest)
    for first in range(0, q_length, step):
        queries = slice(first, first + step)
        mask = dense(q_length=min(step, q_length - first), q_offset=q_offset + first)[:, 0]
        starts[:, queries] = (ends[:, queries] - mask.sum(-1, dtype=torch.int32)).maximum(
            earliest[:, queries]
        )
        if not torch.equal(mask, between(starts[:, queries].int(), ends[:, queries].int(), kv_length)):
            return None
    return starts


def _without_padding(
    starts: Tensor, ends: Tensor, is_token: Tensor, window_left: int | None
) -> Layout | None:
    """Narrows the spans to each row's tokens. Only spans from the first key on can skip gaps."""
    kv_length = is_token.shape[-1]
    ends = ends.clamp(max=kv_length)
    start = is_token.byte().argmax(-1, keepdim=True)
    end = start + is_token.sum(-1, keepdim=True)
    if torch.equal(is_token, between(start[:, 0], end[:, 0], kv_length)):
        return from_spans(starts.maximum(start), ends.minimum(end), window_left, kv_length)
    return None if starts.any() else from_keys(is_token, is_token.cumsum(-1).gather(1, ends - 1))
