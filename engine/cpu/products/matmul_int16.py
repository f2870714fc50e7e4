"""The fast matrix product for a batch: both sides are rounded to 16-bit integers, a run of the depth at a time.

Each run of a row, and of a column, is scaled by its Euclidean length. No dot product is more than the product of the
lengths, so a whole run is summed in 32 bits and cannot overflow, whatever the values are. Runs depend on the matrix
alone, and so a row's bits do not depend on the batch.
"""

import math

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from engine.cpu.products.slabs import MAX_DEPTH, SLAB, STRIDE, copy_tile, decode_lanes, open_tile, part_of
from engine.cpu.simd.pairs import PEAK, WORDS, emit_multiply_add, emit_peak, emit_rounded
from engine.cpu.simd.target import INSTRUCTION_SET, LANES, LINE, TILE_COLUMNS, TILE_ROWS, TILE_VECTORS
from engine.cpu.simd.tile import transpose_into_panels, vector_at
from engine.cpu.simd.vector import (
    FLOATS,
    INTEGERS,
    Pointer,
    address_of,
    as_singles,
    at,
    call_llvm,
    emit_fma,
    emit_opaque,
    fma,
    instructions,
    load,
    prefetch,
    round_up,
    splat,
    store,
    total,
)
from engine.graph import Output
from engine.tensor_types.staging import INTEGER, Staged, shuffle, spread

