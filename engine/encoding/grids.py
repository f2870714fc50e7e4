"""The types whose weights are `scale * level + offset`, each on its own: what they can hold, and how it is stored.

A `pack` is the inverse of that type's `Decoder`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from engine.tensor_types.plain import NONLINEAR_LEVELS


class Rounded(NamedTuple):
    """Rows as codes and scales. A weight is `d * scale * level - m * minimum`, or `d * level + m` with no multiples.

    A grid's or a lattice's `pack` is given each field as uint8 [blocks, bytes].
    """

    codes: np.ndarray  # uint8 [rows, columns]: each weight's level, by its index
    scales: np.ndarray  # int8 [rows, groups]
    minimums: np.ndarray  # int8 [rows, groups]
    d: np.ndarray  # float16 [rows, blocks]
    m: np.ndarray  # float16 [rows, blocks]


@dataclass(frozen=True, eq=False)
class Grid:
    levels: np.ndarray  # float32, rising
    group: int  # weights that share a scale
    multiples: tuple[int, int] | None  # the least and most of a group's scale; None if a block is one group
    has_offset: bool
    pack: Callable[[Rounded], list[np.ndarray]]


def bit_fields(values: np.ndarray, bits: int, run: int) -> np.ndarray:
    """The low `bits` of each value, where `decoder.field` reads them."""
    runs = (values & (1 << bits) - 1).reshape(len(values), -1, 8 // bits, run)
    packed = runs[:, :, 0].copy()
    for place in range(1, 8 // bits):
        packed |= runs[:, :, place] << place * bits
    return packed.reshape(len(values), -1)


def _six_bits(b: Rounded) -> list[np.ndarray]:
    low = [part[:, :4] | part[:, 4:] >> 4 << 6 for part in (b.scales, b.minimums)]
    return [b.d, b.m, *low, b.scales[:, 4:] & 15 | b.minimums[:, 4:] << 4]


def _q3_k(b: Rounded) -> list[np.ndarray]:
    scales = b.scales + 32
    return [
        bit_fields(b.codes >> 2, 1, 32),
        bit_fields(b.codes, 2, 32),
        bit_fields(scales, 4, 8),
        bit_fields(scales >> 4, 2, 4),
        b.d,
    ]


def _iq4_xs(b: Rounded) -> list[np.ndarray]:
    scales = b.scales + 32
    return [b.d, bit_fields(scales >> 4, 2, 1), bit_fields(scales, 4, 1), bit_fields(b.codes, 4, 16)]


def _five_bits(b: Rounded) -> list[np.ndarray]:
    return [bit_fields(b.codes >> 4, 1, 1), bit_fields(b.codes, 4, 16)]


def _even(first: int, last: int) -> np.ndarray:
    return np.arange(first, last + 1, dtype=np.float32)


_UNEVEN = NONLINEAR_LEVELS.astype(np.float32)

GRIDS = {
    "Q4_0": Grid(_even(-8, 7), 32, None, False, lambda b: [b.d, bit_fields(b.codes, 4, 16)]),
    "Q4_1": Grid(_even(0, 15), 32, None, True, lambda b: [b.d, b.m, bit_fields(b.codes, 4, 16)]),
    "Q5_0": Grid(_even(-16, 15), 32, None, False, lambda b: [b.d, *_five_bits(b)]),
    "Q5_1": Grid(_even(0, 31), 32, None, True, lambda b: [b.d, b.m, *_five_bits(b)]),
    # Not -128, which the sign trick in llama.cpp's dot products cannot negate.
    "Q8_0": Grid(_even(-127, 127), 32, None, False, lambda b: [b.d, b.codes - 127]),
    "IQ4_NL": Grid(_UNEVEN, 32, None, False, lambda b: [b.d, bit_fields(b.codes, 4, 16)]),
    "IQ4_XS": Grid(_UNEVEN, 32, (-32, 31), False, _iq4_xs),
    "Q2_K": Grid(
        _even(0, 3), 16, (0, 15), True, lambda b: [b.scales | b.minimums << 4, bit_fields(b.codes, 2, 32), b.d, b.m]
    ),
    "Q3_K": Grid(_even(-4, 3), 16, (-32, 31), False, _q3_k),
    "Q4_K": Grid(_even(0, 15), 32, (0, 63), True, lambda b: [*_six_bits(b), bit_fields(b.codes, 4, 32)]),
    "Q5_K": Grid(
        _even(0, 31),
        32,
        (0, 63),
        True,
        lambda b: [*_six_bits(b), bit_fields(b.codes >> 4, 1, 32), bit_fields(b.codes, 4, 32)],
    ),
    "Q6_K": Grid(
        _even(-32, 31),
        16,
        (-128, 127),
        False,
        lambda b: [bit_fields(b.codes, 4, 64), bit_fields(b.codes >> 4, 2, 32), b.scales, b.d],
    ),
}
