"""Files as converters really write them: what is said of each runtime is true, and our logits are llama.cpp's."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType

import engine
import surgery
from engine.architectures import MATHEMATICS
from engine.generation.model import Model
from engine.network import Network, Variant
from engine.reference.backend import ReferenceBackend
from engine.tensor_types import DECODERS
from engine.tokenizer import Tokenizer, algorithms, pretokenizers
from surgery.anatomy import Anatomy
from surgery.anatomy.families import FAMILIES
from surgery.loading import limits, vocabulary
from surgery.loading import llama_cpp as llama_cpp_rules
from surgery.model_file import ModelFile
from surgery.provenance.runtimes import oldest_llama_cpp, runtimes
from surgery.support.errors import SurgeryError
from testkit import llama_cpp
from tests.support.mutations import LONGROPE, MUTATIONS, VISION, beside, both, keys, one_more_token, retyped
from tests.support.tiny import TOKENS, blueprint, tiny_model, tolerance

# By mutation, the variants on which llama.cpp runs it, and after a bar those on which it does not.
CASES = {
    "mixer scales": "qwen35 nemotron_h granitehybrid | qwen3next lfm2",
    "query biases": "qwen35 lfm2 |",
    "no convolution bias": "| nemotron_h",
    "a signed kernel": "| qwen35",
    "no period": "qwen35moe |",
    "no sections": "| qwen35",
    "uneven sections": "qwen3next | qwen35",
    "KV heads by kind": "| qwen35",
    "granite 4's keys": "granite llama |",
    "keys of other architectures": "llama-experts qwen3moe gemma3 |",
    "granite's keys": "llama deci apertus |",
    "gemma's keys": "qwen2 gemma3 |",
    "gemma 4's keys": "llama gemma3 |",
    "an unused expert width": "llama-experts granitemoe | qwen3moe",
    "no expert width": "| qwen3moe gemma4-moe",
    "no rotation": "llama granite granitemoe |",
    "no rope base": "llama gemma3 gemma4 |",
    "no softcap": "gemma4 |",
    "no RMS epsilon": "nemotron_h_moe | lfm2",
    "no epsilon": "| llama gemma3 gpt2",
    "no context": "| llama",
    "no value length": "| qwen3 gemma4",
    "no per-layer width": "| gemma4",
    "a whole rope base": "| llama gpt2",
    "a signed context": "| llama",
    "a partial rotation": "gemma3 gemma4 lfm2 granitehybrid-bamba | llama",
    "a rotation of width over heads": "| qwen3",
    "the old linear key": "llama |",
    "no scaling": "llama |",
    "an attention factor": "llama gemma3 |",
    "yarn's own keys": "llama qwen3 gemma3 gemma4 |",
    "yarn with no original": "qwen2 |",
    "yarn that shrinks": "llama |",
    "rope factors": "apertus granite | qwen2 phi3 gpt2",
    "longrope": "llama deci granite granitemoe apertus phi3 | qwen3",
    "longrope within its original": "llama |",
    "longrope with an original of 0": "phi3 |",
    "longrope with no factors": "llama |",
    "longrope with one set": "llama |",
    "longrope unannounced": "phi3 | llama",
    "empty factors": "| phi3",
    "attention scales": "phi3 gemma4-e gpt2 | deci",
    "attention scales and biases": "qwen2 llama |",
    "a scale of 0": "llama |",
    "MLP scales": "llama llama-experts qwen3 qwen3moe gemma4 | qwen2 granitemoe-shared gemma4-moe",
    "input scales": "llama qwen3moe |",
    "cache scales": "| llama",
    "an output scale": "| llama qwen3",
    "an output bias": "qwen2 | llama gpt2",
    "attention output biases": "deci apertus | qwen3",
    "MLP biases": "granite | phi3",
    "a norm's bias": "apertus | qwen3",
    "a missing bias": "| gpt2",
    "fused attention": "qwen2 | gemma4",
    "fused attention with biases apart": "| qwen2",
    "a classifier": "qwen3 | llama",
    "a stray tensor": "| llama",
    "a misshapen tensor": "| llama",
    "a half-precision norm": "| llama",
    "an I8 matrix": "| llama",
    "vision": "| gemma3 gemma4",
    "an array for the usual windows": "gemma3 |",
    "an array for other windows": "gemma3 |",
    "only sliding blocks": "| gemma3",
    "one more token": "| gemma3",
    "no merges": "| llama",
    "rotated weights": "| llama",
}


@pytest.fixture
def mutated(tmp_path):
    def write(variant, mutation, name="model"):
        mutation = MUTATIONS[mutation] if isinstance(mutation, str) else mutation
        return tiny_model(tmp_path / f"{name}.gguf", variant, **mutation(blueprint(variant)))

    return write


def load(path):
    return Model(Network(ModelFile.open(path), ReferenceBackend()), Variant())


def said(path):
    return {runtime["name"]: runtime["loads"] for runtime in runtimes(Anatomy.survey(ModelFile.open(path)))}


def our_logits(path):
    """None unless the engine runs the file on text."""
    try:
        Tokenizer.of(ModelFile.open(path))
        return load(path).logits(TOKENS)
    except SurgeryError:
        return None


@pytest.mark.parametrize(
    ("mutation", "variant", "runs"),
    [
        (mutation, variant, runs)
        for mutation, variants in CASES.items()
        for runs, names in zip((True, False), variants.split("|"), strict=True)
        for variant in names.split()
    ],
)
def test_what_is_said_is_true(mutated, mutation, variant, runs):
    path = mutated(variant, mutation)
    ours, verdicts = our_logits(path), said(path)

    assert verdicts["gguf-engine"] == ("no" if ours is None else "yes")
    assert verdicts["llama.cpp"] == ("yes" if runs else "no")
    try:
        theirs = llama_cpp.logits(path, TOKENS, build=oldest_llama_cpp(Anatomy.survey(ModelFile.open(path))) or 9222)
    except llama_cpp.LlamaCppError:
        assert not runs
    else:
        assert runs == (ours is not None and np.abs(ours - theirs).max() < tolerance(variant))


def test_the_tables_that_surgery_cannot_import():
    assert DECODERS.keys() == limits.TENSOR_TYPES
    assert MATHEMATICS.keys() == {family.mathematics for family in FAMILIES.values()}
    assert algorithms.ALGORITHMS.keys() == set(vocabulary.KINDS)
    assert {*pretokenizers.PRE_TOKENIZERS, *vocabulary.CHARACTER_LEVEL} == set(vocabulary.PRE_TOKENIZERS)


@pytest.mark.parametrize("mutation", ["no vocabulary", "an unknown pre-tokenizer"])
def test_a_file_that_takes_no_text_does_not_count_as_loading(mutated, mutation):
    path = mutated("llama", mutation)

    assert our_logits(path) is None
    assert said(path)["gguf-engine"] == "no"


@pytest.mark.parametrize(
    ("pre", "answer", "reason"),
    [("kimi-k2", "yes", ""), ("glm5", "yes", "from build 11549"), ("flint", "untested", "newer than build 11549")],
)
def test_a_pre_tokenizer_may_call_for_a_later_llama_cpp(tiny, pre, answer, reason):
    path = tiny("llama", keys={"tokenizer.ggml.pre": pre})
    verdict = llama_cpp_rules.judge(Anatomy.survey(ModelFile.open(path)))

    assert said(path)["gguf-engine"] == "yes"
    assert said(path)["llama.cpp"] == answer
    assert reason in verdict.note
    assert Tokenizer.of(ModelFile.open(path)).encode("a")


def test_a_type_that_only_llama_cpp_has(tmp_path):
    edits = retyped("blk.0.ffn_up.weight", GGMLQuantizationType.Q1_0)(blueprint("llama", 128))
    path = tiny_model(tmp_path / "q1.gguf", width=128, **edits)
    child = surgery.remove(path, "block:2", tmp_path / "child.gguf", form="stock")

    assert our_logits(path) is None
    assert [runtime["loads"] for runtime in child.record["runtimes"][:3]] == ["no", "yes", "no"]
    assert np.isfinite(llama_cpp.logits(child.path, TOKENS)).all()


@pytest.mark.parametrize("variant", ["qwen2", "phi3", "granitemoe-shared", "gemma4-moe", "apertus"])
def test_a_scale_is_its_matrix_multiplied(mutated, tiny, variant):
    """Build 9222 ignores or refuses these, so the scales are folded into a twin's weights."""
    plain = ModelFile.open(tiny(variant))
    scales = beside("scale", "ffn_", "attn_", *["output."] * ("output.weight" in plain.tensors))(blueprint(variant))
    folded = {}
    for name, scale in scales["tensors"].items():
        weight = name.replace("scale", "weight")
        values = plain.data(weight).view(np.float32).reshape(plain.tensors[weight].shape)
        folded[weight] = values * scale.reshape(-1, *[1] * (values.ndim - 1))
        folded |= {name: np.ones(len(scale))} if name in plain.tensors else {}
    path = mutated(variant, lambda plan: scales)
    expected = load(mutated(variant, lambda plan: {"tensors": folded}, "folded")).logits(TOKENS)

    np.testing.assert_allclose(load(path).logits(TOKENS), expected, atol=2e-4)
    on_the_cpu = engine.load(path, "cpu")
    np.testing.assert_allclose(on_the_cpu.logits(TOKENS), expected, atol=2e-4)
    session = on_the_cpu.session(8)
    session.prefill(TOKENS[:4])
    np.testing.assert_allclose([session.decode(token).copy() for token in TOKENS[4:8]], expected[4:8], atol=1e-3)


