"""The tensor types that the engine runs. A new one needs a `Decoder` and an entry in this table."""

from functools import cache

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from engine.tensor_types import lattice, plain, superblock
from engine.tensor_types.decoder import Decoder

DECODERS: dict[str, Decoder] = {
    decoder.__name__: decoder()
    for decoder in (
        *(plain.F32, plain.F16, plain.BF16),
        *(plain.Q4_0, plain.Q4_1, plain.Q5_0, plain.Q5_1, plain.Q8_0, plain.IQ4_NL, plain.MXFP4, plain.NVFP4),
        *(superblock.Q2_K, superblock.Q3_K, superblock.Q4_K, superblock.Q5_K, superblock.Q6_K),
        *(superblock.IQ4_XS, superblock.TQ1_0, superblock.TQ2_0),
        *(lattice.IQ1_S, lattice.IQ1_M, lattice.IQ2_XXS, lattice.IQ2_XS, lattice.IQ2_S, lattice.IQ3_XXS, lattice.IQ3_S),
    )
}
ACTIVATION_BLOCKS = {"F32": 1, "F16": 1, "BF16": 1, "Q8_0": 32, "Q8_1": 32, "Q8_K": 256}  # values that share a scale
LEAST_PEAK = 1e-36  # of such a block, since one of zeros needs a scale too


@cache
def is_quantised(type_name: str) -> bool:
    return GGML_QUANT_SIZES[GGMLQuantizationType[type_name]][0] > 1


@cache
def block_shape(type_name: str) -> tuple[int, int]:
    """The weights and the bytes in one block. A float type's block is one group, and a row may end inside it."""
    weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]
    repeat = 1 if is_quantised(type_name) else DECODERS[type_name].group
    return weights * repeat, size * repeat


def activation_type(weight_type_name: str) -> str:
    """What llama.cpp's CPU rounds the input of such a matrix to: ggml's `vec_dot_type`."""
    if not is_quantised(weight_type_name):
        return weight_type_name
    if block_shape(weight_type_name)[0] == ACTIVATION_BLOCKS["Q8_K"]:
        return "Q8_K"
    return "Q8_1" if weight_type_name in ("Q4_1", "Q5_1") else "Q8_0"
