"""Rounds a few rows to 16-bit integers, in the order in which `spans` unpacks a type's codes.

A rounded row is each lane's step and then the spans, so an outlier coarsens only the values in its lane. A span is four
vectors of pairs and a fifth for what the codes leave out. For a type with offsets that holds the totals which they
multiply, as floats; for any other it is each lane's sum times the lowest code.
"""

from collections.abc import Iterator
from functools import cache, partial, reduce

import numpy as np
from llvmlite import ir
from numba import types

from engine.cpu.products.spans import SPAN, has_offsets, is_long, lanes_of_groups, places, stride
from engine.cpu.simd.pairs import PEAK, WORDS, emit_multiply_add, emit_peak, emit_rounded
from engine.cpu.simd.target import LANES
from engine.cpu.simd.vector import (
    FLOATS,
    INTEGERS,
    SINGLES,
    Pointer,
    address_of,
    at,
    constant,
    instructions,
    largest,
    maximum,
    splat,
    store,
)
from engine.tensor_types import DECODERS, is_quantised
from engine.tensor_types.staging import INTEGER, SINGLE, Staged, emit, shuffle, spread

SPAN_LENGTH = 5 * LANES
_FINEST = 2.0**-20  # of one lane's step over another's, so that a total is finite in any lane's units

_stride_weights = constant(lambda name: stride(name)[0])


def rounded_length(depth: int) -> int:
    return LANES + -(-depth // SPAN) * SPAN_LENGTH


@cache
def layout_of(type_name: str) -> str:
    """The first type whose rounded rows are the same."""

    def needs(name: str) -> tuple[object, ...]:
        return places(name).tobytes(), DECODERS[name].group, DECODERS[name].lowest, has_offsets(name)

    return next(name for name in DECODERS if is_quantised(name) and needs(name) == needs(type_name))


def _in_order(builder: ir.IRBuilder, type_name: str, x: ir.Value, skipped: ir.Value | int) -> Iterator[ir.Value]:
    """A stride of x as vectors, in the order of the codes. The first `skipped` values count as 0."""
    order = places(type_name).reshape(-1, LANES)
    values = builder.load(address_of(builder, x, 0, ir.VectorType(SINGLE, order.size)), align=4)
    first = spread(builder, INTEGER(skipped) if isinstance(skipped, int) else builder.trunc(skipped, INTEGER), LANES)
    for i in order:
        yield builder.select(
            builder.icmp_signed("<", emit(builder, i), first), FLOATS(None), shuffle(builder, values, i)
        )


@instructions(SINGLES)
def _peaks(builder: ir.IRBuilder, type_name: str, x: ir.Value, peaks: ir.Value) -> ir.Value:
    return reduce(partial(emit_peak, builder), _in_order(builder, type_name, x, 0), peaks)


def _totals(builder: ir.IRBuilder, type_name: str, sums: list[ir.Value], factors: ir.Value) -> list[ir.Value]:
    """For each of a stride's offsets, the total of its group, in the units of the lane that the offset is in."""
    totals = [builder.sitofp(vector, FLOATS) for vector in sums]
    if not is_long(type_name):  # every lane has its own copy of the offset
        return totals
    totals = [builder.fdiv(vector, factors) for vector in totals]
    while len(totals) > 1:
        both = np.arange(2 * totals[0].type.count)
        totals = [
            shuffle(builder, first, both, second) for first, second in zip(totals[::2], totals[1::2], strict=True)
        ]
    lanes = lanes_of_groups(type_name)
    by_group = reduce(builder.fadd, (shuffle(builder, totals[0], members) for members in lanes.T))
    parts = np.arange(len(sums) * LANES).reshape(-1, LANES).clip(max=len(lanes))  # 0 after the last group
    return [builder.fmul(shuffle(builder, by_group, part, by_group.type(None)), factors) for part in parts]


@instructions(types.void)
def _round_stride(
    builder: ir.IRBuilder, type_name: str, x: ir.Value, skipped: ir.Value, factors: ir.Value, target: ir.Value
) -> None:
    rounded = [Staged(builder, emit_rounded(builder, v, factors)) for v in _in_order(builder, type_name, x, skipped)]
    registers = [(low & 0xFFFF | high << 16).llvm for low, high in zip(rounded[::2], rounded[1::2], strict=True)]
    spans = [registers[first : first + 4] for first in range(0, len(registers), 4)]
    times = WORDS([1 if has_offsets(type_name) else DECODERS[type_name].lowest] * WORDS.count)
    sums = [reduce(partial(emit_multiply_add, builder, b=times), span, INTEGERS(None)) for span in spans]
    fifths = _totals(builder, type_name, sums, factors) if has_offsets(type_name) else sums
    for number, (span, fifth) in enumerate(zip(spans, fifths, strict=True)):
        for i, vector in enumerate([*span, fifth]):
            builder.store(vector, address_of(builder, target, number * SPAN_LENGTH + i * LANES, vector.type))


def round_row(
    row: int, scratch: Pointer, x: Pointer, rounded: Pointer, type_name: str, depth: int, length: int
) -> None:
    """The last stride ends with the row, and so may overlap."""
    x, rounded, peaks, count = at(x, row * depth), at(rounded, row * length), splat(1e-30), _stride_weights(type_name)
    for first in range(0, depth, count):
        peaks = _peaks(type_name, at(x, min(first, depth - count)), peaks)
    peaks = maximum(peaks, splat(largest(peaks) * _FINEST))
    store(rounded, 0, peaks / PEAK)
    for first in range(0, depth, count):
        start, target = min(first, depth - count), at(rounded, LANES + first // SPAN * SPAN_LENGTH)
        _round_stride(type_name, at(x, start), first - start, PEAK / peaks, target)
