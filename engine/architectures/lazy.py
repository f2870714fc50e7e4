"""A matrix that asks its source for its bytes at each use, so that a network does not hold what a checkpoint makes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.backend import Array, Matrix
from surgery.model_file import TensorSource


@dataclass(frozen=True)
class _Deferred:
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


class LazyMatrix(Matrix):
    """`dataclasses.replace` gives it an array in place of its `_Deferred`, and it is then like any other matrix."""

    _data: _Deferred | np.ndarray

    def __init__(self, type_name: str, columns: int, data: Any, bias: Array | None = None) -> None:
        vars(self).update(type_name=type_name, columns=columns, _data=data, bias=bias)

    @property
    def data(self) -> np.ndarray:
        return self._data.read() if isinstance(self._data, _Deferred) else self._data

    @property
    def shape(self) -> tuple[int, ...]:
        return self._data.shape

    def part(self, start: int, count: int) -> Matrix:
        *experts, _, row_bytes = self.shape
        rows = _Deferred((*experts, count, row_bytes), lambda: self.data[..., start : start + count, :])
        bias = None if self.bias is None else self.bias[start : start + count]
        return LazyMatrix(self.type_name, self.columns, rows, bias)


def matrix_of(source: TensorSource, name: str, rows: Sequence[int], columns: int, bias: Array | None = None) -> Matrix:
    """`rows` follows the number of experts, if there are any."""
    tensor = source.tensors[name]
    shape = (*rows, tensor.nbytes // math.prod(rows))
    data = _Deferred(shape, lambda: source.data(name).reshape(shape))
    if source.is_lazy(name):
        return LazyMatrix(tensor.type.name, columns, data, bias)
    return Matrix(tensor.type.name, columns, data.read(), bias)
