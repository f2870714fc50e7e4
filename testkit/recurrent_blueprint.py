"""Which blocks of a made-up hybrid are recurrent, and their mixers' tensors, as the converters write them."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from surgery.anatomy.families import Family
from surgery.anatomy.recurrence import DeltaNet, GroupedDeltaNet, ShortConvolution

Shape = tuple[int, ...]

ALWAYS_F32 = ("ssm_a", "ssm_d", "ssm_norm.weight", "ssm_conv1d.weight", "shortconv.conv.weight")


def is_recurrent(family: Family, keys: Mapping[str, Any], block: int) -> bool:
    if block >= keys["block_count"] - keys.get("nextn_predict_layers", 0):
        return False
    if family.recurs_by_number:
        return bool((block + 1) % keys["full_attention_interval"])
    if family.lone_sublayers and keys["feed_forward_length"][block]:
        return False
    return family.recurrence is not None and not keys["attention.head_count_kv"][block]


def mixer_shapes(family: Family, keys: Mapping[str, Any], optional: Collection[str]) -> dict[str, Shape]:
    """`optional` may name the fused matrices: attn_qkv_gate, ssm_beta_alpha, or Qwen3-Next's early ssm_in."""
    width = keys["embedding_length"]
    if family.recurrence is ShortConvolution:
        matrices = {"shortconv.in_proj": (3 * width, width), "shortconv.out_proj": (width, width)}
        return {"shortconv.conv": (width, keys["shortconv.l_cache"]), **matrices}
    inner, heads, groups, size = (
        keys[f"ssm.{n}"] for n in ("inner_size", "time_step_rank", "group_count", "state_size")
    )
    channels = inner + 2 * groups * size
    shapes: dict[str, Shape] = {"ssm_conv1d": (channels, keys["ssm.conv_kernel"]), "ssm_dt.bias": (heads,)}
    if family.recurrence in (DeltaNet, GroupedDeltaNet):
        fused = {name: channels + inner for name in ("attn_qkv_gate", "ssm_in") if name in optional}
        rows = fused or {"attn_qkv": channels, "attn_gate": inner}
        if family.recurrence is GroupedDeltaNet:
            rows["ssm_ba"] = 2 * heads
        elif "ssm_beta_alpha" in optional:
            rows["ssm_beta_alpha"] = 2 * heads
        else:
            rows |= {"ssm_beta": heads, "ssm_alpha": heads}
        shapes |= {"ssm_a": (heads,), "ssm_norm": (size,)}
    else:
        rows = {"ssm_in": inner + channels + heads}
        shapes |= {"ssm_conv1d.bias": (channels,), "ssm_a": (heads, 1), "ssm_d": (heads, 1)}
        shapes["ssm_norm"] = (groups, inner // groups)
    return shapes | {name: (count, width) for name, count in rows.items()} | {"ssm_out": (width, inner)}


def prediction_shapes(width: int) -> dict[str, Shape]:
    """What a multi-token-prediction head has beside an attention and an MLP."""
    return {"nextn.eh_proj": (width, 2 * width), **{f"nextn.{n}norm": (width,) for n in ("e", "h", "shared_head_")}}


def constant_values(name: str, shape: Shape, rng: np.random.Generator) -> np.ndarray | None:
    """For a mixer's tensor that stays F32. The rates run from a memory of a few tokens to one of a hundred."""
    if name.endswith("ssm_a"):
        return -rng.permuted(np.geomspace(0.01, 0.6, shape[0])).reshape(shape) * rng.uniform(0.8, 1.2, shape)
    if name.endswith(("ssm_conv1d.weight", "shortconv.conv.weight")):
        return rng.normal(0, 0.6, shape)
    return rng.uniform(0.6, 1.4, shape) if name.endswith(("ssm_d", "ssm_norm.weight")) else None
