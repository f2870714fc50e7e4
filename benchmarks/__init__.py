"""Speed and memory beside a peer. Run each module with `python -m`."""

import os

from llvmlite import binding

# OpenBLAS gives a processor that it does not know its AVX2 kernels, at half the speed. This must precede NumPy's import.
if binding.get_host_cpu_features().get("avx512bw"):
    os.environ.setdefault("OPENBLAS_CORETYPE", "SkylakeX")
