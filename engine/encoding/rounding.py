"""The kernel that rounds a panel to a grid. Each lane is a row of the matrix.

For each group it tries many scales and offsets. Each try rounds the whole group, with every miss fed to the columns
after it, and the one that leaves the least error in the products is kept.
"""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types

from engine.cpu.runtime.kernel_cache import KernelCache
from engine.cpu.simd.target import LANES
from engine.cpu.simd.vector import (
    HALF,
    Pointer,
    Vector,
    at,
    fma,
    if_less,
    inlined,
    instructions,
    load,
    maximum,
    splat,
    store,
)
from engine.tensor_types.staging import SINGLE

TRIES_AT_ONCE = 4  # each is a chain of dependent operations, and four fill the processor
_MOST_IN_GROUP = 32
_ROUNDER = 12582912.0  # 1.5 * 2**23: adding it to a float32 leaves a whole number
_LARGEST_HALF = 65504.0


@instructions(types.CPointer(types.float32))
def _singles_at(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, SINGLE.as_pointer())


@instructions(types.CPointer(HALF))
def _halves_at(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, ir.HalfType().as_pointer())


@inlined
def _clipped(x: Vector, least: float, most: float) -> Vector:
    """A NaN gives `least`."""
    return if_less(most, x, most, if_less(least, x, x, least))


@inlined
def _whole(x: Vector, least: float, most: float) -> Vector:
    return _clipped(x, least, most) + _ROUNDER - _ROUNDER


@inlined
def _over(a: Vector, b: Vector) -> Vector:
    return if_less(0.0, b * b, a / b, 0.0)


@inlined
def _nearest(x: Vector, grid: Any) -> Vector:
    levels, least, most, uneven = grid
    if not uneven:
        return _whole(x, least, most)
    level, doubled = splat(least), x + x
    for k in range(15):
        level = if_less(levels[k] + levels[k + 1], doubled, levels[k + 1], level)
    return level


@inlined
def _storable(x: Vector, unit: Vector, least: float, most: float, spare: Pointer) -> Vector:
    """The nearest multiple of `unit`, or with no range of multiples the nearest float16."""
    if least < most:
        return _whole(_over(x, unit), least, most) * unit
    store(spare, 0, _clipped(x, -_LARGEST_HALF, _LARGEST_HALF))
    return load(spare, 0)


@inlined
def _try(landing: Pointer, extent: Any, units: Any, has_offset: bool, spare: Pointer) -> Any:
    """The scale, its inverse and the offset that put the group's extreme weights at the levels in `landing`."""
    (low, high), (d, m, least, most) = extent, units
    if has_offset:
        scale = _storable((high - low) / (landing[1] - landing[0]), d, least, most, spare)
        offset = _storable((high + low - scale * (landing[1] + landing[0])) * 0.5, m, least, most, spare)
        return scale, _over(splat(1.0), scale), offset
    scale = _storable(if_less(high + low, 0.0, low, high) / landing[0], d, least, most, spare)
    return scale, _over(splat(1.0), scale), splat(0.0)


@inlined
def _miss(target: Vector, tried: Any, grid: Any) -> Vector:
    scale, inverse, offset = tried
    return target - fma(_nearest((target - offset) * inverse, grid), scale, offset)


@inlined
def _losses(targets: Pointer, within: Pointer, width: int, group: int, tries: Any, grid: Any, misses: Pointer) -> Any:
    loss_a = loss_b = loss_c = loss_d = splat(0.0)
    for j in range(group):
        row = at(within, j * width)
        a = b = c = d = load(targets, j * LANES)
        for i in range(j):
            weight, earlier = splat(-row[i]), at(misses, i * TRIES_AT_ONCE * LANES)
            a, b = fma(load(earlier, 0), weight, a), fma(load(earlier, LANES), weight, b)
            c, d = fma(load(earlier, 2 * LANES), weight, c), fma(load(earlier, 3 * LANES), weight, d)
        a, b = _miss(a, tries[0], grid), _miss(b, tries[1], grid)
        c, d = _miss(c, tries[2], grid), _miss(d, tries[3], grid)
        own = at(misses, j * TRIES_AT_ONCE * LANES)
        store(own, 0, a)
        store(own, LANES, b)
        store(own, 2 * LANES, c)
        store(own, 3 * LANES, d)
        loss_a, loss_b = fma(a * row[j], a, loss_a), fma(b * row[j], b, loss_b)
        loss_c, loss_d = fma(c * row[j], c, loss_c), fma(d * row[j], d, loss_d)
    return loss_a, loss_b, loss_c, loss_d


