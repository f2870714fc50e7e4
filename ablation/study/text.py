"""Reads a job's corpus, cuts it into windows, and says what was left out."""

from dataclasses import dataclass
from pathlib import Path

from ablation.corpus import Corpus, read_corpus
from ablation.settings import Settings
from ablation.windows import Windows, cut_windows
from engine.tokenizer import Tokenizer
from surgery.model_file import ModelFile
from surgery.support.console import say


@dataclass(frozen=True)
class Text:
    corpus: Corpus
    windows: Windows  # all of them; they know their `ctx` and `seed`


def open_corpus(settings: Settings) -> Corpus:
    """This needs no model, so a bad corpus can be refused before one is downloaded."""
    paths = [settings.corpus] if isinstance(settings.corpus, str | Path) else settings.corpus
    return read_corpus([Path(path) for path in paths], text_field=settings.text_field)


def cut_text(corpus: Corpus, tokenizer: Tokenizer, ctx: int, seed: int, file: ModelFile) -> Text:
    windows = cut_windows(corpus, tokenizer, ctx, seed, file)
    if corpus.model_written:
        say(
            "Using the starter corpus, which is model-written. A decision deserves your own text: give it with "
            "--corpus."
        )
    if skipped := corpus.skipped:
        say(f"Passed over {len(skipped):,} files that hold no text, such as {skipped[0]}.")
    if windows.repeats_dropped or windows.repeated_documents:
        say(
            f"Dropped {windows.repeats_dropped:,} repeated windows and {windows.repeated_documents:,} "
            "repeated documents."
        )
    return Text(corpus, windows)
