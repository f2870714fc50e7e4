"""The matrix product for one token: each weight is read from memory, used once and never stored."""

import numpy as np

from engine.cpu.decode import SUMMED_RUN, block_bytes, block_weights, dot_block
from engine.cpu.target import LANES
from engine.cpu.vector import Pointer, at, largest, load, maximum, prefetch, splat, store, total

_PREFETCH_BYTES = 1024


def round_to_int16(row: int, scratch: Pointer, x: Pointer, rounded: Pointer, steps: Pointer, depth: int) -> None:
    """x = step * rounded, with one step for the row."""
    x, rounded, peak = at(x, row * depth), at(rounded, row * depth), splat(0)
    for i in range(0, depth, LANES):
        peak = maximum(peak, maximum(load(x, i), 0.0 - load(x, i)))
    steps[row] = max(largest(peak), np.float32(1e-30)) / np.float32(32767)
    inverse = np.float32(1) / steps[row]
    for i in range(0, depth, LANES):
        store(rounded, i, load(x, i) * inverse)


def sum_runs(row: int, scratch: Pointer, x: Pointer, run_sums: Pointer, depth: int) -> None:
    for run in range(row * depth // SUMMED_RUN, (row + 1) * depth // SUMMED_RUN):
        running = splat(0)
        for i in range(0, SUMMED_RUN, LANES):
            running += load(x, run * SUMMED_RUN + i)
        run_sums[run] = total(running)


def multiply_vector(
    task: int,
    scratch: Pointer,
    x: Pointer,
    steps: Pointer,
    run_sums: Pointer,
    weights: Pointer,
    bias: Pointer,
    out: Pointer,
    experts: Pointer,
    type_name: str,
    depth: int,
    width: int,
    expert_bytes: int,
    tasks_a_row: int,
) -> None:
    """out[row] = steps[row] * x[row] @ weights[experts[row]].T + bias, for the task's share of the columns."""
    row, share = divmod(task, tasks_a_row)
    first, end = share * width // tasks_a_row, (share + 1) * width // tasks_a_row
    count, size = block_weights(type_name), block_bytes(type_name)
    x, run_sums = at(x, row * depth), at(run_sums, row * depth // SUMMED_RUN)
    source = at(weights, experts[row] * expert_bytes + first * (depth // count) * size)
    for column in range(first, end):
        running = splat(0)
        for block in range(depth // count):
            for line in range(0, size, 64):
                prefetch(source, _PREFETCH_BYTES + line)
            sums = at(run_sums, block * (count // SUMMED_RUN))
            running = dot_block(type_name, source, at(x, block * count), sums, running)
            source = at(source, size)
        out[row * width + column] = total(running) * steps[row] + bias[column]
