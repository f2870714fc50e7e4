"""Measure what a GGUF model can lose: `ablation.run_map("model.gguf")` gives a DataFrame."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ablation.commands.notebook import (
        read_map,
        run_compare,
        run_experts,
        run_fit,
        run_imatrix,
        run_map,
        run_score,
        run_search,
    )

__all__ = ["read_map", "run_compare", "run_experts", "run_fit", "run_imatrix", "run_map", "run_score", "run_search"]


def __getattr__(name: str) -> Any:
    """Imports pandas and numba on first use, so that `--help` does not wait for them."""
    if name not in __all__:
        raise AttributeError(f"module 'ablation' has no attribute {name!r}")
    return getattr(import_module("ablation.commands.notebook"), name)
