"""What a user would have without a fit: the types that llama-quantize, with an imatrix, gives each tensor."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from ablation.fit.preset_names import PRESETS
from ablation.fit.sizes import whole_layout
from ablation.probes.overflow import FLOAT16_MAX
from engine.tensor_types import block_shape
from surgery.anatomy import Anatomy
from surgery.model_file import ModelFile
from surgery.plan.requantising import requantisable

_FOR_NARROW_ROWS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_KINDS = {
    **dict.fromkeys(("attn_v.weight", "attn_qkv.weight", "attn_qkv_gate.weight", "attn_kv_b.weight"), "values"),
    **{"attn_k.weight": "attn_k", "attn_q.weight": "attn_q", "attn_output.weight": "attn_output"},
    **{"ffn_up": "up", "ffn_gate": "gate", "ffn_down": "down"},
}
_MLP = ("up", "gate", "down")
# What these presets give the tensors that matter more.
_LOW = dict.fromkeys(("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS"), "Q2_K") | dict.fromkeys(("IQ2_S", "IQ2_M"), "IQ3_S")
_RAISED_FOR_EIGHT_EXPERTS = (
    *("Q2_K", "IQ3_XXS", "IQ3_XS", "IQ3_S", "IQ3_M", "Q3_K_S", "Q3_K_M"),
    *("IQ4_XS", "IQ4_NL", "Q4_K_S", "Q4_K_M"),
)


def preset_sizes(file: ModelFile) -> dict[str, int]:
    """The bytes of llama-quantize's files, less the few keys in which it names its imatrix."""
    anatomy, layout = Anatomy.of(file), whole_layout(file)
    return {name: layout.file_bytes(preset_types(anatomy, name)) for name in PRESETS}


def can_be_made(anatomy: Anatomy, preset: str, largest_weights: Mapping[str, float]) -> bool:
    """llama-quantize refuses to give F16 to a weight that is too large for it."""
    too_large = [tensor for tensor, weight in largest_weights.items() if weight > FLOAT16_MAX]
    return not too_large or "F16" not in map(preset_types(anatomy, preset).get, too_large)


def preset_types(anatomy: Anatomy, preset: str) -> Mapping[str, str]:
    tensors, rules = requantisable(anatomy), _PresetRules.of(anatomy, preset)
    kinds = {tensor.name: _kind(tensor.name, "output.weight" not in anatomy.tensors) for tensor in tensors}
    totals, seen, types = Counter(kinds.values()), Counter[str](), {}
    # It goes through the blocks in order, and through a block by name.
    for tensor in sorted(tensors, key=lambda tensor: (_block(tensor.name), tensor.name)):
        kind, columns = kinds[tensor.name], tensor.shape[-1]
        by_block = kind in _MLP and anatomy.experts > 1 and preset not in _LOW
        place = _block(tensor.name) if by_block else seen[kind]
        count = len(anatomy.blocks) if kind in _MLP else totals[kind]
        chosen = rules.type_of(kind, place, count) or PRESETS[preset]
        if kind == "output" and columns % 256:
            chosen = "Q8_0"
        if columns % block_shape(chosen)[0]:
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


def _is_favoured(place: int, count: int) -> bool:
    return place < count // 8 or place >= 7 * count // 8 or (place - count // 8) % 3 == 2


@dataclass(frozen=True)
class _PresetRules:
    """Each gives the type of the tensor at a `place` among the `count` of its kind, or None for the preset's own."""

    preset: str
    experts: int
    is_grouped: bool  # four heads or more share their keys and values
    is_70b: bool

    @classmethod
    def of(cls, anatomy: Anatomy, preset: str) -> "_PresetRules":
        sharing = _heads_per_kv_head(anatomy)
        is_70b = len(anatomy.blocks) == anatomy.family.llama_cpp.blocks_at_70b and sharing != 1
        return cls(preset, anatomy.experts, sharing >= 4, is_70b)

    def type_of(self, kind: str, place: int, count: int) -> str | None:
        preset = self.preset
        if kind == "output":
            return "Q5_K" if preset in (*_LOW, "IQ3_XXS") else None if preset == "Q8_0" else "Q6_K"
        if kind == "embedding":
            return (_LOW | {"IQ3_XXS": "IQ3_S"}).get(preset)
        if preset in _LOW:
            return self._in_a_low_preset(kind, place, count)
        if self.experts == 8 and kind in ("values", "attn_k"):
            return "Q8_0"
        if kind == "values":
            return self._values(place, count)
        if kind == "down":
            return self._down(place, count)
        if kind == "attn_output":
            return self._attention_output()
        if kind in ("attn_k", "attn_q"):
            return {"IQ3_XS": "IQ3_XXS", "IQ3_XXS": "IQ2_S"}.get(preset)
        if kind in _MLP and preset == "IQ3_XS" and count // 8 <= place < 7 * count // 8:
            return "IQ3_XXS"
        return None

    def _in_a_low_preset(self, kind: str, place: int, count: int) -> str | None:
        low, has_eight = _LOW[self.preset], self.experts == 8
        outputs = {"IQ1_S": "IQ2_XXS", "IQ1_M": "IQ2_XXS", "IQ2_S": low, "IQ2_M": low}
        return {
            "values": "Q4_K" if self.is_grouped or self.experts >= 4 else low,
            "attn_k": "Q4_K" if has_eight else None,
            "down": low if place < count // 8 else None,
            "attn_output": "Q5_K" if has_eight else outputs.get(self.preset),
        }.get(kind)

    def _values(self, place: int, count: int) -> str:
        rules = {"Q2_K": "Q3_K", "IQ3_M": "Q4_K", "Q3_K_M": "Q5_K" if place < 2 else "Q4_K", "Q3_K_L": "Q5_K"}
        if self.is_grouped:
            rules |= dict.fromkeys(("Q2_K_S", "Q2_K", "IQ3_XXS", "IQ3_XS", "IQ3_S"), "Q4_K")
            rules |= dict.fromkeys(("IQ4_XS", "IQ4_NL"), "Q5_K")
        if place < 4:
            rules["Q4_K_S"] = "Q5_K"
        if _is_favoured(place, count):
            rules |= dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K")
        chosen = rules.get(self.preset, PRESETS[self.preset])
        return "Q5_K" if self.is_70b and chosen in ("Q3_K", "Q4_K") else chosen

    def _down(self, place: int, count: int) -> str | None:
        rules = {"Q2_K": "Q3_K", "Q3_K_M": "Q5_K" if place < count // 16 else "Q4_K", "Q3_K_L": "Q5_K"}
        if place < count // 8:
            rules |= {"Q2_K_S": "Q4_K", "IQ3_M": "Q4_K", "Q4_K_S": "Q5_K", "Q4_0": "Q4_1", "Q5_0": "Q5_1"}
        if _is_favoured(place, count):
            rules |= dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K")
            if self.experts == 8:
                rules["IQ3_M"] = "Q4_K"
        return rules.get(self.preset)

    def _attention_output(self) -> str | None:
        if self.experts == 8:
            return "Q5_K" if self.preset in _RAISED_FOR_EIGHT_EXPERTS else None
        rules = {"Q2_K": "Q3_K", "IQ3_XXS": "IQ3_S", "IQ3_M": "Q4_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}
        return rules.get(self.preset)
