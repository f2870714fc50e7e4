"""The kernel that rounds a panel, which is one block, to a lattice. Each lane is a row of the matrix.

For each group it rates every multiple of `d` roughly, and tries the best few. A try takes each run of eight to its
nearest point, with every miss fed to the runs after it. The try that leaves the least error in the products is kept,
and at the end `d` is fitted to the codes.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from engine.cpu.simd.target import LANES
from engine.cpu.simd.vector import (
    FLOATS,
    SINGLES,
    Pointer,
    Vector,
    at,
    call_llvm,
    compiled,
    copy,
    fma,
    if_less,
    inlined,
    instructions,
    load,
    maximum,
    splat,
    store,
)
from engine.encoding.feedback import PANEL
from engine.encoding.grids import Rounded
from engine.encoding.lanes import (
    ROUNDER,
    RUN,
    PanelWork,
    clipped,
    feed_forward,
    half_above,
    index_of,
    kernel,
    nearest_half,
    over,
    read_panel,
    report,
    scratch,
    settle,
    singles_at,
    write_field,
)
from engine.encoding.lattice_points import move_to_nearest, table_number
from engine.encoding.lattices import SHIFT, Lattice

_MOST_IN_GROUP, _MOST_GROUPS, _MOST_MULTIPLES = 32, PANEL // 16, 16
_MOST_IMPORTANCE = 100.0  # beside its run's geometric mean; more would leave the other columns no bits of the distance
# Tuned on real matrices. The error is flat around each.
_USED = 0.92  # of the table's root mean square, by the points that a good scale takes
_PULL = 0.06  # to that scale, in a rating
_HEADROOMS = (1.0, 1.5)  # the tries of `d` are spread between these


class _Search(NamedTuple):
    """A `Lattice` as the kernel takes it, and how hard to try."""

    table: int
    group: int
    most: int
    has_parity: bool
    shifted: int
    sizes: tuple[float, float, float, float]  # of the levels: the two smallest and the two largest
    typical: float  # the root mean square of the levels that a good scale uses
    scales: int  # to try for each group


class _Columns(NamedTuple):
    """What the rows share, from some column of the panel on."""

    within: Pointer  # at its entry on the diagonal
    slots: Pointer  # each one's place in its run, as it is stored
    importance: Pointer  # by slot
    shares: Pointer  # of its group's mean square
    reach: Pointer  # the square of the share of its weight that the largest level should cover


def round_to_lattice(work: PanelWork, lattice: Lattice, tries: int, out: Rounded) -> None:
    """Fill the panel's part of `out`, whose `d` is float32 here. Each RUN of the order must be one of the row."""
    _round_panel(work, lattice.levels, *_plan(lattice, tries), out)


