"""llama-quantize's presets by name, and sizes that are given by a name. Nothing heavy is imported here."""

import re
from dataclasses import dataclass

from surgery.support.arguments import byte_size
from surgery.support.errors import SurgeryError

# Each preset's type for a tensor that no rule names, from about the smallest.
PRESETS = {
    **{"IQ1_S": "IQ1_S", "IQ1_M": "IQ1_M"},
    **{"IQ2_XXS": "IQ2_XXS", "IQ2_XS": "IQ2_XS", "IQ2_S": "IQ2_XS", "IQ2_M": "IQ2_S", "Q2_K_S": "Q2_K", "Q2_K": "Q2_K"},
    **{"IQ3_XXS": "IQ3_XXS", "IQ3_XS": "IQ3_S", "IQ3_S": "IQ3_S", "IQ3_M": "IQ3_S"},
    **{"Q3_K_S": "Q3_K", "Q3_K_M": "Q3_K", "Q3_K_L": "Q3_K"},
    **{"IQ4_XS": "IQ4_XS", "IQ4_NL": "IQ4_NL", "Q4_0": "Q4_0", "Q4_K_S": "Q4_K", "Q4_K_M": "Q4_K", "Q4_1": "Q4_1"},
    **{"Q5_0": "Q5_0", "Q5_K_S": "Q5_K", "Q5_K_M": "Q5_K", "Q5_1": "Q5_1", "Q6_K": "Q6_K", "Q8_0": "Q8_0"},
}
# The rungs of --ladder. Of two that have one size, the earlier has the better name for it: Q4_K_M is what programs
# take by default, and rows that are too short for the smaller types fall back on those of the larger presets.
USUAL = ("Q4_K_M", "Q8_0", "Q6_K", "Q5_K_M", "IQ4_XS", "Q3_K_M", "Q3_K_S", "Q2_K", "IQ2_M", "IQ2_XS", "IQ2_XXS")
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}  # as llama-quantize has them
_BITS = re.compile(r"(\d{1,3}(?:\.\d{0,4})?)\s*BPW")
_MOST_BITS = 32


@dataclass(frozen=True)
class NamedSize:
    """A size that only a model's header turns into bytes."""

    name: str  # a preset's, or such as 4.5bpw
    bytes: int | None = None
    is_of_ladder: bool = False  # --ladder chose it, and not the user

    @property
    def bits(self) -> float | None:
        return None if self.name in PRESETS else float(self.name.removesuffix("bpw"))


def size_or_name(name: str, value: object) -> int | NamedSize:
    """The rule of one `--file-size`."""
    if isinstance(value, NamedSize):
        return value
    word = value.strip().upper() if isinstance(value, str) else ""
    if (preset := _ALIASES.get(word, word)) in PRESETS:
        return NamedSize(preset)
    if bits := _BITS.fullmatch(word):
        if not 0 < float(bits[1]) <= _MOST_BITS:
            raise SurgeryError(f"{value} is out of range: a weight takes above 0 and at most {_MOST_BITS} bits.")
        return NamedSize(f"{float(bits[1]):g}bpw")
    if word[:1].isalpha():
        raise SurgeryError(
            f"{str(value)[:60]!r} is not a size, nor a preset of llama-quantize. Give one such as 4.5GB or 4.5bpw, or "
            f"one of {', '.join(PRESETS)}."
        )
    size: int = byte_size(decimal=True)(name, value)
    return size
