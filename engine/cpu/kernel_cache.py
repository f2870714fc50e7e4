"""Keeps compiled kernels between runs, in numba's cache."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from surgery.support.cache import cache_dir


@cache
def source_fingerprint() -> str:
    """Part of every kernel's name, because numba's cache does not notice a change in a callee's file."""
    package = Path(__file__).parents[1]
    sources = sorted([*package.glob("cpu/*.py"), *package.glob("tensor_types/*.py")])
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


class KernelCache(FunctionCache):
    """Set as the `_cache` of a numba function, in place of the one that `cache=True` gives it."""

    def __init__(self, function: Callable[..., None]) -> None:
        # numba would write beside the source, which may be read-only. NUMBA_CACHE_DIR still comes first.
        settings = vars(numba.config)
        chosen = settings["CACHE_DIR"]
        settings["CACHE_DIR"] = chosen or str(cache_dir() / "kernels")
        try:
            super().__init__(function)
        finally:
            settings["CACHE_DIR"] = chosen

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """numba first imports its whole compiler and SciPy, a third of our start-up. Loading needs only its runtime."""
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)
