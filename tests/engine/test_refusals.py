"""What the engine does not apply, it refuses by name."""

import gguf
import numpy as np
import pytest

import engine
from surgery.support.errors import SurgeryError
from tests.support.tiny import TOKENS

ONES = np.ones(64, np.float32)


@pytest.mark.parametrize(
    ("variant", "changes", "cause"),
    [
        ("llama", {"keys": {"general.architecture": "mamba"}}, "its architecture, mamba, is not supported"),
        ("llama", {"keys": {"attention.causal": False}}, "llama.attention.causal"),
        ("llama", {"keys": {"attention.layer_norm_rms_epsilon": None}}, "layer_norm_rms_epsilon is missing"),
        ("llama", {"keys": {"rope.freq_base": "high"}}, "should be a number"),
        ("llama", {"keys": {"rope.scaling.type": "dynamic"}}, "'dynamic'"),
        ("llama", {"keys": {"rope.dimension_count": 18}}, "does not fit heads of 16"),
        ("llama", {"keys": {"attention.head_count_kv": 3}}, "has the shape"),
        ("llama-experts", {"keys": {"expert_used_count": 5}}, "5 of 4 experts"),
        ("llama-experts", {"keys": {"expert_group_count": 3, "expert_group_used_count": 1}}, "3 equal groups"),
        ("llama", {"keys": {"nextn_predict_layers": 1}}, "nextn_predict_layers"),
        ("llama", {"tensors": {"blk.1.attn_q.scale": ONES}}, "blk.1.attn_q.scale has the shape"),
        ("llama", {"tensors": {"rope_freqs.weight": ONES[:8], "rope_factors_long.weight": ONES[:8]}}, "factors_long"),
        ("gemma3", {"tensors": {"dense.0.weight": np.ones((64, 64))}}, "dense.0.weight"),
        ("llama", {"tensors": {"blk.1.attn_sinks.weight": ONES}}, "blk.1.attn_sinks.weight"),
        ("llama", {"tensors": {"blk.1.attn_norm.bias": ONES}}, "blk.1.attn_norm.bias"),
        ("llama", {"tensors": {"blk.1.post_ffw_norm.weight": ONES}}, "blk.1.post_ffw_norm.weight"),
        ("llama", {"tensors": {"output_norm.weight": None}}, "output_norm.weight is missing"),
        ("llama", {"tensors": {"blk.0.attn_q.weight": np.ones((64, 64), np.int8)}}, "tensor type I8"),
        ("apertus", {"tensors": {"output.weight": None}}, "output.weight is missing"),
        ("apertus", {"keys": {"xielu.beta": [0.5, 0.5]}}, "xielu.beta should be"),
        ("gemma4", {"tensors": {"rope_freqs.weight": None}}, "rope_freqs.weight is missing"),
        ("gemma4-e", {"tensors": {"blk.5.attn_k_norm.weight": None}}, "blk.5.attn_k_norm.weight is missing"),
        ("gemma4-e", {"tensors": {"blk.1.attn_k.weight": None}}, "blk.1.attn_k.weight is missing"),
    ],
)
def test_refused_at_load(tiny, variant, changes, cause):
    with pytest.raises(SurgeryError, match=cause):
        engine.load(tiny(variant, **changes), "cpu")


def test_what_changes_nothing_is_accepted(tiny):
    keys = {"attention.causal": True, "expert_count": 0, "pooling_type": 0, "vision.block_count": 2}
    vision = {"v.blk.0.attn_q.weight": (np.zeros((32, 34), np.uint8), gguf.GGMLQuantizationType.Q8_0)}

    model = engine.load(tiny("llama", keys=keys, tensors=vision), "cpu")

    np.testing.assert_array_equal(model.logits(TOKENS), engine.load(tiny("llama"), "cpu").logits(TOKENS))
    assert model.network.assumptions == ()


def test_a_window_that_runtimes_disagree_on_limits_the_text(tiny):
    model = engine.load(tiny("phi3", keys={"attention.sliding_window": 20}), "cpu")

    np.testing.assert_array_equal(model.logits(TOKENS[:20]), engine.load(tiny("phi3"), "cpu").logits(TOKENS[:20]))
    with pytest.raises(SurgeryError, match="21 tokens, more than the 20 of the model's sliding window"):
        model.logits(TOKENS[:21])


@pytest.mark.parametrize(
    ("ids", "cause"),
    [([1, 320], "0 to 319"), ([-1], "0 to 319"), ([0.5], "whole numbers"), ([0] * 257, "more than the 256")],
)
def test_bad_ids(tiny, ids, cause):
    with pytest.raises(SurgeryError, match=cause):
        engine.load(tiny("gpt2"), "cpu").logits(ids)
