"""What each tensor of a block is for, and which ones each known architecture needs."""

import re
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache
from typing import Literal

from surgery.anatomy.recurrence import DeltaNet, GroupedDeltaNet, Mamba2, Recurrence, ShortConvolution


class Role(Enum):
    ATTENTION = "attention"
    ATTENTION_NORM = "attention norm"  # on the residual stream, before or after the sublayer
    MLP = "MLP"
    MLP_NORM = "MLP norm"
    BLOCK = "block"  # belongs to neither sublayer
    RECURRENT = "recurrent"
    PREDICTION = "prediction"  # a multi-token-prediction head
    UNKNOWN = "unknown"


_LATENT_STEMS = "attn_q_a attn_q_a_norm attn_q_b attn_kv_a_mqa attn_kv_a_norm attn_k_b attn_v_b attn_kv_b"
_STEMS = {
    Role.ATTENTION: f"attn_q attn_k attn_v attn_qkv attn_output attn_q_norm attn_k_norm attn_sinks {_LATENT_STEMS}",
    Role.ATTENTION_NORM: "attn_norm post_attention_norm",
    Role.MLP: "ffn_gate ffn_up ffn_down ffn_gate_inp ffn_gate_exps ffn_up_exps ffn_gate_up_exps ffn_down_exps "
    "ffn_gate_inp_shexp ffn_gate_shexp ffn_up_shexp ffn_down_shexp exp_probs_b ffn_latent_down ffn_latent_up",
    Role.MLP_NORM: "ffn_norm post_ffw_norm post_ffw_norm_1 post_ffw_norm_2 pre_ffw_norm_2",
    Role.BLOCK: "inp_gate proj post_norm layer_output_scale",
    Role.PREDICTION: "nextn",
}
_ROLES = {stem: role for role, stems in _STEMS.items() for stem in stems.split()}
_RECURRENT_PREFIXES = ("ssm_", "time_mix_", "channel_mix_", "shortconv")
_BLOCK_TENSOR = re.compile(r"blk\.(0|[1-9][0-9]{0,8})\.(.+)", re.S)

# What a KV donor needs to go on serving its readers once its own attention is cut.
KV_STEMS = ("attn_k", "attn_v", "attn_k_norm")


@lru_cache(maxsize=8192)
def split_name(name: str) -> tuple[int, str] | None:
    """`blk.3.attn_q.weight` as (3, "attn_q.weight"); None for a tensor outside the blocks."""
    match = _BLOCK_TENSOR.fullmatch(name)
    return (int(match[1]), match[2]) if match else None


def stem_of(local_name: str) -> str:
    """`attn_q` for `attn_q.weight`, `attn_q.bias` or `attn_q.scale`."""
    return local_name.partition(".")[0]


def is_per_expert(local_name: str) -> bool:
    """Whether the tensor's first axis runs over the experts. Gemma 4's router has a scale over the width instead."""
    stem = stem_of(local_name)
    return (stem.endswith("_exps") or stem in ("ffn_gate_inp", "exp_probs_b")) and local_name != "ffn_gate_inp.scale"


@lru_cache(maxsize=1024)
def role_of(local_name: str) -> Role:
    if local_name.startswith(_RECURRENT_PREFIXES):
        return Role.RECURRENT
    return _ROLES.get(stem_of(local_name), Role.UNKNOWN)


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
class Family:
    """How an architecture's blocks differ from llama's. Shared code asks for these traits, never for a name."""

    fused_qkv: bool = False
    qk_norm: bool = False
    optional_qk_norm: bool = False
    sinks: bool = False  # each head has one more score, of no value
    latent_attention: bool = False  # keys and values come from a latent that all heads share
    sandwich_norms: bool = False  # a norm on each sublayer's result too
    mlp_norm: str = "ffn_norm"  # the stem of the norm before the MLP
    mixture: Mixture = Mixture()
    recurrence: type[Recurrence] | None = None  # the mixer of the blocks that have no attention
    recurs_by_number: bool = False  # a period or a list says which those are, in place of a 0 in head_count_kv
    lone_sublayers: bool = False  # a block is a mixer or an MLP, so a 0 in a per-block array marks a kind and not a cut
    gated_attention: bool = False  # attn_q gives each head a gate too
    unpositioned: bool = False  # attention has no rotary embedding, whatever the keys say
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
    learned_positions: bool = False  # a table, in place of the rotary embedding
    partial_rope: bool = False  # a head may be turned only in part
    one_rope: bool = False  # sliding blocks turn as global ones do, scaling included
    unturned_period: int = 0  # the last block of each such period has no rotation
    stated_yarn: bool = False  # YaRN's two bounds and its magnitude have keys
    temperature_length: str | None = None  # the key of the length by which attention.temperature_scale counts
    proportional_rope: bool = False  # global blocks need `rope_freqs`, with a factor for every pair of a head
    softcap: float | None = None  # of the logits, where the file states none; None if it is never applied
    multipliers: bool = False  # Granite's scale factors
    xielu: bool = False
    ollama_defaults: bool = False  # Ollama's converter has left keys out, which Ollama supplies at load

    def turns(self, block: int) -> bool:
        return not self.unturned_period or (block + 1) % self.unturned_period != 0

    def is_foreign(self, local_name: str) -> bool:
        """Whether a tensor belongs to a kind of attention that the family does not have."""
        stem = stem_of(local_name)
        return (stem == "attn_sinks" and not self.sinks) or (
            stem in _LATENT_STEMS.split() and not self.latent_attention
        )


