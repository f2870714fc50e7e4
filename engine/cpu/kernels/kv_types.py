"""How each type of KV cache is written and read: small functions that the attention kernels take as constants."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from engine.cpu.products.decode import CpuBlock
from engine.cpu.simd.target import LANES
from engine.cpu.simd.vector import (
    FLOATS,
    SINGLES,
    Pointer,
    Vector,
    address_of,
    at,
    call_llvm,
    copy,
    emit_fma,
    emit_fold,
    emit_singles_to_halves,
    fma,
    inlined,
    instructions,
    load,
    splat,
    store,
)
from engine.graph import Output
from engine.tensor_types import DECODERS, block_shape, is_quantised
from engine.tensor_types.staging import BYTE, INTEGER, SINGLE, WORD, Staged, emit, shuffle, spread

GROUP = 32  # the values in a block of either quantised type
_RUN = 4 * LANES  # floats that stay in registers together
_VALUES, _WORDS = ir.VectorType(SINGLE, GROUP), ir.VectorType(INTEGER, GROUP)


class Codec(NamedTuple):
    """A row is one head of one position: `size` values, in `length` elements of the cache."""

    write: Any  # (values, row, size)
    read: Any  # (row, values, size)
    dot: Any  # (q, row, group, count, running): adds the products of `count` values of that group to a vector of sums
    mix: Any  # (weights, rows, count, length, sums, size): adds the weighted rows to the sums


@inlined
def _dot_floats(q: Pointer, row: Pointer, group: int, count: int, running: Vector) -> Vector:
    for i in range(0, GROUP, LANES):
        running = fma(load(q, group * GROUP + i, count - i), load(row, group * GROUP + i, count - i), running)
    return running


@inlined
def _mix_floats(weights: Pointer, rows: Pointer, count: int, length: int, sums: Pointer, size: int) -> None:
    whole = size - size % _RUN
    for i in range(0, whole, _RUN):
        run = at(sums, i)
        a, b, c, d = load(run, 0), load(run, LANES), load(run, 2 * LANES), load(run, 3 * LANES)
        for j in range(count):
            row, weight = at(rows, j * length + i), splat(weights[j])
            a, b = fma(weight, load(row, 0), a), fma(weight, load(row, LANES), b)
            c, d = fma(weight, load(row, 2 * LANES), c), fma(weight, load(row, 3 * LANES), d)
        store(run, 0, a)
        store(run, LANES, b)
        store(run, 2 * LANES, c)
        store(run, 3 * LANES, d)
    for i in range(whole, size, LANES):
        a = load(sums, i)
        for j in range(count):
            a = fma(weights[j], load(rows, j * length + i, size - i), a)
        store(sums, i, a)


def _in_steps(builder: ir.IRBuilder, values: ir.Value, scale: ir.Value) -> Staged:
    """Each value times the scale's inverse, as ggml has it. 0 where that is too large to convert, or not a number."""
    steps = builder.fmul(values, spread(builder, builder.fdiv(SINGLE(1), scale), GROUP))
    size = call_llvm(builder, f"fabs.v{GROUP}f32", _VALUES, steps)
    return Staged(
        builder, builder.select(builder.fcmp_ordered("<", size, _VALUES([128.0] * GROUP)), steps, _VALUES(None))
    )


def _truncated(value: Staged) -> Staged:
    return Staged(value.builder, value.builder.fptosi(value.llvm, _WORDS))


def _encode_q8_0(builder: ir.IRBuilder, values: ir.Value, extreme: ir.Value) -> tuple[ir.Value, ir.Value]:
    scale = builder.fdiv(call_llvm(builder, "fabs.f32", SINGLE, extreme), SINGLE(127))
    steps = _in_steps(builder, values, scale)
    return scale, (_truncated(steps * 2.0) - _truncated(steps)).llvm  # rounds halves away from zero


def _encode_q4_0(builder: ir.IRBuilder, values: ir.Value, extreme: ir.Value) -> tuple[ir.Value, ir.Value]:
    scale = builder.fdiv(extreme, SINGLE(-8))
    codes = _truncated(_in_steps(builder, values, scale) + 8.5)
    codes -= codes >> 4  # 16 becomes 15
    low, high = (Staged(builder, shuffle(builder, codes.llvm, half)) for half in np.split(np.arange(GROUP), 2))
    return scale, (low | high << 4).llvm


@instructions(types.void)
def _write_block(builder: ir.IRBuilder, type_name: str, source: ir.Value, block: ir.Value) -> None:
    """The scale comes from the first value of the largest size. Sizes are compared as bits, so that a NaN wins."""
    values = builder.load(address_of(builder, source, 0, _VALUES), align=4)
    sizes = builder.and_(builder.bitcast(values, _WORDS), _WORDS([0x7FFFFFFF] * GROUP))
    largest = emit_fold(builder, sizes, lambda a, b: builder.select(builder.icmp_signed("<", a, b), b, a))
    places = builder.bitcast(builder.icmp_signed("==", sizes, spread(builder, largest, GROUP)), INTEGER)
    extreme = builder.load(builder.gep(source, [builder.cttz(places, ir.IntType(1)(1))]))
    scale, codes = {"Q8_0": _encode_q8_0, "Q4_0": _encode_q4_0}[type_name](builder, values, extreme)
    half = builder.extract_element(emit_singles_to_halves(builder, spread(builder, scale, LANES)), INTEGER(0))
    builder.store(half, address_of(builder, block, 0, WORD), align=2)
    packed = builder.trunc(codes, ir.VectorType(BYTE, codes.type.count))
    builder.store(packed, address_of(builder, block, 2, packed.type), align=1)


