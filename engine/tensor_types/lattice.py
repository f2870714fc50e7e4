"""The IQ1, IQ2 and IQ3 types: 256 weights a block, in runs of four or eight that index a grid. `d` is a float16."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from gguf import quants

from engine.tensor_types.decoder import Block, Decoder, Value, field, half

Index = Callable[[Block, Value], Value]  # from a run's number to its row of a table

_SIGNS = (np.arange(256)[:, None] >> np.arange(8) & 1).astype(np.int8)
SIGNS_WITH_PARITY = np.frombuffer(quants.IQ2_XXS.ksigns, np.uint8)  # seven stored signs give the eighth
_SEVEN_SIGNS = _SIGNS[SIGNS_WITH_PARITY]
_SHIFTS = np.array([[1] * 8, [-1] * 8], np.int8)


@cache
def _grid(quant: Any) -> np.ndarray:
    quant.init_grid()
    return quant.grid.astype(np.int8).reshape(quant.grid_shape)


def _signed(block: Block, quant: Any, index: Index, signs: np.ndarray, signs_index: Index, i: Value) -> Value:
    magnitude = block.point(_grid(quant), index, i)
    return block.where(block.point(signs, signs_index, i) < 1, magnitude, -magnitude)


def _shifted(block: Block, index: Index, is_lowered: Index, i: Value) -> Value:
    """Each grid value is shifted by an eighth, so codes count eighths."""
    return 8 * block.point(_grid(quants.IQ1_S), index, i) + block.point(_SHIFTS, is_lowered, i)


def _packed_signs(block: Block, start: Value, run: Value) -> Value:
    """From the 32 bits at `start`, which hold seven signs for each of four runs under a 4-bit scale."""
    return (block.word(start) | block.word(start + 2) << 16) >> run % 4 * 7 & 127


class IQ2_XXS(Decoder):
    """d; for each group, four grid indices and 32 bits of signs and scale."""

    def code(self, block: Block, i: Value) -> Value:
        def index(block: Block, run: Value) -> Value:
            return block.byte(2 + run // 4 * 8 + run % 4)

        def signs(block: Block, run: Value) -> Value:
            return _packed_signs(block, 6 + run // 4 * 8, run)

        return _signed(block, quants.IQ2_XXS, index, _SEVEN_SIGNS, signs, i)

    def scale(self, block: Block, g: Value) -> Value:
        return half(block, 0) * (2 * (block.byte(9 + 8 * g) >> 4) + 1) * 0.125


class IQ2_XS(Decoder):
    """d; 32 words of a 9-bit grid index under seven signs; 8 bytes of scale nibbles."""

    group = 16
    scales_at = 66

    def code(self, block: Block, i: Value) -> Value:
        def index(block: Block, run: Value) -> Value:
            return block.word(2 + 2 * run) & 511

        def signs(block: Block, run: Value) -> Value:
            return block.word(2 + 2 * run) >> 9

        return _signed(block, quants.IQ2_XS, index, _SEVEN_SIGNS, signs, i)

    def scale(self, block: Block, g: Value) -> Value:
        return half(block, 0) * (2 * field(block, self.scales_at, g, bits=4, run=1) + 1) * 0.125


class IQ2_S(IQ2_XS):
    """d; 32 low bytes of grid indices; 32 bytes of signs; 8 bytes of the indices' top bit pairs; scale nibbles."""

    scales_at = 74

    def code(self, block: Block, i: Value) -> Value:
        def index(block: Block, run: Value) -> Value:
            return block.byte(2 + run) | field(block, 66, run, bits=2, run=1) << 8

        def signs(block: Block, run: Value) -> Value:
            return block.byte(34 + run)

        return _signed(block, quants.IQ2_S, index, _SIGNS, signs, i)


class IQ3_XXS(Decoder):
    """d; 64 grid indices; for each group, 32 bits of signs and scale."""

    def code(self, block: Block, i: Value) -> Value:
        def index(block: Block, run: Value) -> Value:
            return block.byte(2 + run)

        def signs(block: Block, run: Value) -> Value:
            return _packed_signs(block, 66 + run // 4 * 4, run)

        return _signed(block, quants.IQ3_XXS, index, _SEVEN_SIGNS, signs, i)

    def scale(self, block: Block, g: Value) -> Value:
        return half(block, 0) * (2 * (block.byte(69 + 4 * g) >> 4) + 1) * 0.25


class IQ3_S(Decoder):
    """d; 64 low bytes of grid indices; 8 bytes of their ninth bits; 32 bytes of signs; 4 bytes of scale nibbles."""

    def code(self, block: Block, i: Value) -> Value:
        def index(block: Block, run: Value) -> Value:
            return block.byte(2 + run) | field(block, 66, run, bits=1, run=1) << 8

        def signs(block: Block, run: Value) -> Value:
            return block.byte(74 + run)

        return _signed(block, quants.IQ3_S, index, _SIGNS, signs, i)

    def scale(self, block: Block, g: Value) -> Value:
        return half(block, 0) * (2 * field(block, 106, g, bits=4, run=1) + 1)


class IQ1_S(Decoder):
    """d; 32 low bytes of grid indices; for each group, a word of their top three bits, a scale and a shift's sign."""

    def code(self, block: Block, i: Value) -> Value:
        def index(block: Block, run: Value) -> Value:
            return block.byte(2 + run) | (block.word(34 + run // 4 * 2) >> run % 4 * 3 & 7) << 8

        def is_lowered(block: Block, run: Value) -> Value:
            return block.word(34 + run // 4 * 2) >> 15

        return _shifted(block, index, is_lowered, i)

    def scale(self, block: Block, g: Value) -> Value:
        return half(block, 0) * (2 * ((block.word(34 + 2 * g) >> 12) & 7) + 1) * 0.125


class IQ1_M(Decoder):
    """32 low bytes of grid indices; nibbles of top bits and shift; four words of 3-bit scales under a quarter of d."""

    group = 16

    def code(self, block: Block, i: Value) -> Value:
        def index(block: Block, run: Value) -> Value:
            return block.byte(run) | (field(block, 32, run, bits=4, run=1) & 7) << 8

        def is_lowered(block: Block, run: Value) -> Value:
            return field(block, 32, run, bits=4, run=1) >> 3

        return _shifted(block, index, is_lowered, i)

    def scale(self, block: Block, g: Value) -> Value:
        d = block.half_from_bits(sum((block.word(48 + 2 * part) >> 12) << 4 * part for part in range(4)))
        return d * (2 * ((block.word(48 + g // 4 * 2) >> g % 4 * 3) & 7) + 1) * 0.125