_GEMMA = Family(qk_norm=True, sandwich_norms=True, alike_blocks=False, partial_rope=True)
_QWEN35 = Family(
    recurrence=DeltaNet,
    recurs_by_number=True,
    gated_attention=True,
    qk_norm=True,
    partial_rope=True,
    mlp_norm="post_attention_norm",
)
_QWEN35_MOE = replace(_QWEN35, mixture=Mixture(shared="gated"), experts_share_width=True)
_NEMOTRON = Family(
    recurrence=Mamba2,
    lone_sublayers=True,
    unpositioned=True,
    plain_epsilon=True,
    mlp_norm="attn_norm",
    separate_gate=False,
)
_NEMOTRON_EXPERTS = Mixture(
    gating="sigmoid", stated_weights=True, selection_bias="required", shared="width", gated=False, latent=True
)
_DEEPSEEK = Mixture(
    stated_gating=True, stated_weights=True, selection_bias="optional", shared="count", leading_dense=True
)
FAMILIES = {
    "llama": Family(uneven_twin="deci"),
    "deci": Family(per_block_shapes=True, idle_attention="dropped"),
    "qwen2": Family(),
    "qwen3": Family(qk_norm=True),
    "qwen3moe": Family(qk_norm=True, experts_share_width=True),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35_MOE,
    "qwen3next": replace(_QWEN35_MOE, recurrence=GroupedDeltaNet),
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": replace(_NEMOTRON, mixture=_NEMOTRON_EXPERTS, experts_share_width=True),
    "lfm2": Family(recurrence=ShortConvolution, qk_norm=True, partial_rope=True, output_norm="token_embd_norm"),
    "granitehybrid": Family(recurrence=Mamba2, multipliers=True, partial_rope=True, mixture=Mixture(shared="width")),
    "gemma3": replace(_GEMMA, windows="period", width_scaled_at=62, softcap=0, ollama_defaults=True),
    "gemma4": replace(
        _GEMMA,
        optional_v=True,
        dense_beside_experts=True,
        per_block_shapes=True,
        has_tail=True,
        windows="array",
        idle_attention="stub",
        proportional_rope=True,
        softcap=30,
    ),
    "apertus": Family(qk_norm=True, separate_gate=False, untied=True, xielu=True),
    "phi3": Family(fused_qkv=True, separate_gate=False, fused_gate=True, partial_rope=True),
    "granite": Family(multipliers=True, mixture=Mixture(shared="width")),
    "granitemoe": Family(multipliers=True, mixture=Mixture(shared="width")),
    "gpt2": Family(fused_qkv=True, separate_gate=False, layer_norms=True, learned_positions=True),
    "gpt-oss": Family(
        sinks=True,
        mlp_norm="post_attention_norm",
        mixture=Mixture(gating="chosen", biased=True),
        windows="period",
        window_period=2,
        one_rope=True,
        untied=True,
    ),
    "deepseek2": Family(
        latent_attention=True, partial_rope=True, mixture=_DEEPSEEK, temperature_length="attention.temperature_length"
    ),
    "glm4moe": Family(
        optional_qk_norm=True,
        partial_rope=True,
        mlp_norm="post_attention_norm",
        mixture=replace(_DEEPSEEK, gating="sigmoid", selection_bias="required"),
    ),
    "smollm3": Family(unturned_period=4),
    "mistral3": Family(stated_yarn=True, temperature_length="rope.scaling.original_context_length"),
}
UNKNOWN = Family(alike_blocks=False)  # all that may be assumed of any other architecture
