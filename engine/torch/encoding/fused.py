"""The search of `search.py` as one Triton kernel, in which a group's misses never leave the registers."""

from functools import cache
from typing import no_type_check

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.encoding.grids import Grid
from engine.torch.device import constant

_LANES = 256  # rows times tries in a program: two for each thread


def constants(grid: Grid, tries: int) -> dict[str, int]:
    """Each set of them takes some twenty seconds to compile, once, so the levels are not among them."""
    lanes = triton.next_power_of_2(tries)
    return {"GROUP": grid.group, "ROWS": max(1, _LANES // lanes), "TRIES": lanes}


@cache
def _by_halves(grid: Grid) -> np.ndarray:
    """The nearest level, for each half of a step from the lowest. Levels are whole numbers, so that settles it."""
    middles = np.arange(grid.levels[0] + 0.25, grid.levels[-1], 0.5)
    return grid.levels[np.abs(middles[:, None] - grid.levels).argmin(1)]


def fused_search(targets: Tensor, within: Tensor, steps: Tensor, offsets: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    (experts, rows, tries), levels = steps.shape, constant(_by_halves(grid), steps.device)
    inputs, fixed = [x.contiguous() for x in (targets, within, steps, offsets, levels)], constants(grid, tries)
    best, misses = steps.new_empty((experts, rows), dtype=torch.int64), steps.new_empty(targets.shape)
    with torch.cuda.device_of(steps):
        kernel[triton.cdiv(rows, fixed["ROWS"]), experts](*inputs, best, misses, rows, tries, len(levels), **fixed)
    return best, misses


@no_type_check  # Triton reads annotations as its own types
@triton.jit(do_not_specialize=["rows", "tries", "halves"])
def kernel(
    targets,
    within,
    steps,
    offsets,
    levels,
    best,
    misses,
    rows,
    tries,
    halves,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    TRIES: tl.constexpr,
):
    """Arrays are contiguous. Lanes past the last row or try repeat that one."""
    expert = tl.program_id(1).to(tl.int64)
    wanted, lane = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, TRIES)[None, :]
    row, own_try = tl.minimum(wanted, rows - 1), tl.minimum(lane, tries - 1)
    step = tl.load(steps + (expert * rows + row) * tries + own_try)
    offset = tl.load(offsets + (expert * rows + row) * tries + own_try)
    inverse, lowest = 1 / step, tl.load(levels)
    corner, column = within + expert * GROUP * GROUP, expert * GROUP * rows + row + 0 * lane
    found, loss = (), tl.zeros((ROWS, TRIES), tl.float32)
    for j in tl.static_range(GROUP):
        x = (tl.load(targets + column + j * rows) - offset) * inverse
        for i in tl.static_range(j):
            x -= tl.load(corner + j * GROUP + i) * found[i]
        half = tl.where(x > lowest, tl.minimum(2 * (x - lowest), halves - 1.0), 0.0)  # a NaN gives the lowest
        level = tl.load(levels + half.to(tl.int32))
        found = found + (x - level,)  # noqa: RUF005
        loss += tl.load(corner + j * GROUP + j) * (found[j] * step) * (found[j] * step)
    winner = tl.argmin(tl.where(loss == loss, loss, float("inf")), 1)
    won = (lane == winner[:, None]) & (wanted < rows)
    tl.store(best + expert * rows + row + 0 * lane, own_try, mask=won)
    for j in tl.static_range(GROUP):
        tl.store(misses + column + j * rows, found[j] * step, mask=won)
