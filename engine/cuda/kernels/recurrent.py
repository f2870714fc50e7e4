"""Kernels that carry a state along one sequence. Tokens are taken in order, so the bits do not depend on its parts."""

from engine.cuda.kernels.thread import ONE, ZERO, Pointer, gpu, threads_share, warp_sum, warps_share
from engine.cuda.layout import WARP
from engine.graph import Output


def convolve(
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
    """A thread takes one channel. `inputs` has `held` rows, one fewer than `taps`."""
    for i in threads_share(width):
        if positions[0] == 0:
            for row in range(held):
                inputs[row * width + i] = ZERO
        for row in range(rows):
            total = ZERO
            if bias is not None:
                total = bias[i]
            for j in range(held + 1):
                value = x[(row + j - held) * width + i] if row + j >= held else inputs[(row + j) * width + i]
                total += value * taps[j * width + i]
            out[row * width + i] = total
        for row in range(rows, rows + held):
            inputs[(row - rows) * width + i] = x[(row - held) * width + i] if row >= held else inputs[row * width + i]


def gates(
    steps: Pointer, betas: Pointer, rates: Pointer, step_bias: Pointer, out: Output, count: int, heads: int
) -> None:
    """For each row and head, what its matrix is multiplied by and then the weight of what is written to it."""
    for i in threads_share(count):
        raw = steps[i] + step_bias[i % heads]
        weight = step = max(raw, ZERO) + gpu.log1p(gpu.exp(-abs(raw)))
        if betas is not None:
            weight = ONE / (ONE + gpu.exp(-betas[i]))
        out[2 * i], out[2 * i + 1] = gpu.exp(step * rates[i % heads]), weight


def scan(
    q: Pointer,
    k: Pointer,
    v: Pointer,
    gated: Pointer,
    skip: Pointer,
    positions: Pointer,
    matrix: Output,
    out: Output,
    rows: int,
    heads: int,
    groups: int,
    run: int,
    value_size: int,
    corrects: int,
    key_size: int,
    each: int,
) -> None:
    """A warp keeps one column of one head's matrix in registers, `each` values to a lane.

    The last three are constants. A scan that `corrects` takes what the key already reads off the value.
    """
    column, lane = gpu.registers(each), gpu.thread() & (WARP - 1)
    for item in warps_share(heads * value_size):
        head = item // value_size
        held, group = head * key_size * value_size + item % value_size, head // run % groups
        for j in range(each):
            column[j] = ZERO
            if j * WARP + lane < key_size and positions[0] != 0:
                column[j] = matrix[held + (j * WARP + lane) * value_size]
        for row in range(rows):
            start, gate = (row * groups + group) * key_size + lane, 2 * (row * heads + head)
            value, read, total = v[row * heads * value_size + item], ZERO, ZERO
            for j in range(each):
                if j * WARP + lane < key_size:
                    column[j] = gpu.product(column[j], gated[gate])
                    read += k[start + j * WARP] * column[j]
            written = gpu.product(value - warp_sum(read) if corrects else value, gated[gate + 1])
            for j in range(each):
                if j * WARP + lane < key_size:
                    column[j] += k[start + j * WARP] * written
                    total += q[start + j * WARP] * column[j]
            total = warp_sum(total)
            if skip is not None:
                total += skip[head] * value
            if lane == 0:
                out[row * heads * value_size + item] = total
        for j in range(each):
            if j * WARP + lane < key_size:
                matrix[held + (j * WARP + lane) * value_size] = column[j]
