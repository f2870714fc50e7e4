"""The architectures that the engine runs, by their `general.architecture`."""

from engine.architectures import apertus, deepseek, gemma3, gemma4, gpt2, gpt_oss, granite, llama, nemotron, phi3, qwen
from engine.architectures.transformer import Transformer

ARCHITECTURES: dict[str, type[Transformer]] = {
    "apertus": apertus.Apertus,
    "deci": llama.Llama,
    "deepseek2": deepseek.DeepSeek2,
    "gemma3": gemma3.Gemma3,
    "gemma4": gemma4.Gemma4,
    "glm4moe": Transformer,
    "gpt-oss": gpt_oss.GptOss,
    "gpt2": gpt2.Gpt2,
    "granite": granite.Granite,
    "granitehybrid": granite.Granite,
    "granitemoe": granite.Granite,
    "lfm2": Transformer,
    "llama": llama.Llama,
    "mistral3": llama.Llama,
    "nemotron_h": nemotron.NemotronH,
    "nemotron_h_moe": nemotron.NemotronH,
    "phi3": phi3.Phi3,
    "qwen2": qwen.Qwen2,
    "qwen3": qwen.Qwen3,
    "qwen3moe": qwen.Qwen3Moe,
    "qwen35": qwen.Qwen35,
    "qwen35moe": qwen.Qwen35,
    "qwen3next": qwen.Qwen35,
    "smollm3": llama.Llama,
}
