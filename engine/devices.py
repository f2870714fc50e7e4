"""Chooses the back end. CUDA's libraries are imported only once a GPU's driver has been found."""

import ctypes
import os
import sys
from importlib.util import find_spec

import numba

from engine import host
from engine.backend import Backend
from engine.compiling import say_once
from engine.cpu.backend import CpuBackend
from engine.options import ACTIVATIONS, DEVICES, PRECISIONS
from surgery.support.errors import SurgeryError

_INSTALL = 'pip install ".[cuda]", or ".[cuda13]" beside torch 2.11 or later'
_NO_GPU = (34, 100)  # CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE


def open_backend(
    device: str = "auto", device_memory: int | None = None, precision: str = "float32", activations: str = "float32"
) -> Backend:
    """`device_memory` is in bytes. Models opened with the same one share it, and can be compared with each other."""
    if activations not in ACTIVATIONS:
        raise SurgeryError(f"activations must be {' or '.join(ACTIVATIONS)}.")
    return _open(device, device_memory, precision).with_activations(activations)


def _open(device: str, device_memory: int | None, precision: str) -> Backend:
    if device not in DEVICES:
        raise SurgeryError(f"{device!r} is not a device. Use one of {', '.join(DEVICES)}.")
    if precision not in PRECISIONS:
        raise SurgeryError(f"{precision!r} is not a precision. Use one of {', '.join(PRECISIONS)}.")
    if device_memory is not None and device_memory <= 0:
        raise SurgeryError(f"the device memory must be a number of bytes above 0, not {device_memory}.")
    if device == "cpu":
        if precision != "float32":
            raise SurgeryError(f"--precision {precision} is for a GPU. The CPU computes in float32.")
        return _open_cpu()
    try:
        if not (missing := _missing(may_simulate=device == "cuda")):
            from engine.cuda.opening import open_cuda

            return open_cuda(device_memory, precision)
    except SurgeryError as error:
        if device == "cuda":
            raise
        missing = str(error).partition(". ")[0].removesuffix(".")  # its advice is to use the CPU
    except Exception as error:  # NVIDIA's packages, out of step with each other or with NumPy, can raise anything
        reason = str(error).strip().partition("\n")[0].removesuffix(".")
        missing = f"CUDA could not start ({type(error).__name__}: {reason})"
    if device == "cuda":
        raise SurgeryError(f"cannot use --device cuda: {missing}. --device cpu works without.")
    say_once(f"Using the CPU{'' if precision == 'float32' else ', in float32'}: {missing}.")
    return _open_cpu()


def _open_cpu() -> Backend:
    """Threads wait for each other by spinning, so more of them than a quota pays for only use it up."""
    if "NUMBA_NUM_THREADS" not in os.environ and (quota := host.cpu_quota()) and quota < numba.get_num_threads():
        numba.set_num_threads(quota)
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
