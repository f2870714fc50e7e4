"""The matrix product for a batch: decode a block of weights into cache once, and pass every row over it."""

from functools import lru_cache
from itertools import product

import numpy as np

from engine.cpu.products.slabs import MAX_DEPTH, SLAB, STRIDE, copy_tile, decode_lanes, open_tile, part_of
from engine.cpu.simd.target import LANES, LINE, TILE_COLUMNS, TILE_ROWS
from engine.cpu.simd.tile import multiply_tile, transpose_into_panels
from engine.cpu.simd.vector import Pointer, at, prefetch, round_up
from engine.graph import Output

BLOCK_FLOATS = 8192 * LANES  # decoded weights in use at once: half of a usual level 2 cache
_ROWS_FOR_A_TASK = 96  # fewer would spend much of the task on decoding
_DECODING_ROWS, _FETCHING_TILES = 24, 0.25  # what a task's weights cost it, in rows, and its rows, in tiles of columns


def _ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def _even_part(depth: int, most: int, unit: int) -> int:
    """In whole units: the length of nearly equal parts, of which there are as many as parts of `most` would make."""
    return _ceil_div(depth, _ceil_div(depth, most) * unit) * unit


def block_depth(depth: int, block_weights: int) -> int:
    """How many terms are summed in registers. It depends on the matrix alone, which fixes the order of every sum."""
    return _even_part(depth, MAX_DEPTH, block_weights)


def slab_depth(depth: int, step: int) -> int:
    return _even_part(depth, SLAB, step)


@lru_cache(maxsize=256)
def split_work(rows: int, width: int, depth: int, threads: int) -> tuple[np.ndarray, int]:
    """The row boundaries and the number of columns of each task, with which the last thread finishes soonest."""
    tiles, most_tiles = _ceil_div(width, TILE_COLUMNS), max(1, BLOCK_FLOATS // (depth * TILE_COLUMNS))
    most_parts = max(1, min(threads, rows // _ROWS_FOR_A_TASK))

    def duration(parts: int, tiles_each: int) -> float:
        turns = _ceil_div(parts * _ceil_div(tiles, tiles_each), threads)
        return turns * (tiles_each + _FETCHING_TILES) * (rows / parts + _DECODING_ROWS)

    parts, tiles_each = min(product(range(1, most_parts + 1), range(1, most_tiles + 1)), key=lambda s: duration(*s))
    return (np.arange(parts + 1) * rows // parts).astype(np.int32), tiles_each * TILE_COLUMNS


def multiply(
    task: int,
    scratch: Pointer,
    x: Pointer,
    weights: Pointer,
    bias: Pointer,
    out: Output,
    starts: Pointer,
    decode: int,
    depth: int,
    width: int,
    row_bytes: int,
    expert_bytes: int,
    depth_step: int,
    step_bytes: int,
    slab_step: int,
    task_columns: int,
) -> None:
    """out = x @ weights.T + bias, for the task's columns and its part of the rows, `starts[part]:starts[part + 1]`.

    Each part has its own weights, `expert_bytes` after the last part's; for a dense matrix that is 0.
    """
    part, first_row, end_row, first, columns = part_of(task, starts, width, task_columns)
    if first_row == end_row:
        return
    rows, edge = scratch, at(scratch, LANES * STRIDE)
    panels = at(edge, TILE_ROWS * TILE_COLUMNS)
    weights = at(weights, part * expert_bytes + first * row_bytes)
    for slab in range(0, depth, slab_step):
        end = min(slab + slab_step, depth)
        padded = round_up(end - slab, LANES)
        for column in range(0, columns, LANES):
            for k in range(slab, end, depth_step):
                span = min(depth_step, end - k)
                source = at(weights, column * row_bytes + k // depth_step * step_bytes)
                decode_lanes(decode, source, row_bytes, step_bytes, columns - column, span, rows)
                panel = at(panels, column // TILE_COLUMNS * TILE_COLUMNS * padded + (k - slab) * TILE_COLUMNS)
                transpose_into_panels(rows, STRIDE, round_up(span, LANES), panel, column % TILE_COLUMNS)

        for row in range(first_row, end_row, TILE_ROWS):
            height = min(TILE_ROWS, end_row - row)
            for column in range(0, columns, TILE_COLUMNS):
                target, breadth = at(out, row * width + first + column), min(TILE_COLUMNS, columns - column)
                for r in range(TILE_ROWS):
                    for line in range(0, TILE_COLUMNS, LINE):
                        prefetch(target, r * width + line)
                addend = (at(bias, first + column), 0) if slab == 0 else (target, width)
                addend, tile = open_tile(addend, (target, width), edge, height, breadth, breadth < TILE_COLUMNS)
                for k in range(slab, end, depth_step):
                    values, panel = at(x, row * depth + k), at(panels, column * padded + (k - slab) * TILE_COLUMNS)
                    span = min(depth_step, end - k)
                    multiply_tile(values, depth, height, panel, span, addend[0], addend[1], tile[0], tile[1])
                    addend = tile
                if breadth < TILE_COLUMNS:
                    copy_tile(tile, (target, width), height, breadth)
