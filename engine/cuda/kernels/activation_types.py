"""Rounds a matrix's input as llama.cpp does, and leaves it in float32. `engine.reference.rounding` has the formulas."""

import numpy as np

from engine.cuda.kernels.thread import ONE, Number, Pointer, gpu, threads_share, warp_max, warps_share
from engine.cuda.layout import WARP
from engine.graph import Output
from engine.tensor_types import LEAST_PEAK

_ROUNDER = np.float32(1.5 * 2**23)  # adding it leaves the nearest integer
_SUBNORMALS = np.float32(0.75)  # floats near it are as far apart as float16's subnormals
_LEAST_PEAK, _LEAST_HALF, _TOP_CODE = np.float32(LEAST_PEAK), np.float32(2**-14), np.float32(127)


@gpu.inlined
def _without_bits(value: Number, count: int) -> Number:
    """With its low `count` bits rounded away, to even. A NaN stays one."""
    bits = gpu.bits_of(value)
    kept = gpu.from_bits((bits + (1 << count - 1) - 1 + (bits >> count & 1)) >> count << count)
    return kept if value == value else value


@gpu.inlined
def _half(value: Number) -> Number:
    kept = _without_bits(value, 13)
    return value + _SUBNORMALS - _SUBNORMALS if abs(value) < _LEAST_HALF else kept


def round_floats(x: Pointer, out: Output, count: int, is_f16: bool) -> None:
    for item in threads_share(count):
        if is_f16:
            out[item] = _half(x[item])
        else:
            out[item] = _without_bits(x[item], 16)


def round_blocks(x: Pointer, out: Output, blocks: int, length: int, has_half_scale: bool) -> None:
    """A warp takes a block."""
    for block in warps_share(blocks):
        first, end, peak = block * length + gpu.thread() % WARP, (block + 1) * length, _LEAST_PEAK
        for i in range(first, end, WARP):
            peak = max(peak, abs(x[i]))
        peak = warp_max(peak)
        inverse, half_scale = _TOP_CODE / peak, _half(peak / _TOP_CODE)
        scale = half_scale if has_half_scale else ONE / inverse
        for i in range(first, end, WARP):
            out[i] = (gpu.product(x[i], inverse) + _ROUNDER - _ROUNDER) * scale
