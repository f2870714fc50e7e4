"""Checkpoints that are published in FP8, which becomes BF16, or in MXFP4, which is repacked without loss."""

import re
from collections.abc import Sequence

import numpy as np

from surgery.sources.importer.arrays import DTYPES, FLOATS, LazyArray
from surgery.sources.importer.settings import ConfigSection
from surgery.support.errors import SurgeryError

_FP8 = ("F8_E4M3", "F8_E5M2")
# For hardware that rounds activations or a cache to FP8.
_CALIBRATION = re.compile(r".*[._](input|activation|[qkv])_scale")


def read_quantisation(settings: ConfigSection) -> list[int]:
    """The size of FP8's blocks, which is empty if a scale covers a row or a tensor. Other methods are refused."""
    stated = settings.section("quantization_config")
    if not stated.values:
        return []
    method, block = stated.values.get("quant_method"), stated.values.get("weight_block_size")
    is_fp8 = method == "compressed-tensors" and stated.values.get("format") == "float-quantized"
    if method not in ("fp8", "mxfp4", "modelopt") and not is_fp8:
        raise SurgeryError(f"its quantization_config is for {method!s:.40}, and the importer takes only FP8 and MXFP4.")
    stated.only("transform_config", {})
    for name in (groups := stated.section("config_groups")).values:
        block = block or groups.section(name).section("weights").values.get("block_structure")
    return ConfigSection({"weight_block_size": block}).wholes("weight_block_size", 2, least=1) if block else []


def dequantised(arrays: dict[str, LazyArray], block: Sequence[int]) -> dict[str, LazyArray]:
    """With each quantised tensor and its scales made one."""
    arrays = {name: array for name, array in arrays.items() if not _CALIBRATION.fullmatch(name)}
    for name, array in list(arrays.items()):
        if array.kind in _FP8:
            scales = arrays.pop(f"{name}_scale_inv", None) or arrays.pop(f"{name}_scale", None)
            if scales is None:
                raise SurgeryError(f"its {array.name} is {array.kind}, and has no scale.")
            arrays[name] = _from_fp8(array, scales, block)
        elif (stem := name.removesuffix("_blocks")) != name and f"{stem}_scales" in arrays:
            arrays[stem] = _from_mxfp4(arrays.pop(name), arrays.pop(f"{stem}_scales"))
    return arrays


def _values_of(kind: str) -> np.ndarray:
    """Each byte's. A look-up is quicker than the cast."""
    return np.arange(256, dtype=np.uint8).view(DTYPES[kind]).astype(np.float32)


def _from_fp8(codes: LazyArray, scales: LazyArray, block: Sequence[int]) -> LazyArray:
    counts = (*scales.shape, *[1] * len(codes.shape))[: len(codes.shape)]
    stated = (*[0] * len(counts), *block)[-len(counts) :]
    # The weights that share a scale along each axis: one, all, or a block, of which the last may be cut short.
    spans = [1 if n == size else size if n == 1 else b for size, n, b in zip(codes.shape, counts, stated, strict=True)]
    is_tiled = all(spans) and counts == tuple(-(-size // span) for size, span in zip(codes.shape, spans, strict=True))
    if not is_tiled or np.prod(counts) != np.prod(scales.shape) or scales.kind not in (*FLOATS, "F8_E8M0", "U8"):
        raise SurgeryError(f"its {scales.name} has shape {scales.shape}, which does not tile {codes.shape}.")
    table = _values_of(codes.kind)

    def read(start: int, stop: int) -> np.ndarray:
        factors = scales.whole().reshape(counts)
        factors = (factors.view(DTYPES["F8_E8M0"]) if scales.kind == "U8" else factors).astype(np.float32)
        factors = factors[np.arange(start, stop) // spans[0]]
        for axis in range(1, len(counts)):
            if counts[axis] > 1:
                factors = factors.take(np.arange(codes.shape[axis]) // spans[axis], axis)
        values = table[codes.read(start, stop).view(np.uint8)]
        return np.multiply(values, factors, out=values)

    return LazyArray(codes.name, "BF16", codes.shape, read)


def _from_mxfp4(blocks: LazyArray, scales: LazyArray) -> LazyArray:
    """Stored byte j has weights 2j and 2j + 1. A ggml block is the scale, and then byte j has weights j and j + 16."""
    if (blocks.kind, scales.kind, blocks.shape) != ("U8", "U8", (*scales.shape, 16)):
        raise SurgeryError(f"its {blocks.name} and {scales.name} are not MXFP4's blocks and scales.")

    def read(start: int, stop: int) -> np.ndarray:
        pairs = blocks.read(start, stop)
        low, high = pairs[..., :8], pairs[..., 8:]
        packed = np.empty((*pairs.shape[:-1], 17), np.uint8)
        packed[..., 0] = scales.read(start, stop)
        packed[..., 1::2] = (low & 0x0F) | (high << 4)
        packed[..., 2::2] = (low >> 4) | (high & 0xF0)
        return packed.view(DTYPES["MXFP4"])[..., 0]

    return LazyArray(blocks.name, "MXFP4", scales.shape, read)
