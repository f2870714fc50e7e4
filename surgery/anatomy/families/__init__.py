"""Each architecture is one TOML file in this folder, named as `general.architecture`. These records are its fields.

A file that is `like` another starts from that one's traits, `[mixture]` and `[llama_cpp]`. It takes neither `[ollama]`
nor `[checkpoints]`, since support there goes by the name alone. A checkpoint may be `like` an earlier one of its file,
to whose `defaults` it adds.
"""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from surgery.anatomy import recurrence as mixers
from surgery.anatomy.recurrence import Recurrence
from surgery.anatomy.roles import LATENT_STEMS, stem_of

_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Mixture:
    """How an architecture's experts differ from llama's, and which keys llama.cpp reads for them."""

    # "chosen" is a softmax over the chosen scores alone, which routing groups do not go with.
    gating: Literal["softmax", "sigmoid", "chosen"] = "softmax"
    stated_gating: bool = False  # expert_gating_func overrides that
    stated_weights: bool = False  # expert_weights_norm, false unless stated, and expert_weights_scale
    selection_bias: Literal["none", "optional", "required"] = "none"
    # A shared expert, of a stated width or as wide as a stated count of experts. A "gated" one has a scalar gate.
    shared: Literal["none", "width", "count", "gated"] = "none"
    gated: bool = True  # the experts, and the shared one, have a gate matrix
    biased: bool = False
    latent: bool = False  # moe_latent_size narrows the routed experts' input and output
    leading_dense: bool = False  # the first leading_dense_block_count blocks have a dense MLP instead


@dataclass(frozen=True)
class LoaderRules:
    """What llama.cpp decides by an architecture's name, where the mathematics would allow more."""

    # Optional tensors, without `blk.N.`: more and fewer than those that `surgery.loading.llama_cpp` takes as usual.
    takes: Sequence[str] = ()
    refuses: Sequence[str] = ()
    needs_biases: Sequence[str] = ()  # by stem, in every block
    needs_keys: Sequence[str] = ()
    experts: Literal["none", "optional", "required"] = "none"
    own_expert_width: bool = False  # from expert_feed_forward_length, and not from feed_forward_length
    applies_mlp_scales: bool = False
    heads_fill_width: bool = False
    skips_prediction_from: int | None = None  # the oldest build known to skip its multi-token-prediction heads
    blocks_at_70b: int | None = None  # llama-quantize gives a model of this many more bits for its values


@dataclass(frozen=True)
class OllamaRules:
    own_engine: bool = False  # 0.24 runs it without llama.cpp
    mends: bool = False  # it puts its own files into llama.cpp's layout at load
    defaults: bool = False  # its converter has left keys out, which it supplies at load


@dataclass(frozen=True)
class CheckpointRules:
    """How the safetensors models of one `model_type` are spelt. Settings are those of their config.json."""

    reader: str = "ConfigReader"  # the class in `surgery.sources.importer` that reads the settings
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of settings, where they are not Qwen2's
    spellings: Mapping[str, str] = field(default_factory=dict)  # by the usual name of a setting, its own
    only: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # the values of a setting that can be carried over
    keys: Mapping[str, str] = field(default_factory=dict)  # more keys, each with the setting that has its count
    ships_code: bool = False  # it is published with its own Python, so an `auto_map` is no sign of other mathematics
    # "flags" are attention_bias and mlp_bias. With "qkv flag", the first does not cover the attention's output.
    biases: Literal["none", "qkv", "qkv flag", "flags"] = "none"
    whole_heads: bool = False  # its heads must fill its width
    slides: bool = False  # sliding_window applies
    rope_types: Sequence[str] = ("default", "linear", "yarn")
    unrounded_yarn: bool = False  # `truncate` may be false, though llama.cpp rounds YaRN's bounds all the same
    experts: bool = False
    sigmoid: bool = False  # it routes by sigmoid and a bias, in a family where a key says so
    norms_from_zero: bool = False  # a norm multiplies by one more than its weight
    transposed: Literal["none", "matrices", "experts"] = "none"  # those of its blocks have a column for each output
    alternating_gates: bool = False  # the gate and up rows of a fused tensor take turns, and are not its two halves
    keeps_experts_fused: bool = False  # as llama.cpp's converter does
    merges_characters: bool = False  # its SentencePiece vocabulary is recorded with merges, and not with scores
    shown_tokens: Sequence[str] = ()  # special tokens that llama.cpp must print, for its parser of replies


