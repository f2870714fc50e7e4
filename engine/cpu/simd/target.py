"""What the processor that numba compiles for can do, and the register tile that follows from it."""

import platform

from llvmlite import binding
from numba import config
from numba.core.codegen import get_host_cpu_features

# NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override the host, as they do for numba itself.
_override = vars(config)["CPU_FEATURES"]
_features = get_host_cpu_features() if _override is None else _override
FEATURES = {feature[1:] for feature in _features.split(",") if feature.startswith("+")}
IS_X86 = binding.get_process_triple().startswith("x86_64")
CONVERTS_HALVES = "f16c" in FEATURES or not IS_X86
HAS_BFLOAT16 = "avx512bf16" in FEATURES  # as does every processor with AMX
INSTRUCTION_SET = next((name for name in ("avx512f", "avx2") if name in FEATURES), f"generic {platform.machine()}")

LINE = 16  # float32 values in a cache line
LANES = 16 if "avx512f" in FEATURES else 8
# As many accumulators as leave registers for a row of the panel and one broadcast value.
TILE_ROWS, TILE_VECTORS = (6, 4) if "avx512f" in FEATURES else (6, 2) if "avx" in FEATURES or not IS_X86 else (6, 1)
# Whether a tile of 16-bit integers beats one of float32. Without VNNI, AVX-512 has no third unit for their additions.
INTEGERS_ARE_FASTER = "avx512vnni" in FEATURES if "avx512f" in FEATURES else "avx2" in FEATURES
TILE_COLUMNS = TILE_VECTORS * LANES
