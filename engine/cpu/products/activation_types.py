"""Rounds a matrix's input as llama.cpp does, and leaves it in float32. `engine.reference.rounding` has the formulas."""

from llvmlite import ir

from engine.cpu.simd.pairs import ROUNDER, emit_peak
from engine.cpu.simd.target import LANES
from engine.cpu.simd.vector import (
    FLOATS,
    INTEGERS,
    SINGLES,
    Pointer,
    Vector,
    as_singles,
    at,
    constant,
    if_less,
    inlined,
    instructions,
    largest,
    load,
    splat,
    store,
)
from engine.graph import Output
from engine.tensor_types import ACTIVATION_BLOCKS, LEAST_PEAK
from engine.tensor_types.staging import Staged

_block_length = constant(ACTIVATION_BLOCKS.__getitem__)
_is_f16, _is_q8_k = constant("F16".__eq__), constant("Q8_K".__eq__)
_peak = instructions(SINGLES)(emit_peak)


def _without_bits(count: int) -> Vector:
    """Makes a function that rounds the low `count` bits of floats away, to even. A NaN stays one."""

    def emit(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
        values = as_singles(builder, values)
        bits = Staged(builder, builder.bitcast(values, INTEGERS))
        kept = (bits + (1 << count - 1) - 1 + (bits >> count & 1)) >> count << count
        return builder.select(builder.fcmp_unordered("uno", values, values), values, builder.bitcast(kept.llvm, FLOATS))

    return instructions(SINGLES)(emit)


_eleven_bits, _eight_bits = _without_bits(13), _without_bits(16)


@inlined
def _half(x: Vector) -> Vector:
    """Floats near 0.75 are as far apart as float16's subnormals."""
    return if_less(x * x, 2.0**-28, x + 0.75 - 0.75, _eleven_bits(x))


def round_floats(places: range, scratch: Pointer, x: Pointer, out: Output, type_name: str) -> None:
    for i in range(places.start, places.stop, LANES):
        values = load(x, i, places.stop - i)
        store(out, i, _half(values) if _is_f16(type_name) else _eight_bits(values), places.stop - i)


def round_blocks(blocks: range, scratch: Pointer, x: Pointer, out: Output, type_name: str) -> None:
    length = _block_length(type_name)
    for block in blocks:
        source, peaks = at(x, block * length), splat(LEAST_PEAK)
        for i in range(0, length, LANES):
            peaks = _peak(peaks, load(source, i))
        peak = splat(largest(peaks))
        inverse = 127.0 / peak
        scale = 1.0 / inverse if _is_q8_k(type_name) else _half(peak / 127.0)
        for i in range(0, length, LANES):
            store(out, block * length + i, (load(source, i) * inverse + ROUNDER - ROUNDER) * scale)
