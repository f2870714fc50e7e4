"""The kernel that rounds a panel to a grid. Each lane is a row of the matrix.

For each group it tries many scales and offsets. Each try rounds the whole group, with every miss fed to the columns
after it, and the one that leaves the least error in the products is kept.

One input, such as the channel of a massive activation, can outweigh all the others. Its weights tend to be so small
that every usual try rounds them alike. It comes first in its panel, so the first group also tries the scales that put
its first weight on a low level, an *anchor*.
"""

from functools import cache
from typing import Any

import numpy as np

from engine.cpu.simd.target import LANES
from engine.cpu.simd.vector import Pointer, Vector, at, fma, if_less, inlined, load, maximum, splat, store
from engine.encoding.feedback import PANEL
from engine.encoding.grids import Grid, Rounded
from engine.encoding.lanes import (
    RUN,
    PanelWork,
    feed_forward,
    half_above,
    index_of,
    kernel,
    nearest_half,
    over,
    read_panel,
    report,
    scratch,
    singles_at,
    whole,
    write_field,
)

TRIES_AT_ONCE = 4  # each is a chain of dependent operations, and four fill the processor
_MOST_IN_GROUP, _MOST_GROUPS = 32, PANEL // 16
HEADROOM = 1.05  # of a block's largest scale: feedback widens the groups that come later
_INWARD, _OUTWARD = 0.5, 0.9  # how far from the last level a group's extreme weight may land, in steps
_ANCHORS = 16
_GOLDEN = (5**0.5 - 1) / 2