@cache
def _plan(lattice: Lattice, tries: int) -> tuple[_Search, np.ndarray]:
    """Beyond a few multiples for each group, another `d` gains more than another multiple."""
    count = 2 + tries // 12
    rounds = -(-count // (3 if lattice.shifted else 8))
    headrooms = np.interp((np.arange(rounds) + 0.5) / rounds, (0, 1), _HEADROOMS).astype(np.float32)
    if lattice.shifted:
        headrooms[1::2] *= -1  # IQ1's table is not symmetric, so a negative `d` reaches other points
    search = _Search(
        table=table_number(lattice),
        group=lattice.group,
        most=lattice.most,
        has_parity=lattice.has_parity,
        shifted=lattice.shifted,
        sizes=tuple(lattice.levels[lattice.levels > 0][[0, 1, -2, -1]].tolist()),
        typical=_USED * float(np.sqrt(np.square(lattice.table).mean())),
        scales=count // rounds,
    )
    return search, headrooms


@instructions(SINGLES)
def _sqrt(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return call_llvm(builder, f"sqrt.v{LANES}f32", FLOATS, value)


@inlined
def _from(columns: _Columns, j: int) -> _Columns:
    within, slots, importance, shares, reach = columns
    return _Columns(at(within, j * (PANEL + 1)), at(slots, j), at(importance, j), at(shares, j), at(reach, j))


@compiled
def _keep_better(best: Vector, loss: Vector, tried: Pointer, kept: Pointer, count: int) -> None:
    """An infinite `best` always gives way, so that something is kept."""
    for j in range(0, count * LANES, LANES):
        store(kept, j, if_less(best, loss, load(kept, j), load(tried, j)))


@compiled
def _describe(work: PanelWork, search: _Search, columns: _Columns) -> None:
    within, (first, second, _, last) = work.within, search.sizes
    coarseness = ((second - first) / last) ** 2 / 6  # a weight's squared error, over the largest level's square
    for start in range(0, PANEL, RUN):
        logarithm = 0.0
        for j in range(start, start + RUN):
            logarithm += np.log(within[j, j]) / RUN
        for j in range(start, start + RUN):
            columns.slots[j] = slot = work.places[j] % RUN
            columns.importance[start + slot] = min(within[j, j] / np.exp(logarithm), _MOST_IMPORTANCE)
    for start in range(0, PANEL, search.group):
        total = roots = 0.0
        for j in range(start, start + search.group):
            total, roots = total + within[j, j], roots + np.sqrt(within[j, j])
        for j in range(start, start + search.group):
            columns.shares[j] = np.sqrt(within[j, j]) / roots
            columns.reach[j] = (within[j, j] / (within[j, j] + coarseness * total)) ** 2


@compiled
def _spread(targets: Pointer, columns: _Columns, search: _Search) -> Any:
    """The scales that suit a group's mean square, and its peak."""
    energy = peak = splat(0.0)
    for j in range(search.group):
        square = load(targets, j * LANES) * load(targets, j * LANES)
        energy, peak = fma(square, columns.shares[j], energy), maximum(peak, square * columns.reach[j])
    return _sqrt(energy) / search.typical, _sqrt(peak) / search.sizes[3]


@compiled
def _rate_multiples(targets: Pointer, columns: _Columns, search: _Search, unit: Vector, ratings: Pointer) -> None:
    """Guess each multiple's loss: as if any run of levels could be stored, plus a pull to the usual scale."""
    first, second, penultimate, last = search.sizes
    step, usual, roots = second - first, _spread(targets, columns, search)[0], 0.0
    for j in range(search.group):
        roots += np.sqrt(columns.within[j * (PANEL + 1)])
    pull = _PULL * roots * roots / search.group * search.typical**2
    for k in range((search.most + 1) // 2):
        scale = unit * (2 * k + 1)
        inverse, loss = over(splat(1.0), scale), splat(0.0)
        for j in range(search.group):
            x = load(targets, j * LANES) * inverse
            size = maximum(x, 0.0 - x)
            even = fma(fma(size, 1 / step, -first / step) + ROUNDER - ROUNDER, step, first)
            gap = size - if_less((penultimate + last) / 2, size, last, clipped(even, first, penultimate))
            loss = fma(gap * columns.within[j * (PANEL + 1)], gap, loss)
        store(ratings, k * LANES, loss * scale * scale + (scale - usual) * (scale - usual) * pull)


@inlined
def _next_multiple(ratings: Pointer, count: int) -> Vector:
    """The best rated, which is then struck off."""
    best, multiple = splat(np.inf), splat(1.0)
    for k in range(count):
        rating = load(ratings, k * LANES)
        best, multiple = if_less(rating, best, rating, best), if_less(rating, best, 2 * k + 1, multiple)
    for k in range(count):
        gap = multiple - (2 * k + 1)
        store(ratings, k * LANES, if_less(gap * gap, 1.0, np.inf, load(ratings, k * LANES)))
    return multiple


@inlined
def _take_signs(x: Pointer, importance: Pointer, search: _Search, signs: Pointer) -> None:
    """Leave magnitudes. Where parity forbids the signs, the weight that loses least by it takes the wrong one."""
    parity, cheapest, turned = splat(1.0), splat(np.inf), splat(0.0)
    for j in range(RUN):
        sign = if_less(load(x, j * LANES), 0.0, -1.0, 1.0)
        size = load(x, j * LANES) * sign
        cost = size * (size + 3 * search.sizes[0]) * importance[j]
        parity, turned = parity * sign, if_less(cost, cheapest, j, turned)
        cheapest = if_less(cost, cheapest, cost, cheapest)
        store(signs, j * LANES, sign)
        store(x, j * LANES, size)
    if search.has_parity:
        for j in range(RUN):
            turn = if_less(0.5, (turned - j) * (turned - j), 1.0, parity)
            store(signs, j * LANES, load(signs, j * LANES) * turn)
            store(x, j * LANES, load(x, j * LANES) * turn)


@inlined
def _round_run(
    targets: Pointer, columns: _Columns, search: _Search, scale: Vector, shift: float, levels: Pointer, misses: Pointer
) -> Vector:
    """The search weighs each column alone, which within eight costs under 1%. The loss that it returns is exact."""
    x, signs = scratch(RUN), scratch(RUN)
    inverse, far = over(splat(1.0), scale), 2 * search.sizes[3]
    for j in range(RUN):
        store(x, int(columns.slots[j]) * LANES, clipped(load(targets, j * LANES) * inverse - shift, -far, far))
    if not search.shifted:
        _take_signs(x, columns.importance, search, signs)
    move_to_nearest(search.table, x, columns.importance)
    for j in range(RUN):
        slot = int(columns.slots[j]) * LANES
        level = load(x, slot) + shift if search.shifted else load(x, slot) * load(signs, slot)
        store(levels, j * LANES, level)
        store(misses, j * LANES, load(targets, j * LANES) - level * scale)
    return settle(misses, columns.within, PANEL, RUN)


@compiled
def _try_scale(
    targets: Pointer, columns: _Columns, search: _Search, scale: Vector, shift: float, levels: Pointer, misses: Pointer
) -> Vector:
    """Round a group, a run after another. A run that has a shift of its own tries the opposite one too."""
    moved, run_levels, run_misses, total = scratch(RUN), scratch(RUN), scratch(RUN), splat(0.0)
    for j in range(0, search.group, RUN):
        copy(at(targets, j * LANES), moved, RUN * LANES)
        feed_forward(moved, at(columns.within, j * PANEL), PANEL, misses, j)
        best = splat(np.inf)
        for side in range(2 if search.shifted == RUN else 1):
            loss = _round_run(
                moved, _from(columns, j), search, scale, -shift if side else shift, run_levels, run_misses
            )
            _keep_better(best, loss, run_levels, at(levels, j * LANES), RUN)
            _keep_better(best, loss, run_misses, at(misses, j * LANES), RUN)
            best = if_less(best, loss, best, loss)
        total += best
    return total


@compiled
def _round_group(
    targets: Pointer, columns: _Columns, search: _Search, d: Vector, levels: Pointer, misses: Pointer
) -> tuple[Vector, Vector]:
    """Returns the loss and the multiple."""
    ratings, tried_levels, tried_misses = scratch(_MOST_MULTIPLES), scratch(_MOST_IN_GROUP), scratch(_MOST_IN_GROUP)
    _rate_multiples(targets, columns, search, maximum(d, 0.0 - d), ratings)
    best, kept, shift = splat(np.inf), splat(1.0), SHIFT if search.shifted else 0.0
    for _ in range(search.scales):
        multiple = _next_multiple(ratings, (search.most + 1) // 2)
        for side in range(2 if search.shifted == search.group else 1):
            loss = _try_scale(
                targets, columns, search, d * multiple, -shift if side else shift, tried_levels, tried_misses
            )
            _keep_better(best, loss, tried_levels, levels, search.group)
            _keep_better(best, loss, tried_misses, misses, search.group)
            best, kept = if_less(best, loss, best, loss), if_less(best, loss, kept, multiple)
    return best, kept


@compiled
def _refit(
    d: Vector, loss: Vector, levels: Pointer, multiples: Pointer, misses: Pointer, within: Pointer, group: int
) -> tuple[Vector, Vector]:
    """The `d` that is best for these codes, by least squares, and its loss."""
    slopes = scratch(PANEL)  # of the misses, as `d` falls
    for j in range(PANEL):
        store(slopes, j * LANES, load(levels, j * LANES) * load(multiples, j // group * LANES))
    energy = along = splat(0.0)
    for j in range(0, PANEL, RUN):
        feed_forward(at(slopes, j * LANES), at(within, j * PANEL), PANEL, slopes, j)
        energy += settle(at(slopes, j * LANES), at(within, j * (PANEL + 1)), PANEL, RUN)
    for j in range(PANEL):
        along = fma(load(slopes, j * LANES) * within[j * (PANEL + 1)], load(misses, j * LANES), along)
    refitted = nearest_half(d + over(along, energy))
    gain = (refitted - d) * (along + along - (refitted - d) * energy)
    gain = if_less(loss, np.inf, gain, 0.0)
    return if_less(0.0, gain, refitted, d), if_less(0.0, gain, if_less(gain, loss, loss - gain, 0.0), loss)


@compiled
def _round_block(
    aims: Pointer, columns: _Columns, search: _Search, d: Vector, levels: Pointer, multiples: Pointer
) -> tuple[Vector, Vector]:
    """Returns `d`, refitted, and the loss."""
    targets, misses, total = scratch(_MOST_IN_GROUP), scratch(PANEL), splat(0.0)
    for start in range(0, PANEL, search.group):
        copy(at(aims, start * LANES), targets, search.group * LANES)
        for j in range(0, search.group, RUN):
            feed_forward(at(targets, j * LANES), at(columns.within, (start + j) * PANEL), PANEL, misses, start)
        own_levels, own_misses = at(levels, start * LANES), at(misses, start * LANES)
        loss, multiple = _round_group(targets, _from(columns, start), search, d, own_levels, own_misses)
        store(multiples, start // search.group * LANES, multiple)
        total += loss
    return _refit(d, total, levels, multiples, misses, columns.within, search.group)


@kernel("lattices.py", "lattice_points.py")
def _round_panel(work: PanelWork, all_levels: np.ndarray, search: _Search, headrooms: np.ndarray, out: Rounded) -> None:
    """Each headroom gives a `d` to try: at 1, the widest group would take the largest multiple."""
    weights, aims, tried_levels, levels = scratch(PANEL), scratch(PANEL), scratch(PANEL), scratch(PANEL)
    tried_multiples, multiples, size = scratch(_MOST_GROUPS), scratch(_MOST_GROUPS), PANEL // LANES
    columns = _Columns(singles_at(work.within.ctypes.data), scratch(size), scratch(size), scratch(size), scratch(size))
    _describe(work, search, columns)
    for row in range(0, len(work.losses), LANES):
        read_panel(work, row, weights, aims)
        best, d, widest = splat(np.inf), splat(0.0), splat(0.0)
        for start in range(0, PANEL, search.group):
            usual, covering = _spread(at(aims, start * LANES), _from(columns, start), search)
            widest = maximum(widest, maximum(usual, covering))
        for headroom in headrooms:
            first_d = half_above(widest * (abs(headroom) / search.most)) * np.sign(headroom)
            tried_d, loss = _round_block(aims, columns, search, first_d, tried_levels, tried_multiples)
            _keep_better(best, loss, tried_levels, levels, PANEL)
            _keep_better(best, loss, tried_multiples, multiples, PANEL // search.group)
            best, d = if_less(best, loss, best, loss), if_less(best, loss, d, tried_d)
        decoded, codes = aims, tried_levels  # which are free by now
        for j in range(PANEL):
            level = load(levels, j * LANES)
            store(decoded, j * LANES, d * load(multiples, j // search.group * LANES) * level)
            store(codes, j * LANES, index_of(level, singles_at(all_levels.ctypes.data), len(all_levels)))
        report(work, row, weights, decoded, best)
        write_field(work, row, codes, out.codes)
        write_field(work, row, multiples, out.scales)
        store(multiples, 0, d)
        write_field(work, row, multiples, out.d)
