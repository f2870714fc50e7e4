"""The families of `tiny_newer.py`, whole and edited, against llama.cpp."""

import numpy as np
import pytest

import engine
import surgery
from engine.architectures.sublayer import Tap
from engine.generation.model import Model
from engine.network import Network, Variant
from engine.reference.backend import ReferenceBackend
from surgery.anatomy import Anatomy
from surgery.anatomy.kv import KvCache
from surgery.model_file import ModelFile
from surgery.plan.edits import Requantise
from surgery.plan.requantising import requantisable
from surgery.provenance.runtimes import oldest_llama_cpp
from surgery.support.errors import SurgeryError
from testkit import llama_cpp
from tests.support.mutations import VISION, beside, both, keys, tensors
from tests.support.tiny import TOKENS, blueprint, tiny_model
from tests.support.tiny_newer import NEWER

TIGHT = 1e-4


def on_the_reference(path):
    return Model(Network(ModelFile.open(path), ReferenceBackend()), Variant())


def logits(path, without=()):
    return engine.load(path, "cpu", without).logits(TOKENS)


@pytest.mark.parametrize("variant", NEWER)
def test_prefill_and_decode_match_both_builds_of_llama_cpp(tiny, variant):
    model = engine.load(tiny(variant), "cpu")
    whole, session = model.logits(TOKENS), model.session(len(TOKENS))
    session.prefill(TOKENS[:5])
    stepwise = [session.prefill(TOKENS[5:12]), *(session.decode(token).copy() for token in TOKENS[12:])]

    assert model.network.assumptions == ()
    np.testing.assert_array_equal(stepwise[0], whole[11])
    np.testing.assert_allclose(on_the_reference(tiny(variant)).logits(TOKENS), whole, rtol=0, atol=TIGHT)
    for build in llama_cpp.BUILDS:
        np.testing.assert_allclose(whole, llama_cpp.logits(tiny(variant), TOKENS, build=build), rtol=0, atol=TIGHT)
        theirs = llama_cpp.logits(tiny(variant), TOKENS, build=build, prefill=12)
        np.testing.assert_allclose(stepwise, theirs[11:], rtol=0, atol=TIGHT)


@pytest.mark.parametrize("variant", ["gpt-oss", "deepseek2", "deepseek2-old", "mistral3"])
def test_a_sequence_keeps_its_bits_beside_others(tiny, variant):
    network = engine.load(tiny(variant), "cpu").network
    alone, among = (
        network.forward(network.batch(texts, 64), Variant(), {}).x for texts in ([TOKENS], [[7] * 5, TOKENS])
    )

    np.testing.assert_array_equal(among[5:], alone)


@pytest.mark.parametrize(
    ("variant", "cuts"),
    [
        *((variant, "attn:0,mlp:2,block:3") for variant in ("gpt-oss", "deepseek2", "glm4moe-qk", "smollm3")),
        *((variant, "mlp:0,attn:1") for variant in ("deepseek2-old", "glm4moe", "mistral3", "mistral4")),
        *((variant, "attn:0,mlp:2,block:3") for variant in ("qwen3vl", "qwen3vlmoe", "minimax-m2")),
    ],
)
def test_every_form_is_the_masked_model_bit_for_bit(tiny, tmp_path, variant, cuts):
    masked = logits(tiny(variant), cuts)

    for form in ("declared", "zeroed", "stock"):
        child = surgery.remove(tiny(variant), cuts, tmp_path / f"{form}.gguf", form=form).path
        np.testing.assert_array_equal(logits(child), masked, err_msg=form)
    assert np.abs(masked - logits(tiny(variant))).max() > 0.1


@pytest.mark.parametrize("variant", ["gpt-oss", "deepseek2"])
def test_a_repair_leaves_the_mlp_its_norm(tiny, tmp_path, variant):
    child = surgery.remove(tiny(variant), "attn:1", tmp_path / "child.gguf", repairs={1: np.zeros((64, 64))})

    np.testing.assert_array_equal(logits(child.path), logits(tiny(variant), "attn:1"))


