import pickle

import gguf
import numpy as np
import pytest

import engine
from engine.architectures.sublayer import Tap
from engine.backend import Matrix
from engine.network import Variant
from surgery.anatomy.cuts import Cut
from surgery.plan.edits import Remove, Replace, pack_repair, parse_edits
from tests.support.tiny import TOKENS, VARIANTS


class Everything(Tap):
    def __init__(self):
        self.inputs, self.normed, self.results = {}, {}, {}

    def matrix(self, ref, x, routing):
        self.inputs[ref.name] = x

    def vector(self, ref, x):
        self.normed[ref.name] = x

    def sublayer(self, step, inputs, result):
        self.results[step.block, step.kind] = result


def run(network, tap):
    stream = network.forward(network.batch([TOKENS], len(TOKENS)), Variant(), {}, tap=tap)
    return network.head(network.ops, stream.x, tap=tap)


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name not in ("gemma3-62", "gemma4-e-full")])
def test_a_tap_sees_every_matrix_and_changes_nothing(tiny, variant):
    model, tap = engine.load(tiny(variant), "cpu"), Everything()
    tensors = model.network.file.tensors
    tables = {"position_embd", "per_layer_token_embd", *(["token_embd"] if "output.weight" in tensors else [])}

    np.testing.assert_array_equal(run(model.network, tap), model.logits(TOKENS))
    assert set(tap.inputs) == {name[:-7] for name, tensor in tensors.items() if len(tensor.shape) > 1} - tables


def test_a_tap_sees_what_the_matrix_multiplies(tiny):
    network, tap = engine.load(tiny(), "cpu").network, Everything()
    run(network, tap)
    down = network.file.data("blk.2.ffn_down.weight").view(np.float32).reshape(64, -1)

    np.testing.assert_allclose(tap.inputs["blk.2.ffn_down"] @ down.T, tap.results[2, "mlp"], atol=1e-5)


@pytest.mark.parametrize("variant", ["gemma4-moe", "gemma4-e", "gpt2", "qwen35", "nemotron_h", "deepseek2"])
def test_a_tap_sees_every_norm(tiny, variant):
    network, tap = engine.load(tiny(variant), "cpu").network, Everything()
    run(network, tap)

    norms = {name.removesuffix(".weight") for name in network.file.tensors if "norm" in name}
    assert norms <= set(tap.normed)
    assert "blk.0.attn_norm" in norms and tap.normed["blk.0.attn_norm"].shape == (len(TOKENS), 64)


@pytest.mark.parametrize(("variant", "name"), [("llama", "blk.1.ffn_norm"), ("qwen3", "blk.1.attn_q_norm")])
def test_a_swapped_norm_computes_what_a_file_with_it_does(tiny, variant, name):
    model = engine.load(tiny(variant), "cpu")
    before, steps = model.logits(TOKENS), model.network.steps
    index = next(index for index, step in enumerate(steps) if name in step.vectors)
    values = steps[index].vectors[name] * 3

    steps[index] = steps[index].swapped({name: values})

    written = engine.load(tiny(variant, tensors={f"{name}.weight": values}), "cpu")
    np.testing.assert_array_equal(model.logits(TOKENS), written.logits(TOKENS))
    assert not np.allclose(model.logits(TOKENS), before, atol=1e-3)


@pytest.mark.parametrize(("variant", "name"), [("llama", "blk.1.attn_k"), ("phi3", "blk.1.attn_qkv")])
def test_a_swapped_matrix_computes_what_a_file_with_it_does(tiny, variant, name):
    model = engine.load(tiny(variant), "cpu")
    before, steps = model.logits(TOKENS), model.network.steps
    index = next(index for index, step in enumerate(steps) if name in step.matrices)
    packed = gguf.quantize(steps[index].matrices[name].data.view(np.float32), gguf.GGMLQuantizationType.Q4_0)
    written = tiny(variant, tensors={f"{name}.weight": (packed, gguf.GGMLQuantizationType.Q4_0)})

    steps[index] = steps[index].swapped({name: Matrix("Q4_0", 64, packed)})

    np.testing.assert_array_equal(model.logits(TOKENS), engine.load(written, "cpu").logits(TOKENS))
    assert not np.allclose(model.logits(TOKENS), before, atol=1e-3)


def test_variants_share_an_edited_step_only_if_their_matrices_are_equal(tiny):
    step = next(step for step in engine.load(tiny(), "cpu").network.steps if (step.block, step.kind) == (1, "attn"))
    one, other = (Replace(Cut("attn", 1), pack_repair(1, scale * np.eye(64), 64)) for scale in (1, 2))
    first, twin, second = Variant([one]), pickle.loads(pickle.dumps(Variant([one, "mlp:3"]))), Variant([other])

    assert first.edited(step) is twin.edited(step) is not second.edited(step)
    assert Variant("block:1").edited(step) is None
    assert Variant("mlp:1").edited(step) is step


def test_cuts_as_users_spell_them_become_sorted_edits():
    edits = parse_edits(["mlp:3,attn:2", Remove(Cut("block", 0))], {2: None})

    assert edits == (Remove(Cut("block", 0)), Replace(Cut("attn", 2)), Remove(Cut("mlp", 3)))
    assert Remove(Cut("attn", 2)) != Replace(Cut("attn", 2))
