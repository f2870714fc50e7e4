"""A file's label: the preset's name by which the Hub, `llama-server -hf` and Ollama tell it from a ladder's others.

It says how large the file is, and nothing of its types. The Hub reads a preset's name, with at most one more word of
capitals after an underscore.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from gguf import LlamaFileType

from ablation.fit.preset_names import PRESETS, USUAL
from ablation.fit.rungs import ratio

_FLOATS = ("F16", "BF16", "F32")
_ONE_TYPE = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL")  # people take these for the kernels that their devices have
_ODDLY_READ = "Q2_K_S"  # the Hub takes it for Q2_K and the one more word
_BY_SIZE = [*USUAL, *(name for name in PRESETS if name not in (*USUAL, *_ONE_TYPE, _ODDLY_READ))]
_NEAR = 1.1  # the ratio of sizes up to which a preset's name is true of a file
_FLOATS_OVER_Q8 = 1.5


class Unlabelled(NamedTuple):
    asked: str | None  # the name of its goal
    bytes: int
    types: Iterable[str]  # of its matrices


def labels_for(files: Sequence[Unlabelled], presets: Mapping[str, int], taken: Collection[str]) -> list[str]:
    """All distinct, and none of them `taken`. Of two files that want one label, the nearer to its size gets it."""
    wishes = [_wishes(file, presets) for file in files]

    def claim(number: int) -> tuple[bool, float]:
        file, best = files[number], wishes[number][0]
        return best != file.asked, ratio(file.bytes, presets.get(best, file.bytes))

    labels: dict[int, str] = {}
    for number in sorted(range(len(files)), key=claim):
        best, size = wishes[number][0], files[number].bytes
        free = (name for name in wishes[number] if name not in taken and name not in labels.values())
        varied = _variations(best, is_larger=size > presets.get(best, size), used={*taken, *labels.values()})
        labels[number] = next(free, None) or next(varied)
    return [labels[number] for number in range(len(files))]


def _wishes(file: Unlabelled, presets: Mapping[str, int]) -> list[str]:
    """The best first."""
    commonest = Counter(file.types).most_common(1)[0][0]
    if commonest in _FLOATS and file.bytes > _FLOATS_OVER_Q8 * presets["Q8_0"]:
        return [commonest]
    if file.asked and file.asked in presets and ratio(file.bytes, presets[file.asked]) <= _NEAR:
        return [file.asked]
    nearest, *others = sorted(_BY_SIZE, key=lambda name: ratio(file.bytes, presets[name]))
    return [nearest, *(name for name in others if ratio(file.bytes, presets[name]) <= _NEAR)]


def _variations(label: str, *, is_larger: bool, used: Collection[str]) -> Iterator[str]:
    """Such as Q6_K_L and then Q6_K_XL, as publishers write them."""
    base = "Q2_K" if label == _ODDLY_READ else label
    varied = (f"{base}_{'X' * extras}{'L' if is_larger else 'S'}" for extras in count())
    return (name for name in varied if name not in used and name not in PRESETS)


def is_plain_label(label: str) -> bool:
    """Whether it is the name of a file type, and no variation."""
    return label in PRESETS or label in _FLOATS


def file_type_number(label: str) -> int:
    """For `general.file_type`."""
    name = label if is_plain_label(label) else label.rpartition("_")[0]
    return int(LlamaFileType["ALL_F32" if name == "F32" else f"MOSTLY_{name}"])
