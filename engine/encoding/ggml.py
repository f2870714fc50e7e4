"""ggml's own encoders, from the `xllamacpp` wheel. Only the presets need them, to have llama-quantize's bytes."""

import ctypes
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType


@cache
def _quantize_chunk() -> Any:
    """None where the wheel is missing or hides the symbol, which is not part of its Python API."""
    package = find_spec("xllamacpp")
    folder = Path(package.origin).parent if package and package.origin else None
    for library in folder.glob("xllamacpp.*") if folder else ():
        if library.suffix in (".so", ".pyd") and (
            found := getattr(ctypes.CDLL(str(library)), "ggml_quantize_chunk", None)
        ):
            pointer, number = ctypes.c_void_p, ctypes.c_int64
            found.argtypes = [ctypes.c_int, pointer, pointer, number, number, number, pointer]
            found.restype = ctypes.c_size_t
            return found
    return None


def is_available() -> bool:
    return _quantize_chunk() is not None


def encode(values: np.ndarray, type_name: str, importance: np.ndarray | None) -> np.ndarray:
    """uint8 [rows, row bytes] from float32 [rows, columns] and perhaps a weight for each column."""
    kind, (rows, columns) = GGMLQuantizationType[type_name], values.shape
    weights, size = GGML_QUANT_SIZES[kind]
    assert columns % weights == 0 and (importance is None or importance.shape == (columns,))
    values, packed = np.ascontiguousarray(values, np.float32), np.zeros((rows, columns // weights * size), np.uint8)
    weighing = None if importance is None else np.ascontiguousarray(importance, np.float32).ctypes
    _quantize_chunk()(kind, values.ctypes.data, packed.ctypes.data, 0, rows, columns, weighing)
    return packed
