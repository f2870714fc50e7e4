"""A comparison is made twice, exactly and as llama.cpp rounds. This is either of the two."""

from collections.abc import Sequence
from pathlib import Path

from ablation.comparing.batches import FileBatch
from ablation.comparing.files import ComparedFile, store_name
from ablation.comparing.reference import ReferenceStates
from ablation.study import Evaluator, Study
from ablation.study.evaluator import store_identity
from ablation.sweep import Sweep
from ablation.sweep.sizing import Sizer
from ablation.sweep.store import ROUNDING, Identity, Store
from ablation.windows import Windows
from engine.network import UNCUT


def identity_of(study: Study) -> Identity:
    """The study's model is the reference. Each compared file is known by its hash, in its rows' names."""
    identity = store_identity(study.network, study.network, study.text, study.settings)
    return {**identity, "model": ("compared", "those of a comparison")}


class Arithmetic:
    def __init__(self, study: Study, windows: Windows, folder: Path, store: Store, sizer: Sizer) -> None:
        identity = identity_of(study)
        self._bar, self._windows, self._sizer, self._is_rounded = study.bar, windows, sizer, ROUNDING in identity
        self.store = store.with_rounding(self._is_rounded)
        self._states = ReferenceStates(study.network, study.ctx, folder, identity)

    def stored(self, files: Sequence[ComparedFile]) -> Sweep:
        """To read, never to run."""
        names = (store_name(row) for file in files for row in file.rows)
        return Sweep(dict.fromkeys(names, UNCUT), self._windows, self._bar, None, self.store, self._sizer)

    def pending(self, files: Sequence[ComparedFile]) -> list[ComparedFile]:
        stored = self.stored(files)
        return [file for file in files if not all(stored.has_finished(store_name(row)) for row in file.rows)]

    def run_reference(self, files: Sequence[ComparedFile]) -> None:
        if self.pending(files):
            self._states.fill([window.ids for window in self._windows], self._sizer)

    def measure(self, files: Sequence[ComparedFile], stage: str) -> None:
        """`stage` ends the description of its progress."""
        if pending := self.pending(files):
            batch = FileBatch(pending, self._states)
            evaluator = Evaluator(self._bar, self.store, batch, batch.sizer(self._sizer))
            sweep = evaluator.sweep(batch.variants, self._windows, None, is_stage=True)
            sweep.run(batch, f"Comparing {'as llama.cpp rounds' if self._is_rounded else 'exactly'}{stage}")