@pytest.mark.parametrize(
    ("variant", "gone"),
    [
        ("gpt-oss", (1, 6)),
        ("deepseek2", (1, 6, 8)),
        ("deepseek2-lite", (0, 5)),
        ("glm4moe", (2, 3)),
        ("mistral4", (1, 4)),
        ("lfm2moe", (2,)),
        ("minimax-m2", (0, 5)),
    ],
)
def test_sliced_experts_are_barred_ones_bit_for_bit(tiny, tmp_path, variant, gone):
    blocks = Anatomy.of(ModelFile.open(tiny(variant))).expert_blocks
    cuts = [f"expert:{block.index}.{expert}" for block in blocks for expert in gone]
    barred, child = logits(tiny(variant), cuts), surgery.remove(tiny(variant), cuts, tmp_path / "child.gguf").path

    np.testing.assert_array_equal(logits(child), barred)
    np.testing.assert_allclose(llama_cpp.logits(child, TOKENS), barred, rtol=0, atol=TIGHT)
    assert np.abs(barred - logits(tiny(variant))).max() > 0.1


@pytest.mark.parametrize(
    ("variant", "build"), [("glm4moe-mtp", 9222), ("deepseek2-mtp", 11549), ("mistral4-mtp", 11549)]
)
def test_a_prediction_head_changes_no_logit_and_follows_a_cut(tiny, tmp_path, variant, build):
    masked = logits(tiny(variant), "block:0")
    kept, dropped = (
        surgery.remove(tiny(variant), cuts, tmp_path / f"{cuts[-1]}.gguf", form="stock")
        for cuts in ("block:0", "block:0,block:4")
    )

    np.testing.assert_array_equal(logits(tiny(variant)), logits(tiny(variant.removesuffix("-mtp"))))
    for child, oldest in ((kept, build), (dropped, 9222)):
        assert child.record["llama_cpp_build"] == oldest
        np.testing.assert_array_equal(logits(child.path), masked)
        np.testing.assert_allclose(llama_cpp.logits(child.path, TOKENS, build=oldest), masked, rtol=0, atol=TIGHT)


def test_a_routing_group_must_keep_two_experts_even_in_memory(tiny):
    with pytest.raises(SurgeryError, match="routing group 1 of block 2 would keep 1 of its 4"):
        engine.load(tiny("deepseek2"), "cpu", "expert:2.4,expert:2.5,expert:2.7")


@pytest.mark.parametrize("variant", ["gpt-oss", "deepseek2", "deepseek2-old"])
def test_every_matrix_is_seen_by_a_tap_and_can_be_requantised(tiny, tmp_path, variant):
    model, seen = engine.load(tiny(variant), "cpu"), set()
    network, names = model.network, {tensor.name for tensor in requantisable(model.network.anatomy)}

    class Names(Tap):
        def matrix(self, ref, x, routing):
            seen.add(f"{ref.name}.weight")

    network.forward(network.batch([TOKENS], 64), Variant(), {}, tap=Names())
    values = {
        name: network.file.data(name).view(np.float32).reshape(network.file.tensors[name].shape) for name in names
    }
    edits = [Requantise(name, "F16", weights.astype(np.float16).view(np.uint8)) for name, weights in values.items()]
    child = surgery.remove(tiny(variant), edits, tmp_path / "child.gguf").path

    assert names - seen == {"token_embd.weight", "output.weight"}
    np.testing.assert_array_equal(logits(child), Model(network, Variant(edits)).logits(TOKENS))


@pytest.mark.parametrize("variant", ["gpt-oss", "deepseek2-lite", "deepseek2-old"])
def test_a_quantised_cache_is_llama_cpps(tiny, variant):
    path = tiny(variant, width=256, blocks=2)
    network = engine.load(path, "cpu").network
    exact, ours = (Model(network, Variant(kv_type=kv_type)).logits(TOKENS) for kv_type in ("f32", "q4_0"))
    session = Model(network, Variant()).session(len(TOKENS), "q4_0")
    session.prefill(TOKENS[:20])

    assert (
        np.median(np.abs(ours - llama_cpp.logits(path, TOKENS, kv_type="q4_0"))) < np.median(np.abs(ours - exact)) / 4
    )
    np.testing.assert_array_equal(session.prefill(TOKENS[20:]), ours[-1])
    assert KvCache(256, "full", "q4_0").size(network.anatomy.blocks) == llama_cpp.kv_bytes(path, 256, "q4_0")
    if variant != "deepseek2-old":  # whose values we pad to the size of its keys
        assert session.kv_bytes == KvCache(len(TOKENS), "window", "q4_0").size(network.anatomy.blocks)


