"""Unpacks any type's codes to 16-bit integers, a span at a time, for the fast product of a few tokens.

A span is four registers of codes, laid out so that the eight which share a 32-bit lane also share a group. Four
integer multiplications then need one scale. A stride is the least run of whole blocks that is also whole spans.
"""

from collections.abc import Iterator

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from engine.cpu.products.decode import ByteBlock, CpuBlock, ScaleBlock
from engine.cpu.simd.pairs import WORDS
from engine.cpu.simd.target import FEATURES, IS_X86, LANES
from engine.cpu.simd.vector import address_of, emit_opaque
from engine.tensor_types import DECODERS, block_shape, is_quantised
from engine.tensor_types.decoder import Decoder, Value
from engine.tensor_types.staging import BYTE, emit, shuffle

SPAN = 8 * LANES
_LOAD_BYTES = 64 if "avx512vbmi" in FEATURES else 16  # within which one instruction moves a byte anywhere
# Moves between a register's halves are slow in AVX2, so there each half works through its own half of a long block.
_BY_HALVES = LANES == 8


def stride(type_name: str) -> tuple[int, int]:
    """Its weights and its bytes. A float type's is four registers."""
    weights, size = block_shape(type_name)
    count = max(weights, SPAN if is_quantised(type_name) else SPAN // 2)
    return count, count // weights * size


def is_long(type_name: str) -> bool:
    """Whether a stride is one block."""
    return block_shape(type_name)[0] >= SPAN


def has_offsets(type_name: str) -> bool:
    return type(DECODERS[type_name]).offset is not Decoder.offset


def _bytes(type_name: str) -> np.ndarray:
    """[span, 2, SPAN / 2]: the weights of a stride in two registers of bytes. Each has half of every group."""
    weights: np.ndarray = np.arange(stride(type_name)[0])
    if len(weights) > SPAN:  # runs of 32 that one shift serves, in most long blocks
        weights = weights.reshape((2, -1, 32) if _BY_HALVES else (-1, 2, 32)).swapaxes(0, 1)
    half = DECODERS[type_name].group // 2
    return weights.reshape(-1, SPAN // (2 * half), 2, half).swapaxes(1, 2).reshape(-1, 2, SPAN // 2)


def places(type_name: str) -> np.ndarray:
    """[span, register, side of a pair, lane]: the weights of a stride, once even and odd bytes are widened apart."""
    return _bytes(type_name).reshape(-1, 2, LANES, 2, 2).transpose(0, 1, 4, 3, 2).reshape(-1, 4, 2, LANES)


def _groups(type_name: str) -> np.ndarray:
    """A long block's groups, in the order in which their scales and offsets are worked out."""
    groups = np.arange(stride(type_name)[0] // DECODERS[type_name].group)
    return groups.reshape(2, -1, LANES // 2).swapaxes(0, 1).ravel() if _BY_HALVES and len(groups) > LANES else groups


def lanes_of_groups(type_name: str) -> np.ndarray:
    """[group, member]: the lanes that each of `_groups` takes up, counting through all the spans of a stride."""
    owners = places(type_name)[:, 0, 0].ravel() // DECODERS[type_name].group
    return np.array([np.flatnonzero(owners == group) for group in _groups(type_name)])


class _Lanes(CpuBlock):
    """Consecutive blocks of `size` bytes in all, where each lane reads from its own, at `starts`."""

    def __init__(self, builder: ir.IRBuilder, pointer: ir.Value, size: int, starts: np.ndarray) -> None:
        super().__init__(builder, pointer)
        self._size, self._starts = size, starts

    def _load(self, offset: Value, element: ir.Type, size: int) -> ir.Value:
        """In whole registers, from which LLVM picks with fewer shuffles, and never past the blocks' end."""
        offset = offset + self._starts
        if np.ptp(offset) == 0:
            return super()._load(offset, element, size)
        wanted = (offset[:, None] + np.arange(size)).ravel()
        width = _LOAD_BYTES if np.ptp(wanted) >= 16 and self._size >= _LOAD_BYTES else 16
        kind, picked = ir.VectorType(BYTE, width), ir.VectorType(BYTE, len(wanted))(None)
        lanes, missing = np.arange(len(wanted)), np.ones(len(wanted), bool)
        while missing.any():
            start = int(wanted[missing].min())
            if width == 64 and self._size <= 128:  # so that codes and scales share their loads
                start -= start % 64
            start = min(start, self._size - width)
            found = missing & (wanted < start + width)
            piece = self.builder.load(address_of(self.builder, self.pointer, start, kind), align=1)
            is_one_byte = IS_X86 and np.ptp(wanted[found]) == 0
            if width == 64 or is_one_byte:  # or LLVM takes the load apart again
                piece = emit_opaque(self.builder, piece)
            piece = shuffle(self.builder, piece, np.where(found, wanted - start, 0))
            picked = shuffle(self.builder, picked, np.where(found, lanes + len(lanes), lanes), piece)
            missing &= ~found
        return self.builder.bitcast(picked, ir.VectorType(element, len(offset)))


class _ByteLanes(_Lanes, ByteBlock):
    def lookup(self, table: np.ndarray, index: Value) -> Value:
        """From a table without signs, so that taking `lowest` off afterwards cancels and costs nothing."""
        return super().lookup(table ^ -128, index) - 128 if table.dtype == np.int8 else super().lookup(table, index)


def _found_in(values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return (wanted[:, None] == values).argmax(1)


def emit_spans(
    builder: ir.IRBuilder, type_name: str, source: ir.Value, halves: ir.Value, apart: bool
) -> Iterator[tuple[list[ir.Value], ir.Value, ir.Value | None]]:
    """For each span of a stride: four registers of codes, less the lowest, each lane's scale, and offsets or None.

    A long block's offsets meet the totals of whole groups, so its first spans bring them all.

    With `apart`, no span keeps anything in registers for the next, since the caller needs them in between.
    """
    decoder, (_, size), (block_weights, block_size) = DECODERS[type_name], stride(type_name), block_shape(type_name)

    def read(kind: type[_Lanes], i: np.ndarray) -> tuple[CpuBlock, np.ndarray]:
        return kind(builder, source, size, i // block_weights * block_size), i % block_weights

    def unpack(weights: np.ndarray) -> ir.Value:
        codes = decoder.code(*read(_ByteLanes if decoder.bytewise else _Lanes, weights)) - decoder.lowest
        return builder.trunc(codes.llvm, ir.VectorType(BYTE, len(weights)))

    lanes = places(type_name)[:, 0, 0]
    if not is_long(type_name):
        block, i = read(_Lanes, lanes[0])
        groups, orders = i // decoder.group, [np.arange(LANES)]
    else:  # a long block's scales are worked out once, and then dealt to the lanes
        block, groups = ScaleBlock(builder, source, halves), _groups(type_name)
        orders = [_found_in(groups, wanted) for wanted in lanes // decoder.group]
    factors = [part(block, groups) for part in (decoder.scale, decoder.offset)]
    slots = [cgutils.alloca_once_value(builder, emit(builder, f, len(groups))) for f in factors if f is not None]
    for number, (span, order) in enumerate(zip(_bytes(type_name), orders, strict=True)):
        registers, stored, offsets = [], span, None
        if apart and len(orders) > 1:
            source, *slots = (emit_opaque(builder, pointer, anew=True) for pointer in (source, *slots))
        if _BY_HALVES and len(orders) > 1:  # unpacked as they lie, 16 at a time
            stored = np.sort(span.ravel()).reshape(2, 2, 16).swapaxes(0, 1).reshape(2, -1)
        first, second = map(unpack, stored)
        for weights in span:
            words = builder.bitcast(shuffle(builder, first, _found_in(stored.ravel(), weights), second), WORDS)
            registers += [
                builder.and_(words, WORDS([255] * WORDS.count)),
                builder.lshr(words, WORDS([8] * WORDS.count)),
            ]
        if has_offsets(type_name) and number * LANES < len(groups):
            offsets = shuffle(builder, builder.load(slots[1]), (number * LANES + np.arange(LANES)) % len(groups))
        yield registers, shuffle(builder, builder.load(slots[0]), order), offsets
