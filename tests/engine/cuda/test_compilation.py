"""Every kernel compiles for sm_80 and sm_90, with the arguments that the back end really passes."""

import inspect
import re
from unittest.mock import MagicMock

import numpy as np
import pytest

from engine.backend import MAX_HEAD_SIZE, Batch, Heads, Matrix
from engine.shapes import empty_past
from engine.tensor_types import DECODERS
from testkit.random_weights import random_blocks

pytest.importorskip("numba_cuda", reason="needs the cuda-check extra")

from gguf import GGMLQuantizationType

from engine.cuda import compiler
from engine.cuda.backend import CudaBackend
from engine.cuda.kernels import (
    activation_types,
    attention,
    kv_types,
    ranking,
    recurrent,
    rowwise,
    token_attention,
    weights,
)
from engine.cuda.memory import Memory
from engine.reference import self_check
from tests.engine.cuda.compiled import ptx_path

USE_FLOAT64 = (rowwise.rotation, ranking.compare)
MOST_SPILLED_BYTES = 64  # a few types with 256 weights a block overflow their registers by a few words
SPILLED_BY_ATTENTION = 512  # what it needs only between its tiles


def launched_by(work, precision="float32"):
    """The kernels that `work(ops)` launches, each with the kinds of its arguments."""
    device = MagicMock(product_rows=8, expert_rows=8, processors=100)
    device.allocate.return_value = 0
    device.copy_out.side_effect = lambda array, values: np.zeros(array.shape, array.dtype)
    work(CudaBackend(device, Memory(device, 1 << 30), precision))
    launches = [call.args[0] for call in device.launch.mock_calls]
    launches += [launch for call in device.graph.call_args_list for launch in call.args[0]]
    return dict.fromkeys((launch.kernel, tuple(map(compiler.kind_of, launch.arguments))) for launch in launches)


def check(kernel, kinds):
    for capability in ((8, 0), (9, 0)):
        ptx = ptx_path(kernel, kinds, capability).read_text()
        assert ".target sm_{}{}".format(*capability) in ptx
        assert re.findall(r"\.param \.(\w+) \w+_param", ptx) == ["f32" if kind is float else "u64" for kind in kinds]
        assert (".f64" in ptx) == (kernel in USE_FLOAT64), f"float64 in {kernel.__name__}"
        assert not re.search(r"\.local|\bcall\b", ptx), f"local memory or a call in {kernel.__name__}"
        assert ("griddepcontrol.wait" in ptx) == (capability >= compiler.OVERLAPPING), "it may read too early"
        assert capability >= compiler.OVERLAPPING or not re.search("griddepcontrol|cp.async.bulk", ptx)
    code, report = compiler.assemble(ptx, capability)
    assert code.startswith(b"\x7fELF")
    most = SPILLED_BY_ATTENTION if kernel is attention.attend else MOST_SPILLED_BYTES
    assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= most, f"{kernel.__name__}: {report}"


def products(ops, type_name):
    data = random_blocks(GGMLQuantizationType[type_name], (4, 256), np.random.default_rng(0), 1.0)
    matrix, x = Matrix(type_name, 256, data.view(np.uint8)), ops.empty((1, 256))
    ops.matmul(x, matrix)
    ops.capture(lambda ops: ops.matmul(x, matrix), "float32")


def test_every_operation_compiles():
    launched = launched_by(lambda ops: list(self_check.results(ops)))

    defined = {
        function
        for module in (activation_types, attention, kv_types, ranking, recurrent, rowwise, token_attention, weights)
        for function in vars(module).values()
        if inspect.isfunction(function) and function.__module__ == module.__name__
    }
    assert {kernel for kernel, _ in launched} == defined, "the self-check leaves a kernel out"
    for kernel, kinds in launched:
        check(kernel, kinds)


@pytest.mark.parametrize("type_name", DECODERS)
def test_every_type_compiles(type_name):
    launched = [key for key in launched_by(lambda ops: products(ops, type_name)) if type_name in key[1]]

    assert [kernel for kernel, _ in launched] == [weights.expand, weights.multiply_vector]
    for kernel, kinds in launched:
        check(kernel, kinds)


def test_sinks_compile():
    def work(ops):
        x, ids = ops.empty((1, 64)), ops.empty((1,), np.int32)
        heads, batch = Heads(1, 1, 64, 1.0, 4, ops.empty((1,))), Batch(ids, ids, (1,), 4)
        ops.attend(x, x, x, batch, heads, None)
        ops.capture(lambda ops: ops.attend(x, x, x, batch, heads, empty_past(ops, "F16", 1, 4, 64)), "float32")

    for kernel, kinds in launched_by(work):
        check(kernel, kinds)


def test_sixteen_bit_products_compile():
    for kernel, kinds in launched_by(lambda ops: products(ops, "Q4_0"), "bfloat16"):
        check(kernel, kinds)


@pytest.mark.parametrize("type_name", ["F16", "Q8_0", "Q4_0"])
def test_each_type_of_cache_compiles_for_the_largest_head(type_name):
    def work(ops):
        x, ids = ops.empty((1, MAX_HEAD_SIZE)), ops.empty((1,), np.int32)
        past, batch = empty_past(ops, type_name, 1, 4, MAX_HEAD_SIZE), Batch(ids, ids, (1,), 4)
        ops.attend(x, x, x, batch, Heads(1, 1, MAX_HEAD_SIZE, 1.0, None), past)
        ops.remember(past, ops.round_to(type_name, ops.hadamard(x, MAX_HEAD_SIZE)), x, batch)

    for kernel, kinds in launched_by(work):
        check(kernel, kinds)
