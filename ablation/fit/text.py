"""The text of a fit: its default corpus, and the disjoint parts that each stage sees."""

from dataclasses import dataclass, replace
from pathlib import Path

from ablation.corpus import Corpus, read_corpus
from ablation.study.exposure import Exposure
from ablation.windows import Window, Windows, can_render_chats
from surgery.model_file import ModelFile
from surgery.support.errors import SurgeryError

KINDS = ("prose", "code", "chat", "languages", "maths")
FIT_POSITIONS, SELECT_POSITIONS, HELD_OUT_POSITIONS = 32_768, 4_096, 20_480  # the last is enough to certify
_PROBE_POSITIONS, _PROBE_WINDOW = 1024, 256
_LEAST_FIT_POSITIONS = 256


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


@dataclass(frozen=True)
class FitText:
    calibration: Windows  # for the Hessians, the experts' ranking and repairs
    select: Windows  # for prices and races
    held_out: Windows
    not_held_out: str | None  # why it is not, after all
    vouched_by: str | None  # whose word it took that it is

    @classmethod
    def of(
        cls, windows: Windows, fit_positions: int | None, positions: int | None, exposure: Exposure, word_of: str | None
    ) -> "FitText":
        """A third is held out. Selection needs little, so the rest of its third goes to calibration."""
        first, second, third = windows.split(3)
        held_out, not_held_out, vouched_by = exposure.unseen_text(third, positions, word_of)
        if not positions:
            held_out = held_out.take(min(HELD_OUT_POSITIONS, held_out.positions))
        select = second.take(min(SELECT_POSITIONS, positions or SELECT_POSITIONS, second.positions))
        unseen = {*first, *second[len(select) :]}
        spare = windows.only([window for window in windows if window in unseen], "the calibration part")
        if fit_positions:
            fit = spare.take(fit_positions, "--fit-positions")
        else:
            fit = spare.take(min(max(positions or FIT_POSITIONS, _LEAST_FIT_POSITIONS), spare.positions))
            if fit.positions < _LEAST_FIT_POSITIONS:
                raise SurgeryError(
                    f"the corpus leaves {fit.positions:,} positions to calibrate on, and a fit needs at least "
                    f"{_LEAST_FIT_POSITIONS}; {FIT_POSITIONS:,} are better. Give more text with --corpus, or leave it "
                    "out for the default corpus."
                )
        return cls(fit, select, held_out, not_held_out, vouched_by)

    @property
    def probes(self) -> list[Window]:
        """Dozens of variants are measured on these, so they are few and short, from as many documents as can be."""
        count = -(-_PROBE_POSITIONS // min(_PROBE_WINDOW, self.select.ctx))
        return [replace(window, ids=window.ids[:_PROBE_WINDOW], borders=()) for window in self.select[:count]]
