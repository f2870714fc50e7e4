"""Attention with a running softmax, so that no score is ever stored. A warp takes a few queries of one KV head."""

import numpy as np

from engine.cuda.kernels.thread import (
    ONE,
    ZERO,
    Number,
    Output,
    Pointer,
    blocks_share,
    gpu,
    threads_share,
    warp_max,
    warp_sum,
    warps_share,
)
from engine.cuda.layout import MAX_THREADS, WARP

_HIDDEN = np.float32(-3e38)  # finite, so that a part with no keys weighs 0 and not NaN
MOST_TOGETHER = 8
_MOST_STATES = 2 * MOST_TOGETHER


@gpu.inlined
def _read(target: Pointer, type_name: str, row: Pointer, size: int, each: int) -> None:
    """This lane's share of a head."""
    for j in range(each):
        i = j * WARP + gpu.thread() % WARP
        target[j] = gpu.value_at(type_name, row, i) if i < size else ZERO


@gpu.inlined
def _score(query: Pointer, key: Pointer, each: int) -> Number:
    total = ZERO
    for j in range(each):
        total += query[j] * key[j]
    return warp_sum(total)


@gpu.inlined
def _mix(sums: Pointer, state: Pointer, score: Number, value: Pointer, each: int) -> None:
    """`state` is the peak and the mass. What may be fused is the same for a key from the batch and from the cache."""
    if score > state[0]:
        kept = gpu.exp(state[0] - score)
        state[0], state[1] = score, gpu.product(state[1], kept)
        for j in range(each):
            sums[j] = gpu.product(sums[j], kept)
    weight = gpu.exp(score - state[0])
    state[1] = gpu.total(state[1], weight)
    for j in range(each):
        sums[j] += weight * value[j]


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
    window: int,
    capacity: int,
    parts: int,
    scale: Number,
    kv_heads: int,
    group: int,
    length: int,
    size: int,
    each: int,
    together: int,
    held: int,
) -> None:
    """Keys are met in order, wherever they are stored. A row of the cache is `length` elements of `type_name`.

    From `kv_heads` on all are constants. A lane has `each` values of a head, a warp takes some queries `together`, and
    `held` is their product. With `states`, keys are dealt to `parts` warps, which leave their results for `merge`.
    """
    query, sums, key, value = gpu.registers(held), gpu.registers(held), gpu.registers(each), gpu.registers(each)
    state, scores = gpu.registers(_MOST_STATES), gpu.registers(together)
    index, oldest, newest = gpu.integers(together), gpu.integers(together), gpu.integers(together)
    heads, lane = kv_heads * group, gpu.thread() % WARP
    runs = (rows * group + together - 1) // together
    for item in warps_share(runs * parts * kv_heads):
        # Neighbouring warps take neighbouring queries of one head, and so find its keys in the same cache lines.
        run, part, kv_head = item % runs, item // runs % parts, item // (runs * parts)
        row, head = run * together // group, run * together % group
        start = positions[row] - row  # the position of the batch's row 0. Keys are counted in rows from there.
        for n in range(together):
            index[n] = row * heads + kv_head * group + head
            oldest[n], newest[n] = row - min(positions[row], window - 1), row
            _read(gpu.at(query, n * each), "F32", gpu.at(q, index[n] * size), size, each)
            for j in range(each):
                sums[n * each + j] = ZERO
            state[2 * n], state[2 * n + 1] = _HIDDEN, ZERO
            if sinks is not None:  # noqa: SIM102 (numba prunes only a plain test)
                if part == 0:  # a sink is a first score, which has a weight and no value
                    state[2 * n], state[2 * n + 1] = sinks[kv_head * group + head], ONE
            if run * together + n + 1 < rows * group:  # or else the last query is repeated
                row, head = (row, head + 1) if head + 1 < group else (row + 1, 0)
        seen = oldest[0] + part
        slot, step = (start + seen) % capacity, parts % capacity
        while seen <= row:
            if seen >= 0:
                _read(key, "F32", gpu.at(k, (seen * kv_heads + kv_head) * size), size, each)
                _read(value, "F32", gpu.at(v, (seen * kv_heads + kv_head) * size), size, each)
            else:
                _read(key, type_name, gpu.at(keys, (kv_head * capacity + slot) * length), size, each)
                _read(value, type_name, gpu.at(values, (kv_head * capacity + slot) * length), size, each)
                slot += step - (capacity if slot + step >= capacity else 0)
            for n in range(together):
                scores[n] = gpu.product(_score(gpu.at(query, n * each), key, each), scale)
            for n in range(together):
                if oldest[n] <= np.int32(seen) <= newest[n]:
                    _mix(gpu.at(sums, n * each), gpu.at(state, 2 * n), scores[n], value, each)
            seen += parts
        for n in range(together):
            result, factor = index[n] * parts + part, ONE
            if states is None:
                factor = ONE / state[2 * n + 1]
            elif lane == 0:
                states[2 * result], states[2 * result + 1] = state[2 * n], state[2 * n + 1]
            for j in range(each):
                if j * WARP + lane < size:
                    out[result * size + j * WARP + lane] = sums[n * each + j] * factor


def merge(sums: Pointer, states: Pointer, out: Output, heads: int, parts: int, size: int) -> None:
    """sums: [heads, parts, size]. states: [heads, parts, 2].

    A thread block takes a warp's width of one head, and its warps share out the parts.
    """
    partial, lane, warps = gpu.shared(ZERO, MAX_THREADS), gpu.thread() % WARP, gpu.threads() // WARP
    runs = (size + WARP - 1) // WARP
    for item in blocks_share(heads * runs):
        head, i = item // runs, item % runs * WARP + lane
        state, peak, mass, total = gpu.at(states, 2 * head * parts), _HIDDEN, ZERO, ZERO
        for part in range(lane, parts, WARP):
            peak = max(peak, state[2 * part])
        peak = warp_max(peak)
        for part in range(lane, parts, WARP):
            mass += gpu.exp(state[2 * part] - peak) * state[2 * part + 1]
        for part in range(gpu.thread() // WARP, parts, warps):
            total += gpu.exp(state[2 * part] - peak) * sums[(head * parts + part) * size + min(i, size - 1)]
        partial[gpu.thread()], mass = total, warp_sum(mass)
        gpu.barrier()
        if gpu.thread() < WARP and i < size:
            for warp in range(1, warps):
                total += partial[warp * WARP + lane]
            out[head * size + i] = total / mass
        gpu.barrier()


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
