"""Random `transformers` checkpoints of the families of `tiny_newer.py`, converted as for llama.cpp.

Each configuration is written out here, apart from the keys of the tiny model that it must agree with.
"""

import re

import numpy as np
import pytest

_YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 4.0, "original_max_position_embeddings": 64}
_PLAIN = {"rope_type": "default", "rope_theta": 5000.0}
_COMMON = {
    **{"vocab_size": 320, "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4, "rms_norm_eps": 1e-5},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256, "pad_token_id": None},
    **{"bos_token_id": None, "eos_token_id": None, "attn_implementation": "eager", "experts_implementation": "eager"},
}
_ROUTED = {
    **{"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_shared_experts": 2},
    **{"first_k_dense_replace": 1, "routed_scaling_factor": 1.5},
}
_LATENT = _ROUTED | {
    **{"kv_lora_rank": 96, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 48, "num_key_value_heads": 4},
    "rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}
_GROUPED = {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 3, "topk_group": 2}
_GLM = _ROUTED | {"head_dim": 32, "attention_bias": True, "rope_parameters": _PLAIN | {"partial_rotary_factor": 0.5}}
_MISTRAL = {"original_max_position_embeddings": 20, "beta_fast": 1.5, "beta_slow": 0.2, "llama_4_scaling_beta": 0.3}
_MISTRAL4 = {"original_max_position_embeddings": 20, "llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}
CONFIGS = {
    "gpt-oss": (
        "gpt_oss",
        {"num_hidden_layers": 6, "head_dim": 32, "intermediate_size": 32, "num_local_experts": 8, "sliding_window": 8}
        # The real model does not round YaRN's two bounds. llama.cpp does, and the engine follows it.
        | {"num_experts_per_tok": 2, "rope_parameters": _YARN | {"truncate": True}},
    ),
    "deepseek2": ("deepseek_v3", _LATENT | _GROUPED | {"q_lora_rank": 32}),
    "deepseek2-lite": ("deepseek_v2", _LATENT | {"q_lora_rank": None}),
    "deepseek2-old": ("deepseek_v2", _LATENT | {"q_lora_rank": None}),
    "glm4moe": ("glm4_moe", _GLM),
    "glm4moe-qk": ("glm4_moe", _GLM | {"use_qk_norm": True}),
    "smollm3": ("smollm3", {"num_hidden_layers": 9, "rope_parameters": _PLAIN}),
    "mistral3": (
        "ministral3",
        {"head_dim": 32, "rope_parameters": _YARN | _MISTRAL | {"mscale": 1.0, "mscale_all_dim": 0.8}},
    ),
    "mistral4": (
        "mistral4",
        _LATENT | {"q_lora_rank": 32, "first_k_dense_replace": 0, "rope_parameters": _YARN | _MISTRAL4},
    ),
}
_NAMES = {
    **{"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output", "input_layernorm": "attn_norm"},
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in ("q_a", "kv_a")},
    **{"self_attn.o_proj": "attn_output", "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    **{"mlp.gate": "ffn_gate_inp", "mlp.router": "ffn_gate_inp"},
}
_BARE = {"self_attn.sinks": "attn_sinks.weight", "mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}


def checkpoint(variant, ids):
    """Its logits, and its tensors under their GGUF names."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model_type, settings = CONFIGS[variant]
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | settings)
    # The automatic class knows Mistral 4 only inside its vision model.
    build = transformers.Mistral4ForCausalLM if variant == "mistral4" else transformers.AutoModelForCausalLM.from_config
    model, rng = build(config).float().eval(), np.random.default_rng(0)
    tensors = {}
    with torch.no_grad():
        for name, parameter in model.state_dict().items():
            if name != "lm_head.weight" or not config.tie_word_embeddings:
                values = _random(name, tuple(parameter.shape), rng)
                parameter.copy_(torch.tensor(values))
                block, local = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.*)", name).groups()
                prefix = "" if block is None else f"blk.{block}."
                tensors |= {prefix + new: np.ascontiguousarray(x) for new, x in _converted(variant, local, values)}
        return model(torch.tensor([ids])).logits[0].numpy(), tensors


def _random(name, shape, rng):
    if "norm" in name:
        return rng.uniform(0.6, 1.4, shape).astype(np.float32)
    deviation = 0.3 if name.endswith(("bias", "sinks")) else 0.5 if "gate_up" in name else shape[-1] ** -0.5
    return rng.normal(0, deviation / (4 if name.endswith("experts.down_proj") else 1), shape).astype(np.float32)


def _converted(variant, name, values):
    module, _, kind = name.rpartition(".")
    if name in _BARE:
        yield _BARE[name], values
    elif module == "mlp.experts":
        yield from _experts(variant, kind, values)
    elif module == "post_attention_layernorm":
        yield f"{'post_attention_norm' if variant.startswith(('gpt', 'glm')) else 'ffn_norm'}.weight", values
    elif module == "self_attn.kv_b_proj" and variant != "deepseek2-old":
        keys, rest = np.split(values.reshape(4, -1, values.shape[1]), [_LATENT["qk_nope_head_dim"]], axis=1)
        yield from (("attn_k_b.weight", keys.swapaxes(1, 2)), ("attn_v_b.weight", rest))
    elif variant in ("smollm3", "mistral3") and module in ("self_attn.q_proj", "self_attn.k_proj"):
        halves = values.reshape(4 if "q_proj" in module else 2, 2, -1, values.shape[1])
        yield f"{_NAMES[module]}.{kind}", halves.swapaxes(1, 2).reshape(values.shape)
    else:
        yield f"{_NAMES[module]}.{kind}", values


def _experts(variant, name, values):
    kind = "bias" if name.endswith("bias") else "weight"
    if variant == "gpt-oss" and kind == "weight":
        values = values.swapaxes(1, 2)
    if name.startswith("down"):
        yield f"ffn_down_exps.{kind}", values
    else:
        gate, up = (values[:, 0::2], values[:, 1::2]) if variant == "gpt-oss" else np.split(values, 2, axis=1)
        yield from ((f"ffn_gate_exps.{kind}", gate), (f"ffn_up_exps.{kind}", up))
