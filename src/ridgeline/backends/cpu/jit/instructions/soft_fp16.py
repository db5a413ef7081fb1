"""fp16 in integer arithmetic. Without F16C, LLVM converts on x86 by calls that the process may lack."""

from llvmlite import ir

from ..emit import f32, filled, i16, i32, lanes_like

EXTRA_BITS = 13  # of fp32's fraction
EXTRA_BIAS = (127 - 15) << 23  # of fp32's exponent, in its place
SIGN, INFINITY, NAN, LEAST_NORMAL = 0x8000, 0x7C00, 0x7E00, 0x0400
FP32_INFINITY, FP32_HALF = 0x7F800000, 0x3F000000


def emit_from_fp16(builder: ir.IRBuilder, raw: ir.Value) -> ir.Value:
    floats, words = lanes_like(raw, f32), lanes_like(raw, i32)
    bits = builder.zext(raw, words)
    magnitude = builder.and_(bits, filled(words, SIGN - 1))
    moved = builder.shl(magnitude, filled(words, EXTRA_BITS))
    is_finite = builder.icmp_signed("<", magnitude, filled(words, INFINITY))
    normal = builder.select(
        is_finite,
        builder.add(moved, filled(words, EXTRA_BIAS)),
        builder.or_(moved, filled(words, FP32_INFINITY)),
    )
    subnormal = builder.bitcast(
        builder.fmul(builder.sitofp(magnitude, floats), filled(floats, 2.0**-24)), words
    )
    wide = builder.select(builder.icmp_signed("<", magnitude, filled(words, LEAST_NORMAL)), subnormal, normal)
    sign = builder.shl(builder.xor(bits, magnitude), filled(words, 16))
    return builder.bitcast(builder.or_(wide, sign), floats)


def emit_to_fp16(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """Rounds to the nearest, ties to even."""
    floats, shorts, words = vector.type, lanes_like(vector, i16), lanes_like(vector, i32)
    bits = builder.bitcast(vector, words)
    magnitude = builder.and_(bits, filled(words, 0x7FFFFFFF))
    odd = builder.and_(builder.lshr(magnitude, filled(words, EXTRA_BITS)), filled(words, 1))
    below_half = (1 << EXTRA_BITS - 1) - 1
    carried = builder.add(builder.add(magnitude, filled(words, below_half - EXTRA_BIAS)), odd)
    normal = builder.ashr(carried, filled(words, EXTRA_BITS))
    # An fp32 near 0.5 moves in steps of 2^-24, as subnormals do, so the sum does the rounding.
    offset = builder.fadd(builder.bitcast(magnitude, floats), filled(floats, 0.5))
    subnormal = builder.sub(builder.bitcast(offset, words), filled(words, FP32_HALF))
    narrow = builder.select(builder.icmp_signed("<", normal, filled(words, LEAST_NORMAL)), subnormal, normal)
    narrow = builder.select(
        builder.icmp_signed("<", narrow, filled(words, INFINITY)), narrow, filled(words, INFINITY)
    )
    narrow = builder.select(builder.fcmp_unordered("uno", vector, vector), filled(words, NAN), narrow)
    sign = builder.lshr(builder.xor(bits, magnitude), filled(words, 16))
    return builder.trunc(builder.or_(narrow, sign), shorts)
