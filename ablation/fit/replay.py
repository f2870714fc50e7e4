"""Makes a fit's tensors again from its recipe, for `surgery replay`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ablation.documents.encoding import EncodingRecord
from ablation.fit.calibration import SPANS, calibrate
from ablation.fit.encodings import METHOD, EncodingCache, platform_of
from ablation.fit.levers import repairs_of
from ablation.fit.text import default_corpus
from ablation.fit.work import WorkFolder
from ablation.settings import Settings
from ablation.study import Study
from ablation.study.text import cut_text, open_corpus
from ablation.sweep.sizing import default_memory
from ablation.sweep.store import window_key
from ablation.windows import SAMPLE_FACTOR, Windows
from engine.devices import open_backend
from engine.network import Network
from engine.options import FASTEST
from engine.tokenizer import Tokenizer
from surgery.model_file import ModelFile
from surgery.plan.edits import Edit, Replace, Requantise
from surgery.plan.requantising import requantisable
from surgery.provenance.encoders import OtherMethodError
from surgery.support.console import warn
from surgery.support.errors import SurgeryError
from surgery.support.json_files import validate

# A release that has each method. Add a line with each new `METHOD`; the old encoder is not kept.
RELEASES = {"1": "gguf-surgery 0.1.0 (commit 886d562)"}


def describe_encoding(study: Study, fit: Windows, encodings: EncodingCache) -> EncodingRecord:
    settings = study.settings
    record = EncodingRecord(
        encoder="fit",
        method=METHOD,
        corpus={"name": study.corpus.name, "sha256": study.corpus.sha256},
        default_corpus=not settings.corpus,
        parse_special=settings.parse_special,
        ctx=fit.ctx,
        seed=fit.seed,
        windows=[window_key(window.ids) for window in fit],
        span=encodings.work.span,
        platform=platform_of(encodings.parent),
    )
    if settings.text_field:
        record["text_field"] = settings.text_field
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
    if not (corpus or record["default_corpus"]):
        raise SurgeryError(f"this fit was calibrated on {record['corpus']['name']}. Give that text with --corpus.")
    settings = Settings(
        corpus=corpus, text_field=record.get("text_field"), seed=record["seed"], parse_special=record["parse_special"]
    )
    then = record["platform"]
    on_gpu = then.get("backend") == "cuda"
    ops = open_backend("cuda", precision=then.get("precision", "float32")) if on_gpu else open_backend("cpu")
    network = Network(parent, ops.with_activations(FASTEST))
    text = open_corpus(settings) if corpus else default_corpus(parent)
    cut = cut_text(text, Tokenizer.of(parent), record["ctx"], settings, parent).windows
    cut = cut.at_least(SAMPLE_FACTOR * record["ctx"] * len(record["windows"]))
    known = {window_key(window.ids): window for window in cut}
    if not known.keys() >= set(record["windows"]):
        raise SurgeryError(
            f"{text.name} is not the text that this fit was calibrated on, which is {record['corpus']['name']} "
            f"(SHA-256 {record['corpus']['sha256'][:12]}). Give the same paths with --corpus, in the same order."
        )
    if changed := [
        f"{name} {now} (then {then.get(name)})" for name, now in platform_of(network).items() if then.get(name) != now
    ]:
        warn([f"the bytes may differ from the fit's, since this is {', '.join(changed)}."])
    windows = cut.only([known[key] for key in record["windows"]], "the calibration part")
    types = {edit.tensor: edit.type_name for edit in edits if isinstance(edit, Requantise)}
    if unknown := types.keys() - {tensor.name for tensor in requantisable(network.anatomy)}:
        raise SurgeryError(f"the recipe gives {min(unknown)} a type, which no fit does.")
    work = WorkFolder(scratch, record["span"])
    encodings = EncodingCache(network, calibrate(network, windows, work, default_memory(network)), work)
    made = {edit.tensor: edit.packed for edit in (*map(encodings.as_stored, types), *encodings.edits(types))}
    if blocks := [edit.cut.block for edit in edits if isinstance(edit, Replace)]:
        made |= {str(edit.cut): edit.packed for edit in repairs_of(network, windows, blocks, work)}
    return {name: packed for name, packed in made.items() if packed is not None}


def _checked(encoding: Mapping[str, Any]) -> EncodingRecord:
    if encoding.get("method") != METHOD:
        raise OtherMethodError(RELEASES.get(str(encoding.get("method"))))
    record: EncodingRecord = validate(encoding, EncodingRecord, "the recipe's `encoding`")
    if record["span"] not in SPANS:
        raise SurgeryError("the recipe's `encoding` is damaged: no fit has its span. Use it as the fit wrote it.")
    return record
