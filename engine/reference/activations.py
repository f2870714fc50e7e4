"""The functions that `activate` applies, under the names of `engine.backend.Activation`."""

import math
from collections.abc import Callable

import numpy as np


def scaled(x: np.ndarray, factor: float) -> np.ndarray:
    return x * factor


def silu(x: np.ndarray) -> np.ndarray:
    return x * (1 + np.tanh(x / 2)) / 2  # x * sigmoid(x), in a form that cannot overflow


def _gelu_angle(x: np.ndarray) -> np.ndarray:
    return math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)


def gelu(x: np.ndarray) -> np.ndarray:
    return x * (1 + np.tanh(_gelu_angle(x))) / 2


def gelu_from_table(x: np.ndarray) -> np.ndarray:
    """As ggml's CPU code has it: between -10 and 10, a float16 result for each float16 input, worked out in float32."""
    index = np.clip(x, -10, 10).astype(np.float16).astype(np.float32)
    tanh = np.tanh(_gelu_angle(index), dtype=np.float64).astype(np.float32)  # NumPy's float32 one is less exact
    return np.where(x <= -10, 0, np.where(x >= 10, x, (index * (1 + tanh) / 2).astype(np.float16)))


def xielu(x: np.ndarray, positive: float, negative: float, beta: float, eps: float) -> np.ndarray:
    return np.where(x > 0, positive * x * x, negative * (np.expm1(np.minimum(x, eps)) - x)) + beta * x


def softcap(x: np.ndarray, cap: float) -> np.ndarray:
    return cap * np.tanh(x / cap)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def relu2(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0) ** 2


def swish(x: np.ndarray, slope: float, cap: float) -> np.ndarray:
    return np.minimum(x, cap) * sigmoid(slope * np.minimum(x, cap))


def clip(x: np.ndarray, limit: float, offset: float) -> np.ndarray:
    return np.clip(x, -limit, limit) + offset


ACTIVATIONS: dict[str, Callable[..., np.ndarray]] = {
    function.__name__: function for function in (scaled, silu, gelu, xielu, softcap, sigmoid, relu2, swish, clip)
}
