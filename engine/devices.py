"""Chooses the back end. CUDA's libraries and PyTorch are imported only where they may be used."""

import ctypes
import os
import platform
import re
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import numba

from engine import host
from engine.backend import Backend
from engine.compiling import say_once
from engine.cpu.backend import CpuBackend
from engine.options import ACTIVATIONS, PRECISIONS, device_name
from surgery.support.errors import SurgeryError

_INSTALL = 'pip install ".[cuda]", or ".[cuda13]" beside torch 2.11 or later'
_NO_GPU = (34, 100)  # CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE
_OLDEST_TORCH = (2, 10)
_AMD_DRIVER = Path("/dev/kfd")


def open_backend(
    device: str = "auto",
    device_memory: int | None = None,
    precision: str = "float32",
    activations: str = "float32",
    *,
    prefer_torch: bool = False,
    rank: int = 0,
) -> Backend:
    """`device_memory` is in bytes. Models opened with the same one share it, and can be compared with each other.

    With `prefer_torch`, "auto" is PyTorch wherever that has a GPU. `rank` is this process's place among the workers of
    its machine, which take the GPUs in turn unless `device` names one.
    """
    device_name("device", device)
    if activations not in ACTIVATIONS:
        raise SurgeryError(f"activations must be {' or '.join(ACTIVATIONS)}.")
    if precision not in PRECISIONS:
        raise SurgeryError(f"{precision!r} is not a precision. Use one of {', '.join(PRECISIONS)}.")
    if device_memory is not None and device_memory <= 0:
        raise SurgeryError(f"the device memory must be a number of bytes above 0, not {device_memory}.")
    ops = None
    if device.startswith("torch"):
        ops = _open_torch(device, device_memory, precision, rank)
    elif device == "auto" and prefer_torch and precision == "float32":
        ops = _torch_gpu(device_memory, rank)
    return (ops or _open_numba(device, device_memory, precision, rank)).with_activations(activations)


def has_gradients() -> bool:
    """Whether a "torch" device, and with it `engine.torch.gradients`, can be had. It does not import PyTorch."""
    return not _torch_missing()


def _open_torch(device: str, device_memory: int | None, precision: str, rank: int) -> Backend:
    if precision != "float32":
        raise SurgeryError(f"--precision {precision} is for --device cuda. PyTorch measures in float32.")
    if missing := _torch_missing():
        raise SurgeryError(f"cannot use --device {device}: {missing}. --device cpu works without.")
    try:
        from engine.torch.opening import find_gpu, open_torch

        name = device.partition(":")[2] or find_gpu(rank)
        if name is None:
            say_once("Using the CPU: PyTorch finds no GPU.")
        return open_torch(name or "cpu", device_memory, _limit_threads(), rank)
    except SurgeryError:
        raise
    except Exception as error:  # a build that does not suit the driver or the GPU can raise anything
        raise SurgeryError(f"cannot use --device {device}: {_failure('PyTorch', error)}.") from error


def _torch_gpu(device_memory: int | None, rank: int) -> Backend | None:
    try:
        if _torch_missing() or not _torch_may_have_gpu():
            return None
        from engine.torch.opening import find_gpu, open_torch

        name = find_gpu(rank)
        return open_torch(name, device_memory, _limit_threads()) if name else None
    except Exception as error:
        say_once(f"Not using PyTorch: {_failure('it', error)}.")
        return None


def _torch_missing() -> str:
    """What stands in the way of PyTorch, or nothing."""
    try:
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        return 'the torch extra is not installed (pip install ".[torch]")'
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TORCH:
        return f'PyTorch {version} is too old (pip install ".[torch]")'
    return ""


def _torch_may_have_gpu() -> bool:
    """From the build's name and the drivers, since importing it takes seconds."""
    if sys.platform == "darwin":
        return platform.machine() == "arm64"
    build = metadata.version("torch").partition("+")[2]
    return "rocm" in build or (build != "cpu" and (_AMD_DRIVER.exists() or _count_gpus() > 0))


def _failure(what: str, error: Exception) -> str:
    if isinstance(error, SurgeryError):
        return str(error).partition(". ")[0].removesuffix(".")  # its advice is to use the CPU
    reason = str(error).strip().partition("\n")[0].removesuffix(".")
    return f"{what} could not start ({type(error).__name__}: {reason})"


def _open_numba(device: str, device_memory: int | None, precision: str, rank: int) -> Backend:
    if device == "cpu":
        if precision != "float32":
            raise SurgeryError(f"--precision {precision} is for a GPU. The CPU computes in float32.")
        return _open_cpu()
    try:
        if not (missing := _missing(may_simulate=device == "cuda")):
            from engine.cuda.opening import open_cuda

            return open_cuda(device_memory, precision, rank % max(1, _count_gpus()) if rank else 0)
    except Exception as error:  # NVIDIA's packages, out of step with each other or with NumPy, can raise anything
        if device == "cuda" and isinstance(error, SurgeryError):
            raise
        missing = _failure("CUDA", error)
    if device == "cuda":
        raise SurgeryError(f"cannot use --device cuda: {missing}. --device cpu works without.")
    say_once(f"Using the CPU{'' if precision == 'float32' else ', in float32'}: {missing}.")
    return _open_cpu()


def _limit_threads() -> int:
    """Returns their number. Threads wait by spinning, so more of them than a quota pays for only use it up."""
    if "NUMBA_NUM_THREADS" not in os.environ and (quota := host.cpu_quota()) and quota < numba.get_num_threads():
        numba.set_num_threads(quota)
    return numba.get_num_threads()


def _open_cpu() -> Backend:
    _limit_threads()
    return CpuBackend()


def _missing(may_simulate: bool) -> str:
    """What stands in the way of CUDA, or nothing."""
    simulated = os.environ.get("NUMBA_ENABLE_CUDASIM", "0") != "0"
    if simulated and not may_simulate:
        return "NUMBA_ENABLE_CUDASIM is set"
    has_gpu, has_extra = simulated or _count_gpus() > 0, all(map(find_spec, ("numba_cuda", "nvmath")))
    if not has_gpu:
        also = "" if has_extra or not may_simulate else f", and the cuda extra is not installed ({_INSTALL})"
        return f"no NVIDIA GPU was found{also}"
    return "" if has_extra else f"the cuda extra is not installed ({_INSTALL})"


def _count_gpus() -> int:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, *_NO_GPU):  # as after a driver's upgrade, until the machine is restarted
        raise SurgeryError(f"the NVIDIA driver failed to start, with error {status}. See what `nvidia-smi` says.")
    return count.value
