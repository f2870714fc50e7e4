"""Unpacks any type's codes to bytes, a span at a time, for the fast product of a few tokens.

A span is two registers of codes, laid out so that the eight which share a 32-bit lane also share a group. Their
products then need one scale. A stride is the least run of whole blocks that is also whole spans.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from engine.cpu.products.decode import LONG_BLOCK, ByteBlock, CpuBlock, ScaleBlock, signs_of
from engine.cpu.simd.quads import NEGATES_BYTES
from engine.cpu.simd.target import FEATURES, IS_X86, LANES
from engine.cpu.simd.vector import address_of, emit_opaque
from engine.tensor_types import DECODERS, block_shape, is_quantised
from engine.tensor_types.decoder import Decoder, OfRun, Value
from engine.tensor_types.staging import BYTE, WORD, Staged, emit, shuffle

SPAN = 8 * LANES
_LOAD_BYTES = 64 if "avx512vbmi" in FEATURES else 16  # within which one instruction moves a byte anywhere
# Moves between a register's halves are slow in AVX2, so there each half works through its own half of a long block.
_BY_HALVES = LANES == 8
_LARGEST_PLAIN_GRID = 512  # of eight values a point, whose index is in one word of the block


def stride(type_name: str) -> tuple[int, int]:
    """Its weights and its bytes. A float type's is four registers."""
    weights, size = block_shape(type_name)
    count = max(weights, SPAN if is_quantised(type_name) else SPAN // 2)
    return count, count // weights * size


def is_long(type_name: str) -> bool:
    """Whether a stride is one block."""
    return block_shape(type_name)[0] >= SPAN


def offset_unit(type_name: str) -> int:
    """What a row's totals are multiplied by, for a type's offsets; 0 if it needs none.

    A long block's scales stand for offsets too, to make up for the lowest code in fewer steps than its spans would.
    """
    decoder = DECODERS[type_name]
    return 1 if type(decoder).offset is not Decoder.offset else decoder.lowest * is_long(type_name)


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
    """The blocks of a stride, where each lane reads from the one that holds its weight `i`."""

    def __init__(
        self, builder: ir.IRBuilder, pointer: ir.Value, type_name: str, i: np.ndarray, known: dict[str, ir.Value]
    ) -> None:
        super().__init__(builder, pointer, known)
        weights, size = block_shape(type_name)
        self._size, self._starts, self._lowest = stride(type_name)[1], i // weights * size, DECODERS[type_name].lowest

    def _load(self, offset: Value, element: ir.Type, size: int) -> ir.Value:
        """In whole registers, from which LLVM picks with fewer shuffles, and never past the blocks' end."""
        offset = offset + self._starts
        if np.ptp(offset) == 0:
            return super()._load(offset, element, size)
        wanted = (offset[:, None] + np.arange(size)).ravel()
        if _BY_HALVES and "avx2" in FEATURES and len(wanted) == 32 and np.ptp(wanted) >= 16:
            return self.builder.bitcast(self._by_halves(wanted), ir.VectorType(element, len(offset)))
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

    def _by_halves(self, wanted: np.ndarray) -> ir.Value:
        """Each half of the register picks from pieces of 16 bytes that are loaded into that half."""
        builder, kind, lanes = self.builder, ir.VectorType(BYTE, 16), np.arange(32)
        picked = ir.VectorType(BYTE, 32)(None)
        for starts in zip_longest(*(_pieces(half, self._size) for half in np.split(wanted, 2))):
            starts = tuple(max(filter(None, starts), default=0) if start is None else start for start in starts)
            low, high = (builder.load(address_of(builder, self.pointer, start, kind), align=1) for start in starts)
            both, places = emit_opaque(builder, shuffle(builder, low, lanes, high)), wanted - np.repeat(starts, 16)
            found = (places >= 0) & (places < 16)
            picked = shuffle(builder, picked, np.where(found, 32 + lanes // 16 * 16 + places, lanes), both)
        return picked


def _pieces(wanted: np.ndarray, size: int) -> list[int]:
    """The starts of the fewest loads of 16 that hold those bytes. Aligned ones are likelier to be needed again."""
    starts: list[int] = []
    for byte in np.unique(wanted).tolist():
        if not starts or byte >= starts[-1] + 16:
            starts.append(byte)
    aligned = np.unique(wanted // 16 * 16).tolist()
    return [min(start, size - 16) for start in (aligned if len(aligned) == len(starts) else starts)]


class ByteLanes(_Lanes, ByteBlock):
    def lookup(self, table: np.ndarray, index: Value) -> Value:
        """From a table without signs, so that taking `lowest` off afterwards cancels and costs nothing."""
        if table.dtype != np.int8:
            return super().lookup(table, index)
        return super().lookup((table.astype(int) - self._lowest).astype(np.int8), index) + self._lowest

    def _index(self, grid: np.ndarray, index: OfRun, run: int) -> Staged:
        """An index that is stored in two pieces is put together sooner in a wide vector, with all the block's."""
        if LANES < 16 or len(grid) <= _LARGEST_PLAIN_GRID:
            return super()._index(grid, index, run)
        return CpuBlock(self.builder, self._once("indices", self._stored_indices, grid, index)).word(2 * run)

    def _stored_indices(self, grid: np.ndarray, index: OfRun) -> ir.Value:
        """As early as the block's address is known, since it is slow to read a scalar from a vector just stored."""
        builder = self.builder
        slot = cgutils.alloca_once(builder, ir.VectorType(WORD, LONG_BLOCK // grid.shape[1]))
        with builder.goto_block(self.pointer.parent):
            builder.position_after(self.pointer)
            builder.store(self._all_indices(grid, index).llvm, slot)
        return emit_opaque(builder, builder.bitcast(slot, BYTE.as_pointer()))


class _SignsApart(ByteLanes):
    """Leaves a code's magnitude, for the values to take its sign."""

    signs: ir.Value | None = None

    def negated(self, values: Value, byte: Value, bit: Value) -> Value:
        self.signs = signs_of(byte, bit)
        return values


@dataclass(frozen=True)
class UnpackedSpan:
    codes: list[ir.Value]  # two registers of bytes: less the lowest code, or else magnitudes
    signs: list[ir.Value]  # of any magnitudes
    scale: ir.Value  # of each lane
    offsets: ir.Value | None  # a long block's meet the totals of whole groups, so its first spans bring them all


def _found_in(values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return (wanted[:, None] == values).argmax(1)


def emit_spans(
    builder: ir.IRBuilder, type_name: str, source: ir.Value, halves: ir.Value, *, apart: bool, as_bytes: bool
) -> Iterator[UnpackedSpan]:
    """With `apart`, no span keeps anything in registers for the next, since the caller needs them in between."""
    decoder, block_weights, known = DECODERS[type_name], block_shape(type_name)[0], dict[str, ir.Value]()
    reader = _SignsApart if as_bytes and NEGATES_BYTES and LANES == 8 else ByteLanes

    def read(kind: type[_Lanes], i: np.ndarray) -> tuple[CpuBlock, np.ndarray]:
        return kind(builder, source, type_name, i, known), i % block_weights

    def unpack(weights: np.ndarray) -> tuple[ir.Value, ir.Value | None]:
        block, i = read(reader if decoder.bytewise else _Lanes, weights)
        codes, signs = decoder.code(block, i), getattr(block, "signs", None)
        return builder.trunc((codes if signs else codes - decoder.lowest).llvm, ir.VectorType(BYTE, len(i))), signs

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
        offsets = None
        if apart and number:
            source, *slots = (emit_opaque(builder, pointer, anew=True) for pointer in (source, *slots))
        codes, signs = zip(*map(unpack, span), strict=True)
        if offset_unit(type_name) and not any(signs) and number * LANES < len(groups):
            offsets = shuffle(builder, builder.load(slots[-1]), (number * LANES + np.arange(LANES)) % len(groups))
        yield UnpackedSpan([*codes], [*filter(None, signs)], shuffle(builder, builder.load(slots[0]), order), offsets)
