"""How fast this machine does each kind of a fit's work.

On a CPU only a plain matrix product is timed, since our own kernels may take a minute to compile. Their speeds are in
proportion to its, by factors from whole fits; `benchmarks.fit_scale` shows how near the result comes.
"""

import time
from dataclasses import dataclass
from functools import cache

import numba
import numpy as np

from ablation.sweep.sizing import measure_speed
from engine.cpu.simd.target import HAS_BFLOAT16
from engine.encoding import byte_sums
from engine.encoding.workers import workers
from engine.network import Network

_SIDE, _SECONDS = 768, 0.1
_FAST, _EXACT, _SUMS, _GRADIENTS = 1.25, 0.92, 0.72, 0.85  # each kind's FLOP/s, over the plain product's
_IN_BYTES, _IN_BFLOAT16 = 2.3, 1.8
_SEARCH_ON_A_GPU = 0.1  # of its forward pass's


@dataclass(frozen=True)
class Throughput:
    """FLOP/s."""

    fast: float  # a forward pass on the fast path
    exact: float
    hessians: float
    sums: float  # of the Hessians' factors, and of feedback
    gradients: float
    search: float  # for rounding, whose cost is counted in the plain product's FLOPs
    host: float  # the plain product's


def speeds_of(network: Network, ctx: int) -> Throughput:
    host, name = _plain_product(numba.get_num_threads()), network.ops.name
    sums = (_IN_BYTES if byte_sums.IS_FASTER else _SUMS) * host, _SUMS * host
    if name in ("cpu", "torch:cpu"):
        fast, gradients = _FAST if name == "cpu" else _EXACT, _IN_BFLOAT16 if HAS_BFLOAT16 else _GRADIENTS
        return Throughput(fast * host, _EXACT * host, *sums, gradients * host, host, host)
    device = measure_speed(network, np.zeros(ctx, np.int32), ctx)
    if name.startswith("torch"):
        return Throughput(
            device, device, _SUMS * device, _SUMS * device, _GRADIENTS * device, _SEARCH_ON_A_GPU * device, host
        )
    return Throughput(device, device, *sums, _GRADIENTS * device, host, host)


@cache
def _plain_product(threads: int) -> float:
    """Of all the cores at once. Each thread goes by its own clock, which a passing load does not upset."""

    def rate(_: int) -> float:
        a, out = np.ones((2, _SIDE, _SIDE), np.float32)
        np.matmul(a, a.copy(), out)
        b, count, started = a.copy(), 0, time.thread_time()
        while (elapsed := time.thread_time() - started) < _SECONDS:
            np.matmul(a, b, out)
            count += 1
        return 2 * _SIDE**3 * count / elapsed

    with workers() as each:
        return float(np.median([sum(each(rate, range(threads))) for _ in range(3)]))
