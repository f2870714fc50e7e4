"""Opens the GPU, or the simulator, once for the process."""

from contextlib import suppress
from functools import cache

from engine.compiling import cache_key
from engine.cuda.backend import CudaBackend
from engine.cuda.device import Device
from engine.cuda.layout import SIMULATED
from engine.cuda.memory import Memory
from engine.reference.self_check import check
from surgery.support.cache import cache_dir
from surgery.support.console import say
from surgery.support.errors import SurgeryError


@cache
def _device(index: int) -> Device:
    if SIMULATED:
        from engine.cuda.simulator import Simulator

        return Simulator()
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    for library in ("cublas", "nvvm", "nvrtc", "nvJitLink"):
        try:
            load_nvidia_dynamic_lib(library)
        except DynamicLibNotFoundError as error:
            raise SurgeryError(
                f"NVIDIA's {library} library is missing. It comes with the cuda12 or cuda13 extra of gguf-surgery."
            ) from error
    from engine.cuda.driver import Driver

    try:
        return Driver(index)
    except MemoryError as error:
        raise SurgeryError("other programs have taken all of the GPU's memory.") from error


@cache
def _memory(index: int, budget: int) -> Memory:
    return Memory(_device(index), budget)


def _check_once(ops: CudaBackend) -> None:
    """For each GPU, precision and version of this code."""
    passed = cache_dir() / "cuda" / f"checked-{cache_key('cuda', ops.describe())}"
    if passed.exists():
        return
    say("Checking this GPU against the CPU, once.")
    check(ops)
    with suppress(OSError):  # then it is checked again next time
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()


def open_cuda(device_memory: int | None, precision: str, index: int = 0) -> CudaBackend:
    device = _device(index)
    if precision not in device.precisions:
        raise SurgeryError(f"--precision {precision} needs compute capability 8.0, and this is a {device.description}.")
    if not SIMULATED:
        _check_once(CudaBackend(device, Memory(device, device.usable_bytes), precision))
    budget = min(device_memory or device.usable_bytes, device.usable_bytes)
    return CudaBackend(device, _memory(index, budget), precision)
