"""Fours of bytes in 32-bit lanes, which a processor multiplies at twice the rate of pairs."""

from collections.abc import Sequence
from functools import partial, reduce

from llvmlite import ir

from engine.cpu.simd.pairs import WORDS, emit_multiply_add
from engine.cpu.simd.target import FEATURES, LANES
from engine.cpu.simd.vector import INTEGERS, call_llvm
from engine.tensor_types.staging import BYTE, WORD, shuffle

BYTES = ir.VectorType(BYTE, 4 * LANES)
BYTE_PEAK = 127
LARGEST_CODE = 127  # two products of a larger one would not fit in 16 bits
NEGATES_BYTES = "avx2" in FEATURES  # 32 at a time, by the signs of others


def emit_signed(builder: ir.IRBuilder, values: ir.Value, signs: ir.Value) -> ir.Value:
    return call_llvm(builder, "x86.avx2.psign.b", signs.type, builder.bitcast(values, signs.type), signs)


def emit_byte_products(
    builder: ir.IRBuilder, sums: ir.Value, codes: Sequence[ir.Value], values: Sequence[ir.Value], largest: int
) -> ir.Value:
    """`sums` plus all the products in each lane, of two registers of codes from 0 to `largest`, and signed values."""
    pairs = list(zip(codes, values, strict=True))
    if ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES:
        for pair in pairs:
            sides = (builder.bitcast(side, INTEGERS) for side in pair)
            sums = call_llvm(builder, f"x86.avx512.vpdpbusd.{32 * LANES}", INTEGERS, sums, *sides)
        return sums
    words = [_two_products(builder, *(builder.bitcast(side, BYTES) for side in pair)) for pair in pairs]
    if 2 * largest <= LARGEST_CODE:
        words = [builder.add(*words)]
    return reduce(partial(emit_multiply_add, builder, b=WORDS([1] * WORDS.count)), words, sums)


def _two_products(builder: ir.IRBuilder, codes: ir.Value, values: ir.Value) -> ir.Value:
    if ("avx512bw" if LANES == 16 else "avx2") in FEATURES:
        name = "x86.avx512.pmaddubs.w.512" if LANES == 16 else "x86.avx2.pmadd.ub.sw"
        return call_llvm(builder, name, WORDS, codes, values)
    products = builder.mul(*(builder.sext(side, ir.VectorType(WORD, BYTES.count)) for side in (codes, values)))
    return builder.add(*(shuffle(builder, products, range(first, BYTES.count, 2)) for first in (0, 1)))
