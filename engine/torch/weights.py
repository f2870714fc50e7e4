"""Streams weights through a device, a panel of rows at a time, and keeps the latest within its budget."""

import math
import threading
from collections.abc import Callable, Hashable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from engine.backend import Matrix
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
        self._packed = _Recent(0 if device.place.type in ("cpu", "mps") else device.budget // 4)
        self._decoded = _Recent(device.budget // 8, _DECODED_MATRICES)

    @property
    def nbytes(self) -> int:
        return self._packed.nbytes + self._decoded.nbytes

    def panels(self, matrix: Matrix) -> list[slice]:
        """Runs of rows, of every expert if there are experts. Those are copied up to three times for a product."""
        each_row = matrix.columns * (1 if matrix.data.ndim == 2 else 2 * len(matrix.data))
        step = max(1, self.device.panel // each_row // _ALIGNED_ROWS) * _ALIGNED_ROWS
        return [slice(first, first + step) for first in range(0, matrix.rows, step)]

    def packed(self, matrix: Matrix, rows: slice) -> Tensor:
        return self._packed.get(matrix, rows.start, lambda: upload(matrix.data[..., rows, :], self.device.place))

    def decoded(self, matrix: Matrix, rows: slice, dtype: torch.dtype) -> Tensor:
        return self._decoded.get(
            matrix, (rows.start, dtype), lambda: decode(self.packed(matrix, rows), matrix.type_name, dtype)
        )
