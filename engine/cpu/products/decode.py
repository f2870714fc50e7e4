"""Expands stored weights to float32. One code serves all types."""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from engine.cpu.runtime.launch import call_kernel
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
    instructions,
)
from engine.tensor_types import DECODERS, block_shape
from engine.tensor_types.decoder import Block, Value
from engine.tensor_types.staging import (
    BYTE,
    INTEGER,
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


class CpuBlock(StagedBlock):
    """Uses the processor's own float16 conversion and byte-table lookup where it has them."""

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

    def point(self, grid: np.ndarray, index: Callable[[Block, Value], Value], i: Value) -> Value:
        """One index is worked out for each run, in scalars, and its whole row is one load."""
        builder, run, scalars = self.builder, grid.shape[1], StagedBlock(self.builder, self.pointer)
        (numbers, places), word = np.unique(i // run, return_inverse=True), ir.IntType(8 * run)
        table = builder.bitcast(self._constant_table(grid.ravel()), word.as_pointer())
        rows = ir.VectorType(word, len(numbers))(None)
        for place, number in enumerate(numbers.tolist()):
            row = builder.load(builder.gep(table, [index(scalars, number).llvm]), align=1)
            rows = builder.insert_element(rows, row, INTEGER(place))
        values = builder.bitcast(rows, ir.VectorType(BYTE, run * len(numbers)))
        return self._widen(shuffle(builder, values, places * run + i % run), signed=True)


class ByteBlock(CpuBlock):
    """Keeps every value in 8 bits, for a `bytewise` decoder's codes."""

    def _widen(self, value: ir.Value, *, signed: bool) -> Staged:
        return Staged(self.builder, value)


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
    row: int, scratch: Pointer, table: Pointer, ids: Pointer, out: Pointer, decode: int, width: int, row_bytes: int
) -> None:
    call_kernel(decode, width, scratch, at(table, ids[row] * row_bytes))
    for i in range(width):
        out[row * width + i] = scratch[i]
