"""Whether a model is worth a night's work, and whether a comparison with it can mean anything."""

import math
from collections.abc import Iterable

from ablation.sweep.metrics import is_at_chance
from engine.network import Network
from surgery.anatomy.cuts import Cut
from surgery.model_file import ModelFile
from surgery.model_file.contents import find_hole, is_zeros, same_tensors
from surgery.provenance.results import Metrics
from surgery.support.errors import SurgeryError

_TOY_WEIGHTS = 10_000_000  # a smaller model is taken for a test's, which need know no language


def check_whole(file: ModelFile, allow_zeros: bool) -> None:
    if not allow_zeros and (name := find_hole(file)):
        raise SurgeryError(
            f"{file.path.name} has zeros where {name} should have weights, as an unfinished download or copy does. "
            "Download it again, or give --allow-zeros if they are meant."
        )


def is_zeroed(network: Network, cut: Cut) -> bool:
    """Whether the sublayer's output matrices are all zeros, as the zeroed and stock forms leave them."""
    block = network.anatomy.blocks[cut.block]
    stems = tuple(stem for kind, stem in (("attn", block.mixer_output), ("mlp", "ffn_down")) if cut.covers(kind))
    outputs = [tensor.name for name, tensor in block.tensors.items() if name.startswith(stems) and "scale" not in name]
    return bool(outputs) and all(is_zeros(network.file, name) for name in outputs)


def zeroed_warnings(network: Network, cuts: Iterable[Cut]) -> list[str]:
    names = ", ".join(str(cut) for cut in cuts if is_zeroed(network, cut))
    sentence = f"the output of {names} is already zeros in {network.file.path.name}, so a low KLD there is no finding."
    return [sentence] if names else []


def chance_warnings(parent: Network, rows: Iterable[Metrics]) -> list[str]:
    """A sentence if the parent, being no toy, did no better than chance in the row that has seen the most text."""
    measured = [(row["positions"], perplexity) for row in rows if (perplexity := row.get("parent_perplexity"))]
    is_toy = sum(math.prod(tensor.shape) for tensor in parent.file.tensors.values()) < _TOY_WEIGHTS
    if is_toy or not measured or not is_at_chance(max(measured)[1], parent.anatomy.vocabulary_size):
        return []
    return [f"{parent.file.path.name} predicts the text no better than chance, so agreement with it means nothing."]


def empty_comparison(model: Network, reference: Network, row: Metrics, *, is_rounded: bool = False) -> list[str]:
    """Why agreement between these two shows nothing, if that is so. A model whose cache `is_rounded` is another."""
    reasons = []
    if not is_rounded and (model.file.sha256() == reference.file.sha256() or same_tensors(model.file, reference.file)):
        reasons.append("the reference has the same tensors, so it was scored against itself")
    if chance_warnings(reference, [row]):
        reasons.append("the reference predicts the text no better than chance")
    return reasons
