"""The IQ1, IQ2 and IQ3 types: 256 weights a block, in runs of four or eight that index a grid. `d` is a float16."""

from functools import cache
from typing import Any

import numpy as np
from gguf import quants

from engine.tensor_types.decoder import Block, Decoder, Value, field, half

SIGNS_WITH_PARITY = np.frombuffer(quants.IQ2_XXS.ksigns, np.uint8)  # seven stored signs give the eighth


@cache
def _grid(quant: Any) -> np.ndarray:
    quant.init_grid()
    return quant.grid.astype(np.int8).ravel()


def _point(block: Block, quant: Any, index: Value, i: Value) -> Value:
    run = quant.grid_shape[1]
    return block.lookup(_grid(quant), index * run + i % run)


def _signed(magnitude: Value, signs: Value, i: Value) -> Value:
    return magnitude * (1 - 2 * ((signs >> i % 8) & 1))


def _packed_signs(block: Block, start: Value, i: Value) -> Value:
    """From the 32 bits at `start`, which hold seven signs for each of four runs under a 4-bit scale."""
    bits = block.word(start) | block.word(start + 2) << 16
    return block.lookup(SIGNS_WITH_PARITY, (bits >> i // 8 % 4 * 7) & 127)


class _Lattice(Decoder):
    bytewise = False


class IQ2_XXS(_Lattice):
    """d; for each group, four grid indices and 32 bits of signs and scale."""

    def code(self, block: Block, i: Value) -> Value:
        start = 2 + i // 32 * 8
        magnitude = _point(block, quants.IQ2_XXS, block.byte(start + i // 8 % 4), i)
        return _signed(magnitude, _packed_signs(block, start + 4, i), i)

    def scale(self, block: Block, g: Value) -> Value:
        return half(block, 0) * (2 * (block.byte(9 + 8 * g) >> 4) + 1) * 0.125


class IQ2_XS(_Lattice):
    """d; 32 words of a 9-bit grid index under seven signs; 8 bytes of scale nibbles."""

    group = 16
    scales_at = 66

    def code(self, block: Block, i: Value) -> Value:
        word = block.word(2 + i // 8 * 2)
        return _signed(_point(block, quants.IQ2_XS, word & 511, i), block.lookup(SIGNS_WITH_PARITY, word >> 9), i)

    def scale(self, block: Block, g: Value) -> Value:
        return half(block, 0) * (2 * field(block, self.scales_at, g, bits=4, run=1) + 1) * 0.125


class IQ2_S(IQ2_XS):
    """d; 32 low bytes of grid indices; 32 bytes of signs; 8 bytes of the indices' top bit pairs; scale nibbles."""

    scales_at = 74

    def code(self, block: Block, i: Value) -> Value:
        index = block.byte(2 + i // 8) | field(block, 66, i // 8, bits=2, run=1) << 8
        return _signed(_point(block, quants.IQ2_S, index, i), block.byte(34 + i // 8), i)


class IQ3_XXS(_Lattice):
    """d; 64 grid indices; for each group, 32 bits of signs and scale."""

    def code(self, block: Block, i: Value) -> Value:
        magnitude = _point(block, quants.IQ3_XXS, block.byte(2 + i // 4), i)
        return _signed(magnitude, _packed_signs(block, 66 + i // 32 * 4, i), i)

    def scale(self, block: Block, g: Value) -> Value:
        return half(block, 0) * (2 * (block.byte(69 + 4 * g) >> 4) + 1) * 0.25


class IQ3_S(_Lattice):
    """d; 64 low bytes of grid indices; 8 bytes of their ninth bits; 32 bytes of signs; 4 bytes of scale nibbles."""

    def code(self, block: Block, i: Value) -> Value:
        index = block.byte(2 + i // 4) | field(block, 66, i // 4, bits=1, run=1) << 8
        return _signed(_point(block, quants.IQ3_S, index, i), block.byte(74 + i // 8), i)

    def scale(self, block: Block, g: Value) -> Value:
        return half(block, 0) * (2 * field(block, 106, g, bits=4, run=1) + 1)


class IQ1_S(_Lattice):
    """d; 32 low bytes of grid indices; for each group, a word of their top three bits, a scale and a shift's sign.

    Each grid value is shifted by an eighth, so codes count eighths.
    """

    def code(self, block: Block, i: Value) -> Value:
        word = block.word(34 + i // 32 * 2)
        index = block.byte(2 + i // 8) | ((word >> i // 8 % 4 * 3) & 7) << 8
        return 8 * _point(block, quants.IQ1_S, index, i) + 1 - 2 * (word >> 15)

    def scale(self, block: Block, g: Value) -> Value:
        return half(block, 0) * (2 * ((block.word(34 + 2 * g) >> 12) & 7) + 1) * 0.125


class IQ1_M(_Lattice):
    """32 low bytes of grid indices; nibbles of top bits and shift; four words of 3-bit scales under a quarter of d."""

    group = 16

    def code(self, block: Block, i: Value) -> Value:
        nibble = field(block, 32, i // 8, bits=4, run=1)
        return 8 * _point(block, quants.IQ1_S, block.byte(i // 8) | (nibble & 7) << 8, i) + 1 - 2 * (nibble >> 3)

    def scale(self, block: Block, g: Value) -> Value:
        d = block.half_from_bits(sum((block.word(48 + 2 * part) >> 12) << 4 * part for part in range(4)))
        return d * (2 * ((block.word(48 + g // 4 * 2) >> g % 4 * 3) & 7) + 1) * 0.125
