"""A fit as its readers see it: each file beside the preset nearest in size, and its types as a grid."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from string import ascii_uppercase

from gguf import GGML_QUANT_SIZES

from ablation.documents.fit import FitDocument, FittedFile, GoalRecord, Preset, RivalRow, TensorChoice
from ablation.probes.recall import recall_warning
from engine.options import LLAMA_CPP
from surgery.anatomy.roles import split_name
from surgery.plan.edits import summarise
from surgery.provenance.results import Metrics
from surgery.support.console import human_bytes

LEVERS = {
    "types": "A type for each tensor",
    "experts": "Fewer experts",
    "cuts": "Sublayers cut",
    "repairs": "Attentions repaired",
    "cache": "A smaller KV cache",
    "folds": "Channel scales folded",
}
_MOST_BLOCKS_IN_A_STRIP = 32
_SIMILAR_SIZE = 1.25  # beyond this ratio, a difference in KLD says more about the sizes than about the files
_NO_LARGER = 1.005
_NOTICEABLE = 0.05  # of a KLD
_BITS = {kind.name: 8 * count / group for kind, (group, count) in GGML_QUANT_SIZES.items()}
# A shade's lower bound, in bits a weight. The page has a colour for each.
_SHADES = (0, 2.5, 3, 4, 4.4, 5, 6.25, 8, 16)


@dataclass(frozen=True)
class Rung:
    number: int  # by which the chart and the tables call it
    name: str
    file: FittedFile
    peer: Preset | None  # the nearest in size, if it is near and both were measured
    match: Preset | None  # the largest that is no closer to the reference

    @property
    def headline(self) -> str:
        """Such as `as close to the original as Q4_K_M, and 13% smaller`; nothing if no preset was measured."""
        measured = self.file["held_out"]
        if not (self.match and measured and self.match["kld"]):
            return ""
        reference = "its parent" if measured.get("stands_in_for_original") else "the original"
        gain, saved = 1 - (measured["kld"] or 0) / self.match["kld"], 1 - self.file["bytes"] / self.match["bytes"]
        closeness = f"as close to {reference} as {self.match['name']}"
        if gain >= _NOTICEABLE:
            closeness = f"{gain:.0%} closer to {reference} than {self.match['name']}"
        if abs(saved) < 0.005:
            return f"{closeness}, at the same size"
        return f"{closeness}, and {saved:.0%} smaller" if saved > 0 else f"{closeness}, but {-saved:.0%} larger"

    @property
    def against_peer(self) -> str:
        """Such as `KLD 31% lower than Q4_K_M's, in a file 0.2% smaller`."""
        return self.against(self.peer["name"]) if self.peer else ""

    def against(self, peer_name: str) -> str:
        if not (self.peer and (measured := self.file["held_out"])):
            return ""
        kld = _change(measured["kld"] or 0, self.peer["kld"] or 0, ".0%", "lower than", "higher than", "equal to")
        bulk = _change(self.file["bytes"], self.peer["bytes"], ".1%", "smaller", "larger", "of the same size")
        cache = f" and with a {self.file['kv_type']} cache for its f16" if self.file["kv_type"] != "f16" else ""
        return f"KLD {kld} {peer_name}'s, in a file {bulk}{cache}"

    @property
    def cautions(self) -> list[str]:
        """Sentences for a reader who knows none of our words."""
        file, measured = self.file, self.file["held_out"]
        cautions = []
        if file["kv_type"] != "f16":
            cautions.append(f"It was fitted for, and measured with, a {file['kv_type']} KV cache.")
        if file["experts_kept"]:
            cautions.append(
                f"It keeps {file['experts_kept']} experts a layer, so other subjects or languages may suffer."
            )
        if file["cuts"]:
            cautions.append("Parts of some layers are removed, so other subjects or long texts may suffer.")
        if measured and measured.get("overflows"):
            cautions.append("It may overflow in llama.cpp and give nonsense, so it is never the file to take.")
        if measured and recall_warning(measured):
            cautions.append("It recalls less of a long text than the original.")
        if measured and measured.get("stands_in_for_original"):
            cautions.append(
                "It was made from, and measured against, a quantised copy, so it is further than this shows."
            )
        return cautions

    @property
    def notes(self) -> list[str]:
        file, measured = self.file, self.file["held_out"]
        notes = {
            f"{file['experts_kept']} experts a block": bool(file["experts_kept"]),
            f"without {', '.join(summarise(file['cuts']))}": bool(file["cuts"]),
            "not held out": bool(measured and not measured["held_out"]),
            "may overflow in llama.cpp": bool(measured and measured.get("overflows")),
            "passes the bar": bool(measured and measured["passes"]),
        }
        return [note for note, applies in notes.items() if applies]


@dataclass(frozen=True)
class Line:
    """A fitted file, a preset or a rival, in a table of them all."""

    label: str
    bytes: int
    metrics: Metrics | None
    rung: Rung | None
    letter: str | None = None  # of a rival, by which the chart and the tables call it

    @property
    def kind(self) -> str:
        return "fitted" if self.rung else "other file" if self.letter else "preset"

    @property
    def title(self) -> str:
        """For a table in which a label alone could be of any kind."""
        return f"{self.letter}: {self.label}" if self.letter else f"{self.label} {self.kind}"

    @property
    def kld(self) -> float:
        return (self.metrics and self.metrics["kld"]) or 0.0


class Ladder:
    def __init__(self, document: FitDocument, *, by_label: bool = False) -> None:
        """`by_label` calls the files as they are published."""
        self.presets = document["presets"]
        self.rungs = [
            Rung(
                number, file["label"] if by_label else file["output"]["name"], file, self._peer(file), self._match(file)
            )
            for number, file in enumerate(document["files"], 1)
        ]
        lines = [Line(rung.name, rung.file["bytes"], rung.file["held_out"], rung) for rung in self.rungs]
        lines += [Line(preset["name"], preset["bytes"], preset, None) for preset in self.presets]
        lines += [
            Line(_rival_name(rival), rival["bytes"], rival, None, _letter(number))
            for number, rival in enumerate(document.get("rivals", []))
        ]
        self.lines = sorted(lines, key=lambda line: line.bytes)
        self.measured = [line for line in self.lines if line.metrics and line.metrics["kld"] is not None]
        self.reference = document["reference"] or document["model"]
        self.is_rounded = document["runtime"]["kernel_set"].get("activations") == LLAMA_CPP
        self.is_held_out = all(file["held_out"]["held_out"] for file in document["files"] if file["held_out"])
        self.positions = "held-out positions" if self.is_held_out else "positions that are not held out"
        self.document = document

    @property
    def text_name(self) -> str:
        """Of what the files were measured on."""
        return (self.document.get("proof") or self.document["corpus"])["name"]

    def defeats(self) -> list[str]:
        """A sentence for each preset or rival that does better than the fitted files."""
        ours = [line for line in self.measured if line.rung]
        return [found for line in self.measured if not line.rung and (found := _defeat(line, ours))]

    def _match(self, file: FittedFile) -> Preset | None:
        if not file["held_out"] or (kld := file["held_out"]["kld"]) is None:
            return None
        matched = (preset for preset in self.presets if (preset["kld"] or 0) >= kld)
        return max(matched, key=lambda preset: preset["bytes"], default=None)

    def _peer(self, file: FittedFile) -> Preset | None:
        if not file["held_out"] or file["held_out"]["kld"] is None:
            return None
        if own := [preset for preset in self.presets if preset["kld"] and preset["name"] == file.get("label")]:
            return own[0] if abs(math.log(own[0]["bytes"] / file["bytes"])) <= math.log(_SIMILAR_SIZE) else None
        distances = [
            (abs(math.log(preset["bytes"] / file["bytes"])), preset) for preset in self.presets if preset["kld"]
        ]
        distance, nearest = min(distances, key=lambda pair: pair[0], default=(math.inf, None))
        return nearest if distance <= math.log(_SIMILAR_SIZE) else None


def _letter(number: int) -> str:
    return ascii_uppercase[number % 26] + str(number // 26 or "")


def _rival_name(rival: RivalRow) -> str:
    return f"{rival['source'].partition('@')[0]}/{rival['name']}" if "source" in rival else rival["name"]


def _defeat(other: Line, ours: Sequence[Line]) -> str | None:
    """By being both no larger and closer than one of them, or by lying under the line that joins two."""
    name = f"{other.label} ({other.letter})" if other.letter else f"The {other.label} preset"
    if beaten := [line for line in ours if other.bytes <= _NO_LARGER * line.bytes and other.kld < line.kld]:
        line = beaten[-1]
        kld = _change(other.kld, line.kld, ".0%", "lower", "higher", "under 1% lower")
        bulk = _change(other.bytes, line.bytes, ".1%", "smaller", "larger", "of the same size")
        return f"{name} beats the fitted {line.label}: its KLD is {kld}, in a file {bulk}."
    for small, large in pairwise(ours):
        if small.bytes < other.bytes < large.bytes and small.kld and large.kld:
            expected = small.kld * (large.kld / small.kld) ** (
                (other.bytes - small.bytes) / (large.bytes - small.bytes)
            )
            if other.kld < (1 - _NOTICEABLE) * expected:
                return (
                    f"{name} does better for its size than the fitted files: its KLD is {1 - other.kld / expected:.0%} "
                    f"under the line from {small.label} to {large.label}."
                )
    return None


def _change(ours: float, theirs: float, spec: str, less: str, more: str, same: str) -> str:
    amount = format(abs(ours / theirs - 1), spec)
    return same if amount == format(0, spec) else f"{amount} {less if ours < theirs else more}"


def size(count: int) -> str:
    """Finer than a tenth of a GiB, which would hide the difference between a file and its preset."""
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else human_bytes(count)


def perplexity_ratio(metrics: Metrics) -> str:
    ours, theirs = metrics.get("perplexity"), metrics.get("parent_perplexity")
    return f"{ours / theirs:.4f}" if ours and theirs else ""


def goal_in_words(goal: GoalRecord) -> str:
    if goal["bytes"] is None:
        return "the smallest file under the bar"
    limit = size(goal["bytes"])
    if name := goal.get("name"):
        return f"a file of {name}, or at most {limit}" if name.endswith("bpw") else f"{name}'s size, {limit}"
    if goal["kind"] == "vram":
        return f"{limit} of GPU memory" + (f" and {size(ram)} of RAM" if (ram := goal.get("ram")) else "")
    return f"a budget of {limit} of memory" if goal["kind"] == "budget" else f"a file of at most {limit}"


@dataclass(frozen=True)
class TypeStrip:
    blocks: range
    rows: dict[str, list[TensorChoice | None]]  # by kind of tensor, a cell for each block


def kind_of(name: str) -> str:
    """`ffn_down` for `blk.3.ffn_down.weight`."""
    return (parts[1] if (parts := split_name(name)) else name).removesuffix(".weight")


def strips(tensors: Sequence[TensorChoice], blocks: int) -> list[TypeStrip]:
    """Equal runs of blocks, so that a deep model wraps."""
    cells = {(kind_of(tensor["name"]), tensor["block"]): tensor for tensor in tensors if tensor["block"] is not None}
    kinds = sorted({kind for kind, _ in cells})
    length = math.ceil(blocks / math.ceil(blocks / _MOST_BLOCKS_IN_A_STRIP))
    runs = (range(first, min(first + length, blocks)) for first in range(0, blocks, length))
    return [TypeStrip(run, {kind: [cells.get((kind, block)) for block in run] for kind in kinds}) for run in runs]


def bits(type_name: str) -> float:
    return _BITS.get(type_name, 0)


def shade(type_name: str) -> str:
    """A CSS class."""
    return f"b{sum(bits(type_name) >= bound for bound in _SHADES[1:])}"


def shares(tensors: Iterable[TensorChoice]) -> dict[str, float]:
    """Each type's share of these tensors' weights, the coarsest first."""
    weights = dict[str, float]()
    for tensor in sorted(tensors, key=lambda tensor: (bits(tensor["type"]), tensor["type"])):
        if bits(tensor["type"]):
            weights[tensor["type"]] = weights.get(tensor["type"], 0) + tensor["bytes"] / bits(tensor["type"])
    return {name: count / sum(weights.values()) for name, count in weights.items()}


def types_by_kind(tensors: Iterable[tuple[str, str]]) -> dict[str, str]:
    """From names and types, a short table such as `{"attn_v": "20 Q5_K, 4 Q6_K"}`."""
    table = {}
    for kind, alike in groupby(sorted((kind_of(name), held) for name, held in tensors), lambda pair: pair[0]):
        counts = Counter(type_name for _, type_name in alike)
        table[kind] = ", ".join(
            f"{count} {name}" if counts.total() > 1 else name for name, count in counts.most_common()
        )
    return table
