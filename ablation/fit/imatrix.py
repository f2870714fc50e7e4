"""The importance matrix of a fit's calibration text, with which llama-quantize makes the presets that it measures."""

import json

from ablation.documents.records import IMATRIX_VERSION, ImatrixDocument
from ablation.fit.calibration import Calibration
from ablation.fit.inputs import FitInputs
from ablation.importance import unmeasured
from ablation.study import describe_model
from ablation.study.privacy import OWN_TEXT
from ablation.study.wording import describe_conditions
from surgery.model_file.imatrix import FINGERPRINT_KEY, SUMMARY_KEY, Importance, write_imatrix
from surgery.provenance.results import Hashed
from surgery.support.atomic import whole_or_nothing
from surgery.support.hashing import hashed_name, sha256_of


def save_imatrix(inputs: FitInputs, calibration: Calibration) -> Hashed:
    """It gets published, so it names no file. Its own name is that of no other model's or text's."""
    study, windows, model = inputs.study, inputs.text.calibration, describe_model(inputs.parent)
    conditions = describe_conditions(study.text, windows, study.bar, [inputs.parent.ops.describe()])
    corpus = conditions["corpus"]
    fingerprint = corpus.pop("fingerprint")
    if not corpus["model_written"]:
        corpus["name"] = OWN_TEXT
    totals = calibration.totals.items()
    tensors = {name: Importance(one.squares, one.counts) for name, one in totals if name.startswith("blk.")}
    summary = ImatrixDocument(
        schema_version=IMATRIX_VERSION,
        model=model,
        corpus=corpus,
        protocol=conditions["protocol"],
        runtime=conditions["runtime"],
        tensors=len(tensors),
        unreached=calibration.unreached,
        warnings=[],
    )
    tensors |= unmeasured(inputs.parent.anatomy, tensors)
    path = inputs.folder / f"imatrix-{hashed_name(model['sha256'] + fingerprint, 8)}.gguf"
    with whole_or_nothing(path) as partial:
        ours = {FINGERPRINT_KEY: fingerprint, SUMMARY_KEY: json.dumps(summary)}
        write_imatrix(partial, tensors, [corpus["name"]], len(windows), windows.ctx, **ours)
    return Hashed(name=path.name, sha256=sha256_of(path))