def fused_experts(plan):
    gates = {name: shape for name, shape in plan.shapes().items() if "ffn_gate_exps" in name}
    rng = np.random.default_rng(0)
    fused = {name.replace("gate", "gate_up"): rng.normal(0, 0.125, (n, 2 * f, d)) for name, (n, f, d) in gates.items()}
    return {"tensors": dict.fromkeys([*gates, *(name.replace("gate", "up") for name in gates)]) | fused}


def without(name):
    return tensors(lambda plan: {full: None for full in plan.shapes() if full.endswith(name)})


OLLAMAS_MISTRAL = both(
    VISION,
    keys(rope__scaling__yarn_beta_fast=None, rope__scaling__beta_fast=1.5, rope__scaling__mscale=1.0),
    keys(rope__scaling__yarn_beta_slow=None, rope__scaling__beta_slow=0.2, spatial_merge_size=2),
    keys(rope__scaling__yarn_log_multiplier=None, rope__scaling__mscale_all_dim=0.8),
    keys(attention__temperature_scale=None, rope__scaling_beta=0.3),
)
# The variant, the change, and whether the engine and llama.cpp then run it.
HEADERS = {
    "a base for sliding blocks": ("gpt-oss", keys(rope__freq_base_swa=300.0), True, True),
    "a period of three": ("gpt-oss", keys(attention__sliding_window_pattern=3), True, True),
    "yarn that shrinks": ("gpt-oss", keys(rope__scaling__factor=0.5), True, True),
    "no window": ("gpt-oss", keys(attention__sliding_window=None), False, False),
    "no sinks": ("gpt-oss", without("attn_sinks.weight"), False, False),
    "no expert biases": ("gpt-oss", without("up_exps.bias"), False, False),
    "no router bias": ("gpt-oss", without("ffn_gate_inp.bias"), True, False),
    "a second MLP norm": ("gpt-oss", tensors({"blk.0.ffn_norm.weight": np.ones(64)}), False, False),
    "a temperature": ("deepseek2", keys(attention__temperature_scale=0.3, attention__temperature_length=9), True, True),
    "a temperature with no length": ("deepseek2", keys(attention__temperature_scale=0.3), False, False),
    "no log multiplier": ("deepseek2", keys(rope__scaling__yarn_log_multiplier=None), True, True),
    "linear scaling": ("deepseek2", keys(rope__scaling__type="linear", rope__scaling__attn_factor=1.1), True, True),
    "biased softmax": ("deepseek2", keys(expert_gating_func=None), True, True),
    "unnormalised sigmoid": ("deepseek2", keys(expert_weights_norm=False), True, True),
    "an unknown gating": ("deepseek2", keys(expert_gating_func=9), False, False),
    "unequal groups": ("deepseek2", keys(expert_group_count=5), False, False),
    "all groups in use": ("deepseek2", keys(expert_group_used_count=3), True, False),
    "fused experts": ("deepseek2", fused_experts, True, True),
    "a latent's scales": ("deepseek2", beside("scale", "attn_q_a."), True, False),
    "no query rank": ("deepseek2-lite", keys(attention__q_lora_rank=None), True, False),
    "a cache of the wrong size": ("deepseek2-lite", keys(attention__key_length=96), False, False),
    "both expansions": ("deepseek2-lite", tensors({"blk.0.attn_kv_b.weight": np.ones((320, 96))}), False, False),
    "mistral 4's fused experts": ("mistral4", fused_experts, True, True),
    "another multiplier in mistral 4": ("mistral4", keys(rope__scaling__yarn_log_multiplier=0.07), True, True),
    "no multiplier in mistral 4": ("mistral4", keys(rope__scaling__yarn_log_multiplier=None), True, True),
    "softmax": ("glm4moe", keys(expert_gating_func=1), True, True),
    "one group": ("glm4moe", keys(expert_group_count=1, expert_group_used_count=1), True, True),
    "no selection bias": ("glm4moe", without("exp_probs_b.bias"), False, False),
    "softmax in lfm2moe": ("lfm2moe", keys(expert_gating_func=1), True, True),
    "no gating in lfm2moe": ("lfm2moe", keys(expert_gating_func=None), True, False),
    "no selection bias in lfm2moe": ("lfm2moe", without("exp_probs_b.bias"), False, False),
    "no expert width in lfm2moe": ("lfm2moe", keys(expert_feed_forward_length=None), True, False),
    "a weight scale in lfm2moe": ("lfm2moe", keys(expert_weights_scale=2.0, expert_weights_norm=False), True, True),
    "expert scales in lfm2moe": ("lfm2moe", beside("scale", "ffn_"), True, False),
    "groups in llama": ("llama-experts", keys(expert_group_count=2, expert_group_used_count=1), True, True),
    "sinks in llama": ("smollm3", tensors({"blk.0.attn_sinks.weight": np.ones(4)}), False, False),
    "an MLP bias": ("smollm3", beside("bias", "ffn_up"), True, False),
    "MLP scales": ("mistral3", beside("scale", "ffn_"), True, False),
    **{
        f"attention scales in {variant}": (variant, beside("scale", "attn_"), True, True)
        for variant in ("gpt-oss", "glm4moe", "smollm3", "mistral3")
    },
    "a latent's output scale": ("deepseek2", beside("scale", "attn_output"), True, True),
    "no sections": ("qwen3vl", keys(rope__dimension_sections=None), True, False),
    "uneven sections": ("qwen3vl", keys(rope__dimension_sections=[12, 2, 2, 0]), True, True),
    "MLP scales in qwen3vl": ("qwen3vl", beside("scale", "ffn_"), True, False),
    "MLP scales in qwen3vlmoe": ("qwen3vlmoe", beside("scale", "ffn_"), True, False),
    "MLP scales in minimax-m2": ("minimax-m2", beside("scale", "ffn_"), True, False),
    "softmax in minimax-m2": ("minimax-m2", keys(expert_gating_func=1), True, True),
    "no gating in minimax-m2": ("minimax-m2", keys(expert_gating_func=None), True, False),
    "no yarn": ("mistral3", keys(rope__scaling__type="none"), True, True),
    "an audio model's norm": ("mistral3", tensors({"blk.0.ffn_norm_ada_up.weight": np.ones((64, 4))}), False, False),
    "ollama's spellings": ("mistral3", OLLAMAS_MISTRAL, True, False),
}


