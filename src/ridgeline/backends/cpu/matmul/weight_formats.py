"""How each format of weights is loaded and scaled, in one table."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from llvmlite import ir
from torch import Tensor

from ...fp8_format import BLOCK
from ..jit.compiler import Floats, inline, one_of, routine
from ..jit.elements import emit_load_dense, locate, read_float
from ..jit.emit import emit_fma
from ..jit.structs import BF16, E4M3, FP16, FP32, SIZE_MASK, View
from ..jit.vectors import emit_load_vector
from .product import FEW_ROWS, STAGED_STEP, Part, Product, Span, find_columns, find_part
from .quantize import block_scale, stage_quantized_row
from .tiles import BF16_TILE, stage_row
from .tiles.registers import MultiplyAdd


class Weight(NamedTuple):
    data: Tensor  # [columns, depth]
    format: str = "float"  # a key of `WEIGHT_FORMATS`
    scale: Tensor | None = None


class Stream(NamedTuple):
    """How dot products read a row of one kind of element."""

    lane_bytes: int  # of the row, for each lane that is loaded
    emit_load: Callable[[ir.IRBuilder, ir.Value], list[ir.Value]]
    emit_multiply_add: MultiplyAdd = emit_fma
    vectors: int = 1  # that a load returns
    block: int = 0  # elements that share a scale, if they have one


class WeightFormat(NamedTuple):
    find_scales: Callable[[Part, Span, Span, Floats], None]  # of each block in a band's chunk
    stage_row: Callable[[bool, View, int, int, Floats, Floats], None]  # turns a row of that chunk into words
    streams: Mapping[int, Stream]  # by the kind of element
    streamed_rows: int  # with more tokens, panels are faster than dot products
    quantizes_tokens: bool = False  # to FP8; the weights of one product must agree on this
    band: int = 64  # the fewest rows that can be staged by themselves
    staging_cost: int = 8  # staging a row takes as long as multiplying it by this many tokens


def emit_load_words(builder: ir.IRBuilder, address: ir.Value) -> list[ir.Value]:
    return [emit_load_vector(builder, address)]


def _float_stream(kind: int) -> Stream:
    return Stream(kind & SIZE_MASK, lambda builder, address: [emit_load_dense(builder, address, kind)])


@inline
def _no_scales(part: Part, columns: Span, chunk: Span, scales: Floats) -> None:
    return


@inline
def _read_scales(part: Part, columns: Span, chunk: Span, scales: Floats) -> None:
    for at in range(0, chunk.length, BLOCK):
        scales[at // BLOCK] = read_float(part.scale, columns.start // BLOCK, (chunk.start + at) // BLOCK)


@inline
def _measure_scales(part: Part, columns: Span, chunk: Span, scales: Floats) -> None:
    for at in range(0, chunk.length, BLOCK):
        corner = locate(part.weight, columns.start, chunk.start + at)
        scales[at // BLOCK] = block_scale(part.weight, corner, columns.length, min(BLOCK, chunk.length - at))


@inline
def _stage_unscaled(
    pairs: bool, weight: View, start: int, count: int, scales: Floats, target: Floats
) -> None:
    stage_row(pairs, weight, start, count, target)


WEIGHT_FORMATS = {
    # bf16, fp16 or fp32.
    "float": WeightFormat(
        find_scales=_no_scales,
        stage_row=_stage_unscaled,
        streams={kind: _float_stream(kind) for kind in (BF16, FP16, FP32)},
        streamed_rows=FEW_ROWS,
    ),
    # e4m3, with an fp32 scale for each block. The tile applies the scales to its sums.
    "fp8": WeightFormat(
        find_scales=_read_scales,
        stage_row=_stage_unscaled,
        streams={E4M3: Stream(1, BF16_TILE.emit_load_e4m3, vectors=BF16_TILE.E4M3_VECTORS, block=BLOCK)},
        streamed_rows=6,
        quantizes_tokens=True,
    ),
    # Floats, which become "fp8" as they are staged.
    "float-as-fp8": WeightFormat(
        find_scales=_measure_scales,
        stage_row=stage_quantized_row,
        streams={},
        streamed_rows=0,
        quantizes_tokens=True,
        band=BLOCK,
        staging_cost=32,
    ),
}

# These take a part's `format` first.
find_scales = one_of(*(format.find_scales for format in WEIGHT_FORMATS.values()))
_stage_row = one_of(*(format.stage_row for format in WEIGHT_FORMATS.values()))


@routine
def stage_weights(job: Product, band: int, chunk: Span, scales: Floats, target: Floats) -> None:
    """Converts a chunk of a band to rows of words, and finds the scales of its blocks."""
    part = find_part(job, band)
    columns = find_columns(job, part, band)
    weight, format = part.weight, part.format
    find_scales(format, part, columns, chunk, scales)
    for at in range(columns.length):
        source = locate(weight, columns.start + at, chunk.start)
        _stage_row(format, job.pairs != 0, weight, source, chunk.length, scales, target + at * STAGED_STEP)
