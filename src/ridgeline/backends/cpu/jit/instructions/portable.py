"""Operations that LLVM compiles well for any processor."""

from collections.abc import Callable

from llvmlite import ir

from ..emit import call, f32, filled, i16, i32, lanes_like


def emit_exp2(builder: ir.IRBuilder, x: ir.Value, of_fraction: Callable[[ir.Value], ir.Value]) -> ir.Value:
    """2^x, given a function for 2^f on [0, 1). It is right where the result is a normal number."""
    floats, words = x.type, lanes_like(x, i32)
    whole = call(builder, f"llvm.floor.v{floats.count}f32", floats, x)
    power = of_fraction(builder.fsub(x, whole))
    # Adding 2^23 leaves the biased exponent in the low bits.
    exponent = builder.bitcast(builder.fadd(whole, filled(floats, 2**23 + 127)), words)
    return builder.fmul(power, builder.bitcast(builder.shl(exponent, filled(words, 23)), floats))


def emit_to_bf16(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """Rounds to the nearest, ties to even."""
    words, is_nan = lanes_like(vector, i32), builder.fcmp_unordered("uno", vector, vector)
    bits = builder.bitcast(vector, words)
    odd = builder.and_(builder.lshr(bits, filled(words, 16)), filled(words, 1))
    rounded = builder.lshr(builder.add(builder.add(bits, filled(words, 0x7FFF)), odd), filled(words, 16))
    return builder.trunc(builder.select(is_nan, filled(words, 0x7FC0), rounded), lanes_like(vector, i16))


def emit_from_fp16(builder: ir.IRBuilder, raw: ir.Value) -> ir.Value:
    return builder.fpext(builder.bitcast(raw, lanes_like(raw, ir.HalfType())), lanes_like(raw, f32))


def emit_to_fp16(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    halves = builder.fptrunc(vector, lanes_like(vector, ir.HalfType()))
    return builder.bitcast(halves, lanes_like(vector, i16))
