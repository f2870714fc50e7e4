"""What the speed benchmarks share: their models, the machine's limits, and how a ratio is reported."""

import platform
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np

import ablation
from engine.cpu.simd.target import INSTRUCTION_SET
from surgery.sources.locate import locate
from surgery.support.atomic import whole_or_nothing
from surgery.support.cache import cache_dir
from testkit.synthetic import wide_llama

SMOLLM2 = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "hf:ibm-granite/granite-3.1-1b-a400m-instruct"
PARENTS = {"smollm2": SMOLLM2, "smollm2_1.7b": "hf:HuggingFaceTB/SmolLM2-1.7B-Instruct", "granite": GRANITE}
FITTED = "fitted"  # in place of a type: a quick fit at Q2_K's size, which is about three bits a weight


def model_file(family: str, type_name: str) -> Path:
    """One of PARENTS through llama.cpp's quantiser or our fit, or the synthetic "wide". Made once, in the cache."""
    path = cache_dir() / "benchmarks" / f"{family}-{type_name}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() and type_name == FITTED:
        ablation.run_fit(PARENTS[family], path, file_size="Q2_K", effort="quick", presets=False)
    elif not path.exists():
        with whole_or_nothing(path) as partial:
            if family == "wide":
                wide_llama(partial, type_name)
            else:
                from benchmarks.peer import quantize

                quantize(locate(PARENTS[family]), partial, type_name)
    return path


def machine() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.processor()}, {INSTRUCTION_SET}, {numba.get_num_threads()} threads"


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def command_seconds(command: Sequence[str | Path], **options: Any) -> float:
    return seconds(lambda: subprocess.run(command, check=True, capture_output=True, **options))


def settle() -> None:
    """BLAS threads spin for a while after their work, and would take a core from the next contender."""
    time.sleep(0.2)


def spread(values: Sequence[float]) -> str:
    """The median, then the lowest and the highest."""
    return f"{statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def blas_flops(rows: int, depth: int, width: int) -> float:
    """FLOP/s of NumPy's float32 product on dense weights: the best of several."""
    x, weights, out = (np.ones(shape, np.float32) for shape in ((rows, depth), (width, depth), (rows, width)))
    settle()
    best = min(seconds(lambda: np.matmul(x, weights.T, out=out)) for _ in range(5))
    settle()
    return 2 * rows * depth * width / best


@numba.njit(parallel=True)
def _read_all(words: np.ndarray) -> int:
    total = 0
    for i in numba.prange(len(words)):
        total += words[i]
    return total


@cache
def _gigabyte() -> np.ndarray:
    return np.ones(1 << 27, np.int64)


def memory_bandwidth() -> float:
    """Bytes a second at which all threads together read a gigabyte: the best of several."""
    words = _gigabyte()
    return words.nbytes / min(seconds(lambda: _read_all(words)) for _ in range(6))