@pytest.mark.parametrize(("variant", "mutation", "runs", "runs_there"), HEADERS.values(), ids=HEADERS)
def test_what_is_said_of_a_header_is_true(tmp_path, variant, mutation, runs, runs_there):
    path = tiny_model(tmp_path / "model.gguf", variant, **mutation(blueprint(variant)))
    try:
        ours, said = on_the_reference(path).logits(TOKENS), oldest_llama_cpp(Anatomy.survey(ModelFile.open(path)))
    except SurgeryError:
        ours = said = None
    try:
        theirs = llama_cpp.logits(path, TOKENS)
    except llama_cpp.LlamaCppError:
        theirs = None

    assert (ours is not None, said == 9222) == (runs, runs_there)
    assert runs_there == (theirs is not None and (ours is None or np.abs(ours - theirs).max() < TIGHT))


def test_ollamas_spellings_of_mistral_are_read(tiny):
    model = on_the_reference(tiny("mistral3", **OLLAMAS_MISTRAL(blueprint("mistral3"))))

    np.testing.assert_array_equal(model.logits(TOKENS), on_the_reference(tiny("mistral3")).logits(TOKENS))
    assert [sentence.endswith("as in Ollama.") for sentence in model.network.assumptions] == [True] * 4


@pytest.mark.parametrize(
    ("variant", "changes", "words"),
    [
        ("gpt-oss", {"rope.scaling.yarn_truncate": False}, "yarn_truncate to False, which is ignored"),
        ("deepseek2", {"expert_gating_func": None}, "expert_gating_func, so softmax"),
        ("deepseek2", {"rope.scaling.yarn_log_multiplier": None}, "differs from `transformers`"),
        ("mistral4", {"rope.scaling.yarn_log_multiplier": 0.07}, "differs from `transformers`"),
    ],
)
def test_a_guess_is_told(tiny, variant, changes, words):
    (assumption,) = on_the_reference(tiny(variant, keys=changes)).network.assumptions

    assert words in assumption


def test_an_experts_scale_comes_before_its_bias_and_its_clamp(tiny):
    scales, plain = beside("scale", "exps.weight")(blueprint("gpt-oss"))["tensors"], ModelFile.open(tiny("gpt-oss"))
    folded = {}
    for name, scale in scales.items():
        weight = name.replace("scale", "weight")
        folded[weight] = plain.data(weight).view(np.float32).reshape(plain.tensors[weight].shape) * scale[:, None, None]

    np.testing.assert_allclose(
        *(logits(tiny("gpt-oss", tensors=each)) for each in (scales, folded)), rtol=0, atol=TIGHT
    )
