"""One model, any reference, and the text on which they are compared."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from copy import copy
from pathlib import Path

from ablation.corpus import Corpus
from ablation.settings import Settings
from ablation.study.evaluator import Evaluator, open_evaluator, store_identity
from ablation.study.models import check_vocabularies, open_networks, open_tokenizer, window_length
from ablation.study.text import Text, cut_text, open_corpus
from ablation.study.wording import describe_conditions, worst_passages
from ablation.sweep import Sweep
from ablation.sweep.states import ReferenceStates
from ablation.sweep.store import Identity, Store
from ablation.windows import SAMPLE_FACTOR, Windows
from engine.network import Network
from surgery.model_file import ModelFile
from surgery.provenance.results import Conditions, Passage
from surgery.support.console import warn


class Study:
    """Opening one checks all the input, and writes nothing."""

    def __init__(
        self,
        model: str | Path | None,
        reference: str | Path | None,
        settings: Settings,
        default_corpus: Callable[[ModelFile], Corpus] | None = None,
        prefer_torch: bool = False,
    ) -> None:
        self.settings, self.bar, self.corpus = settings, settings.bar, open_corpus(settings)
        self.networks = open_networks([model] if reference is None else [model, reference], settings, prefer_torch)
        self.network, self.reference = self.networks[0], None if reference is None else self.networks[1]
        if default_corpus and not settings.corpus:
            self.corpus = default_corpus(self.network.file)
        self.tokenizer, self.ctx = open_tokenizer(self.network), window_length(self.networks, settings.ctx)
        self.text = cut_text(self.corpus, self.tokenizer, self.ctx, settings, self.network.file)
        self.windows = self.text.windows
        # Whatever was guessed or left out. Every result of the study records these.
        self.warnings = [
            *(sentence for network in self.networks for sentence in network.assumptions),
            *self.tokenizer.assumptions,
            *check_vocabularies(self.tokenizer, self.networks[1:], self.windows),
            *self.text.warnings,
        ]
        warn(self.warnings)

    def provide_for(self, *positions: int | None) -> None:
        """Read enough of a large corpus for parts of these sizes, besides `settings.positions`."""
        told, largest = self.text.warnings, max(size or 0 for size in positions)
        self.windows = self.windows.at_least(SAMPLE_FACTOR * largest)
        self.text = Text(self.corpus, self.windows)
        warn(sentence for sentence in self.text.warnings if sentence not in told)
        self.warnings = [*(sentence for sentence in self.warnings if sentence not in told), *self.text.warnings]

    def of_child(self, path: Path) -> "Study":
        """The same text and protocol, for a model cut from this one, which is its reference unless it has one."""
        study = copy(self)
        study.network = Network(ModelFile.open(path), self.network.ops)
        study.reference = self.reference or self.network
        study.networks = [study.network, study.reference]
        return study

    def with_text(self, text: Text) -> "Study":
        """The same models on another text."""
        study = copy(self)
        study.corpus, study.text, study.windows = text.corpus, text, text.windows
        return study

    def with_activations(self, activations: str) -> "Study":
        """The same models and text in another arithmetic."""
        study, ops = copy(self), self.network.ops.with_activations(activations)
        study.networks = [Network(network.file, ops) for network in self.networks]
        study.network, study.reference = study.networks[0], study.networks[1] if self.reference else None
        return study

    def evaluator(self, folder: Path) -> AbstractContextManager[Evaluator]:
        return open_evaluator(folder, self.network, self.reference, self.text, self.settings)

    def reference_states(self, folder: Path) -> ReferenceStates:
        """In this arithmetic. Every child of the study shares them."""
        reference = self.reference or self.network
        return ReferenceStates(reference, self.ctx, folder, store_identity(reference, None, self.text, self.settings))

    def identity(self) -> Identity:
        return store_identity(self.network, self.reference, self.text, self.settings)

    def describe(self, windows: Windows, store: Store) -> Conditions:
        return describe_conditions(self.text, windows, self.bar, store.runtimes() or [self.network.ops.describe()])

    def passages(self, sweep: Sweep, name: str) -> list[Passage]:
        return worst_passages(sweep, name, self.tokenizer, self.settings.passages)
