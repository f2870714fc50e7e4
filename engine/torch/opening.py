"""Finds one of PyTorch's devices, and opens it once for the process."""

import platform
from functools import cache

import torch
from threadpoolctl import ThreadpoolController

from engine import host
from engine.reference.self_check import check
from engine.torch.backend import TorchBackend
from engine.torch.device import TorchDevice
from engine.torch.products import multiply
from engine.torch.weights import DeviceWeights
from surgery.support.errors import SurgeryError

_USABLE_SHARE, _UNUSED_BYTES = 0.97, 256 << 20  # the rest is for kernels, a display, and gaps in the pool
_CPU_BUDGET = 2 << 30  # of which the weights take a quarter. Activations are not counted in it.


def find_gpu(rank: int = 0) -> str | None:
    """As torch names it. AMD's GPUs are "cuda" too. Ranks beyond the last GPU start again from the first."""
    if torch.cuda.is_available():
        return f"cuda:{rank % torch.cuda.device_count()}"
    return "mps" if torch.backends.mps.is_available() else None


def open_torch(name: str, device_memory: int | None, threads: int, rank: int = 0) -> TorchBackend:
    """`name` is "cpu", "mps", "cuda" or "cuda:N"."""
    gpu, build = find_gpu(rank) or "", f"PyTorch {torch.__version__}"
    if name != "cpu" and not gpu.startswith(name.partition(":")[0]):
        kind = "Apple" if name == "mps" else "NVIDIA or AMD"
        raise SurgeryError(f"{build} finds no {kind} GPU. --device torch:cpu works without.")
    if ":" in name and int(name.partition(":")[2]) >= (count := torch.cuda.device_count()):
        raise SurgeryError(f"{build} has no {name}. The last GPU is cuda:{count - 1}.")
    torch.set_num_threads(min(threads, torch.get_num_threads()))
    _forbid_nested_threads()
    torch.set_float32_matmul_precision("highest")  # the caller may have allowed TF32
    weights = _weights(torch.device(gpu if name == "cuda" else name), device_memory)
    if (place := weights.device.place).type == "cuda":  # or the allocator would keep what is freed, without limit
        total = torch.cuda.get_device_properties(place).total_memory
        torch.cuda.set_per_process_memory_fraction(weights.device.budget / total if device_memory else 1.0, place)
        torch.autograd.set_multithreading_enabled(False)  # its own thread starts with no context, and cuBLAS warns
    return TorchBackend(weights)


def _forbid_nested_threads() -> None:
    """numba allows them in the OpenMP that PyTorch shares. Attention then starts threads for each of its products."""
    for library in ThreadpoolController().select(prefix="libgomp").lib_controllers:
        library.dynlib.omp_set_nested(0)


@cache
def _weights(place: torch.device, device_memory: int | None) -> DeviceWeights:
    name, usable, has_bfloat16 = _examine(place)
    budget = min(device_memory or usable, usable)
    description = f"PyTorch {torch.__version__} on {name}"
    return DeviceWeights(TorchDevice(place, description, budget, place.type == "cpu", has_bfloat16))


@cache
def _examine(place: torch.device) -> tuple[str, int, bool]:
    """Its name, the bytes that may be used, and whether it has bfloat16. A GPU is checked against the reference."""
    if place.type == "cpu":
        return torch.backends.cpu.get_cpu_capability(), min(_CPU_BUDGET, host.available_memory()), False
    if place.type == "mps":
        name, free = f"Apple {platform.machine()}", min(torch.mps.recommended_max_memory(), host.available_memory())
    else:
        name, free = torch.cuda.get_device_name(place), torch.cuda.mem_get_info(place)[0]
    if (usable := int(free * _USABLE_SHARE) - _UNUSED_BYTES) <= 0:
        raise SurgeryError("other programs have taken all of the GPU's memory.")
    check(TorchBackend(DeviceWeights(TorchDevice(place, name, usable, is_host=False))), same_bits=False)
    return name, usable, _has_bfloat16(place)


def _has_bfloat16(place: torch.device) -> bool:
    """Not every build has a product of bfloat16 that gives float32, so it is tried."""
    if place.type != "cuda":
        return False
    with torch.cuda.device(place):
        if not torch.cuda.is_bf16_supported(including_emulation=False):
            return False
    x = torch.full((2, 8, 8), 129, dtype=torch.bfloat16, device=place)
    try:
        return all(bool((multiply(each, each.mT) == 8 * 129**2).all()) for each in (x, x[0]))
    except (RuntimeError, TypeError):
        return False
