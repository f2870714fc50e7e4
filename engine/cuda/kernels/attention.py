"""Attention for a batch: two products in tiles of shared memory, with a running softmax between them.

A row's bits must not depend on where the tiles begin. So keys are summed in order, and the running peak is a whole
power of two, by which a sum can be scaled exactly.
"""

import math

import numpy as np

from engine.cuda.kernels.thread import HALVINGS, HIDDEN, ONE, ZERO, Number, Pointer, blocks_share, gpu
from engine.cuda.layout import THREADS, WARP
from engine.graph import Output

# A thread has `FOUR` keys, or values of a head, for each of its queries. Neighbouring lanes have the same ones and
# other queries, which lets shared memory serve them together.
FOUR, MOST_QUERIES = 4, 4
_ACROSS = WARP // 2
DOWN, SIDE = THREADS // _ACROSS, FOUR * _ACROSS  # SIDE keys are taken at once, and SIDE values of each
_STRIDE = SIDE + 4  # so that rows start in different banks
_LEFT_FLOATS, _RIGHT_FLOATS = MOST_QUERIES * DOWN * _STRIDE, SIDE * _STRIDE
_SCORES = MOST_QUERIES * FOUR
_LOG2_E, _UNSEEN = np.float32(math.log2(math.e)), np.float32(-1)


@gpu.inlined
def _weight(score: Number, peak: Number) -> Number:
    """2 ** (score - peak). The difference itself would be rounded according to the peak."""
    whole = gpu.floor(score)
    return gpu.product(gpu.exp2(score - whole), gpu.exp2(whole - peak))


