"""Fours of bytes in 32-bit lanes, which a processor multiplies at twice the rate of pairs."""

from collections.abc import Sequence
from functools import reduce

from llvmlite import ir

from engine.cpu.simd.pairs import WORDS, emit_multiply_add
from engine.cpu.simd.target import FEATURES, LANES
from engine.cpu.simd.vector import INTEGERS, call_llvm
from engine.tensor_types.staging import BYTE, WORD, shuffle

BYTES = ir.VectorType(BYTE, 4 * LANES)
BYTE_PEAK = 127
LARGEST_CODE = 127  # two products of a larger one would not fit in 16 bits
NEGATES_BYTES = "avx2" in FEATURES  # 32 at a time, by the signs of others
HAS_VNNI = ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES


def emit_signed(builder: ir.IRBuilder, values: ir.Value, signs: ir.Value) -> ir.Value:
    return call_llvm(builder, "x86.avx2.psign.b", signs.type, builder.bitcast(values, signs.type), signs)


def emit_add_fours(builder: ir.IRBuilder, sums: ir.Value, codes: ir.Value, values: ir.Value) -> ir.Value:
    """Narrow sums plus the four products in each lane, of codes without signs and values with them.

    Without VNNI a lane holds two sums of 16 bits. They wrap, so only finished sums, and any two products, must fit.
    """
    if HAS_VNNI:
        sides = (builder.bitcast(side, INTEGERS) for side in (codes, values))
        return call_llvm(builder, f"x86.avx512.vpdpbusd.{32 * LANES}", INTEGERS, sums, *sides)
    products = _two_products(builder, builder.bitcast(codes, BYTES), builder.bitcast(values, BYTES))
    return builder.bitcast(builder.add(builder.bitcast(sums, WORDS), products), INTEGERS)


def emit_widened_sums(builder: ir.IRBuilder, sums: ir.Value) -> ir.Value:
    """One of 32 bits in each lane."""
    return sums if HAS_VNNI else emit_multiply_add(builder, INTEGERS(None), sums, WORDS([1] * WORDS.count))


def emit_byte_products(
    builder: ir.IRBuilder, sums: ir.Value, codes: Sequence[ir.Value], values: Sequence[ir.Value], largest: int
) -> ir.Value:
    """Sums of 32 bits plus all the products in each lane, of two registers of codes from 0 to `largest`, and values."""
    pairs = list(zip(codes, values, strict=True))
    for together in [pairs] if HAS_VNNI or 2 * largest <= LARGEST_CODE else [pairs[:1], pairs[1:]]:
        narrow = reduce(lambda found, pair: emit_add_fours(builder, found, *pair), together, INTEGERS(None))
        sums = builder.add(sums, emit_widened_sums(builder, narrow))
    return sums


def _two_products(builder: ir.IRBuilder, codes: ir.Value, values: ir.Value) -> ir.Value:
    if ("avx512bw" if LANES == 16 else "avx2") in FEATURES:
        name = "x86.avx512.pmaddubs.w.512" if LANES == 16 else "x86.avx2.pmadd.ub.sw"
        return call_llvm(builder, name, WORDS, codes, values)
    wide = ir.VectorType(WORD, BYTES.count)
    products = builder.mul(builder.zext(codes, wide), builder.sext(values, wide))
    return builder.add(*(shuffle(builder, products, range(first, BYTES.count, 2)) for first in (0, 1)))
