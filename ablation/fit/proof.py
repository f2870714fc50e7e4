"""Measures each written file, and the presets beside it, on the held-out text."""

from collections.abc import Iterator

from ablation.documents.fit import FitDocument, FittedFile, Preset
from ablation.fit.encodings import EncodingCache
from ablation.fit.inputs import FitInputs
from ablation.fit.long_context import long_length
from ablation.fit.meter import measure_all
from ablation.fit.parent import used_tensors
from ablation.fit.presets import preset_types
from ablation.fit.results import Results
from ablation.fit.work import WorkFolder
from ablation.measuring.proving import prove_child
from ablation.measuring.scoring import Probes
from ablation.probes.overflow import overflow_sentence, overflows_of
from ablation.probes.recall import recall_warning
from ablation.study.caches import UNROUNDED
from ablation.study.soundness import chance_warnings
from engine.encoding import ggml
from engine.network import Variant
from surgery.provenance.results import Measurement
from surgery.provenance.surgery_json import without_quotes


def prove(inputs: FitInputs, encodings: EncodingCache, work: WorkFolder, results: Results) -> FitDocument:
    """fit.json is saved after each measurement."""
    for goal, file in results.files():
        if file["held_out"]:
            continue
        # Short windows miss a loss of reach, which a cut or a coarse cache may bring.
        may_lose_reach = file["cuts"] or file["kv_type"] != UNROUNDED
        probes = Probes(inputs.study, None, long_length(inputs) if may_lose_reach else inputs.options.recall_ctx or 0)
        measurement = prove_child(
            inputs.study,
            goal.out,
            file["output"]["sha256"],
            inputs.text.held_out,
            probes,
            work.path,
            file["kv_type"],
            stands_in_for_original=inputs.stands_in_for_original,
        )
        file["held_out"] = without_quotes(measurement)
        file["warnings"] = [*file.get("warnings", []), *_warnings(inputs, file, measurement)]
        results.save()
    if inputs.options.presets and not ggml.is_available():
        results.document["warnings"].append("ggml's encoders are not available here, so no preset was measured.")
    for name, size in results.missing_presets().items():
        results.add_preset(_preset(inputs, encodings, work, name, size))
    results.save(finished=True)
    return results.document


def _warnings(inputs: FitInputs, file: FittedFile, measurement: Measurement) -> Iterator[str]:
    name = file["output"]["name"]
    yield from chance_warnings(inputs.study.reference or inputs.parent, [measurement])
    if found := measurement.get("overflows"):
        yield f"with {name}, {overflow_sentence(found)}."
    if lost := recall_warning(measurement):
        yield f"{name}: {lost}"
    if file["goal"]["kind"] == "bar" and not (measurement["passes"] or found or inputs.stands_in_for_original):
        yield f"{name} cleared the bar on the selection text, but misses it on the held-out text."
    if not (file["cuts"] or file["experts_kept"] or any(tensor["changed"] for tensor in file["tensors"])):
        yield f"{name} has the parent's own tensors, since no change to them was needed or paid."


def _preset(inputs: FitInputs, encodings: EncodingCache, work: WorkFolder, name: str, size: int) -> Preset:
    used = used_tensors(inputs.parent)
    types = {tensor: kind for tensor, kind in preset_types(inputs.parent.anatomy, name).items() if tensor in used}
    with inputs.study.evaluator(work.path / "races") as evaluator:
        variant = Variant(encodings.edits(types, f"Encoding {name}, to compare", as_ggml=True))
        (score,) = measure_all(evaluator, [variant], inputs.text.held_out.windows, f"Scoring {name}")
    del variant  # and so its maps
    encodings.discard_presets()
    found = overflows_of(types, encodings.calibration.peaks)
    preset: Preset = {"name": name, "bytes": size, **score.row, "overflows": found}
    if found or inputs.stands_in_for_original:
        preset["passes"] = False
    return preset
