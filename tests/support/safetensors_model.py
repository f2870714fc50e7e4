"""A tiny model laid out as Hugging Face publishes it, made without torch by undoing a conversion."""

import json
import re

import gguf
import ml_dtypes  # noqa: F401 - gives NumPy the bfloat16 type
import numpy as np
from safetensors.numpy import save_file

from testkit.checkpoints import tokenizer_json
from tests.support.tiny import CONTEXT, VOCABULARY

_LLAMA = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000,
}
_YARN = {"rope_type": "yarn", "rope_theta": 5000, "factor": 4, "original_max_position_embeddings": 64}
_GRANITE = _LLAMA | {"embedding_multiplier": 6, "residual_multiplier": 0.5, "attention_multiplier": 1.5 / 16}
_GRANITE |= {"logits_scaling": 2, "tie_word_embeddings": True}
CONFIGS = {
    "llama": _LLAMA,
    "llama-biases": _LLAMA | {"attention_bias": True, "mlp_bias": True},
    "llama-linear": _LLAMA | {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama-yarn": _LLAMA | {"rope_theta": None, "rope_parameters": _YARN},
    "qwen2": _LLAMA | {"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": False},
    "qwen3": _LLAMA | {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "granite": _GRANITE | {"model_type": "granite"},
    "granitemoe": _GRANITE | {"model_type": "granitemoe", "num_local_experts": 4, "num_experts_per_tok": 2},
    "smollm3": _LLAMA | {"model_type": "smollm3", "num_hidden_layers": 9, "pad_token_id": 0},
    "gpt2": {
        "model_type": "gpt2",
        "vocab_size": VOCABULARY,
        **{"n_embd": 64, "n_inner": 192, "n_layer": 4, "n_head": 4, "n_positions": CONTEXT},
    },
}
_LLAMA_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "model.layers.{}.input_layernorm",
    "ffn_norm": "model.layers.{}.post_attention_layernorm",
    "attn_output": "model.layers.{}.self_attn.o_proj",
    **{f"attn_{name}": f"model.layers.{{}}.self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"model.layers.{{}}.self_attn.{name}_norm" for name in "qk"},
    **{f"ffn_{name}": f"model.layers.{{}}.mlp.{name}_proj" for name in ("gate", "up", "down")},
    "ffn_gate_inp": "model.layers.{}.block_sparse_moe.router.layer",
    "ffn_gate_exps": "model.layers.{}.block_sparse_moe.input_linear",
    "ffn_down_exps": "model.layers.{}.block_sparse_moe.output_linear",
}
_GPT2_NAMES = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "attn_norm": "transformer.h.{}.ln_1",
    "attn_qkv": "transformer.h.{}.attn.c_attn",
    "attn_output": "transformer.h.{}.attn.c_proj",
    "ffn_norm": "transformer.h.{}.ln_2",
    "ffn_up": "transformer.h.{}.mlp.c_fc",
    "ffn_down": "transformer.h.{}.mlp.c_proj",
}


def safetensors_model(folder, source, *, dtype="float32", config=None, tokenizer=None, tensors=None, shards=1):
    """Write the tiny GGUF `source`, whose stem is one of `CONFIGS`, into `folder`. None drops an entry."""
    settings = _without_none(CONFIGS[source.stem] | (config or {}))
    weights = {name: values.astype(dtype, order="C") for name, values in _weights(source)}
    weights = _without_none(weights | (tensors or {}))

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer_json() | (tokenizer or {})))
    files = ["model.safetensors"] if shards == 1 else [f"model-{n + 1}-of-{shards}.safetensors" for n in range(shards)]
    weight_map = {name: files[index % shards] for index, name in enumerate(weights)}
    for file in files:
        save_file(
            {name: weights[name] for name in weights if weight_map[name] == file}, folder / file, {"format": "pt"}
        )
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def _weights(source):
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(source).tensors}
    for tensor in tensors.values():
        block, module, kind = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(\w+)", tensor.name).groups()
        values = np.array(tensor.data)
        if source.stem == "gpt2" and block is not None:
            values = values.T
        if module == "ffn_up_exps":
            continue
        if module == "ffn_gate_exps":
            values = np.concatenate([values, tensors[tensor.name.replace("gate", "up")].data], axis=1)
        if source.stem.startswith(("llama", "granite", "smollm3")) and module in ("attn_q", "attn_k"):
            rows = np.arange(len(values)).reshape(-1, 16)
            values = values[np.hstack([rows[:, 0::2], rows[:, 1::2]]).ravel()]
        yield f"{(_GPT2_NAMES if source.stem == 'gpt2' else _LLAMA_NAMES)[module].format(block)}.{kind}", values


def _without_none(entries):
    return {name: value for name, value in entries.items() if value is not None}
