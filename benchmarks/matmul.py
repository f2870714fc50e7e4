"""The quantised matrix product beside float32 BLAS on the same weights, dense: `python -m benchmarks.matmul`."""

import gguf
import numpy as np

from benchmarks.common import machine, seconds, settle, spread
from engine.backend import Matrix
from engine.cpu.backend import CpuBackend
from surgery.support.console import show, show_table
from testkit.random_weights import random_blocks

SHAPES = ((512, 576, 1536), (512, 1536, 576), (128, 576, 1536), (512, 4096, 4096))  # rows, depth, width
ROUNDS = 5


def compare(type_name: str, rows: int, depth: int, width: int) -> list[str]:
    random, kind, ops = np.random.default_rng(0), gguf.GGMLQuantizationType[type_name], CpuBackend()
    data = random_blocks(kind, (width, depth), random, depth**-0.5)
    matrix, dense = Matrix(type_name, depth, data.view(np.uint8)), gguf.dequantize(data, kind)
    x, out = random.standard_normal((rows, depth), np.float32), np.empty((rows, width), np.float32)
    np.testing.assert_allclose(ops.matmul(x, matrix), x @ dense.T, atol=1e-4)
    flops = 2 * rows * depth * width
    rates: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for found, work in zip(
            rates, (lambda: ops.matmul(x, matrix), lambda: np.matmul(x, dense.T, out=out)), strict=True
        ):
            settle()
            found.append(flops / min(seconds(work) for _ in range(3 + int(5e9 / flops))) / 1e9)
    return [
        type_name,
        f"{rows} x {depth} x {width}",
        *(f"{np.median(found):.0f}" for found in rates),
        spread(np.divide(rates[0], rates[1]).tolist()),
    ]


if __name__ == "__main__":
    show(machine())
    lines = [compare(type_name, *shape) for type_name in ("Q4_0", "Q8_0", "F16") for shape in SHAPES]
    show_table(["weights", "rows x depth x width", "GFLOP/s", "BLAS", "ratio (range)"], lines, right=(2, 3, 4))
