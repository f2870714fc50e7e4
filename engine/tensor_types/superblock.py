"""Types with 256 weights a block: the K-quants, IQ4_XS and the ternary ones. `d` and `dmin` are float16."""

import numpy as np

from engine.tensor_types.decoder import Block, Decoder, Value, field, half, negative_half
from engine.tensor_types.plain import NONLINEAR_LEVELS

POWERS_OF_THREE = np.array([1, 3, 9, 27, 81], np.uint8)


class KQuant(Decoder):
    """A group's scale is `d` times a whole number. That fits a signed byte, even if it is worked out in bytes."""

    def multiple(self, block: Block, g: Value) -> Value:
        raise NotImplementedError

    def scale(self, block: Block, g: Value) -> Value:
        return half(block, 2 * self.scale_words[0]) * self.multiple(block, g)


class WithMinimums(KQuant):
    """Likewise its offset is minus `dmin` times one."""

    def minimum(self, block: Block, g: Value) -> Value:
        raise NotImplementedError

    def offset(self, block: Block, g: Value) -> Value:
        return negative_half(block, 2 * self.scale_words[1]) * self.minimum(block, g)


class Q2_K(WithMinimums):
    """16 bytes of scale and minimum nibbles; 64 bytes of 2-bit codes; d; dmin."""

    scale_words = (40, 41)
    group, lowest, highest = 16, 0, 3

    def code(self, block: Block, i: Value) -> Value:
        return field(block, 16, i, bits=2, run=32)

    def multiple(self, block: Block, g: Value) -> Value:
        return block.byte(g) & 15

    def minimum(self, block: Block, g: Value) -> Value:
        return block.byte(g) >> 4


class Q3_K(KQuant):
    """32 bytes of third bits; 64 bytes of 2-bit codes; 12 bytes of 6-bit scales; d."""

    scale_words = (54,)
    group, lowest, highest = 16, -4, 3

    def code(self, block: Block, i: Value) -> Value:
        thirds = (block.byte(i % 32) >> i // 128 * 4 & 15) << 2  # of four runs, so that they share this much
        return (field(block, 32, i, bits=2, run=32) | thirds >> i // 32 % 4 & 4) - 4

    def multiple(self, block: Block, g: Value) -> Value:
        return (field(block, 96, g, bits=4, run=8) | field(block, 104, g, bits=2, run=4) << 4) - 32


class Q4_K(WithMinimums):
    """d; dmin; 12 bytes of 6-bit scales and minimums; 128 bytes of nibbles."""

    scale_words = (0, 1)
    lowest, highest = 0, 15

    def code(self, block: Block, i: Value) -> Value:
        return field(block, 16, i, bits=4, run=32)

    def multiple(self, block: Block, g: Value) -> Value:
        return self._six_bits(block, g, 0)

    def minimum(self, block: Block, g: Value) -> Value:
        return self._six_bits(block, g, 4)

    @staticmethod
    def _six_bits(block: Block, g: Value, which: int) -> Value:
        """Groups 0-3 have the low six bits of a byte; groups 4-7 have its top two, above a nibble of bytes 12-15."""
        shared = block.byte(4 + which + g % 4) >> g // 4 * 2 & 63 - g // 4 * 15
        return shared | block.byte(12 + g % 4) >> which & g // 4 * 15


class Q5_K(Q4_K):
    """As Q4_K, with 32 bytes of fifth bits before the nibbles."""

    highest = 31

    def code(self, block: Block, i: Value) -> Value:
        return field(block, 48, i, bits=4, run=32) | field(block, 16, i, bits=1, run=32) << 4


class Q6_K(KQuant):
    """128 bytes of low nibbles; 64 bytes of top bit pairs; 16 signed scales; d."""

    scale_words = (104,)
    group, lowest, highest = 16, -32, 31

    def code(self, block: Block, i: Value) -> Value:
        return (field(block, 0, i, bits=4, run=64) | field(block, 128, i, bits=2, run=32) << 4) - 32

    def multiple(self, block: Block, g: Value) -> Value:
        return block.signed_byte(192 + g)


class IQ4_XS(Decoder):
    """d; 2 bytes of the scales' top bit pairs; 4 bytes of their low nibbles; 128 bytes of level indices."""

    def code(self, block: Block, i: Value) -> Value:
        return block.lookup(NONLINEAR_LEVELS, field(block, 8, i, bits=4, run=16))

    def scale(self, block: Block, g: Value) -> Value:
        return half(block, 0) * ((field(block, 4, g, bits=4, run=1) | field(block, 2, g, bits=2, run=1) << 4) - 32)


class TQ1_0(Decoder):
    """Base-3 digits as fixed-point fractions: runs of 32 and 16 bytes with five each, 4 bytes with four each; d."""

    scale_words = (26,)
    lowest, highest, bytewise = -1, 1, False

    def code(self, block: Block, i: Value) -> Value:
        offset = block.where(i < 160, i % 32, block.where(i < 240, 32 + i % 16, 48 + i % 4))
        digit = block.where(i < 160, i // 32, block.where(i < 240, i // 16 - 10, i // 4 - 60))
        return (((block.byte(offset) * block.lookup(POWERS_OF_THREE, digit)) & 255) * 3 >> 8) - 1

    def scale(self, block: Block, g: Value) -> Value:
        return half(block, 52)


class TQ2_0(Decoder):
    """64 bytes of 2-bit codes; d."""

    scale_words = (32,)
    lowest, highest = -1, 2

    def code(self, block: Block, i: Value) -> Value:
        return field(block, 0, i, bits=2, run=32) - 1

    def scale(self, block: Block, g: Value) -> Value:
        return half(block, 64)
