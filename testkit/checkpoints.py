"""Tiny random checkpoints of every family, built and saved by `transformers`, with its logits."""

import json
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from testkit.blueprint import vocabulary_keys

VOCABULARY = 320
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_PLAIN = {"rope_type": "default", "rope_theta": 5000.0}
_YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_TEMPERED = _YARN | {"original_max_position_embeddings": 20, "llama_4_scaling_beta": 0.3, "mscale": 1.0}
_COMMON = {
    **{"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256, "rope_parameters": _PLAIN},
    **{"pad_token_id": None, "bos_token_id": None, "eos_token_id": None},
}
_UNSET = ("rope_parameters", "intermediate_size", "num_key_value_heads")  # are left out where a family gives None
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")
_WIDE, _FOUR = {"head_dim": 32}, {"num_hidden_layers": 4}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_ROUTED = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "n_shared_experts": 2}
_ROUTED |= {"first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
_LATENT = _ROUTED | {"kv_lora_rank": 96, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 48}
_LATENT |= {"num_key_value_heads": 4, "q_lora_rank": 32}
_LATENT |= {"rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}
_GLM = _ROUTED | _WIDE | {"attention_bias": True, "rope_parameters": _PLAIN | {"partial_rotary_factor": 0.5}}
_GRANITE = {"embedding_multiplier": 6.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1, "logits_scaling": 2.0}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 32, "mamba_chunk_size": 16}
_GRANITE_4 = _GRANITE | _MAMBA | {"layer_types": ["mamba", "attention"], "tie_word_embeddings": True}
_GRANITE_DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96}
_NEMOTRON = _WIDE | {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 32, "chunk_size": 16}
_NEMOTRON |= _FOUR | {"rope_parameters": None}
_NEMOTRON_MOE = _NEMOTRON | {"hybrid_override_pattern": "MEM*", "n_routed_experts": 4, "routed_scaling_factor": 1.5}
_NEMOTRON_MOE |= {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 64}
_DELTA = _FOUR | _WIDE | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_QUARTER = _PLAIN | {"partial_rotary_factor": 0.25}
_QWEN_35 = _DELTA | {"rope_parameters": _QUARTER | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 64}
_QWEN_VL = _WIDE | {"rope_parameters": _PLAIN | {"mrope_section": [6, 5, 5], "mrope_interleaved": True}}
_GEMMA_3 = _WIDE | {"num_hidden_layers": 7, "sliding_window": 8, "query_pre_attn_scalar": 32}
_GEMMA_3 |= {
    "rope_parameters": {
        "sliding_attention": _PLAIN,
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    }
}
_GEMMA_4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 8, "final_logit_softcapping": 10.0}
_GEMMA_4 |= {"rope_parameters": None, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA_4_LARGE = _GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_LONG = {"long_factor": [1.5, 2, 3, 5, 8, 12], "short_factor": [1, 1.1, 1.2, 1.4, 1.7, 2]}
_LONG |= _PLAIN | {"rope_type": "longrope", "partial_rotary_factor": 0.75, "original_max_position_embeddings": 32}

# By name, the text model's `model_type` and settings.
CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {"rope_parameters": _LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", _WIDE | {"sliding_window": None}),
    "mixtral": ("mixtral", _LOCAL | {"num_local_experts": 12}),
    "deci": ("llama", {"intermediate_size": 256, "num_hidden_layers": 3}),
    "smollm3": ("smollm3", {"num_hidden_layers": 5}),
    "mistral3": (
        "ministral3",
        _WIDE | {"rope_parameters": _TEMPERED | {"beta_fast": 1.5, "beta_slow": 0.2, "mscale_all_dim": 0.8}},
    ),
    "mistral4": (
        "mistral4",
        _LATENT | {"first_k_dense_replace": 0, "rope_parameters": _TEMPERED | {"mscale_all_dim": 1.0}},
    ),
    "qwen2": ("qwen2", {"rope_parameters": _YARN}),
    "qwen3": ("qwen3", _WIDE | {"tie_word_embeddings": True}),
    "qwen3moe": ("qwen3_moe", _WIDE | _EXPERTS | {"norm_topk_prob": True}),
    "qwen3vl": ("qwen3_vl_text", _QWEN_VL),
    "qwen3vlmoe": ("qwen3_vl_moe_text", _QWEN_VL | _EXPERTS | {"tie_word_embeddings": False}),
    "qwen35": ("qwen3_5_text", _QWEN_35),
    "qwen35moe": ("qwen3_5_moe_text", _QWEN_35 | _SHARED | {"intermediate_size": None}),
    "qwen3next": ("qwen3_next", _DELTA | _SHARED | {"rope_parameters": _QUARTER}),
    "gemma3": ("gemma3_text", _GEMMA_3),
    "gemma4": ("gemma4_unified_text", _GEMMA_4_LARGE),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA_4_LARGE
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 48},
    ),
    "gemma4-e": (
        "gemma4_text",
        _GEMMA_4
        | _FOUR
        | {"layer_types": 2 * _GEMMA_4["layer_types"], "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY, "pad_token_id": 0},
    ),
    "apertus": ("apertus", {"rope_parameters": _LLAMA3}),
    "phi3": ("phi3", {"rope_parameters": _LONG, "original_max_position_embeddings": 32}),
    "granite": ("granite", _GRANITE),
    "granitemoe": ("granitemoe", _GRANITE | _LOCAL),
    "granitemoe-shared": ("granitemoeshared", _GRANITE | _LOCAL | {"shared_intermediate_size": 32}),
    "granitehybrid": ("granitemoehybrid", _GRANITE_4 | _GRANITE_DENSE),
    "granitehybrid-moe": ("granitemoehybrid", _GRANITE_4 | _LOCAL | {"shared_intermediate_size": 32}),
    "granite-4": (
        "granitemoehybrid",
        _GRANITE_4 | _GRANITE_DENSE | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    ),
    "granitehybrid-bamba": ("bamba", _MAMBA | {"attn_layer_indices": [1], "attn_rotary_emb": 8}),
    "gpt2": ("gpt2", dict.fromkeys(_UNSET) | {"n_ctx": 256}),
    # The real model does not round YaRN's two bounds. llama.cpp does, and the engine follows it.
    "gpt-oss": ("gpt_oss", _WIDE | _LOCAL | {"sliding_window": 8, "rope_parameters": _YARN | {"truncate": True}}),
    "deepseek2": ("deepseek_v3", _LATENT | {"n_group": 3, "topk_group": 2, "scoring_func": "sigmoid"}),
    "deepseek2-lite": ("deepseek_v2", _LATENT | {"q_lora_rank": None}),
    "deepseek2-glm": ("glm4_moe_lite", _LATENT | {"rope_parameters": _PLAIN, "scoring_func": "sigmoid"}),
    "glm4moe": ("glm4_moe", _GLM),
    "glm4moe-qk": ("glm4_moe", _GLM | {"use_qk_norm": True, "attention_bias": False}),
    "nemotron_h": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M-M*"}),
    "nemotron_h_moe": ("nemotron_h", _NEMOTRON_MOE),
    "nemotron_h_moe-latent": ("nemotron_h", _NEMOTRON_MOE | {"moe_latent_size": 32}),
    "lfm2": ("lfm2", {"full_attn_idxs": [1], "block_multiple_of": 32, "intermediate_size": 120}),
    "lfm2moe": ("lfm2_moe", _EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1}),
    "minimax-m2": ("minimax_m2", _WIDE | _LOCAL | {"rotary_dim": 16, "scoring_func": "sigmoid"}),
}
_EYES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_EYES |= {"image_size": 16, "patch_size": 4}
_QWEN_EYES = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
_QWEN_EYES |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
# Those that are saved inside a model with a vision tower: its `model_type`, and the tower's settings.
TOWERS = {
    "gemma3": ("gemma3", _EYES),
    "gemma4-e": ("gemma4", _EYES | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}),
    "mistral3": ("mistral3", _EYES),
    "mistral4": ("mistral3", _EYES),
    "qwen3vl": ("qwen3_vl", _QWEN_EYES),
    "qwen3vlmoe": ("qwen3_vl_moe", _QWEN_EYES),
    "qwen35": ("qwen3_5", _QWEN_EYES),
}
_DECI_BLOCKS = [
    {
        "attention": {"n_heads_in_group": group, "no_op": not group, "replace_with_linear": False},
        "ffn": {"ffn_mult": 5.0},
    }
    for group in (2, None, 2)
]


