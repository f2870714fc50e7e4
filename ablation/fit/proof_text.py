"""`--proof-corpus`: a text apart from the fit's own, which is scored just as llama-perplexity scores it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from ablation.corpus import Corpus
from ablation.corpus.documents import MAX_BYTES
from ablation.corpus.layouts import RECORD_SUFFIXES, TABLE_SUFFIXES
from ablation.documents.fit import ProofRecord
from ablation.fit.effort import EFFORTS
from ablation.fit.options import FitOptions
from ablation.fit.text import FitText, inherited_exposure
from ablation.study import Study
from ablation.study.exposure import HeldOut
from ablation.study.models import check_vocabularies
from ablation.study.text import Text
from ablation.windows import Windows
from ablation.windows.chunks import perplexity_chunks, scored_in_a_chunk
from surgery.support.errors import SurgeryError

_FEWEST_CHUNKS = 2  # that llama-perplexity takes
_SHORTEST_CTX = 4


@dataclass(frozen=True)
class ProofText:
    record: ProofRecord
    text: Text
    held_out: HeldOut


def read_proof_corpus(path: Path) -> str:
    """Every character as it is stored. This needs no model."""
    if not path.is_file() or path.suffix.lower() in (*RECORD_SUFFIXES, *TABLE_SUFFIXES, ".zip"):
        problem = "is not one" if path.exists() else "does not exist"
        raise SurgeryError(f"--proof-corpus takes one file of plain text, as llama-perplexity does; {path} {problem}.")
    if path.stat().st_size > MAX_BYTES:
        raise SurgeryError(
            f"the proof corpus {path} is over {MAX_BYTES >> 20} MiB. Only its start is scored: give that."
        )
    try:
        return path.read_bytes().decode()
    except UnicodeDecodeError as error:
        raise SurgeryError(f"the proof corpus {path} is not UTF-8 text, at byte {error.start:,}.") from None


def cut_proof_corpus(path: Path, study: Study, options: FitOptions, used: FitText) -> ProofText:
    """It is refused if it repeats what the fit calibrates or chooses on, since no window of it can be passed over."""
    name, text = path.name.encode(errors="replace").decode(), read_proof_corpus(path)
    windows = _chunks(text, name, study, options)
    check_vocabularies(study.tokenizer, study.networks[1:], windows)
    fingerprints = (part.fingerprint() for part in (used.calibration, used.training, used.select))
    if repeated := len(windows) - len(windows.without(*fingerprints)):
        raise SurgeryError(
            f"{repeated:,} of the {len(windows):,} windows of the proof corpus {name} repeat text that the fit "
            "calibrates or chooses on. Give a text that --corpus does not hold."
        )
    inherited = inherited_exposure(study)
    seen = inherited.shown_to_have_seen(windows)
    held_out = (
        HeldOut(windows, seen) if seen else inherited.unseen_text(windows, windows.positions, options.held_out_by)
    )
    record = ProofRecord(name=name, sha256=hashlib.sha256(text.encode()).hexdigest(), chunks=len(windows))
    return ProofText(record, Text(Corpus(name, (text,)), windows), held_out)


def _chunks(text: str, name: str, study: Study, options: FitOptions) -> Windows:
    if study.tokenizer.adds_eos or study.ctx < _SHORTEST_CTX:
        obstacle = "a model that adds EOS to every text" if study.tokenizer.adds_eos else f"a --ctx of {study.ctx}"
        raise SurgeryError(f"llama-perplexity cannot score {obstacle}. Leave out --proof-corpus.")
    each = scored_in_a_chunk(study.ctx)
    wanted = max(_FEWEST_CHUNKS, -(-(options.positions or EFFORTS[options.effort].held_out) // each))
    windows = perplexity_chunks(text, name, study.tokenizer, study.ctx, wanted)
    if len(windows) < (least := wanted if options.positions else _FEWEST_CHUNKS):
        or_fewer = ", or lower --positions" if options.positions else ""
        raise SurgeryError(
            f"the proof corpus {name} fills {len(windows):,} windows of {study.ctx:,} tokens, and {least:,} are "
            f"needed, since half of each is scored. Give a longer text{or_fewer}."
        )
    return windows
