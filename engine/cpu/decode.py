"""Expands stored weights to float32, and multiplies them by a vector without storing them. One code for all types."""

from collections.abc import Iterator

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from engine.cpu.launch import call_kernel
from engine.cpu.target import FEATURES, LANES
from engine.cpu.vector import (
    FLOATS,
    SINGLES,
    Pointer,
    address_of,
    at,
    call_llvm,
    emit_fma,
    emit_halves_to_singles,
    instructions,
)
from engine.staging import (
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
from engine.tensor_types import DECODERS, block_shape
from engine.tensor_types.decoder import Value

SUMMED_RUN = 16  # the smallest group of any type
_WORDS = ir.VectorType(WORD, 16)


class CpuBlock(StagedBlock):
    """Uses the processor's own float16 conversion and byte-table lookup where it has them."""

    def half_from_bits(self, bits: Staged) -> Staged:
        words = self.builder.trunc(bits.llvm, shaped_like(bits.llvm, WORD))
        return Staged(self.builder, emit_halves_to_singles(self.builder, words))

    def lookup(self, table: np.ndarray, index: Value) -> Value:
        lanes = lanes_of(index.llvm) if isinstance(index, Staged) else None
        if not lanes or table.shape != (16,) or table.dtype != np.int8 or "ssse3" not in FEATURES:
            return super().lookup(table, index)
        builder, sixteen = self.builder, ir.VectorType(BYTE, 16)
        indices = shuffle(builder, builder.trunc(index.llvm, shaped_like(index.llvm, BYTE)), np.arange(16) % lanes)
        found = call_llvm(builder, "x86.ssse3.pshuf.b.128", sixteen, sixteen(table.tolist()), indices)
        return self._widen(shuffle(builder, found, range(lanes)), signed=True)


class _Groups:
    """One block's scales and offsets, each computed for all its groups at once."""

    def __init__(self, builder: ir.IRBuilder, type_name: str, pointer: ir.Value) -> None:
        self.builder, self.decoder, self.block = builder, DECODERS[type_name], CpuBlock(builder, pointer)
        self.count = block_shape(type_name)[0] // self.decoder.group
        self.scales = self.decoder.scale(self.block, np.arange(self.count))
        self.offsets = self.decoder.offset(self.block, np.arange(self.count))

    def of_group(self, values: Value, g: int, lanes: int = LANES) -> ir.Value:
        if lanes_of(values.llvm):
            return shuffle(self.builder, values.llvm, [g] * lanes)
        return spread(self.builder, values.llvm, lanes)

    def codes(self, g: int, lanes: int, *, real: bool) -> Iterator[tuple[int, ir.Value]]:
        """The vectors of a group's codes, each with the index of its first weight."""
        for first in range(g * self.decoder.group, (g + 1) * self.decoder.group, lanes):
            yield first, emit(self.builder, self.decoder.code(self.block, first + np.arange(lanes)), lanes, real=real)


@instructions(types.int64)
def block_weights(builder: ir.IRBuilder, type_name: str) -> ir.Value:
    return ir.IntType(64)(block_shape(type_name)[0])


@instructions(types.int64)
def block_bytes(builder: ir.IRBuilder, type_name: str) -> ir.Value:
    return ir.IntType(64)(block_shape(type_name)[1])


@instructions(types.void)
def _decode_block(builder: ir.IRBuilder, type_name: str, source: ir.Value, target: ir.Value) -> None:
    groups, decoded = _Groups(builder, type_name, source), {}
    for g in range(groups.count):
        for first, weights in groups.codes(g, LANES, real=True):
            if groups.offsets is not None:
                weights = emit_fma(builder, weights, *(groups.of_group(v, g) for v in (groups.scales, groups.offsets)))
            elif groups.scales is not None:
                weights = builder.fmul(weights, groups.of_group(groups.scales, g))
            decoded[first] = weights
        # Stores come after a group's loads, which LLVM can then share without proving that nothing overlaps.
        for first in list(decoded):
            builder.store(decoded.pop(first), address_of(builder, target, first, FLOATS), align=4)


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


def _emit_pair_products(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Products of sixteen 16-bit integers, added in pairs into eight 32-bit ones."""
    if "avx2" in FEATURES:
        return call_llvm(builder, "x86.avx2.pmadd.wd", ir.VectorType(INTEGER, 8), a, b)
    products = builder.mul(*(builder.sext(side, ir.VectorType(INTEGER, 16)) for side in (a, b)))
    return builder.add(shuffle(builder, products, range(0, 16, 2)), shuffle(builder, products, range(1, 16, 2)))


def _padded(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """A vector of any length as one register with the same total."""
    lanes = value.type.count
    if lanes > LANES:
        return builder.fadd(*(shuffle(builder, value, half) for half in np.split(np.arange(lanes), 2)))
    return shuffle(builder, value, np.minimum(np.arange(LANES), lanes), value.type(None))


@instructions(SINGLES)
def dot_block(
    builder: ir.IRBuilder, type_name: str, source: ir.Value, x: ir.Value, run_sums: ir.Value, running: ir.Value
) -> ir.Value:
    """`running` plus a vector whose total is a block's dot product with x, which is float32 or int16.

    Codes meet x first and the scale is applied once a group. Offsets need only `run_sums`, x's sum over each run.
    """
    groups = _Groups(builder, type_name, source)
    chains = [running, None]  # two, so that a long block does not wait on one addition after another
    for g in range(groups.count):
        partial = None
        if x.type.pointee == SINGLE:
            for first, codes in groups.codes(g, LANES, real=True):
                values = builder.load(address_of(builder, x, first, FLOATS), align=4)
                partial = builder.fmul(codes, values) if partial is None else emit_fma(builder, codes, values, partial)
        else:
            for first, codes in groups.codes(g, 16, real=False):
                values = builder.load(address_of(builder, x, first, _WORDS), align=2)
                products = _emit_pair_products(builder, builder.trunc(codes, _WORDS), values)
                partial = products if partial is None else builder.add(partial, products)
            partial = _padded(builder, builder.sitofp(partial, ir.VectorType(SINGLE, 8)))
        scale = FLOATS([1.0] * LANES) if groups.scales is None else groups.of_group(groups.scales, g)
        chain = chains[g % 2]
        chains[g % 2] = builder.fmul(partial, scale) if chain is None else emit_fma(builder, partial, scale, chain)
    result = chains[0] if chains[1] is None else builder.fadd(*chains)
    if groups.offsets is None:
        return result
    runs = groups.count * groups.decoder.group // SUMMED_RUN
    offsets = shuffle(builder, emit(builder, groups.offsets, groups.count), np.arange(runs) * groups.count // runs)
    sums = builder.load(address_of(builder, run_sums, 0, offsets.type), align=4)
    return builder.fadd(result, _padded(builder, builder.fmul(offsets, sums)))
