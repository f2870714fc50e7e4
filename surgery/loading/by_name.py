"""What llama.cpp's loader decides by an architecture's name, where the mathematics would allow more."""

from surgery.loading.tensors import OLLAMA_EXPERT_SCALES

_LLAMAS = "llama deci granite granitemoe mistral3"
_QWEN_HYBRIDS, _MAMBAS = "qwen35 qwen35moe qwen3next", "nemotron_h nemotron_h_moe granitehybrid"
_PLAIN = f"{_LLAMAS} qwen2 qwen3 qwen3moe gemma3 apertus phi3 smollm3 glm4moe gpt-oss"
_NARROW_EXPERTS = "qwen3moe gemma4 qwen35moe qwen3next nemotron_h_moe gpt-oss glm4moe deepseek2"
# Tensors that only some architectures may have, and which.
ONLY_IN = {
    name: architectures.split()
    for names, architectures in {
        "attn_q.bias attn_k.bias attn_v.bias": f"{_PLAIN} {_QWEN_HYBRIDS} {_MAMBAS} lfm2",
        "attn_qkv.weight": f"{_PLAIN} {_QWEN_HYBRIDS} {_MAMBAS} lfm2 gpt2",
        "attn_qkv.bias": f"{_PLAIN} gpt2",
        "attn_output.bias": f"{_LLAMAS} {_MAMBAS} apertus gpt2 gpt-oss",
        "ffn_gate.bias": f"{_LLAMAS} gpt2 granitehybrid",
        "ffn_up.bias ffn_down.bias": f"{_LLAMAS} {_MAMBAS} gpt2",
        "attn_norm.bias ffn_norm.bias output_norm.bias": "gpt2",
        "attn_q_norm.bias attn_k_norm.bias": "apertus",
        "output.bias": "qwen2",
        "cls.output.weight": "qwen3",
        "ffn_gate_inp.weight": f"llama granite granitemoe granitehybrid mistral3 {_NARROW_EXPERTS}",
        "ffn_gate_up_exps.weight": "gemma4 deepseek2 qwen35moe qwen3next",
        "ffn_gate_inp.bias ffn_gate_exps.bias ffn_up_exps.bias ffn_down_exps.bias": "gpt-oss",
        "exp_probs_b.bias": "glm4moe deepseek2 nemotron_h_moe",
        "ssm_dt.bias": f"{_QWEN_HYBRIDS} {_MAMBAS}",
        "ssm_conv1d.bias": _MAMBAS,
        "rope_freqs.weight": f"{_LLAMAS} apertus gemma4 granitehybrid",
        "rope_factors_short.weight rope_factors_long.weight": f"{_LLAMAS} apertus phi3",
        "dense_2.weight dense_2.bias": "lfm2",
        "output.scale output.input_scale ffn_gate_up_exps.scale ffn_gate_up_exps.input_scale": "",
        "ssm_ba.scale shortconv.in_proj.scale shortconv.out_proj.scale": "",
        f"cls.output.bias dense_3.weight {OLLAMA_EXPERT_SCALES}": "",
    }.items()
    for name in names.split()
}
APPLIES_MLP_SCALES = ("llama", "qwen3", "qwen3moe", "gemma4", "qwen35", "qwen35moe", "nemotron_h", "nemotron_h_moe")
HAS_OWN_EXPERT_WIDTH = _NARROW_EXPERTS.split()
HEADS_FILL_THE_WIDTH = ("lfm2", "qwen2", "phi3", "gpt2")
NEEDS_EXPERTS = ("gpt-oss", "glm4moe")
NEEDS_BIASES = {"gpt2": ("attn_qkv", "attn_output", "ffn_up", "ffn_down"), "gpt-oss": ("attn_output", "ffn_gate_inp")}
# In its own files, before llama.cpp sees them.
MENDED_BY_OLLAMA = ("gemma3", "gemma4", "mistral3", *_QWEN_HYBRIDS.split())
