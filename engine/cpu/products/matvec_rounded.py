"""The fast matrix product for a few tokens: weights are unpacked once, exactly, and meet each row as integers.

Float weights take the same walk, with nothing rounded. Every row goes through the same arithmetic, so its bits do not
depend on the other rows. Columns that are multiplied together lie far apart, so that each is part of a long stream of
addresses: memory serves a few of those faster than one, or than many short ones.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from itertools import product

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from engine.backend import FEW_ROWS
from engine.cpu.products.decode import CpuBlock
from engine.cpu.products.rounded_rows import SPAN_VECTORS, steps_length
from engine.cpu.products.shares import share_of
from engine.cpu.products.spans import SPAN, UnpackedSpan, emit_spans, is_long, offset_unit, stride
from engine.cpu.products.split_blocks import block_adder
from engine.cpu.simd.pairs import WORDS, emit_multiply_add
from engine.cpu.simd.quads import emit_byte_products, emit_signed
from engine.cpu.simd.target import FEATURES, LANES
from engine.cpu.simd.tile import vector_at
from engine.cpu.simd.vector import (
    FLOATS,
    INTEGERS,
    Pointer,
    address_of,
    align_stack,
    at,
    constant,
    emit_fma,
    emit_opaque,
    emit_totals,
    instructions,
    prefetch,
    store,
)
from engine.graph import Output
from engine.tensor_types import DECODERS, is_quantised
from engine.tensor_types.staging import INTEGER

_INDEX = ir.IntType(64)
_AHEAD_BYTES = 96 * LANES  # of prefetching: wider registers get through more while memory answers
_FEWEST_ROWS, _MOST_ROWS, _ROW_FLOATS = 8, 32, 1 << 16  # of one pass over the weights, which a level 2 cache must hold


def crowd_of(rows: int) -> str:
    """A kernel is compiled for each number of rows whose sums fit in registers, and one more for any number."""
    return str(rows) if rows <= FEW_ROWS else "many"


def _rows(crowd: str) -> int:
    """How many are written out in the code."""
    return 1 if crowd == "many" else int(crowd)


def _columns(type_name: str, crowd: str) -> int:
    """How many are multiplied together. For several rows, or long blocks, the registers set the limit."""
    if not DECODERS[type_name].bytewise:
        return 1  # unpacking in 32 bits is too much code to repeat
    if crowd == "many":
        return LANES // 4
    if not is_quantised(type_name):  # it only waits for memory, which serves two streams of whole lines best
        return 4 if crowd == "1" and LANES < 16 else 2
    if crowd != "1":
        return LANES // 8
    return LANES // 4 if is_long(type_name) else 4


def suits(type_name: str, depth: int, width: int) -> bool:
    """Whether a matrix has the most columns that are taken together, and a whole stride in each."""
    count = stride(type_name)[0]
    return width >= 4 and depth >= count and (is_quantised(type_name) or depth % count == 0)


_columns_at_once, _rows_at_once, _is_many = constant(_columns), constant(_rows), constant("many".__eq__)
_bytes_ahead = constant(lambda name, crowd: _AHEAD_BYTES * max(1, LANES // 4 // _columns(name, crowd)))
_stride_bytes = constant(lambda name: stride(name)[1])
_steps_length = constant(lambda name, kind: steps_length(kind) * is_quantised(name))
_stride_length = constant(
    lambda name, kind: stride(name)[0] * (SPAN_VECTORS[kind] * LANES if is_quantised(name) else SPAN) // SPAN
)

Adder = Callable[[ir.Value, ir.Value], ir.Value]  # of a row and a vector of running sums, to the sums after


def _adders(
    builder: ir.IRBuilder, type_name: str, kind: str, source: ir.Value, halves: ir.Value, crowd: str
) -> Iterator[Adder]:
    """Unpacks one stride of a column, span by span, and gives what multiplies a row by each."""
    decoder, count = DECODERS[type_name], SPAN_VECTORS[kind]

    def add_floats(weights: list[ir.Value], row: ir.Value, running: ir.Value) -> ir.Value:
        for i, weight in enumerate(weights):
            running = emit_fma(
                builder, weight, builder.load(address_of(builder, row, i * LANES, FLOATS), align=4), running
            )
        return running

    def add_codes(number: int, span: UnpackedSpan, row: ir.Value, running: ir.Value) -> ir.Value:
        places = range(number * count * LANES, (number + 1) * count * LANES, LANES)
        *values, last = (builder.load(address_of(builder, row, place, INTEGERS)) for place in places)
        products, scale = INTEGERS(None) if offset_unit(type_name) else last, span.scale
        if kind == "int8":
            scale, largest = (
                builder.fmul(scale, builder.bitcast(values.pop(), FLOATS)),
                decoder.highest - decoder.lowest,
            )
            if span.signs:
                values, largest = [*map(partial(emit_signed, builder), values, span.signs)], decoder.highest
            products = emit_byte_products(builder, products, span.codes, values, largest)
        else:
            for sides in zip(span.codes, values, strict=True):
                products = emit_multiply_add(builder, products, *sides)
        if span.offsets is not None:
            running = emit_fma(builder, builder.bitcast(last, FLOATS), span.offsets, running)
        return emit_fma(builder, builder.sitofp(products, FLOATS), scale, running)

    if kind == "split":
        yield block_adder(builder, type_name, source, halves, for_many=crowd != "1")
    elif is_quantised(type_name):
        for number, span in enumerate(
            emit_spans(builder, type_name, source, halves, apart=crowd == "many", as_bytes=kind == "int8")
        ):
            yield partial(
                add_codes, number, span if kind == "int8" else replace(span, codes=_widened(builder, span.codes))
            )
    else:
        vectors = np.arange(stride(type_name)[0]).reshape(-1, LANES)
        yield partial(add_floats, [decoder.code(CpuBlock(builder, source), i).llvm for i in vectors])


def _widened(builder: ir.IRBuilder, registers: list[ir.Value]) -> list[ir.Value]:
    """Each one's even bytes, and then its odd ones."""
    low, eight = WORDS([255] * WORDS.count), WORDS([8] * WORDS.count)
    pairs = (builder.bitcast(register, WORDS) for register in registers)
    return [side for words in pairs for side in (builder.and_(words, low), builder.lshr(words, eight))]


