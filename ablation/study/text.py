"""Reads a job's corpus, cuts it into windows, and says what was repeated."""

from dataclasses import dataclass
from pathlib import Path

from ablation.corpus import Corpus, read_corpus
from ablation.settings import Settings
from ablation.windows import SAMPLE_FACTOR, Windows, cut_windows
from engine.tokenizer import Tokenizer
from surgery.model_file import ModelFile
from surgery.support.console import say


@dataclass(frozen=True)
class Text:
    corpus: Corpus
    windows: Windows  # all of them, or a large corpus's sample; they know their `ctx` and `seed`

    @property
    def warnings(self) -> list[str]:
        return [*self.corpus.warnings, *self.windows.warnings]


def open_corpus(settings: Settings) -> Corpus:
    """This needs no model, so a bad corpus can be refused before one is downloaded."""
    paths = [settings.corpus] if isinstance(settings.corpus, str | Path) else settings.corpus
    return read_corpus([Path(path) for path in paths], text_field=settings.text_field)


def cut_text(corpus: Corpus, tokenizer: Tokenizer, ctx: int, settings: Settings, file: ModelFile) -> Text:
    windows = cut_windows(corpus, tokenizer, ctx, settings.seed, file, parse_special=settings.parse_special)
    windows = windows.at_least(SAMPLE_FACTOR * (settings.positions or 0))
    if corpus.model_written:
        say(
            f"Using the {corpus.name}, which is model-written. A decision deserves your own text: give it with "
            "--corpus."
        )
    if windows.repeats_dropped or windows.repeated_documents:
        say(
            f"Dropped {windows.repeats_dropped:,} repeated windows and {windows.repeated_documents:,} "
            "repeated documents."
        )
    return Text(corpus, windows)
