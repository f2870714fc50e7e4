"""A config's RoPE, as keys and as tensors of factors."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from surgery.anatomy.families import CheckpointRules, Family
from surgery.loading.rope import LOG_MULTIPLIER, LONG_FACTORS, PLAIN_FACTORS, SECTIONS, SHORT_FACTORS
from surgery.sources.importer.settings import ConfigSection

_ORIGINAL, _ORIGINAL_KEY = "original_max_position_embeddings", "rope.scaling.original_context_length"
_STILL = 1e30  # the factor of a pair that is not rotated


def section_of(settings: ConfigSection) -> ConfigSection:
    """transformers 5 gathers in rope_parameters what earlier versions kept in rope_theta and rope_scaling."""
    return settings.section("rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters")


class RopeReader:
    """`known` has the keys that were read before."""

    def __init__(
        self,
        settings: ConfigSection,
        rope: ConfigSection,
        family: Family,
        rules: CheckpointRules,
        known: Mapping[str, Any],
    ) -> None:
        self.settings, self.rope, self.family, self.rules = settings, rope, family, rules
        self.size, self.context = known["rope.dimension_count"], known["context_length"]
        self.base = rope.number("rope_theta", settings.number("rope_theta", 10000))
        self.original = rope.count(_ORIGINAL, self.context)
        self.keys: dict[str, Any] = {"rope.freq_base": self.base}
        self.constants: dict[str, np.ndarray] = {}
        settings.only("rope_interleaved", False)
        name = "type" if "type" in rope and "rope_type" not in rope else "rope_type"
        kind = rope.values.get(name, "default")
        ConfigSection({name: kind}).only(name, *rules.rope_types)
        self._read_share(kind)
        if kind in ("linear", "yarn"):
            self.keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.number("factor")}
        if kind == "yarn":
            self._read_yarn()
        if kind == "llama3":
            self._read_llama3()
        if kind in ("longrope", "su"):
            self._read_longrope()
        if family.sectioned_rope:
            stated = ConfigSection(settings.values | rope.values)
            self.keys[SECTIONS] = [*stated.wholes("mrope_section", 3), 0]

    def _read_share(self, kind: str) -> None:
        """Of each head, that RoPE covers."""
        name, settings, rope = "partial_rotary_factor", self.settings, self.rope
        if self.family.latent_attention:
            return
        if not self.family.partial_rope:
            settings.only(name, 1)
            rope.only(name, 1)
        usual = settings.count("rotary_dim", self.size) / self.size if self.family.partial_rope else 1
        covered = int(self.size * rope.number(name, settings.number(name, usual)))
        if covered % 2 or not 0 < covered <= self.size:
            ConfigSection({name: covered / self.size}).only(name)
        if kind == "proportional":  # the frequencies are those of the whole head
            rope.only("factor", 1)
            self._add(PLAIN_FACTORS, np.where(np.arange(0, self.size, 2) < covered, 1, _STILL))
        else:
            self.size = self.keys["rope.dimension_count"] = covered

    def _read_yarn(self) -> None:
        rope, keys, family = self.rope, self.keys, self.family
        keys[_ORIGINAL_KEY] = self.original
        rope.only("attention_factor")
        if rope.number("factor") < 1:
            rope.only("factor")
        if self.rules.unrounded_yarn and "truncate" in rope:
            keys["rope.scaling.yarn_truncate"] = rope.flag("truncate")
        else:
            rope.only("truncate", True)
        for name, usual in {"beta_fast": 32, "beta_slow": 1}.items():
            if family.stated_yarn:
                keys[f"rope.scaling.yarn_{name}"] = rope.number(name, usual)
            else:
                rope.only(name, usual)
        self._read_magnitude()
        if family.temperature_length and rope.values.get("llama_4_scaling_beta"):
            keys["attention.temperature_scale"] = rope.number("llama_4_scaling_beta")
            keys[family.temperature_length] = self.original

    def _read_magnitude(self) -> None:
        """A file has a key for mscale_all_dim alone, and each family implies its mscale."""
        rope, family = self.rope, self.family
        if family.latent_attention:
            if not family.equal_mscales:
                rope.only("mscale_all_dim", 1)
            if rope.number("mscale") != rope.number("mscale_all_dim"):
                rope.only("mscale")
            self.keys[LOG_MULTIPLIER] = 0.1 * rope.number("mscale_all_dim")
        elif family.stated_yarn and rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
            rope.only("mscale", 1)
            self.keys[LOG_MULTIPLIER] = rope.number("mscale_all_dim")
        else:
            rope.only("mscale")
            rope.only("mscale_all_dim")

    def _read_llama3(self) -> None:
        """Pairs with many cycles in the original length keep their speed, and slow ones are slowed by the factor."""
        low, high = self.rope.number("low_freq_factor"), self.rope.number("high_freq_factor")
        cycles = self.original * self.base ** (-np.arange(0, self.size, 2) / self.size) / (2 * math.pi)
        kept = np.interp(cycles, [low, high], [0, 1])
        self._add(PLAIN_FACTORS, 1 / (kept + (1 - kept) / self.rope.number("factor")))

    def _read_longrope(self) -> None:
        original = self.keys[_ORIGINAL_KEY] = self.settings.count(_ORIGINAL, self.original, least=2)
        stretch = self.rope.number("factor", self.context / original)
        usual = math.sqrt(1 + math.log(max(stretch, 1)) / math.log(original))
        self.keys["rope.scaling.attn_factor"] = self.rope.number("attention_factor", usual)
        for tensor, name in ((LONG_FACTORS, "long_factor"), (SHORT_FACTORS, "short_factor")):
            self._add(tensor, np.array([item.number(name) for item in self.rope.items(name, self.size // 2)]))

    def _add(self, stem: str, factors: np.ndarray) -> None:
        self.constants[f"{stem}.weight"] = factors.astype(np.float32)