@contextmanager
def _each_of(builder: ir.IRBuilder, count: ir.Value) -> Iterator[ir.Value]:
    """A loop of at least one turn. LLVM would unroll one whose count it could follow, and run out of registers."""
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(_INDEX)
    yield index
    following = builder.add(index, _INDEX(1))
    index.add_incoming(_INDEX(0), before)
    index.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed("<", emit_opaque(builder, following), count), body, after)
    builder.position_at_end(after)


@instructions(types.void)
def _add_stride(
    builder: ir.IRBuilder,
    type_name: str,
    kind: str,
    crowd: str,
    source: ir.Value,
    spacing: ir.Value,
    halves: ir.Value,
    x: ir.Value,
    length: ir.Value,
    rows: ir.Value,
    sums: ir.Value,
) -> None:
    """Add one stride of several columns, `spacing` bytes apart, to `sums`, which is [rows, columns] vectors."""
    sources = [
        builder.gep(source, [builder.mul(spacing, _INDEX(column))]) for column in range(_columns(type_name, crowd))
    ]
    columns = [_adders(builder, type_name, kind, source, halves, crowd) for source in sources]

    def add_to_row(span: Sequence[Adder], index: ir.Value) -> None:
        row = builder.gep(x, [builder.mul(index, length)])
        row_sums = builder.gep(sums, [builder.mul(index, _INDEX(len(span) * LANES))])
        slots = [address_of(builder, row_sums, column * LANES, FLOATS) for column in range(len(span))]
        results = [add(row, builder.load(slot)) for add, slot in zip(span, slots, strict=True)]
        if _rows(crowd) == FEW_ROWS and "avx512f" in FEATURES:  # or LLVM starts on all at once, and spills their sums
            results = [emit_opaque(builder, result, anew=True) for result in results]
        for result, slot in zip(results, slots, strict=True):
            builder.store(result, slot)

    if crowd == "1":  # nothing need be kept for another row
        fits = LANES == 16 or not is_long(type_name)  # the row in registers; if not, LLVM would copy it to the stack
        for column, adders in enumerate(columns):
            slot = address_of(builder, sums, column * LANES, FLOATS)
            row = x if fits else emit_opaque(builder, x, anew=True)
            builder.store(reduce(lambda running, add: add(row, running), adders, builder.load(slot)), slot)
        return
    for span in zip(*columns, strict=True):
        if crowd == "many":
            with _each_of(builder, rows) as index:
                add_to_row(span, index)
        else:
            for number in range(_rows(crowd)):
                add_to_row(span, _INDEX(number))


