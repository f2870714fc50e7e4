"""The text of a fit: its default corpus, and the disjoint parts that each stage sees."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ablation.corpus import Corpus, read_corpus
from ablation.fit.effort import EFFORTS, Effort
from ablation.fit.options import FitOptions
from ablation.study import Study
from ablation.study.exposure import NO_EXPOSURE, Exposure
from ablation.study.split import Split
from ablation.windows import Window, Windows, can_render_chats
from surgery.model_file import ModelFile
from surgery.provenance.descent import history_of
from surgery.support.errors import SurgeryError

KINDS = ("prose", "code", "chat", "languages", "maths")
FIT_POSITIONS, SELECT_POSITIONS = EFFORTS["normal"].calibration, 4_096
TRIED_POSITIONS = 512  # of the selection text, on which a file is tried before it gets its name
CHECKED_POSITIONS = 2_048  # and on which its training is judged
_PROBE_WINDOW, _OPENING, _UNLIKE_OTHERS = 256, 64, 16
_LEAST_FIT_POSITIONS = 256
_LEAST_TRAINED = 8_192


@dataclass(frozen=True)
class FitText(Split):
    training: Windows  # for the scales; there may be none


def amounts_of(
    effort: Effort, fit_positions: int | None, positions: int | None, experts: int, spare: int
) -> tuple[int, int]:
    """How many of the spare positions to calibrate on, and to train on. Training never leaves under the usual."""
    usual = min(effort.calibration_for(experts), max(FIT_POSITIONS, spare - spare // 3))
    calibration = fit_positions or min(max(positions or usual, _LEAST_FIT_POSITIONS), spare)
    training = min(calibration // 2, spare - calibration)
    return calibration, training if effort.weighs_tokens and training >= _LEAST_TRAINED else 0


def default_corpus(model: ModelFile) -> Corpus:
    """A model with no chat template that we can run gets each conversation as its messages' paragraphs."""
    corpus = read_corpus([Path(__file__).parents[1] / "fit_corpus" / kind for kind in KINDS])
    documents = corpus.documents
    if not can_render_chats(model):
        documents = tuple(
            "\n\n".join(message["content"] for message in document) if isinstance(document, list) else document
            for document in documents
        )
    return replace(corpus, name="fit corpus", documents=documents, model_written=True)


def inherited_exposure(study: Study) -> Exposure:
    """Against a reference, the text that chose the parent's own cuts would flatter the child too."""
    if not study.reference:
        return NO_EXPOSURE
    return Exposure.of(study.network.file, history_of(study.network.file, [study.reference.file]), as_parent=True)


def split_for_fit(study: Study, options: FitOptions) -> FitText:
    """A third is held out. Selection needs little, so the rest of its third goes to calibration and training."""
    effort = EFFORTS[options.effort]
    usual = effort.calibration_for(study.network.anatomy.experts)
    study.provide_for(options.fit_positions or (None if study.settings.positions else usual))
    positions = study.settings.positions
    proved_on = None if options.proof_corpus else positions  # another text may do that, and then the third is idle
    thirds = Split.in_thirds(study, inherited_exposure(study), proved_on, options.held_out_by)
    held_out = thirds.held_out.windows
    if not positions:
        held_out = held_out.take(min(effort.held_out, held_out.positions))
    select = thirds.select.take(min(SELECT_POSITIONS, positions or SELECT_POSITIONS, thirds.select.positions))
    unseen = {*thirds.calibration, *thirds.select[len(select) :]}
    spare = study.windows.only([window for window in study.windows if window in unseen], "the calibration part")
    calibrated, trained = amounts_of(
        effort, options.fit_positions, positions, study.network.anatomy.experts, spare.positions
    )
    calibration = spare.take(calibrated, "--fit-positions" if options.fit_positions else "--positions")
    if not options.fit_positions and calibration.positions < _LEAST_FIT_POSITIONS:
        raise SurgeryError(
            f"the corpus leaves {calibration.positions:,} positions to calibrate on, and a fit needs at least "
            f"{_LEAST_FIT_POSITIONS}; {FIT_POSITIONS:,} are better. Give more text with --corpus, or leave it "
            "out for the default corpus."
        )
    training = spare.only(spare[len(calibration) :][: trained // study.ctx], "the training part")
    return FitText(calibration, select, replace(thirds.held_out, windows=held_out), training)


def probe_windows(text: Split, positions: int = 1024) -> list[Window]:
    """Dozens of variants are measured on these, so they are few and short, from as many documents as can be."""
    count = -(-positions // min(_PROBE_WINDOW, text.select.ctx))
    return [replace(window, ids=window.ids[:_PROBE_WINDOW], borders=()) for window in text.select[:count]]


def sample_of(text: Split, effort: Effort) -> list[np.ndarray]:
    """The openings of calibration windows, on which types are priced.

    A text's first tokens make the massive activations on which all later attention rests. Only some openings leave
    those in the balance, so many short ones show what a few whole windows would miss.
    """
    length = min(text.calibration.ctx, max(_OPENING, -(-effort.sample // len(text.calibration))))
    return [window.ids[:length] for window in text.calibration[: -(-effort.sample // length)]]


def counts_of(openings: Sequence[np.ndarray], windows: Windows) -> np.ndarray:
    """For how many positions each one of the sample stands, scaled to a mean of 1.

    A window's first few are unlike any others, and stand only for themselves. In openings of 64 from windows of 512
    they would otherwise count eight times too much, and their massive activations would set the last blocks' prices.
    """
    counts = [np.ones(len(opening)) for opening in openings]
    for count, window in zip(counts, windows, strict=False):
        if len(count) > _UNLIKE_OTHERS:
            count[_UNLIKE_OTHERS:] = (len(window.ids) - _UNLIKE_OTHERS) / (len(count) - _UNLIKE_OTHERS)
    joined = np.concatenate(counts)
    return joined / joined.mean()
