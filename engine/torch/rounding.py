"""Rounds activations, keys and values as ggml does, bit for bit."""

import torch
from torch import Tensor

from engine.tensor_types import ACTIVATION_BLOCKS, LEAST_PEAK
from engine.torch.decoding import FLOAT_TYPES

_CACHE_BLOCK = 32


def _divided(a: Tensor | float, b: Tensor | float) -> Tensor:
    """With a plain number on either side, torch may multiply by a reciprocal, which is a last bit off."""
    a = a if isinstance(a, Tensor) else torch.full_like(b, a)
    return a / (b if isinstance(b, Tensor) else torch.full_like(a, b))


def _half(x: Tensor) -> Tensor:
    """The nearest float16, if that type had no largest value."""
    bits = x.view(torch.int32)
    eleven_bits = (bits + 0xFFF + (bits >> 13 & 1) & ~0x1FFF).view(torch.float32)
    return torch.where(x.abs() > 1, eleven_bits, x.half().float())


def round_activations(x: Tensor, type_name: str) -> Tensor:
    if type_name in FLOAT_TYPES:
        return _half(x) if type_name == "F16" else x.to(FLOAT_TYPES[type_name]).float()
    blocks = x.unflatten(1, (-1, ACTIVATION_BLOCKS[type_name]))
    peaks = blocks.abs().amax(2, keepdim=True).clamp(min=float(LEAST_PEAK))
    inverses = _divided(127, peaks)
    scales = _divided(1, inverses) if type_name == "Q8_K" else _half(_divided(peaks, 127))
    return ((blocks * inverses).round() * scales).flatten(1)


def for_cache(x: Tensor, type_name: str) -> Tensor:
    """Rows as a `Past` holds them."""
    if type_name in FLOAT_TYPES:
        return x.to(FLOAT_TYPES[type_name])
    blocks = x.unflatten(-1, (-1, _CACHE_BLOCK))
    extreme = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
    scale = _divided(extreme.abs(), 127) if type_name == "Q8_0" else extreme / -8
    steps = (blocks * _divided(1, scale)).nan_to_num(0, 0, 0)
    if type_name == "Q8_0":
        codes = ((2 * steps).trunc() - steps.trunc()).to(torch.int8).view(torch.uint8)  # halves go away from zero
    else:
        low, high = (steps + 8.5).clamp(max=15).to(torch.uint8).chunk(2, -1)
        codes = low + 16 * high
    return torch.cat([scale.half().view(torch.uint8), codes], -1).flatten(-2)
