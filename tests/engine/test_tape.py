"""How a token's kernels, and a product's columns, are dealt to the CPU's threads."""

from itertools import pairwise, product

import numpy as np
import pytest

from engine.cpu import backend
from engine.cpu.kernels import rowwise
from engine.cpu.products import matmul, shares
from engine.cpu.runtime import launch, memory
from engine.cpu.runtime.tape import KernelCall, levels
from engine.cpu.simd.target import TILE_COLUMNS
from engine.graph import written
from tests.engine.operation_cases import cases, normal


def copying(source, target):
    return KernelCall(rowwise.gather, 1, (1, 1, source, None, target, 4, 4))


def test_a_kernel_waits_only_for_those_that_touch_its_arrays():
    a, b, c, d, e = (normal(2, 4) for _ in range(5))
    calls = [copying(a, b), copying(b[1:][:1], c), copying(a, d), copying(d, a.reshape(4, 2)), copying(e, c)]
    numbers = {id(one): number for number, one in enumerate(calls)}

    assert [[numbers[id(one)] for one in level] for level in levels(calls)] == [[0, 2], [1, 3], [4]]


def test_kernels_write_only_to_what_they_mark_as_output(monkeypatch):
    """A write that is not marked would race with the other kernels of its level."""
    checked = set()

    def run_checked(kernel, tasks, arguments):
        marked = list(zip(arguments, written(kernel)[-len(arguments) :], strict=True))
        inputs = [x for x, is_written in marked if isinstance(x, np.ndarray) and not is_written]
        before = [x.tobytes() for x in inputs]
        launch.run(launch.record(kernel, tasks, *arguments))
        assert [x.tobytes() for x in inputs] == before, kernel.__name__
        checked.add(kernel.__name__)

    def replay(recorder, tape, result):
        for one in recorder._calls:
            run_checked(*one)
        return result

    def marked_empty(ops, shape, dtype=np.float32):
        array = memory.empty(shape, dtype)
        array.fill(77)  # what a kernel writes must differ from what was there
        return array

    monkeypatch.setattr(backend._Recorder, "_replay", replay)
    monkeypatch.setattr(backend.CpuBackend, "_launch", lambda ops, *line: run_checked(*line[:2], line[2:]))
    monkeypatch.setattr(backend.CpuBackend, "empty", marked_empty)
    for case in cases("cpu"):
        if not case.name.startswith(("each_type", "attend")) or "7x6" in case.name:  # the rest only repeat these
            list(case.run(backend.CpuBackend()))

    assert {"multiply_rows", "multiply_vectors", "remember", "route", "gate", "scan", "convolve"} <= checked


@pytest.mark.parametrize("threads", [1, 2, 3, 14, 96])
def test_each_column_of_each_slot_has_one_task(threads):
    for slots, columns, row_bytes in product((1, 3, 8), (1, 5, 768, 262144), (18, 3024)):
        edges, found = shares.task_edges(slots, columns * row_bytes, threads), [[] for _ in range(slots)]
        for task in range(len(edges) - 1):
            slot, *span = shares.share_of.py_func(task, edges, columns)
            found[slot].append(span)

        for spans in found:
            assert (spans[0][0], spans[-1][1]) == (0, columns)
            assert all(before[1] == after[0] for before, after in pairwise(spans))
        assert threads <= len(edges) - 1 <= slots + 16 * threads


@pytest.mark.parametrize(("tiles", "threads"), [(3, 2), (9, 2), (9, 4), (64, 6), (768, 16)])
def test_a_batch_keeps_every_thread_busy(tiles, threads):
    starts, columns = matmul.split_work(1024, tiles * TILE_COLUMNS, 576, threads)

    busy = np.zeros(threads)
    for rows, first in product(np.diff(starts), range(0, tiles * TILE_COLUMNS, columns)):
        busy[busy.argmin()] += rows * min(columns, tiles * TILE_COLUMNS - first)
    assert busy.mean() / busy.max() > 0.88
