"""The matrix product for one token: each weight is read from memory, used once and never stored.

Codes are unpacked 32 bytes at a time. Moving every fourth byte (every second, for int16 activations) to the top of
a wider lane costs one instruction, where widening them in order costs several, so x is rearranged to match instead.
A 64-byte register holds a whole chunk of int16, and there widening in order is the one instruction.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from engine.cpu.decode import CpuBlock, block_bytes, block_weights, group_values
from engine.cpu.target import FEATURES, LANES
from engine.cpu.vector import (
    FLOATS,
    SINGLES,
    Pointer,
    address_of,
    at,
    call_llvm,
    emit_fma,
    instructions,
    largest,
    load,
    maximum,
    prefetch,
    splat,
    total,
)
from engine.tensor_types import DECODERS, block_shape, is_quantised
from engine.tensor_types.decoder import Value
from engine.tensor_types.staging import BYTE, INTEGER, SINGLE, WORD, Staged, emit, lanes_of, shuffle, spread

HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
RUN = 16  # the smallest group of any type
_CHUNK = 32
_PAIRS = 16 if "avx512bw" in FEATURES else 8  # of int16 in a register
_INT16_PEAK = 16383  # four products with a code at the top of 16 bits then fit in 32
_PREFETCH_BYTES = 4096  # what a core reads in the time that memory takes to answer, with room to spare


class _ScaleBlock(CpuBlock):
    """Looks a float16 up, which keeps the vector units free."""

    def __init__(self, builder: ir.IRBuilder, pointer: ir.Value, halves: ir.Value) -> None:
        super().__init__(builder, pointer)
        self._halves = halves

    def half_from_bits(self, bits: Staged) -> Staged:
        return Staged(self.builder, self.builder.load(self.builder.gep(self._halves, [bits.llvm])))


class _ByteBlock(CpuBlock):
    def _widen(self, value: ir.Value, *, signed: bool) -> Staged:
        return Staged(self.builder, value)


def _order(lane_bytes: int) -> np.ndarray:
    """Which weight of a chunk each place takes."""
    registers = _CHUNK // (2 * _PAIRS) if lane_bytes == 2 else 4
    return np.arange(_CHUNK).reshape(-1, registers).T.ravel()


@instructions(types.void)
def _arrange_chunk(builder: ir.IRBuilder, x: ir.Value, target: ir.Value, factor: ir.Value) -> None:
    values = builder.load(address_of(builder, x, 0, ir.VectorType(SINGLE, _CHUNK)), align=4)
    if target.type.pointee == WORD:  # adding 1.5 * 2**23 leaves the nearest integer in the low bits
        shifted = (Staged(builder, values) * Staged(builder, factor) + 1.5 * 2**23).llvm
        values = builder.trunc(builder.bitcast(shifted, ir.VectorType(INTEGER, _CHUNK)), ir.VectorType(WORD, _CHUNK))
    arranged = shuffle(builder, values, _order(2 if target.type.pointee == WORD else 4))
    builder.store(arranged, address_of(builder, target, 0, arranged.type), align=2)


def arrange(
    row: int, scratch: Pointer, x: Pointer, arranged: Pointer, steps: Pointer, sums: Pointer, depth: int, rounds: bool
) -> None:
    """Prepare x for quantised weights: its values in the codes' order, and its sum over each run, for the offsets.

    Codes at the top of their lanes are 2**24 (or 2**8) times too large; `steps` undoes that and any rounding scale.
    """
    x, arranged, sums = at(x, row * depth), at(arranged, row * depth), at(sums, row * depth // RUN)
    peak, factor = splat(1e-30), np.float32(1)
    if rounds:
        for i in range(0, depth, LANES):
            peak = maximum(peak, maximum(load(x, i), 0.0 - load(x, i)))
        factor = np.float32(_INT16_PEAK) / largest(peak)
    gain = factor * np.float32(1 << 8 if rounds else 1 << 24)
    steps[row] = 1 / gain
    for i in range(0, depth, _CHUNK):
        _arrange_chunk(at(x, i), at(arranged, i), factor)
    for run in range(depth // RUN):
        running = splat(0)
        for i in range(0, RUN, LANES):
            running += load(x, run * RUN + i)
        sums[run] = total(running) * gain


def _emit_pair_products(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Products of 16-bit integers, added in pairs into 32-bit ones."""
    if "avx2" in FEATURES:
        name = "x86.avx512.pmaddw.d.512" if _PAIRS == 16 else "x86.avx2.pmadd.wd"
        return call_llvm(builder, name, ir.VectorType(INTEGER, _PAIRS), a, b)
    products = builder.mul(*(builder.sext(side, ir.VectorType(INTEGER, 16)) for side in (a, b)))
    return builder.add(shuffle(builder, products, range(0, 16, 2)), shuffle(builder, products, range(1, 16, 2)))


def _emit_float_dot(builder: ir.IRBuilder, vectors: list[ir.Value], x: ir.Value, first: int) -> ir.Value:
    result = None
    for i, vector in enumerate(vectors):
        values = builder.load(address_of(builder, x, first + i * LANES, FLOATS), align=4)
        result = builder.fmul(vector, values) if result is None else emit_fma(builder, vector, values, result)
    return result


