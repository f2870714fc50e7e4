"""Kernels that pass over activations once."""

import math
from collections.abc import Callable

import numpy as np

from engine.cpu.simd.target import LANES
from engine.cpu.simd.vector import (
    Pointer,
    Vector,
    at,
    copy,
    exp,
    fma,
    if_less,
    inlined,
    lane_numbers,
    load,
    splat,
    store,
    swap_pairs,
    total,
)
from engine.graph import Output

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def norm(
    runs: range, scratch: Pointer, x: Pointer, weight: Pointer, bias: Pointer, out: Output, size: int, eps: float
) -> None:
    for run in runs:
        source, mean, squares = at(x, run * size), splat(0), splat(0)
        if bias is not None:
            for i in range(0, size, LANES):
                mean += load(source, i, size - i)
            mean = splat(total(mean) / np.float32(size))
        for i in range(0, size, LANES):
            centred = load(source, i, size - i)
            if bias is not None:
                centred = if_less(lane_numbers(), size - i, centred - mean, 0.0)
            squares = fma(centred, centred, squares)
        factor = np.float32(1) / np.float32(math.sqrt(total(squares) / np.float32(size) + eps))
        for i in range(0, size, LANES):
            value = (load(source, i, size - i) - mean) * factor
            if weight is not None:
                value *= load(weight, i, size - i)
            if bias is not None:
                value += load(bias, i, size - i)
            store(out, run * size + i, value, size - i)


def rotation(
    rows: range, scratch: Pointer, positions: Pointer, frequencies: Pointer, out: Output, pairs: int, magnitude: float
) -> None:
    for row in rows:
        for j in range(pairs):
            angle = positions[row] * frequencies[j]
            out[2 * row * pairs + j] = magnitude * math.cos(angle)
            out[(2 * row + 1) * pairs + j] = magnitude * math.sin(angle)


def rope(
    rows: range,
    scratch: Pointer,
    x: Pointer,
    sincos: Pointer,
    out: Output,
    width: int,
    size: int,
    pairs: int,
    adjacent: bool,
) -> None:
    rotated = 2 * pairs
    for row in rows:
        cos, sin = at(sincos, row * rotated), at(sincos, row * rotated + pairs)
        if adjacent:  # a factor for each element, and one for its partner
            for j in range(pairs):
                scratch[2 * j] = scratch[2 * j + 1] = cos[j]
                scratch[rotated + 2 * j], scratch[rotated + 2 * j + 1] = -sin[j], sin[j]
        for head in range(row * width, (row + 1) * width, size):
            if adjacent:
                for i in range(0, rotated, LANES):
                    a = load(x, head + i, rotated - i)
                    partners = swap_pairs(a) * load(scratch, rotated + i)
                    store(out, head + i, fma(a, load(scratch, i), partners), rotated - i)
            else:
                for i in range(0, pairs, LANES):
                    a, b = load(x, head + i, pairs - i), load(x, head + pairs + i, pairs - i)
                    c, s = load(cos, i, pairs - i), load(sin, i, pairs - i)
                    store(out, head + i, a * c - b * s, pairs - i)
                    store(out, head + pairs + i, a * s + b * c, pairs - i)
            copy(at(x, head + rotated), at(out, head + rotated), size - rotated)


@inlined
def silu(x: Vector, parameters: Pointer) -> Vector:
    return x / (1.0 + exp(0.0 - x))


@inlined
def gelu(x: Vector, parameters: Pointer) -> Vector:
    """The tanh form, as x * sigmoid(2u)."""
    return x / (1.0 + exp(x * fma(x * x, -0.044715 * _GELU_SLOPE, -_GELU_SLOPE)))


@inlined
def xielu(x: Vector, parameters: Pointer) -> Vector:
    positive, negative, beta, eps = parameters[0], parameters[1], parameters[2], parameters[3]
    below = (exp(if_less(x, eps, x, eps)) - 1.0 - x) * negative
    return fma(x, beta, if_less(0.0, x, x * x * positive, below))


@inlined
def softcap(x: Vector, parameters: Pointer) -> Vector:
    """cap * tanh(x / cap)."""
    cap = parameters[0]
    return cap - splat(2 * cap) / (1.0 + exp(x * (2 / cap)))


@inlined
def sigmoid(x: Vector, parameters: Pointer) -> Vector:
    return 1.0 / (1.0 + exp(0.0 - x))


@inlined
def relu2(x: Vector, parameters: Pointer) -> Vector:
    return if_less(x, 0.0, 0.0, x * x)


@inlined
def swish(x: Vector, parameters: Pointer) -> Vector:
    slope, cap = parameters[0], parameters[1]
    capped = if_less(cap, x, cap, x)
    return capped / (1.0 + exp(capped * -slope))


@inlined
def clip(x: Vector, parameters: Pointer) -> Vector:
    limit, offset = parameters[0], parameters[1]
    return if_less(limit, x, limit, if_less(x, -limit, -limit, x)) + offset


@inlined
def scaled(x: Vector, parameters: Pointer) -> Vector:
    return x * parameters[0]


def apply(
    values: range,
    scratch: Pointer,
    function: Callable[[Vector, Pointer], Vector],
    parameters: Pointer,
    x: Pointer,
    times: Pointer,
    plus: Pointer,
    out: Output,
) -> None:
    """out = function(x) * times + plus, where the last two may be None."""
    for i in range(values.start, values.stop, LANES):
        left = values.stop - i
        value = function(load(x, i, left), parameters)
        if times is not None:
            value *= load(times, i, left)
        if plus is not None:
            value += load(plus, i, left)
        store(out, i, value, left)


def gather(rows: range, scratch: Pointer, x: Pointer, sources: Pointer, out: Output, stride: int, width: int) -> None:
    """Row i of `out` is the first `width` values of row i of x, or of row `sources[i]`."""
    for row in rows:
        source = row
        if sources is not None:
            source = sources[row]
        copy(at(x, source * stride), at(out, row * width), width)


def beside(rows: range, scratch: Pointer, x: Pointer, y: Pointer, out: Output, left: int, right: int) -> None:
    for row in rows:
        copy(at(x, row * left), at(out, row * (left + right)), left)
        copy(at(y, row * right), at(out, row * (left + right) + left), right)


def scale_rows(rows: range, scratch: Pointer, x: Pointer, factors: Pointer, out: Output, width: int) -> None:
    for row in rows:
        for i in range(0, width, LANES):
            store(out, row * width + i, load(x, row * width + i, width - i) * factors[row], width - i)


def combine(
    rows: range, scratch: Pointer, y: Pointer, slots: Pointer, weights: Pointer, out: Output, used: int, width: int
) -> None:
    for row in rows:
        for i in range(0, width, LANES):
            running = splat(0)
            for choice in range(row * used, (row + 1) * used):
                running = fma(weights[choice], load(y, slots[choice] * width + i, width - i), running)
            store(out, row * width + i, running, width - i)