@gpu.inlined
def _fetch_row(tile: Pointer, j: int, type_name: str, source: Pointer, start: int, size: int) -> None:
    """This thread's share of SIDE values from `start` on, to its `j`th row of a tile. Zeros follow the head's end."""
    for m in range(FOUR):
        column, value = m * _ACROSS + gpu.thread() % _ACROSS, ZERO
        if size % SIDE == 0 or start + column < size:
            value = gpu.value_at(type_name, source, start + column)
        tile[(j * DOWN + gpu.thread() // _ACROSS) * _STRIDE + column] = value


@gpu.inlined
def _fetch(
    tile: Pointer, type_name: str, rows: Pointer, first: int, count: int, ring: int, length: int, start: int, size: int
) -> None:
    """Of `count` rows from `first` on, which wrap at `ring`. The last fills the rest of the tile."""
    for j in range(SIDE // DOWN):
        row = np.int32(first + min(np.int32(j * DOWN + gpu.thread() // _ACROSS), np.int32(count - 1)))
        source = gpu.at(rows, int(np.int32(row - ring if row >= np.int32(ring) else row)) * length)
        _fetch_row(tile, j, type_name, source, start, size)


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
    rows: int,
    window: int,
    capacity: int,
    scale: Number,
    kv_heads: int,
    group: int,
    length: int,
    size: int,
    each: int,
    held: int,
) -> None:
    """A thread block takes consecutive queries of one KV head, counted through the `group` of heads of each row.

    From `kv_heads` on all are constants. A row of the cache is `length` elements of `type_name`. A thread has `each`
    queries, and `held` sums for them all. Keys are counted in the batch's rows, so those of the cache are negative.
    """
    left, right = gpu.shared(ZERO, _LEFT_FLOATS), gpu.shared(ZERO, _RIGHT_FLOATS)
    sums, scores, peaks, masses = gpu.registers(held), gpu.registers(_SCORES), gpu.registers(each), gpu.registers(each)
    weights, four, totals = gpu.registers(_SCORES), gpu.registers(FOUR), gpu.registers(each)
    oldest, newest = gpu.integers(each), gpu.integers(each)
    across, down = gpu.thread() % WARP // 2, gpu.thread() // WARP * 2 + gpu.thread() % 2
    queries, runs, slabs = rows * group, (rows * group + each * DOWN - 1) // (each * DOWN), (size + SIDE - 1) // SIDE
    for item in blocks_share(runs * kv_heads):
        first, kv_head = (runs - 1 - item // kv_heads) * each * DOWN, item % kv_heads  # the longest start first
        for n in range(each):
            query = min(first + n * DOWN + down, queries - 1)
            newest[n] = query // group
            oldest[n] = newest[n] - min(positions[newest[n]], window - 1)
            peaks[n], masses[n] = HIDDEN, ZERO
            if sinks is not None:  # a sink is a first score, which has a weight and no value
                sink = gpu.product(sinks[kv_head * group + query % group], _LOG2_E)
                peaks[n], masses[n] = gpu.floor(sink), _weight(sink, gpu.floor(sink))
        for j in range(held):
            sums[j] = ZERO
        position, end = positions[first // group], (min(first + each * DOWN, queries) - 1) // group + 1
        seen = first // group - min(position, window - 1)
        slot = (position - min(position, window - 1)) % capacity
        own, cached = kv_head * size, kv_head * capacity * length
        while seen < end:
            count = min(SIDE, (0 if seen < 0 else end) - seen)
            for j in range(each * FOUR):
                scores[j] = ZERO
            for start in range(0, size, SIDE):
                gpu.barrier()
                for j in range(each):
                    index = np.uint32(min(first + j * DOWN + gpu.thread() // _ACROSS, queries - 1))
                    head = (index // group * kv_heads + kv_head) * group + index % group
                    _fetch_row(left, j, "F32", gpu.at(q, head * size), start, size)
                if seen < 0:
                    _fetch(right, type_name, gpu.at(keys, cached), slot, count, capacity, length, start, size)
                else:
                    _fetch(right, "F32", gpu.at(k, own), seen, count, rows, kv_heads * size, start, size)
                gpu.barrier()
                for i in range(SIDE // FOUR):
                    for j in range(each * FOUR):
                        a, b = (j // FOUR * DOWN + down) * _STRIDE, (j % FOUR * _ACROSS + across) * _STRIDE
                        for d in range(FOUR):
                            scores[j] += left[a + i * FOUR + d] * right[b + i * FOUR + d]
            gpu.barrier()
            for n in range(each):
                peak, least, most = peaks[n], oldest[n] - seen, min(newest[n] - seen, count - 1)
                for m in range(FOUR):
                    scores[n * FOUR + m] = gpu.product(scores[n * FOUR + m], scale * _LOG2_E)
                    if least <= m * _ACROSS + across <= most:
                        peak = max(peak, gpu.floor(scores[n * FOUR + m]))
                for step in range(1, HALVINGS):
                    peak = max(peak, gpu.exchange(peak, 1 << step))
                kept = gpu.exp2(peaks[n] - peak)
                peaks[n], masses[n] = peak, gpu.product(masses[n], kept)
                for j in range(held // each):
                    sums[j * each + n] = gpu.product(sums[j * each + n], kept)
                for m in range(FOUR):
                    key, weight = m * _ACROSS + across, _weight(scores[n * FOUR + m], peak)
                    left[(n * DOWN + down) * _STRIDE + key] = weight if least <= key <= most else _UNSEEN
            for slab in range(slabs):
                if seen < 0:
                    _fetch(right, type_name, gpu.at(values, cached), slot, count, capacity, length, slab * SIDE, size)
                else:
                    _fetch(right, "F32", gpu.at(v, own), seen, count, rows, kv_heads * size, slab * SIDE, size)
                gpu.barrier()
                for j in range(held):  # the next slab's sums come to the front, so that one loop serves every slab
                    if j < each * FOUR:
                        scores[j] = sums[j]
                    else:
                        sums[j - each * FOUR] = sums[j]
                for n in range(each):
                    totals[n] = masses[n]
                for i in range(SIDE // FOUR):
                    for n in range(each):
                        for m in range(FOUR):
                            weights[n * FOUR + m] = left[(n * DOWN + down) * _STRIDE + i * FOUR + m]
                    for m in range(FOUR):
                        for d in range(FOUR):
                            four[d] = right[(i * FOUR + m) * _STRIDE + across * FOUR + d]
                        for n in range(each):
                            weight = weights[n * FOUR + m]
                            totals[n] = gpu.add_unless_negative(totals[n], weight, ONE)
                            for d in range(FOUR):
                                scores[d * each + n] = gpu.add_unless_negative(scores[d * each + n], weight, four[d])
                for j in range(each * FOUR):
                    sums[held - each * FOUR + j] = scores[j]
                gpu.barrier()
            for n in range(each):
                masses[n] = totals[n]
            seen, slot = seen + count, slot + count - (capacity if slot + count >= capacity else 0)
        for n in range(each):
            query, factor = first + n * DOWN + down, ONE / masses[n]
            target = gpu.at(out, ((newest[n] * kv_heads + kv_head) * group + query % group) * size)
            for j in range(held // each):
                column = j // FOUR * SIDE + across * FOUR + j % FOUR
                if query < queries and column < size:
                    target[column] = sums[j * each + n] * factor
