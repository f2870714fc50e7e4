"""Finds 64 points of a grid at once, with AVX-512's permutes. A point is four values, of at most 16 levels.

The grid is held as two planes of bytes, each with the numbers of two of a point's levels.
"""

import numpy as np
from llvmlite import ir

from engine.cpu.simd.quads import BYTES
from engine.cpu.simd.target import FEATURES
from engine.cpu.simd.vector import call_llvm
from engine.tensor_types.staging import BYTE, Staged, shuffle

_REACH = 2 * BYTES.count  # the entries among which one instruction chooses


def is_small(grid: np.ndarray) -> bool:
    """Points of eight values gain nothing: their grids are larger, and a block needs half as many."""
    return "avx512vbmi" in FEATURES and grid.shape[1] == 4


def emit_planes(builder: ir.IRBuilder, grid: np.ndarray, indices: Staged) -> list[ir.Value]:
    """Every part of a plane is asked, and an index's high bits choose among the answers."""
    numbers, low_bits = np.searchsorted(np.unique(grid), grid), builder.trunc(indices.llvm, BYTES)

    def among(entries: np.ndarray) -> ir.Value:
        low, high = np.split(entries, 2)
        if len(entries) > _REACH:
            return builder.select((indices & len(low) < 1).llvm, among(low), among(high))
        sides = BYTES(low.tolist()), low_bits, BYTES(high.tolist())
        return call_llvm(builder, "x86.avx512.vpermi2var.qi.512", BYTES, *sides)

    return [among(plane) for plane in (numbers[:, ::2] | numbers[:, 1::2] << 4).T]


def emit_values(builder: ir.IRBuilder, grid: np.ndarray, planes: list[ir.Value], points: np.ndarray) -> ir.Value:
    """The bytes of those of the 64 `points`, one after another."""
    count = 4 * len(points)
    kind = ir.VectorType(BYTE, count)
    twice = shuffle(builder, planes[0], (points[:, None] + [0, 0, BYTES.count, BYTES.count]).ravel(), planes[1])
    shifts = kind((np.arange(count) % 8 * 8 + np.arange(count) % 2 * 4).tolist())
    numbers = call_llvm(builder, f"x86.avx512.pmultishift.qb.{8 * count}", kind, shifts, twice)
    levels = np.resize(np.resize(np.unique(grid), 16), count)  # repeated, so the bits above a number do not matter
    return call_llvm(builder, f"x86.avx512.permvar.qi.{8 * count}", kind, kind(levels.tolist()), numbers)
