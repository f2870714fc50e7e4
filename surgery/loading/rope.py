"""The RoPE that a header asks for."""

import math
from dataclasses import dataclass, replace

from surgery.anatomy import Anatomy
from surgery.loading.keys import Keys, Refusal

PLAIN_FACTORS, SHORT_FACTORS, LONG_FACTORS = "rope_freqs", "rope_factors_short", "rope_factors_long"
LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
SECTIONS = "rope.dimension_sections"
_ORIGINAL = "rope.scaling.original_context_length"
_LONGEST_TEMPERED = 1 << 24  # the engine holds a factor for each position
_LONG_GEMMA3 = 131072  # the context of the sizes that stretch their global blocks' RoPE


@dataclass(frozen=True)
class RopeSpec:
    size: int  # how many of a head's elements it covers
    base: float
    magnitude: float
    stretch: float = 1.0
    yarn: bool = False  # only the slow pairs are stretched
    original_context: int = 0
    # The tensors that divide the frequencies, in a context up to the original one and in a longer one.
    factors: tuple[str | None, str | None] = (None, None)
    # Cycles in the original context, between which YaRN goes from no stretch to all.
    betas: tuple[float, float] = (32, 1)
    still: tuple[int, ...] = ()  # the pairs that are not rotated


def read_rope(keys: Keys, head_size: int, sliding: bool, from_ollama: bool) -> RopeSpec:
    """`from_ollama` is whether the file is one to which Ollama gives defaults of its own."""
    family, magnitude = keys.anatomy.family, keys.number("rope.scaling.attn_factor", 1.0)
    size = _rope_size(keys, head_size, sliding)
    if sliding and family.one_rope:
        spec = read_rope(keys, head_size, False, from_ollama)
        return replace(spec, base=_base(keys, "rope.freq_base_swa", "rope.local.freq_base", spec.base, False))
    if sliding:
        # Gemma 3's usual files leave this base out, and mean the default.
        base = _base(keys, "rope.freq_base_swa", "rope.local.freq_base", 10000, family.windows != "period")
        return RopeSpec(size, base, magnitude)
    default = 1_000_000 if from_ollama else 10000
    base = _base(keys, "rope.freq_base", "rope.global.freq_base", default, True, by_ollama=from_ollama)
    spec = RopeSpec(size, base, magnitude)
    if family.sectioned_rope and not family.recurrence:
        spec = _with_sections(keys, spec)
    kind = keys.get("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise Refusal(f"its rope.scaling.type, {kind!r:.40}, is none of none, linear, yarn and longrope")
    stretch = _stretch(keys, kind, from_ollama)
    spec = _with_factors(keys, replace(spec, stretch=1.0 if kind == "none" else stretch), kind)
    if kind == "yarn" and stretch != 1:
        return _with_yarn(keys, spec)
    keys.pass_over("rope.scaling.yarn_", "rope.scaling.beta_", "rope.scaling.extrapolation_")
    return spec


def left_over_pairs(anatomy: Anatomy, pairs: int) -> tuple[int, ...] | None:
    """llama.cpp deals pairs to three sections in turn. One that is left over goes to a fourth, which text does not
    rotate. None if the file does not state four sections.
    """
    sections = anatomy.get(f"{anatomy.architecture}.{SECTIONS}")
    if not (isinstance(sections, list) and len(sections) == 4 and all(type(n) is int for n in sections)):
        return None
    if (total := sum(sections)) <= 0:
        return None
    return tuple(pair for pair in range(pairs) if pair % total >= 3 * sections[pair % total % 3])


def _with_sections(keys: Keys, spec: RopeSpec) -> RopeSpec:
    """Qwen3-VL's leave two pairs over, which would turn by a tenth of a radian in its whole context."""
    keys.read.add("n_deepstack_layers")  # where an image's features are added
    still = left_over_pairs(keys.anatomy, spec.size // 2) or ()
    if still and keys.anatomy.context_length * spec.base ** (-2 * still[0] / spec.size) > 1:
        keys.assume(f"has uneven {keys.prefix}{SECTIONS}, so part of each head gets no RoPE, as in llama.cpp")
    return replace(spec, still=still)


def _rope_size(keys: Keys, head_size: int, sliding: bool) -> int:
    anatomy, name = keys.anatomy, "rope.dimension_count"
    size = int(keys.number(name, head_size))
    if sliding:
        size = int(keys.number(name := f"{name}_swa", min(size, head_size)))
    by_width = any(block.heads and size == anatomy.width // block.heads for block in anatomy.blocks)
    if size != head_size and by_width and not anatomy.family.partial_rope:
        keys.assume(
            f"gives {keys.prefix}{name} as {size}, its width over its heads, as Ollama's converter does; all "
            f"{head_size} values of a head get RoPE"
        )
        return head_size
    if size % 2 or not 0 < size <= head_size:
        raise Refusal(f"{name} is {size}, which does not fit heads of {head_size}")
    return size


def _base(keys: Keys, name: str, alias: str, default: float, varies: bool, *, by_ollama: bool = False) -> float:
    if name not in keys and alias in keys and keys.anatomy.family.ollama.defaults:
        base = keys.number(alias)
        if base != 10000:
            keys.assume(f"spells {name} as {alias}, which is read as in Ollama", by_ollama=True)
    else:
        base = keys.guessed(name, default, by_ollama=by_ollama) if varies else keys.number(name, default)
    if keys.anatomy.get(keys.prefix + alias) == base:
        keys.read.add(alias)
    if base <= 1:
        raise Refusal(f"{name} is {base}, and should be above 1")
    return float(base)


def _stretch(keys: Keys, kind: str, from_ollama: bool) -> float:
    name, anatomy = "rope.scaling.factor", keys.anatomy
    older = keys.number("rope.scale_linear", 0)
    if name not in keys and kind != "none":
        if anatomy.family.ollama.defaults and anatomy.context_length >= _LONG_GEMMA3 and not older:
            if from_ollama:
                return float(keys.guessed(name, 8, by_ollama=True))
            keys.assume(f"has no {keys.prefix}{name}, so none is used, as in llama.cpp; models of its context use 8")
        elif "rope.scaling.type" in keys and kind != "longrope" and not older:
            keys.assume(f"asks for {kind} scaling but has no {keys.prefix}{name}, so none is used, as in llama.cpp")
    match keys.get(name, None):
        case [float(factor)] if 0 < factor < math.inf:  # as Ollama's Qwen converter types it
            return factor
    return float(keys.number(name, older) or 1.0)


def _with_factors(keys: Keys, spec: RopeSpec, kind: str) -> RopeSpec:
    anatomy = keys.anatomy
    plain, short, long = (
        name if (tensor := anatomy.tensors.get(f"{name}.weight")) and tensor.nbytes else None
        for name in (PLAIN_FACTORS, SHORT_FACTORS, LONG_FACTORS)
    )
    if anatomy.family.proportional_rope and not plain:
        raise Refusal(f"the tensor {PLAIN_FACTORS}.weight is missing, and its global blocks need it")
    if plain:
        return replace(spec, factors=(plain, plain))
    if (short or long or kind == "longrope") and not (short and long):
        lacking = " and ".join(name for name in (SHORT_FACTORS, LONG_FACTORS) if name not in (short, long))
        keys.assume(f"uses LongRoPE but lacks {lacking}, so factors of 1 are used, as in llama.cpp")
    if not (short or long):
        return spec
    original = keys.guessed(_ORIGINAL, anatomy.context_length)
    if not original:
        keys.assume(f"sets {keys.prefix}{_ORIGINAL} to 0, so the long factors always apply, as in llama.cpp")
    if original < anatomy.context_length and "rope.scaling.attn_factor" not in keys:
        keys.assume(
            f"has no {keys.prefix}rope.scaling.attn_factor, so LongRoPE does not scale attention, as in llama.cpp; "
            "`transformers` does scale it"
        )
    return replace(spec, factors=(short, long), original_context=original)


def _with_yarn(keys: Keys, spec: RopeSpec) -> RopeSpec:
    context, family = keys.anatomy.context_length, keys.anatomy.family
    original = keys.guessed(_ORIGINAL, context)
    if not original:
        keys.assume(f"sets {keys.prefix}{_ORIGINAL} to 0, so {context:,} is used, as in llama.cpp")
    if spec.stretch < 1 and not family.one_rope and any(block.window for block in keys.anatomy.blocks):
        keys.assume("has a YaRN factor under 1, by which llama.cpp also scales its sliding blocks; here they are not")
    growth = 1 + 0.1 * math.log(max(spec.stretch, 1))
    stated = keys.anatomy.get(keys.prefix + (name := "rope.scaling.yarn_attn_factor"))
    if isinstance(stated, float) and math.isclose(stated, growth, rel_tol=1e-4):
        keys.read.add(name)  # any other value is reported as ignored
    if family.latent_attention and (multiplier := keys.number(LOG_MULTIPLIER, 0)):  # a tenth of mscale_all_dim
        growth = 1 if family.equal_mscales else growth / (1 + multiplier * math.log(max(spec.stretch, 1)))
    if family.stated_yarn:
        multiplier = keys.respelled(LOG_MULTIPLIER, "rope.scaling.mscale_all_dim", 0)
        growth /= 1 + 0.1 * multiplier * math.log(max(spec.stretch, 1))
        fast = keys.respelled("rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast", 32)
        slow = keys.respelled("rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow", 1)
        if not (fast and slow):
            raise Refusal("YaRN's beta_fast and beta_slow should be above 0")
        spec = replace(spec, betas=(fast, slow))
    return replace(spec, yarn=True, magnitude=spec.magnitude * growth, original_context=original or context)


def read_temperature(keys: Keys) -> tuple[float, int] | None:
    """The scale and the length by which position t multiplies its query by 1 + scale * ln(1 + t // length)."""
    context, name = keys.anatomy.context_length, keys.anatomy.family.temperature_length
    if not name or not (scale := keys.respelled("attention.temperature_scale", "rope.scaling_beta", 0)):
        return None
    if not (length := keys.count(name, context if name == _ORIGINAL else 0)):
        raise Refusal(f"its queries have a temperature, but {keys.prefix}{name} gives it no length")
    if context > _LONGEST_TEMPERED:
        raise Refusal(f"its context is {context:,}, and with a query temperature the limit is {_LONGEST_TEMPERED:,}")
    return scale, min(length, context)
