"""Keeps compiled kernels between runs, in numba's cache."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from engine.compiling import cache_key, say_once
from surgery.support.cache import cache_dir
from surgery.support.console import StepCounter

source_fingerprint = partial(cache_key, "cpu")
_compiling = StepCounter("compiling kernel")


class KernelCache(FunctionCache):
    """Set as the `_cache` of a numba function, in place of the one that `cache=True` gives it."""

    def __init__(self, function: Callable[..., None], *particulars: str) -> None:
        function.__qualname__ += "_" + source_fingerprint(*particulars)  # numba's cache goes by name
        self._progress = ExitStack()  # open from a miss until the result is saved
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
            if found := self._load_overload(sig, target_context):
                return found
        say_once("Compiling the kernels that this model needs. They are kept, so the next run starts at once.")
        self._progress.enter_context(_compiling.step())
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        self._progress.close()
        super().save_overload(sig, data)
