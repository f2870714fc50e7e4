"""Read GGUF files, know their anatomy, cut them, and record how."""

from typing import TYPE_CHECKING, Any

from surgery.errors import SurgeryError

if TYPE_CHECKING:
    from surgery.removal import remove

__all__ = ["SurgeryError", "remove"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` does not wait for NumPy.
    if name == "remove":
        from surgery.removal import remove

        return remove
    raise AttributeError(f"module 'surgery' has no attribute {name!r}")
