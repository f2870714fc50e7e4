"""From a model's config.json to its GGUF keys and the tensors it must have.

A setting that changes the mathematics is either carried over or refused. Defaults are those of `transformers`.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from surgery.support.console import warn
from surgery.support.errors import SurgeryError

_MAX_BLOCKS = _MAX_EXPERTS = 512  # llama.cpp's own limits


@dataclass(frozen=True)
class Source:
    """Where a GGUF tensor comes from."""

    name: str  # without the leading "model." or "transformer."
    shape: tuple[int, ...]  # as the source has it
    change: Literal["none", "transpose", "interleave", "upper rows", "lower rows"] = "none"

    @property
    def written_shape(self) -> tuple[int, ...]:
        if self.change in ("upper rows", "lower rows"):
            return (*self.shape[:-2], self.shape[-2] // 2, self.shape[-1])
        return self.shape[::-1] if self.change == "transpose" else self.shape


@dataclass
class Layout:
    architecture: str
    keys: dict[str, int | float | str]  # without the architecture's prefix
    vocabulary: int
    tied: bool
    tensors: dict[str, Source] = field(default_factory=dict)
    rope_freqs: np.ndarray | None = None

    def add(self, name: str, source: Source, *, bias: bool = False) -> None:
        self.tensors[f"{name}.weight"] = Source(f"{source.name}.weight", source.shape, source.change)
        if bias and source.change == "transpose":
            self.tensors[f"{name}.bias"] = Source(f"{source.name}.bias", source.shape[1:])
        elif bias:
            self.tensors[f"{name}.bias"] = Source(f"{source.name}.bias", source.shape[:1], source.change)


class _Settings:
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


@dataclass(frozen=True)
class _Dialect:
    """How a model type's config and weights differ from the plainest of their kind."""

    context: int = 32768
    head: int | None = None  # None: the width over the heads
    bias: Literal["flags", "qkv", "none"] = "none"
    interleaved: bool = False  # its GGUF rotates adjacent pairs, where the source rotates the two halves of a head
    qk_norm: bool = False
    whole_heads: bool = False  # llama.cpp holds its heads to the model's width
    multipliers: bool = False  # Granite's four
    experts: bool = False
    unturned_period: int = 0  # llama.cpp leaves the rotation out of the last block of each
    defaults: Mapping[str, Any] = field(default_factory=dict)
    scalings: tuple[str, ...] = ("default", "linear", "yarn")