@inlined
def _feed_forward(targets: Pointer, within: Pointer, width: int, count: int, misses: Pointer) -> None:
    """Take the first `count` misses off four targets."""
    a, b, c, d = load(targets, 0), load(targets, LANES), load(targets, 2 * LANES), load(targets, 3 * LANES)
    for i in range(count):
        miss = load(misses, i * LANES)
        a, b = fma(miss, -within[i], a), fma(miss, -within[width + i], b)
        c, d = fma(miss, -within[2 * width + i], c), fma(miss, -within[3 * width + i], d)
    store(targets, 0, a)
    store(targets, LANES, b)
    store(targets, 2 * LANES, c)
    store(targets, 3 * LANES, d)


@njit(nogil=True, error_model="numpy")
def round_panel(
    values: np.ndarray,
    within: np.ndarray,
    levels: np.ndarray,
    landings: np.ndarray,
    units: np.ndarray,
    least: float,
    most: float,
    has_offset: bool,
    codes: np.ndarray,
    factors: np.ndarray,
    losses: np.ndarray,
) -> None:
    """All arrays are contiguous float32, and LANES divides the number of rows.

    values: [width, rows], the targets, which become the weights as they will decode.
    landings: [tries, 2]. units: [2, rows]: scales and offsets are `least` to `most` times these.
    codes: [width, rows] gets the levels' indices, factors: [2, groups, rows] the scales and offsets, and each row's
    error is added to losses: [rows].
    """
    (width, rows), groups = values.shape, factors.shape[1]
    group, uneven = width // groups, levels[-1] - levels[0] != len(levels) - 1
    grid = (_singles_at(levels.ctypes.data), levels[0], levels[-1], uneven)
    memory = np.empty((width + (1 + TRIES_AT_ONCE) * _MOST_IN_GROUP + 2) * LANES, np.float32)
    misses = _singles_at(memory.ctypes.data + 4 * LANES - 1 & -4 * LANES)
    targets, tried = at(misses, width * LANES), at(misses, (width + _MOST_IN_GROUP) * LANES)
    spare = _halves_at(memory[-LANES // 2 :].ctypes.data)
    weights, landing = _singles_at(within.ctypes.data), _singles_at(landings.ctypes.data)
    value, code = _singles_at(values.ctypes.data), _singles_at(codes.ctypes.data)
    unit, factor, loss = (
        _singles_at(units.ctypes.data),
        _singles_at(factors.ctypes.data),
        _singles_at(losses.ctypes.data),
    )
    for row in range(0, rows, LANES):
        steps = (load(unit, row), load(unit, rows + row), least, most)
        for start in range(0, width, group):
            for j in range(group):
                store(targets, j * LANES, load(value, (start + j) * rows + row))
            for j in range(0, group, 4):
                _feed_forward(at(targets, j * LANES), at(weights, (start + j) * width), width, start, misses)
            low = high = load(targets, 0)
            for j in range(1, group):
                target = load(targets, j * LANES)
                low, high = if_less(target, low, target, low), maximum(target, high)
            extent = (if_less(low, 0.0, low, 0.0) if least < most else low, high)
            corner = at(weights, start * width + start)
            best, scale, offset = splat(np.inf), splat(0.0), splat(0.0)
            for first in range(0, 2 * len(landings), 2 * TRIES_AT_ONCE):
                tries = (
                    _try(at(landing, first), extent, steps, has_offset, spare),
                    _try(at(landing, first + 2), extent, steps, has_offset, spare),
                    _try(at(landing, first + 4), extent, steps, has_offset, spare),
                    _try(at(landing, first + 6), extent, steps, has_offset, spare),
                )
                found = _losses(targets, corner, width, group, tries, grid, tried)
                for k in range(TRIES_AT_ONCE):
                    scale = if_less(found[k], best, tries[k][0], scale)
                    offset = if_less(found[k], best, tries[k][2], offset)
                    best = if_less(found[k], best, found[k], best)
            store(loss, row, load(loss, row) + best)
            store(factor, start // group * rows + row, scale)
            store(factor, (groups + start // group) * rows + row, offset)
            inverse = _over(splat(1.0), scale)
            for j in range(group):
                target = load(targets, j * LANES)
                for i in range(j):
                    target = fma(load(misses, (start + i) * LANES), -corner[j * width + i], target)
                level = _nearest((target - offset) * inverse, grid)
                index = level - levels[0]
                if uneven:
                    index = splat(0.0)
                    for k in range(15):
                        index += if_less(levels[k], level, 1.0, 0.0)
                store(code, (start + j) * rows + row, index)
                store(value, (start + j) * rows + row, fma(level, scale, offset))
                store(misses, (start + j) * LANES, target - fma(level, scale, offset))
    memory[0] = 0  # keeps it alive until here


_kernel: Any = round_panel
_kernel._cache = KernelCache(_kernel.py_func, hashlib.sha256(Path(__file__).read_bytes()).hexdigest())
