"""Rounds a few rows to integers of a `kind`, in the order in which `spans` unpacks a type's codes.

As int16, a row is each lane's step and then the spans, so an outlier coarsens only the values in its lane. A span is
four vectors of pairs. As int8, a span is two vectors of bytes and its own steps, each for the eight values in a lane.

A span's last vector is for what the codes leave out. For a type with offsets it holds the totals which they multiply,
as floats; for any other it is each lane's sum times the lowest code.

A `split` row has int16's steps and length, and the blocks that `split_blocks` describes.
"""

import operator
from collections.abc import Iterator
from functools import cache, partial, reduce

import numpy as np
from llvmlite import ir
from numba import types

from engine.cpu.products import split_blocks
from engine.cpu.products.spans import SPAN, is_long, lanes_of_groups, offset_unit, places, stride
from engine.cpu.simd.pairs import PEAK, ROUNDER, WORDS, emit_multiply_add, emit_peak, emit_rounded
from engine.cpu.simd.quads import BYTE_PEAK, LARGEST_CODE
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
from engine.graph import Output
from engine.tensor_types import DECODERS, is_quantised
from engine.tensor_types.staging import INTEGER, SINGLE, Staged, emit, shuffle, spread

SPAN_VECTORS = {"int16": 5, "split": 5, "int8": 4}
_FINEST = 2.0**-20  # of one lane's step over another's, so that a total is finite in any lane's units
_LEAST_PEAK = 1e-30
_SPLIT_PEAK = PEAK - 128  # low bytes have signs, so the high byte of any more would be 128
_ROUNDED_ZERO = int(np.float32(ROUNDER).view(np.int32))

_stride_weights = constant(lambda name: stride(name)[0])
_peak = constant(lambda kind: _SPLIT_PEAK if kind == "split" else PEAK)
_PAIRS_LENGTH, _BYTES_LENGTH = (SPAN_VECTORS[kind] * LANES for kind in ("int16", "int8"))


def kind_for(type_name: str, activations: str) -> str:
    decoder = DECODERS[type_name]
    is_narrow = decoder.highest - decoder.lowest <= LARGEST_CODE
    if activations == "int8" and is_narrow:
        return "int8"
    return "split" if split_blocks.suits(type_name) else "int16"


def steps_length(kind: str) -> int:
    """Of those that come before the spans."""
    return 0 if kind == "int8" else LANES


