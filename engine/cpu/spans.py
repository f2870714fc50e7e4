"""Unpacks any type's codes to 16-bit integers, a span at a time, for the fast product of a few tokens.

A span is four registers of codes, laid out so that the eight which share a 32-bit lane also share a group. Four
integer multiplications then need one scale. A stride is the least run of whole blocks that is also whole spans.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from engine.cpu.decode import ByteBlock, CpuBlock, ScaleBlock
from engine.cpu.pairs import WORDS
from engine.cpu.target import FEATURES, LANES
from engine.cpu.vector import address_of, emit_opaque
from engine.tensor_types import DECODERS, block_shape, is_quantised
from engine.tensor_types.decoder import Value
from engine.tensor_types.staging import BYTE, emit, shuffle

SPAN = 8 * LANES
_LOAD_BYTES = 64 if "avx512vbmi" in FEATURES else 16  # within which one instruction moves a byte anywhere


def stride(type_name: str) -> tuple[int, int]:
    """Its weights and its bytes. A float type's is four registers."""
    weights, size = block_shape(type_name)
    count = max(weights, SPAN if is_quantised(type_name) else SPAN // 2)
    return count, count // weights * size


@cache
def layout_of(type_name: str) -> str:
    """The first type with the same `places`. Rows that are rounded for one serve the other."""
    return next(name for name in DECODERS if is_quantised(name) and np.array_equal(places(name), places(type_name)))


def _bytes(type_name: str) -> np.ndarray:
    """[span, 2, SPAN / 2]: the weights of a stride in two registers of bytes. Each has half of every group."""
    weights: np.ndarray = np.arange(stride(type_name)[0])
    if len(weights) > SPAN:  # alternate runs of 32 share bytes in most long blocks, and then one shift serves a span
        weights = weights.reshape(-1, 2, 32).swapaxes(0, 1)
    half = DECODERS[type_name].group // 2
    return weights.reshape(-1, SPAN // (2 * half), 2, half).swapaxes(1, 2).reshape(-1, 2, SPAN // 2)


def places(type_name: str) -> np.ndarray:
    """[span, register, side of a pair, lane]: the weights of a stride, once even and odd bytes are widened apart."""
    return _bytes(type_name).reshape(-1, 2, LANES, 2, 2).transpose(0, 1, 4, 3, 2).reshape(-1, 4, 2, LANES)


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
            if width == 64:  # or LLVM takes the load apart again
                piece = emit_opaque(self.builder, piece)
            piece = shuffle(self.builder, piece, np.where(found, wanted - start, 0))
            picked = shuffle(self.builder, picked, np.where(found, lanes + len(lanes), lanes), piece)
            missing &= ~found
        return self.builder.bitcast(picked, ir.VectorType(element, len(offset)))


class _ByteLanes(_Lanes, ByteBlock):
    def lookup(self, table: np.ndarray, index: Value) -> Value:
        """From a table without signs, so that taking `lowest` off afterwards cancels and costs nothing."""
        return super().lookup(table ^ -128, index) - 128 if table.dtype == np.int8 else super().lookup(table, index)


def emit_spans(
    builder: ir.IRBuilder, type_name: str, source: ir.Value, halves: ir.Value, apart: bool
) -> Iterator[tuple[list[ir.Value], ir.Value, ir.Value | None]]:
    """For each span of a stride: four registers of codes, less the lowest, and each lane's scale and offset.

    With `apart`, no span keeps anything in registers for the next, since the caller needs them in between.
    """
    decoder, (count, size), (block_weights, block_size) = DECODERS[type_name], stride(type_name), block_shape(type_name)

    def read(kind: type[_Lanes], i: np.ndarray) -> tuple[CpuBlock, np.ndarray]:
        return kind(builder, source, size, i // block_weights * block_size), i % block_weights

    lanes = places(type_name)[:, 0, 0]
    if count > block_weights:
        (block, i), orders = read(_Lanes, lanes[0]), [np.arange(LANES)]
    else:  # a long block's scales are worked out once, and then dealt to the lanes
        block, i, orders = (
            ScaleBlock(builder, source, halves),
            np.arange(0, count, decoder.group),
            lanes // decoder.group,
        )
    factors = [part(block, i // decoder.group) for part in (decoder.scale, decoder.offset)]
    slots = []
    for values in (emit(builder, factor, len(i)) for factor in factors if factor is not None):
        slots.append(cgutils.alloca_once_value(builder, values))
    for span, order in zip(_bytes(type_name), orders, strict=True):
        registers = []
        if apart and len(orders) > 1:
            source, *slots = (emit_opaque(builder, pointer, anew=True) for pointer in (source, *slots))
        for weights in span:
            codes = decoder.code(*read(_ByteLanes if decoder.bytewise else _Lanes, weights)) - decoder.lowest
            words = builder.bitcast(builder.trunc(codes.llvm, ir.VectorType(BYTE, len(weights))), WORDS)
            registers += [
                builder.and_(words, WORDS([255] * WORDS.count)),
                builder.lshr(words, WORDS([8] * WORDS.count)),
            ]
        scale, *offset = (shuffle(builder, builder.load(slot), order) for slot in slots)
        yield registers, scale, next(iter(offset), None)
