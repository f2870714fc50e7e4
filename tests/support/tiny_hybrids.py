"""The keys of the tiny models that have recurrent mixers. `tiny_model` writes them."""

HYBRIDS = ("qwen35", "qwen35moe", "qwen3next", "nemotron_h", "nemotron_h_moe", "lfm2", "lfm2moe", "granitehybrid")
# Other layouts of the same families. "-mtp" adds a multi-token-prediction head as the last block.
HYBRID_LAYOUTS = ("qwen3next-early", "nemotron_h_moe-latent", "granitehybrid-moe", "granitehybrid-bamba")
PREDICTING = ("qwen35-mtp", "qwen35moe-mtp", "qwen3next-mtp", "nemotron_h_moe-mtp")
EVERY_HYBRID = (*HYBRIDS, *HYBRID_LAYOUTS, *PREDICTING, "qwen35-fused")


def make_hybrid(plan, layout, narrow):
    """Block 3 of every four has the attention. In Nemotron-H, block 1 is an MLP, and 0 and 2 are Mamba-2."""
    keys, name, width = plan.keys, plan.architecture, plan.keys["embedding_length"]
    head, places, heads = width // 4, [index % 4 for index in range(keys["block_count"])], int(layout == "mtp")
    keys |= {"block_count": len(places) + heads} | ({"nextn_predict_layers": heads} if heads else {})
    kv_heads = [2 * (place == 3) for place in places] + [2] * heads
    experts = {"expert_count": 4, "expert_used_count": 2, "expert_shared_feed_forward_length": 2 * narrow}
    sizes = {"attention.key_length": 2 * head, "attention.value_length": 2 * head}
    if not name.startswith("lfm2"):
        keys |= {"ssm.conv_kernel": 4, "ssm.group_count": 2, "ssm.inner_size": 2 * width}

    if name.startswith("qwen"):
        keys |= sizes | {"ssm.time_step_rank": 4, "ssm.state_size": width // 2, "full_attention_interval": 4}
        keys |= {"rope.dimension_count": head // 2, "attention.layer_norm_rms_epsilon": 1e-6}
        keys |= {} if name == "qwen3next" else {"rope.dimension_sections": [2, 1, 1, 0]}
        keys |= {} if name == "qwen35" else experts | {"expert_feed_forward_length": narrow}
        plan.optional = {"fused": ("attn_qkv_gate", "ssm_beta_alpha"), "early": ("ssm_in",)}.get(layout, ())
        if name == "qwen35moe":
            del keys["feed_forward_length"]
        return
    keys["attention.head_count_kv"] = kv_heads
    if name == "lfm2moe":
        keys |= {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": narrow}
        keys |= {"expert_gating_func": 2, "leading_dense_block_count": 1}
    if name.startswith("lfm2"):
        keys["shortconv.l_cache"], plan.tied = 3, True
        return
    keys |= {"ssm.time_step_rank": 8, "ssm.state_size": 32, "rope.scaling.finetuned": layout == "bamba"}
    if name == "granitehybrid":
        scales = {"embedding_scale": 6.0, "residual_scale": 0.5, "attention.scale": 1.5 / head, "logit_scale": 2.0}
        keys |= {"bamba": {}, "moe": scales | experts}.get(layout, scales)
        plan.tied = True
        return
    hidden = narrow if "moe" in name else 3 * width
    keys |= sizes | {"feed_forward_length": [hidden * (place == 1) for place in places] + [hidden] * heads}
    keys |= {"attention.layer_norm_epsilon": 1e-5, "rope.dimension_count": 7}  # real files state one that is not used
    if "moe" in name:
        keys |= experts | {"expert_feed_forward_length": hidden, "expert_shared_count": 1, "expert_weights_norm": True}
        keys |= {"expert_weights_scale": 1.5} | ({"moe_latent_size": narrow} if layout == "latent" else {})
