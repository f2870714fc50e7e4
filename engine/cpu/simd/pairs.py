"""Pairs of 16-bit integers in 32-bit lanes, which a processor multiplies at twice the rate of float32."""

from llvmlite import ir

from engine.cpu.simd.target import FEATURES, LANES
from engine.cpu.simd.vector import FLOATS, INTEGERS, call_llvm
from engine.tensor_types.staging import INTEGER, WORD, Staged, shuffle

WORDS = ir.VectorType(WORD, 2 * LANES)
PEAK = 32767
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


def emit_multiply_add(builder: ir.IRBuilder, sums: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """`sums` plus the two products in each lane. It wraps, so only a finished sum has to fit in 32 bits."""
    if ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES:
        a, b = (builder.bitcast(side, INTEGERS) for side in (a, b))
        return call_llvm(builder, f"x86.avx512.vpdpwssd.{32 * LANES}", INTEGERS, sums, a, b)
    a, b = (builder.bitcast(side, WORDS) for side in (a, b))
    if ("avx512bw" if LANES == 16 else "avx2") in FEATURES:
        name = "x86.avx512.pmaddw.d.512" if LANES == 16 else "x86.avx2.pmadd.wd"
        return builder.add(sums, call_llvm(builder, name, INTEGERS, a, b))
    products = builder.mul(*(builder.sext(side, ir.VectorType(INTEGER, 2 * LANES)) for side in (a, b)))
    evens, odds = (shuffle(builder, products, range(first, 2 * LANES, 2)) for first in (0, 1))
    return builder.add(sums, builder.add(evens, odds))


def emit_rounded(builder: ir.IRBuilder, values: ir.Value, factor: ir.Value) -> ir.Value:
    """Integers whose low 16 bits are the nearest to `values * factor`."""
    kind = ir.VectorType(INTEGER, values.type.count)
    return builder.bitcast((Staged(builder, values) * Staged(builder, factor) + ROUNDER).llvm, kind)


def emit_peak(builder: ir.IRBuilder, peak: ir.Value, values: ir.Value) -> ir.Value:
    """The larger in size, lane by lane. Their bits are compared, so a NaN wins and is not rounded away."""
    sizes = builder.and_(builder.bitcast(values, INTEGERS), INTEGERS([0x7FFFFFFF] * LANES))
    return builder.bitcast(
        call_llvm(builder, f"smax.v{LANES}i32", INTEGERS, builder.bitcast(peak, INTEGERS), sizes), FLOATS
    )
