"""Shares one budget of device memory between activations, which must fit, and weights, which can be sent again."""

import gc
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import numpy as np

from engine.backend import DeviceMemoryError, Matrix
from engine.cuda.device import ALIGNMENT, UPLOAD_BYTES, Device, DeviceArray, Event, Launch
from engine.cuda.kernels import weights as kernels
from engine.cuda.layout import MAX_BLOCKS, THREADS, TILE, round_up
from engine.tensor_types import block_shape
from surgery.support.console import human_bytes

PANEL_WEIGHTS = 1 << 27  # 512 MiB once expanded. It is no share of the budget, because it decides cuBLAS's shapes.
_PANEL_ROWS_STEP = 128
_RECENT_MATRICES = 10  # more than a sublayer has, with the first of the next


class RowPanel:
    """Consecutive rows of a matrix, or all of a stack of experts: the unit that is sent, kept and expanded."""

    def __init__(self, matrix: Matrix, first: int, rows: int) -> None:
        self.type_name, self.first = matrix.type_name, first
        self._stored = copy(matrix).part(first, min(rows, matrix.rows - first))  # of a copy, so the matrix can die
        self.rows, self.experts = self._stored.rows, math.prod(matrix.shape[:-2])
        self.block_weights, self.block_bytes = block_shape(matrix.type_name)
        self.blocks = -(-matrix.columns // self.block_weights)  # in a row
        self.depth = self.blocks * self.block_weights
        self.shape = self.experts, round_up(self.rows, TILE), self.blocks * self.block_bytes  # of its tiles
        self.tiles: DeviceArray | None = None
        self.holders: WeakSet[Any] = WeakSet()  # while it has any, it stays on the device
        self.following: Callable[[], RowPanel | None] = lambda: None  # the panel that was first used after this one
        self.matrix, self.was_used = ref(matrix), False

    @property
    def data(self) -> np.ndarray:
        return self._stored.data

    def interleaving(self, target: DeviceArray, source: DeviceArray) -> Launch:
        """Turns `source`, some rows as the file stores them, into tiles."""
        blocks = min(MAX_BLOCKS, -(-round_up(len(source), TILE) * self.blocks // THREADS))
        return Launch(
            kernels.interleave, blocks, THREADS, (source, target, *source.shape, self.blocks, self.block_bytes)
        )

    def parts(self, tiles: DeviceArray) -> Iterator[tuple[np.ndarray, Callable[[DeviceArray], Launch]]]:
        step = UPLOAD_BYTES // (TILE * self.shape[2]) * TILE
        for expert, rows in enumerate(self.data if self.data.ndim == 3 else [self.data]):
            for first in range(0, self.rows, step):
                target = tiles[expert : expert + 1].flat(first * self.shape[2])
                yield rows[first : first + step], partial(self.interleaving, target)


class _Allocation:
    def __init__(self, address: int, size: int, released: deque[tuple[int, int, Event]]) -> None:
        self.address, self.size, self._released = address, size, released
        self.upload: Event = None  # that the main queue has yet to wait for

    def __del__(self) -> None:
        """This may run on any thread, or at exit, so the memory is freed by the next allocation."""
        self._released.append((self.address, self.size, self.upload))


class Memory:
    def __init__(self, device: Device, budget: int) -> None:
        self._device, self.budget = device, budget
        self.used = self.peak = self.uploaded = 0  # bytes
        self._released: deque[tuple[int, int, Event]] = deque()
        self._panels: WeakKeyDictionary[Matrix, list[RowPanel]] = WeakKeyDictionary()  # the last used comes last
        self._newest: Callable[[], RowPanel | None] = lambda: None

    def empty(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        """Weights make way for it if need be."""
        array = self._try_empty(shape, dtype, spare_recent=False)
        if array is None:
            gc.collect()
            array = self._try_empty(shape, dtype, spare_recent=False)
        if array is None:
            needed = self.used + math.prod(shape) * np.dtype(dtype).itemsize
            limit = f"{human_bytes(self.budget)} is allowed" if needed > self.budget else "other programs have taken it"
            raise DeviceMemoryError(
                f"this needs at least {human_bytes(needed)} of GPU memory at once, and {limit}. Shorten the context, "
                "free the GPU or raise --device-memory, or use --device cpu."
            )
        return array

    def _try_empty(self, shape: tuple[int, ...], dtype: Any, *, spare_recent: bool) -> DeviceArray | None:
        size = round_up(max(1, math.prod(shape) * np.dtype(dtype).itemsize), ALIGNMENT)
        victims = self._victims(spare_recent)
        while (address := self._try_allocate(size)) is None:
            if (victim := next(victims, None)) is None:
                return None
            victim.tiles = None
        self.used += size
        self.peak = max(self.peak, self.used)
        return DeviceArray(address, shape, np.dtype(dtype), _Allocation(address, size, self._released))

    def _try_allocate(self, size: int) -> int | None:
        while self._released:
            address, released, upload = self._released.popleft()
            if upload is not None:
                self._device.wait(upload)
            self._device.free(address)
            self.used -= released
        try:
            return self._device.allocate(size) if self.used + size <= self.budget else None
        except MemoryError:
            return None

    def _victims(self, spare_recent: bool) -> Iterator[RowPanel]:
        """A model is read round and round, so what was passed last is needed latest, and the first blocks stay.

        The exception is the sublayer at hand, which the sweep's next stream is about to go through.
        """
        matrices = list(self._panels.values())
        passed, recent = matrices[:-_RECENT_MATRICES], [] if spare_recent else matrices[-_RECENT_MATRICES:]
        for panels in (*reversed(passed), *recent):
            yield from (panel for panel in panels if panel.tiles is not None and not panel.holders)

    def panels(self, matrix: Matrix) -> list[RowPanel]:
        """They last as long as the matrix does. Asking counts as a use."""
        panels = self._panels.pop(matrix, None)
        if panels is None:
            count = 1 if len(matrix.shape) == 3 else -(-matrix.rows * matrix.columns // PANEL_WEIGHTS)
            step = round_up(-(-matrix.rows // count), _PANEL_ROWS_STEP)
            panels = [RowPanel(matrix, first, step) for first in range(0, matrix.rows, step)]
        self._panels[matrix] = panels
        return panels

    @contextmanager
    def using(self, panel: RowPanel) -> Iterator[DeviceArray]:
        """The panel's tiles. The panel that came next the first time is sent while the work queued here is done."""
        if not panel.was_used:
            if previous := self._newest():
                previous.following = ref(panel)
            panel.was_used, self._newest = True, ref(panel)
        if panel.tiles is None:
            self._send(panel, self.empty(panel.shape, np.uint8), self._device.mark())
        assert panel.tiles is not None
        if (upload := panel.tiles.owner.upload) is not None:
            panel.tiles.owner.upload = None
            self._device.wait(upload)
        panel.holders.add(self)
        try:
            ahead, room = panel.following(), None
            if ahead and ahead.tiles is None and (matrix := ahead.matrix()):
                self.panels(matrix)
                room = self._try_empty(ahead.shape, np.uint8, spare_recent=True)
            if ahead is None or room is None:
                yield panel.tiles
                return
            # Marked before the work, so that the copy does not wait for it; sent after, so that it waits for no copy.
            before = self._device.mark()
            try:
                yield panel.tiles
            finally:
                self._send(ahead, room, before)
        finally:
            panel.holders.discard(self)

    def _send(self, panel: RowPanel, tiles: DeviceArray, after: Event) -> None:
        tiles.owner.upload = self._device.upload(after, panel.parts(tiles))
        panel.tiles = tiles
        self.uploaded += panel.data.size
