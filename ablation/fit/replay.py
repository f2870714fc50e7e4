"""Makes a fit's tensors again from its recipe, for `surgery replay`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ablation.documents.encoding import EncodingRecord, TrainingRecord
from ablation.fit.calibration import Calibrator
from ablation.fit.curvature import Curvature, curvature_of, gradients_platform
from ablation.fit.effort import EFFORTS
from ablation.fit.encode_pass import Destination, EncodePass
from ablation.fit.encoding import METHOD, Types, changed, fresh_edit, matrix_of, platform_of
from ablation.fit.fold_sites import fold_sites, rewritten
from ablation.fit.inputs import FitInputs
from ablation.fit.levers import repairs_of
from ablation.fit.resources import SPANS
from ablation.fit.sizes import Structure
from ablation.fit.text import default_corpus
from ablation.fit.training import Descent, Teacher, with_factors
from ablation.fit.weighing import Weighing, with_gradients
from ablation.fit.work import WorkFolder
from ablation.settings import Settings
from ablation.study.text import cut_text, open_corpus
from ablation.sweep.store import window_key
from ablation.windows import SAMPLE_FACTOR, Windows
from engine.devices import has_gradients, open_backend
from engine.encoding.opening import open_encoder
from engine.network import Network
from engine.options import FASTEST
from engine.tokenizer import Tokenizer
from surgery.model_file import ModelFile
from surgery.model_file.mapping import mapped_array
from surgery.plan.edits import CutEdit, Edit, Remove, Replace, Requantise, Slice
from surgery.plan.requantising import requantisable
from surgery.provenance.encoders import OtherMethodError
from surgery.support.console import progress, warn
from surgery.support.errors import SurgeryError
from surgery.support.json_files import validate

# A release that has each method. Add a line with each new `METHOD`; the old encoder is not kept.
RELEASES = {
    "1": "gguf-surgery 0.1.0 (commit 886d562)",
    "2": "gguf-surgery at commit 1d75d72",
    "3": "gguf-surgery at commit 1773a37",
    "4": "gguf-surgery at commit 2ed14a6",
    "5": "gguf-surgery at commit a5be38d",
}


def describe_encoding(
    inputs: FitInputs, work: WorkFolder, weighing: Weighing, training: TrainingRecord | None
) -> EncodingRecord:
    study, fit, effort = inputs.study, inputs.text.calibration, EFFORTS[inputs.options.effort]
    record = EncodingRecord(
        encoder="fit",
        method=METHOD,
        corpus={"name": study.corpus.name, "sha256": study.corpus.sha256},
        default_corpus=not study.settings.corpus,
        parse_special=study.settings.parse_special,
        ctx=fit.ctx,
        seed=fit.seed,
        windows=[window_key(window.ids) for window in fit],
        span=work.span,
        tries=effort.tries,
        follows_child=effort.follows_child,
        gradients=weighing.record,
        platform=platform_of(inputs.parent),
    )
    if study.settings.text_field:
        record["text_field"] = study.settings.text_field
    if inputs.fold_sites:
        record["folds"] = True
    if training:
        record["training"] = training
    return record


def encode(
    parent: ModelFile,
    edits: Sequence[Edit],
    encoding: Mapping[str, Any],
    scratch: Path,
    corpus: Sequence[Path],
    show_progress: bool,
) -> dict[str, np.ndarray]:
    record = _checked(encoding)
    (windows, trained_on), then = _windows(parent, record, corpus), record["platform"]
    backend = then.get("backend", "cpu")
    precision = then.get("precision", "float32") if backend == "cuda" else "float32"
    network = Network(parent, open_backend(backend, precision=precision, activations=FASTEST))
    _warn_of_changes(platform_of(network), then)
    types = {edit.tensor: edit.type_name for edit in edits if isinstance(edit, Requantise)}
    sites = fold_sites(network) if record.get("folds") else {}
    folded = rewritten(network, sites)
    if unknown := types.keys() - folded.keys() - {tensor.name for tensor in requantisable(network.anatomy)}:
        raise SurgeryError(f"the recipe gives {min(unknown)} a type, which no fit does.")
    work, ids = WorkFolder(scratch, record["span"]), [window.ids for window in windows]
    blocks = [edit.cut.block for edit in edits if isinstance(edit, Replace)]
    repairs = repairs_of(network, windows, blocks, work) if blocks else []
    cuts: tuple[CutEdit, ...] = (*(edit for edit in edits if isinstance(edit, Remove)), *repairs)
    structure = Structure(cuts, tuple(edit for edit in edits if isinstance(edit, Slice)))
    file = _Tensors(scratch, structure, folded | changed(network, types))
    curvature = _curvature(network, windows, record, work)
    weights, waves = (curvature.token_weights, curvature.waves) if curvature else (None, {})
    with open_encoder(network.ops) as encoder, progress("Encoding", sum(s.flops for s in network.steps)) as advance:
        calibrator = Calibrator(network, encoder, ids, windows.ctx, work.span, weights)
        EncodePass(calibrator, [file], record["tries"], record["follows_child"], work, advance, sites, waves).run(
            "replay"
        )
    if training := record.get("training"):
        _train(network, file, trained_on, training)
    made = {
        name: file.edit(name).packed if name in file.types else matrix_of(network.source, name).data for name in types
    }
    made |= {str(edit.cut): edit.packed for edit in repairs}
    return {name: packed for name, packed in made.items() if packed is not None}


def _train(network: Network, file: Destination, windows: Windows, record: TrainingRecord) -> None:
    teacher = Teacher(network, [window.ids for window in windows], windows.ctx, record["rows"])
    descent = Descent.start(network, file, record["rate"])
    for _ in teacher.teach(file, descent):
        pass
    for name in descent.logs:
        file.put(with_factors(file, name, descent.logs))


class _Tensors:
    """Where a replay's pass puts them."""

    def __init__(self, folder: Path, structure: Structure, types: Types) -> None:
        self.structure, self.types, self.stages = structure, types, 0
        self._paths = {name: folder / f"{number}.npy" for number, name in enumerate(types)}

    def put(self, edit: Requantise) -> None:
        np.save(self._paths[edit.tensor], np.asarray(edit.packed))

    def edit(self, tensor: str) -> Requantise:
        return fresh_edit(tensor, self.types[tensor], mapped_array(self._paths[tensor]))

    def finish_stage(self, stages: int) -> None:
        self.stages = stages


