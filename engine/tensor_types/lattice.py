"""The IQ1, IQ2 and IQ3 types: 256 weights a block, in runs of four or eight that index a grid. `d` is a float16."""

from functools import cache
from typing import Any

import numpy as np
from gguf import quants

from engine.tensor_types.decoder import Block, Decoder, OfRun, Value, field, half, is_clear


@cache
def _grid(quant: Any) -> np.ndarray:
    quant.init_grid()
    return quant.grid.astype(np.int8).reshape(quant.grid_shape)


def _shifted(block: Block, index: OfRun, byte: Value, bit: Value, i: Value) -> Value:
    """Each grid value is shifted by an eighth, down if that bit is set, so codes count eighths."""
    return block.point(8 * _grid(quants.IQ1_S) + 8, index, i) + block.where(is_clear(byte, bit), 2, 0) - 9


def _packed_signs(block: Block, start: Value, run: Value) -> Value:
    """From the 32 bits at `start`, which hold seven signs for each of four runs under a 4-bit scale."""
    return block.two_words(start) >> run % 4 * 7 & 127


class IQ2_XXS(Decoder):
    """d; for each group, four grid indices and 32 bits of signs and scale."""

    lowest, highest = -43, 43

    def code(self, block: Block, i: Value) -> Value:
        def index(block: Block, run: Value) -> Value:
            return block.byte(2 + run // 4 * 8 + run % 4)

        def signs(block: Block, run: Value) -> Value:
            return _packed_signs(block, 6 + run // 4 * 8, run)

        return block.negated(block.point(_grid(quants.IQ2_XXS), index, i), block.eight_signs(signs, i, 4), i % 8)

    def scale(self, block: Block, g: Value) -> Value:
        return half(block, 0) * (2 * (block.two_words(6 + 8 * g) >> 28 & 15) + 1) * 0.125


class IQ2_XS(Decoder):
    """d; 32 words of a 9-bit grid index under seven signs; 8 bytes of scale nibbles."""

    group, lowest, highest = 16, -43, 43
    scales_at = 66

    def code(self, block: Block, i: Value) -> Value:
        def index(block: Block, run: Value) -> Value:
            return block.word(2 + 2 * run) & 511

        def signs(block: Block, run: Value) -> Value:
            return block.word(2 + 2 * run) >> 9

        return block.negated(block.point(_grid(quants.IQ2_XS), index, i), block.eight_signs(signs, i, 1), i % 8)

    def scale(self, block: Block, g: Value) -> Value:
        return half(block, 0) * (2 * field(block, self.scales_at, g, bits=4, run=1) + 1) * 0.125


class IQ2_S(IQ2_XS):
    """d; 32 low bytes of grid indices; 32 bytes of signs; 8 bytes of the indices' top bit pairs; scale nibbles."""

    scales_at = 74

    def code(self, block: Block, i: Value) -> Value:
        def index(block: Block, run: Value) -> Value:
            return block.byte(2 + run) | field(block, 66, run, bits=2, run=1) << 8

        return block.negated(block.point(_grid(quants.IQ2_S), index, i), block.byte(34 + i // 8), i % 8)


class IQ3_XXS(Decoder):
    """d; 64 grid indices; for each group, 32 bits of signs and scale."""

    lowest, highest = -62, 62

    def code(self, block: Block, i: Value) -> Value:
        def index(block: Block, run: Value) -> Value:
            return block.byte(2 + run)

        def signs(block: Block, run: Value) -> Value:
            return _packed_signs(block, 66 + run // 4 * 4, run)

        return block.negated(block.point(_grid(quants.IQ3_XXS), index, i), block.eight_signs(signs, i, 4), i % 8)

    def scale(self, block: Block, g: Value) -> Value:
        return half(block, 0) * (2 * (block.two_words(66 + 4 * g) >> 28 & 15) + 1) * 0.25


class IQ3_S(Decoder):
    """d; 64 low bytes of grid indices; 8 bytes of their ninth bits; 32 bytes of signs; 4 bytes of scale nibbles."""

    lowest, highest = -15, 15

    def code(self, block: Block, i: Value) -> Value:
        def index(block: Block, run: Value) -> Value:
            return block.byte(2 + run) | field(block, 66, run, bits=1, run=1) << 8

        return block.negated(block.point(_grid(quants.IQ3_S), index, i), block.byte(74 + i // 8), i % 8)

    def scale(self, block: Block, g: Value) -> Value:
        return half(block, 0) * (2 * field(block, 106, g, bits=4, run=1) + 1)


class IQ1_S(Decoder):
    """d; 32 low bytes of grid indices; for each group, a word of their top three bits, a scale and a shift's sign."""

    lowest, highest = -9, 9

    def code(self, block: Block, i: Value) -> Value:
        def index(block: Block, run: Value) -> Value:
            return block.byte(2 + run) | (block.word(34 + run // 4 * 2) >> run % 4 * 3 & 7) << 8

        return _shifted(block, index, block.byte(35 + i // 32 * 2), 7, i)

    def scale(self, block: Block, g: Value) -> Value:
        return half(block, 0) * (2 * ((block.word(34 + 2 * g) >> 12) & 7) + 1) * 0.125


class IQ1_M(Decoder):
    """32 low bytes of grid indices; nibbles of top bits and shift; four words of 3-bit scales under a quarter of d."""

    scale_words = (24, 25, 26, 27)  # the top four bits of each
    group, lowest, highest = 16, -9, 9

    def code(self, block: Block, i: Value) -> Value:
        def index(block: Block, run: Value) -> Value:
            return block.byte(run) | (field(block, 32, run, bits=4, run=1) & 7) << 8

        return _shifted(block, index, block.byte(32 + i // 16), 3 + i // 8 % 2 * 4, i)

    def scale(self, block: Block, g: Value) -> Value:
        d = block.half_from_bits(sum((block.word(48 + 2 * part) >> 12) << 4 * part for part in range(4)))
        return d * (2 * ((block.word(48 + g // 4 * 2) >> g % 4 * 3) & 7) + 1) * 0.125
