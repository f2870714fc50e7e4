"""Holds the encoder of a GPU to the host's. Where there is no GPU, the CPU runs its code."""

import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

pytest.importorskip("torch", reason="needs the torch extra")

import torch

from engine.architectures.sublayer import Tap
from engine.backend import Matrix
from engine.devices import open_backend
from engine.encoding.encoder import Encoding, HessianShape
from engine.encoding.grids import GRIDS
from engine.encoding.host import HostEncoder
from engine.encoding.opening import open_encoder
from engine.encoding.tensor import decoded
from engine.encoding.waves import rows_of, waves_of
from engine.network import UNCUT, Network
from engine.reference.backend import ReferenceBackend
from engine.torch.encoding import rows, search, self_check
from engine.torch.encoding.encoder import DeviceEncoder, pieces_of
from engine.torch.opening import find_gpu
from engine.torch.replaying import Replayed
from surgery.model_file import ModelFile
from tests.engine.operation_cases import normal
from tests.support.tiny import TOKENS
from tests.support.torch_devices import OneDevice, like_a_gpu, on_meta

COLUMNS = 512
X = normal(700, 48) @ normal(48, 800) / 5 + normal(700, 800) * np.exp(normal(800))  # related, and of unlike sizes
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton, which comes with PyTorch for a GPU")


@pytest.fixture
def encoders():
    """The device's and then the host's, each with its back end. A small budget makes several pieces of a matrix."""
    device = open_backend("torch") if find_gpu() else like_a_gpu(budget=1 << 25)
    with ExitStack() as stack:
        found = [(ops, stack.enter_context(open_encoder(ops))) for ops in (device, ReferenceBackend())]
        assert [type(encoder) for _, encoder in found] == [DeviceEncoder, HostEncoder]
        yield found


def as_matrix(weights):
    return Matrix("F32", weights.shape[-1], weights.view(np.uint8))


def routed(ops, shape, massive=0):
    """The inputs of a matrix, and their routing, by which the last expert gets nothing."""
    x = X[:, : shape.columns].copy()
    x[::100, [3, 10, -1]] += massive * np.float32([1, -0.5, 0.1])
    x = ops.upload(x)
    if shape.experts == 1:
        return x, None
    routing = ops.route(ops.upload(normal(700, shape.experts) - 99 * np.eye(shape.experts, dtype="f4")[-1]), 2, None)
    return ops.dispatch(x, routing), routing


def factors_of(ops, encoder, shape, massive=0):
    hessians = encoder.hessians(shape)
    misses = ops.upload(X[:, : shape.rows] + normal(700, shape.rows)) if shape.rows else None
    for weights in (None, ops.upload(np.exp(2 * normal(700)))):
        hessians.add(*routed(ops, shape, massive), weights, misses)
    return hessians.factorise()


def error_of(packed, type_name, weights):
    return np.square((decoded(packed, type_name) - weights) @ X[:, : weights.shape[-1]].T).sum()


@pytest.mark.parametrize(
    "shape",
    [
        HessianShape(1, 800, 1024, rows=5, evenness=0.5),
        HessianShape(4, 544, 300, rows=5),
        HessianShape(4, 288, 512, pooled=True),
    ],
    ids=["dense", "experts", "pooled"],
)
@pytest.mark.usefixtures("float_sums")
def test_the_factors_are_the_hosts(encoders, shape):
    ours, theirs = (factors_of(*pair, shape) for pair in encoders)

    assert len(ours) == len(theirs) == shape.experts
    for expert in range(shape.experts):
        for found, expected, own in zip(ours[expert], theirs[expert], ours.spans, strict=True):
            assert found.columns == expected.columns
            np.testing.assert_array_equal(found.feedback.order, expected.feedback.order)
            for panel, other in zip(found.feedback.panels(), expected.feedback.panels(), strict=True):
                np.testing.assert_allclose(panel.earlier, other.earlier, atol=1e-3)
                np.testing.assert_allclose(np.tril(panel.within), np.tril(other.within), atol=1e-3)
                np.testing.assert_allclose(panel.within.diagonal(), other.within.diagonal(), rtol=1e-3)
            if shape.rows:
                growth = own.feedback.solve(own.pull)[expert].cpu()
                np.testing.assert_allclose(growth, expected.feedback.solve(expected.pull), atol=1e-4)


@pytest.mark.parametrize("massive", [2e4, 1e6])
@pytest.mark.usefixtures("float_sums")
def test_massive_activations_count_as_on_the_host(encoders, massive):
    ours, theirs = (factors_of(*pair, HessianShape(4, 544, 300), massive) for pair in encoders)

    for found, expected in zip(ours[1], theirs[1], strict=True):
        for panel, other in zip(found.feedback.panels(), expected.feedback.panels(), strict=True):
            np.testing.assert_allclose(panel.within.diagonal(), other.within.diagonal(), rtol=1e-2)


