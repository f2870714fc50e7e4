"""What a kernel's thread can do, on a device or in the simulator, and the reductions that are built from it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.cuda.layout import MAX_THREADS, SIMULATED, WARP

if TYPE_CHECKING or SIMULATED:
    from engine.cuda.kernels import twins as gpu
else:
    from engine.cuda.kernels import intrinsics as gpu

Pointer = Any
Number = Any

ZERO, ONE = np.float32(0), np.float32(1)  # a Python float would turn the arithmetic around it into float64
HIDDEN = np.float32(-3e38)  # a softmax's first peak: finite, so that what has no keys yet weighs 0 and not NaN
HALVINGS = WARP.bit_length() - 1
_MAX_WARPS = MAX_THREADS // WARP


@gpu.inlined
def threads_share(count: int) -> range:
    """This thread's items, when each item takes one thread."""
    return range(gpu.block() * gpu.threads() + gpu.thread(), count, gpu.blocks() * gpu.threads())


@gpu.inlined
def warps_share(count: int) -> range:
    warps = gpu.threads() // WARP
    return range(gpu.block() * warps + gpu.thread() // WARP, count, gpu.blocks() * warps)


@gpu.inlined
def blocks_share(count: int) -> range:
    return range(gpu.block(), count, gpu.blocks())


@gpu.inlined
def across_block(count: int) -> range:
    """This thread's part of one item that its whole block works on."""
    return range(gpu.thread(), count, gpu.threads())


def _reductions(combine: Callable[[Number, Number], Number]) -> tuple[Callable[..., Number], Callable[..., Number]]:
    """Over a warp and over a block. Every thread takes part, and all get the same bits."""

    @gpu.inlined
    def over_warp(value: Number) -> Number:
        for step in range(HALVINGS):
            value = combine(value, gpu.exchange(value, 1 << step))
        return value

    @gpu.inlined
    def over_block(value: Number) -> Number:
        totals, total = gpu.shared(value, _MAX_WARPS), over_warp(value)
        if gpu.thread() % WARP == 0:
            totals[gpu.thread() // WARP] = total
        gpu.barrier()
        total = totals[0]
        for warp in range(1, gpu.threads() // WARP):
            total = combine(total, totals[warp])
        gpu.barrier()
        return total

    return over_warp, over_block


warp_sum, block_sum = _reductions(gpu.inlined(lambda a, b: a + b))
warp_max, block_max = _reductions(gpu.inlined(lambda a, b: max(a, b)))
