"""Holds each compiled back end to the reference.

CUDA is among them wherever it opens: on a GPU, and in the processes that `cuda/test_devices_agree.py` starts.
"""

import inspect
from dataclasses import replace
from typing import get_args

import gguf
import numpy as np
import pytest

from engine import devices
from engine.backend import MAX_HEAD_SIZE, Activation, Backend, Gating, Heads, Matrix, Past, ScanRule, State
from engine.cpu.kernels import rowwise
from engine.cpu.runtime import launch
from engine.reference.backend import ReferenceBackend
from engine.tensor_types import DECODERS
from tests.engine.operation_cases import batch_of, cases, normal, random_matrix

DEVICES = ["cpu"] if devices._missing(may_simulate=True) else ["cpu", "cuda"]
CASES = {device: cases(device) for device in DEVICES}


@pytest.mark.parametrize(
    ("device", "case"),
    [pytest.param(device, case, id=f"on_{device}-{case.name}") for device in DEVICES for case in CASES[device]],
)
def test_matches_the_reference(device, case):
    found, expected = (list(case.run(ops)) for ops in (devices.open_backend(device), ReferenceBackend()))

    assert found
    for ours, defined in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, defined, rtol=case.rtol, atol=case.atol, strict=True)


class Watched:
    """The reference, noting what it is asked for."""

    def __init__(self, asked, path="batch"):
        self.asked, self.path = asked, path

    def __getattr__(self, name):
        self.asked.add((name, self.path))
        return getattr(ReferenceBackend(), name)

    def capture(self, step, activations):
        return lambda: step(Watched(self.asked, "token"))


def test_every_operation_has_a_case_on_each_path():
    housekeeping = {"describe", "memory_limit", "upload", "download", "write", "empty", "capture", "with_activations"}
    operations = {name for name, _ in inspect.getmembers(Backend, inspect.isfunction) if name[0] != "_"} - housekeeping
    asked = set()

    for case in CASES["cpu"]:
        if not case.name.startswith(("each_type", "attend")) or "7x6" in case.name:  # the rest only repeat these
            list(case.run(Watched(asked)))

    needed = {(name, path) for name in operations for path in ("batch", "token")}
    assert needed - asked == {("compare", "token")}  # its result is in host memory, so no step can hold it
    assert {f"activate-{kind}-batch" for kind in get_args(Activation)} <= {case.name for case in CASES["cpu"]}


def test_every_type_that_gguf_dequantises_has_a_decoder():
    assert set(DECODERS) == {"F32", "F16", *(kind.name for kind in gguf.quants._type_traits)}


