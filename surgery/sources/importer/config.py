"""From a model's config.json to its GGUF keys, as far as its family's traits and `CheckpointRules` say.

A setting that changes the mathematics is either carried over or refused. Defaults are those of `transformers`.
"""

from typing import Any

import numpy as np

from surgery.anatomy.families import FAMILIES, CheckpointRules, Family
from surgery.loading.experts import GATING, SIGMOID, SOFTMAX
from surgery.sources.importer import rope
from surgery.sources.importer.settings import ConfigSection
from surgery.support.errors import SurgeryError

MAX_BLOCKS, _MAX_EXPERTS = 512, 1024
_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_QKV = ["attn_q.bias", "attn_k.bias", "attn_v.bias"]


class ConfigReader:
    """Reads a llama-like model's. A subclass in `readers` overrides the steps in which its family differs."""

    def __init__(self, settings: ConfigSection, architecture: str, rules: CheckpointRules) -> None:
        self.settings, self.architecture, self.rules = settings, architecture, rules
        self.keys: dict[str, Any] = {}  # without the architecture's prefix
        self.optional: list[str] = []  # the optional tensors that it has: by full name, or in any block that may
        self.unused: list[str] = []  # those that it may hold, and never applies
        self.constants: dict[str, np.ndarray] = {}  # the tensors that follow from the config
        self.has_experts = rules.experts
        self.vocabulary, self.tied = settings.count("vocab_size"), settings.flag("tie_word_embeddings")
        self.blocks = settings.count("num_hidden_layers", most=MAX_BLOCKS) if "num_hidden_layers" in settings else 0
        self.predictors = settings.count("num_nextn_predict_layers", 0, least=0)  # the blocks that follow those
        self.width = settings.count("hidden_size")
        self.read()

    @property
    def family(self) -> Family:
        return FAMILIES[self.architecture]

    @property
    def rope_size(self) -> int:
        return self.keys["rope.dimension_count"]

    def read(self) -> None:
        settings = self.settings
        for name, allowed in ({"hidden_act": ["silu", "swish"]} | dict(self.rules.only)).items():
            settings.only(name, *allowed)
        self.keys |= {
            "block_count": settings.count("num_hidden_layers", self.blocks or None),
            "context_length": settings.count("max_position_embeddings", 32768),
            "embedding_length": self.width,
            "feed_forward_length": self.mlp_width(),
        }
        self.read_attention()
        if self.family.multipliers:
            self.read_multipliers()
        if self.has_experts:
            self.read_experts()
        self.read_biases()
        self.read_rope()
        self.read_blocks()
        self.keys |= {key: settings.count(name) for key, name in self.rules.keys.items()}

    def mlp_width(self) -> int | list[int]:
        return self.settings.count("intermediate_size")

    def read_attention(self) -> None:
        settings = self.settings
        heads = settings.count("num_attention_heads")
        kv_heads = settings.count("num_key_value_heads", heads)
        head = settings.count("head_dim", self.width // heads, most=1 << 16)
        if heads % kv_heads or head % 2:
            raise SurgeryError(f"its {heads} heads of size {head} over {kv_heads} KV heads do not form an attention.")
        settings.only("use_sliding_window", False)
        if (self.rules.whole_heads or self.family.llama_cpp.heads_fill_width) and heads * head != self.width:
            settings.only("head_dim")
        self.keys |= {
            "attention.head_count": heads,
            "attention.head_count_kv": kv_heads,
            "attention.key_length": head,
            "attention.value_length": head,
            "attention.layer_norm_rms_epsilon": settings.number("rms_norm_eps", 1e-6),
            "rope.dimension_count": head,
        }
        if self.rules.slides and "sliding_window" in settings:
            self.keys["attention.sliding_window"] = settings.count("sliding_window")
        if self.family.optional_qk_norm and settings.flag("use_qk_norm"):
            self.optional += ["attn_q_norm.weight", "attn_k_norm.weight"]

    def read_multipliers(self) -> None:
        self.keys |= {key: self.settings.number(name, 1) for key, name in _MULTIPLIERS.items()}

    def read_experts(self) -> None:
        settings, keys, mixture = self.settings, self.keys, self.family.mixture
        experts = keys["expert_count"] = settings.count("num_local_experts", most=_MAX_EXPERTS)
        keys["expert_used_count"] = settings.count("num_experts_per_tok", most=experts)
        for name, usual in {"decoder_sparse_step": 1, "moe_layer_freq": 1, "mlp_only_layers": []}.items():
            settings.only(name, usual)
        if self.family.llama_cpp.own_expert_width:
            keys["expert_feed_forward_length"] = settings.count("moe_intermediate_size")
        if mixture.shared == "count":
            keys["expert_shared_count"] = settings.count("n_shared_experts", least=0)
        elif mixture.shared != "none" and (shared := settings.count("shared_intermediate_size", 0, least=0)):
            keys["expert_shared_feed_forward_length"] = shared
        if mixture.latent and "moe_latent_size" in settings:
            keys["moe_latent_size"] = settings.count("moe_latent_size")
        if mixture.leading_dense:
            keys["leading_dense_block_count"] = settings.count("first_k_dense_replace", least=0)
        self.read_routing()

    def read_routing(self) -> None:
        settings, keys, mixture = self.settings, self.keys, self.family.mixture
        is_sigmoid = self.rules.sigmoid or mixture.gating == "sigmoid"
        settings.only("scoring_func", "sigmoid" if is_sigmoid else "softmax")
        if mixture.stated_gating:
            keys[GATING] = SIGMOID if is_sigmoid else SOFTMAX
        if is_sigmoid:
            self.optional.append("exp_probs_b.bias")
        if mixture.stated_weights:
            keys["expert_weights_norm"] = settings.flag("norm_topk_prob", is_sigmoid)
            keys["expert_weights_scale"] = settings.number("routed_scaling_factor", 1)
        else:
            settings.only("norm_topk_prob", True)
            settings.only("routed_scaling_factor", 1)
        groups, used = settings.count("n_group", 1), settings.count("topk_group", 1)
        if used < groups:
            keys |= {"expert_group_count": groups, "expert_group_used_count": used}

    def read_biases(self) -> None:
        kind, flag = self.rules.biases, self.settings.flag
        self.optional += [f"{stem}.bias" for stem in self.family.llama_cpp.needs_biases]
        if kind == "none":
            self.settings.only("attention_bias", False)
        if kind == "qkv" or (kind != "none" and flag("attention_bias")):
            self.optional += _QKV
        if kind == "flags" and flag("attention_bias"):
            self.optional.append("attn_output.bias")
        if kind == "flags" and flag("mlp_bias"):
            self.optional += ["ffn_gate.bias", "ffn_up.bias", "ffn_down.bias"]

    def read_rope(self) -> None:
        self.add_rope(rope.section_of(self.settings))

    def add_rope(self, section: ConfigSection) -> None:
        reader = rope.RopeReader(self.settings, section, self.family, self.rules, self.keys)
        self.keys |= reader.keys
        self.constants |= reader.constants

    def read_blocks(self) -> None:
        """Which block is of what kind."""
        if period := self.family.nope_period:
            self.settings.only("no_rope_layer_interval", period)
            self.settings.only_by_block("no_rope_layers", lambda index: int((index + 1) % period != 0), self.blocks)
        period = self.family.window_period if self.family.windows == "period" else 1
        self.settings.only_by_block(
            "layer_types", lambda index: "sliding_attention" if (index + 1) % period else "full_attention", self.blocks
        )
