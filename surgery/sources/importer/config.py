"""From a model's config.json to its GGUF keys.

A setting that changes the mathematics is either carried over or refused. Defaults are those of `transformers`.
"""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from surgery.anatomy.families import FAMILIES, CheckpointRules
from surgery.support.console import warn
from surgery.support.errors import SurgeryError

_MAX_BLOCKS = _MAX_EXPERTS = 512  # llama.cpp's own limits
_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_RULES = {name: family.checkpoint for name, family in FAMILIES.items() if family.checkpoint}


@dataclass
class ModelConfig:
    architecture: str
    rules: CheckpointRules
    keys: dict[str, int | float | str]  # without the architecture's prefix
    vocabulary: int
    tied: bool
    biased: Sequence[str]  # the stems of the matrices that have a bias
    rope_freqs: np.ndarray | None = None


class _ConfigSection:
    """One object of config.json. Null counts as absent."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = {name: value for name, value in values.items() if value is not None}

    def count(self, name: str, default: int | None = None, *, most: int = 2**31 - 1) -> int:
        value = self.values.get(name, default)
        if type(value) is not int or not 0 < value <= most:
            raise SurgeryError(f"its config.json needs {name} from 1 to {most:,}, and has {json.dumps(value)}.")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.values.get(name, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e38:
            raise SurgeryError(f"its config.json needs a positive {name}, and has {json.dumps(value)}.")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        self.only(name, True, False)
        return bool(self.values.get(name, default))

    def only(self, name: str, *allowed: Any) -> None:
        if name in self.values and self.values[name] not in allowed:
            value = json.dumps(self.values[name])[:80]
            raise SurgeryError(f"its config.json sets {name} to {value}, which the importer cannot carry over.")

    def only_by_block(self, name: str, expected: Callable[[int], Any], blocks: int) -> None:
        """A list with an entry for each block. Tools that prune a model often leave it at its old length."""
        entries = self.values.get(name)
        if not isinstance(entries, list):
            self.only(name)
            return
        stale = (
            f"has {len(entries):,} entries in {name} but {blocks} in num_hidden_layers, as a pruned model's often does"
        )
        odd = next((index for index, entry in enumerate(entries) if entry != expected(index)), None)
        if odd is not None:
            found = (
                f"sets {name} to {json.dumps(entries[odd])[:80]} for block {odd}, which the importer cannot carry over"
            )
            advice = f" It also {stale}: keep only those of the blocks that remain." if len(entries) != blocks else ""
            raise SurgeryError(f"its config.json {found}.{advice}")
        if len(entries) != blocks:
            warn([f"the model's config.json {stale}. Its {blocks} blocks are imported as the list begins."])


def read_config(config: dict[str, Any]) -> ModelConfig:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in _RULES:
        raise SurgeryError(f"its model_type is {model_type}, and the importer takes {', '.join(_RULES)}.")
    rules = _RULES[model_type]
    settings = _ConfigSection({**rules.defaults, **_ConfigSection(config).values})
    settings.only("quantization_config")
    settings.only("auto_map", {})  # the model's own code could compute anything
    settings.only("is_causal", True)
    return (_gpt2 if rules.style == "gpt2" else _llama_like)(settings, model_type, rules)


def _llama_like(settings: _ConfigSection, architecture: str, rules: CheckpointRules) -> ModelConfig:
    family = FAMILIES[architecture]
    blocks = settings.count("num_hidden_layers", most=_MAX_BLOCKS)
    if period := family.nope_period:
        settings.only("no_rope_layer_interval", period)
        settings.only_by_block("no_rope_layers", lambda index: int((index + 1) % period != 0), blocks)
    width, hidden = settings.count("hidden_size"), settings.count("intermediate_size")
    heads = settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", heads)
    head = settings.count("head_dim", width // heads, most=1 << 16)
    if heads % kv_heads or head % 2:
        raise SurgeryError(f"its {heads} heads of size {head} over {kv_heads} KV heads do not form an attention.")
    settings.only("hidden_act", "silu", "swish")
    settings.only("rope_interleaved", False)
    settings.only("use_sliding_window", False)
    settings.only_by_block("layer_types", lambda _: "full_attention", blocks)
    if rules.biases == "none":
        settings.only("attention_bias", False)
    if (rules.whole_heads or family.llama_cpp.heads_fill_width) and heads * head != width:
        settings.only("head_dim")

    keys: dict[str, int | float | str] = {
        "block_count": blocks,
        "context_length": settings.count("max_position_embeddings", 32768),
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": settings.number("rms_norm_eps", 1e-6),
        "rope.dimension_count": head,
    }
    if family.multipliers:
        keys |= {key: settings.number(name, 1) for key, name in _MULTIPLIERS.items()}
    if rules.experts:
        experts = settings.count("num_local_experts", 8, most=_MAX_EXPERTS)
        keys |= {"expert_count": experts, "expert_used_count": settings.count("num_experts_per_tok", 2, most=experts)}
    biased = []
    if rules.biases == "qkv":
        biased += ["attn_q", "attn_k", "attn_v"]
    if rules.biases == "flags" and settings.flag("attention_bias"):
        biased += ["attn_q", "attn_k", "attn_v", "attn_output"]
    if rules.biases == "flags" and settings.flag("mlp_bias"):
        biased += ["ffn_gate", "ffn_up", "ffn_down"]
    vocabulary, tied = settings.count("vocab_size"), settings.flag("tie_word_embeddings")
    model = ModelConfig(architecture, rules, keys, vocabulary, tied, biased)
    _add_rope(model, settings, head)
    return model


def _add_rope(model: ModelConfig, settings: _ConfigSection, head: int) -> None:
    # transformers 5 gathers in rope_parameters what earlier versions kept in rope_theta and rope_scaling.
    section = "rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters"
    if not isinstance(settings.values.get(section), dict):
        settings.only(section)
    rope = _ConfigSection(settings.values.get(section, {}))
    for place in (settings, rope):
        place.only("partial_rotary_factor", 1)
    base = model.keys["rope.freq_base"] = rope.number("rope_theta", settings.number("rope_theta", 10000))
    original = rope.count("original_max_position_embeddings", int(model.keys["context_length"]))

    type_key = "rope_type" if "rope_type" in rope.values else "type"
    rope.only(type_key, *model.rules.rope_types)
    kind = rope.values.get(type_key)
    if kind in ("linear", "yarn"):
        model.keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.number("factor")}
    if kind == "yarn":
        # llama.cpp reads none of these from the file.
        for name, usual in {"beta_fast": 32, "beta_slow": 1, "truncate": True}.items():
            rope.only(name, usual)
        for name in ("attention_factor", "mscale", "mscale_all_dim"):
            rope.only(name)
        if rope.number("factor") < 1:
            rope.only("factor")
        model.keys["rope.scaling.original_context_length"] = original
    if kind == "llama3":
        # Pairs with many RoPE cycles in the original length keep their speed, slow ones are slowed by the whole factor.
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        cycles = original * base ** (-np.arange(0, head, 2) / head) / (2 * math.pi)
        kept = np.interp(cycles, [low, high], [0, 1])
        model.rope_freqs = (1 / (kept + (1 - kept) / rope.number("factor"))).astype(np.float32)


def _gpt2(settings: _ConfigSection, architecture: str, rules: CheckpointRules) -> ModelConfig:
    settings.only("activation_function", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
    settings.only("scale_attn_weights", True)
    settings.only("scale_attn_by_inverse_layer_idx", False)
    settings.only("add_cross_attention", False)
    blocks, width = settings.count("n_layer", most=_MAX_BLOCKS), settings.count("n_embd")
    hidden, positions = settings.count("n_inner", 4 * width), settings.count("n_positions", 1024)
    heads = settings.count("n_head")
    if width % heads:
        raise SurgeryError(f"its width of {width} does not divide into {heads} heads.")
    keys: dict[str, int | float | str] = {
        "block_count": blocks,
        "context_length": positions,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.layer_norm_epsilon": settings.number("layer_norm_epsilon", 1e-5),
    }
    vocabulary, tied = settings.count("vocab_size"), settings.flag("tie_word_embeddings")
    return ModelConfig(architecture, rules, keys, vocabulary, tied, FAMILIES[architecture].llama_cpp.needs_biases)
