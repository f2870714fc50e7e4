"""Edits, and what a file will hold once they are made. Nothing here reads a tensor."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surgery.plan.planner import Plan, plan

__all__ = ["Plan", "plan"]


def __getattr__(name: str) -> Any:
    """Imports NumPy on first use, so that `--help` can list the forms without waiting for it."""
    if name not in __all__:
        raise AttributeError(f"module 'surgery.plan' has no attribute {name!r}")
    return getattr(import_module("surgery.plan.planner"), name)
