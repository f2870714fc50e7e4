"""What a KV cache's type does to keys and values. A `type_name` is a constant; `bits` is that of a quantised code."""

import numpy as np

from engine.cuda.kernels.thread import HALVINGS, ONE, ZERO, Number, Pointer, gpu, threads_share, warps_share
from engine.cuda.layout import WARP
from engine.graph import Output

GROUP = 32  # the values in a block of either quantised type
_SCALE_BYTES = 2


@gpu.inlined
def _in_steps(value: Number, inverse: Number) -> Number:
    """0 where the product is too large to convert, or not a number."""
    steps = gpu.product(value, inverse)
    return steps if abs(steps) < np.float32(128) else ZERO


@gpu.inlined
def _nibble(value: Number, inverse: Number) -> Number:
    return min(15, np.int32(_in_steps(value, inverse) + np.float32(8.5)))


def quantise(
    x: Pointer, positions: Pointer, out: Output, blocks: int, heads: int, each: int, capacity: int, bits: int
) -> None:
    """A thread takes a block. With `positions`, out is a cache of `heads` heads, whose rows have `each` blocks."""
    for item in threads_share(blocks):
        place, source, extreme = item, gpu.at(x, item * GROUP), x[item * GROUP]
        if positions is not None:
            head = item // each
            place = (head % heads * capacity + positions[head // heads] % capacity) * each + item % each
        for i in range(1, GROUP):
            if gpu.bits_of(source[i]) & 0x7FFFFFFF > gpu.bits_of(extreme) & 0x7FFFFFFF:  # as bits, so that a NaN wins
                extreme = source[i]
        scale = abs(extreme) / np.float32(127) if bits == 8 else extreme / np.float32(-8)
        block, inverse = gpu.at(out, place * (_SCALE_BYTES + GROUP * bits // 8)), ONE / scale
        gpu.write(gpu.as_half(block), 0, scale)
        for i in range(GROUP * bits // 8):
            if bits == 8:
                steps = _in_steps(source[i], inverse)
                block[_SCALE_BYTES + i] = np.uint8(
                    (np.int32(steps + steps) - np.int32(steps)) & 255
                )  # halves go outward
            else:
                block[_SCALE_BYTES + i] = _nibble(source[i], inverse) | _nibble(source[i + GROUP // 2], inverse) << 4


def round_halves(x: Pointer, out: Output, count: int) -> None:
    for item in threads_share(count):
        out[item] = gpu.as_float16(x[item])


def widen(type_name: str, held: Pointer, out: Output, count: int) -> None:
    for item in threads_share(count):
        out[item] = gpu.value_at(type_name, held, item)


def hadamard(x: Pointer, out: Output, runs: int, factor: Number, each: int, doublings: int) -> None:
    """A warp takes a run of `each` values a lane, which is a constant 2 ** `doublings`.

    Each pair of values is replaced by their sum and difference, for pairs 1, 2, 4 and more apart.
    """
    values, lane = gpu.registers(each), gpu.thread() & (WARP - 1)
    for run in warps_share(runs):
        for j in range(each):
            value = gpu.product(x[(run * each + j) * WARP + lane], factor)
            for step in range(HALVINGS):
                other = gpu.exchange(value, 1 << step)
                value = other - value if lane >> step & 1 else value + other
            values[j] = value
        for step in range(doublings):
            for j in range(each):
                if j >> step & 1 == 0:
                    first, second = values[j], values[j | 1 << step]
                    values[j], values[j | 1 << step] = first + second, first - second
        for j in range(each):
            out[(run * each + j) * WARP + lane] = values[j]


def remember(
    k: Pointer,
    v: Pointer,
    keys: Output,
    values: Output,
    positions: Pointer,
    rows: int,
    kv_heads: int,
    size: int,
    capacity: int,
) -> None:
    """In a cache of floats. `rows` is at most `capacity`, so no two threads write one place."""
    for item in threads_share(rows * kv_heads * size):
        head = item // size
        place = (head % kv_heads * capacity + positions[head // kv_heads] % capacity) * size + item % size
        gpu.write(keys, place, k[item])
        gpu.write(values, place, v[item])
