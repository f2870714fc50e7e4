"""Read GGUF files, know their anatomy, cut them, and record how."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from surgery.support.errors import SurgeryError

if TYPE_CHECKING:
    from surgery.provenance.envelope import read_envelope
    from surgery.provenance.removal import remove

__all__ = ["SurgeryError", "read_envelope", "remove"]
_HOMES = {"read_envelope": "surgery.provenance.envelope", "remove": "surgery.provenance.removal"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` does not wait for NumPy.
    if name not in _HOMES:
        raise AttributeError(f"module 'surgery' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