@dataclass(frozen=True)
class Family:
    """How an architecture's blocks differ from llama's. Shared code asks for these traits, never for a name."""

    mathematics: str = "Transformer"  # the class in `engine.architectures` that runs it
    activation: Literal["silu", "gelu", "relu2"] = "silu"
    adjacent_rope: bool = False  # RoPE pairs neighbours, so conversion reorders the rows of attn_q and attn_k
    fused_qkv: bool = False
    qk_norm: bool = False
    optional_qk_norm: bool = False
    whole_qk_norm: bool = False  # those norms are over all the heads together
    sinks: bool = False  # each head has one more score, of no value
    latent_attention: bool = False  # keys and values come from a latent that all heads share
    sandwich_norms: bool = False  # a norm on each sublayer's result too
    mlp_norm: str = "ffn_norm"  # the stem of the norm before the MLP
    recurrence: type[Recurrence] | None = None  # the mixer of the blocks that have no attention
    recurs_by_number: bool = False  # a period or a list says which those are, in place of a 0 in head_count_kv
    lone_sublayers: bool = False  # a block is a mixer or an MLP, so a 0 in a per-block array marks a kind and not a cut
    gated_attention: bool = False  # attn_q gives each head a gate too
    unpositioned: bool = False  # attention has no RoPE, whatever the keys say
    plain_epsilon: bool = False  # layer_norm_epsilon stands in where the RMS norm has no key of its own
    output_norm: str = "output_norm"
    separate_gate: bool = True
    optional_v: bool = False  # without attn_v, the values come from attn_k
    dense_beside_experts: bool = False
    alike_blocks: bool = True  # any attention and any MLP can form a block, at any number
    per_block_shapes: bool = False  # llama.cpp honours the head counts and the MLP width of each block
    fused_gate: bool = False  # the gate is the first half of ffn_up
    has_tail: bool = False  # a block may have tensors that belong to neither sublayer
    experts_share_width: bool = False  # with no width of their own, the experts in use divide the MLP's among them
    windows: Literal["none", "period", "array"] = "none"  # how llama.cpp reads sliding_window_pattern
    window_period: int = 6  # where that key is absent: the last block of each period is global
    width_scaled_at: int | None = None  # the block count at which attention is scaled by width over heads
    idle_attention: Literal["zeroed", "stub", "dropped"] = "zeroed"  # the least that llama.cpp runs
    uneven_twin: str | None = None  # the same mathematics, under a name that has per-block shapes
    untied: bool = False  # the embedding never stands in for `output`
    layer_norms: bool = False  # its norms take the mean off, and have biases
    learned_positions: bool = False  # a table, in place of RoPE
    partial_rope: bool = False  # RoPE may cover only part of a head
    sectioned_rope: bool = False  # its pairs are dealt in turn to the three coordinates of a place in an image
    one_rope: bool = False  # sliding blocks have the global ones' RoPE, scaling included
    nope_period: int = 0  # the last block of each such period has no RoPE
    stated_yarn: bool = False  # YaRN's two bounds and its magnitude have keys
    equal_mscales: bool = True  # in latent attention, YaRN's mscale is its mscale_all_dim, and not 1
    temperature_length: str | None = None  # the key of the length by which attention.temperature_scale counts
    proportional_rope: bool = False  # global blocks need `rope_freqs`, with a factor for every pair of a head
    softcap: float | None = None  # of the logits, where the file states none; None if it is never applied
    multipliers: bool = False  # Granite's scale factors
    xielu: bool = False
    mixture: Mixture = Mixture()
    llama_cpp: LoaderRules = LoaderRules()
    ollama: OllamaRules = OllamaRules()
    checkpoints: Mapping[str, CheckpointRules] = field(default_factory=dict)  # by `model_type`

    def has_rope(self, block: int) -> bool:
        return not self.nope_period or (block + 1) % self.nope_period != 0

    def is_foreign(self, local_name: str) -> bool:
        """Whether a tensor belongs to a kind of attention that the family does not have."""
        stem = stem_of(local_name)
        return (stem == "attn_sinks" and not self.sinks) or (stem in LATENT_STEMS.split() and not self.latent_attention)


@cache
def _read(name: str) -> Family:
    stated = tomllib.loads((_FOLDER / f"{name}.toml").read_text(encoding="utf-8"))
    base = _read(stated.pop("like")) if "like" in stated else Family()
    if "recurrence" in stated:
        stated["recurrence"] = getattr(mixers, stated["recurrence"])
    stated["mixture"] = replace(base.mixture, **stated.get("mixture", {}))
    stated["llama_cpp"] = replace(base.llama_cpp, **stated.get("llama_cpp", {}))
    stated["ollama"] = OllamaRules(**stated.get("ollama", {}))
    checkpoints: dict[str, CheckpointRules] = {}
    for model_type, rules in stated.pop("checkpoints", {}).items():
        like = checkpoints[rules.pop("like")] if "like" in rules else CheckpointRules()
        checkpoints[model_type] = replace(like, **rules | {"defaults": {**like.defaults, **rules.get("defaults", {})}})
    return replace(base, checkpoints=checkpoints, **stated)


class _Families(Mapping[str, Family]):
    """Each is read when it is first asked for, since a command needs only one."""

    _names = tuple(sorted(path.stem for path in _FOLDER.glob("*.toml")))

    def __getitem__(self, name: str) -> Family:
        if name not in self._names:
            raise KeyError(name)
        return _read(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


FAMILIES = _Families()
UNKNOWN = Family(alike_blocks=False)  # all that may be assumed of any other architecture
