"""Holds the PyTorch back end to the reference: on the CPU, on the CPU by a GPU's paths, and on any GPU at hand."""

import gc
from unittest.mock import Mock

import numpy as np
import pytest

pytest.importorskip("torch", reason="needs the torch extra")

import torch

from engine.architectures.lazy import matrix_of
from engine.backend import Heads, ScanRule
from engine.devices import open_backend
from engine.generation.model import Model
from engine.network import UNCUT, Network
from engine.options import FASTEST
from engine.reference import self_check
from engine.reference.backend import ReferenceBackend
from engine.torch import sequences
from engine.torch.opening import find_gpu
from surgery import SurgeryError
from surgery.model_file import ModelFile
from tests.engine.operation_cases import Type, batch_of, cases, normal, qkv, random_matrix, through_experts
from tests.support.tiny import EVERY_VARIANT, TOKENS
from tests.support.torch_devices import WideProducts, like_a_gpu

DEVICES = ["torch:cpu", *([f"torch:{gpu}"] if (gpu := find_gpu()) else [])]
CASES = [case for case in cases("torch") if "int16" not in case.name and "int8" not in case.name]


def network_on(ops, path):
    return Network(ModelFile.open(path), ops)


def assert_matches(case, ops):
    found, expected = (list(case.run(each)) for each in (ops, ReferenceBackend()))

    assert found
    for ours, defined in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, defined, rtol=case.rtol, atol=case.atol, strict=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_an_operation_matches_the_reference(device, case):
    assert_matches(case, open_backend(device))


@pytest.mark.parametrize("case", [case for case in CASES if "experts" in case.name], ids=lambda case: case.name)
def test_experts_in_tiles_and_panels_match_the_reference(case):
    assert_matches(case, like_a_gpu(budget=1 << 22))


@pytest.mark.parametrize("favoured", [0, 2], ids=["even", "all_to_two"])
@pytest.mark.parametrize("rows", [1, 300])
def test_128_experts_take_one_product_however_they_are_used(rows, favoured, monkeypatch):
    x, scores, matrix = normal(rows, 32), normal(rows, 128), random_matrix("Q4_0", 128, 8, 32)
    scores[:, 128 - favoured :] += 100
    ops, multiplied, bmm = like_a_gpu(), [], torch.bmm
    monkeypatch.setattr(torch, "bmm", lambda a, b: multiplied.append(a.shape[0] * a.shape[1]) or bmm(a, b))

    found = through_experts(ops, ops.upload(x), ops.upload(scores), matrix)

    np.testing.assert_allclose(ops.download(found), through_experts(ReferenceBackend(), x, scores, matrix), atol=1e-5)
    assert len(multiplied) == 1 and multiplied[0] <= 1.5 * 2 * rows


@pytest.mark.parametrize("window", [None, 5, 20])
def test_a_long_sequence_is_attended_in_parts(window, monkeypatch):
    monkeypatch.setattr(sequences, "_QUERIES_AT_ONCE", 16)
    heads = Heads(4, 2, 8, 0.3, window)

    found, expected = (
        ops.download(ops.attend(*qkv(ops, heads, 87), batch_of(ops, 40, 40, 7), heads, None))
        for ops in (open_backend("torch:cpu"), ReferenceBackend())
    )

    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("is_delta", [True, False])
def test_a_scan_carries_its_state_from_chunk_to_chunk(is_delta):
    def scan(ops):
        rule = ScanRule(4, 2, 8, 3, 2, ops.upload(np.float32([-1e-3, -0.1, -3, -90])), ops.upload(normal(4)))
        q, k = (ops.upload(normal(300, 16, seed=seed) / 4) for seed in (1, 2))
        v, steps, betas = (ops.upload(normal(300, width, seed=seed)) for seed, width in enumerate((12, 4, 4)))
        return ops.download(ops.scan(q, k, v, steps, betas if is_delta else None, batch_of(ops, 150, 150), rule, None))

    np.testing.assert_allclose(scan(open_backend("torch:cpu")), scan(ReferenceBackend()), atol=2e-5)


def test_a_small_kld_is_not_lost_in_float32():
    parent = 3 * normal(4, 50_000) + 20
    logits = parent, parent + np.float32(1e-3) * normal(4, 50_000, seed=1) + 5, np.zeros(4, np.int32)

    found, expected = (ops.compare(*map(ops.upload, logits)).kld for ops in (like_a_gpu(), ReferenceBackend()))

    assert expected.max() < 1e-6
    np.testing.assert_allclose(found, expected, rtol=1e-2)


