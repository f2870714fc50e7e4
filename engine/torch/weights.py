"""Streams weights through a device, a panel of rows at a time, and keeps the latest within its budget."""

import math
import threading
from collections.abc import Callable, Hashable
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from engine.backend import Matrix
from engine.cpu.backend import CpuBackend
from engine.tensor_types import is_quantised
from engine.torch.decoding import decode
from engine.torch.device import TorchDevice, upload

_DECODED_MATRICES = 9  # as many as a sublayer has, all of whose batches then share one decoding
_ALIGNED_ROWS = 8  # as tensor cores need


class _Recent:
    """The panels of the matrices last used. A matrix that is too large for it keeps its first panels."""

    def __init__(self, most_bytes: int, most_matrices: float = math.inf) -> None:
        self._most_bytes, self._most_matrices, self._lock = most_bytes, most_matrices, threading.Lock()
        self._held: WeakKeyDictionary[Matrix, dict[Hashable, Tensor]] = WeakKeyDictionary()  # the oldest first

    @property
    def nbytes(self) -> int:
        return sum(panel.nbytes for panels in self._held.values() for panel in panels.values())

    def get(self, matrix: Matrix, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        with self._lock:
            self._held[matrix] = own = self._held.pop(matrix, {})
            if key in own:
                return own[key]
            panel = make()
            excess = self.nbytes + panel.nbytes - self._most_bytes
            for older in list(self._held)[:-1]:
                if excess > 0 or len(self._held) > self._most_matrices:
                    excess -= sum(dropped.nbytes for dropped in self._held.pop(older).values())
            if excess <= 0:
                own[key] = panel
            return panel


class DeviceWeights:
    def __init__(self, device: TorchDevice) -> None:
        self.device = device
        # Where the host's memory is the device's, the file's map holds the packed weights already.
        self.packed = _Recent(0 if device.place.type in ("cpu", "mps") else device.budget // 4)
        self.decoded = _Recent(device.budget // 8, _DECODED_MATRICES)

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes + self.decoded.nbytes


class MatrixPanels:
    """A matrix for the length of one product, in runs of rows: of every expert, if there are experts."""

    def __init__(self, weights: DeviceWeights, matrix: Matrix) -> None:
        self.weights, self.matrix = weights, matrix
        # Experts are copied up to three times for a product, so their panels are smaller.
        each_row = matrix.columns * (1 if len(matrix.shape) == 2 else 2 * matrix.shape[0])
        step = max(1, weights.device.panel // each_row // _ALIGNED_ROWS) * _ALIGNED_ROWS
        self.runs = [slice(first, first + step) for first in range(0, matrix.rows, step)]

    @cached_property
    def _data(self) -> np.ndarray:
        """A checkpoint makes it anew at each read."""
        return self.matrix.data

    @property
    def without_bias(self) -> Matrix:
        return Matrix(self.matrix.type_name, self.matrix.columns, self._data)

    def of_expert(self, expert: int) -> "MatrixPanels":
        return MatrixPanels(self.weights, Matrix(self.matrix.type_name, self.matrix.columns, self._data[expert]))

    def floats(self, rows: slice, dtype: torch.dtype, experts: Tensor | None = None) -> Tensor:
        """With `experts`, the panel of each of them in turn."""
        type_name = self.matrix.type_name
        if experts is not None and len(experts) < self.matrix.shape[0]:
            return decode(self._packed(rows).index_select(0, experts), type_name, dtype)
        key = rows.start, dtype
        panel = self.weights.decoded.get(self.matrix, key, lambda: self._decoded(rows, dtype))
        return panel if experts is None else panel.index_select(0, experts)

    def _decoded(self, rows: slice, dtype: torch.dtype) -> Tensor:
        """On the host, the CPU back end's decoders are many times faster than eager code."""
        type_name = self.matrix.type_name
        if not (self.weights.device.is_host and is_quantised(type_name) and self._data.ndim == 2):
            return decode(self._packed(rows), type_name, dtype)
        ids = np.arange(self.matrix.rows, dtype=np.int32)[rows]
        return torch.from_numpy(CpuBackend().embed(self.without_bias, ids)).to(dtype)

    def _packed(self, rows: slice) -> Tensor:
        place = self.weights.device.place
        return self.weights.packed.get(self.matrix, rows.start, lambda: upload(self._data[..., rows, :], place))
