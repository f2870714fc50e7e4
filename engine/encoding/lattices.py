"""The IQ1, IQ2 and IQ3 types, in which four or eight weights are one point of a table: what they hold, and how.

They round to a `Rounded` as a grid does, with a level for each weight, but only some runs of levels can be stored.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from gguf import quants

from engine.encoding.grids import Rounded, bit_fields

SHIFT = 0.125  # of IQ1's levels, up or down


class StoredRuns(NamedTuple):
    """Blocks as their layouts see them. Each field is [blocks, entries]."""

    points: np.ndarray  # uint16: rows of the table
    signs: np.ndarray  # uint8: for each eight weights, a bit for each that is negative, or shifted down
    scales: np.ndarray  # uint8: a group's multiple of `d` is twice this, plus one
    d: np.ndarray  # its two bytes


@dataclass(frozen=True, eq=False)
class Lattice:
    quant: Any  # gguf's class, which has the table
    unit: float  # of the table's values
    group: int  # weights that share a scale
    most: int  # of a group's scale, which is odd
    layout: Callable[[StoredRuns], list[np.ndarray]]
    has_parity: bool = False  # whether an even number of every eight weights must be negative
    shifted: int = 0  # weights that share a shift; with none, each weight has a sign

    @cached_property
    def table(self) -> np.ndarray:
        """float32 [points, 4 or 8]."""
        self.quant.init_grid()
        return self.quant.grid.reshape(self.quant.grid_shape) * np.float32(self.unit)

    @cached_property
    def table_levels(self) -> np.ndarray:
        return np.unique(self.table)

    @cached_property
    def levels(self) -> np.ndarray:
        """float32, rising: all that a weight can be, before it is scaled."""
        plain = self.table_levels
        return np.union1d(plain - SHIFT, plain + SHIFT) if self.shifted else np.union1d(-plain, plain)

    def pack(self, b: Rounded) -> list[np.ndarray]:
        count = len(self.table_levels)
        if self.shifted:
            digits, lowered = b.codes >> 1, ~b.codes
        else:
            digits, lowered = np.maximum(b.codes, 2 * count - 1 - b.codes) - count, (b.codes < count).view(np.uint8)
        signs = np.packbits(lowered & 1, bitorder="little").reshape(len(digits), -1)
        return self.layout(StoredRuns(self._points.take(self._keys(digits)), signs, b.scales >> 1, b.d))

    def _keys(self, digits: np.ndarray) -> np.ndarray:
        """Sixteen bits for each run, from its weights' places in `table_levels`."""
        return bit_fields(digits, 16 // self.table.shape[1], 1).view("<u2")

    @cached_property
    def _points(self) -> np.ndarray:
        """Each key's row of the table."""
        points, digits = np.zeros(1 << 16, np.uint16), np.searchsorted(self.table_levels, self.table).astype(np.uint8)
        points[self._keys(digits).ravel()] = np.arange(len(digits))
        return points


def _low(b: StoredRuns) -> np.ndarray:
    return b.points.astype(np.uint8)


def _high(b: StoredRuns) -> np.ndarray:
    return (b.points >> 8).astype(np.uint8)


def _words(fours: np.ndarray, bits: int, top: np.ndarray, kind: str) -> np.ndarray:
    """The bytes of words that hold the low `bits` of four values, under the four bits of `top`."""
    words = top.astype(kind) << 4 * bits
    for place in range(4):
        words |= (fours[:, place::4] & (1 << bits) - 1).astype(kind) << place * bits
    return words.view(np.uint8)


def _iq1_s(b: StoredRuns) -> list[np.ndarray]:
    return [b.d, _low(b), _words(_high(b), 3, b.scales | b.signs[:, ::4] & 8, "<u2")]


def _iq1_m(b: StoredRuns) -> list[np.ndarray]:
    nibbles = np.stack([b.d & 15, b.d >> 4], 2).reshape(-1, 4)
    return [_low(b), bit_fields(_high(b) | b.signs & 8, 4, 1), _words(b.scales, 3, nibbles, "<u2")]


def _iq2_xxs(b: StoredRuns) -> list[np.ndarray]:
    halves = [half.view("<u4") for half in (_low(b), _words(b.signs, 7, b.scales, "<u4"))]
    return [b.d, np.stack(halves, 2).reshape(len(b.d), -1).view(np.uint8)]


def _iq2_xs(b: StoredRuns) -> list[np.ndarray]:
    return [b.d, (b.points | b.signs.astype("<u2") << 9).view(np.uint8), bit_fields(b.scales, 4, 1)]


def _iq2_s(b: StoredRuns) -> list[np.ndarray]:
    return [b.d, _low(b), b.signs, bit_fields(_high(b), 2, 1), bit_fields(b.scales, 4, 1)]


def _iq3_xxs(b: StoredRuns) -> list[np.ndarray]:
    return [b.d, _low(b), _words(b.signs, 7, b.scales, "<u4")]


def _iq3_s(b: StoredRuns) -> list[np.ndarray]:
    return [b.d, _low(b), bit_fields(_high(b), 1, 1), b.signs, bit_fields(b.scales, 4, 1)]


LATTICES = {
    "IQ1_S": Lattice(quants.IQ1_S, 1, 32, 15, _iq1_s, shifted=32),
    "IQ1_M": Lattice(quants.IQ1_S, 1, 16, 15, _iq1_m, shifted=8),
    "IQ2_XXS": Lattice(quants.IQ2_XXS, 1 / 8, 32, 31, _iq2_xxs, has_parity=True),
    "IQ2_XS": Lattice(quants.IQ2_XS, 1 / 8, 16, 31, _iq2_xs, has_parity=True),
    "IQ2_S": Lattice(quants.IQ2_S, 1 / 8, 16, 31, _iq2_s),
    "IQ3_XXS": Lattice(quants.IQ3_XXS, 1 / 4, 32, 31, _iq3_xxs, has_parity=True),
    "IQ3_S": Lattice(quants.IQ3_S, 1, 32, 31, _iq3_s),
}
