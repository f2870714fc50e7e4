"""Compiles a kernel for the kinds of its arguments, to PTX and then to machine code, and keeps it between runs."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from cuda.bindings import nvjitlink
from numba import cuda
from numba.cuda import types

from engine.compiling import cache_key, say_once
from engine.cuda.device import DeviceArray, StaticInt
from engine.cuda.kernels.intrinsics import AWAIT_INPUTS, BFLOAT, HALF, PREFETCH
from engine.cuda.layout import MAX_THREADS
from engine.tensor_types import block_shape
from surgery.support.atomic import whole_or_nothing
from surgery.support.cache import cache_dir
from surgery.support.errors import SurgeryError

Capability = tuple[int, int]
OVERLAPPING = (9, 0)  # from this capability on, a kernel can start before those that it needs have ended
_SHORT_BLOCK_BYTES = 34
_SIXTEEN_BITS = {np.dtype(np.float16): HALF, np.dtype(ml_dtypes.bfloat16): BFLOAT}


def kind_of(argument: Any) -> Any:
    """What about an argument the compiled code depends on."""
    if isinstance(argument, DeviceArray):
        return argument.dtype.type
    if argument is None or isinstance(argument, str | StaticInt):
        return argument
    return float if isinstance(argument, float) else int


def _numba_type(kind: Any) -> Any:
    if kind is None:
        return types.none
    if isinstance(kind, str | StaticInt):
        return types.literal(kind if isinstance(kind, str) else int(kind))
    if kind in (int, float):
        return types.int64 if kind is int else types.float32
    return types.CPointer(_SIXTEEN_BITS.get(np.dtype(kind)) or getattr(types, np.dtype(kind).name))


def to_ptx(kernel: Callable[..., None], kinds: tuple[Any, ...], capability: Capability) -> str:
    """Every argument is a parameter, of 4 bytes for a float and 8 for all else, even if it is constant."""
    signature = types.void(*map(_numba_type, kinds))
    # A short block is few bytes in flight for a thread, so its kernels are held to the registers that let two fit.
    resident = 2 if isinstance(kinds[0], str) and block_shape(kinds[0])[1] <= _SHORT_BLOCK_BYTES else 1
    ptx, _ = cuda.compile_ptx(kernel, signature, cc=capability, launch_bounds=(MAX_THREADS, resident))
    named = ptx.replace(re.findall(r"\.entry (\w+)", ptx)[0], kernel.__name__)  # as a profiler shows it
    return for_gpu(named, capability)


def for_gpu(ptx: str, capability: Capability) -> str:
    """Where kernels can overlap, each lets the next start at once. An older GPU gets none of those instructions."""
    if capability < OVERLAPPING:
        return re.sub(f"{AWAIT_INPUTS}|{PREFETCH}.*;", "", ptx)
    start = "griddepcontrol.launch_dependents;" + ("" if AWAIT_INPUTS in ptx else AWAIT_INPUTS)
    body = ptx.index("{", ptx.index(".entry")) + 1
    return f"{ptx[:body]}\n{start}{ptx[body:]}"


def assemble(ptx: str, capability: Capability) -> tuple[bytes, str]:
    """The machine code and the assembler's report. The driver could assemble too, but not PTX newer than itself."""
    options = ["-arch=sm_{}{}".format(*capability), "-Xptxas=-v", "-verbose", "-no-cache"]
    linker, text = nvjitlink.create(len(options), options), ptx.encode()
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), "kernel")
        nvjitlink.complete(linker)
        code, log = bytearray(nvjitlink.get_linked_cubin_size(linker)), bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_linked_cubin(linker, code)
        nvjitlink.get_info_log(linker, log)
    finally:
        nvjitlink.destroy(linker)
    return bytes(code), log.decode()


def cache_path(kernel: Callable[..., None], kinds: tuple[Any, ...], capability: Capability) -> Path:
    digest = cache_key("cuda", kernel.__module__, kinds, capability, nvjitlink.version())
    return cache_dir() / "cuda" / f"{kernel.__name__}-{digest}.cubin"


def machine_code(kernel: Callable[..., None], kinds: tuple[Any, ...], capability: Capability) -> bytes:
    path = cache_path(kernel, kinds, capability)
    if path.exists():
        return path.read_bytes()
    say_once("Compiling the GPU kernels that this model needs. They are kept, so the next run starts at once.")
    code, _ = assemble(to_ptx(kernel, kinds, capability), capability)
    with suppress(OSError, SurgeryError):  # a cache that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        with whole_or_nothing(path) as partial:
            partial.write_bytes(code)
    return code
