"""Multiplies the rows of a packed matrix through its blocks' float16 scales, and changes no code."""

import numpy as np

from engine.tensor_types import DECODERS, block_shape

_LARGEST = float(np.finfo(np.float16).max)
_NIBBLES = np.arange(0, 16, 4, dtype=np.uint16)


def can_rescale(type_name: str) -> bool:
    return bool(DECODERS[type_name].scale_words)


def rescaled(packed: np.ndarray, type_name: str, factors: np.ndarray) -> np.ndarray:
    """A copy of uint8 [..., row bytes], with a factor for each row."""
    found, places = np.array(packed), list(DECODERS[type_name].scale_words)
    words, factors = found.reshape(factors.size, -1, block_shape(type_name)[1]).view("<u2"), factors.reshape(-1, 1, 1)
    if type_name == "IQ1_M":
        bits = (words[..., places] >> 12 << _NIBBLES).sum(2, np.uint16, keepdims=True)
        words[..., places] = words[..., places] & 0xFFF | _times(bits, factors) >> _NIBBLES << 12
    else:
        words[..., places] = _times(words[..., places], factors)
    return found


def _times(bits: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return (bits.view(np.float16) * factors).clip(-_LARGEST, _LARGEST).astype(np.float16).view(np.uint16)
