"""A device of PyTorch's, its budget of memory, and how arrays reach it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from engine.backend import DeviceMemoryError

_MOST_IN_PANEL = 1 << 27
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")  # only CUDA has a class for it


@dataclass(frozen=True)
class TorchDevice:
    """Half of the budget is for activations, a quarter for packed weights, and an eighth for decoded ones."""

    place: torch.device
    description: str
    budget: int  # bytes
    is_host: bool  # so reading a value costs no wait
    has_bfloat16: bool = False  # in hardware, with float32 results

    @property
    def scratch(self) -> int:
        """The floats in up to a sixteenth of the budget. A power of two, so that a little less memory moves no bit."""
        return 1 << max(1, self.budget.bit_length() - 7)

    @property
    def panel(self) -> int:
        """The most values in a working array. Several such take the last eighth of the budget."""
        return min(_MOST_IN_PANEL, self.scratch // 2)


def upload(values: np.ndarray, place: torch.device) -> Tensor:
    """Always a copy, since a file's map is read-only."""
    return torch.tensor(np.ascontiguousarray(values), device=place)


def download(array: Tensor) -> np.ndarray:
    return array.detach().cpu().numpy()


def constant(values: np.ndarray, place: torch.device) -> Tensor:
    """A small table, which is sent only once, and kept: a recorded graph may hold its address."""
    return _constant(values.tobytes(), values.dtype, values.shape, place)


@cache
def _constant(data: bytes, dtype: np.dtype, shape: tuple[int, ...], place: torch.device) -> Tensor:
    return upload(np.frombuffer(data, dtype).reshape(shape), place)


def take(x: Tensor, indices: Tensor) -> Tensor:
    """Rows of x. Unlike indexing, this sums its gradient in a fixed order."""
    return torch.nn.functional.embedding(indices, x)


@contextmanager
def within_memory() -> Iterator[None]:
    """Also a decorator."""
    try:
        yield
    except RuntimeError as error:
        if not any(words in str(error) for words in _OUT_OF_MEMORY):
            raise
        raise DeviceMemoryError(
            "PyTorch ran out of memory. Shorten the context, lower --memory, free the device or raise --device-memory."
        ) from None
