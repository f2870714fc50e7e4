"""Hands out an architecture's keys, and accounts for those that nobody asked for."""

import math
from typing import Any

from surgery.anatomy import Anatomy
from surgery.support.errors import SurgeryError

REQUIRED: Any = object()
_IN_THE_ANATOMY = """
    block_count context_length embedding_length feed_forward_length expert_count expert_used_count
    expert_feed_forward_length attention.head_count attention.head_count_kv attention.key_length attention.value_length
"""
# Of no effect on the logits of text. The sections of M-RoPE are all alike where there is no image, and a model
# with `ssm.` keys is recurrent only if it has the tensors too.
_OF_NO_EFFECT = (
    *("vision.", "audio.", "mm.", "v.", "a.", "ssm.", "classifier.", "dense_2_", "dense_3_", "deepstack_mapping"),
    *("vocab_size", "tensor_data_layout", "embedding_length_out", "pooling_type", "attention.head_dim"),
    *("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon", "rope.dimension_sections"),
    *("rope.mrope_section", "rope.scaling.finetuned", "rope.scaling.original_context_length"),
    *("image_token_index", "spatial_merge_size", "multimodal_projector_bias", "projector_hidden_act"),
)
# Values that converters write although they change nothing. For any other key, that is zero.
_NEUTRAL = {
    "attention.causal": True,
    "embedding_scale": 1,
    "expert_gating_func": 1,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_norm": True,
    "expert_weights_scale": 1,
    "logit_scale": 1,
    "norm_top_k_prob": True,
    "residual_scale": 1,
    "rope.scaling.beta_fast": 32,
    "rope.scaling.beta_slow": 1,
    "rope.scaling.extrapolation_factor": 1,
    "rope.scaling.mscale": 1,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_truncate": True,
}


class Refusal(SurgeryError):
    """Why a file cannot be run, as a clause."""


class Keys:
    """Names are given without the architecture's prefix. What is noted is a clause that follows the file's name."""

    def __init__(self, anatomy: Anatomy) -> None:
        self.anatomy, self.prefix = anatomy, f"{anatomy.architecture}."
        self.read = set(_IN_THE_ANATOMY.split())
        self.assumptions: list[str] = []
        self.only_in_ollama: list[str] = []  # the assumptions that Ollama makes and llama.cpp does not

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.anatomy.fields

    def get(self, name: str, default: Any = REQUIRED) -> Any:
        self.read.add(name)
        if default is REQUIRED and name not in self:
            raise Refusal(f"the key {self.prefix}{name} is missing")
        return self.anatomy.get(self.prefix + name, default)

    def number(self, name: str, default: Any = REQUIRED) -> Any:
        """A key that must be a finite number, 0 or more."""
        value = self.get(name, default)
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise Refusal(f"{self.prefix}{name} should be a number of 0 or more, not {value!r:.40}")
        return value

    def count(self, name: str, default: Any = REQUIRED) -> int:
        """A key that must be a whole number, 0 or more."""
        if type(value := self.number(name, default)) is not int:
            raise Refusal(f"{self.prefix}{name} should be a whole number, not {value!r:.40}")
        return value

    def guessed(self, name: str, default: float, *, by_ollama: bool = False) -> Any:
        """A number that models differ in and converters write, so that its absence is worth a word."""
        if name not in self:
            runtime = "Ollama" if by_ollama else "llama.cpp"
            self.assume(f"has no {self.prefix}{name}, so {default:,} is used, as in {runtime}", by_ollama=by_ollama)
        return self.number(name, default)

    def respelled(self, name: str, ollamas: str, default: float) -> Any:
        """A number to which Ollama's converter gives a name of its own."""
        if name in self or ollamas not in self:
            return self.number(name, default)
        if (value := self.number(ollamas)) != default:
            self.assume(f"spells {name} as {ollamas}, which is read as in Ollama", by_ollama=True)
        return value

    def assume(self, clause: str, *, by_ollama: bool = False) -> None:
        if clause not in self.assumptions:
            self.assumptions.append(clause)
            if by_ollama:
                self.only_in_ollama.append(clause)

    def pass_over(self, *prefixes: str) -> None:
        """Count the keys that begin so as read, since they describe something that this model does not have."""
        self.read.update(name for name in self._names() if name.startswith(prefixes))

    def note_the_rest(self) -> None:
        """llama.cpp reads only the keys that it has a use for, where the model's makers may have applied more."""
        for name in self._names():
            if name in self.read or name.startswith(_OF_NO_EFFECT):
                continue
            field = self.anatomy.fields[self.prefix + name]
            if field.value != _NEUTRAL.get(name, 0):
                value = f"{field.value:g}" if isinstance(field.value, float) else f"{field.value!r:.40}"
                self.assume(
                    f"sets {self.prefix}{name:.80} to {value}, which is ignored, as llama.cpp ignores it in "
                    f"{self.anatomy.architecture}; other runtimes may apply it"
                )

    def _names(self) -> list[str]:
        return [key.removeprefix(self.prefix) for key in self.anatomy.fields if key.startswith(self.prefix)]
