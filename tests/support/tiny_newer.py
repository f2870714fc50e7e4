"""The tiny models of gpt-oss, DeepSeek, GLM, SmolLM3, Mistral 3 and 4, Qwen3-VL and MiniMax. `tiny.py` writes them."""

NEWER = (
    *("gpt-oss", "deepseek2", "deepseek2-lite", "deepseek2-old", "glm4moe", "glm4moe-qk", "smollm3"),
    *("mistral3", "mistral4", "qwen3vl", "qwen3vlmoe", "minimax-m2"),
)
PREDICTING = ("glm4moe-mtp", "deepseek2-mtp", "mistral4-mtp")  # with a fifth block, a multi-token-prediction head
NEWER_BLOCKS = {"gpt-oss": 6, "smollm3": 9} | dict.fromkeys(PREDICTING, 5)


def _yarn(original):
    return {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": original}


def make_newer(plan, variant, narrow):
    """Turn the blueprint of a llama into one of `NEWER`.

    deepseek2 has low-rank queries, and routes by sigmoid, bias and group. -lite has neither, and weights that do not
    add up to 1. -old is that with `attn_kv_b`. In those and in glm4moe, block 0 has a dense MLP.
    """
    keys, head = plan.keys, plan.keys["embedding_length"] // 4
    experts = {"expert_count": 8, "expert_used_count": 2, "expert_feed_forward_length": narrow}
    sizes = {"attention.key_length": 2 * head, "attention.value_length": 2 * head}
    routed = experts | {"leading_dense_block_count": 1, "expert_shared_count": 2, "expert_weights_scale": 1.5}
    if variant in PREDICTING:
        keys["nextn_predict_layers"], variant = 1, variant.removesuffix("-mtp")
    match variant:
        case "gpt-oss":
            keys |= experts | sizes | _yarn(64) | {"attention.sliding_window": 8}
            plan.architecture = variant
            plan.biased = (
                *("attn_q", "attn_k", "attn_v", "attn_output"),
                *("ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"),
            )
            plan.gains = {"ffn_gate_exps": 4.0, "ffn_up_exps": 4.0, "ffn_down_exps": 0.1}  # so that the clamps bite
        case "glm4moe" | "glm4moe-qk":
            keys |= routed | sizes | {"rope.dimension_count": head, "expert_weights_norm": True}
            plan.biased = ("attn_q", "attn_k", "attn_v")
            plan.optional = ("attn_q_norm",) if variant.endswith("qk") else ()
        case "smollm3":
            plan.tied = True
        case "qwen3vl" | "qwen3vlmoe":
            # As in the real ones, the sections leave a slow pair over.
            keys |= sizes | {"rope.dimension_sections": [7 * head // 16, 5 * head // 16, head // 4, 0]}
            keys["n_deepstack_layers"] = 3
            keys |= experts if variant.endswith("moe") else {}
        case "minimax-m2":
            keys |= (
                experts | sizes | {"feed_forward_length": narrow, "expert_gating_func": 2, "rope.dimension_count": head}
            )
            plan.architecture = variant
        case "mistral3":
            # The original length is below that of the tests' text, so the temperature changes twice within it.
            keys |= sizes | _yarn(20) | {"attention.temperature_scale": 0.3, "rope.scaling.yarn_log_multiplier": 0.8}
            keys |= {"rope.scaling.yarn_beta_fast": 1.5, "rope.scaling.yarn_beta_slow": 0.2}
        case "mistral4":
            keys |= routed | _yarn(20) | _latent(variant, narrow) | {"attention.q_lora_rank": narrow}
            keys |= {
                "leading_dense_block_count": 0,
                "expert_weights_norm": True,
                "rope.scaling.yarn_log_multiplier": 0.1,
            }
            keys |= {"attention.temperature_scale": 0.3, "attention.temperature_length": 20}
        case _:
            keys |= routed | _yarn(64) | _latent(variant, narrow)
            plan.optional = ("exp_probs_b.bias",) if variant == "deepseek2" else ()


def _latent(variant, narrow):
    rank, plain, (turned, value) = 3 * narrow, narrow, (32, 48) if narrow == 32 else (64, narrow)
    keys = {
        "attention.kv_lora_rank": rank,
        "attention.q_lora_rank": 0,
        "rope.dimension_count": turned,
        "rope.scaling.yarn_log_multiplier": 0.0707,
    }
    if variant == "deepseek2-old":
        return keys | {
            "attention.head_count_kv": 4,
            "attention.key_length": plain + turned,
            "attention.value_length": value,
        }
    keys |= {
        "attention.head_count_kv": 1,
        "attention.key_length": rank + turned,
        "attention.value_length": rank,
        "attention.key_length_mla": plain + turned,
        "attention.value_length_mla": value,
    }
    if variant == "deepseek2":
        keys |= {"attention.q_lora_rank": narrow, "expert_gating_func": 2, "expert_weights_norm": True}
        keys |= {"expert_count": 12, "expert_used_count": 3, "expert_group_count": 3, "expert_group_used_count": 2}
    return keys
