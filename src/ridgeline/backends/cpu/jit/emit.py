"""Short-hands for writing LLVM code, at any vector width. An `emit_` function runs at compile time."""

from collections.abc import Callable, Iterable, Mapping

from llvmlite import ir
from numba.core import cgutils

i8, i16, i32, i64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
f32 = ir.FloatType()


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    """Emits a call to an LLVM intrinsic or a routine."""
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def lanes_like(value: ir.Value, element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, value.type.count)


def constant(element: ir.Type, values: Iterable[float]) -> ir.Constant:
    lanes = list(values)
    return ir.Constant(ir.VectorType(element, len(lanes)), lanes)


def filled(vector: ir.VectorType, value: float) -> ir.Constant:
    return constant(vector.element, [value] * vector.count)


def emit_shuffle(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, lanes: Iterable[int]) -> ir.Value:
    return builder.shuffle_vector(a, b, constant(i32, lanes))


def emit_pointer(builder: ir.IRBuilder, place: ir.Value, target: ir.Type) -> ir.Value:
    """Views a pointer or an address as a pointer to `target`."""
    convert = builder.inttoptr if place.type == i64 else builder.bitcast
    return convert(place, target.as_pointer())


def emit_offset(builder: ir.IRBuilder, pointer: ir.Value, items: ir.Value | int) -> ir.Value:
    return builder.gep(pointer, [i64(items) if isinstance(items, int) else items])


def emit_load(builder: ir.IRBuilder, place: ir.Value, target: ir.Type) -> ir.Value:
    return builder.load(emit_pointer(builder, place, target), align=1)


def emit_store(builder: ir.IRBuilder, place: ir.Value, value: ir.Value) -> None:
    builder.store(value, emit_pointer(builder, place, value.type), align=1)


def emit_fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


def emit_maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Lane-wise; gives `b` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def emit_fold(builder: ir.IRBuilder, vector: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    """Combines a vector's lanes into a scalar, by halves."""
    while (half := vector.type.count // 2) > 0:
        low, high = (emit_shuffle(builder, vector, vector, range(at, at + half)) for at in (0, half))
        vector = combine(builder, low, high)
    return builder.extract_element(vector, i32(0))


def emit_prefetch(builder: ir.IRBuilder, place: ir.Value, level: int, to_write: bool = False) -> None:
    """Asks for a line in the cache of that level. It never faults."""
    pointer = emit_pointer(builder, place, i8)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, i32(int(to_write)), i32(4 - level), i32(1))


def emit_switch(
    builder: ir.IRBuilder, value: ir.Value, cases: Mapping[int, Callable[[], ir.Value | None]]
) -> ir.Value:
    """Runs the case for `value`, or the last one if none matches, and returns what that case returns."""
    blocks = {key: builder.append_basic_block() for key in cases}
    after = builder.append_basic_block()
    *tested, last = cases
    switch = builder.switch(value, blocks[last])
    for key in tested:
        switch.add_case(value.type(key), blocks[key])
    results = []
    for key, emit in cases.items():
        builder.position_at_end(blocks[key])
        results.append((emit(), builder.block))
        builder.branch(after)
    builder.position_at_end(after)
    if (first := results[0][0]) is None:
        return None
    merged = builder.phi(first.type)
    for result, block in results:
        merged.add_incoming(result, block)
    return merged
