"""Ways in which real files differ from the tiny ones: each takes a blueprint and gives `tiny_model`'s edits."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValue, GGUFValueType

from testkit.blueprint import vocabulary_keys
from tests.support.tiny import VOCABULARY


def keys(**changes):
    """Two underscores stand for a dot. None drops a key, if the model has it."""
    changes = {name.replace("__", "."): value for name, value in changes.items()}
    return lambda plan: {
        "keys": {
            key: value for key, value in changes.items() if value is not None or plan.full_key(key) in plan.header()
        }
    }


def tensors(changes):
    return lambda plan: {"tensors": changes(plan) if callable(changes) else changes}


def both(*mutations):
    def mutate(plan):
        edits = [mutation(plan) for mutation in mutations]
        return {part: {k: v for edit in edits for k, v in edit.get(part, {}).items()} for part in ("keys", "tensors")}

    return mutate


def ramp(size):
    return np.linspace(0.4, 1.7, size)


def head(plan):
    return plan.keys.get("attention.key_length", plan.keys["embedding_length"] // 4)


def beside(suffix, *stems):
    """A scale or a bias for each matrix whose name holds one of these."""

    def added(plan):
        return {
            name.replace("weight", suffix): ramp(shape[0] if suffix == "bias" or len(shape) == 3 else 1)
            for name, shape in plan.shapes().items()
            if len(shape) > 1 and "_inp" not in name and any(stem in name for stem in stems)
        }

    return tensors(added)


def factors(*names):
    def added(plan):
        pairs = plan.keys.get("rope.dimension_count", head(plan)) // 2
        return {f"{name}.weight": np.geomspace(1 + n, 4 + 8 * n, pairs) for n, name in enumerate(names)}

    return tensors(added)


def retyped(name, kind):
    def zeros(plan):
        shape = gguf.quant_shape_to_byte_shape(plan.shapes()[name], kind)
        return {name: (np.zeros(shape, np.uint8), kind)}

    return tensors(zeros)


def fused(*parts):
    """Block 0 with one matrix for queries, keys and values, and these parts' biases left apart."""

    def edits(plan):
        shapes = {part: plan.shapes()[f"blk.0.attn_{part}.weight"] for part in "qkv"}
        rows = sum(shape[0] for shape in shapes.values())
        old = {name: None for name in plan.shapes() if name.startswith(tuple(f"blk.0.attn_{p}." for p in "qkv"))}
        matrix = np.random.default_rng(0).normal(0, 0.125, (rows, shapes["q"][1]))
        return old | {"blk.0.attn_qkv.weight": matrix} | {f"blk.0.attn_{p}.bias": ramp(shapes[p][0]) for p in parts}

    return tensors(edits)


def per_block(plan):
    names = ("attention.head_count", "attention.head_count_kv", "feed_forward_length")
    scalars = [name for name in names if isinstance(plan.keys.get(name), int)]
    return {"keys": {name: [plan.keys[name]] * plan.keys["block_count"] for name in scalars}}


def pattern(slides):
    return lambda plan: {
        "keys": {"attention.sliding_window_pattern": [slides(index) for index in range(plan.keys["block_count"])]}
    }


def one_more_token(plan):
    words = vocabulary_keys(VOCABULARY)
    extra = {"tokenizer.ggml.tokens": ["<image_soft_token>"], "tokenizer.ggml.token_type": [3]}
    return {"keys": {key: words[key] + more for key, more in extra.items()}}


LONG_AND_SHORT = factors("rope_factors_short", "rope_factors_long")
LONGROPE = both(LONG_AND_SHORT, keys(rope__scaling__type="longrope", rope__scaling__original_context_length=32))
YARN = keys(rope__scaling__type="yarn", rope__scaling__factor=4.0, rope__scaling__original_context_length=64)
VISION = tensors({"v.blk.0.attn_q.weight": np.ones((8, 8)), "mm.input_projection.weight": np.ones((8, 8))})

