"""The 16-bit floats. They have no blocks, so a row may have any length, and each weight goes to the nearest value."""

import ml_dtypes
import numpy as np

from surgery.support.errors import SurgeryError

FLOATS = {"F16": np.float16, "BF16": ml_dtypes.bfloat16}


def nearest(values: np.ndarray, type_name: str) -> np.ndarray:
    """In that type. A weight beyond its range becomes infinite."""
    with np.errstate(over="ignore"):
        return values.astype(FLOATS[type_name], order="C")


def encode_floats(values: np.ndarray, type_name: str) -> np.ndarray:
    """float32 [rows, columns] as uint8 [rows, row bytes]."""
    rounded = nearest(values, type_name)
    if len(lost := values[~np.isfinite(rounded)]):
        raise SurgeryError(f"{type_name} cannot hold a weight of {lost[0]:g}. Choose another type.")
    return rounded.view(np.uint8)
