"""The product of a Q2_K or Q3_K block with a `split` row, whose int16 values are kept as high and low bytes.

Without VNNI that takes a fifth fewer instructions than pairs do. No code is widened, and the step that widens the
products multiplies by each group's whole-number scale too, so a block's sum stays an integer. A block's registers come
in *sets*, throughout which a lane keeps to one group. Wider types wait for memory, and would lose with several rows.
"""

from collections.abc import Callable, Iterable

import numpy as np
from llvmlite import ir

from engine.cpu.products.decode import LONG_BLOCK, ByteBlock, ScaleBlock
from engine.cpu.products.spans import ByteLanes
from engine.cpu.simd.pairs import WORDS, emit_multiply_add
from engine.cpu.simd.quads import HAS_VNNI, emit_add_fours
from engine.cpu.simd.target import FEATURES, LANES
from engine.cpu.simd.vector import FLOATS, INTEGERS, address_of, emit_fma
from engine.tensor_types import DECODERS
from engine.tensor_types.decoder import Block, Value, half, negative_half
from engine.tensor_types.staging import Staged, emit, shuffle
from engine.tensor_types.superblock import KQuant, WithMinimums

# [set, register, lane, byte]: the weights. Each half of a register has a half of the block. A lane of Q2_K holds a
# whole group, which halves the widening; Q3_K's third bits would take more shifts than that saves.
_BITS = np.arange(LONG_BLOCK).reshape((2,) * 6 + (4,))  # half, two of the shift, group, two of the word, and the byte
PLACES = {
    "Q2_K": _BITS.transpose(1, 4, 5, 0, 3, 2, 6).reshape(2, 4, 8, 4),
    "Q3_K": _BITS.transpose(1, 2, 4, 0, 3, 5, 6).reshape(4, 2, 8, 4),
}
GROUP = 16
# A row's block has each set's high bytes and then its low ones. These vectors follow: as int16, the total of each group
# times what a minimum or the lowest code needs, and for each lane the step of its two totals.
TOTALS, TOTALS_STEPS = 16, 17


def suits(type_name: str) -> bool:
    return LANES == 8 and "avx2" in FEATURES and not HAS_VNNI and type_name in PLACES


def owners(type_name: str) -> np.ndarray:
    """[set, lane]: its group."""
    return PLACES[type_name][:, 0, :, 0] // GROUP


def block_adder(
    builder: ir.IRBuilder, type_name: str, source: ir.Value, halves: ir.Value, *, for_many: bool
) -> Callable[[ir.Value, ir.Value], ir.Value]:
    """What adds a row's product to a vector of running sums. For one row, a set is unpacked only as it is needed."""
    decoder, floats, known = DECODERS[type_name], ScaleBlock(builder, source, halves), dict[str, ir.Value]()
    assert isinstance(decoder, KQuant)

    def words(of_group: Callable[[Block, Value], Staged]) -> ir.Value:
        return builder.sext(of_group(ByteBlock(builder, source), np.arange(LONG_BLOCK // GROUP)).llvm, WORDS)

    def codes(i: np.ndarray) -> ir.Value:
        return (decoder.code(ByteLanes(builder, source, type_name, i, known), i) - decoder.lowest).llvm

    multiples, d = words(decoder.multiple), emit(builder, half(floats, 2 * decoder.scale_words[0]), LANES)
    minimums, unit = multiples, None
    if isinstance(decoder, WithMinimums):
        minimums, unit = words(decoder.minimum), emit(builder, negative_half(floats, 2 * decoder.scale_words[1]), LANES)
    unpacked = ([codes(i.ravel()) for i in registers] for registers in PLACES[type_name])
    sets: Iterable[list[ir.Value]] = list(unpacked) if for_many else unpacked

    def add(row: ir.Value, running: ir.Value) -> ir.Value:
        def vector(place: int, kind: ir.Type = INTEGERS) -> ir.Value:
            return builder.load(address_of(builder, row, place * LANES, kind))

        sums = [INTEGERS(None)] * 2  # of the high bytes, and of the low ones
        for number, registers in enumerate(sets):
            scales = shuffle(builder, multiples, owners(type_name)[number].repeat(2))
            for side in (0, 1):
                narrow = INTEGERS(None)
                for place, register in enumerate(registers, (2 * number + side) * len(registers)):
                    narrow = emit_add_fours(builder, narrow, register, vector(place))
                sums[side] = emit_multiply_add(builder, sums[side], narrow, scales)
        products = builder.sitofp((Staged(builder, sums[0]) * 256 + Staged(builder, sums[1])).llvm, FLOATS)
        offsets = builder.sitofp(emit_multiply_add(builder, INTEGERS(None), minimums, vector(TOTALS)), FLOATS)
        steps = vector(TOTALS_STEPS, FLOATS)
        if unit is None:
            return emit_fma(builder, emit_fma(builder, offsets, steps, products), d, running)
        return emit_fma(builder, products, d, emit_fma(builder, builder.fmul(offsets, steps), unit, running))

    return add
