"""Speed and memory beside a peer. Run each module with `python -m`."""

import os

from llvmlite import binding

# On a processor that it does not know, OpenBLAS uses AVX2, at half the speed. This must precede the import of NumPy.
if binding.get_host_cpu_features().get("avx512bw"):
    os.environ.setdefault("OPENBLAS_CORETYPE", "SkylakeX")
