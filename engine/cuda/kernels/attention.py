"""Attention with a running softmax, so that no score is ever stored. A warp takes one head of one row."""

import numpy as np

from engine.cuda.kernels.thread import ONE, ZERO, Number, Output, Pointer, gpu, threads_share, warp_sum, warps_share
from engine.cuda.layout import WARP

_HIDDEN = np.float32(-3e38)  # finite, so that a part with no keys weighs 0 and not NaN


@gpu.inlined
def _score(query: Pointer, type_name: str, key: Pointer, lane: int, size: int, each: int) -> Number:
    total = ZERO
    for j in range(each):
        if j * WARP + lane < size:
            total += query[j] * gpu.value_at(type_name, key, j * WARP + lane)
    return total


@gpu.inlined
def _mix(
    sums: Pointer, kept: Number, type_name: str, value: Pointer, weight: Number, lane: int, size: int, each: int
) -> None:
    for j in range(each):
        if j * WARP + lane < size:
            # Only one product is left to be fused, so a value gives the same bits from the batch and from the cache.
            sums[j] = gpu.product(sums[j], kept) + weight * gpu.value_at(type_name, value, j * WARP + lane)


def attend(
    q: Pointer,
    k: Pointer,
    v: Pointer,
    keys: Pointer,
    values: Pointer,
    type_name: str,
    positions: Pointer,
    sinks: Pointer,
    out: Output,
    states: Output,
    rows: int,
    heads: int,
    kv_heads: int,
    window: int,
    capacity: int,
    length: int,
    parts: int,
    scale: Number,
    size: int,
    each: int,
) -> None:
    """`size` and `each`, a lane's share of it, are constants. Keys are met in order, wherever they are stored.
    A row of the cache is `length` elements of `type_name`.

    With `states`, a head's keys are dealt to `parts` warps, which leave their sums, peak and mass for `merge`.
    """
    query, sums, lane = gpu.registers(each), gpu.registers(each), gpu.thread() & (WARP - 1)
    for item in warps_share(rows * heads * parts):
        # Neighbouring warps take neighbouring rows of one head, and so find its keys in the same cache lines.
        row, part, head = item % rows, item // rows % parts, item // (rows * parts)
        position, kv_head = np.int64(positions[row]), head // (heads // kv_heads)
        for j in range(each):
            query[j] = q[(row * heads + head) * size + j * WARP + lane] if j * WARP + lane < size else ZERO
            sums[j] = ZERO
        peak, mass = _HIDDEN, ZERO
        if sinks is not None:  # noqa: SIM102 (numba prunes only a plain test)
            if part == 0:  # a sink is a first score, which has a weight and no value
                peak, mass = sinks[head], ONE
        for seen in range(max(0, position - window + 1) + part, position + 1, parts):
            own_row = row - (position - seen)  # negative before the batch's first row
            if own_row >= 0:
                start = (own_row * kv_heads + kv_head) * size
                score = _score(query, "F32", gpu.at(k, start), lane, size, each)
            else:
                start = (kv_head * capacity + seen % capacity) * length
                score = _score(query, type_name, gpu.at(keys, start), lane, size, each)
            score = warp_sum(score) * scale
            lesser = gpu.exp(-abs(score - peak))
            kept, weight = (lesser, ONE) if score > peak else (ONE, lesser)
            peak, mass = max(peak, score), mass * kept + weight
            if own_row >= 0:
                _mix(sums, kept, "F32", gpu.at(v, start), weight, lane, size, each)
            else:
                _mix(sums, kept, type_name, gpu.at(values, start), weight, lane, size, each)
        result, factor = (row * heads + head) * parts + part, ONE
        if states is None:
            factor = ONE / mass
        elif lane == 0:
            states[2 * result], states[2 * result + 1] = peak, mass
        for j in range(each):
            if j * WARP + lane < size:
                out[result * size + j * WARP + lane] = sums[j] * factor


def merge(sums: Pointer, states: Pointer, out: Output, heads: int, parts: int, size: int) -> None:
    """sums: [heads, parts, size]. states: [heads, parts, 2]."""
    for item in threads_share(heads * size):
        first, i, peak, mass, total = item // size * parts, item % size, _HIDDEN, ZERO, ZERO
        for part in range(first, first + parts):
            peak = max(peak, states[2 * part])
        for part in range(first, first + parts):
            weight = gpu.exp(states[2 * part] - peak)
            mass += weight * states[2 * part + 1]
            total += weight * sums[part * size + i]
        out[item] = total / mass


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
