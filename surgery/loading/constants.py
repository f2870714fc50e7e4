"""The numbers of a model's mathematics that its anatomy does not hold, with each default that stands in for one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from surgery.anatomy import Anatomy
from surgery.loading.experts import ExpertSpec, read_experts
from surgery.loading.keys import Keys, Refusal
from surgery.loading.latent import LatentSpec, read_latent
from surgery.loading.rope import RopeSpec, read_rope, read_temperature

XIELU = ("alpha_p", "alpha_n", "beta", "eps")
_RMS_EPSILON = "attention.layer_norm_rms_epsilon"
_MARKS_OF_OLLAMA = ("mm.tokens_per_image", "rope.global.freq_base", "rope.local.freq_base")


@dataclass(frozen=True)
class Constants:
    eps: float
    context_length: int  # the longest text on which runtimes agree
    ropes: Mapping[tuple[int, bool], RopeSpec]  # by head size and whether the block slides; empty if there is no RoPE
    softcap: float = 0.0
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    attention_scale: float | None = None
    logit_divisor: float = 1.0
    experts: ExpertSpec = field(default_factory=ExpertSpec)
    latent: LatentSpec | None = None
    temperature: tuple[float, int] | None = None  # see `read_temperature`
    xielu: Mapping[str, list[float]] = field(default_factory=dict)  # each of XIELU, for each block


def read_constants(keys: Keys) -> Constants:
    anatomy, family = keys.anatomy, keys.anatomy.family
    from_ollama = _has_ollamas_defaults(keys)
    if from_ollama:
        eps = keys.guessed(_RMS_EPSILON, 1e-6, by_ollama=True)
    else:
        is_plain = family.layer_norms or (family.plain_epsilon and _RMS_EPSILON not in keys)
        eps = keys.number("attention.layer_norm_epsilon" if is_plain else _RMS_EPSILON)
    has_rope = not family.learned_positions and not family.unpositioned
    kinds = {} if not has_rope else dict.fromkeys((b.head_size, bool(b.window)) for b in anatomy.blocks)
    ropes = {kind: read_rope(keys, *kind, from_ollama) for kind in kinds}
    constants = Constants(eps, _context_length(keys), ropes, _softcap(keys), experts=read_experts(keys))
    latent = read_latent(keys, *ropes.values()) if family.latent_attention else None
    constants = replace(constants, latent=latent, temperature=read_temperature(keys))
    if family.has_tail:
        keys.read |= {"attention.shared_kv_layers", "embedding_length_per_layer_input"}  # in the anatomy
    if family.xielu:
        constants = replace(constants, xielu={name: _xielu(anatomy, name) for name in XIELU})
    return _with_multipliers(keys, constants) if family.multipliers else constants


def _has_ollamas_defaults(keys: Keys) -> bool:
    """Ollama knows its own Gemma 3 files by any of these marks, and fills in what its converter left out."""
    anatomy = keys.anatomy
    return anatomy.family.ollama.defaults and (
        _RMS_EPSILON not in keys
        or any(name in keys for name in _MARKS_OF_OLLAMA)
        or any(f"tokenizer.ggml.add_{name}_token" in anatomy.fields for name in ("padding", "unknown"))
        or any(name.startswith(("v.", "mm.")) for name in anatomy.tensors)
    )


def _context_length(keys: Keys) -> int:
    length, window = keys.number("context_length"), keys.number("attention.sliding_window", 0)
    if keys.anatomy.family.windows == "none":
        # llama.cpp ignores the window and `transformers` applies it, so text stays where they agree.
        return int(min(length, window or length))
    keys.read |= {"attention.sliding_window_pattern", "attention.key_length_swa", "attention.value_length_swa"}
    if not any(block.window for block in keys.anatomy.blocks):
        keys.read |= {"rope.freq_base_swa", "rope.local.freq_base", "rope.dimension_count_swa"}
    return int(length)


def _softcap(keys: Keys) -> float:
    name, default = "final_logit_softcapping", keys.anatomy.family.softcap
    if default is None:
        return 0.0
    return float(keys.guessed(name, default) if default else keys.number(name, 0))


def _xielu(anatomy: Anatomy, name: str) -> list[float]:
    value, count = anatomy.get(f"xielu.{name}"), len(anatomy.blocks)
    if value is None:
        raise Refusal(f"the key xielu.{name} is missing")
    values = value if isinstance(value, list) else [value] * count
    if len(values) != count or not all(isinstance(item, float) for item in values):
        raise Refusal(f"xielu.{name} should be one float, or one for each of the {count} blocks")
    return values


def _with_multipliers(keys: Keys, constants: Constants) -> Constants:
    """Granite's four factors, for which 0 means absent, and its switch for RoPE."""
    is_hybrid = keys.anatomy.family.recurrence is not None  # most have no RoPE, and Bamba has no factors
    if not (divisor := keys.number("logit_scale", 1.0) if is_hybrid else keys.number("logit_scale")):
        keys.assume(f"sets {keys.prefix}logit_scale to 0, which cannot divide the logits, so 1 is used")
    if not (has_rope := keys.get("rope.scaling.finetuned", True)) and not is_hybrid:
        keys.assume(f"sets {keys.prefix}rope.scaling.finetuned to false, which switches its RoPE off")
    return replace(
        constants,
        ropes=constants.ropes if has_rope else {},
        embedding_scale=keys.number("embedding_scale", 0) or 1.0,
        residual_scale=keys.number("residual_scale", 0) or 1.0,
        attention_scale=keys.number("attention.scale", 0) or None,
        logit_divisor=divisor or 1.0,
    )
