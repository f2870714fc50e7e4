"""Gradients, held to plain autograd through the whole model and to finite differences on the reference."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

pytest.importorskip("torch", reason="needs the torch extra")

import torch

from engine.architectures.sublayer import Tap
from engine.devices import open_backend
from engine.network import UNCUT, Network
from engine.reference.backend import ReferenceBackend
from engine.torch import gradients
from engine.torch.gradients import Watch, backward
from surgery.model_file import ModelFile
from tests.engine.operation_cases import normal
from tests.support.tiny import EVERY_VARIANT, TOKENS
from tests.support.torch_devices import OneDevice, like_a_gpu, on_meta

TEXT = [TOKENS[:12], TOKENS[12:24], TOKENS[24:29]]
# Between them they have every operation.
KINDS = ["gemma4-e", "gemma4-moe", "gpt2", "gpt-oss", "deepseek2", "qwen3next", "nemotron_h_moe", "lfm2", "apertus"]


class Seen(Watch):
    def __init__(self):
        self.products, self.lookups, self.steps = {}, {}, {}

    def product(self, ref, x, routing, gradient, input_gradient):
        assert not any(array.requires_grad for array in (x, gradient, input_gradient))
        self.products.setdefault(ref, []).append((x, gradient, input_gradient))

    def embedding(self, ref, ids, gradient):
        self.lookups[ref.name] = gradient

    def sublayer(self, step, result, gradient):
        self.steps[step] = result, gradient


def watched(ops, path, seed=0):
    network, seen = Network(ModelFile.open(path), ops), Seen()
    starts, draw = [], gradients.logit_gradient
    with patch.object(gradients, "logit_gradient", lambda *given: starts.append(draw(*given)) or starts[-1]):
        backward(network, network.batch(TEXT, 12), seed, seen)
    return network, seen, torch.cat(starts)


class Keeping(Tap):
    """For one pass of plain autograd, which keeps everything."""

    def __init__(self):
        self.products, self.lookups = {}, []

    def look_up(self, ops, ref, table, ids):
        self.lookups.append(ops.embed(table, ids).requires_grad_())
        return self.lookups[-1]

    def multiply(self, ops, ref, x, matrix, routing):
        x, weights = x.clone(), ops.embed(*_as_table(matrix)).view(-1, matrix.rows, matrix.columns)
        y = x @ weights[0].T if routing is None else torch.einsum("sc,src->sr", x, weights[routing.experts])
        x.retain_grad(), y.retain_grad()
        self.products[ref] = x, y
        return y if matrix.bias is None else y + matrix.bias


def _as_table(matrix):
    rows = matrix.data.reshape(-1, matrix.data.shape[-1])
    return replace(matrix, data=rows), torch.arange(len(rows))


def assert_close(found, expected):
    assert (found - expected).abs().max() <= 2e-4 * expected.abs().max() + 1e-7


@pytest.mark.parametrize("variant", [variant for variant in EVERY_VARIANT if variant != "gemma3-62"])
def test_every_gradient_is_that_of_plain_autograd(tiny, variant):
    network, seen, by_logits = watched(like_a_gpu(budget=1 << 19), tiny(variant))
    kept = Keeping()
    streams = [network.start(network.batch(TEXT, 12), tap=kept)]
    for step in network.steps:
        streams.append(network.advance(streams[-1], step, UNCUT, tap=kept))
        streams[-1].x.retain_grad()

    network.head(network.ops, streams[-1].x, tap=kept).backward(by_logits)

    assert seen.products.keys() == kept.products.keys()
    assert max(map(len, seen.products.values())) == 2  # the head, in tiles
    for ref, (x, y) in kept.products.items():
        for tiles, expected in zip(zip(*seen.products[ref], strict=True), (x, y.grad, x.grad), strict=True):
            assert_close(torch.cat(tiles), expected)
    for found, rows in zip(seen.lookups.values(), kept.lookups, strict=True):
        assert_close(found, rows.grad)
    assert list(seen.steps)[::-1] == [step for step in network.steps if step.kind != "kv"]
    for step, (result, gradient) in seen.steps.items():
        before, after = streams[network.steps.index(step) :][:2]
        assert_close(result, after.x - before.x)
        assert_close(gradient, after.x.grad)


@pytest.mark.parametrize("variant", KINDS)
def test_the_embeddings_gradient_predicts_the_references_change(tiny, variant):
    _, seen, by_logits = watched(open_backend("torch:cpu"), tiny(variant))
    gradient = seen.lookups["token_embd"].numpy()
    nudge = gradient * np.float32(0.01 / np.square(gradient).sum())

    def loss(sign):
        ops = ReferenceBackend()
        network, embed = Network(ModelFile.open(tiny(variant)), ops), ops.embed
        tokens = network.embedding.matrices["token_embd"]
        ops.embed = lambda table, ids: embed(table, ids) + (sign * nudge if table is tokens else 0)
        logits = network.head(ops, network.forward(network.batch(TEXT, 12), UNCUT, {}).x)
        return (torch.tensor(logits).double() * by_logits).sum().item()

    assert (loss(1) - loss(-1)) / 2 == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize("variant", ["llama", "gpt-oss"])
def test_a_cpus_bfloat16_serves_gradients_alone(tiny, monkeypatch, variant):
    monkeypatch.setattr("engine.torch.backend.HAS_BFLOAT16", True)
    path, ops = tiny(variant, tensor_type="F16", blocks=2), open_backend("torch:cpu", activations="int16")

    rough, exact = (watched(each, path)[1].lookups["token_embd"] for each in (ops.for_gradients(), ops))

    assert 1e-3 < ((rough - exact).norm(dim=1) / exact.norm(dim=1)).median() < 0.2
    assert "activations" not in ops.describe() and ops.for_gradients().describe()["activations"] == "bfloat16"


@pytest.mark.parametrize(("variant", "tensor_type"), [("llama", "F16"), ("gpt-oss", "Q8_0"), ("gpt2", "BF16")])
def test_without_bfloat16_the_cpu_back_end_multiplies_both_ways(tiny, monkeypatch, variant, tensor_type):
    monkeypatch.setattr("engine.torch.backend.HAS_BFLOAT16", False)
    monkeypatch.setattr("engine.torch.backend.INTEGERS_ARE_FASTER", True)
    monkeypatch.setattr("engine.torch.device._MOST_IN_PANEL", 64 * 64)
    path, ops = tiny(variant, tensor_type=tensor_type, blocks=2), open_backend("torch:cpu", activations="int16")

    rough, exact = (watched(each, path)[1].lookups["token_embd"] for each in (ops.for_gradients(), ops))

    assert not torch.equal(rough, exact) and ((rough - exact).norm(dim=1) / exact.norm(dim=1)).median() < 0.01


def test_the_logits_gradients_have_their_fisher_matrix_as_covariance():
    logits = torch.tensor(2 * normal(1, 11)).expand(20_000, -1)

    found, p = gradients.logit_gradient(logits, np.random.default_rng(0), torch.tensor), logits[0].softmax(0)

    np.testing.assert_allclose(found.T @ found / 20_000, p.diag() - p.outer(p), atol=0.005)


def test_they_depend_on_the_seed_and_not_on_the_device(tiny):
    first, tiled, other = (
        watched(ops, tiny(), seed)[2]
        for ops, seed in ((open_backend("torch:cpu"), 1), (like_a_gpu(budget=1 << 19), 1), (like_a_gpu(), 2))
    )

    assert torch.allclose(first, tiled, atol=1e-4) and not torch.allclose(first, other, atol=0.01)


def test_products_that_share_an_input_are_given_one_object(tiny):
    _, seen, _ = watched(open_backend("torch:cpu"), tiny())

    q, k, v = (seen.products[ref][0] for ref in seen.products if ref.name[:-1] == "blk.0.attn_")

    assert q[0] is k[0] is v[0]


def test_autograd_holds_no_weights(tiny):
    saved = []

    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        watched(open_backend("torch:cpu"), tiny())

    assert saved and not {(64, 64), (192, 64), (64, 192), (320, 64), (64, 320)} & set(saved)


@pytest.mark.parametrize("variant", KINDS)
def test_both_passes_stay_on_the_device_and_need_no_float64(tiny, variant):
    ops = on_meta(has_bfloat16=True)

    with OneDevice():
        network, seen, by_logits = watched(ops, tiny(variant, tensor_type="Q8_0"))

    assert by_logits.is_meta and all(x.is_meta for tiles in seen.products.values() for x in tiles[0])
    assert len(ops.lookups) == 2 * len(seen.lookups) and network.steps