def tokenizer_json(size: int = VOCABULARY) -> dict[str, Any]:
    keys = vocabulary_keys(size)
    tokens = keys["tokenizer.ggml.tokens"]
    return {
        "version": "1.0",
        "added_tokens": [added_token(index, tokens[index]) for index in range(size - 4, size)],
        "pre_tokenizer": BYTE_LEVEL,
        "model": {
            "type": "BPE",
            "vocab": {text: index for index, text in enumerate(tokens[:-4])},
            "merges": [merge.split(" ") for merge in keys["tokenizer.ggml.merges"]],
        },
    }


def added_token(index: int, text: str, special: bool = True) -> dict[str, Any]:
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": index, "content": text, "special": special, **flags}


def random_checkpoint(name: str, folder: Path, dtype: str, ids: list[int] | None = None) -> np.ndarray | None:
    """Save one of CONFIGS, and return its float32 logits for `ids`. Every weight is exact in bfloat16."""
    import torch

    model, logits = _model(name), None
    with torch.no_grad():
        for key, parameter in model.state_dict().items():
            parameter.copy_(torch.tensor(_random(key, tuple(parameter.shape))).bfloat16())
        if name == "deci":  # which `transformers` lacks: a llama whose second attention does nothing
            model.model.layers[1].self_attn.o_proj.weight.zero_()
        if ids:
            logits = model(torch.tensor([ids]), use_cache=False).logits[0].numpy()
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer_json()))
    if name in _AS_PUBLISHED:
        edit(folder, _AS_PUBLISHED[name])
    return logits


