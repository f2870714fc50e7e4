"""What the two compiled back ends share: the key of their caches, and how a number reaches a kernel."""

import hashlib
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import numpy as np

from surgery.loading import limits
from surgery.support.console import say

_ENGINE = Path(__file__).parent
_LIMITS = Path(limits.__file__)  # by which kernels size their scratch
_SHARED_SOURCES = ("backend.py", "compiling.py", "graph.py", "options.py", "shapes.py", "tensor_types/*.py")
# A GPU is checked against the reference.
_SOURCES = {"cpu": ("cpu/**/*.py",), "cuda": ("cuda/**/*.py", "reference/*.py")}
_SHARED_PACKAGES = ("gguf", "llvmlite", "numba", "numpy")  # gguf has the tables of some tensor types
_NVVM = ("nvidia-cuda-nvcc-cu12", "nvidia-nvvm")  # for CUDA 12, and for later ones
PACKAGES = {
    "cpu": _SHARED_PACKAGES,
    "cuda": (*_SHARED_PACKAGES, *_NVVM, "cuda-bindings", "ml_dtypes", "numba-cuda", "nvmath-python"),
}


def sources(device: str) -> list[Path]:
    own = sorted(source for pattern in _SHARED_SOURCES + _SOURCES[device] for source in _ENGINE.glob(pattern))
    return [*own, _LIMITS]


@cache
def _fingerprint(device: str) -> bytes:
    versions = [(name, found.version) for name in PACKAGES[device] for found in distributions(name=name)]
    return hashlib.sha256(b"".join([repr(versions).encode(), *map(Path.read_bytes, sources(device))])).digest()


def cache_key(device: str, *particulars: object) -> str:
    """Changes with any source or package that the device's kernels depend on. numba's own key sees only one file."""
    return hashlib.sha256(_fingerprint(device) + repr(particulars).encode()).hexdigest()[:24]


def plain(argument: Any) -> Any:
    """A NumPy scalar as the Python number that kernels take."""
    return argument.item() if isinstance(argument, np.generic) else argument


@cache
def say_once(message: str) -> None:
    say(message)
