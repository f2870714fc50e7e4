"""Kernels that carry a state along one sequence. Tokens are taken in order, so the bits do not depend on its parts."""

import math

import numpy as np

from engine.cpu.simd.target import LANES
from engine.cpu.simd.vector import Pointer, at, fma, load, prefetch, splat, store
from engine.graph import Output

CHANNELS_A_TASK = 256
STRIP = 2 * LANES  # columns of a head's matrix: two sums hide a multiply's latency, and the strip stays in the L1 cache
_FORGETS_ALL = -40.0  # a decay below e**this is 0, which keeps slow subnormals out of the matrix
_ROWS_AHEAD = 3


def convolve(
    channels: range,
    scratch: Pointer,
    x: Pointer,
    positions: Pointer,
    taps: Pointer,
    bias: Pointer,
    inputs: Output,
    out: Output,
    rows: int,
    width: int,
    held: int,
) -> None:
    """`inputs` has `held` rows, one fewer than `taps`."""
    if positions[0] == 0:
        for row in range(held):
            for i in channels:
                inputs[row * width + i] = 0
    for row in range(rows):
        for i in range(channels.start, channels.stop, LANES):
            left = channels.stop - i
            prefetch(x, (row + _ROWS_AHEAD) * width + i)
            running = load(bias, i, left)
            for j in range(held + 1):
                source = at(x, (row + j - held) * width) if row + j >= held else at(inputs, (row + j) * width)
                running = fma(load(source, i, left), load(taps, j * width + i, left), running)
            store(out, row * width + i, running, left)
    for row in range(held):
        source = at(x, (rows + row - held) * width) if rows + row >= held else at(inputs, (rows + row) * width)
        for i in range(channels.start, channels.stop, LANES):
            store(inputs, row * width + i, load(source, i, channels.stop - i), channels.stop - i)


def gates(
    values: range,
    scratch: Pointer,
    steps: Pointer,
    betas: Pointer,
    rates: Pointer,
    step_bias: Pointer,
    out: Output,
    heads: int,
) -> None:
    """For each row and head, what its matrix is multiplied by and then the weight of what is written to it."""
    for i in values:
        raw = steps[i] + step_bias[i % heads]
        weight = step = max(raw, np.float32(0)) + math.log1p(math.exp(-abs(raw)))
        exponent = step * rates[i % heads]
        if betas is not None:
            weight = np.float32(1) / (np.float32(1) + math.exp(-betas[i]))
        out[2 * i], out[2 * i + 1] = np.float32(0) if exponent < _FORGETS_ALL else math.exp(exponent), weight


def scan(
    task: int,
    scratch: Pointer,
    q: Pointer,
    k: Pointer,
    v: Pointer,
    gated: Pointer,
    betas: Pointer,
    skip: Pointer,
    positions: Pointer,
    matrix: Output,
    out: Output,
    rows: int,
    heads: int,
    groups: int,
    run: int,
    key_size: int,
    value_size: int,
) -> None:
    """A task is one strip of one head, since columns never mix. Of `betas`, only whether it is None counts.

    A token takes one pass over the strip, which also finds what the next token's key will read from it.
    """
    head, strip = divmod(task, -(-value_size // STRIP))
    first, key_width, width = strip * STRIP, groups * key_size, heads * value_size
    low, high = value_size - first, max(0, value_size - first - LANES)  # the lanes that each vector may fill
    held, group = at(matrix, head * key_size * value_size + first), head // run % groups * key_size
    read_low = read_high = splat(0)
    for i in range(key_size):
        s_low = s_high = splat(0)
        if positions[0] != 0:
            s_low, s_high = load(held, i * value_size, low), load(held, i * value_size + LANES, high)
        store(scratch, i * STRIP, s_low)
        store(scratch, i * STRIP + LANES, s_high)
        if betas is not None:
            read_low, read_high = fma(k[group + i], s_low, read_low), fma(k[group + i], s_high, read_high)
    for row in range(rows):
        query, key = at(q, row * key_width + group), at(k, row * key_width + group)
        next_key, place = at(key, key_width if row + 1 < rows else 0), row * width + head * value_size + first
        for i in range(0, key_size, LANES):  # rows lie a page or more apart, so the processor would not foresee them
            prefetch(query, _ROWS_AHEAD * key_width + i)
            prefetch(key, _ROWS_AHEAD * key_width + i)
        for i in range(place + _ROWS_AHEAD * width, place + _ROWS_AHEAD * width + STRIP, LANES):
            prefetch(v, i)
            prefetch(out, i)
        decay, weight = gated[2 * (row * heads + head)], gated[2 * (row * heads + head) + 1]
        v_low, v_high = load(v, place, low), load(v, place + LANES, high)
        w_low, w_high = fma(read_low, -decay, v_low) * weight, fma(read_high, -decay, v_high) * weight
        read_low = read_high = out_low = out_high = splat(0)
        if skip is not None:
            out_low, out_high = v_low * skip[head], v_high * skip[head]
        for i in range(key_size):
            s_low = fma(key[i], w_low, load(scratch, i * STRIP) * decay)
            s_high = fma(key[i], w_high, load(scratch, i * STRIP + LANES) * decay)
            out_low, out_high = fma(query[i], s_low, out_low), fma(query[i], s_high, out_high)
            if betas is not None:
                read_low, read_high = fma(next_key[i], s_low, read_low), fma(next_key[i], s_high, read_high)
            store(scratch, i * STRIP, s_low)
            store(scratch, i * STRIP + LANES, s_high)
        store(out, place, out_low, low)
        store(out, place + LANES, out_high, high)
    for i in range(key_size):
        store(held, i * value_size, load(scratch, i * STRIP), low)
        store(held, i * value_size + LANES, load(scratch, i * STRIP + LANES), high)
