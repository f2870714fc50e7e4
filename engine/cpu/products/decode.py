"""Expands stored weights to float32. One code serves all types."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from engine.cpu.runtime.launch import call_kernel
from engine.cpu.simd import small_grids
from engine.cpu.simd.quads import NEGATES_BYTES, emit_signed
from engine.cpu.simd.target import FEATURES, LANES
from engine.cpu.simd.vector import (
    FLOATS,
    Pointer,
    address_of,
    at,
    call_llvm,
    constant,
    emit_fma,
    emit_halves_to_singles,
    emit_opaque,
    instructions,
)
from engine.graph import Output
from engine.tensor_types import DECODERS, block_shape
from engine.tensor_types.decoder import OfRun, Value
from engine.tensor_types.staging import (
    BYTE,
    INTEGER,
    SINGLE,
    WORD,
    Staged,
    StagedBlock,
    emit,
    lanes_of,
    shaped_like,
    shuffle,
    spread,
)

HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
LONG_BLOCK = 256  # weights


class CpuBlock(StagedBlock):
    """Uses the processor's own float16 conversion and byte-table lookup where it has them."""

    def __init__(self, builder: ir.IRBuilder, pointer: ir.Value, known: dict[str, Any] | None = None) -> None:
        """`known` is what has been worked out for the whole block, for those who read it in several parts."""
        super().__init__(builder, pointer)
        self._known = {} if known is None else known

    def half_from_bits(self, bits: Staged) -> Staged:
        words = self.builder.trunc(bits.llvm, shaped_like(bits.llvm, WORD))
        return Staged(self.builder, emit_halves_to_singles(self.builder, words))

    def lookup(self, table: np.ndarray, index: Value) -> Value:
        lanes = lanes_of(index.llvm) if isinstance(index, Staged) else None
        if not lanes or table.shape != (16,) or table.dtype != np.int8 or "avx2" not in FEATURES:
            return super().lookup(table, index)
        if lanes > 32 and "avx512bw" not in FEATURES:
            return super().lookup(table, index)
        width, name = (64, "x86.avx512.pshuf.b.512") if lanes > 32 else (32, "x86.avx2.pshuf.b")
        builder, register = self.builder, ir.VectorType(BYTE, width)
        indices = shuffle(builder, builder.trunc(index.llvm, shaped_like(index.llvm, BYTE)), np.arange(width) % lanes)
        found = call_llvm(builder, name, register, register(table.tolist() * (width // 16)), indices)
        return self._widen(shuffle(builder, found, range(lanes)), signed=True)

    def two_words(self, offset: Value) -> Value:
        return Staged(self.builder, self._load(offset, INTEGER, 4))

    def point(self, grid: np.ndarray, index: OfRun, i: Value) -> Value:
        builder, run = self.builder, grid.shape[1]
        assert np.array_equal(i % run, np.arange(len(i)) % run), "a run was parted"
        runs = i[::run] // run
        if small_grids.is_small(grid):
            planes = self._once(
                "planes", lambda: small_grids.emit_planes(builder, grid, self._all_indices(grid, index))
            )
            return self._widen(small_grids.emit_values(builder, grid, planes, runs), signed=True)
        word = {4: SINGLE, 8: ir.DoubleType()}[run]  # x86 puts a float into a vector in one step
        # Or LLVM would load the table's address again for each row.
        table = self._once("grid", emit_opaque, builder, self._constant_table(grid.ravel()))
        table, rows = builder.bitcast(table, word.as_pointer()), ir.VectorType(word, len(runs))(None)
        for place, number in enumerate(runs.tolist()):
            row = builder.load(builder.gep(table, [self._index(grid, index, number).llvm]), align=1)
            rows = builder.insert_element(rows, row, INTEGER(place))
        return self._widen(builder.bitcast(rows, ir.VectorType(BYTE, len(i))), signed=True)

    def _index(self, grid: np.ndarray, index: OfRun, run: int) -> Staged:
        """In scalars, from a pointer of their own, or LLVM would pick them out of any vector that it has loaded."""
        return index(CpuBlock(self.builder, self._once("bytes", emit_opaque, self.builder, self.pointer)), run)

    def _all_indices(self, grid: np.ndarray, index: OfRun) -> Staged:
        return index(_WordBlock(self.builder, self.pointer), np.arange(LONG_BLOCK // grid.shape[1]))

    def eight_signs(self, seven: OfRun, i: Value, per_word: int) -> Value:
        signs = self._once("signs", self._all_signs, seven, per_word)
        return self._widen(shuffle(self.builder, signs, i // 8), signed=False)

    def _all_signs(self, seven: OfRun, per_word: int) -> ir.Value:
        """Runs that share a word take the same lane of several vectors, so that no word need be moved."""
        builder, kind = self.builder, ir.VectorType(BYTE, LONG_BLOCK // 8)
        block, runs = CpuBlock(builder, self.pointer), np.arange(0, kind.count, per_word)
        words = reduce(operator.or_, (seven(block, runs + k) << 8 * k for k in range(per_word))).llvm
        bits = builder.bitcast(builder.trunc(words, shaped_like(words, ir.IntType(8 * per_word))), kind)
        count = call_llvm(builder, f"ctpop.v{kind.count}i8", kind, bits)
        return (Staged(builder, bits) | Staged(builder, count) << 7).llvm

    def _once(self, name: str, make: Callable[..., Any], *arguments: object) -> Any:
        if name not in self._known:
            self._known[name] = make(*arguments)
        return self._known[name]


class _WordBlock(CpuBlock):
    """Keeps every value in 16 bits, for a grid's indices."""

    def _widen(self, value: ir.Value, *, signed: bool) -> Staged:
        return Staged(self.builder, self.builder.zext(value, shaped_like(value, WORD)))


class ByteBlock(CpuBlock):
    """Keeps every value in 8 bits, for a `bytewise` decoder's codes."""

    def _widen(self, value: ir.Value, *, signed: bool) -> Staged:
        return Staged(self.builder, value)

    def negated(self, values: Value, byte: Value, bit: Value) -> Value:
        if not (NEGATES_BYTES and len(bit) == 32):
            return super().negated(values, byte, bit)
        return Staged(self.builder, emit_signed(self.builder, values.llvm, signs_of(byte, bit)))


def signs_of(byte: Staged, bit: np.ndarray) -> ir.Value:
    """Bytes that are negative where that bit is set, and positive elsewhere. Adding carries the bit to the top."""
    return ((byte & (1 << bit)) + np.maximum(128 - (1 << bit), 1)).llvm


class ScaleBlock(CpuBlock):
    """Looks a float16 up in `HALVES`, which keeps the vector units free."""

    def __init__(self, builder: ir.IRBuilder, pointer: ir.Value, halves: ir.Value) -> None:
        super().__init__(builder, pointer)
        self._halves = halves

    def half_from_bits(self, bits: Staged) -> Staged:
        return Staged(self.builder, self.builder.load(self.builder.gep(self._halves, [bits.llvm])))


def group_values(builder: ir.IRBuilder, values: Staged, groups: np.ndarray) -> ir.Value:
    """From a block's scales or offsets, those of these groups, one a lane."""
    if lanes_of(values.llvm):
        return shuffle(builder, values.llvm, groups)
    return spread(builder, values.llvm, len(groups))


block_weights = constant(lambda name: block_shape(name)[0])
block_bytes = constant(lambda name: block_shape(name)[1])


@instructions(types.void)
def _decode_block(builder: ir.IRBuilder, type_name: str, source: ir.Value, target: ir.Value) -> None:
    decoder, block = DECODERS[type_name], CpuBlock(builder, source)
    groups = np.arange(block_shape(type_name)[0]).reshape(-1, decoder.group // LANES, LANES)
    scales, offsets = (part(block, np.arange(len(groups))) for part in (decoder.scale, decoder.offset))
    for g, vectors in enumerate(groups):
        # A group's loads all come before its stores, so LLVM can share them without proving that nothing overlaps.
        codes = [emit(builder, decoder.code(block, i), LANES, real=True) for i in vectors]
        factors = [group_values(builder, part, np.full(LANES, g)) for part in (scales, offsets) if part is not None]
        for i, weights in zip(vectors, codes, strict=True):
            if factors:
                weights = builder.fmul(weights, *factors) if offsets is None else emit_fma(builder, weights, *factors)
            builder.store(weights, address_of(builder, target, int(i[0]), FLOATS), align=4)


@instructions(types.CPointer(types.uint8))
def _spare_block(builder: ir.IRBuilder, type_name: str) -> ir.Value:
    kind = ir.ArrayType(ir.IntType(64), -(-block_shape(type_name)[1] // 8))
    return builder.bitcast(cgutils.alloca_once_value(builder, kind(None)), BYTE.as_pointer())


def decode_row(count: int, target: Pointer, source: Pointer, type_name: str) -> None:
    """Expand `count` weights, bit for bit as `gguf.dequantize` does. `target` has room for whole blocks."""
    weights, size = block_weights(type_name), block_bytes(type_name)
    for first in range(0, count, weights):
        block = source
        if count - first < weights:  # a float row that ends inside a block, perhaps at the end of the file
            block = _spare_block(type_name)
            for i in range((count - first) * size // weights):
                block[i] = source[i]
        _decode_block(type_name, block, at(target, first))
        source = at(source, size)


def embed_row(
    row: int, scratch: Pointer, table: Pointer, ids: Pointer, out: Output, decode: int, width: int, row_bytes: int
) -> None:
    call_kernel(decode, width, scratch, at(table, ids[row] * row_bytes))
    for i in range(width):
        out[row * width + i] = scratch[i]
