"""Floats, and the types with one scale for a short block. `d` and `m` are float16."""

import numpy as np
from gguf import quants

from engine.tensor_types.decoder import Block, Decoder, Value, field, half, is_clear

NONLINEAR_LEVELS = np.array(quants.IQ4_NL.kvalues, np.int8)
FP4_LEVELS = np.array(quants.MXFP4.kvalues, np.int8)
UE4M3_SCALES = quants.NVFP4.ue4m3_to_fp32(np.arange(256, dtype=np.uint8)).astype(np.float32)


class F32(Decoder):
    """The code is the weight. Kernels read the float types in blocks of one group."""

    scale_words = ()

    def code(self, block: Block, i: Value) -> Value:
        return block.single(4 * i)

    def scale(self, block: Block, g: Value) -> None:
        return None


class F16(F32):
    def code(self, block: Block, i: Value) -> Value:
        return half(block, 2 * i)


class BF16(F32):
    def code(self, block: Block, i: Value) -> Value:
        return block.single_from_bits(block.word(2 * i) << 16)


class Q4_0(Decoder):
    """d; 16 bytes of nibbles."""

    lowest, highest = -8, 7

    def code(self, block: Block, i: Value) -> Value:
        return field(block, 2, i, bits=4, run=16) - 8


class Q4_1(Decoder):
    """d; m; 16 bytes of nibbles."""

    scale_words = (0, 1)
    lowest, highest = 0, 15

    def code(self, block: Block, i: Value) -> Value:
        return field(block, 4, i, bits=4, run=16)

    def offset(self, block: Block, g: Value) -> Value:
        return half(block, 2)


class Q5_0(Decoder):
    """d; 32 fifth bits; 16 bytes of nibbles."""

    lowest, highest = -16, 15

    def code(self, block: Block, i: Value) -> Value:
        return field(block, 6, i, bits=4, run=16) + block.where(is_clear(block.byte(2 + i // 8), i % 8), -16, 0)


class Q5_1(Q4_1):
    """d; m; 32 fifth bits; 16 bytes of nibbles."""

    highest = 31

    def code(self, block: Block, i: Value) -> Value:
        return field(block, 8, i, bits=4, run=16) + block.where(is_clear(block.byte(4 + i // 8), i % 8), 0, 16)


class Q8_0(Decoder):
    """d; 32 signed bytes."""

    def code(self, block: Block, i: Value) -> Value:
        return block.signed_byte(2 + i)


class IQ4_NL(Decoder):
    """d; 16 bytes of nibbles that index a table of levels."""

    def code(self, block: Block, i: Value) -> Value:
        return block.lookup(NONLINEAR_LEVELS, field(block, 2, i, bits=4, run=16))


class MXFP4(Decoder):
    """An exponent byte; 16 bytes of 4-bit floats."""

    scale_words = ()
    lowest, highest = -12, 12

    def code(self, block: Block, i: Value) -> Value:
        return block.lookup(FP4_LEVELS, field(block, 1, i, bits=4, run=16))

    def scale(self, block: Block, g: Value) -> Value:
        exponent = block.byte(0)  # the levels are doubled, so the scale is halved, and the least two are subnormal
        normal, subnormal = 4 * exponent, exponent + 5  # quarters of the bits' exponent, plus 4. The larger is right.
        return block.single_from_bits(block.where(normal < subnormal, subnormal, normal) - 4 << 21)


class NVFP4(Decoder):
    """Four 8-bit float scales; 32 bytes of 4-bit floats."""

    scale_words = ()
    group, lowest, highest = 16, -12, 12

    def code(self, block: Block, i: Value) -> Value:
        return block.lookup(FP4_LEVELS, field(block, 4, i, bits=4, run=8))

    def scale(self, block: Block, g: Value) -> Value:
        return block.lookup(UE4M3_SCALES, block.byte(g))
