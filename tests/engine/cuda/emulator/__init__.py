"""A pytest plug-in that puts a stand-in under NVIDIA's own bindings, so that the path for real hardware runs here.

`libraries.c` is loaded as the driver and as cuBLAS, and each kernel's real PTX is translated to C. That covers what
the simulator cannot: the intrinsics, the compiler's output, full warps, alignment, and every call of `driver.py`. It
says nothing about speed or about races, and it is our reading of NVIDIA's interfaces, not theirs.
"""

import ctypes
import hashlib
import os
import subprocess
from importlib.metadata import version
from pathlib import Path

from surgery.support.atomic import whole_or_nothing
from surgery.support.cache import cache_dir
from tests.engine.cuda.emulator.translate import to_c


def build(source, *flags):
    library = cache_dir() / "cuda" / f"{hashlib.sha256(repr((source, flags)).encode()).hexdigest()[:24]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with whole_or_nothing(library, sync=False) as partial:
            command = [
                "cc",
                "-shared",
                "-fPIC",
                "-w",
                "-ffp-contract=off",
                *flags,
                "-x",
                "c",
                "-",
                "-o",
                partial,
                "-lm",
            ]
            subprocess.run(command, input=source.encode(), check=True)
    return library


def pytest_sessionstart():
    source = Path(__file__).with_name("libraries.c").read_text()
    major = version("cuda-bindings").partition(".")[0]
    for name in (
        "libcuda.so.1",
        f"libcublasLt.so.{major}",
        f"libcublas.so.{major}",
    ):  # the loader then finds these by name
        ctypes.CDLL(str(build(source, "-O2", f"-Wl,-soname,{name}")))
    os.environ["EMULATED_GPU"] = "1"

    from engine.cuda import compiler
    from tests.engine.cuda.compiled import ptx_path

    compiler.machine_code = lambda *key: bytes(build(to_c(ptx_path(*key).read_text()))) + b"\0"
