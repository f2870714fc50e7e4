"""What a user would have without a fit: the types that llama-quantize gives each tensor under its usual presets."""

from collections import Counter
from collections.abc import Iterable, Mapping

from ablation.fit.sizes import Sizes, Structure
from ablation.probes.overflow import FLOAT16_MAX
from engine.tensor_types import block_shape
from surgery.anatomy import Anatomy
from surgery.plan.requantising import requantisable

# Each preset's type for a tensor that no rule names.
PRESETS = {
    "IQ2_XS": "IQ2_XS",
    "IQ2_M": "IQ2_S",
    "Q2_K": "Q2_K",
    "Q3_K_S": "Q3_K",
    "Q3_K_M": "Q3_K",
    "IQ4_XS": "IQ4_XS",
    "Q4_K_M": "Q4_K",
    "Q5_K_M": "Q5_K",
    "Q6_K": "Q6_K",
    "Q8_0": "Q8_0",
}
_FOR_NARROW_ROWS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "Q8_0": "Q8_0"}
_KINDS = {
    **dict.fromkeys(("attn_v.weight", "attn_qkv.weight", "attn_qkv_gate.weight", "attn_kv_b.weight"), "values"),
    **{"attn_k.weight": "attn_k", "attn_output.weight": "attn_output", "ffn_down": "down"},
}
_LOW = {"IQ2_XS": "Q2_K", "IQ2_M": "IQ3_S"}  # what these presets give the tensors that matter more


def preset_sizes(sizes: Sizes, largest_weights: Mapping[str, float]) -> dict[str, int]:
    """In bytes, but for those that llama-quantize would refuse."""
    anatomy, layout = Anatomy.of(sizes.file), sizes.layout(Structure())
    too_large = [tensor for tensor, weight in largest_weights.items() if weight > FLOAT16_MAX]
    rules = {name: preset_types(anatomy, name) for name in PRESETS}
    return {
        name: layout.file_bytes(types)
        for name, types in rules.items()
        if not any(types[tensor] == "F16" for tensor in too_large)
    }


def nearest_presets(presets: Mapping[str, int], parent_bytes: int, file_sizes: Iterable[int]) -> dict[str, int]:
    """The nearest on each side of each file, or only one that is within 1%."""
    by_size, near = {size: name for name, size in presets.items()}, set[int]()
    smaller = sorted(size for size in by_size if size < parent_bytes)
    for size in file_sizes:
        sides = [n for n in smaller if n <= size][-1:] + [n for n in smaller if n >= size][:1]
        near.update([n for n in sides if abs(n - size) <= size / 100][:1] or sides)
    return {by_size[size]: size for size in sorted(near)}


def preset_types(anatomy: Anatomy, preset: str) -> Mapping[str, str]:
    tensors = requantisable(anatomy)
    kinds = {tensor.name: _kind(tensor.name, "output.weight" not in anatomy.tensors) for tensor in tensors}
    totals, seen, types = Counter(kinds.values()), Counter[str](), {}
    # It goes through the blocks in order, and through a block by name.
    for tensor in sorted(tensors, key=lambda tensor: (_block(tensor.name), tensor.name)):
        kind, columns = kinds[tensor.name], tensor.shape[-1]
        by_block = kind == "down" and anatomy.experts > 1 and preset not in _LOW
        place = _block(tensor.name) if by_block else seen[kind]
        count = len(anatomy.blocks) if kind == "down" else totals[kind]
        chosen = "Q8_0" if kind == "output" and columns % 256 else _rule(anatomy, preset, kind, place, count)
        if columns % block_shape(chosen := chosen or PRESETS[preset])[0]:
            chosen = "F16" if columns % 32 else _FOR_NARROW_ROWS.get(chosen, "IQ4_NL")
        types[tensor.name] = chosen
        seen[kind] += 1
    return types


def _block(name: str) -> int:
    return int(name.split(".")[1]) if name.startswith("blk.") else -1


def _kind(name: str, is_tied: bool) -> str:
    """The tables go by their whole names, and the rest by a part, which a vision tower's tensors may have too."""
    if name == "output.weight":
        return "output"
    if name in ("token_embd.weight", "per_layer_token_embd.weight"):
        return "output" if is_tied else "embedding"
    return next((kind for part, kind in _KINDS.items() if part in name), "other")


def _heads_per_kv_head(anatomy: Anatomy) -> int:
    """Of block 0 as the header has it, where one number stands for the recurrent blocks too."""
    counts = (anatomy.get(f"{anatomy.architecture}.attention.{key}") for key in ("head_count", "head_count_kv"))
    heads, kv_heads = (count[0] if isinstance(count, list) else count for count in counts)
    if kv_heads is None:
        return 1
    return heads // kv_heads if kv_heads else 0


def _rule(anatomy: Anatomy, preset: str, kind: str, place: int, count: int) -> str | None:
    """For the tensor at this `place` among the `count` of its kind."""
    grouped, eight = _heads_per_kv_head(anatomy) >= 4, anatomy.experts == 8
    favoured = place < count // 8 or place >= 7 * count // 8 or (place - count // 8) % 3 == 2
    more_bits = "Q6_K" if favoured and preset in ("Q4_K_M", "Q5_K_M") else None
    if kind == "output":
        return "Q5_K" if preset in _LOW else None if preset == "Q8_0" else "Q6_K"
    if low := _LOW.get(preset):
        return {
            "embedding": low,
            "values": "Q4_K" if grouped or anatomy.experts >= 4 else low,
            "attn_k": "Q4_K" if eight else None,
            "down": low if place < count // 8 else None,
            "attn_output": "Q5_K" if eight else low if preset == "IQ2_M" else None,
        }.get(kind)
    if eight and kind in ("values", "attn_k"):
        return "Q8_0"
    if kind == "values":
        chosen = {
            "Q2_K": "Q4_K" if grouped else "Q3_K",
            "Q3_K_M": "Q5_K" if place < 2 else "Q4_K",
            "IQ4_XS": "Q5_K" if grouped else None,
        }.get(preset, more_bits)
        is_large = len(anatomy.blocks) == anatomy.family.llama_cpp.blocks_at_70b and _heads_per_kv_head(anatomy) != 1
        return "Q5_K" if is_large and (chosen or PRESETS[preset]) in ("Q3_K", "Q4_K") else chosen
    if kind == "down":
        return {"Q2_K": "Q3_K", "Q3_K_M": "Q5_K" if place < count // 16 else "Q4_K"}.get(preset, more_bits)
    if kind == "attn_output" and eight:
        return None if preset in ("Q5_K_M", "Q6_K", "Q8_0") else "Q5_K"
    return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K"}.get(preset) if kind == "attn_output" else None
