"""The quantised matrix product beside float32 BLAS on the same weights, dense: `python -m benchmarks.matmul`.

Then the rougher products that a fit and a map use where they need no exact arithmetic, each beside its float32 twin.
"""

from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import gguf
import numpy as np

from benchmarks.common import machine, seconds, settle, spread
from engine.backend import Matrix
from engine.cpu.backend import CpuBackend
from engine.devices import has_gradients, open_backend
from engine.encoding import byte_sums
from engine.encoding.encoder import HessianShape
from engine.encoding.opening import open_encoder
from engine.options import FASTEST
from surgery.support.console import show, show_table
from testkit.random_weights import random_blocks

SHAPES = ((512, 576, 1536), (512, 1536, 576), (128, 576, 1536), (512, 4096, 4096))  # rows, depth, width
ROUGH_SHAPES = ((2048, 1024, 1024), (2048, 4096, 2048))
ROUNDS = 5
Work = Callable[[], object]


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


def rough_and_exact(rows: int, depth: int, width: int) -> Iterator[tuple[str, Work, Work]]:
    random, ops = np.random.default_rng(0), CpuBackend()
    matrix = Matrix("F16", depth, random.standard_normal((width, depth)).astype(np.float16).view(np.uint8))
    x = random.standard_normal((rows, depth), np.float32)
    yield "a pass, in int16", lambda: ops.with_activations(FASTEST).matmul(x, matrix), lambda: ops.matmul(x, matrix)
    with open_encoder(ops) as encoder:
        sums = encoder.hessians(HessianShape(1, depth, depth))

        def in_floats() -> None:
            with patch.object(byte_sums, "IS_FASTER", False):
                sums.add(x, None)

        yield "a Hessian, in bytes", lambda: sums.add(x, None), in_floats
    if has_gradients():
        exact: Any = open_backend("torch:cpu")
        rough, given = exact.for_gradients(), exact.upload(x)
        name = f"gradients, in {rough.describe().get('activations', 'float32')}"
        yield name, lambda: rough.matmul(given, matrix), lambda: exact.matmul(given, matrix)


def speed_ups(shape: tuple[int, int, int]) -> Iterator[list[str]]:
    def best(work: Work) -> float:
        settle()
        return min(seconds(work) for _ in range(3))

    for name, rough, exact in rough_and_exact(*shape):
        yield [name, " x ".join(map(str, shape)), spread([best(exact) / best(rough) for _ in range(ROUNDS)])]


if __name__ == "__main__":
    show(machine())
    lines = [compare(type_name, *shape) for type_name in ("Q4_0", "Q8_0", "F16") for shape in SHAPES]
    show_table(["weights", "rows x depth x width", "GFLOP/s", "BLAS", "ratio (range)"], lines, right=(2, 3, 4))
    lines = [line for shape in ROUGH_SHAPES for line in speed_ups(shape)]
    show_table(["product", "rows x depth x width", "speed over float32's (range)"], lines, right=(2,))
