"""Attention for a batch, in tiles with a running softmax, and for one token against the cache.

A row of the cache has `length` elements for its `size` values, and the functions of a `Codec` write and read it.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from engine.cpu.kernels.kv_types import GROUP
from engine.cpu.simd.target import LANES, TILE_COLUMNS, TILE_ROWS
from engine.cpu.simd.tile import multiply_tile, transpose_into_panels
from engine.cpu.simd.vector import (
    Pointer,
    address_of,
    at,
    compiled,
    copy,
    emit_totals,
    exp,
    if_less,
    inlined,
    instructions,
    lane_numbers,
    largest,
    load,
    maximum,
    prefetch,
    round_up,
    splat,
    store,
    total,
)
from engine.graph import Output
from engine.tensor_types.staging import spread

KEY_BLOCK = 128  # blocks start at multiples of this position, so a sum's order does not depend on the batch
QUERY_ROWS = 384  # of one task, counting each head: they share the cost of laying out a key block
_KEYS_AHEAD = 16
_HIDDEN = np.float32(-1e30)


def query_chunks(lengths: tuple[int, ...], heads_per_kv: int) -> np.ndarray:
    """int64 [chunks, 2]: the first row and the row count of each task's queries, the costliest first."""
    step = max(1, QUERY_ROWS // heads_per_kv)
    starts = np.cumsum(lengths) - lengths
    chunks = [
        (start + offset, min(step, length - offset))
        for start, length in zip(starts, lengths, strict=True)
        for offset in range(0, length, step)
    ]
    return np.array(chunks[::-1], np.int64)


def heads_together(heads: int, heads_per_kv: int, threads: int) -> int:
    """For a task of one token. They share the reading of the cache, which costs about as much as one more head."""
    counts = (count for count in range(1, heads_per_kv + 1) if heads_per_kv % count == 0)
    return min(counts, key=lambda count: -(-heads // (count * threads)) * (count + 1))


@inlined
def _weigh(
    scores: Pointer, begin: int, end: int, first: int, last: int, state: Pointer, sums: Pointer, size: int
) -> None:
    """Turn one query's scores[begin:end] into softmax weights, of which only keys first..last are not 0.

    `state` holds the largest score so far and then the weights' total, a vector each. `sums` is rescaled to match.
    """
    before = peak = load(state, 0)
    for i in range(begin, end, LANES):
        values = load(scores, i)
        if i < first or i + LANES - 1 > last:
            key = lane_numbers() + i
            values = if_less(key, first, -np.inf, if_less(last, key, -np.inf, values))
            store(scores, i, values)
        peak = maximum(peak, values)
    peak = splat(largest(peak))
    shrink = exp(before - peak)
    weight = load(state, LANES) * shrink
    for i in range(begin, end, LANES):
        values = exp(load(scores, i) - peak)
        store(scores, i, values)
        weight += values
    store(state, 0, peak)
    store(state, LANES, weight)
    for i in range(0, size, LANES):
        store(sums, i, load(sums, i) * shrink)


@inlined
def _begin(state: Pointer, sinks: Pointer, head: int) -> None:
    """A sink is a first score, which has a weight and no value."""
    store(state, 0, _HIDDEN)
    store(state, LANES, 0.0)
    if sinks is not None:
        store(state, 0, sinks[head])
        state[LANES] = 1.0


@compiled
def _fetch(fresh: Pointer, cached: Pointer, from_cache: bool, read: Any, size: int, to: Pointer) -> None:
    if from_cache:
        read(cached, to, size)
    else:
        copy(fresh, to, size)


def attend_batch(
    task: int,
    scratch: Pointer,
    q: Pointer,
    k: Pointer,
    v: Pointer,
    past_keys: Pointer,
    past_values: Pointer,
    read: Any,
    positions: Pointer,
    chunks: Pointer,
    out: Output,
    heads: int,
    kv_heads: int,
    size: int,
    window: int,
    capacity: int,
    length: int,
    scale: float,
    sinks: Pointer,
) -> None:
    """All the queries of one chunk of rows that read one KV head. Query n is head n % group of row n // group."""
    chunk, kv_head = divmod(task, kv_heads)
    first_row, group = chunks[2 * chunk], heads // kv_heads
    start, count = int(positions[first_row]), chunks[2 * chunk + 1] * group
    stop = start + chunks[2 * chunk + 1]
    padded, room = round_up(size, TILE_COLUMNS), round_up(count, TILE_ROWS)
    zeros, scores = scratch, at(scratch, TILE_COLUMNS)
    lines = at(scores, TILE_ROWS * KEY_BLOCK)
    keys = at(lines, LANES * padded)
    values = at(keys, KEY_BLOCK * padded)
    queries = at(values, KEY_BLOCK * padded)
    sums = at(queries, room * padded)
    states = at(sums, room * padded)
    for i in range(0, TILE_COLUMNS, LANES):
        store(zeros, i, 0.0)
    for n in range(count):
        source = at(q, ((first_row + n // group) * heads + kv_head * group + n % group) * size)
        for i in range(0, padded, LANES):
            store(queries, n * padded + i, load(source, i, size - i) * scale)
            store(sums, n * padded + i, 0.0)
        _begin(at(states, 2 * n * LANES), sinks, kv_head * group + n % group)

    oldest = max(0, start - window + 1)
    for block in range(oldest // KEY_BLOCK * KEY_BLOCK, stop, KEY_BLOCK):
        for j in range(max(0, oldest - block) // LANES * LANES, min(KEY_BLOCK, stop - block), LANES):
            for lane in range(max(0, oldest - block - j), min(LANES, stop - block - j)):
                position, line = block + j + lane, at(lines, lane * padded)
                row = first_row + position - start
                fresh, cached = (row * kv_heads + kv_head) * size, (kv_head * capacity + position % capacity) * length
                _fetch(at(v, fresh), at(past_values, cached), row < 0, read, size, line)
                for i in range(0, padded, LANES):
                    place = i // TILE_COLUMNS * TILE_COLUMNS * KEY_BLOCK + (j + lane) * TILE_COLUMNS + i % TILE_COLUMNS
                    store(values, place, load(line, i, size - i))
                _fetch(at(k, fresh), at(past_keys, cached), row < 0, read, size, line)
            transpose_into_panels(lines, padded, padded, keys, j)

        for n in range(0, count, TILE_ROWS):
            height = min(TILE_ROWS, count - n)
            first = max(0, start + n // group - window + 1 - block)
            end = min(KEY_BLOCK, start + (n + height - 1) // group + 1 - block)
            if first >= end:
                continue
            begin = first // TILE_COLUMNS * TILE_COLUMNS
            for j in range(begin, end, TILE_COLUMNS):
                panel, tile = at(keys, j * padded), at(scores, j)
                multiply_tile(at(queries, n * padded), padded, TILE_ROWS, panel, size, zeros, 0, tile, KEY_BLOCK)
            for r in range(n, n + height):
                last = start + r // group - block
                row_scores, state = at(scores, (r - n) * KEY_BLOCK), at(states, 2 * r * LANES)
                _weigh(row_scores, begin, end, last - window + 1, last, state, at(sums, r * padded), padded)
            for i in range(0, padded, TILE_COLUMNS):
                panel, tile = at(values, i * KEY_BLOCK + first * TILE_COLUMNS), at(sums, n * padded + i)
                multiply_tile(at(scores, first), KEY_BLOCK, TILE_ROWS, panel, end - first, tile, padded, tile, padded)

    for n in range(count):
        target = at(out, ((first_row + n // group) * heads + kv_head * group + n % group) * size)
        inverse = np.float32(1) / total(load(states, (2 * n + 1) * LANES))
        for i in range(0, size, LANES):
            store(target, i, load(sums, n * padded + i) * inverse, size - i)


@instructions(types.void)
def _store_totals(builder: ir.IRBuilder, target: ir.Value, scale: ir.Value, *vectors: ir.Value) -> None:
    totals = builder.fmul(emit_totals(builder, [*vectors]), spread(builder, scale, len(vectors)))
    builder.store(totals, address_of(builder, target, 0, totals.type), align=4)


@inlined
def _score_four(
    dot: Any, q: Pointer, keys: Pointer, count: int, length: int, size: int, scale: float, scores: Pointer
) -> None:
    """Four sums need not wait for each other. Keys past `count` repeat the last."""
    last, whole, left = (count - 1) * length, size // GROUP, size % GROUP
    rows = keys, at(keys, min(length, last)), at(keys, min(2 * length, last)), at(keys, min(3 * length, last))
    a = b = c = d = splat(0)
    for group in range(whole):
        a, b = dot(q, rows[0], group, GROUP, a), dot(q, rows[1], group, GROUP, b)
        c, d = dot(q, rows[2], group, GROUP, c), dot(q, rows[3], group, GROUP, d)
    if left:
        a, b = dot(q, rows[0], whole, left, a), dot(q, rows[1], whole, left, b)
        c, d = dot(q, rows[2], whole, left, c), dot(q, rows[3], whole, left, d)
    _store_totals(scores, scale, a, b, c, d)


def attend_token(
    task: int,
    scratch: Pointer,
    q: Pointer,
    keys: Pointer,
    values: Pointer,
    dot: Any,
    mix: Any,
    positions: Pointer,
    out: Output,
    group: int,
    together: int,
    size: int,
    capacity: int,
    length: int,
    scale: float,
    line: int,
    sinks: Pointer,
) -> None:
    """Some heads of one token that read the same KV head. The token's own key is in the cache already.

    The cache holds only what the token can see, and `line` of its elements fill a line of the processor's.
    """
    first, visible, each = task * together, min(positions[0] + 1, capacity), 2 * LANES + round_up(size, LANES)
    scores, heads = scratch, at(scratch, KEY_BLOCK)  # each has its state, and then its sums
    for n in range(together):
        _begin(at(heads, n * each), sinks, first + n)
        for i in range(2 * LANES, each, LANES):
            store(heads, n * each + i, 0.0)
    origin = fetched = first // group * capacity * length
    step = 4 * length // together
    for block in range(0, visible, KEY_BLOCK):
        count, start = min(KEY_BLOCK, visible - block), origin + block * length
        end = origin + min(visible, block + 2 * KEY_BLOCK) * length
        for n in range(together):
            query, state, sums = at(q, (first + n) * size), at(heads, n * each), at(heads, n * each + 2 * LANES)
            for j in range(0, count, 4):
                # Since the last token, the weights have pushed the whole cache out to memory. Fetching goes on at
                # an even pace while the later heads work, so that the next block is there for the first.
                wanted = min(end, max(fetched + step, start + (j + _KEYS_AHEAD) * length))
                while fetched < wanted:
                    prefetch(keys, fetched)
                    prefetch(values, fetched)
                    fetched += line
                _score_four(dot, query, at(keys, start + j * length), count - j, length, size, scale, at(scores, j))
            _weigh(scores, 0, count, 0, count - 1, state, sums, size)
            mix(scores, at(values, start), count, length, sums, size)
    for n in range(together):
        inverse = np.float32(1) / total(load(heads, n * each + LANES))
        for i in range(0, size, LANES):
            store(out, (first + n) * size + i, load(heads, n * each + 2 * LANES + i) * inverse, size - i)


def remember(
    task: int,
    scratch: Pointer,
    k: Pointer,
    v: Pointer,
    keys: Output,
    values: Output,
    write: Any,
    positions: Pointer,
    rows: int,
    kv_heads: int,
    size: int,
    capacity: int,
    length: int,
) -> None:
    for row in range(max(0, rows - capacity), rows):
        for head in range(kv_heads):
            source, target = (row * kv_heads + head) * size, (head * capacity + positions[row] % capacity) * length
            write(at(k, source), at(keys, target), size)
            write(at(v, source), at(values, target), size)