def _windows(parent: ModelFile, record: EncodingRecord, corpus: Sequence[Path]) -> tuple[Windows, Windows]:
    """Those that were calibrated on, and trained on."""
    if not (corpus or record["default_corpus"]):
        raise SurgeryError(f"this fit was calibrated on {record['corpus']['name']}. Give that text with --corpus.")
    settings = Settings(
        corpus=corpus, text_field=record.get("text_field"), seed=record["seed"], parse_special=record["parse_special"]
    )
    text = open_corpus(settings) if corpus else default_corpus(parent)
    cut = cut_text(text, Tokenizer.of(parent), record["ctx"], settings, parent).windows
    cut = cut.at_least(SAMPLE_FACTOR * record["ctx"] * len(record["windows"]))
    known = {window_key(window.ids): window for window in cut}
    parts = record["windows"], record["training"]["windows"] if "training" in record else []
    if not known.keys() >= {*parts[0], *parts[1]}:
        raise SurgeryError(
            f"{text.name} is not the text that this fit was calibrated on, which is {record['corpus']['name']} "
            f"(SHA-256 {record['corpus']['sha256'][:12]}). Give the same paths with --corpus, in the same order."
        )
    calibration, training = (cut.only([known[key] for key in keys], "the fit's part") for keys in parts)
    return calibration, training


def _curvature(network: Network, windows: Windows, record: EncodingRecord, work: WorkFolder) -> Curvature | None:
    if not (gradients := record["gradients"]):
        return None
    if not has_gradients():
        raise SurgeryError(
            'this fit weighed its tokens by their gradients. Install the torch extra: pip install ".[torch]"'
        )
    network = with_gradients(network)
    _warn_of_changes(gradients_platform(network), gradients["platform"])
    return curvature_of(network, [window.ids for window in windows], windows.ctx, gradients["rows"], work)


def _warn_of_changes(now: Mapping[str, str], then: Mapping[str, str]) -> None:
    if changes := [f"{name} {value} (then {then.get(name)})" for name, value in now.items() if then.get(name) != value]:
        warn([f"the bytes may differ from the fit's, since this is {', '.join(changes)}."])


def _checked(encoding: Mapping[str, Any]) -> EncodingRecord:
    if encoding.get("method") != METHOD:
        raise OtherMethodError(RELEASES.get(str(encoding.get("method"))))
    record: EncodingRecord = validate(encoding, EncodingRecord, "the recipe's `encoding`")
    if record["span"] not in SPANS or record["tries"] % 4:
        raise SurgeryError(
            "the recipe's `encoding` is damaged: no fit has its span and tries. Use it as it was written."
        )
    if "training" in record and not record["gradients"]:
        raise SurgeryError(
            "the recipe's `encoding` is damaged: no fit trains without gradients. Use it as it was written."
        )
    return record
