"""What each tensor of a block is for, by its name."""

import re
from enum import Enum
from functools import lru_cache


class Role(Enum):
    ATTENTION = "attention"
    ATTENTION_NORM = "attention norm"  # on the residual stream, before or after the sublayer
    MLP = "MLP"
    MLP_NORM = "MLP norm"
    BLOCK = "block"  # belongs to neither sublayer
    RECURRENT = "recurrent"
    PREDICTION = "prediction"  # a multi-token-prediction head
    UNKNOWN = "unknown"


LATENT_STEMS = "attn_q_a attn_q_a_norm attn_q_b attn_kv_a_mqa attn_kv_a_norm attn_k_b attn_v_b attn_kv_b"
_STEMS = {
    Role.ATTENTION: f"attn_q attn_k attn_v attn_qkv attn_output attn_q_norm attn_k_norm attn_sinks {LATENT_STEMS}",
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