def misuses(ops):
    """Calls that a kernel would answer with wrong numbers, by what their refusal says."""
    x, narrow, vector, ids = map(ops.upload, (normal(4, 64), normal(4, 32), normal(5), np.arange(4, dtype=np.int32)))
    double, scores = ops.upload(np.ones((4, 64))), ops.upload(normal(4, 3))
    matrix, stack, routing = random_matrix("Q8_0", 6, 64), random_matrix("Q8_0", 3, 6, 64), ops.route(scores, 2, None)
    batch, heads = batch_of(ops, 4), Heads(2, 1, 32, 1.0, None)
    past, fitting = (Past(ops.empty((1, 4, size)), ops.empty((1, 4, size))) for size in (16, 32))
    rule, state = ScanRule(3, 1, 32, 1, 1, *(ops.upload(normal(3)) for _ in "ab")), State(narrow, narrow)
    return [
        ("taps is float32 (4, 32)", lambda ops: ops.convolve(x, batch, narrow, None, None)),
        ("inputs is float32 (4, 32)", lambda ops: ops.convolve(x, batch, x, None, state)),
        ("a lone sequence", lambda ops: ops.convolve(x, replace(batch, lengths=(2, 2)), x, None, State(x[1:], None))),
        ("k is float32 (4, 64)", lambda ops: ops.scan(narrow, x, scores, scores, None, batch, rule, None)),
        ("matrix is float32 (4, 32)", lambda ops: ops.scan(narrow, narrow, scores, scores, None, batch, rule, state)),
        ("x is float32 (4, 32)", lambda ops: ops.matmul(narrow, matrix)),
        ("x is float64", lambda ops: ops.matmul(double, matrix)),
        ("x is float32 (4, 64), where float32 (8, 64)", lambda ops: ops.matmul(x, stack, routing)),
        ("bias is float32 (5,)", lambda ops: ops.matmul(x, replace(matrix, bias=vector))),
        ("matrix to be contiguous", lambda ops: ops.matmul(x, replace(matrix, data=matrix.data[::2]))),
        ("matrix is uint8 (6, 68)", lambda ops: ops.matmul(x, replace(matrix, type_name="Q4_0"))),
        ("matrix is float32", lambda ops: ops.matmul(x, Matrix("F32", 64, normal(6, 64)))),
        ("whole blocks", lambda ops: ops.matmul(x, Matrix("Q8_0", 48, np.zeros((6, 51), np.uint8)))),
        ("a matrix for each expert", lambda ops: ops.matmul(x, stack)),
        ("a matrix for each expert", lambda ops: ops.matmul(x, replace(stack, data=stack.data[:2]), routing)),
        ("matrix to be contiguous", lambda ops: ops.embed(replace(matrix, data=matrix.data[::-1]), ids)),
        ("ids is float32", lambda ops: ops.embed(matrix, vector)),
        ("whole blocks", lambda ops: ops.round_activations(x, "Q8_K")),
        ("runs of 48", lambda ops: ops.norm(x, 48, 0.1, None)),
        ("weight is float32 (5,)", lambda ops: ops.norm(x, 64, 0.1, vector)),
        ("frequencies is float32", lambda ops: ops.rotation(ids, vector, 1.0)),
        ("the rotation fits", lambda ops: ops.rope(x, 16, narrow, False)),
        ("rotation is float32 (3, 32)", lambda ops: ops.rope(x, 32, narrow[1:], False)),
        ("q is float32 (4, 32)", lambda ops: ops.attend(narrow, narrow, narrow, batch, heads, fitting)),
        ("keys is float32 (1, 4, 16)", lambda ops: ops.attend(x, narrow, narrow, batch, heads, past)),
        ("smaller heads", lambda ops: ops.attend(x, x, x, batch, replace(heads, size=MAX_HEAD_SIZE + 1), past)),
        ("a power of two, not of 48", lambda ops: ops.hadamard(x, 48)),
        ("a power of two, not of 64", lambda ops: ops.hadamard(narrow, 64)),
        ("whole blocks", lambda ops: ops.round_to("Q4_0", scores)),
        ("one of F32, F16", lambda ops: ops.round_to("Q5_0", x)),
        ("uint8 (1, 4, 34)", lambda ops: ops.attend(x, narrow, narrow, batch, heads, replace(past, quantised="Q8_0"))),
        ("times is float32 (4, 32)", lambda ops: ops.activate("silu", x, narrow)),
        ("1 parameters", lambda ops: ops.activate("softcap", x)),
        ("plus is float32 (4, 64)", lambda ops: ops.add(x, narrow)),
        ("x is float64", lambda ops: ops.scale(double, 2.0)),
        ("within the 64", lambda ops: ops.columns(x, 60, 5)),
        ("1 to 3 experts", lambda ops: ops.route(scores, 4, None)),
        ("equal groups", lambda ops: ops.route(scores, 1, None, Gating(groups=2))),
        ("bias is float32 (5,)", lambda ops: ops.route(scores, 1, None, Gating(bias=vector))),
        ("sinks is float32 (5,)", lambda ops: ops.attend(x, narrow, narrow, batch, replace(heads, sinks=vector), past)),
        ("y is float32 (3, 32)", lambda ops: ops.beside(x, narrow[1:])),
        ("rows of 48", lambda ops: ops.reshape(x, 48)),
        ("indices is float32", lambda ops: ops.take(x, vector)),
        ("factors is float32 (4, 3)", lambda ops: ops.scale_rows(x, scores)),
        ("x is float32 (3, 64)", lambda ops: ops.dispatch(x[1:], routing)),
        ("y is float32 (4, 64)", lambda ops: ops.combine(x, routing)),
        ("variant is float32 (4, 32)", lambda ops: ops.compare(x, narrow, ids)),
        ("targets is int32 (3,)", lambda ops: ops.compare(x, x, ids[1:])),
        ("k is float32 (4, 32)", lambda ops: ops.remember(past, narrow, narrow, batch)),
    ]


@pytest.mark.parametrize("device", DEVICES, ids="on_{}".format)
def test_refuses_what_a_kernel_would_misread(device):
    ops = devices.open_backend(device)

    for message, misuse in misuses(ops):
        for attempt in (lambda misuse: misuse(ops), lambda misuse: ops.capture(misuse, "float32")):
            with pytest.raises(ValueError) as refusal:
                attempt(misuse)
            assert message in str(refusal.value)


@pytest.mark.parametrize("x", [normal(4, 128)[:, :64], normal(8, 64)[::2], normal(64, 4).T])
def test_the_cpu_refuses_a_view_with_gaps(x):
    with pytest.raises(ValueError, match="x to be contiguous"):
        devices.open_backend("cpu").matmul(x, random_matrix("Q8_0", 6, 64))


def test_an_argument_of_an_unknown_kind_is_not_read_as_zero():
    with pytest.raises(TypeError, match="cannot take a list"):
        launch.record(rowwise.gather, 1, 1, 1, normal(1, 4), None, normal(1, 4), 4, [4])
