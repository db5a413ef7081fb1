"""Lays out a product's job, and divides it into tasks."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..jit.instruction_sets import LANES
from ..jit.structs import ABSENT, FP32, KINDS, view, view_of
from ..jit.threads import ELEMENT_WORK, Kernel
from .epilogues import TASK_HEADS, Epilogue, normalize_heads
from .fp8_tokens import QUANTIZED_CHUNK, quantize_panels, quantize_rows
from .product import MAX_SUMS, STAGED_COLUMNS, Part, Product
from .tasks import multiply_region
from .tiles import PAIRS_BF16
from .tiles.registers import PANEL
from .weight_formats import WEIGHT_FORMATS, Weight

_FORMAT_PLACES = {name: place for place, name in enumerate(WEIGHT_FORMATS)}


def describe_product(
    x: Tensor, weights: Sequence[Weight], epilogues: Sequence[Epilogue], gather: Tensor | None
) -> tuple[Product, list[Part]]:
    rows, depth = (x if gather is None else gather).shape[0], x.shape[1]
    quantizes, band, streamed_rows, staging_cost = _combine_formats(*[weight.format for weight in weights])
    parts, bands, dtypes, are_dense = [], 0, set(), True
    for (data, format, scale), (out, bias, norm) in zip(weights, epilogues, strict=True):
        columns, first_band = data.shape[0], bands
        bands += -(-columns // band)
        dtypes.add(data.dtype)
        are_dense = are_dense and data.stride()[1] == 1
        target = view_of(out.data_ptr(), KINDS[out.dtype], row=columns)
        views = view(data), view(scale), view(bias), view(norm and norm.weight), target
        head_dim, eps = (norm.weight.shape[0], norm.eps) if norm else (0, 0.0)
        parts.append(Part(*views, _FORMAT_PLACES[format], columns, first_band, bands, head_dim, eps))

    streams = rows <= streamed_rows and depth % (4 * LANES) == 0 and are_dense
    pairs = PAIRS_BF16 and (not streams if quantizes else dtypes | {x.dtype} == {torch.bfloat16})
    stages, task_rows, task_bands = False, rows, 1
    if not streams:
        are_words = depth % 2 == 0 if pairs else dtypes == {torch.float32}
        stages = quantizes or not are_words or not are_dense
        task_rows, task_bands = _divide(
            rows=-(-rows // PANEL) * PANEL,
            bands=bands,
            band=band,
            row_cost=2 if quantizes else 12,
            column_cost=staging_cost if stages else 2,
            max_columns=STAGED_COLUMNS if stages else MAX_SUMS // PANEL,
            threads=torch.get_num_threads(),
        )
    job = Product(
        x=view(x),
        gather=view(gather),
        quantized=view_of(0, FP32, row=depth) if quantizes else ABSENT,
        rows=rows,
        depth=depth,
        parts=len(parts),
        pairs=pairs,
        streams=streams,
        stages=stages,
        band=band,
        bands=bands,
        task_rows=task_rows,
        task_bands=task_bands,
    )
    return job, parts


@functools.lru_cache(64)
def _combine_formats(*names: str) -> tuple[bool, int, int, int]:
    """Whether the tokens are quantised, and the band, streamed rows and staging cost that suit them all."""
    formats = [WEIGHT_FORMATS[name] for name in names]
    if len({format.quantizes_tokens for format in formats}) > 1:
        raise ValueError(f"expected formats that all quantise the tokens, or none that does, got {names}")
    return (
        formats[0].quantizes_tokens,
        max(format.band for format in formats),
        min(format.streamed_rows for format in formats),
        max(format.staging_cost for format in formats),
    )


def list_runs(job: Product, parts: list[Part]) -> list[tuple[Kernel[Product], int, int]]:
    """The kernels in order, each with its number of tasks and its work."""
    rows, depth, runs = job.rows, job.depth, []
    if job.quantized is not ABSENT:
        tasks = 1 if job.streams else -(-rows // LANES) * -(-depth // QUANTIZED_CHUNK)
        runs.append((quantize_rows if job.streams else quantize_panels, tasks, rows * depth * ELEMENT_WORK))
    tasks = -(-rows // job.task_rows) * -(-job.bands // job.task_bands)
    runs.append((multiply_region, tasks, max(rows, LANES) * job.bands * job.band * depth))
    if normed := [part for part in parts if part.head_dim]:
        heads = rows * sum([part.columns // part.head_dim for part in normed])
        elements = rows * sum([part.columns for part in normed])
        runs.append((normalize_heads, -(-heads // TASK_HEADS), elements * ELEMENT_WORK))
    return runs


@functools.lru_cache(1024)
def _divide(
    rows: int, bands: int, band: int, row_cost: int, column_cost: int, max_columns: int, threads: int
) -> tuple[int, int]:
    """The rows and bands of a task. Small tasks spread evenly, but each prepares its own operands.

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
