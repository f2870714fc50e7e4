"""GPTQ on some rows of a matrix, a panel of columns at a time. It gives codes and scales, which `pack` then stores."""

from functools import cache, partial
from typing import NamedTuple

import gguf
import numpy as np
from scipy.linalg import lapack

from engine.cpu.simd.target import LANES
from engine.encoding import ggml
from engine.encoding.feedback import Feedback, Panel
from engine.encoding.floats import FLOATS, encode_floats
from engine.encoding.grids import GRIDS, Grid, Rounded
from engine.encoding.rounding import round_panel

LATTICES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")  # several weights share each code
TRIES = 48  # of scales, for each group; a multiple of 4
_HEADROOM = 1.05  # of a block's largest scale: feedback widens the groups that come later
_INWARD, _OUTWARD = 0.5, 0.9  # how far from the last level a group's extreme weight may land, in steps
_GOLDEN = (5**0.5 - 1) / 2


class Prepacked(NamedTuple):
    """Rows of floats, or of a lattice, whose codes ggml chooses and packs at once."""

    data: np.ndarray  # uint8 [rows, row bytes]


def round_rows(
    values: np.ndarray, type_name: str, feedback: Feedback, tries: int = TRIES
) -> tuple[Rounded | Prepacked, np.ndarray]:
    """float32 [rows, columns] as that type can hold them, and the squared error of each row's products."""
    count, columns = values.shape
    rows = -(-count // LANES) * LANES
    errors = np.zeros((columns, rows), np.float32)  # the weights, until they are rounded
    errors[:, :count] = values.T[feedback.order]
    rounder = partial(_round_to_grid, tries=tries) if type_name in GRIDS else _round_at_once
    by_place, losses = {}, np.zeros(rows, np.float32)
    for panel in feedback.panels():
        part = panel.columns
        targets = errors[part] + panel.earlier.T @ errors[: part.start]
        places = feedback.order[part]
        by_place[places.min()] = rounder(targets, type_name, panel, np.argsort(places), losses)
        errors[part] -= targets
    panels = [by_place[place] for place in sorted(by_place)]
    fields = (np.hstack(parts)[:count] for parts in zip(*panels, strict=True))
    return type(panels[0])(*fields), losses[:count]


def pack(rounded: Rounded | Prepacked, type_name: str) -> np.ndarray:
    """uint8 [rows, row bytes]."""
    if isinstance(rounded, Prepacked):
        return rounded.data
    by_block = Rounded(*(np.ascontiguousarray(field).view(np.uint8).reshape(rounded.d.size, -1) for field in rounded))
    return np.hstack(GRIDS[type_name].pack(by_block)).reshape(len(rounded.d), -1)


def encode_plainly(values: np.ndarray, type_name: str, importance: np.ndarray | None) -> np.ndarray:
    """With no error feedback, and so with llama-quantize's bytes."""
    return encode_floats(values, type_name) if type_name in FLOATS else ggml.encode(values, type_name, importance)


def _round_to_grid(
    targets: np.ndarray, type_name: str, panel: Panel, stored_order: np.ndarray, losses: np.ndarray, tries: int
) -> Rounded:
    grid, (width, rows) = GRIDS[type_name], targets.shape
    codes, factors = np.empty_like(targets), np.empty((2, width // grid.group, rows), np.float32)
    units, (least, most) = _units(targets, grid), grid.multiples or (0, 0)
    within, bounds = np.array(panel.within), (float(least), float(most))
    round_panel(
        targets, within, grid.levels, _landings(grid, tries), units, *bounds, grid.has_offset, codes, factors, losses
    )
    factors = factors[:, stored_order[:: grid.group] // grid.group].transpose(0, 2, 1)  # [2, rows, groups]
    scales, minimums = np.rint(factors / np.where(units, units, np.inf)[..., None]).astype(np.int8, order="C")
    d, m = np.ascontiguousarray(np.abs(units)[..., None] if grid.multiples else factors, "<f2")
    return Rounded(np.ascontiguousarray(codes.astype(np.uint8)[stored_order].T), scales, minimums, d, m)


def _units(targets: np.ndarray, grid: Grid) -> np.ndarray:
    """Each row's `d`, and minus its `m`, rounded up to float16 so that small weights do not vanish."""
    units = np.zeros((2, targets.shape[1]), np.float32)
    if not grid.multiples:
        return units
    groups = targets.reshape(-1, grid.group, targets.shape[1])
    low, high = np.minimum(groups.min(1), 0), groups.max(1)
    if grid.has_offset:
        units[:] = (high - low).max(0) / grid.levels[-1], -low.min(0)
    else:
        units[0] = np.maximum(high, -low).max(0) / -grid.levels[0]
    wanted = np.minimum(units * (_HEADROOM / grid.multiples[1]), np.finfo(np.float16).max)
    halves = wanted.astype(np.float16)
    return np.where(halves < wanted, np.nextafter(halves, np.float16(np.inf)), halves) * np.array(
        [[1], [-1]], np.float32
    )


@cache
def _landings(grid: Grid, tries: int) -> np.ndarray:
    """For each try, where the least and greatest weights land; with no offset, where the one of most magnitude does."""
    first, last = grid.levels[[0, -1]]
    spread = np.stack([(np.arange(tries) + 0.5) / tries, np.arange(tries) * _GOLDEN % 1])
    beyond = (spread * (_INWARD + _OUTWARD) - _INWARD) * (grid.levels[1] - first)
    if grid.has_offset:
        return np.stack([first - beyond[0], last + beyond[1]], 1).astype(np.float32)
    either = np.where(np.arange(tries) % 3 == 2, last + beyond[0], first - beyond[0])  # the negative side is longer
    return np.stack([either, either], 1).astype(np.float32)


def _round_at_once(
    targets: np.ndarray, type_name: str, panel: Panel, stored_order: np.ndarray, losses: np.ndarray
) -> Prepacked:
    """Errors are fed back between panels only."""
    root = lapack.strtri(panel.within.T, unitdiag=1)[0]
    np.fill_diagonal(root, 1)
    root *= np.sqrt(panel.within.diagonal())
    importance = np.square(root).sum(1)
    packed = encode_plainly(targets[stored_order].T, type_name, (importance / importance.mean())[stored_order])
    decoded = np.empty_like(targets)
    decoded[stored_order] = gguf.dequantize(packed, gguf.GGMLQuantizationType[type_name]).T
    losses += np.square(root.T @ (targets - decoded)).sum(0)
    targets[:] = decoded
    return Prepacked(packed)
