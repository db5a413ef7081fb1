"""`x · weightᵀ + bias` for up to three weights at once: the core of all three projections."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .fp8 import BLOCK
from .host import HAS_BF16_DOT, LANES, PANEL
from .matmul_operands import (
    FEW_ROWS,
    MAX_SUMS,
    STAGED_COLUMNS,
    Product,
    Projection,
)
from .matmul_tasks import project_block
from .records import ABSENT, KINDS, packer, view, view_of

BAND = 64

_pack_projection = packer(Projection)
_NO_PROJECTION = _pack_projection(ABSENT, ABSENT, ABSENT, ABSENT, 0, 0, 0)


def can_stream(rows: int, depth: int, weights: Sequence[Tensor]) -> bool:
    """Whether dot products are best, which take dense rows of whole vectors."""
    return rows <= FEW_ROWS and depth % (4 * LANES) == 0 and all(weight.stride(1) == 1 for weight in weights)


def project(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    outs: Sequence[Tensor],
    weight_scales: Sequence[Tensor | None] = (None, None, None),
    panels: int = 0,
    x_scales: int = 0,
) -> Callable[..., None]:
    """Fills each contiguous out with `x · weightᵀ + bias`. Returns a function that does so again, given x and
    then each weight with its scale, bias and out.

    With `panels` and `x_scales`, x has been quantised into them, and weights without a scale are too, here.
    """
    rows, depth = x.shape
    dtype = weights[0].dtype
    pairs = HAS_BF16_DOT and (panels != 0 or x.dtype == dtype == torch.bfloat16)
    streams = not panels and can_stream(rows, depth, weights)
    quantizes = panels != 0 and any(scale is None for scale in weight_scales)
    band = BLOCK if quantizes else BAND
    parts, bands = [_NO_PROJECTION] * 3, 0
    for at, weight in enumerate(weights):
        width, out = weight.shape[0], outs[at]
        target = view_of(out.data_ptr(), KINDS[out.dtype], row=width)
        first, bands = bands, bands - (-width // band)
        views = view(weight), view(weight_scales[at]), view(biases[at])
        parts[at] = _pack_projection(*views, target, width, first, bands)

    stages, task_rows, task_bands = False, rows, 1
    if not streams:
        is_words = depth % 2 == 0 and dtype == torch.bfloat16 if pairs else dtype == torch.float32
        stages = panels != 0 or not is_words or any(weight.stride(1) != 1 for weight in weights)
        task_rows, task_bands = _divide(
            -(-rows // PANEL) * PANEL,
            bands,
            band,
            2 if panels else 12,
            32 if quantizes else 8 if stages else 2,
            STAGED_COLUMNS if stages else MAX_SUMS // PANEL,
            torch.get_num_threads(),
        )
    job = Product(
        view(x), panels, x_scales, rows, depth, pairs, streams, stages,
        band, bands, task_rows, task_bands, *parts,
    )  # fmt: skip
    tasks, work = -(-rows // task_rows) * -(-bands // task_bands), max(rows, LANES) * bands * band * depth
    return project_block(job, tasks, work)


@functools.lru_cache(1024)
def _divide(
    rows: int, bands: int, band: int, row_cost: int, column_cost: int, max_columns: int, threads: int
) -> tuple[int, int]:
    """The rows and bands of a task. Small tasks share out evenly, but each prepares its own operands.

    Preparing a row costs as much as multiplying it by `row_cost` columns, and a column likewise.
    """

    def duration(shape: tuple[int, int]) -> float:
        height, width = shape[0], shape[1] * band
        rate = 1 + row_cost / width + column_cost / height
        return rate * (max(rows * bands * band / threads, height * width) + height * width / 4)

    heights = {-(-rows // (PANEL * count)) * PANEL for count in (1, 2, 3, 4, 6, 8)}
    heights |= {PANEL << power for power in range(8) if PANEL << power < rows}
    widths = {-(-bands // count) for count in (1, 2, 4, 8)} | {
        1 << power for power in range(bands.bit_length())
    }
    fitting = [
        (height, width)
        for height in sorted(heights)
        for width in sorted(widths)
        if height * width * band <= MAX_SUMS and (width * band <= max_columns or height == PANEL)
    ]
    return min(fitting, key=duration)
