"""The two sides of a sum of products over tokens: as bytes where the processor is faster so, and else for BLAS."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from engine.encoding import byte_sums
from engine.encoding.feedback import PANEL
from engine.encoding.lanes import read_only
from engine.encoding.workers import Each, runs


@dataclass(frozen=True, eq=False)
class Operand:
    """Some tokens' values, each times the root of its weight."""

    data: np.ndarray  # rounded, or else float32 [columns, tokens]
    tokens: int

    @classmethod
    def of_each(cls, x: np.ndarray, weights: np.ndarray, rows: Mapping[int, slice], each: Each) -> dict[int, "Operand"]:
        """By expert, for those rows of x."""
        x, roots, columns = read_only(x, np.float32), np.sqrt(weights, dtype=np.float32), x.shape[1]
        room = byte_sums.room_for if byte_sums.IS_FASTER else lambda *shape: np.empty(shape, np.float32).T
        made = {expert: cls(room(len(x[own]), columns), len(x[own])) for expert, own in rows.items()}

        def fill(task: tuple[int, slice]) -> None:
            own, part = rows[task[0]], task[1]
            out = made[task[0]][part].data
            if byte_sums.IS_FASTER:
                byte_sums.round_columns(x[own], roots[own], byte_sums.panels_of(part).start, out)
            else:
                np.multiply(x[own, part], roots[own, None], out.T)

        each(fill, ((expert, part) for expert in rows for part in runs(columns, PANEL)))
        return made

    def __getitem__(self, columns: slice) -> "Operand":
        """They start at a multiple of PANEL."""
        return Operand(self.data[byte_sums.panels_of(columns) if byte_sums.IS_FASTER else columns], self.tokens)


def add_product(total: np.ndarray, left: Operand, right: Operand) -> None:
    """total += left' right."""
    if byte_sums.IS_FASTER:
        byte_sums.add_products(total, left.data, right.data, left.tokens, left is right)
    else:
        total += left.data @ right.data.T
