"""The keys of published files, as their users' logs show them, for the families that cannot be downloaded in a test."""

from testkit.blueprint import Blueprint


def _keys(blocks, context, width, hidden, heads, kv_heads, base, eps):
    return {
        "block_count": blocks,
        "context_length": context,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "rope.freq_base": base,
        "attention.layer_norm_rms_epsilon": eps,
    }


def _heads(key, value, suffix=""):
    return {f"attention.key_length{suffix}": key, f"attention.value_length{suffix}": value}


def _yarn(factor, original):
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original,
    }


def _experts(count, used, width):
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": width}


def _beside_experts(shared, scale):
    return {"leading_dense_block_count": 1, "expert_shared_count": shared, "expert_weights_scale": scale}


_SIGMOID = {"expert_gating_func": 2, "expert_weights_norm": True}


def gpt_oss_20b(blocks=24, vocabulary=201_088):
    keys = _keys(blocks, 131_072, 2880, 2880, 64, 8, 150_000.0, 1e-5) | _heads(64, 64) | _experts(32, 4, 2880)
    keys |= _yarn(32.0, 4096) | {"attention.sliding_window": 128}
    attention = ("attn_q", "attn_k", "attn_v", "attn_output")
    biased = (*attention, "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
    return Blueprint("gpt-oss", keys, vocabulary, biased=biased)


def qwen3_30b_a3b(blocks=48):
    keys = _keys(blocks, 262_144, 2048, 6144, 32, 4, 1e7, 1e-6) | _heads(128, 128) | _experts(128, 8, 768)
    return Blueprint("qwen3moe", keys, 151_936)


def deepseek_coder_v2_lite():
    """As converted in 2024, with `attn_kv_b`."""
    keys = _keys(27, 163_840, 2048, 10944, 16, 16, 10_000.0, 1e-6) | _heads(192, 128) | _experts(64, 6, 1408)
    keys |= _beside_experts(2, 1.0) | _yarn(40.0, 4096) | {"rope.scaling.yarn_log_multiplier": 0.0707}
    return Blueprint("deepseek2", keys | {"attention.kv_lora_rank": 512, "rope.dimension_count": 64}, 102_400)


def kimi_k2():
    keys = _keys(61, 131_072, 7168, 18432, 64, 1, 50_000.0, 1e-6) | _heads(576, 512) | _heads(192, 128, "_mla")
    keys |= _experts(384, 8, 2048) | _beside_experts(1, 2.827) | _SIGMOID | _yarn(32.0, 4096)
    keys |= {"attention.q_lora_rank": 1536, "attention.kv_lora_rank": 512, "rope.dimension_count": 64}
    keys |= {"rope.scaling.yarn_log_multiplier": 0.1}
    return Blueprint("deepseek2", keys, 163_840, optional=("exp_probs_b.bias",))


def glm_45_air():
    keys = _keys(47, 131_072, 4096, 10944, 96, 8, 1e6, 1e-5) | _heads(128, 128) | _experts(128, 8, 1408)
    keys |= _beside_experts(1, 1.0) | _SIGMOID | {"rope.dimension_count": 64, "nextn_predict_layers": 1}
    return Blueprint("glm4moe", keys, 151_552, biased=("attn_q", "attn_k", "attn_v"))


def smollm3_3b():
    keys = _keys(36, 65_536, 2048, 11008, 16, 4, 5e6, 1e-6) | {"rope.dimension_count": 128}
    return Blueprint("smollm3", keys, 128_256, tied=True)


def devstral_small_2():
    keys = _keys(40, 393_216, 5120, 32768, 32, 8, 1e8, 1e-5) | _heads(128, 128) | _yarn(48.0, 8192)
    keys |= {"rope.scaling.yarn_beta_fast": 32.0, "rope.scaling.yarn_beta_slow": 1.0, "rope.dimension_count": 128}
    keys |= {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.1}
    return Blueprint("mistral3", keys, 131_072)
