"""Kernels that pass over activations once."""

import math

import numpy as np

from engine.cuda.kernels.thread import (
    ONE,
    ZERO,
    Number,
    Pointer,
    across_block,
    block_sum,
    blocks_share,
    gpu,
    threads_share,
)
from engine.graph import Output

FUNCTIONS = ("scaled", "silu", "gelu", "xielu", "softcap", "sigmoid", "relu2", "swish", "clip")
_SILU, _GELU, _XIELU, _SOFTCAP, _SIGMOID, _RELU2, _SWISH, _CLIP = range(1, len(FUNCTIONS))
_GELU_SLOPE = np.float32(2 * math.sqrt(2 / math.pi))
_GELU_CUBIC = np.float32(0.044715 * 2 * math.sqrt(2 / math.pi))


def norm(
    x: Pointer, weight: Pointer, bias: Pointer, out: Output, runs: int, eps: Number, size: int, threads: int, each: int
) -> None:
    """The last three are constants. A thread holds `each` values, so that it waits for memory only once."""
    values, factors, thread = gpu.registers(each), gpu.registers(each), gpu.thread() % threads
    for run in blocks_share(runs):
        mean = squares = ZERO
        for j in range(each):
            i = min(j * threads + thread, size - 1)
            values[j], factors[j] = x[run * size + i], ONE
            if weight is not None:
                factors[j] = weight[i]
        if bias is not None:
            for j in range(each):
                mean += values[j] if j * threads + thread < size else ZERO
            mean = block_sum(mean) / np.float32(size)
        for j in range(each):
            values[j] = values[j] - mean if j * threads + thread < size else ZERO
            squares += values[j] * values[j]
        factor = ONE / gpu.sqrt(block_sum(squares) / np.float32(size) + eps)
        for j in range(each):
            i, value = j * threads + thread, values[j] * factor * factors[j]
            if i < size:
                if bias is not None:
                    value += bias[i]
                out[run * size + i] = value


def rotation(positions: Pointer, frequencies: Pointer, out: Output, rows: int, pairs: int, magnitude: Number) -> None:
    """The angle is brought within half a turn in float64, since float32 cannot hold it at a long context."""
    for item in threads_share(rows * pairs):
        row, j = item // pairs, item % pairs
        turns = positions[row] * frequencies[j] * (0.5 / math.pi)
        half_turns = np.float32(2 * (turns - math.floor(turns + 0.5)))
        out[2 * row * pairs + j] = magnitude * gpu.cos_pi(half_turns)
        out[(2 * row + 1) * pairs + j] = magnitude * gpu.sin_pi(half_turns)


def rope(
    x: Pointer, sincos: Pointer, out: Output, count: int, heads: int, size: int, pairs: int, adjacent: int
) -> None:
    """`count` heads in all, `heads` to a row."""
    for head in blocks_share(count):
        source, target = gpu.at(x, head * size), gpu.at(out, head * size)
        cos = gpu.at(sincos, head // heads * 2 * pairs)
        for j in across_block(pairs):
            first, second = (2 * j, 2 * j + 1) if adjacent else (j, j + pairs)
            a, b, c, s = source[first], source[second], cos[j], cos[pairs + j]
            target[first], target[second] = a * c - b * s, a * s + b * c
        for i in across_block(size - 2 * pairs):
            target[2 * pairs + i] = source[2 * pairs + i]


def apply(
    function: int,
    x: Pointer,
    times: Pointer,
    plus: Pointer,
    out: Output,
    count: int,
    a: Number,
    b: Number,
    c: Number,
    d: Number,
) -> None:
    """out = FUNCTIONS[function](x, a, b, c, d) * times + plus, where the last two may be None."""
    for i in threads_share(count):
        u = x[i]
        if function == _SILU:
            value = u / (ONE + gpu.exp(-u))
        elif function == _GELU:  # the tanh form, as u * sigmoid
            value = u / (ONE + gpu.exp(-u * (_GELU_SLOPE + _GELU_CUBIC * u * u)))
        elif function == _XIELU:
            value = (a * u * u if u > ZERO else b * (gpu.expm1(min(u, d)) - u)) + c * u
        elif function == _SOFTCAP:
            value = a * gpu.tanh(u / a)
        elif function == _SIGMOID:
            value = ONE / (ONE + gpu.exp(-u))
        elif function == _RELU2:
            value = ZERO if u < ZERO else u * u
        elif function == _SWISH:
            capped = b if u > b else u  # unlike `min`, this keeps a NaN
            value = capped / (ONE + gpu.exp(-a * capped))
        elif function == _CLIP:
            value = (a if u > a else -a if u < -a else u) + b
        else:
            value = a * u
        if times is not None:
            value *= times[i]
        if plus is not None:
            value += plus[i]
        out[i] = value


def copy_rows(
    x: Pointer,
    sources: Pointer,
    bias: Pointer,
    out: Output,
    rows: int,
    width: int,
    x_stride: int,
    out_stride: int,
    padded_rows: int,
    padded_width: int,
) -> None:
    """Row i of out is `width` values of row i of x, or of row `sources[i]`, plus the bias. The padding is zeroed."""
    for row in blocks_share(padded_rows):
        source = row
        if sources is not None:
            source = sources[row]
        for i in across_block(padded_width):
            value = ZERO
            if row < rows and i < width:
                value = x[source * x_stride + i]
                if bias is not None:
                    value += bias[i]
            gpu.write(out, row * out_stride + i, value)


def scale_rows(x: Pointer, factors: Pointer, out: Output, count: int, width: int) -> None:
    for i in threads_share(count):
        out[i] = x[i] * factors[i // width]


def combine(y: Pointer, slots: Pointer, weights: Pointer, out: Output, rows: int, used: int, width: int) -> None:
    for item in threads_share(rows * width):
        row, total = item // width, ZERO
        for choice in range(row * used, (row + 1) * used):
            total += weights[choice] * y[slots[choice] * width + item % width]
        out[item] = total
