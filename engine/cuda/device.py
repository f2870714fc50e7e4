"""What the back end asks of a GPU. `driver` does it on hardware and `simulator` in numba's simulator."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

ALIGNMENT = 256  # of every allocation
UPLOAD_BYTES = 32 << 20  # the most in one part of an upload
Event = Any


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """Contiguous device memory. Slices take whole rows and share it."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype
    owner: Any = field(default=None, repr=False)  # the memory is freed when this is

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __getitem__(self, rows: slice) -> "DeviceArray":
        start, stop, step = rows.indices(len(self))
        if step != 1:
            raise IndexError("a device array is sliced by consecutive rows")
        address = self.address + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return DeviceArray(address, (max(0, stop - start), *self.shape[1:]), self.dtype, self.owner)

    def reshape(self, *shape: int) -> "DeviceArray":
        if math.prod(shape) != self.size:
            raise ValueError(f"{self.shape} cannot be read as {shape}")
        return DeviceArray(self.address, shape, self.dtype, self.owner)

    def flat(self, start: int = 0) -> "DeviceArray":
        """Every value from `start` on, in one dimension."""
        return DeviceArray(self.address, (self.size,), self.dtype, self.owner)[start:]


class StaticInt(int):
    """An argument that the kernel is compiled for, as it is for a string, for None and for each array's type."""


class Launch(NamedTuple):
    kernel: Callable[..., None]
    blocks: int
    threads: int
    arguments: tuple[Any, ...]


class Device(Protocol):
    """All work goes in order through one queue, except uploads, which have their own. Only `copy_out` waits for it."""

    description: str  # all that its results depend on
    product_rows: int  # in every call of `multiply`, so that one algorithm, and one order of summing, serves any batch
    expert_rows: int  # the same, for the products of experts
    processors: int  # multiprocessors
    precisions: Sequence[str]
    usable_bytes: int

    def allocate(self, size: int) -> int:
        """Raises MemoryError when the device is full."""

    def free(self, address: int) -> None: ...
    def copy_in(self, target: DeviceArray, values: np.ndarray) -> None: ...
    def copy_out(self, source: DeviceArray, values: np.ndarray) -> np.ndarray:
        """Into `values`, which it returns."""

    def host_array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """One that is slow to make, and fast to copy into."""

    def launch(self, launch: Launch) -> None: ...
    def multiply(self, x: DeviceArray, weights: DeviceArray, out: DeviceArray, precision: str) -> None:
        """out = x @ weights.T, summed in float32."""

    def multiply_each(
        self, x: DeviceArray, weights: DeviceArray, owners: np.ndarray, out: DeviceArray, precision: str
    ) -> None:
        """out[i] = x[i] @ weights[owners[i]].T"""

    def graph(self, launches: Sequence[Launch], needs: Sequence[Sequence[int]]) -> Callable[[], None]:
        """A function that queues all the launches at once. Each waits only for the earlier ones that it needs."""

    def mark(self) -> Event:
        """The end of the work queued so far. An event is used once, by `upload` or by `wait`."""

    def upload(self, after: Event, parts: Iterable[tuple[np.ndarray, Callable[[DeviceArray], Launch]]]) -> Event:
        """Beside the main queue, bring each part's bytes to the device and run the launch that puts them in place."""

    def wait(self, event: Event) -> None:
        """Hold back the main queue's later work until the event."""
