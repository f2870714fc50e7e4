"""What ggml's CPU code does to a matrix's input, asked of build 11549 itself."""

import ctypes
from functools import cache

import gguf
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from testkit.llama_cpp import library_path

_SCALE_AND_CODES = {"Q8_0": ("<f2", 2), "Q8_1": ("<f2", 4), "Q8_K": ("<f4", 4)}  # the scale's type; where codes start
_Q8_1_BYTES = 36  # `gguf` has the size from before its two floats became float16


class _Traits(ctypes.Structure):
    _fields_ = (
        ("from_float", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)),
        ("vec_dot", ctypes.c_void_p),
        ("vec_dot_type", ctypes.c_int),
    )


@cache
def _traits(type_name: str) -> _Traits:
    library = ctypes.CDLL(str(library_path(11549)))
    library.ggml_cpu_init()
    library.ggml_get_type_traits_cpu.restype = ctypes.POINTER(_Traits)
    return library.ggml_get_type_traits_cpu(GGMLQuantizationType[type_name]).contents


def vec_dot_type(weight_type_name: str) -> str:
    return GGMLQuantizationType(_traits(weight_type_name).vec_dot_type).name


def rounded(x: np.ndarray, type_name: str) -> np.ndarray:
    """Contiguous float32 values, stored in a `vec_dot_type` and read back."""
    kind = GGMLQuantizationType[type_name]
    count, size = GGML_QUANT_SIZES[kind]
    blocks = np.zeros((x.size // count, _Q8_1_BYTES if type_name == "Q8_1" else size), np.uint8)
    _traits(type_name).from_float(x.ctypes.data, blocks.ctypes.data, x.size)
    if count == 1:
        return gguf.dequantize(blocks, kind).reshape(x.shape)
    scale_type, start = _SCALE_AND_CODES[type_name]
    scales = blocks[:, :4].copy().view(scale_type)[:, :1].astype(np.float32)
    return (scales * blocks[:, start : start + count].view(np.int8)).reshape(x.shape)
