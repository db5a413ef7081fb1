"""The softmax state of a panel's rows: how it starts, how splits merge, and how it becomes the output."""

from ..jit.compiler import Floats, inline, routine
from ..jit.elements import read_float
from ..jit.instruction_sets import LANES
from ..jit.vectors import (
    INFINITY,
    LOG2_E,
    fill,
    floats_at,
    fma,
    increment,
    ints_at,
    load,
    log2,
    splat,
    store,
    where_less,
    whole_vectors,
)
from ..matmul.packing import write_rows
from ..matmul.tiles.registers import PANEL
from .call import Attention, AttentionJob, QueryTile, request_address, request_at, state_floats
from .operands import AT, Panel, list_rows
from .softmax import merge_weights


@inline
def start_softmax(attention: Attention, tile: QueryTile, panel: Panel, state: Floats) -> None:
    """Sets the maxima and sums. The first product sets the values."""
    padded = whole_vectors(panel.rows)
    fill(state, padded, -INFINITY)
    fill(state + padded, padded, 0.0)
    if attention.sinks.kind and tile.split == 0:
        for row in range(panel.rows):
            q_head = panel.head * attention.group + (panel.first_row + row) % attention.group
            state[row], state[padded + row] = read_float(attention.sinks, 0, q_head) * LOG2_E, 1.0


@inline
def _merge_state(state: Floats, other: Floats, rows: int, value_dim: int, factors: Floats) -> None:
    padded = whole_vectors(rows)
    for at in range(0, rows, LANES):
        largest, own, others = merge_weights(load(state + at), load(other + at))
        store(state + at, largest)
        store(state + padded + at, fma(load(state + padded + at), own, load(other + padded + at) * others))
        store(factors + at, own)
        store(factors + padded + at, others)
    for row in range(rows):
        own, others, start = splat(factors[row]), splat(factors[padded + row]), 2 * padded + row * value_dim
        for at in range(start, start + value_dim, LANES):
            store(state + at, fma(load(state + at), own, load(other + at) * others))


@routine
def write_panel(job: AttentionJob, tile: QueryTile, panel: Panel, state: Floats, scratch: Floats) -> None:
    """Normalises a panel's state into the outputs."""
    attention, request, rows = job.attention, request_at(job, tile.request), panel.rows
    padded, value_dim = whole_vectors(rows), attention.value_dim
    lses, factors, values = state, state + padded, state + 2 * padded
    for at in range(0, rows, LANES):
        total = load(factors + at)  # 0 without a key, else at least 1
        store(
            lses + at,
            where_less(total, 0.5, -INFINITY, (load(lses + at) + log2(total)) * attention.lse_scale),
        )
        store(factors + at, where_less(total, 0.5, 0.0, splat(1.0) / total))

    # The rows that see no key come first. A NaN that another row sees may have reached their values.
    blind = request.q_len - request.kv_len if attention.causal or request.kv_len == 0 else 0
    for row in range(rows):
        if panel.first_row + row < blind * attention.group or factors[row] == 0:
            fill(values + row * value_dim, value_dim, 0.0)
    found = list_rows(job, tile, panel, attention.out, scratch)
    write_rows(attention.out, found, rows, value_dim, values, factors)
    if attention.lse.kind:
        found = list_rows(job, tile, panel, attention.lse, scratch)
        for row in range(rows):
            floats_at(found[row])[0] = lses[row]


@inline
def finish_splits(job: AttentionJob, tile: QueryTile, scratch: Floats) -> None:
    """The task that ends a split request merges all its parts, always in the same order."""
    attention, request = job.attention, request_at(job, tile.request)
    if increment(ints_at(request_address(job, tile.request))) + 1 < request.tasks:
        return
    size = state_floats(tile.rows, attention.value_dim)
    for head in range(attention.kv_heads):
        for first in range(0, tile.rows, PANEL):
            rows = min(PANEL, tile.rows - first)
            state = floats_at(request.partials) + head * size + state_floats(first, attention.value_dim)
            for split in range(1, request.splits):
                other = state + split * attention.kv_heads * size
                _merge_state(state, other, rows, attention.value_dim, scratch + AT.decays)
            write_panel(job, tile, Panel(head, first, rows), state, scratch)
