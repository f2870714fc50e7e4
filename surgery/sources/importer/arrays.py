"""Arrays that are read and rearranged only when their rows are asked for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from surgery.loading.tensors import Shape
from surgery.support.errors import SurgeryError

FLOATS = ("F32", "F16", "BF16")
# By safetensors' names. One item of MXFP4 is a block of 32 weights.
DTYPES: dict[str, np.dtype] = {
    name: np.dtype(kind)
    for name, kind in {
        **{"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "U8": np.uint8, "MXFP4": "V17"},
        **{"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2, "F8_E8M0": ml_dtypes.float8_e8m0fnu},
    }.items()
}
_RUN_ITEMS = 1 << 21


@dataclass(frozen=True)
class LazyArray:
    name: str  # in the checkpoint, for messages
    kind: str  # the type that it is written in, which `read` may give more precisely
    shape: Shape
    read: Callable[[int, int], np.ndarray]  # from one index of the first axis to another
    mapped: np.ndarray | None = None  # all of it, if it lies in a file just as it is
    in_runs: bool = True  # reading some of it costs less than reading all

    @property
    def run_length(self) -> int:
        """How much of the first axis to read at a time."""
        return max(1, _RUN_ITEMS // max(1, math.prod(self.shape[1:]))) if self.in_runs else self.shape[0]

    def whole(self) -> np.ndarray:
        return self.read(0, self.shape[0])

    def expect(self, shape: Shape) -> "LazyArray":
        if self.shape != shape:
            raise SurgeryError(f"its {self.name} has shape {self.shape}; its config implies {shape}.")
        return self

    def changed(self, change: Callable[[np.ndarray], np.ndarray], shape: Shape) -> "LazyArray":
        """By a function of the whole array."""
        return LazyArray(self.name, self.kind, shape, lambda a, b: change(self.whole())[a:b], in_runs=False)

    def each(self, change: Callable[[np.ndarray], np.ndarray], shape: Shape) -> "LazyArray":
        """By a function that keeps the first axis, and so can take any run of it."""
        return replace(self, shape=shape, read=lambda a, b: change(self.read(a, b)), mapped=None)

    def take(self, index: np.ndarray, axis: int = 0) -> "LazyArray":
        shape = (*self.shape[:axis], len(index), *self.shape[axis + 1 :])
        change = self.each if axis else self.changed
        return change(lambda values: values.take(index, axis), shape)

    def transposed(self) -> "LazyArray":
        """Its last two axes."""
        change = self.each if len(self.shape) > 2 else self.changed
        return change(lambda values: values.swapaxes(-1, -2), (*self.shape[:-2], *self.shape[:-3:-1]))

    def as_type(self, kind: str) -> "LazyArray":
        return self if kind == self.kind else replace(self, kind=kind, mapped=None)


def constant(name: str, values: np.ndarray) -> LazyArray:
    return LazyArray(name, "F32", values.shape, lambda start, stop: values[start:stop])


def stacked(arrays: Sequence[LazyArray]) -> LazyArray:
    first = arrays[0]
    for array in arrays:
        if (array.kind, array.shape) != (first.kind, first.shape):
            raise SurgeryError(f"its {array.name} differs from {first.name} in shape or type.")

    def read(start: int, stop: int) -> np.ndarray:
        parts = [array.whole() for array in arrays[start:stop]]
        return parts[0][None] if len(parts) == 1 else np.stack(parts)

    return LazyArray(first.name, first.kind, (len(arrays), *first.shape), read)