_GRANITE = _Dialect(2048, bias="flags", interleaved=True, whole_heads=True, multipliers=True)
_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_DIALECTS = {
    "llama": _Dialect(2048, bias="flags", interleaved=True, scalings=(*_Dialect.scalings, "llama3")),
    "qwen2": _Dialect(bias="qkv", whole_heads=True),
    "qwen3": _Dialect(head=128, qk_norm=True),
    "granite": _GRANITE,
    "granitemoe": replace(_GRANITE, experts=True),
    "smollm3": _Dialect(
        interleaved=True,
        unturned_period=4,
        defaults={"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True},
    ),
}


def layout_of(config: dict[str, Any]) -> Layout:
    settings, model_type = _Settings(config), config.get("model_type")
    if model_type not in (*_DIALECTS, "gpt2"):
        raise SurgeryError(f"its model_type is {model_type}, and the importer takes {', '.join(_DIALECTS)} and gpt2.")
    settings.only("quantization_config")
    settings.only("auto_map", {})  # the model's own code could compute anything
    settings.only("is_causal", True)
    return _gpt2(settings) if model_type == "gpt2" else _llama_like(settings, model_type)


def _llama_like(settings: _Settings, architecture: str) -> Layout:
    dialect = _DIALECTS[architecture]
    settings = _Settings({**dialect.defaults, **settings.values})
    blocks = settings.count("num_hidden_layers", most=_MAX_BLOCKS)
    if period := dialect.unturned_period:
        settings.only("no_rope_layer_interval", period)
        settings.only_by_block("no_rope_layers", lambda index: int((index + 1) % period != 0), blocks)
    width, hidden = settings.count("hidden_size"), settings.count("intermediate_size")
    heads = settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", heads)
    head = settings.count("head_dim", dialect.head or width // heads, most=1 << 16)
    if heads % kv_heads or head % 2:
        raise SurgeryError(f"its {heads} heads of size {head} over {kv_heads} KV heads do not form an attention.")
    settings.only("hidden_act", "silu", "swish")
    settings.only("rope_interleaved", False)
    settings.only("use_sliding_window", False)
    settings.only_by_block("layer_types", lambda _: "full_attention", blocks)
    if dialect.bias == "none":
        settings.only("attention_bias", False)
    if dialect.whole_heads and heads * head != width:
        settings.only("head_dim")

    keys: dict[str, int | float | str] = {
        "block_count": blocks,
        "context_length": settings.count("max_position_embeddings", dialect.context),
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": settings.number("rms_norm_eps", 1e-6),
        "rope.dimension_count": head,
    }
    if dialect.multipliers:
        keys |= {key: settings.number(name, 1) for key, name in _MULTIPLIERS.items()}
    experts = settings.count("num_local_experts", 8, most=_MAX_EXPERTS) if dialect.experts else 0
    if experts:
        keys |= {"expert_count": experts, "expert_used_count": settings.count("num_experts_per_tok", 2, most=experts)}
    layout = Layout(architecture, keys, settings.count("vocab_size"), settings.flag("tie_word_embeddings"))
    _add_rope(layout, settings, head)

    attention_bias = dialect.bias == "flags" and settings.flag("attention_bias")
    qkv_bias = attention_bias or dialect.bias == "qkv"
    mlp_bias = dialect.bias == "flags" and settings.flag("mlp_bias")
    rotated: Literal["none", "interleave"] = "interleave" if dialect.interleaved else "none"
    layout.add("token_embd", Source("embed_tokens", (layout.vocabulary, width)))
    for index in range(blocks):
        block, attn, mlp = f"blk.{index}", f"layers.{index}.self_attn", f"layers.{index}.mlp"
        layout.add(f"{block}.attn_norm", Source(f"layers.{index}.input_layernorm", (width,)))
        layout.add(f"{block}.attn_q", Source(f"{attn}.q_proj", (heads * head, width), rotated), bias=qkv_bias)
        layout.add(f"{block}.attn_k", Source(f"{attn}.k_proj", (kv_heads * head, width), rotated), bias=qkv_bias)
        layout.add(f"{block}.attn_v", Source(f"{attn}.v_proj", (kv_heads * head, width)), bias=qkv_bias)
        layout.add(f"{block}.attn_output", Source(f"{attn}.o_proj", (width, heads * head)), bias=attention_bias)
        if dialect.qk_norm:
            layout.add(f"{block}.attn_q_norm", Source(f"{attn}.q_norm", (head,)))
            layout.add(f"{block}.attn_k_norm", Source(f"{attn}.k_norm", (head,)))
        layout.add(f"{block}.ffn_norm", Source(f"layers.{index}.post_attention_layernorm", (width,)))
        if experts:
            _add_experts(layout, index, experts, hidden, width)
            continue
        layout.add(f"{block}.ffn_gate", Source(f"{mlp}.gate_proj", (hidden, width)), bias=mlp_bias)
        layout.add(f"{block}.ffn_up", Source(f"{mlp}.up_proj", (hidden, width)), bias=mlp_bias)
        layout.add(f"{block}.ffn_down", Source(f"{mlp}.down_proj", (width, hidden)), bias=mlp_bias)
    layout.add("output_norm", Source("norm", (width,)))
    layout.add("output", Source("lm_head", (layout.vocabulary, width)))
    return layout


def _add_experts(layout: Layout, index: int, experts: int, hidden: int, width: int) -> None:
    block, moe, fused = f"blk.{index}", f"layers.{index}.block_sparse_moe", (experts, 2 * hidden, width)
    layout.add(f"{block}.ffn_gate_inp", Source(f"{moe}.router.layer", (experts, width)))
    layout.add(f"{block}.ffn_gate_exps", Source(f"{moe}.input_linear", fused, "upper rows"))
    layout.add(f"{block}.ffn_up_exps", Source(f"{moe}.input_linear", fused, "lower rows"))
    layout.add(f"{block}.ffn_down_exps", Source(f"{moe}.output_linear", (experts, width, hidden)))


def _add_rope(layout: Layout, settings: _Settings, head: int) -> None:
    # transformers 5 gathers in rope_parameters what earlier versions kept in rope_theta and rope_scaling.
    section = "rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters"
    if not isinstance(settings.values.get(section), dict):
        settings.only(section)
    rope = _Settings(settings.values.get(section, {}))
    for place in (settings, rope):
        place.only("partial_rotary_factor", 1)
    base = layout.keys["rope.freq_base"] = rope.number("rope_theta", settings.number("rope_theta", 10000))
    original = rope.count("original_max_position_embeddings", int(layout.keys["context_length"]))

    type_key = "rope_type" if "rope_type" in rope.values else "type"
    rope.only(type_key, *_DIALECTS[layout.architecture].scalings)
    kind = rope.values.get(type_key)
    if kind in ("linear", "yarn"):
        layout.keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.number("factor")}
    if kind == "yarn":
        # llama.cpp reads none of these from the file.
        for name, usual in {"beta_fast": 32, "beta_slow": 1, "truncate": True}.items():
            rope.only(name, usual)
        for name in ("attention_factor", "mscale", "mscale_all_dim"):
            rope.only(name)
        if rope.number("factor") < 1:
            rope.only("factor")
        layout.keys["rope.scaling.original_context_length"] = original
    if kind == "llama3":
        # Pairs that turn often within the original length keep their speed, slow ones are slowed by the whole factor.
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        turns = original * base ** (-np.arange(0, head, 2) / head) / (2 * math.pi)
        kept = np.interp(turns, [low, high], [0, 1])
        layout.rope_freqs = (1 / (kept + (1 - kept) / rope.number("factor"))).astype(np.float32)


def _gpt2(settings: _Settings) -> Layout:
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
    layout = Layout("gpt2", keys, settings.count("vocab_size", 50257), settings.flag("tie_word_embeddings", True))

    layout.add("token_embd", Source("wte", (layout.vocabulary, width)))
    layout.add("position_embd", Source("wpe", (positions, width)))
    for index in range(blocks):
        block, layer = f"blk.{index}", f"h.{index}"
        layout.add(f"{block}.attn_norm", Source(f"{layer}.ln_1", (width,)), bias=True)
        layout.add(f"{block}.attn_qkv", Source(f"{layer}.attn.c_attn", (width, 3 * width), "transpose"), bias=True)
        layout.add(f"{block}.attn_output", Source(f"{layer}.attn.c_proj", (width, width), "transpose"), bias=True)
        layout.add(f"{block}.ffn_norm", Source(f"{layer}.ln_2", (width,)), bias=True)
        layout.add(f"{block}.ffn_up", Source(f"{layer}.mlp.c_fc", (width, hidden), "transpose"), bias=True)
        layout.add(f"{block}.ffn_down", Source(f"{layer}.mlp.c_proj", (hidden, width), "transpose"), bias=True)
    layout.add("output_norm", Source("ln_f", (width,)), bias=True)
    layout.add("output", Source("lm_head", (layout.vocabulary, width)))
    return layout
