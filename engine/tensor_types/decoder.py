"""How a tensor type states its layout, once, for every back end."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

# An integer or float, one per lane. Decoders use only arithmetic, comparisons and bit operators on it, so that the
# same function runs on NumPy arrays and, traced by `staging`, becomes machine code.
Value = Any
# From a long block and the number of a run of its weights. It always has 32 bits to work in.
OfRun = Callable[["Block", Value], Value]
SIGNS_WITH_PARITY = np.array([bits | bits.bit_count() % 2 << 7 for bits in range(128)], np.uint8)


class Block(Protocol):
    """The bytes of one quantisation block. Offsets are in bytes and words are little-endian."""

    def byte(self, offset: Value) -> Value: ...
    def signed_byte(self, offset: Value) -> Value: ...
    def word(self, offset: Value) -> Value:
        """An unsigned 16-bit integer."""

    def two_words(self, offset: Value) -> Value:
        return self.word(offset) | self.word(offset + 2) << 16

    def single(self, offset: Value) -> Value:
        """A float32."""

    def half_from_bits(self, bits: Value) -> Value: ...
    def single_from_bits(self, bits: Value) -> Value: ...
    def lookup(self, table: np.ndarray, index: Value) -> Value:
        """`table[index]`, for a constant one-dimensional table of int8, uint8 or float32."""

    def point(self, grid: np.ndarray, index: OfRun, i: Value) -> Value:
        """Weight `i`'s value in a table of int8 whose rows are runs of weights, of which `index` finds its run's."""
        run = grid.shape[1]
        return self.lookup(grid.ravel(), index(self, i // run) * run + i % run)

    def eight_signs(self, seven: OfRun, i: Value, per_word: int) -> Value:
        """For weight `i`'s run of eight: the seven bits that are stored, under one that makes their number even.

        `per_word` runs keep theirs in one word.
        """
        return self.lookup(SIGNS_WITH_PARITY, seven(self, i // 8))

    def where(self, condition: Value, chosen: Value, otherwise: Value) -> Value:
        """Both sides are evaluated, so both must read inside the block."""

    def negated(self, values: Value, byte: Value, bit: Value) -> Value:
        """Where that bit of the byte is set. It must be a code's last step."""
        return self.where(is_clear(byte, bit), values, -values)


class Decoder:
    """Weight `i` of a block is `scale(g) * code(i) + offset(g)`, where `g = i // group`.

    Codes of a quantised type are integers that fit a signed byte. Wherever there is an offset, the product is exact
    in float32, so fusing the two operations still gives the bits that `gguf.dequantize` gives, and `lowest` is 0.
    """

    group = 32
    lowest, highest = -128, 127  # no code is beyond them. The nearer they are, the less a product has to do.
    bytewise = True  # whether `code` is still right if every value in it is held in 8 bits, which is faster
    scale_words: tuple[int, ...] = (0,)  # the 16-bit words with the float16s to which all its weights are proportional

    def code(self, block: Block, i: Value) -> Value:
        raise NotImplementedError

    def scale(self, block: Block, g: Value) -> Value | None:
        return half(block, 0)

    def offset(self, block: Block, g: Value) -> Value | None:
        return None


def half(block: Block, offset: Value) -> Value:
    return block.half_from_bits(block.word(offset))


def negative_half(block: Block, offset: Value) -> Value:
    return block.half_from_bits(block.word(offset) ^ 0x8000)


def is_clear(byte: Value, bit: Value) -> Value:
    """Tested in place, because shifting each byte by its own amount is slow."""
    return byte & (1 << bit) < 1


def field(block: Block, start: int, i: Value, *, bits: int, run: int) -> Value:
    """Field `i` of an array of `bits`-wide fields that begins at byte `start`.

    The first `run` fields are the lowest bits of `run` consecutive bytes, the next `run` are the bits above those,
    and so on until the bytes are full and the next `run` bytes begin.
    """
    per_byte = 8 // bits
    packed = block.byte(start + i // (run * per_byte) * run + i % run)
    return (packed >> (i // run % per_byte * bits)) & ((1 << bits) - 1)
