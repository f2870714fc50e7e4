"""Chooses the back end."""

from engine.backend import Backend
from engine.cpu.backend import CpuBackend
from surgery.errors import SurgeryError


def open_backend(device: str = "auto", device_memory: int | None = None, precision: str = "float32") -> Backend:
    if device not in ("auto", "cpu"):
        raise SurgeryError(f"{device!r} is not a device. Use auto or cpu.")
    return CpuBackend()