OLLAMAS_GEMMA3 = both(
    VISION,
    one_more_token,
    keys(context_length=131072, attention__layer_norm_rms_epsilon=None, mm__tokens_per_image=256),
    keys(rope__freq_base=None, rope__scaling__type=None, rope__scaling__factor=None),
)


def renamed_expert_scales(plan):
    names = [name for name in plan.shapes() if name.endswith("down_exps.scale")]
    theirs = {name.replace("down_exps.scale", "gate_inp.per_expert_scale"): np.linspace(0.4, 1.7, 4) for name in names}
    return {"tensors": dict.fromkeys(names) | theirs | {"model.vision_tower.std_bias": np.ones(4)}}


@pytest.mark.parametrize(
    ("variant", "ollamas", "usual", "in_ollama"),
    [
        ("gemma3", OLLAMAS_GEMMA3, keys(attention__layer_norm_rms_epsilon=1e-6), "untested"),
        (
            "gemma3",
            keys(rope__freq_base=None, rope__global__freq_base=7e4, rope__local__freq_base=300.0),
            keys(rope__freq_base=7e4, rope__freq_base_swa=300.0),
            "untested",
        ),
        ("gemma4-moe", renamed_expert_scales, beside("scale", "down_exps"), "untested"),
        ("qwen3", keys(rope__dimension_count=16, rope__mrope_section=[2, 2]), keys(), "no"),
        ("llama-linear", keys(rope__scaling__factor=[4.0], attention__head_dim=16), keys(), "no"),
        ("phi3", both(MUTATIONS["empty factors"], keys(attention__sliding_window=0)), keys(), "no"),
    ],
)
def test_ollamas_spellings(mutated, variant, ollamas, usual, in_ollama):
    path = mutated(variant, ollamas)

    np.testing.assert_allclose(
        load(path).logits(TOKENS), load(mutated(variant, usual, "usual")).logits(TOKENS), 0, 1e-5
    )
    assert [said(path)[name] for name in ("gguf-engine", "llama.cpp", "Ollama 0.30 and later")] == [
        "yes",
        "no",
        in_ollama,
    ]