def rounded_length(depth: int, kind: str) -> int:
    return steps_length(kind) + -(-depth // SPAN) * SPAN_VECTORS[kind] * LANES


@cache
def layout_of(type_name: str) -> str:
    """The first type whose rounded rows are the same."""

    def needs(name: str) -> tuple[object, ...]:
        return places(name).tobytes(), DECODERS[name].group, DECODERS[name].lowest, offset_unit(name)

    return next(name for name in DECODERS if is_quantised(name) and needs(name) == needs(type_name))


def _in_order(
    builder: ir.IRBuilder, type_name: str, kind: str, x: ir.Value, skipped: ir.Value | int
) -> Iterator[ir.Value]:
    """A stride of x as vectors, in the order of the codes. The first `skipped` values count as 0."""
    order = (split_blocks.PLACES[type_name].mT if kind == "split" else places(type_name)).reshape(-1, LANES)
    values = builder.load(address_of(builder, x, 0, ir.VectorType(SINGLE, order.size)), align=4)
    first = spread(builder, INTEGER(skipped) if isinstance(skipped, int) else builder.trunc(skipped, INTEGER), LANES)
    for i in order:
        yield builder.select(
            builder.icmp_signed("<", emit(builder, i), first), FLOATS(None), shuffle(builder, values, i)
        )


@instructions(SINGLES)
def _peaks(builder: ir.IRBuilder, type_name: str, kind: str, x: ir.Value, peaks: ir.Value) -> ir.Value:
    return reduce(partial(emit_peak, builder), _in_order(builder, type_name, kind, x, 0), peaks)


def _totals(builder: ir.IRBuilder, type_name: str, totals: list[ir.Value]) -> list[ir.Value]:
    """From each span's totals by lane: for each of a stride's offsets, the total of its group."""
    if not is_long(type_name):  # every lane has its own copy of the offset
        return totals
    parts, lanes = np.arange(len(totals) * LANES).reshape(-1, LANES), lanes_of_groups(type_name)
    by_group = _by_group(builder, totals, lanes)
    return [shuffle(builder, by_group, part.clip(max=len(lanes)), by_group.type(None)) for part in parts]  # then 0


def _by_group(builder: ir.IRBuilder, totals: list[ir.Value], lanes: np.ndarray) -> ir.Value:
    """`lanes` is [group, member], counting through all the vectors."""
    while len(totals) > 1:
        both = np.arange(2 * totals[0].type.count)
        totals = [
            shuffle(builder, first, both, second) for first, second in zip(totals[::2], totals[1::2], strict=True)
        ]
    return reduce(builder.fadd, (shuffle(builder, totals[0], members) for members in lanes.T))


def _store_spans(builder: ir.IRBuilder, spans: list[list[ir.Value]], lasts: list[ir.Value], target: ir.Value) -> None:
    _store(builder, [vector for span, last in zip(spans, lasts, strict=True) for vector in (*span, last)], target)


def _store(builder: ir.IRBuilder, vectors: list[ir.Value], target: ir.Value) -> None:
    for i, vector in enumerate(vectors):
        builder.store(vector, address_of(builder, target, i * LANES, vector.type))


@instructions(types.void)
def _round_to_words(
    builder: ir.IRBuilder,
    type_name: str,
    kind: str,
    x: ir.Value,
    skipped: ir.Value,
    factors: ir.Value,
    target: ir.Value,
) -> None:
    """Totals are in the units of the lane that the offset is in."""
    values = _in_order(builder, type_name, kind, x, skipped)
    rounded = [Staged(builder, emit_rounded(builder, vector, factors)) for vector in values]
    (_store_split if kind == "split" else _store_pairs)(builder, type_name, rounded, factors, target)


def _store_split(
    builder: ir.IRBuilder, type_name: str, rounded: list[Staged], factors: ir.Value, target: ir.Value
) -> None:
    owners = split_blocks.owners(type_name)
    whole, size = [value - _ROUNDED_ZERO for value in rounded], len(rounded) // len(owners)
    sets = [whole[first : first + size] for first in range(0, len(whole), size)]
    sides = (side for values in sets for side in ([value + 128 >> 8 for value in values], values))
    vectors = [_as_bytes(*side[first : first + 4]) for side in sides for first in range(0, len(side), 4)]
    unit = Staged(builder, builder.fdiv(FLOATS([float(offset_unit(type_name))] * LANES), factors))
    by_lane = [(reduce(operator.add, values) * unit).llvm for values in sets]
    by_group = _by_group(builder, by_lane, owners.ravel().argsort().reshape(2 * LANES, -1))
    totals = [shuffle(builder, by_group, range(first, 2 * LANES, 2)) for first in (0, 1)]
    steps = Staged(builder, reduce(partial(emit_peak, builder), totals, FLOATS([_LEAST_PEAK] * LANES))) * (1 / PEAK)
    inverse = builder.fdiv(FLOATS([1.0] * LANES), steps.llvm)
    low, high = (Staged(builder, emit_rounded(builder, side, inverse)) for side in totals)
    _store(builder, [*vectors, (low & 0xFFFF | high << 16).llvm, builder.fmul(steps.llvm, factors)], target)


def _as_bytes(a: Staged, b: Staged, c: Staged, d: Staged) -> ir.Value:
    return (a & 255 | (b & 255) << 8 | (c & 255) << 16 | d << 24).llvm


def _store_pairs(
    builder: ir.IRBuilder, type_name: str, rounded: list[Staged], factors: ir.Value, target: ir.Value
) -> None:
    registers = [(low & 0xFFFF | high << 16).llvm for low, high in zip(rounded[::2], rounded[1::2], strict=True)]
    spans = [registers[first : first + 4] for first in range(0, len(registers), 4)]
    times = WORDS([offset_unit(type_name) or DECODERS[type_name].lowest] * WORDS.count)
    lasts = [reduce(partial(emit_multiply_add, builder, b=times), span, INTEGERS(None)) for span in spans]
    if offset_unit(type_name):
        totals = [builder.fdiv(builder.sitofp(sums, FLOATS), factors) for sums in lasts]
        lasts = [builder.fmul(total, factors) for total in _totals(builder, type_name, totals)]
    _store_spans(builder, spans, lasts, target)


@instructions(types.void)
def _round_to_bytes(builder: ir.IRBuilder, type_name: str, x: ir.Value, skipped: ir.Value, target: ir.Value) -> None:
    vectors, spans, lasts = list(_in_order(builder, type_name, "int8", x, skipped)), [], []
    for values in (vectors[first : first + 8] for first in range(0, len(vectors), 8)):
        peaks = reduce(partial(emit_peak, builder), values, FLOATS([_LEAST_PEAK] * LANES))
        steps = Staged(builder, peaks) * (1 / BYTE_PEAK)
        factors = builder.fdiv(FLOATS([1.0] * LANES), steps.llvm)
        rounded = [Staged(builder, emit_rounded(builder, vector, factors)) - _ROUNDED_ZERO for vector in values]
        fours = (rounded[:4], rounded[4:])  # as `places` has them, the even bytes come before the odd ones
        spans.append([*(_as_bytes(a, b, c, d) for a, c, b, d in fours), steps.llvm])
        total, unit = reduce(operator.add, rounded), offset_unit(type_name)
        lasts.append((total * unit * steps if unit else total * DECODERS[type_name].lowest).llvm)
    _store_spans(builder, spans, _totals(builder, type_name, lasts) if offset_unit(type_name) else lasts, target)


def round_to_int16(
    row: int, scratch: Pointer, x: Pointer, rounded: Output, type_name: str, kind: str, depth: int, length: int
) -> None:
    """The last stride ends with the row, and so may overlap."""
    x, rounded, count = at(x, row * depth), at(rounded, row * length), _stride_weights(type_name)
    peaks = splat(_LEAST_PEAK)
    for first in range(0, depth, count):
        peaks = _peaks(type_name, kind, at(x, min(first, depth - count)), peaks)
    peaks = maximum(peaks, splat(largest(peaks) * _FINEST))
    store(rounded, 0, peaks / _peak(kind))
    for first in range(0, depth, count):
        start, target = min(first, depth - count), at(rounded, LANES + first // SPAN * _PAIRS_LENGTH)
        _round_to_words(type_name, kind, at(x, start), first - start, _peak(kind) / peaks, target)


def round_to_int8(
    row: int, scratch: Pointer, x: Pointer, rounded: Output, type_name: str, kind: str, depth: int, length: int
) -> None:
    x, rounded, count = at(x, row * depth), at(rounded, row * length), _stride_weights(type_name)
    for first in range(0, depth, count):
        start = min(first, depth - count)
        _round_to_bytes(type_name, at(x, start), first - start, at(rounded, first // SPAN * _BYTES_LENGTH))