def edit(folder: Path, change) -> None:
    """`change` is given the config and the tensors, and alters them in place."""
    from safetensors.torch import load, save_file

    config, tensors = (
        json.loads((folder / "config.json").read_bytes()),
        load((folder / "model.safetensors").read_bytes()),
    )
    change(config, tensors)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")


def _model(name: str):
    import transformers

    model_type, settings = CONFIGS[name]
    settings = {key: value for key, value in (_COMMON | settings).items() if value is not None or key not in _UNSET}
    settings, eager = json.loads(json.dumps(settings)), dict.fromkeys(_IMPLEMENTATIONS, "eager")
    if name not in TOWERS:
        config = transformers.AutoConfig.for_model(model_type, **settings)
        return transformers.AutoModelForCausalLM.from_config(config, **eager).float().eval()
    whole, tower = TOWERS[name]
    config = transformers.AutoConfig.for_model(
        whole,
        text_config=settings | {"model_type": model_type},
        vision_config=dict(tower),
        tie_word_embeddings=name.startswith("gemma"),
    )
    return transformers.AutoModelForImageTextToText.from_config(config, **eager).float().eval()


def _random(name: str, shape: tuple[int, ...]) -> np.ndarray:
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    if name.endswith("A_log"):
        return rng.uniform(-4, 0, shape)
    if name.endswith("act_fn.eps"):
        return np.full(shape, -1e-6)
    if name.endswith(("bias", "sinks")):
        return rng.normal(0, 0.3, shape)
    return rng.uniform(0.3, 0.9, shape) if len(shape) < 2 else rng.normal(0, shape[-1] ** -0.5, shape)


def _as_deci(config, tensors) -> None:
    config |= {"model_type": "nemotron-nas", "architectures": ["DeciLMForCausalLM"], "block_configs": _DECI_BLOCKS}
    config |= {"intermediate_size": None, "num_key_value_heads": None}
    for name in [name for name in tensors if re.search(r"\.1\.(self_attn|input_layernorm)", name)]:
        del tensors[name]