def _emit_chunk_dot(builder: ir.IRBuilder, codes: ir.Value, x: ir.Value, first: int) -> ir.Value:
    """Floats whose total is the chunk's dot product. Each lane holds only a few neighbouring weights."""
    lane, lane_bytes, lanes = (WORD, 2, 2 * _PAIRS) if x.type.pointee == WORD else (INTEGER, 4, LANES)
    places = np.full((_CHUNK, lane_bytes), _CHUNK)  # past the codes, so 0
    places[:, -1] = _order(lane_bytes)
    kind = ir.VectorType(lane, lanes)
    parts = [
        builder.bitcast(shuffle(builder, codes, part, codes.type(None)), kind)
        for part in places.reshape(_CHUNK // lanes, -1)
    ]
    if lane == INTEGER:
        return _emit_float_dot(builder, [builder.sitofp(part, FLOATS) for part in parts], x, first)
    values = (builder.load(address_of(builder, x, first + i, kind), align=2) for i in range(0, _CHUNK, lanes))
    products = (_emit_pair_products(builder, *pair) for pair in zip(parts, values, strict=True))
    return builder.sitofp(reduce(builder.add, products), ir.VectorType(SINGLE, _PAIRS))


def _resized(builder: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    """A vector of another length with the same total."""
    count = value.type.count
    if count > lanes:
        return builder.fadd(*(shuffle(builder, value, half) for half in np.split(np.arange(count), 2)))
    return shuffle(builder, value, np.minimum(np.arange(lanes), count), value.type(None))


def _scale_reader(builder: ir.IRBuilder, scales: Value) -> Callable[[np.ndarray], ir.Value]:
    """Gives each lane its group's scale. Spreading one from memory is free, where from a register it takes shuffles."""
    if not lanes_of(scales.llvm):
        return partial(group_values, builder, scales)
    slot = cgutils.alloca_once(builder, scales.llvm.type)
    builder.store(scales.llvm, slot)
    slot = builder.bitcast(slot, SINGLE.as_pointer())
    hidden = builder.asm(ir.FunctionType(slot.type, [slot.type]), "", "=r,0", [slot], False)  # or LLVM skips the memory

    def read(groups: np.ndarray) -> ir.Value:
        if np.ptp(groups):
            return group_values(builder, scales, groups)
        return spread(builder, builder.load(address_of(builder, hidden, int(groups[0]), SINGLE)), len(groups))

    return read


@instructions(SINGLES)
def _dot_block(
    builder: ir.IRBuilder, type_name: str, source: ir.Value, x: ir.Value, sums: ir.Value, halves: ir.Value, running: Any
) -> ir.Value:
    """`running` plus a vector whose total is one block's dot product with x. Scales are applied after the codes."""
    decoder, (count, _) = DECODERS[type_name], block_shape(type_name)
    if not is_quantised(type_name):
        weights = [decoder.code(CpuBlock(builder, source), i).llvm for i in np.arange(count).reshape(-1, LANES)]
        return builder.fadd(running, _emit_float_dot(builder, weights, x, 0))
    groups, block = np.arange(count // decoder.group), (_ByteBlock if decoder.bytewise else CpuBlock)(builder, source)
    scales, offsets = (part(_ScaleBlock(builder, source, halves), groups) for part in (decoder.scale, decoder.offset))
    lanes, neighbours = (_PAIRS, _CHUNK // _PAIRS) if x.type.pointee == WORD else (LANES, 4)
    scale_of = _scale_reader(builder, scales)
    chains = [shuffle(builder, running, range(lanes))]  # a long block has two, so as not to wait on each addition
    chains += [chains[0].type([-0.0] * lanes)] * (count > 2 * _CHUNK)
    for chunk, i in enumerate(np.arange(count).reshape(-1, _CHUNK)):
        codes = builder.trunc(emit(builder, decoder.code(block, i), _CHUNK), ir.VectorType(BYTE, _CHUNK))
        scale = scale_of(np.resize(i[::neighbours], lanes) // decoder.group)
        turn = chunk % len(chains)
        chains[turn] = emit_fma(builder, _emit_chunk_dot(builder, codes, x, int(i[0])), scale, chains[turn])
    if offsets is not None:
        by_run = group_values(builder, offsets, np.arange(0, count, RUN) // decoder.group)
        run_sums = builder.load(address_of(builder, sums, 0, by_run.type), align=4)
        chains.append(_resized(builder, builder.fmul(by_run, run_sums), lanes))
    return _resized(builder, reduce(builder.fadd, chains[::-1]), LANES)


def multiply_vector(
    task: int,
    scratch: Pointer,
    x: Pointer,
    steps: Pointer,
    sums: Pointer,
    halves: Pointer,
    weights: Pointer,
    bias: Pointer,
    out: Pointer,
    experts: Pointer,
    type_name: str,
    depth: int,
    width: int,
    expert_bytes: int,
    tasks_a_row: int,
) -> None:
    """out[row] = steps[row] * x[row] @ weights[experts[row]].T + bias, for the task's share of the columns."""
    row, share = divmod(task, tasks_a_row)
    first, end = share * width // tasks_a_row, (share + 1) * width // tasks_a_row
    count, size = block_weights(type_name), block_bytes(type_name)
    x, sums = at(x, row * depth), at(sums, row * depth // RUN)
    source = at(weights, experts[row] * expert_bytes + first * (depth // count) * size)
    for column in range(first, end):
        even, odd = splat(0), splat(0)  # taking turns, so that a short block does not wait for the one before
        for block in range(depth // count):
            for line in range(0, size, 64):
                prefetch(source, _PREFETCH_BYTES + line)
            block_sums = at(sums, block * (count // RUN))
            even, odd = odd, _dot_block(type_name, source, at(x, block * count), block_sums, halves, even)
            source = at(source, size)
        out[row * width + column] = total(even + odd) * steps[row] + bias[column]