def round_to_grid(work: PanelWork, grid: Grid, tries: int, out: Rounded) -> None:
    """Fill the panel's part of `out`, whose `d` and `m` are float32 here."""
    least, most = grid.multiples or (0, 0)
    landings = landings_of(grid, -(-tries // TRIES_AT_ONCE) * TRIES_AT_ONCE)
    _round_panel(
        work, grid.levels, landings, anchors_of(grid), grid.group, float(least), float(most), grid.has_offset, out
    )


@cache
def landings_of(grid: Grid, tries: int) -> np.ndarray:
    """For each try, where the least and greatest weights land; with no offset, where the one of most magnitude does."""
    first, last = grid.levels[[0, -1]]
    spread = np.stack([(np.arange(tries) + 0.5) / tries, np.arange(tries) * _GOLDEN % 1])
    beyond = (spread * (_INWARD + _OUTWARD) - _INWARD) * (grid.levels[1] - first)
    if grid.has_offset:
        return np.stack([first - beyond[0], last + beyond[1]], 1).astype(np.float32)
    either = np.where(np.arange(tries) % 3 == 2, last + beyond[0], first - beyond[0])  # the negative side is longer
    return np.stack([either, either], 1).astype(np.float32)


@cache
def anchors_of(grid: Grid) -> np.ndarray:
    """Like landings, but for a group's first weight. A grid with offsets needs none: they move it anywhere."""
    levels = grid.levels[grid.levels != 0]
    nearest = np.resize(levels[np.argsort(np.abs(levels), kind="stable")], 0 if grid.has_offset else _ANCHORS)
    return np.stack([nearest, nearest], 1)


@inlined
def _nearest(x: Vector, grid: Any) -> Vector:
    levels, least, most, uneven = grid
    if not uneven:
        return whole(x, least, most)
    level, doubled = splat(least), x + x
    for k in range(15):
        level = if_less(levels[k] + levels[k + 1], doubled, levels[k + 1], level)
    return level


@inlined
def _storable(x: Vector, unit: Vector, least: float, most: float) -> Vector:
    """The nearest multiple of `unit`, or with no range of multiples the nearest float16."""
    if least < most:
        return whole(over(x, unit), least, most) * unit
    return nearest_half(x)


@inlined
def _try(landing: Pointer, extent: Any, units: Any, has_offset: bool) -> Any:
    """The scale, its inverse and the offset that put the group's extreme weights at the levels in `landing`."""
    (low, high), (d, m, least, most) = extent, units
    if has_offset:
        scale = _storable((high - low) / (landing[1] - landing[0]), d, least, most)
        offset = _storable((high + low - scale * (landing[1] + landing[0])) * 0.5, m, least, most)
        return scale, over(splat(1.0), scale), offset
    scale = _storable(if_less(high + low, 0.0, low, high) / landing[0], d, least, most)
    return scale, over(splat(1.0), scale), splat(0.0)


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
def _extent(targets: Pointer, count: int) -> Any:
    low = high = load(targets, 0)
    for j in range(1, count):
        target = load(targets, j * LANES)
        low, high = if_less(target, low, target, low), maximum(target, high)
    return low, high


@inlined
def _units(targets: Pointer, width: int, group: int, grid: Any, most: float, has_offset: bool) -> Any:
    """The block's `d`, and minus its `m`."""
    _, first, last, _ = grid
    scale = depth = splat(0.0)
    for start in range(0, width, group):
        low, high = _extent(at(targets, start * LANES), group)
        below = maximum(0.0 - low, splat(0.0))
        scale = maximum(scale, (high + below) / last if has_offset else maximum(high, below) / -first)
        if has_offset:
            depth = maximum(depth, below)
    return half_above(scale * (HEADROOM / most)), 0.0 - half_above(depth * (HEADROOM / most))


@kernel()
def _round_panel(
    work: PanelWork,
    levels: np.ndarray,
    landings: np.ndarray,
    anchors: np.ndarray,
    group: int,
    least: float,
    most: float,
    has_offset: bool,
    out: Rounded,
) -> None:
    """Arrays are float32. Scales and offsets are `least` to `most` times a block's units."""
    width, uneven = len(work.places), levels[-1] - levels[0] != len(levels) - 1
    grid = (singles_at(levels.ctypes.data), levels[0], levels[-1], uneven)
    within = singles_at(work.within.ctypes.data)
    weights, misses, codes = scratch(PANEL), scratch(PANEL), scratch(PANEL)
    values = scratch(PANEL)  # the targets, which become the weights as they will decode
    scales, offsets, tried = scratch(_MOST_GROUPS), scratch(_MOST_GROUPS), scratch(TRIES_AT_ONCE * _MOST_IN_GROUP)
    for row in range(0, len(work.losses), LANES):
        read_panel(work, row, weights, values)
        d = m = loss = splat(0.0)
        if least < most:
            d, m = _units(values, width, group, grid, most, has_offset)
        units = (d, m, least, most)
        for start in range(0, width, group):
            for j in range(start, start + group, RUN):
                feed_forward(at(values, j * LANES), at(within, j * width), width, misses, start)
            targets, corner = at(values, start * LANES), at(within, start * width + start)
            low, high = _extent(targets, group)
            extent = (if_less(low, 0.0, low, 0.0) if least < most else low, high)
            best, scale, offset = splat(np.inf), splat(0.0), splat(0.0)
            for first in range(0, len(landings) + (0 if start else len(anchors)), TRIES_AT_ONCE):
                landing = at(singles_at(landings.ctypes.data), 2 * first)
                if first >= len(landings):
                    landing = at(singles_at(anchors.ctypes.data), 2 * (first - len(landings)))
                    extent = (load(targets, 0), load(targets, 0))
                tries = (
                    _try(landing, extent, units, has_offset),
                    _try(at(landing, 2), extent, units, has_offset),
                    _try(at(landing, 4), extent, units, has_offset),
                    _try(at(landing, 6), extent, units, has_offset),
                )
                found = _losses(targets, corner, width, group, tries, grid, tried)
                for k in range(TRIES_AT_ONCE):
                    scale = if_less(found[k], best, tries[k][0], scale)
                    offset = if_less(found[k], best, tries[k][2], offset)
                    best = if_less(found[k], best, found[k], best)
            loss += best
            store(scales, start // group * LANES, whole(over(scale, d), least, most) if least < most else scale)
            store(offsets, start // group * LANES, whole(over(offset, m), least, most) if least < most else offset)
            inverse = over(splat(1.0), scale)
            for j in range(group):
                target = load(targets, j * LANES)
                for i in range(j):
                    target = fma(load(misses, (start + i) * LANES), -corner[j * width + i], target)
                level = _nearest((target - offset) * inverse, grid)
                store(codes, (start + j) * LANES, index_of(level, grid[0], 16) if uneven else level - levels[0])
                store(targets, j * LANES, fma(level, scale, offset))
                store(misses, (start + j) * LANES, target - fma(level, scale, offset))
        report(work, row, weights, values, loss)
        write_field(work, row, codes, out.codes)
        if least < most:
            write_field(work, row, scales, out.scales)
            write_field(work, row, offsets, out.minimums)
            store(scales, 0, d)
            store(offsets, 0, 0.0 - m)
        write_field(work, row, scales, out.d)
        write_field(work, row, offsets, out.m)
