"""Random tensors in any type that `gguf` can dequantise, including those it cannot quantise."""

import math
from collections.abc import Sequence
from functools import cache

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

# Byte offset of each block's float16 scale. Every other bit pattern in these blocks is valid.
_SCALE_OFFSET = {
    **dict.fromkeys([Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q8_0, Type.Q4_K, Type.Q5_K], 0),
    **dict.fromkeys([Type.IQ1_S, Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S, Type.IQ3_XXS, Type.IQ3_S], 0),
    **dict.fromkeys([Type.IQ4_NL, Type.IQ4_XS], 0),
    Type.Q2_K: 80,
    Type.Q3_K: 108,
    Type.Q6_K: 208,
}
_MINIMUM_FOLLOWS_SCALE = {Type.Q4_1, Type.Q5_1, Type.Q2_K, Type.Q4_K, Type.Q5_K}
_FROM_QUANTISER = {Type.F32, Type.F16, Type.BF16, Type.TQ1_0, Type.TQ2_0, Type.MXFP4}

TYPES = sorted({*_SCALE_OFFSET, *_FROM_QUANTISER, Type.IQ1_M, Type.NVFP4})


def random_blocks(
    tensor_type: Type, shape: Sequence[int], rng: np.random.Generator, deviation: float | None = None
) -> np.ndarray:
    """The bytes of a random tensor of `shape` (NumPy order), as uint8 [..., bytes per row].

    The values have a mean near 0 and roughly the given deviation, by default 1/sqrt(row length).
    """
    deviation = deviation or shape[-1] ** -0.5
    byte_shape = gguf.quant_shape_to_byte_shape(shape, tensor_type)
    if tensor_type in _FROM_QUANTISER:
        return gguf.quantize(rng.standard_normal(shape, np.float32) * np.float32(deviation), tensor_type).view(np.uint8)

    block_bytes = gguf.GGML_QUANT_SIZES[tensor_type][1]
    blocks = rng.integers(0, 256, (math.prod(byte_shape) // block_bytes, block_bytes), np.uint8)
    if tensor_type == Type.NVFP4:
        # Four one-byte scales a block, for codes whose deviation is 2.9.
        scales = rng.uniform(0.7, 1.3, (len(blocks), 4)) * deviation / 2.9
        blocks[:, :4] = np.maximum(gguf.quants.NVFP4.fp32_to_ue4m3(scales), 1)
    else:
        minimum, unit_deviation = _calibration(tensor_type)
        scales = rng.uniform(0.7, 1.3, len(blocks)) * rng.choice([-1, 1], len(blocks)) * deviation / unit_deviation
        _set_scales(blocks, tensor_type, scales, scales * minimum * rng.uniform(0.9, 1.1, len(blocks)))
    return blocks.reshape(byte_shape)


@cache
def _calibration(tensor_type: Type) -> tuple[float, float]:
    """At scale 1: the minimum that centres random blocks on 0, and their deviation then."""
    blocks = np.random.default_rng(0).integers(0, 256, (256, gguf.GGML_QUANT_SIZES[tensor_type][1]), np.uint8)

    def values(scale: float, minimum: float) -> np.ndarray:
        _set_scales(blocks, tensor_type, np.full(len(blocks), scale), np.full(len(blocks), minimum))
        return gguf.dequantize(blocks, tensor_type)

    minimum = -values(1, 0).mean() / values(0, 1).mean() if tensor_type in _MINIMUM_FOLLOWS_SCALE else 0
    return float(minimum), float(values(1, minimum).std())


def _set_scales(blocks: np.ndarray, tensor_type: Type, scales: np.ndarray, minimums: np.ndarray) -> None:
    if tensor_type == Type.IQ1_M:
        # Its scale is spread over the top nibbles of the last four 16-bit words.
        bits = scales.astype(np.float16).view(np.uint16)
        for word in range(4):
            blocks[:, 49 + 2 * word] &= 0x0F
            blocks[:, 49 + 2 * word] |= (((bits >> 4 * word) & 0x0F) << 4).astype(np.uint8)
        return
    fields = np.stack([scales, minimums] if tensor_type in _MINIMUM_FOLLOWS_SCALE else [scales], axis=1)
    packed = fields.astype(np.float16).view(np.uint8)
    start = _SCALE_OFFSET[tensor_type]
    blocks[:, start : start + packed.shape[1]] = packed