@pytest.mark.parametrize(
    ("variant", "mutation", "words"),
    [
        ("llama", "no rope base", ["llama.rope.freq_base, so 10,000"]),
        ("gemma4", "no rope base", ["rope.freq_base_swa, so 10,000", "rope.freq_base, so 10,000"]),
        ("gemma4", "no softcap", ["final_logit_softcapping, so 30"]),
        ("gemma3", OLLAMAS_GEMMA3, ["epsilon, so 1e-06", "base, so 1,000,000", "factor, so 8", "321 tokens"]),
        ("gemma3", keys(context_length=131072, rope__scaling__factor=None), ["models of its context use 8"]),
        ("gemma3", "an array for other windows", ["ignores an array"]),
        ("gemma3", keys(rope__scaling__type="yarn", rope__scaling__factor=0.5), ["so 256", "factor under 1"]),
        ("qwen2", "yarn with no original", ["original_context_length, so 256"]),
        ("qwen2", "MLP scales", ["build 9222 ignores blk.0.ffn_"]),
        ("qwen3", "a classifier", ["embedding or ranking"]),
        ("qwen3", "a rotation of width over heads", ["all 32 values"]),
        ("llama", "yarn's own keys", ["yarn_attn_factor to 0.8", "yarn_beta_fast to 8", "yarn_ext_factor to 0.5"]),
        ("llama", "longrope", ["attn_factor"]),
        ("llama", "longrope with no factors", ["lacks rope_factors_short and rope_factors_long"]),
        ("llama", keys(house_style=1), ["llama.house_style to 1"]),
        ("apertus", "a norm's bias", ["attn_q_norm.bias"]),
        ("granite", "granite 4's keys", []),
        ("gemma3", keys(), []),
        ("gemma4-e", keys(), []),
        ("phi3-longrope", keys(), []),
        ("llama-yarn", keys(rope__scaling__yarn_beta_fast=32.0, rope__scaling__yarn_attn_factor=1.13863), []),
    ],
)
def test_assumptions(mutated, variant, mutation, words):
    assumptions = load(mutated(variant, mutation)).network.assumptions

    assert len(assumptions) == len(words), assumptions
    for sentence, expected in zip(assumptions, words, strict=True):
        assert sentence.startswith("model.gguf ")
        assert expected in sentence


