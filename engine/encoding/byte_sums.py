"""Sums products of pairs of inputs over tokens, in bytes, which x86 does at several times the rate of float32.

Each column is rounded in runs of tokens, and scaled by its Euclidean length there, so that a run's sum fits in 16 bits.
That adds under a thousandth to an input's energy, where a Hessian is shrunk by a fifth anyway.

A rounded array is [panels of columns, runs, lines, columns]. A run's lines are its steps, what its sums start from, its
codes for four tokens at a time, and those codes again plus `_PEAK`, since one side of a product can have no sign.
"""

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from engine.cpu.runtime import memory
from engine.cpu.simd.pairs import emit_peak, emit_rounded
from engine.cpu.simd.quads import BYTES, emit_add_fours, emit_widened_sums
from engine.cpu.simd.target import FEATURES, LANES, TILE_COLUMNS, TILE_VECTORS
from engine.cpu.simd.vector import (
    FLOATS,
    INTEGERS,
    address_of,
    at,
    call_llvm,
    emit_fma,
    instructions,
    load,
    store,
)
from engine.encoding.lanes import kernel, scratch, singles_at
from engine.tensor_types.staging import INTEGER, Staged, spread

IS_FASTER = ("avx512bw" if LANES == 16 else "avx2") in FEATURES
_RUN = 256
_LENGTH = 173  # rounding adds at most 8, and the square of that is under 2**15
_PEAK = 90  # two products of twice this and this are under 2**15 too
_STEPS, _STARTS, _SIGNED, _UNSIGNED, _LINES = 0, 1, 2, 2 + _RUN // 4, 2 + _RUN // 2
_ROWS = 4  # of a tile of sums in registers


