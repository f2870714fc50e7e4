"""Caches of each type: a pass without one sees what generation stores, and both are what llama.cpp has."""

import pickle

import numpy as np
import pytest

import engine
from engine.generation.model import Model
from engine.network import Variant
from surgery.anatomy.kv import KV_TYPES, KvCache
from surgery.support.errors import SurgeryError
from testkit import llama_cpp
from tests.support.tiny import TOKENS

QUANTISED = ("q8_0", "q4_0")


def scored(model, kv_type):
    """The logits of a pass without a cache, as in a sweep."""
    return Model(model.network, Variant(model.variant.edits, kv_type=kv_type)).logits(TOKENS)


def size_of(difference):
    return np.sqrt(np.mean(np.square(difference)))


def test_equal_variants_share_their_steps_and_leave_the_others_alone(tiny):
    network = engine.load(tiny("deci"), "cpu").network
    variant = Variant("mlp:4", kv_type="q8_0")
    same, other = pickle.loads(pickle.dumps(Variant(kv_type="q8_0"))), Variant(kv_type="q4_0")
    attentions = [step for step in network.steps if step.kv is not None]

    assert [step for step in network.steps if same.alters(step)] == attentions
    assert all(variant.edited(step) is same.edited(step) is not other.edited(step) for step in attentions)


@pytest.mark.parametrize("kv_type", KV_TYPES[1:])
@pytest.mark.parametrize("without", ["", "attn:5"], ids=["whole", "cut_donor"])
def test_generation_computes_what_a_sweep_scores(tiny, kv_type, without):
    """With sliding blocks and shared keys. Decoding sums in another order, which now and then flips a rounding."""
    model = engine.load(tiny("gemma4-e", width=256), "cpu", without=without or ())
    expected, session = scored(model, kv_type), model.session(len(TOKENS), kv_type)

    for start, stop in ((0, 1), (1, 20), (20, 23), (23, 40)):
        np.testing.assert_array_equal(session.prefill(TOKENS[start:stop]), expected[stop - 1])
    decoded = np.array([session.decode(token).copy() for token in TOKENS[40:]])

    damage = size_of((expected - model.logits(TOKENS))[40:])
    assert damage > 1e-4
    assert min(map(size_of, decoded - expected[40:])) < damage / 5
    assert size_of(decoded - expected[40:]) < damage
    assert session.kv_bytes == KvCache(len(TOKENS), "window", kv_type).size(model.network.anatomy.blocks)


@pytest.mark.parametrize("kv_type", KV_TYPES)
def test_the_bytes_are_llama_cpps(tiny, kv_type):
    path = tiny("gemma4-e", width=256)
    blocks = engine.load(path, "cpu").network.anatomy.blocks

    assert KvCache(512, type=kv_type).size(blocks) == llama_cpp.kv_bytes(path, 512, kv_type)


@pytest.mark.parametrize("kv_type", QUANTISED)
@pytest.mark.parametrize("head_size", [32, 64, 96, 128, 192])
def test_the_damage_is_llama_cpps(tiny, kv_type, head_size):
    """Logit by logit: another rotation would do as much damage, but not the same."""
    model = engine.load(tiny("qwen3", width=2 * head_size, blocks=1), "cpu")
    assert model.network.anatomy.blocks[0].head_size == head_size
    exact, ours = model.logits(TOKENS), scored(model, kv_type)
    theirs = llama_cpp.logits(model.network.file.path, TOKENS, kv_type=kv_type)

    assert size_of(ours - theirs) < 0.15 * size_of(theirs - exact)


@pytest.mark.parametrize("width", [128, 256])
def test_heads_of_two_sizes_are_turned_as_in_llama_cpp(tiny, width):
    """Heads of 32 and 64, of which none is turned, and of 64 and 128."""
    model = engine.load(tiny("gemma4", width=width, blocks=3), "cpu")
    theirs = llama_cpp.logits(model.network.file.path, TOKENS, kv_type="q4_0")

    assert size_of(scored(model, "q4_0") - theirs) < 0.4 * size_of(model.logits(TOKENS) - theirs)


def test_a_type_that_cannot_hold_the_heads_is_refused_as_by_llama_cpp(tiny):
    model = engine.load(tiny("llama"), "cpu")

    with pytest.raises(SurgeryError, match="groups of 32 values, and the heads of block 0 have 16"):
        model.session(8, "q4_0")
    with pytest.raises(SurgeryError, match="'q5_0' is not a type of KV cache"):
        Variant(kv_type="q5_0")
    with pytest.raises(llama_cpp.LlamaCppError, match="does not divide"):
        llama_cpp.logits(tiny("llama"), TOKENS, kv_type="q4_0")