@pytest.mark.parametrize("cuts", ["attn:0,mlp:2", "block:1,attn:3"])
@pytest.mark.parametrize(
    ("variant", "mutation"),
    [
        ("llama", both(LONGROPE, MUTATIONS["granite's keys"], MUTATIONS["gemma 4's keys"])),
        ("llama", both(MUTATIONS["MLP scales"], MUTATIONS["attention scales and biases"])),
        ("granite", both(LONGROPE, MUTATIONS["granite 4's keys"])),
        ("qwen3moe", both(MUTATIONS["MLP scales"], MUTATIONS["input scales"])),
        ("gemma3", MUTATIONS["an array for the usual windows"]),
        ("gemma4", both(MUTATIONS["MLP scales"], MUTATIONS["attention scales"])),
    ],
)
def test_cuts_of_such_files_stay_right_in_every_form(mutated, tmp_path, variant, mutation, cuts):
    parent = mutated(variant, mutation)
    masked = Model(load(parent).network, Variant(cuts)).logits(TOKENS)

    for form in ("declared", "zeroed", "stock"):
        child = surgery.remove(parent, cuts, tmp_path / f"{form}.gguf", form=form).path
        np.testing.assert_array_equal(load(child).logits(TOKENS), masked)
    assert said(child)["llama.cpp"] == "yes"
    np.testing.assert_allclose(llama_cpp.logits(child, TOKENS), masked, atol=tolerance(variant))