@pytest.mark.usefixtures("float_sums")
def test_rescaled_sums_are_those_of_scaled_inputs(encoders):
    shape, scales = HessianShape(4, 544, 300), np.exp(normal(4, 544))

    for ops, encoder in encoders:
        (x, routing), later, at_first = routed(ops, shape, 2e4), encoder.hessians(shape), encoder.hessians(shape)
        later.add(x, routing)
        later.rescale(scales)
        at_first.add(ops.upload(ops.download(x) * scales[ops.download(routing.experts)]), routing)

        for found, expected in zip(later.factorise()[1], at_first.factorise()[1], strict=True):
            np.testing.assert_allclose(found.feedback.factors, expected.feedback.factors, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("shape", [HessianShape(1, 20, 20), HessianShape(4, 80, 80)], ids=["dense", "experts"])
def test_the_meter_is_the_hosts(encoders, shape):
    def totals(ops, encoder):
        meter = encoder.meter(shape.experts, shape.columns)
        for _ in range(2):
            meter.add(*routed(ops, shape))
        return meter.totals()

    for found, expected in zip(*(totals(*pair) for pair in encoders), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, strict=True)


@pytest.mark.parametrize("type_name", [*GRIDS, "IQ3_S", "BF16"])
def test_the_error_is_within_3_percent_of_the_hosts(encoders, type_name):
    weights, shape = normal(96, COLUMNS) * np.exp(normal(COLUMNS) / 2) / 50, HessianShape(1, COLUMNS, COLUMNS)
    weights[0], weights[1, :64], weights[2] = 0, 0, weights[2] * 1e-5

    ours, theirs = (
        encoder.encode([Encoding(as_matrix(weights), type_name, factors_of(ops, encoder, shape))], 16)[0]
        for ops, encoder in encoders
    )

    assert error_of(ours, type_name, weights) == pytest.approx(error_of(theirs, type_name, weights), rel=0.03)
    assert not decoded(ours, type_name)[0].any()


@pytest.mark.parametrize("shape", [HessianShape(4, 544, 300, rows=24), HessianShape(1, 288, 512), None], ids=str)
@pytest.mark.usefixtures("float_sums")
def test_experts_get_the_hosts_weights_from_their_own_factors_or_shared_ones_or_none(encoders, shape):
    matrix = as_matrix(normal(4, 24, shape.columns if shape else 288) / 50)

    def weights_and_errors(ops, encoder):
        encodings = [Encoding(matrix, name, shape and factors_of(ops, encoder, shape)) for name in ("F16", "Q4_0")]
        errors = encoder.errors(encodings, [np.array([[0, 1], [2, 5], [3, 0]])] * 2, 8)
        return decoded(encoder.encode(encodings, 8)[1], "Q4_0"), errors

    (found, our_errors), (expected, their_errors) = (weights_and_errors(*pair) for pair in encoders)

    assert (found == expected).mean() > 0.9
    np.testing.assert_allclose(our_errors, their_errors, rtol=0.1)


class EncodingTap(Tap):
    def __init__(self, device, step):
        self.device, self.encoder, self.step, self.pieces = device, DeviceEncoder(device, None, None), step, []

    def matrix(self, ref, x, routing):
        matrix = self.step.matrices[ref.name]
        experts, tokens = (matrix.shape[0], len(routing.slots)) if routing else (1, len(x))
        hessians = self.encoder.hessians(HessianShape(experts, matrix.columns, 512, matrix.rows, experts > 1, 0.1))
        self.encoder.meter(experts, matrix.columns).add(x, routing)
        hessians.add(x, routing, x.new_ones(tokens), x.new_ones((tokens, matrix.rows)))
        kind = {"attn_k": "Q4_K", "ffn_up_exps": "IQ4_NL"}.get(ref.name[6:]) if self.step.block == 0 else None
        factors = hessians.factorise()
        self.pieces += pieces_of(self.device, Encoding(matrix, kind, factors), 4) if kind else ()


@pytest.mark.usefixtures("float_sums")
def test_waves_gain_what_they_do_on_the_host(encoders):
    weights, shape, gradients = normal(4, 96, 288), HessianShape(4, 288, 256, rows=96), X[:, :96].reshape(-1, 3, 32)
    waves = waves_of(np.einsum("thi,thj->hij", gradients, gradients))

    def rounded(ops, encoder, waves):
        encoding = Encoding(as_matrix(weights), "Q4_0", factors_of(ops, encoder, shape), waves)
        return decoded(encoder.encode([encoding], 8)[0], "Q4_0")

    ours, theirs, plain = rounded(*encoders[0], waves), rounded(*encoders[1], waves), rounded(*encoders[1], ())

    alike, (first, second, *_) = np.isclose(ours, theirs, atol=1e-3).all(2), rows_of(waves)
    assert alike[:, first].mean() > 0.8 and alike[:, second].mean() > 0.3
    assert not np.isclose(plain, theirs, atol=1e-3).all(2)[:, second].any()


def test_a_very_loud_input_is_anchored_as_on_the_host(encoders):
    weights, x = normal(64, COLUMNS), X[:, :COLUMNS].copy()
    weights[:, 300], x[:, 300] = weights[:, 300] / 50, x[:, 300] * 1e4

    for ops, encoder in encoders:
        hessians = encoder.hessians(HessianShape(1, COLUMNS, COLUMNS))
        hessians.add(ops.upload(x), None)
        found = decoded(encoder.encode([Encoding(as_matrix(weights), "Q6_K", hessians.factorise())], 16)[0], "Q6_K")
        assert np.linalg.norm(found[:, 300] - weights[:, 300]) < 0.1 * np.linalg.norm(weights[:, 300])


def test_a_blocks_work_makes_no_trip_to_the_host_until_the_codes_are_fetched(tiny):
    ops, pieces = on_meta(), []
    network = Network(ModelFile.open(tiny("qwen3moe", width=256, blocks=1, tensor_type="Q8_0")), ops)
    stream = network.start(network.batch([TOKENS], 48))

    with OneDevice():
        for step in network.steps:
            tap = EncodingTap(ops.device, step)
            stream = network.advance(stream, step, UNCUT, tap=tap)
            pieces += tap.pieces

    assert len(ops.lookups) == 1
    assert [piece.rounded.codes.shape for piece in pieces] == [(1, 256, 256), (4, 256, 256)]
    with pytest.raises(NotImplementedError, match="meta tensor"):
        pieces[0].rounded.codes.cpu()


@pytest.mark.optional
@pytest.mark.skipif(not torch.cuda.is_available() or torch.version.hip is not None, reason="needs an NVIDIA GPU")
def test_a_replayed_function_runs_only_to_be_recorded_and_keeps_its_results_apart():
    calls = []
    replayed = Replayed(lambda x, factor: calls.append(len(x)) or [(x * factor).cumsum(0)])
    inputs = [(torch.arange(size, device="cuda") + start, size % 3) for size in [*range(2, 9), 2] for start in (0, 5)]

    found = [replayed([x], factor)[0].tolist() for x, factor in inputs], [replayed([x], f)[0] for x, f in inputs]

    expected = [(x * factor).cumsum(0).tolist() for x, factor in inputs]
    assert found[0] == [x.tolist() for x in found[1]] == expected
    assert calls[:4] == [2, 2, 3, 3]


def test_the_cpu_keeps_its_own_encoder():
    with open_encoder(open_backend("torch:cpu")) as encoder:
        assert isinstance(encoder, HostEncoder)


def test_a_gpu_whose_encoder_is_wrong_leaves_the_work_to_the_host(monkeypatch, capsys):
    ops, calls = like_a_gpu(budget=1 << 29), []

    def round_rows(values, grid, feedback, tries):
        """The GPU's turn comes first, and it has no feedback."""
        calls.append(feedback if calls else replace(feedback, factors=feedback.factors.tril().triu()))
        return rows.round_rows(values, grid, calls[-1], tries)

    monkeypatch.setattr("engine.torch.encoding.encoder.round_rows", round_rows)
    self_check.can_encode.cache_clear()

    with open_encoder(ops) as encoder:
        assert isinstance(encoder, HostEncoder)
    assert "Encoding on the CPU: the GPU failed its check." in capsys.readouterr().err
    self_check.can_encode.cache_clear()


def test_a_search_that_is_wrong_does_not_agree():
    def without_feedback(targets, within, *others):
        return search.search(targets, within.triu(), *others)

    assert search.agrees(search.search, torch.device("cpu"), GRIDS["Q4_K"], 12)
    assert not search.agrees(without_feedback, torch.device("cpu"), GRIDS["Q4_K"], 12)


@pytest.mark.optional
@needs_triton
def test_the_fused_search_agrees_in_tritons_interpreter():
    script = (
        "import torch; from engine.encoding.grids import GRIDS; from engine.torch.encoding import fused, search;"
        "print([search.agrees(fused.fused_search, torch.device('cpu'), GRIDS[n], 3) for n in ('Q3_K', 'IQ4_NL')])"
    )
    environment = os.environ | {"TRITON_INTERPRET": "1"}

    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)

    assert result.stdout == "[True, True]\n", result.stderr


@pytest.mark.optional
@needs_triton
@pytest.mark.parametrize("target", [("cuda", 90, 32), ("hip", "gfx942", 64)], ids=lambda target: target[0])
def test_the_fused_search_compiles(target, tmp_path):
    """In a process of its own, since Triton's linker leaves a handler that swallows bus errors."""
    script = f"""
import triton
from triton.backends.compiler import GPUTarget
from engine.encoding.grids import GRIDS
from engine.torch.encoding import fused

fixed = fused.constants(GRIDS["Q3_K"], 48)
types = dict(best="*i64", rows="i32", tries="i32", halves="i32") | dict.fromkeys(fixed, "constexpr")
source = triton.compiler.ASTSource(fused.kernel, {{n: types.get(n, "*fp32") for n in fused.kernel.arg_names}}, fixed)
compiled = triton.compile(source, GPUTarget(*{target}))
print(bool(compiled.kernel), "double" in compiled.asm["llir"])
"""
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}

    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)

    assert result.stdout == "True False\n", result.stderr
