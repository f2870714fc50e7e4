"""Finds which of many scales and offsets leaves a group of weights with the least error in its products."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.compiling import say_once
from engine.encoding.grids import Grid
from engine.torch.device import constant, upload
from surgery.model_file.mapping import catch_bus_errors_again

# Of targets [experts, group, rows], the group's own `within`, and steps and offsets [experts, rows, tries].
# It gives the best try, int64 [experts, rows], and that try's misses, [experts, group, rows].
Search = Callable[[Tensor, Tensor, Tensor, Tensor, Grid], tuple[Tensor, Tensor]]
_CHECKED_ROWS = 75


def _is_even(grid: Grid) -> bool:
    return bool(grid.levels[-1] - grid.levels[0] == len(grid.levels) - 1)


def nearest_code(x: Tensor, grid: Grid) -> Tensor:
    if _is_even(grid):
        return (nearest_level(x, grid) - float(grid.levels[0])).int()
    halfway = constant((grid.levels[1:] + grid.levels[:-1]) / 2, x.device)
    return torch.bucketize(x.contiguous(), halfway, out_int32=True)


def nearest_level(x: Tensor, grid: Grid) -> Tensor:
    if _is_even(grid):
        return x.round().clamp_(float(grid.levels[0]), float(grid.levels[-1]))
    return constant(grid.levels, x.device).index_select(0, nearest_code(x, grid).flatten()).view(x.shape)


def search(targets: Tensor, within: Tensor, steps: Tensor, offsets: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """In eager code. Feedback is linear, so each try is worked out in its own steps."""
    misses = (targets[..., None] - offsets[:, None]).div_(steps[:, None])  # the targets, until they are rounded
    flat = misses.flatten(2)
    for j in range(grid.group):
        x = flat[:, j : j + 1]
        if j:
            x = torch.baddbmm(x, within[:, j : j + 1, :j], flat[:, :j], alpha=-1)
        flat[:, j : j + 1] = x - nearest_level(x, grid)
    misses = flat.view(misses.shape).mul_(steps[:, None])
    losses = within.diagonal(0, 1, 2)[:, None] @ misses.flatten(2).square()
    best = losses.view(steps.shape).argmin(2)
    return best, misses.gather(3, best[:, None, :, None].expand(-1, grid.group, -1, 1))[..., 0]


@cache
def search_for(place: torch.device, grid: Grid, tries: int) -> Search:
    """The fused kernel, where there is Triton and it is found to agree with the eager code."""
    if place.type != "cuda" or not find_spec("triton"):
        return search
    try:
        from engine.torch.encoding.fused import fused_search

        if agrees(fused_search, place, grid, tries):
            return fused_search
        reason = "its results are wrong on this GPU"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # it needs a C compiler, and a GPU and a driver that its release knows
        reason = f"it could not start ({type(error).__name__})"
    finally:
        catch_bus_errors_again()  # Triton's linker for AMD leaves a handler that swallows them
    say_once(f"Rounding without Triton, which is slower: {reason}.")
    return search


def agrees(other: Search, place: torch.device, grid: Grid, tries: int) -> bool:
    """With the eager code, for nearly every row: a last bit can tip a weight to its other level."""
    rng, shape = np.random.default_rng(0), (2, _CHECKED_ROWS, tries)
    targets = rng.normal(size=(2, grid.group, _CHECKED_ROWS))
    within = np.tril(rng.normal(0, 0.1, (2, grid.group, grid.group))) + np.eye(grid.group)
    steps = rng.uniform(4, 6, shape) / np.ptp(grid.levels)
    offsets = rng.normal(0, 0.1, shape) - steps * grid.levels.mean()
    inputs: list[Any] = [*(upload(x.astype(np.float32), place) for x in (targets, within, steps, offsets)), grid]
    (best, misses), (other_best, other_misses) = (function(*inputs) for function in (search, other))
    is_same = (best == other_best) & ((misses - other_misses).abs().amax(1) < 1e-4)
    return bool(is_same.float().mean() > 0.9)
