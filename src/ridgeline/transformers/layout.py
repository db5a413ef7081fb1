"""An attention mask as the requests of `ragged_prefill`, over a dense cache with one page per batch row."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Layout(NamedTuple):
    """Takes the place of a mask. The batch's queries, flattened, are cut into requests."""

    qo_indptr: Tensor
    rows: Tensor  # [requests, 1], the batch row whose keys a request reads
    starts: Tensor
    ends: Tensor
    window_left: int | None
    causal: bool
    batch: int
    q_length: int
    kv_length: int
    # Where keys have gaps: `[batch, kv_length]`, each row's visible keys first. `ends` counts these.
    slots: Tensor | None = None
    # Two layouts with fewer requests, whose results add up to this one's: see `from_spans`.
    parts: tuple["Layout", ...] = ()

    @property
    def ndim(self) -> int:
        """`generate` may build the mask ahead of the model, which must not take it for a padding mask."""
        return 4

    def to(self, device: torch.device) -> "Layout":
        fields: list[Any] = [field.to(device) if isinstance(field, Tensor) else field for field in self]
        return Layout(*fields)._replace(parts=tuple(part.to(device) for part in self.parts))

    def token_pages(self, row_stride: int) -> tuple[Tensor, Tensor]:
        """A table and lengths over pages of one token, `row_stride` a row. A window needs lone queries."""
        if self.slots is not None:
            return self.rows * row_stride + self.slots[self.rows[:, 0]], self.ends
        window = self.kv_length if self.window_left is None else self.window_left + 1
        starts = self.starts.maximum(self.ends - window)
        slots = torch.arange(self.kv_length, device=starts.device)
        return self.rows * row_stride + starts[:, None] + slots, self.ends - starts

    def keeps_every_key(self) -> bool:
        """Whether no row has padding or packing, so that the layout would suit any number of keys."""
        return len(self.starts) == self.batch and bool((self.ends - self.starts == self.kv_length).all())

    def needs_no_mask(self) -> bool:
        """Whether `causal` says it all, so that `sdpa` can use its fastest kernels."""
        return (
            self.slots is None
            and len(self.starts) == self.batch
            and (not self.causal or self.q_length == self.kv_length)
            and (self.window_left is None or self.window_left >= self.kv_length - 1)
        )

    def to_dense(self) -> Tensor:
        """Returns the boolean mask `[batch, 1, q_length, kv_length]`."""
        queries = torch.arange(self.batch * self.q_length, dtype=torch.int32, device=self.ends.device)
        request = torch.searchsorted(self.qo_indptr, queries, right=True) - 1
        start, end = self.starts[request], self.ends[request]
        position = end - (self.qo_indptr[request + 1] - queries)
        if self.window_left is not None:
            start = start.maximum(position - self.window_left)
        mask = between(start, position + 1 if self.causal else end, self.kv_length)
        mask = mask.view(self.batch, 1, self.q_length, -1)
        if self.slots is None:
            return mask
        return mask.scatter(-1, self.slots[:, None, None].expand_as(mask), mask)


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """The one form of a dense mask that every attention reads rightly: eager code adds it to its scores."""
    return torch.where(mask, mask.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def between(starts: Tensor, ends: Tensor, length: int) -> Tensor:
    """Adds an axis of keys, true from each start up to its end."""
    keys = torch.arange(length, dtype=torch.int32, device=starts.device)
    return (keys >= starts[..., None]) & (keys < ends[..., None])


def whole_rows(
    batch: int,
    q_length: int,
    kv_length: int,
    end: int | Tensor,
    window_left: int | None,
    causal: bool,
    device: torch.device | str,
) -> Layout:
    """One request per row, over its first `end` keys. Reads nothing on the host, so it can be traced."""
    counter = torch.arange(batch + 1, dtype=torch.int32, device=device)
    starts = counter.new_zeros(batch)
    requests = counter * q_length, counter[:-1, None], starts, starts + end
    return Layout(*requests, window_left, causal, batch, q_length, kv_length)


def keep_apart(mask: Layout | Tensor, bounds: Tensor) -> Layout | Tensor:
    """Also keeps apart the sequences that begin at `bounds`, in a single row with no earlier keys."""
    if isinstance(mask, Layout) and mask.slots is None:
        bounds = torch.cat([mask.qo_indptr[:1], bounds])
        qo_indptr = torch.cat([mask.qo_indptr, bounds]).sort().values  # a repeat makes an empty request
        firsts = qo_indptr[:-1]
        request = torch.searchsorted(mask.qo_indptr[:-1], firsts, right=True) - 1
        ends = (mask.ends[request] - mask.qo_indptr[request + 1] + qo_indptr[1:]).clamp(min=0)
        starts = mask.starts[request].maximum(bounds[torch.searchsorted(bounds, firsts, right=True) - 1])
        rows = firsts.new_zeros(len(firsts), 1)
        return mask._replace(qo_indptr=qo_indptr, rows=rows, starts=starts.minimum(ends), ends=ends, parts=())
    dense = mask.to_dense() if isinstance(mask, Layout) else mask
    sequence = torch.searchsorted(bounds, torch.arange(dense.shape[-1], device=bounds.device), right=True)
    hidden = False if dense.dtype == torch.bool else torch.finfo(dense.dtype).min
    return dense.masked_fill(sequence[:, None] != sequence, hidden)


def from_keys(is_visible: Tensor, counts: Tensor) -> Layout:
    """Query (b, i) sees the first `counts[b, i]` of the keys that `is_visible [batch, kv_length]` marks."""
    slots = is_visible.byte().argsort(dim=-1, descending=True, stable=True)
    return from_spans(torch.zeros_like(counts), counts, None, is_visible.shape[-1], slots)


def from_spans(
    starts: Tensor, ends: Tensor, window_left: int | None, kv_length: int, slots: Tensor | None = None
) -> Layout:
    """Query (b, i) sees the keys from `starts[b, i]` up to `ends[b, i]`, which must fit in the window."""
    layout = _join(starts, ends, window_left, True, kv_length, slots)
    if layout.q_length == 1:
        return layout
    # Padding after a token sees what that token sees. Causally, each such query is a request of its own,
    # so a second call, which is not causal, takes them together.
    repeats = pad((starts.diff() == 0) & (ends.diff() == 0), (1, 0)) & (starts < ends)
    if not repeats.any():
        return layout
    tokens = _join(starts, ends * ~repeats, window_left, True, kv_length, slots)
    return layout._replace(parts=(tokens, _join(starts, ends * repeats, None, False, kv_length, slots)))


def _join(
    starts: Tensor, ends: Tensor, window_left: int | None, causal: bool, kv_length: int, slots: Tensor | None
) -> Layout:
    """Makes one request of each run of queries whose spans move on by a key or, if not causal, stay."""
    batch, q_length = starts.shape
    blind = starts >= ends
    starts, ends = starts.masked_fill(blind, 0).int(), ends.masked_fill(blind, 0).int()
    if q_length == 1:
        layout = whole_rows(batch, 1, kv_length, ends[:, 0], window_left, causal, ends.device)
        return layout._replace(starts=starts[:, 0], slots=slots)

    next_starts = (
        starts[:, :-1] if window_left is None else starts[:, :-1].maximum(ends[:, :-1] - window_left)
    )
    follows = (starts[:, 1:] == next_starts) & (ends.diff() == int(causal))
    begins = torch.ones_like(blind)
    begins[:, 1:] = ~torch.where(blind[:, 1:], blind[:, :-1], follows)
    firsts = begins.flatten().nonzero()[:, 0].int()
    qo_indptr = pad(firsts, (0, 1), value=batch * q_length)
    spans = starts.flatten()[firsts], ends.flatten()[qo_indptr[1:] - 1]
    rows = firsts[:, None] // q_length
    return Layout(qo_indptr, rows, *spans, window_left, causal, batch, q_length, kv_length, slots)