@pytest.mark.parametrize("variant", EVERY_VARIANT)
def test_logits_match_the_reference(tiny, variant):
    expected = Model(network_on(ReferenceBackend(), tiny(variant)), UNCUT).logits(TOKENS)

    for ops in (*map(open_backend, DEVICES), like_a_gpu(budget=1 << 20)):
        np.testing.assert_allclose(Model(network_on(ops, tiny(variant)), UNCUT).logits(TOKENS), expected, atol=1e-4)


@pytest.mark.parametrize("variant", ["gemma4-e", "qwen35", "deepseek2"])
def test_generating_gives_the_logits_of_a_batch(tiny, variant):
    model = Model(network_on(open_backend(DEVICES[-1]), tiny(variant)), UNCUT)
    session = model.session(20)

    found = [session.prefill(TOKENS[:6]), session.prefill(TOKENS[6:18]), *map(session.decode, TOKENS[18:20])]

    np.testing.assert_allclose(found, model.logits(TOKENS[:20])[[5, 17, 18, 19]], atol=1e-4)


def test_only_the_fast_path_takes_bfloat16_and_only_where_the_hardware_has_it(tiny):
    path, ops = tiny("qwen3moe", tensor_type="Q8_0"), like_a_gpu(has_bfloat16=True)

    def logits_and_count(ops):
        with WideProducts() as products:
            return Model(network_on(ops, path), UNCUT).logits(TOKENS), products.count

    (exact, none), (fast, some) = map(logits_and_count, (ops, ops.with_activations(FASTEST)))

    assert none == 0 < some
    assert 0 < np.median(np.abs(fast - exact)) < 0.03
    assert logits_and_count(ops.with_activations("llama.cpp"))[1] == 0
    assert logits_and_count(like_a_gpu().with_activations(FASTEST))[1] == 0
    assert ops.with_activations(FASTEST).describe() != ops.describe()
    assert like_a_gpu().with_activations(FASTEST).describe() == ops.describe()


def test_opening_forbids_tf32():
    torch.set_float32_matmul_precision("high")

    open_backend("torch:cpu")

    assert torch.backends.cuda.matmul.fp32_precision == "ieee"


def test_a_sublayers_weights_are_decoded_once_and_never_the_whole_model(tiny, monkeypatch):
    ops = like_a_gpu()
    network = network_on(ops, tiny(tensor_type="Q8_0", blocks=12))
    floats = [4 * matrix.rows * matrix.columns for step in network.steps for matrix in step.matrices.values()]
    matrix = network.head.matrices["output"]

    Model(network, UNCUT).logits(TOKENS)

    assert 0 < ops.weights.nbytes < sum(floats) / 4
    with monkeypatch.context() as patched:
        patched.delattr("engine.torch.weights.decode")
        ops.matmul(ops.upload(normal(2, 64)), matrix)
    del network, matrix
    gc.collect()
    assert ops.weights.nbytes == 0


@pytest.mark.parametrize("is_host", [True, False])
def test_a_checkpoint_is_asked_for_a_matrix_once_a_product(is_host):
    ops, stack = open_backend("torch:cpu", 1 << 14) if is_host else like_a_gpu(budget=1 << 14), normal(3, 40, 32)
    source = Mock(tensors={"up": Mock(nbytes=stack.nbytes, type=Type.F32)}, data=Mock(return_value=stack.view("u1")))

    through_experts(ops, *map(ops.upload, (normal(9, 32), normal(9, 3))), matrix_of(source, "up", (3, 40), 32))

    assert source.data.call_count == 1


def test_weights_stay_within_their_share_of_the_budget():
    ops, matrices = like_a_gpu("meta", budget=1 << 18), [random_matrix("F16", rows, 64) for rows in (64, 2000, 99) * 4]
    held = []

    for matrix in matrices:
        ops.matmul(ops.empty((3, 64)), matrix)
        held.append(ops.weights.nbytes)

    assert (1 << 18) // 4 < max(held) <= (1 << 18) * 3 // 8


def test_running_out_of_memory_is_a_refusal_that_a_sweep_knows():
    with pytest.raises(MemoryError, match="ran out of memory") as refusal:
        open_backend("torch:cpu").empty((1 << 30, 1 << 30))

    assert isinstance(refusal.value, SurgeryError)


def test_the_check_of_a_gpu_passes_and_names_a_wrong_operation():
    ops = like_a_gpu()
    self_check.check(ops, same_bits=False)

    ops.hadamard = lambda x, size: x
    with pytest.raises(SurgeryError, match="its Hadamard transform is off"):
        self_check.check(ops, same_bits=False)