@instructions(types.CPointer(types.float32))
def _room_for_sums(builder: ir.IRBuilder, type_name: str, crowd: str, scratch: ir.Value) -> ir.Value:
    """Those of a few rows become registers."""
    room = (
        scratch if crowd == "many" else cgutils.alloca_once(builder, FLOATS, _rows(crowd) * _columns(type_name, crowd))
    )
    return builder.bitcast(room, scratch.type)


@instructions(types.void)
def _finish(
    builder: ir.IRBuilder,
    type_name: str,
    kind: str,
    crowd: str,
    sums: ir.Value,
    x: ir.Value,
    length: ir.Value,
    bias: ir.Value,
    out: ir.Value,
    width: ir.Value,
    apart: ir.Value,
) -> None:
    """Total the vectors of sums of `_rows`, all together, and leave zeros for the next columns."""
    places, vectors = [*product(range(_rows(crowd)), range(_columns(type_name, crowd)))], []
    for i, (row, _) in enumerate(places):
        vectors.append(builder.load(slot := address_of(builder, sums, i * LANES, FLOATS)))
        builder.store(FLOATS(None), slot)
        if is_quantised(type_name) and steps_length(kind):
            vectors[i] = builder.fmul(vectors[i], builder.load(vector_at(builder, x, row, length)))
    totals = emit_totals(builder, vectors)
    offsets = [builder.mul(apart, _INDEX(column)) for column in range(_columns(type_name, crowd))]
    biases = [builder.load(builder.gep(bias, [offset])) for offset in offsets]
    for i, (row, column) in enumerate(places):
        target = builder.gep(out, [builder.add(builder.mul(width, _INDEX(row)), offsets[column])])
        builder.store(builder.fadd(builder.extract_element(totals, INTEGER(i)), biases[column]), target)


def multiply_rows(
    task: int,
    scratch: Pointer,
    x: Pointer,
    halves: Pointer,
    weights: Pointer,
    bias: Pointer,
    out: Output,
    experts: Pointer,
    starts: Pointer,
    type_name: str,
    kind: str,
    crowd: str,
    length: int,
    width: int,
    row_bytes: int,
    expert_bytes: int,
    edges: Pointer,
) -> None:
    """out = x @ weights.T + bias, for a share of the columns. An expert's first slot does the work of all its slots.

    Unless the `crowd` is "many", each expert has that many slots or none.
    """
    align_stack()
    size, columns = _stride_bytes(type_name), _columns_at_once(type_name, crowd)
    apart, turns = width // columns, width // columns + width % columns  # a few may repeat, with the same bits
    slot, begin, end = share_of(task, edges, turns)
    expert, sums = experts[slot], _room_for_sums(type_name, crowd, scratch)
    if slot != starts[expert]:
        return
    weights, most = at(weights, expert * expert_bytes), max(_FEWEST_ROWS, min(_MOST_ROWS, _ROW_FLOATS // length))
    for first in range(slot, starts[expert + 1], most):
        rows = min(most, starts[expert + 1] - first) if _is_many(crowd) else _rows_at_once(crowd)
        for i in range(rows * columns):
            store(sums, i * LANES, 0.0)
        for column in range(begin, end):
            source, values = at(weights, column * row_bytes), at(x, first * length + _steps_length(type_name, kind))
            for byte in range(0, row_bytes, size):
                for c in range(columns):
                    for line in range(0, size, 64):
                        prefetch(source, c * apart * row_bytes + byte + _bytes_ahead(type_name, crowd) + line)
                start = at(source, min(byte, row_bytes - size))
                _add_stride(type_name, kind, crowd, start, apart * row_bytes, halves, values, length, rows, sums)
                values = at(values, _stride_length(type_name, kind))
            for i in range(0, rows, _rows_at_once(crowd)):
                own, row = at(sums, i * columns * LANES), at(x, (first + i) * length)
                target = at(out, (first + i) * width + column)
                _finish(type_name, kind, crowd, own, row, length, at(bias, column), target, width, apart)
