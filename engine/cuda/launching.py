"""Arrays on the device, and the queueing of kernels over them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from engine.compiling import plain
from engine.cuda.device import ALIGNMENT, Device, Launch
from engine.cuda.device import DeviceArray as Array
from engine.cuda.kernels import rowwise
from engine.cuda.layout import MAX_BLOCKS, MAX_THREADS, THREADS, WARP, round_up
from engine.cuda.memory import Memory

_VALUES_A_THREAD = 8  # where a block takes one row


def threads_for(values: int) -> int:
    return min(MAX_THREADS, round_up(-(-values // _VALUES_A_THREAD), WARP))


class Launcher:
    def __init__(self, device: Device, memory: Memory) -> None:
        self.device, self.memory = device, memory

    def queue(self, launch: Launch) -> None:
        self.device.launch(launch)

    def launch(self, kernel: Callable[..., None], blocks: int, threads: int, *arguments: Any) -> None:
        if any(isinstance(argument, np.ndarray) for argument in arguments):
            raise TypeError("a kernel cannot take an array that is in host memory")
        self.queue(Launch(kernel, int(max(1, min(blocks, MAX_BLOCKS))), int(threads), tuple(map(plain, arguments))))

    def launch_threads(self, kernel: Callable[..., None], count: int, *arguments: Any) -> None:
        self.launch(kernel, -(-count // THREADS), THREADS, *arguments)

    def upload(self, values: np.ndarray) -> Array:
        array = self.empty(values.shape, values.dtype)
        self.write(array, values)
        return array

    def download(self, array: Array) -> np.ndarray:
        return self.device.copy_out(array, np.empty(array.shape, array.dtype))

    def write(self, array: Array, values: np.ndarray) -> None:
        self.device.copy_in(array, values)

    def empty(self, shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
        return self.memory.empty(shape, dtype)

    def padded(self, x: Array, rows: int, width: int, dtype: Any = np.float32) -> Array:
        """x in an aligned array of this shape and type, with zeros around it."""
        if x.shape == (rows, width) and x.dtype == dtype and x.address % ALIGNMENT == 0:
            return x
        out = self.empty((rows, width), dtype)
        self.copy_rows(x, None, None, out, x.shape, x.shape[1], width, padded=out.shape)
        return out

    def copy_rows(
        self, x: Array, sources: Any, bias: Any, out: Array, shape: tuple[int, ...], *strides: int, padded: Any = None
    ) -> None:
        rows, width = padded or shape
        self.launch(rowwise.copy_rows, rows, threads_for(width), x, sources, bias, out, *shape, *strides, rows, width)