def room_for(tokens: int, columns: int) -> np.ndarray:
    return memory.empty((-(-columns // TILE_COLUMNS), -(-tokens // _RUN), _LINES, TILE_COLUMNS))


def panels_of(columns: slice) -> slice:
    return slice(columns.start // TILE_COLUMNS, -(-columns.stop // TILE_COLUMNS))


def _line(builder: ir.IRBuilder, run: ir.Value, line: int | ir.Value, kind: ir.Type, column: int = 0) -> ir.Value:
    index = ir.IntType(64)
    start = builder.gep(run, [builder.mul(index(line) if isinstance(line, int) else line, index(TILE_COLUMNS))])
    return address_of(builder, start, column, kind)


@instructions(types.void)
def _round_run(builder: ir.IRBuilder, values: ir.Value, fours: ir.Value, run: ir.Value) -> None:
    """LANES columns of `values`, which has a line for each token."""
    squares, peaks, starts = (cgutils.alloca_once(builder, kind) for kind in (FLOATS, FLOATS, INTEGERS))
    for slot, first in ((squares, FLOATS([1e-30] * LANES)), (peaks, FLOATS(None)), (starts, INTEGERS(None))):
        builder.store(first, slot)

    def four_tokens(four: ir.Value) -> list[ir.Value]:
        first = builder.gep(values, [builder.mul(four, four.type(4 * TILE_COLUMNS))])
        return [builder.load(_line(builder, first, token, FLOATS)) for token in range(4)]

    with cgutils.for_range(builder, fours) as loop:
        for x in four_tokens(loop.index):
            builder.store(emit_fma(builder, x, x, builder.load(squares)), squares)
            builder.store(emit_peak(builder, builder.load(peaks), x), peaks)
    length = Staged(builder, call_llvm(builder, f"sqrt.v{LANES}f32", FLOATS, builder.load(squares)))
    steps = emit_peak(builder, (Staged(builder, builder.load(peaks)) * (1 / _PEAK)).llvm, (length * (1 / _LENGTH)).llvm)
    factors = builder.fdiv(FLOATS([1.0] * LANES), steps)
    builder.store(steps, _line(builder, run, _STEPS, FLOATS))
    with cgutils.for_range(builder, fours) as loop:
        a, b, c, d = (Staged(builder, emit_rounded(builder, x, factors)) & 255 for x in four_tokens(loop.index))
        codes, added = builder.bitcast((a | b << 8 | c << 16 | d << 24).llvm, BYTES), BYTES([_PEAK] * BYTES.count)
        for first, stored in ((_SIGNED, codes), (_UNSIGNED, builder.add(codes, added))):
            builder.store(stored, _line(builder, run, builder.add(loop.index, fours.type(first)), BYTES))
        builder.store(emit_add_fours(builder, builder.load(starts), added, builder.neg(codes)), starts)
    builder.store(builder.load(starts), _line(builder, run, _STARTS, INTEGERS))


@kernel()
def round_columns(x: np.ndarray, roots: np.ndarray, first_panel: int, out: np.ndarray) -> None:
    """Some panels of x, which is contiguous, with each token times its root."""
    (tokens, columns), values = x.shape, scratch(_RUN * TILE_VECTORS)
    source, target = singles_at(x.ctypes.data), singles_at(out.ctypes.data)
    for run in range(out.shape[1]):
        count = min(_RUN, tokens - run * _RUN)
        for panel in range(len(out)):
            for lane in range(0, TILE_COLUMNS, LANES):
                column = (first_panel + panel) * TILE_COLUMNS + lane
                for i in range(count):
                    own = load(source, (run * _RUN + i) * columns + column, columns - column)
                    store(values, i * TILE_COLUMNS + lane, own * roots[run * _RUN + i])
                for i in range(count, min(count + 3, _RUN)):
                    store(values, i * TILE_COLUMNS + lane, 0.0)
                place = (panel * out.shape[1] + run) * _LINES * TILE_COLUMNS + lane
                _round_run(at(values, lane), (count + 3) // 4, at(target, place))


@instructions(types.void)
def _add_run(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, fours: ir.Value, tile: ir.Value) -> None:
    """To `_ROWS` lines of the tile, from as many columns of `left` and a whole panel of `right`."""
    lanes, sums = range(0, TILE_COLUMNS, LANES), {}
    for row, lane in np.ndindex(_ROWS, TILE_VECTORS):
        starts = builder.load(_line(builder, right, _STARTS, INTEGERS, lanes[lane]))
        sums[row, lane] = cgutils.alloca_once_value(builder, starts)
    with cgutils.for_range(builder, fours) as loop:
        signed, unsigned = (builder.add(loop.index, fours.type(first)) for first in (_SIGNED, _UNSIGNED))
        for (row, lane), slot in sums.items():
            codes = spread(builder, builder.load(_line(builder, left, unsigned, INTEGER, row)), LANES)
            values = builder.load(_line(builder, right, signed, BYTES, lanes[lane]))
            builder.store(emit_add_fours(builder, builder.load(slot), codes, values), slot)
    for (row, lane), slot in sums.items():
        found = builder.sitofp(emit_widened_sums(builder, builder.load(slot)), FLOATS)
        found = builder.fmul(found, builder.load(_line(builder, right, _STEPS, FLOATS, lanes[lane])))
        step = spread(builder, builder.load(_line(builder, left, _STEPS, FLOATS.element, row)), LANES)
        place = _line(builder, tile, row, FLOATS, lanes[lane])
        builder.store(emit_fma(builder, found, step, builder.load(place)), place)


@kernel()
def add_products(total: np.ndarray, left: np.ndarray, right: np.ndarray, tokens: int, is_symmetric: bool) -> None:
    """total += left' right, from two rounded arrays. The rows of `total` need not be adjacent."""
    tile, size = scratch(TILE_COLUMNS * TILE_VECTORS), _LINES * TILE_COLUMNS
    for up in range(len(left)):
        for across in range(up if is_symmetric else 0, len(right)):
            for i in range(0, TILE_COLUMNS * TILE_COLUMNS, LANES):
                store(tile, i, 0.0)
            for run in range(left.shape[1]):
                ours = at(singles_at(left.ctypes.data), (up * left.shape[1] + run) * size)
                theirs = at(singles_at(right.ctypes.data), (across * left.shape[1] + run) * size)
                fours = (min(_RUN, tokens - run * _RUN) + 3) // 4
                for row in range(0, TILE_COLUMNS, _ROWS):
                    _add_run(at(ours, row), theirs, fours, at(tile, row * TILE_COLUMNS))
            top, first = up * TILE_COLUMNS, across * TILE_COLUMNS
            height, width = min(TILE_COLUMNS, len(total) - top), min(TILE_COLUMNS, total.shape[1] - first)
            for i in range(height):
                line = at(singles_at(total.ctypes.data + (top + i) * total.strides[0]), first)
                for j in range(0, width, LANES):
                    store(line, j, load(line, j, width - j) + load(tile, i * TILE_COLUMNS + j), width - j)
            if is_symmetric and up != across:
                for j, i in np.ndindex(width, height):
                    total[first + j, top + i] += tile[i * TILE_COLUMNS + j]