def _with_transposed_experts(config, tensors) -> None:
    for name, tensor in tensors.items():
        if ".experts." in name and (tensor.shape[-1] == 64) == ("gate_up" in name):
            tensors[name] = tensor.transpose(1, 2)


def _with_older_layer_types(config, tensors) -> None:
    config["layer_types"] = ["attention" if "full" in kind else "mamba" for kind in config["layer_types"]]


def _with_a_pattern(config, tensors) -> None:
    config |= {"hybrid_override_pattern": "M-M*", "num_hidden_layers": 4}
    for name in ("layers_block_type", "num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"):
        del config[name]


# Where the published models are not laid out as today's `transformers` saves them.
_AS_PUBLISHED = {
    "deci": _as_deci,
    "gemma4": lambda config, _: config.update(architectures=["Gemma4UnifiedForConditionalGeneration"]),
    "qwen3vlmoe": _with_transposed_experts,
    "nemotron_h": _with_a_pattern,
    **dict.fromkeys(["granitehybrid", "granitehybrid-moe", "granite-4"], _with_older_layer_types),
}

# By name, the checkpoint that is quantised, and how: a scale for each block, row or tensor, or MXFP4.
QUANTISED = {
    "fp8-blocks": ("deepseek2", {"quant_method": "fp8", "weight_block_size": [24, 40]}),
    "fp8-tensors": ("mistral3", {"quant_method": "fp8", "weight_block_size": None}),
    "fp8-rows": (
        "qwen3moe",
        {
            **{"quant_method": "compressed-tensors", "format": "float-quantized"},
            "config_groups": {"group_0": {"weights": {"strategy": "channel", "type": "float", "num_bits": 8}}},
        },
    ),
    "mxfp4": ("gpt-oss", {"quant_method": "mxfp4"}),
}


def quantised_checkpoint(name: str, folder: Path, *, decoded: bool = False) -> None:
    """Save one of QUANTISED. If `decoded`, save its weights in bfloat16, as torch and `transformers` decode them."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain, method = QUANTISED[name]

    def to_mxfp4(key, tensor):
        rng, shape = np.random.default_rng(len(key)), (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
        blocks = torch.tensor(rng.integers(0, 256, (*shape, 16), np.uint8))
        scales = torch.tensor(rng.integers(120, 125, shape, np.uint8))
        if decoded:
            return {key: convert_moe_packed_tensors(blocks, scales)}
        return {f"{key}_blocks": blocks, f"{key}_scales": scales}

    def to_fp8(key, tensor):
        rows, columns = tensor.shape
        spans = method.get("weight_block_size") or (1 if name == "fp8-rows" else rows, columns)
        counts = -(-rows // spans[0]), -(-columns // spans[1])
        scales = torch.tensor(np.random.default_rng(len(key)).uniform(0.005, 0.02, counts), dtype=torch.float32)
        factors = torch.kron(scales, torch.ones(tuple(spans)))[:rows, :columns]
        codes = (tensor / factors).to(torch.float8_e4m3fn)
        if decoded:
            return {key: (codes.float() * factors).bfloat16()}
        if name == "fp8-tensors":
            return {key: codes, f"{key}_scale_inv": scales[0, 0], key[:-6] + "activation_scale": torch.tensor(1.0)}
        return {key: codes, key + ("_scale" if name == "fp8-rows" else "_scale_inv"): scales}

    def quantise(config, tensors):
        pattern, encode = (r"experts\.\w+_proj$", to_mxfp4) if name == "mxfp4" else (r"_proj\w*\.weight$", to_fp8)
        for key in [key for key in tensors if re.search(pattern, key) and "vision" not in key and "multi" not in key]:
            tensors |= encode(key, tensors.pop(key))
        if not decoded:
            config["quantization_config"] = method

    random_checkpoint(plain, folder, "bfloat16")
    edit(folder, quantise)
