"""A Gemma 4 or Apertus GGUF rebuilt in `transformers`, whose exact GELU makes it a tighter oracle than llama.cpp.

It skips where torch or `transformers` is absent.
"""

import re

import gguf
import numpy as np
import pytest

TOLERANCE = 2e-4

_COMMON = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_MODULES = {
    "apertus": _COMMON | {"attn_norm": "attention_layernorm", "ffn_norm": "feedforward_layernorm"},
    "gemma4": _COMMON
    | {
        "per_layer_token_embd": "embed_tokens_per_layer",
        "per_layer_model_proj": "per_layer_model_projection",
        "per_layer_proj_norm": "per_layer_projection_norm",
        "attn_norm": "input_layernorm",
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    },
}
_BARE_PARAMETERS = {
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    "ffn_down_exps.weight": "experts.down_proj",
}


def logits(path, ids):
    """Float32 [len(ids), vocabulary]. Quantised weights are decoded by `gguf`."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    keys = {name.removeprefix(f"{architecture}."): field.contents() for name, field in reader.fields.items()}
    tensors = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}

    model, state = {"gemma4": _gemma4, "apertus": _apertus}[architecture](transformers, keys, tensors)
    state["lm_head.weight"] = tensors.pop("output.weight", tensors["token_embd.weight"])
    state |= {_parameter(architecture, name): values for name, values in tensors.items()}
    # Strict, so a weight that is missing or left over is an error.
    model.float().load_state_dict({name: torch.tensor(values, dtype=torch.float32) for name, values in state.items()})
    with torch.no_grad():
        return model.eval()(torch.tensor([[int(token) for token in ids]])).logits[0].numpy()


def _parameter(architecture, name):
    block, local = re.fullmatch(r"(?:blk\.(\d+)\.)?(.*)", name).groups()
    module, _, kind = local.partition(".")
    prefix = "model." if block is None else f"model.layers.{block}."
    return prefix + (_BARE_PARAMETERS.get(local) or f"{_MODULES[architecture][module]}.{kind}")


def _per_block(keys, name):
    return np.broadcast_to(keys[name], keys["block_count"]).tolist()


def _common_config(keys):
    return {
        "vocab_size": len(keys["tokenizer.ggml.tokens"]),
        "hidden_size": keys["embedding_length"],
        "intermediate_size": _per_block(keys, "feed_forward_length")[0],
        "num_hidden_layers": keys["block_count"],
        "num_attention_heads": keys["attention.head_count"],
        "num_key_value_heads": _per_block(keys, "attention.head_count_kv")[0],
        "max_position_embeddings": keys["context_length"],
        "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
        "tie_word_embeddings": False,
        "attn_implementation": "eager",
        "dtype": "float32",
    }


def _apertus(transformers, keys, tensors):
    rope = {"rope_type": "default", "rope_theta": keys["rope.freq_base"]}
    state = {
        f"model.layers.{block}.mlp.act_fn.{name}": [value] if name.startswith("alpha") else value
        for name in ("alpha_p", "alpha_n", "beta", "eps")
        for block, value in enumerate(_per_block(keys, f"xielu.{name}"))
    }
    config = transformers.ApertusConfig(**_common_config(keys), rope_parameters=rope)
    return transformers.ApertusForCausalLM(config), state


def _gemma4(transformers, keys, tensors):
    sliding, blocks = keys["attention.sliding_window_pattern"], keys["block_count"]
    shared, first_global = keys["attention.shared_kv_layers"], sliding.index(False)
    for block in range(blocks - shared, blocks):
        for unused in ("attn_k", "attn_v", "attn_k_norm"):
            tensors.pop(f"blk.{block}.{unused}.weight", None)
    hidden = _per_block(keys, "feed_forward_length")
    turning = float(np.mean(tensors.pop("rope_freqs.weight") == 1))

    config = transformers.Gemma4TextConfig(
        **_common_config(keys),
        layer_types=["sliding_attention" if slides else "full_attention" for slides in sliding],
        sliding_window=keys["attention.sliding_window"],
        head_dim=keys["attention.key_length_swa"],
        global_head_dim=keys["attention.key_length"],
        num_global_key_value_heads=_per_block(keys, "attention.head_count_kv")[first_global],
        attention_k_eq_v=f"blk.{first_global}.attn_v.weight" not in tensors,
        num_kv_shared_layers=shared,
        use_double_wide_mlp=hidden[-1] != hidden[0],
        vocab_size_per_layer_input=len(keys["tokenizer.ggml.tokens"]),
        hidden_size_per_layer_input=keys["embedding_length_per_layer_input"],
        enable_moe_block="expert_count" in keys,
        num_experts=keys.get("expert_count"),
        top_k_experts=keys.get("expert_used_count"),
        moe_intermediate_size=keys.get("expert_feed_forward_length"),
        final_logit_softcapping=keys["final_logit_softcapping"],
        rope_parameters={
            "sliding_attention": {"rope_type": "default", "rope_theta": keys["rope.freq_base_swa"]},
            "full_attention": {
                "rope_type": "proportional",
                "partial_rotary_factor": turning,
                "rope_theta": keys["rope.freq_base"],
            },
        },
    )
    return transformers.Gemma4ForCausalLM(config), {}
