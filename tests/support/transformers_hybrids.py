"""Random `transformers` checkpoints of the hybrid families, and their tensors as llama.cpp's converter writes them.

Each configuration is written out here, apart from the keys of the tiny model that it must agree with.
"""

import re

import numpy as np
import pytest

_COMMON = {"vocab_size": 320, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
_COMMON |= {"attn_implementation": "eager", "experts_implementation": "eager"}
_FOUR = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
_ROPE = {"rope_type": "default", "rope_theta": 5000.0}
_QWEN = _FOUR | {"head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 32, "intermediate_size": 192}
_QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_QUARTER = _ROPE | {"partial_rotary_factor": 0.25}
_SECTIONS = {"rope_parameters": _QUARTER | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_EXPERTS |= {"shared_expert_intermediate_size": 64}
_NEMOTRON = {"head_dim": 32, "intermediate_size": 192, "mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2}
_NEMOTRON |= {"ssm_state_size": 32, "chunk_size": 16}
_NEMOTRON_MOE = _NEMOTRON | {"hybrid_override_pattern": "MEM*", "n_routed_experts": 4, "routed_scaling_factor": 1.5}
_NEMOTRON_MOE |= {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 64}
_GRANITE = _FOUR | {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 32, "mamba_chunk_size": 16}
_GRANITE |= {"embedding_multiplier": 6.0, "residual_multiplier": 0.5, "attention_multiplier": 1.5 / 16}
_GRANITE |= {"logits_scaling": 2.0, "rms_norm_eps": 1e-5, "tie_word_embeddings": True, "intermediate_size": 192}
_LFM = {"num_hidden_layers": 4, "full_attn_idxs": [3], "intermediate_size": 192, "block_auto_adjust_ff_dim": False}
_LFM_MOE = {"num_hidden_layers": 4, "layer_types": ["conv"] * 3 + ["full_attention"], "intermediate_size": 192}
_LFM_MOE |= {"num_dense_layers": 1, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
CONFIGS = {
    "qwen35": ("qwen3_5_text", _QWEN | _SECTIONS),
    "qwen35moe": ("qwen3_5_moe_text", _QWEN | _SECTIONS | _QWEN_EXPERTS),
    "qwen3next": ("qwen3_next", _QWEN | _QWEN_EXPERTS | {"rope_parameters": _QUARTER}),
    "nemotron_h": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M-M*"}),
    "nemotron_h_moe": ("nemotron_h", _NEMOTRON_MOE),
    "nemotron_h_moe-latent": ("nemotron_h", _NEMOTRON_MOE | {"moe_latent_size": 32}),
    "lfm2": ("lfm2", _LFM | {"rope_parameters": _ROPE}),
    "lfm2moe": ("lfm2_moe", _LFM_MOE | {"rope_parameters": _ROPE}),
    "granitehybrid": ("granitemoehybrid", _GRANITE | {"num_local_experts": 0, "shared_intermediate_size": 192}),
    "granitehybrid-moe": ("granitemoehybrid", _GRANITE | {"num_local_experts": 4, "shared_intermediate_size": 64}),
}
CONFIGS["qwen3next-early"] = CONFIGS["qwen3next"]

_OUTSIDE = {"embed_tokens": "token_embd", "embeddings": "token_embd", "embedding_norm": "token_embd_norm"}
_OUTSIDE |= {"norm": "output_norm", "norm_f": "output_norm", "lm_head": "output"}
# A parameter's name within its block, and the tensor's. The first that matches counts.
_IN_A_BLOCK = {
    r"(input_layernorm|operator_norm|norm)\.weight": "attn_norm.weight",
    r"(post_attention_layernorm|ffn_norm)\.weight": "ffn_norm.weight",
    r"\w+\.([qkv])_proj\.weight": r"attn_\1.weight",
    r"self_attn\.([qk])_(layer)?norm\.weight": r"attn_\1_norm.weight",
    r"(self_attn\.out_proj|\w+\.o_proj)\.weight": "attn_output.weight",
    r"conv\.(\w+)\.weight": r"shortconv.\1.weight",
    r"\w+\.(conv1d|norm)\.(\w+)": r"ssm_\1.\2",
    r"\w+\.(in|out)_proj(_qkvz)?\.weight": r"ssm_\1.weight",
    r"\w+\.dt_bias": "ssm_dt.bias",
    r"\w+\.A_log": "ssm_a",
    r"\w+\.D": "ssm_d",
    **{
        rf"\w+\.in_proj_{part}\.weight": f"{stem}.weight"
        for part, stem in {
            "qkv": "attn_qkv",
            "z": "attn_gate",
            "a": "ssm_alpha",
            "b": "ssm_beta",
            "ba": "ssm_ba",
        }.items()
    },
    **{rf"feed_forward\.w{n}\.weight": f"ffn_{part}.weight" for n, part in enumerate(("gate", "down", "up"), 1)},
    r"\w+\.(gate|up|down)_proj\.weight": r"ffn_\1.weight",
    r"\w+\.shared_experts?\.(\w+)_proj\.weight": r"ffn_\1_shexp.weight",
    r"shared_mlp\.input_linear\.weight": "ffn_gate_up_shexp.weight",
    r"shared_mlp\.output_linear\.weight": "ffn_down_shexp.weight",
    r"\w+\.experts\.(\w+)_proj": r"ffn_\1_exps.weight",
    r"\w+\.(gate|router)\.weight": "ffn_gate_inp.weight",
    r"\w+\.shared_expert_gate\.weight": "ffn_gate_inp_shexp.weight",
    r"\w+\.(gate\.e_score_correction|expert)_bias": "exp_probs_b.bias",
    r"\w+\.fc1_latent_proj\.weight": "ffn_latent_down.weight",
    r"\w+\.fc2_latent_proj\.weight": "ffn_latent_up.weight",
}
_KEY_HEADS, _VALUE_HEADS, _SIZE = 2, 4, 32


def random_model(variant):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model_type, settings = CONFIGS[variant]
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | settings)
    model, rng = transformers.AutoModelForCausalLM.from_config(config).float().eval(), np.random.default_rng(0)
    for name, parameter in model.state_dict().items():
        parameter.copy_(torch.tensor(_random(name, tuple(parameter.shape), rng)))
    return model


def checkpoint(variant, ids):
    """Its logits, and its tensors under their GGUF names."""
    torch, model, tensors = pytest.importorskip("torch"), random_model(variant), {}
    for name, parameter in model.state_dict().items():
        values, (block, local) = (
            parameter.numpy().copy(),
            re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.*)", name).groups(),
        )
        if block is not None:
            rule = next(filter(None, (re.fullmatch(pattern, local) for pattern in _IN_A_BLOCK)))
            converted = _converted(variant, rule.expand(_IN_A_BLOCK[rule.re.pattern]), values)
            tensors |= {f"blk.{block}.{name}": np.ascontiguousarray(values) for name, values in converted.items()}
        elif name != "lm_head.weight" or not model.config.tie_word_embeddings:
            tensors |= _converted(variant, _OUTSIDE[local.removesuffix(".weight")] + ".weight", values)
    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0].numpy(), tensors


def _random(name, shape, rng):
    if name.endswith("A_log"):
        return rng.uniform(-4, 0, shape)
    if len(shape) == 1:
        return rng.normal(0, 0.3, shape) if name.endswith("bias") else rng.uniform(0.4, 1.0, shape)
    return rng.normal(0, shape[-1] ** -0.5, shape)


def _converted(variant, name, values):
    if name == "ssm_a":
        values = -np.exp(values)
    if name.endswith(("conv1d.weight", "conv.weight", "inp_shexp.weight")):
        values = values.squeeze()
    if variant == "granitehybrid":  # its shared expert is all the MLP that it has
        name = name.replace("_shexp", "")
    if "gate_up" in name:
        return dict(zip((name.replace("_up", ""), name.replace("gate_", "")), np.split(values, 2, -2), strict=True))
    if variant.startswith("qwen"):
        return _as_qwen(variant, name.replace("ffn_norm", "post_attention_norm"), values)
    if variant.startswith("granite") and name in ("attn_q.weight", "attn_k.weight"):  # for llama's adjacent pairs
        values = values.reshape(-1, 2, 8, 64).swapaxes(1, 2).reshape(values.shape)
    return {
        name: values.reshape({"ssm_a": (8, 1), "ssm_d": (8, 1), "ssm_norm.weight": (2, 64)}.get(name, values.shape))
    }


def _as_qwen(variant, name, values):
    keys = _KEY_HEADS * _SIZE
    if name.endswith("norm.weight") and name != "ssm_norm.weight":
        return {name: values + 1}
    if name == "ssm_in.weight" and variant == "qwen3next":
        by_key_head = np.split(values.reshape(_KEY_HEADS, -1, 64), [_SIZE, 2 * _SIZE, 4 * _SIZE], axis=1)
        q, k, v, gate = (part.reshape(-1, 64) for part in by_key_head)
        return {"attn_qkv.weight": np.vstack([q, k, v]), "attn_gate.weight": gate}
    if variant.startswith("qwen3next"):
        return {name: values}
    if name in ("attn_qkv.weight", "ssm_conv1d.weight"):
        return {name: np.vstack([values[: 2 * keys], _tiled(values[2 * keys :])])}
    if name in ("attn_gate.weight", "ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"):
        return {name: _tiled(values)}
    return {name: _tiled(values.T).T if name == "ssm_out.weight" else values}


def _tiled(values):
    """Value heads, along the first axis, from runs that share a key head to the order in which those take turns."""
    return values.reshape(_KEY_HEADS, _VALUE_HEADS // _KEY_HEADS, -1).swapaxes(0, 1).reshape(values.shape)
