"""Runs a GGUF, whole or cut, with its weights left quantised: `engine.load(path).logits(ids)`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine.generation.model import Model, load
    from engine.sampling import Sampling

__all__ = ["Model", "Sampling", "load"]


def __getattr__(name: str) -> Any:
    """Imports numba on first use, so that `--help` and the tokenizer do not wait for it."""
    if name not in __all__:
        raise AttributeError(f"module 'engine' has no attribute {name!r}")
    return getattr(import_module("engine.sampling" if name == "Sampling" else "engine.generation.model"), name)