MUTATIONS = {
    "mixer scales": beside("scale", "ssm_in", "ssm_out", "attn_qkv", "attn_gate", "ssm_alpha", "in_proj"),
    "query biases": beside("bias", "attn_q."),
    "no convolution bias": tensors({"blk.0.ssm_conv1d.bias": None}),
    "a signed kernel": keys(ssm__conv_kernel=GGUFValue(4, GGUFValueType.INT32)),
    "no period": keys(full_attention_interval=None),
    "no sections": keys(rope__dimension_sections=None),
    "uneven sections": keys(rope__dimension_sections=[4, 0, 0, 0]),
    "KV heads by kind": keys(attention__head_count_kv=[0, 0, 0, 2]),
    "granite 4's keys": both(
        per_block,
        keys(ssm__conv_kernel=4, ssm__state_size=256, ssm__group_count=1, ssm__inner_size=128, ssm__time_step_rank=8),
        keys(expert_shared_feed_forward_length=192, rope__scaling__finetuned=True, vocab_size=VOCABULARY),
    ),
    "keys of other architectures": keys(
        attn_logit_softcapping=5.0, expert_weights_scale=2.5, attention__clamp_kqv=0.1, attention__max_alibi_bias=8.0
    ),
    "granite's keys": keys(attention__scale=0.7, embedding_scale=3.0, residual_scale=0.5, logit_scale=4.0),
    "gemma's keys": keys(final_logit_softcapping=2.0, rope__freq_base_swa=300.0),
    "gemma 4's keys": keys(attention__shared_kv_layers=1, embedding_length_per_layer_input=32),
    "an unused expert width": keys(expert_feed_forward_length=96),
    "no expert width": keys(expert_feed_forward_length=None),
    "no rotation": keys(rope__scaling__finetuned=False),
    "no rope base": keys(rope__freq_base=None, rope__freq_base_swa=None),
    "no softcap": keys(final_logit_softcapping=None),
    "no RMS epsilon": keys(attention__layer_norm_rms_epsilon=None),
    "no epsilon": keys(attention__layer_norm_rms_epsilon=None, attention__layer_norm_epsilon=None),
    "no context": keys(context_length=None),
    "no value length": keys(attention__value_length=None),
    "no per-layer width": keys(embedding_length_per_layer_input=None),
    "a whole rope base": keys(rope__freq_base=5000),
    "a signed context": keys(context_length=GGUFValue(256, GGUFValueType.INT32)),
    "a partial rotation": lambda plan: {"keys": {"rope.dimension_count": head(plan) * 3 // 4}},
    "a rotation of width over heads": keys(rope__dimension_count=16),
    "the old linear key": keys(rope__scale_linear=2.0),
    "no scaling": keys(rope__scaling__type="none", rope__scaling__factor=4.0),
    "an attention factor": keys(rope__scaling__attn_factor=1.3),
    "yarn": YARN,
    "yarn's own keys": both(
        YARN,
        keys(
            rope__scaling__yarn_attn_factor=0.8, rope__scaling__yarn_beta_fast=8.0, rope__scaling__yarn_ext_factor=0.5
        ),
    ),
    "yarn with no original": keys(rope__scaling__type="yarn", rope__scaling__factor=4.0),
    "yarn that shrinks": both(YARN, keys(rope__scaling__factor=0.5)),
    "rope factors": factors("rope_freqs"),
    "longrope": LONGROPE,
    "longrope within its original": both(LONGROPE, keys(rope__scaling__original_context_length=256)),
    "longrope with an original of 0": both(LONGROPE, keys(rope__scaling__original_context_length=0)),
    "longrope with no factors": keys(rope__scaling__type="longrope"),
    "longrope with one set": both(
        factors("rope_factors_long"), keys(rope__scaling__type="longrope", rope__scaling__original_context_length=32)
    ),
    "longrope unannounced": both(LONG_AND_SHORT, keys(rope__scaling__original_context_length=32)),
    "empty factors": tensors({"rope_factors_long.weight": np.ones(0), "rope_factors_short.weight": np.ones(0)}),
    "attention scales": beside("scale", "attn_"),
    "attention scales and biases": both(beside("scale", "attn_"), beside("bias", "attn_q", "attn_k", "attn_v")),
    "a scale of 0": both(beside("bias", "0.attn_v"), tensors({"blk.0.attn_v.scale": np.zeros(1)})),
    "MLP scales": beside("scale", "ffn_"),
    "input scales": beside("input_scale", "attn_", "ffn_down"),
    "cache scales": tensors({"blk.0.attn_k.k_scale": ramp(1), "blk.0.attn_v.v_scale": ramp(1)}),
    "an output scale": tensors({"output.scale": ramp(1)}),
    "an output bias": tensors({"output.bias": ramp(VOCABULARY)}),
    "attention output biases": beside("bias", "attn_output"),
    "MLP biases": beside("bias", "ffn_up.", "ffn_down."),
    "a norm's bias": tensors(lambda plan: {"blk.0.attn_q_norm.bias": ramp(head(plan))}),
    "a missing bias": tensors(lambda plan: dict.fromkeys({"blk.0.ffn_up.bias"} & plan.shapes().keys())),
    "fused attention": fused(),
    "fused attention with biases apart": fused(*"qkv"),
    "a classifier": both(
        keys(pooling_type=4, classifier__output_labels=["yes", "no"]), tensors({"cls.output.weight": np.ones((2, 64))})
    ),
    "a stray tensor": tensors({"blk.0.attn_sinks.weight": ramp(4)}),
    "a misshapen tensor": tensors({"blk.0.attn_norm.weight": ramp(32)}),
    "a half-precision norm": tensors({"output_norm.weight": ramp(64).astype(np.float16)}),
    "an I8 matrix": retyped("blk.0.attn_output.weight", GGMLQuantizationType.I8),
    "vision": VISION,
    "an array for the usual windows": pattern(lambda index: index % 6 != 5),
    "an array for other windows": pattern(lambda index: index % 2 == 0),
    "only sliding blocks": keys(attention__sliding_window_pattern=0),
    "one more token": one_more_token,
    "no merges": keys(tokenizer__ggml__merges=None),
    "no vocabulary": keys(tokenizer__ggml__model="no_vocab", vocab_size=VOCABULARY),
    "an unknown pre-tokenizer": keys(tokenizer__ggml__pre="whitespace"),
    "rotated weights": keys(prism__hadamard__version=1),
}
