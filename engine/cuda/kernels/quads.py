"""Runs a decoder on four weights at once, each in one byte of a register, which saves most of its shifts and masks.

A word is anything with the operators of an unsigned 32-bit integer: staged on a device, and an array in the tests.
"""

from dataclasses import dataclass, replace

import numpy as np

from engine.tensor_types.decoder import Block, OfRun, Value, is_clear

_TOP_BITS, _LOW_BITS = 0x80808080, 0x01010101
_SIGNED_BIAS = -128


def _packed(values: Value) -> int:
    return int(np.broadcast_to(values, 4).astype(np.uint8).view("<u4")[0])


def _common(values: Value) -> int:
    """What all four weights agree on."""
    (value,) = np.unique(values)
    return int(value)


@dataclass(frozen=True)
class Quad:
    """Four values, each its byte of `word` plus `bias`. No byte has a bit that `bits` lacks."""

    block: "QuadBlock"
    word: Value
    bits: int = 255
    bias: int = 0

    def _with(self, word: Value, bits: int) -> "Quad":
        assert self.bias == 0
        return Quad(self.block, word & _packed(bits & 255), bits & 255)

    def __rshift__(self, amount: Value) -> "Quad":
        return self._with(self.word >> _common(amount), self.bits >> _common(amount))

    def __lshift__(self, amount: Value) -> "Quad":
        return self._with((self.word & _packed(255 >> amount)) << amount, self.bits << amount)

    def __and__(self, mask: Value) -> "Quad":
        return self._with(self.word & _packed(mask), self.bits & int(np.bitwise_or.reduce(mask, None)))

    def __or__(self, other: "Quad") -> "Quad":
        assert other.bias == 0
        return self._with(self.word | other.word, self.bits | other.bits)

    def __add__(self, other: "Quad") -> "Quad":
        most = self.bits + other.bits
        assert most <= 255, "a byte would carry into the next"
        return Quad(self.block, self.word + other.word, (1 << most.bit_length()) - 1, self.bias + other.bias)

    def __sub__(self, amount: int) -> "Quad":
        return replace(self, bias=self.bias - amount)

    def __lt__(self, limit: int) -> "Quad":
        """255 where a byte is clear. As in `is_clear`, none may have more than one bit."""
        assert (limit, self.bias) == (1, 0)
        return Quad(self.block, self.block.top_bits(_TOP_BITS - self.word))


class QuadBlock(Block):
    """A block in registers. An array of four indices or offsets gives a `Quad`, and a single one a plain value."""

    places: list[tuple[Value, int]]  # for each byte, the word that holds it and which of its bytes it is

    def permute(self, low: Value, high: Value, selector: Value) -> Value:
        """PTX's `prmt`: each of four nibbles picks one of the eight bytes, or with 8 added, spreads its top bit."""
        raise NotImplementedError

    def grid_word(self, grid: np.ndarray, row: Value, word: int) -> Value:
        """Of a table of bytes with one or two words in a row."""
        raise NotImplementedError

    def top_bits(self, word: Value) -> Value:
        return self.permute(word, 0, 0xBA98)

    def _bits(self, offset: Value, count: int) -> Value:
        word, byte = self.places[int(offset)]
        return word >> 8 * byte & (1 << count) - 1

    def byte(self, offset: Value) -> Value:
        if not np.ndim(offset):
            return self._bits(offset, 8)
        places = [self.places[each] for each in offset]
        low, high = places[0][0], places[-1][0]
        assert all(word is low or word is high for word, _ in places)
        selector = sum((byte + 4 * (word is not low)) << 4 * lane for lane, (word, byte) in enumerate(places))
        return Quad(self, low if selector == 0x3210 else self.permute(low, high, selector))

    def signed_byte(self, offset: Value) -> Value:
        if not np.ndim(offset):
            return (self.byte(offset) ^ 128) - 128
        return Quad(self, self.byte(offset).word ^ _TOP_BITS, bias=_SIGNED_BIAS)

    def word(self, offset: Value) -> Value:
        return self._bits(offset, 16)

    def single(self, offset: Value) -> Value:
        return self.single_from_bits(self.places[int(offset)][0])

    def where(self, condition: Value, chosen: Value, otherwise: Value) -> Value:
        if not isinstance(condition, Quad):
            return super().where(condition, chosen, otherwise)  # type: ignore[safe-super]
        bias = min(chosen, otherwise)
        word = (condition.word & _packed(abs(chosen - otherwise))) ^ _packed(otherwise - bias)
        return Quad(self, word, abs(chosen - otherwise), bias)

    def lookup(self, table: np.ndarray, index: Value) -> Value:
        """Sixteen levels are four words, of which a permutation reads two."""
        if not isinstance(index, Quad):
            return super().lookup(table, index)  # type: ignore[safe-super]
        words = [_packed(four) for four in table.astype(int).reshape(4, 4) - _SIGNED_BIAS]
        within = (index & 7).word
        selector = self.permute(within | within >> 4, 0, 0x4420)
        low, high = self.permute(words[0], words[1], selector), self.permute(words[2], words[3], selector)
        return Quad(self, low ^ (low ^ high) & self.top_bits(index.word << 4), bias=_SIGNED_BIAS)

    def point(self, grid: np.ndarray, index: OfRun, i: Value) -> Value:
        run = grid.shape[1]
        word = self.grid_word(grid, index(self, _common(i // run)), _common(i % run // 4))
        return Quad(self, word, int(np.bitwise_or.reduce(grid.view(np.uint8), None)))

    def eight_signs(self, seven: OfRun, i: Value, per_word: int) -> Value:
        return Quad(self, self.permute(super().eight_signs(seven, _common(i // 8 * 8), per_word), 0, 0))

    def negated(self, values: Value, byte: Value, bit: Value) -> Value:
        """127 - v is v with its low seven bits flipped, and 128 + v is v with the eighth flipped."""
        assert values.bits < 128
        kept = is_clear(byte, bit).word
        flipped = values.word ^ kept ^ _packed(127)
        return Quad(self, flipped + ((kept ^ _LOW_BITS) & _LOW_BITS), bias=_SIGNED_BIAS)
