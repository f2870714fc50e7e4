"""Attention for one token. Its heads are too few to fill a GPU, so their keys are dealt into parts, and merged."""

from engine.cuda.kernels.thread import (
    HIDDEN,
    ONE,
    ZERO,
    Number,
    Pointer,
    blocks_share,
    gpu,
    warp_max,
    warp_sum,
    warps_share,
)
from engine.cuda.layout import MAX_THREADS, WARP
from engine.graph import Output

LEAST_KEYS = 4  # in a part


@gpu.inlined
def _parts_in_use(position: int, window: int, parts: int) -> int:
    return min(parts, min(position, window - 1) // LEAST_KEYS + 1)


@gpu.inlined
def _read(target: Pointer, type_name: str, row: Pointer, size: int, each: int) -> None:
    """This lane's share of a head."""
    for j in range(each):
        i = j * WARP + gpu.thread() % WARP
        target[j] = gpu.value_at(type_name, row, i) if i < size else ZERO


def attend_in_parts(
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
    window: int,
    capacity: int,
    parts: int,
    scale: Number,
    heads: int,
    group: int,
    length: int,
    size: int,
    each: int,
    together: int,
    held: int,
) -> None:
    """out: [heads, parts, size], the sums. states: [heads, parts, 2], the peak and the mass of a running softmax.

    From `heads` on all are constants. A warp takes one part for some heads `together`, of one `group` that shares keys.
    A lane has `each` values of a head, and `held` of them all. A row of the cache is `length` elements of `type_name`.
    """
    query, sums, key, value = gpu.registers(held), gpu.registers(held), gpu.registers(each), gpu.registers(each)
    peaks, masses, lane, position = gpu.registers(together), gpu.registers(together), gpu.thread() % WARP, positions[0]
    used, runs = _parts_in_use(position, window, parts), heads // together
    for item in warps_share(used * runs):
        part, first = item // runs, item % runs * together
        for n in range(together):
            _read(gpu.at(query, n * each), "F32", gpu.at(q, (first + n) * size), size, each)
            for j in range(each):
                sums[n * each + j] = ZERO
            peaks[n], masses[n] = HIDDEN, ZERO
            if sinks is not None:  # noqa: SIM102 (numba prunes only a plain test)
                if part == 0:  # a sink is a first score, which has a weight and no value
                    peaks[n], masses[n] = sinks[first + n], ONE
        kv_head, seen = first // group, max(0, position - window + 1) + part
        slot = seen % capacity
        while seen <= position:
            if seen == position:
                _read(key, "F32", gpu.at(k, kv_head * size), size, each)
                _read(value, "F32", gpu.at(v, kv_head * size), size, each)
            else:
                _read(key, type_name, gpu.at(keys, (kv_head * capacity + slot) * length), size, each)
                _read(value, type_name, gpu.at(values, (kv_head * capacity + slot) * length), size, each)
            for n in range(together):
                score = ZERO
                for j in range(each):
                    score += query[n * each + j] * key[j]
                score = warp_sum(score) * scale
                lesser = gpu.exp(-abs(score - peaks[n]))
                kept, weight = (lesser, ONE) if score > peaks[n] else (ONE, lesser)
                peaks[n], masses[n] = max(peaks[n], score), masses[n] * kept + weight
                for j in range(each):
                    sums[n * each + j] = sums[n * each + j] * kept + weight * value[j]
            seen, slot = seen + used, slot + used - (capacity if slot + used >= capacity else 0)
        for n in range(together):
            result = (first + n) * parts + part
            if lane == 0:
                states[2 * result], states[2 * result + 1] = peaks[n], masses[n]
            for j in range(each):
                if j * WARP + lane < size:
                    out[result * size + j * WARP + lane] = sums[n * each + j]


def merge(
    sums: Pointer, states: Pointer, positions: Pointer, out: Output, heads: int, window: int, parts: int, size: int
) -> None:
    """A thread block takes a warp's width of one head, and its warps share out the parts. `size` is a constant."""
    partial, lane, warps = gpu.shared(ZERO, MAX_THREADS), gpu.thread() % WARP, gpu.threads() // WARP
    used, runs = _parts_in_use(positions[0], window, parts), (size + WARP - 1) // WARP
    for item in blocks_share(heads * runs):
        head, i = item // runs, item % runs * WARP + lane
        state, peak, mass, total = gpu.at(states, 2 * head * parts), HIDDEN, ZERO, ZERO
        for part in range(lane, used, WARP):
            peak = max(peak, state[2 * part])
        peak = warp_max(peak)
        for part in range(lane, used, WARP):
            mass += gpu.exp(state[2 * part] - peak) * state[2 * part + 1]
        for part in range(gpu.thread() // WARP, used, warps):
            total += gpu.exp(state[2 * part] - peak) * sums[(head * parts + part) * size + min(i, size - 1)]
        partial[gpu.thread()], mass = total, warp_sum(mass)
        gpu.barrier()
        if gpu.thread() < WARP and i < size:
            for warp in range(1, warps):
                total += partial[warp * WARP + lane]
            out[head * size + i] = total / mass
        gpu.barrier()
