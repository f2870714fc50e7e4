"""The exact matrix product for a few tokens: each weight is read from memory once, and never stored.

Codes are unpacked 32 bytes at a time. Moving every fourth byte to the top of a wider lane costs one instruction,
where widening them in order costs several, so x is rearranged to match instead.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from engine.cpu.products.decode import ByteBlock, CpuBlock, ScaleBlock, block_bytes, block_weights, group_values
from engine.cpu.products.shares import share_of
from engine.cpu.simd.target import LANES
from engine.cpu.simd.vector import (
    FLOATS,
    INTEGERS,
    SINGLES,
    Pointer,
    address_of,
    align_stack,
    at,
    emit_fma,
    emit_opaque,
    instructions,
    load,
    prefetch,
    splat,
    total,
)
from engine.graph import Output
from engine.tensor_types import DECODERS, block_shape, is_quantised
from engine.tensor_types.decoder import Value
from engine.tensor_types.staging import BYTE, SINGLE, emit, lanes_of, shuffle, spread

RUN = 16  # the smallest group of any type
_CHUNK = 32
_ORDER = np.arange(_CHUNK).reshape(-1, 4).T.ravel()  # which weight of a chunk each place takes
GAIN = float(1 << 24)  # of a code at the top of its lane
_PREFETCH_BYTES = 4096  # what a core reads in the time that memory takes to answer, with room to spare


@instructions(types.void)
def _arrange_chunk(builder: ir.IRBuilder, x: ir.Value, target: ir.Value) -> None:
    values = builder.load(address_of(builder, x, 0, ir.VectorType(SINGLE, _CHUNK)), align=4)
    builder.store(shuffle(builder, values, _ORDER), address_of(builder, target, 0, values.type), align=4)


def arrange(row: int, scratch: Pointer, x: Pointer, arranged: Output, sums: Output, depth: int) -> None:
    """Prepare x for quantised weights: its values in the codes' order, and its sum over each run, for the offsets."""
    x, arranged, sums = at(x, row * depth), at(arranged, row * depth), at(sums, row * depth // RUN)
    for i in range(0, depth, _CHUNK):
        _arrange_chunk(at(x, i), at(arranged, i))
    for run in range(depth // RUN):
        running = splat(0)
        for i in range(0, RUN, LANES):
            running += load(x, run * RUN + i)
        sums[run] = total(running) * np.float32(GAIN)


def _emit_float_dot(builder: ir.IRBuilder, vectors: list[ir.Value], x: ir.Value, first: int) -> ir.Value:
    result = None
    for i, vector in enumerate(vectors):
        values = builder.load(address_of(builder, x, first + i * LANES, FLOATS), align=4)
        result = builder.fmul(vector, values) if result is None else emit_fma(builder, vector, values, result)
    return result


def _emit_chunk_dot(builder: ir.IRBuilder, codes: ir.Value, x: ir.Value, first: int) -> ir.Value:
    """Floats whose total is the chunk's dot product. Each lane holds only a few neighbouring weights."""
    places = np.full((_CHUNK, 4), _CHUNK)  # past the codes, so 0
    places[:, -1] = _ORDER
    parts = (shuffle(builder, codes, part, codes.type(None)) for part in places.reshape(_CHUNK // LANES, -1))
    return _emit_float_dot(
        builder, [builder.sitofp(builder.bitcast(part, INTEGERS), FLOATS) for part in parts], x, first
    )


def _resized(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """A vector of LANES with the same total."""
    count = value.type.count
    if count > LANES:
        return builder.fadd(*(shuffle(builder, value, half) for half in np.split(np.arange(count), 2)))
    return shuffle(builder, value, np.minimum(np.arange(LANES), count), value.type(None))


def _scale_reader(builder: ir.IRBuilder, scales: Value) -> Callable[[np.ndarray], ir.Value]:
    """Gives each lane its group's scale. Spreading one from memory is free, where from a register it takes shuffles."""
    if not lanes_of(scales.llvm):
        return partial(group_values, builder, scales)
    slot = cgutils.alloca_once(builder, scales.llvm.type)
    builder.store(scales.llvm, slot)
    slot = builder.bitcast(slot, SINGLE.as_pointer())
    hidden = emit_opaque(builder, slot)  # or LLVM skips the memory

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
    groups, block = np.arange(count // decoder.group), (ByteBlock if decoder.bytewise else CpuBlock)(builder, source)
    scales, offsets = (part(ScaleBlock(builder, source, halves), groups) for part in (decoder.scale, decoder.offset))
    scale_of = _scale_reader(builder, scales)
    chains = [running]
    if count > 2 * _CHUNK:  # two, so as not to wait on each addition
        chains.append(FLOATS([-0.0] * LANES))
    for chunk, i in enumerate(np.arange(count).reshape(-1, _CHUNK)):
        codes = builder.trunc(emit(builder, decoder.code(block, i), _CHUNK), ir.VectorType(BYTE, _CHUNK))
        scale = scale_of(np.resize(i[::4], LANES) // decoder.group)
        turn = chunk % len(chains)
        chains[turn] = emit_fma(builder, _emit_chunk_dot(builder, codes, x, int(i[0])), scale, chains[turn])
    if offsets is not None:
        by_run = group_values(builder, offsets, np.arange(0, count, RUN) // decoder.group)
        run_sums = builder.load(address_of(builder, sums, 0, by_run.type), align=4)
        chains.append(_resized(builder, builder.fmul(by_run, run_sums)))
    return reduce(builder.fadd, chains[::-1])


def multiply_vectors(
    task: int,
    scratch: Pointer,
    x: Pointer,
    sums: Pointer,
    halves: Pointer,
    weights: Pointer,
    bias: Pointer,
    out: Output,
    experts: Pointer,
    starts: Pointer,
    type_name: str,
    depth: int,
    width: int,
    expert_bytes: int,
    edges: Pointer,
    step: float,
) -> None:
    """out = x @ weights.T + bias, for a share of the columns. An expert's first slot does the work of all its slots."""
    align_stack()
    slot, begin, end = share_of(task, edges, width)
    expert, count, size = experts[slot], block_weights(type_name), block_bytes(type_name)
    if slot != starts[expert]:
        return
    for column in range(begin, end):
        for row in range(slot, starts[expert + 1]):  # the later ones find the column in the cache
            source = at(weights, expert * expert_bytes + column * (depth // count) * size)
            values, row_sums = at(x, row * depth), at(sums, row * depth // RUN)
            even, odd = splat(0), splat(0)  # taking turns, so that a short block does not wait for the one before
            for block in range(depth // count):
                for line in range(0, size, 64):
                    prefetch(source, _PREFETCH_BYTES + line)
                block_sums = at(row_sums, block * (count // RUN))
                even, odd = odd, _dot_block(type_name, source, at(values, block * count), block_sums, halves, even)
                source = at(source, size)
            out[row * width + column] = total(even + odd) * step + bias[column]