def _unpacked(builder: ir.IRBuilder, type_name: str, pointer: ir.Value) -> tuple[Any, dict[int, ir.Value]]:
    """A block's scale, and its codes as vectors of floats, by the index of each one's first."""
    decoder, block = DECODERS[type_name], CpuBlock(builder, pointer)
    vectors = np.arange(GROUP).reshape(-1, LANES)
    return decoder.scale(block, 0), {int(i[0]): emit(builder, decoder.code(block, i), real=True) for i in vectors}


@instructions(types.void)
def _read_block(builder: ir.IRBuilder, type_name: str, block: ir.Value, target: ir.Value) -> None:
    scale, codes = _unpacked(builder, type_name, block)
    for i, vector in codes.items():
        builder.store(
            builder.fmul(vector, emit(builder, scale, LANES)), address_of(builder, target, i, FLOATS), align=4
        )


@instructions(SINGLES)
def _add_product(builder: ir.IRBuilder, type_name: str, block: ir.Value, q: ir.Value, running: ir.Value) -> ir.Value:
    scale, codes = _unpacked(builder, type_name, block)
    product = None
    for i, vector in codes.items():
        query = builder.load(address_of(builder, q, i, FLOATS), align=4)
        product = builder.fmul(vector, query) if product is None else emit_fma(builder, vector, query, product)
    return emit_fma(builder, product, emit(builder, scale, LANES), running)


@instructions(types.void)
def _mix_blocks(
    builder: ir.IRBuilder,
    type_name: str,
    weights: ir.Value,
    first: ir.Value,
    count: ir.Value,
    stride: ir.Value,
    sums: ir.Value,
) -> None:
    """Add `count` weighted blocks, `stride` bytes apart, to one block's worth of sums, which stay in registers."""
    places = {i: address_of(builder, sums, i, FLOATS) for i in range(0, GROUP, LANES)}
    running = {i: cgutils.alloca_once_value(builder, builder.load(place, align=4)) for i, place in places.items()}
    with cgutils.for_range(builder, count) as loop:
        scale, codes = _unpacked(builder, type_name, builder.gep(first, [builder.mul(loop.index, stride)]))
        weight = emit(builder, scale * Staged(builder, builder.load(builder.gep(weights, [loop.index]))), LANES)
        for i, vector in codes.items():
            builder.store(emit_fma(builder, vector, weight, builder.load(running[i])), running[i])
    for i, place in places.items():
        builder.store(builder.load(running[i]), place, align=4)


@cache
def codec(type_name: str) -> Codec:
    if not is_quantised(type_name):
        return Codec(copy, copy, _dot_floats, _mix_floats)
    block_bytes = block_shape(type_name)[1]

    def write(values: Pointer, row: Pointer, size: int) -> None:
        for b in range(size // GROUP):
            _write_block(type_name, at(values, b * GROUP), at(row, b * block_bytes))

    def read(row: Pointer, values: Pointer, size: int) -> None:
        for b in range(size // GROUP):
            _read_block(type_name, at(row, b * block_bytes), at(values, b * GROUP))

    def dot(q: Pointer, row: Pointer, group: int, count: int, running: Vector) -> Vector:
        return _add_product(type_name, at(row, group * block_bytes), at(q, group * GROUP), running)

    def mix(weights: Pointer, rows: Pointer, count: int, length: int, sums: Pointer, size: int) -> None:
        for b in range(size // GROUP):
            _mix_blocks(type_name, weights, at(rows, b * block_bytes), count, length, at(sums, b * GROUP))

    def named(function: Callable[..., Any]) -> Any:
        """The kernels' cache knows a function by its name alone."""
        function.__name__ = function.__qualname__ = f"{function.__name__}_{type_name}"
        return inlined(function)

    return Codec(named(write), named(read), named(dot), named(mix))


def round_rows(
    rows: range,
    scratch: Pointer,
    write: Any,
    read: Any,
    x: Pointer,
    held: Output,
    out: Output,
    size: int,
    length: int,
) -> None:
    """`held` has room for a row of the cache's type for each row of x."""
    for row in rows:
        write(at(x, row * size), at(held, row * length), size)
        read(at(held, row * length), at(out, row * size), size)


@instructions(SINGLES)
def _hadamard_of_lanes(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    lanes = np.arange(LANES)
    for apart in 1 << np.arange(LANES.bit_length() - 1):
        signs = FLOATS(np.where(lanes & apart, -1.0, 1.0).tolist())
        value = emit_fma(builder, value, signs, shuffle(builder, value, lanes ^ apart))
    return value


def hadamard(runs: range, scratch: Pointer, x: Pointer, out: Output, size: int, factor: float) -> None:
    """Replaces each pair of values by their sum and difference, for pairs 1, 2, 4 and more apart."""
    for run in runs:
        target = at(out, run * size)
        for i in range(0, size, LANES):
            store(target, i, _hadamard_of_lanes(load(x, run * size + i) * factor))
        apart = LANES
        while apart < size:
            for i in range(0, size, LANES):
                if i & apart == 0:
                    first, second = load(target, i), load(target, i + apart)
                    store(target, i, first + second)
                    store(target, i + apart, first - second)
            apart *= 2
