"""The register tile under every matrix product, and the transposition that lays weights out for it.

A panel is [depth, TILE_COLUMNS] float32: for each step of the sum, the values that a tile's columns need.
"""

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from engine.cpu.simd.target import LANES, TILE_COLUMNS, TILE_ROWS, TILE_VECTORS
from engine.cpu.simd.vector import FLOATS, Pointer, address_of, at, emit_fma, inlined, instructions
from engine.tensor_types.staging import shuffle, spread

_UNROLL = 4


def vector_at(builder: ir.IRBuilder, pointer: ir.Value, row: int, stride: ir.Value, column: int = 0) -> ir.Value:
    return address_of(builder, builder.gep(pointer, [builder.mul(stride, stride.type(row))]), column, FLOATS)


def _rows(builder: ir.IRBuilder, pointer: ir.Value, stride: ir.Value, height: ir.Value) -> list[ir.Value]:
    """Where each of a tile's rows starts. Those past `height` repeat the last, so nothing beyond it is touched."""
    rows = [pointer]
    for row in range(1, TILE_ROWS):
        step = builder.select(builder.icmp_signed(">", height, height.type(row)), stride, stride.type(0))
        rows.append(builder.gep(rows[-1], [step]))
    return rows


@instructions(types.void)
def multiply_tile(
    builder: ir.IRBuilder,
    x: ir.Value,
    x_stride: ir.Value,
    height: ir.Value,
    panel: ir.Value,
    depth: ir.Value,
    addend: ir.Value,
    addend_stride: ir.Value,
    out: ir.Value,
    out_stride: ir.Value,
) -> None:
    """out = x @ panel + addend, for `height` rows of x. Each sum runs in order of depth and stays in a register."""
    index = depth.type
    sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(TILE_VECTORS)] for _ in range(TILE_ROWS)]
    rows = _rows(builder, x, x_stride, height)

    def step(k: ir.Value) -> None:
        line = builder.gep(panel, [builder.mul(k, index(TILE_COLUMNS))])
        weights = [builder.load(address_of(builder, line, v * LANES, FLOATS), align=4) for v in range(TILE_VECTORS)]
        for row, row_sums in zip(rows, sums, strict=True):
            value = spread(builder, builder.load(builder.gep(row, [k])), LANES)
            for weight, running in zip(weights, row_sums, strict=True):
                builder.store(emit_fma(builder, value, weight, builder.load(running)), running)

    unrolled = builder.and_(depth, index(-_UNROLL))
    with cgutils.for_range_slice(builder, index(0), unrolled, index(_UNROLL)) as (k, _):
        for ahead in range(_UNROLL):
            step(builder.add(k, index(ahead)))
    with cgutils.for_range_slice(builder, unrolled, depth, index(1)) as (k, _):
        step(k)
    addends, outs = _rows(builder, addend, addend_stride, height), _rows(builder, out, out_stride, height)
    results = {}  # all before any is stored, since rows may repeat
    for row, v in np.ndindex(TILE_ROWS, TILE_VECTORS):
        before = builder.load(address_of(builder, addends[row], v * LANES, FLOATS), align=4)
        results[row, v] = builder.fadd(builder.load(sums[row][v]), before)
    for (row, v), result in results.items():
        builder.store(result, address_of(builder, outs[row], v * LANES, FLOATS), align=4)


@instructions(types.void)
def _transpose_square(builder: ir.IRBuilder, source: ir.Value, stride: ir.Value, panel: ir.Value) -> None:
    """Swaps ever smaller off-diagonal quarters of a LANES x LANES square held in registers."""
    rows = [builder.load(vector_at(builder, source, row, stride), align=4) for row in range(LANES)]
    lane, size = np.arange(LANES), LANES // 2
    while size:
        for row in lane[lane & size == 0]:
            upper, lower = rows[row], rows[row + size]
            rows[row] = shuffle(builder, upper, np.where(lane & size, LANES + lane - size, lane), lower)
            rows[row + size] = shuffle(builder, upper, np.where(lane & size, LANES + lane, lane + size), lower)
        size //= 2
    for row, vector in enumerate(rows):
        builder.store(vector, address_of(builder, panel, row * TILE_COLUMNS, FLOATS), align=4)


@inlined
def transpose_into_panels(rows: Pointer, stride: int, depth: int, panels: Pointer, column: int) -> None:
    """Make LANES rows the columns from `column` on of consecutive panels. `depth` is a multiple of LANES."""
    panel = at(panels, column // TILE_COLUMNS * TILE_COLUMNS * depth + column % TILE_COLUMNS)
    for k in range(0, depth, LANES):
        _transpose_square(at(rows, k), stride, at(panel, k * TILE_COLUMNS))
