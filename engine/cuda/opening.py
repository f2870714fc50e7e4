"""Opens the GPU, or the simulator, once for the process."""

from functools import cache

from engine.cuda.backend import CudaBackend
from engine.cuda.device import Device
from engine.cuda.layout import SIMULATED
from engine.cuda.memory import Memory
from engine.cuda.self_check import check_once
from surgery.support.errors import SurgeryError


@cache
def _device() -> Device:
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
        return Driver()
    except MemoryError as error:
        raise SurgeryError("other programs have taken all of the GPU's memory.") from error


@cache
def _memory(budget: int) -> Memory:
    return Memory(_device(), budget)


def open_cuda(device_memory: int | None, precision: str) -> CudaBackend:
    device = _device()
    if precision not in device.precisions:
        raise SurgeryError(f"--precision {precision} needs compute capability 8.0, and this is a {device.description}.")
    if not SIMULATED:
        check_once(CudaBackend(device, Memory(device, device.usable_bytes), precision))
    return CudaBackend(device, _memory(min(device_memory or device.usable_bytes, device.usable_bytes)), precision)
