"""Block-scaled e4m3 quantisation, bit for bit as the reference does it."""

from llvmlite import ir

from ...fp8_format import BLOCK, E4M3_MAX, MIN_SCALE
from ..jit.compiler import FLOAT, Floats, primitive, routine
from ..jit.elements import load_dense, read
from ..jit.emit import call, emit_fma, emit_fold, emit_maximum, f32, filled
from ..jit.instruction_sets import LANES
from ..jit.structs import SIZE_MASK, View
from ..jit.vectors import VECTOR, floats, splat, words
from .tiles import store_along


def _emit_larger_bits(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed(">", a, b), a, b)


@primitive(VECTOR, VECTOR, VECTOR)
def _larger_magnitude(builder: ir.IRBuilder, peak: ir.Value, vector: ir.Value) -> ir.Value:
    """Compares bits, so that a NaN wins."""
    magnitude = builder.and_(builder.bitcast(vector, words), filled(words, 0x7FFFFFFF))
    return builder.bitcast(_emit_larger_bits(builder, builder.bitcast(peak, words), magnitude), floats)


@primitive(FLOAT, VECTOR)
def _scale_for(builder: ir.IRBuilder, peaks: ir.Value) -> ir.Value:
    peak = builder.bitcast(emit_fold(builder, builder.bitcast(peaks, words), _emit_larger_bits), f32)
    # A product, not a quotient: bf16 inputs often land on rounding ties, where the last bit decides.
    return emit_maximum(builder, f32(MIN_SCALE), builder.fmul(peak, f32(1 / E4M3_MAX)))


@primitive(VECTOR, VECTOR, VECTOR)
def quantize(builder: ir.IRBuilder, vector: ir.Value, scale: ir.Value) -> ir.Value:
    """Rounds `vector / scale` to e4m3 values. With the block's own scale, none rounds past 448."""
    quotient = builder.fdiv(vector, scale)
    binade = builder.bitcast(
        builder.and_(builder.bitcast(quotient, words), filled(words, 0x7F800000)), floats
    )
    binade = emit_maximum(builder, binade, filled(floats, 2.0**-6))
    # Beside a number 2^20 times as large, fp32 keeps three fraction bits.
    shifted = emit_fma(builder, binade, filled(floats, 1.5 * 2**20), quotient)
    rounded = emit_fma(builder, binade, filled(floats, -1.5 * 2**20), shifted)
    return call(builder, f"llvm.copysign.v{LANES}f32", floats, rounded, quotient)


@routine
def block_scale(view: View, start: int, rows: int, count: int) -> float:
    """The scale of the block of `rows` by `count` elements at address `start`."""
    kind, size = view.kind, view.kind & SIZE_MASK
    dense = count & -(2 * LANES) if view.step == 1 else 0
    even, odd = splat(0.0), splat(0.0)
    for row in range(rows):
        line = start + row * view.row * size
        for at in range(0, dense, 2 * LANES):
            even = _larger_magnitude(even, load_dense(line + at * size, kind))
            odd = _larger_magnitude(odd, load_dense(line + (at + LANES) * size, kind))
        for at in range(dense, count, LANES):
            even = _larger_magnitude(even, read(view, line, at, count))
    return _scale_for(_larger_magnitude(even, odd))


@routine
def stage_quantized_row(
    pairs: bool, view: View, start: int, count: int, scales: Floats, target: Floats
) -> None:
    """Like `stage_row`, but quantises each block by its scale. Every e4m3 value is exact in bf16."""
    kind, size = view.kind, view.kind & SIZE_MASK
    dense = count & -(2 * LANES) if view.step == 1 else 0
    for at in range(0, dense, 2 * LANES):
        scale = scales[at // BLOCK]
        first, second = load_dense(start + at * size, kind), load_dense(start + (at + LANES) * size, kind)
        store_along(pairs, target, at, quantize(first, scale), quantize(second, scale))
    for at in range(dense, count, 2 * LANES):
        scale = scales[at // BLOCK]
        first, second = read(view, start, at, count), read(view, start, at + LANES, count)
        store_along(pairs, target, at, quantize(first, scale), quantize(second, scale))
