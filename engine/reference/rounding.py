"""What ggml's x86 code makes of a matrix's input, except that a float16 has no largest value. All is in float32."""

import numpy as np

from engine.tensor_types import ACTIVATION_BLOCKS, LEAST_PEAK


def _to_bits(x: np.ndarray, significant: int, least_exponent: int) -> np.ndarray:
    """The nearest number of that many significant bits, the even one on a tie."""
    step = np.ldexp(1.0, np.maximum(np.frexp(x)[1], least_exponent) - significant)
    return (np.rint(x / step) * step).astype(np.float32)


def _half(x: np.ndarray) -> np.ndarray:
    return _to_bits(x, 11, -13)


def round_activations(x: np.ndarray, type_name: str) -> np.ndarray:
    if type_name == "F32":
        return x
    if type_name == "F16":
        return _half(x)
    if type_name == "BF16":
        return _to_bits(x, 8, -125)
    blocks = x.reshape(-1, ACTIVATION_BLOCKS[type_name])
    peaks = np.maximum(np.abs(blocks).max(1, keepdims=True), LEAST_PEAK)
    inverses = 127 / peaks
    scales = 1 / inverses if type_name == "Q8_K" else _half(peaks / 127)
    with np.errstate(invalid="ignore"):
        return (np.rint(blocks * inverses) * scales).reshape(x.shape)