RUN = 64  # longer ones are hardly faster, and their coarser steps change more choices of experts
SLAB_LENGTH = SLAB // 2 + SLAB // RUN  # of a rounded row, in 32-bit values: the pairs, then the steps
_PANEL_LENGTH = (1 + RUN // 2) * TILE_COLUMNS  # of one run: the steps, then the pairs
_ROW_LENGTH, _COLUMN_LENGTH = 32750, 65500  # rounding adds at most 4 to each, and their product stays under 2**31
_LEAST_SQUARE = 1e-30  # a run of zeros needs a length too
_UNROLL = 4
_HAS_16_REGISTERS = INSTRUCTION_SET == "avx2" and LANES == 8  # too few for LLVM to regroup the integer sums in


@instructions(types.void)
def _store_pairs(builder: ir.IRBuilder, target: ir.Value, first: ir.Value, second: ir.Value, factor: ir.Value) -> None:
    low, high = (builder.bitcast(emit_rounded(builder, v, as_singles(builder, factor)), WORDS) for v in (first, second))
    builder.store(shuffle(builder, low, range(0, 4 * LANES, 2), high), address_of(builder, target, 0, WORDS), align=4)


def round_rows(rows: range, scratch: Pointer, x: Pointer, rounded: Output, count: int, depth: int) -> None:
    """`rounded` is [slabs, count, SLAB_LENGTH]. A NaN or an infinity spoils its step, and so the results."""
    for row in rows:
        for k in range(0, depth, RUN):
            values, target = at(x, row * depth + k), at(rounded, (k // SLAB * count + row) * SLAB_LENGTH)
            if depth - k < RUN:
                for i in range(RUN):
                    scratch[i] = values[i] if k + i < depth else 0
                values = scratch
            squares = splat(_LEAST_SQUARE)
            for i in range(0, RUN, LANES):
                squares = fma(load(values, i), load(values, i), squares)
            step = math.sqrt(total(squares)) * np.float32(1 / _ROW_LENGTH)
            target[SLAB // 2 + k % SLAB // RUN], factor = step, np.float32(1) / step
            for i in range(0, RUN, 2 * LANES):
                _store_pairs(at(target, (k % SLAB + i) // 2), load(values, i), load(values, i + LANES), factor)


@instructions(types.void)
def _round_columns(builder: ir.IRBuilder, source: ir.Value, panel: ir.Value) -> None:
    """One run of LANES columns, from a panel of floats to one of steps and pairs."""

    def line(k: int) -> ir.Value:
        return builder.load(address_of(builder, source, k * TILE_COLUMNS, FLOATS))

    squares, peak = [FLOATS([_LEAST_SQUARE] * LANES)] * 4, FLOATS(None)
    for k in range(RUN):
        squares[k % 4], peak = emit_fma(builder, line(k), line(k), squares[k % 4]), emit_peak(builder, peak, line(k))
    square = builder.fadd(builder.fadd(*squares[:2]), builder.fadd(*squares[2:]))
    length = Staged(builder, call_llvm(builder, f"sqrt.v{LANES}f32", FLOATS, square))
    steps = emit_peak(builder, (Staged(builder, peak) * (1 / (PEAK - 1))).llvm, (length * (1 / _COLUMN_LENGTH)).llvm)
    factors = builder.fdiv(FLOATS([1.0] * LANES), steps)
    builder.store(steps, address_of(builder, panel, 0, FLOATS))
    for k in range(0, RUN, 2):
        low, high = (Staged(builder, emit_rounded(builder, line(k + side), factors)) for side in (0, 1))
        builder.store(
            (low & 0xFFFF | high << 16).llvm, address_of(builder, panel, (1 + k // 2) * TILE_COLUMNS, INTEGERS)
        )


@instructions(types.void)
def _multiply_tile(
    builder: ir.IRBuilder,
    x: ir.Value,
    x_steps: ir.Value,
    panel: ir.Value,
    addend: ir.Value,
    addend_stride: ir.Value,
    out: ir.Value,
    out_stride: ir.Value,
) -> None:
    """out = x @ panel + addend, for one run of TILE_ROWS rows."""
    index = out_stride.type
    sums = [[cgutils.alloca_once_value(builder, INTEGERS(None)) for _ in range(TILE_VECTORS)] for _ in range(TILE_ROWS)]
    with cgutils.for_range_slice(builder, index(0), index(RUN // 2), index(_UNROLL)) as (k, _):
        lines, values = builder.gep(panel, [builder.mul(k, index(TILE_COLUMNS))]), builder.gep(x, [k])
        for ahead in range(_UNROLL):
            places = range((1 + ahead) * TILE_COLUMNS, (2 + ahead) * TILE_COLUMNS, LANES)
            weights = [builder.load(address_of(builder, lines, place, INTEGERS)) for place in places]
            for row, row_sums in enumerate(sums):
                pair = builder.load(address_of(builder, values, row * SLAB_LENGTH + ahead, INTEGER))
                for weight, running in zip(weights, row_sums, strict=True):
                    added = emit_multiply_add(builder, builder.load(running), weight, spread(builder, pair, LANES))
                    builder.store(emit_opaque(builder, added) if _HAS_16_REGISTERS else added, running)
    column_steps = [builder.load(address_of(builder, panel, v * LANES, FLOATS)) for v in range(TILE_VECTORS)]
    for row in range(TILE_ROWS):
        row_step = spread(builder, builder.load(builder.gep(x_steps, [index(row * SLAB_LENGTH)])), LANES)
        for v, steps in enumerate(column_steps):
            products = builder.fmul(builder.sitofp(builder.load(sums[row][v]), FLOATS), steps)
            before = builder.load(vector_at(builder, addend, row, addend_stride, v * LANES), align=4)
            result = emit_fma(builder, products, row_step, before)
            builder.store(result, vector_at(builder, out, row, out_stride, v * LANES), align=4)


def multiply_rounded(
    task: int,
    scratch: Pointer,
    x: Pointer,
    x_rows: int,
    weights: Pointer,
    bias: Pointer,
    out: Output,
    starts: Pointer,
    decode: int,
    depth: int,
    width: int,
    row_bytes: int,
    expert_bytes: int,
    step_bytes: int,
    task_columns: int,
) -> None:
    """As `matmul.multiply`, on what `round_rows` made, which has room for a whole tile after the last row."""
    part, first_row, end_row, first, columns = part_of(task, starts, width, task_columns)
    if first_row == end_row:
        return
    decoded, edge = scratch, at(scratch, LANES * STRIDE)
    floats = at(edge, TILE_ROWS * TILE_COLUMNS)
    panels = at(floats, RUN * TILE_COLUMNS)
    weights = at(weights, part * expert_bytes + first * row_bytes)
    for slab in range(0, depth, SLAB):
        runs = round_up(min(SLAB, depth - slab), RUN) // RUN
        for column in range(0, columns, LANES):
            panel = at(panels, column // TILE_COLUMNS * runs * _PANEL_LENGTH + column % TILE_COLUMNS)
            for k in range(slab, min(slab + SLAB, depth), MAX_DEPTH):
                span = min(MAX_DEPTH, depth - k)
                for i in range(span & -LANES, round_up(span, RUN), LANES):
                    for lane in range(LANES):
                        store(decoded, lane * STRIDE + i, 0.0)
                source = at(weights, column * row_bytes + k // MAX_DEPTH * step_bytes)
                decode_lanes(decode, source, row_bytes, step_bytes, columns - column, span, decoded)
                for i in range(0, span, RUN):
                    transpose_into_panels(at(decoded, i), STRIDE, RUN, floats, 0)
                    _round_columns(floats, panel)
                    panel = at(panel, _PANEL_LENGTH)

        for row in range(first_row, end_row, TILE_ROWS):
            height, rows = min(TILE_ROWS, end_row - row), at(x, (slab // SLAB * x_rows + row) * SLAB_LENGTH)
            panel = panels
            for column in range(0, columns, TILE_COLUMNS):
                target, breadth = at(out, row * width + first + column), min(TILE_COLUMNS, columns - column)
                following = TILE_COLUMNS if column + TILE_COLUMNS < columns else TILE_ROWS * width - column
                for r in range(TILE_ROWS):
                    for line in range(0, TILE_COLUMNS, LINE):
                        prefetch(target, following + r * width + line)
                is_edge = height < TILE_ROWS or breadth < TILE_COLUMNS
                addend = (at(bias, first + column), 0) if slab == 0 else (target, width)
                addend, tile = open_tile(addend, (target, width), edge, height, breadth, is_edge)
                for run in range(runs):
                    pairs, steps = at(rows, run * RUN // 2), at(rows, SLAB // 2 + run)
                    if column == 0:
                        for r in range(TILE_ROWS, 2 * TILE_ROWS):
                            for line in range(0, RUN // 2, LINE):
                                prefetch(pairs, r * SLAB_LENGTH + line)
                            prefetch(steps, r * SLAB_LENGTH)
                    _multiply_tile(pairs, steps, panel, addend[0], addend[1], tile[0], tile[1])
                    addend, panel = tile, at(panel, _PANEL_LENGTH)
                if is_edge:
                    copy_tile(tile, (target, width), height, breadth)
