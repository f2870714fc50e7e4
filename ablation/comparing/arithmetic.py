"""A comparison is made twice, exactly and as llama.cpp rounds. This is either of the two."""

from collections.abc import Sequence
from pathlib import Path

from ablation.comparing.batches import FileBatch
from ablation.comparing.files import ComparedFile, store_name
from ablation.study import Evaluator, Study
from ablation.study.caches import with_cache
from ablation.study.evaluator import store_identity
from ablation.sweep import Sweep
from ablation.sweep.cluster import connect
from ablation.sweep.sizing import Sizer
from ablation.sweep.states import ReferenceStates, WithStates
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
        self._settings = study.settings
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
        doing = f"Comparing {'as llama.cpp rounds' if self._is_rounded else 'exactly'}{stage}"
        if self._settings.scheduler:
            for file in self.pending(files):
                self._measure_on_cluster(file, doing)
        elif pending := self.pending(files):
            batch = FileBatch(pending, self._states)
            evaluator = Evaluator(self._bar, self.store, batch, batch.sizer(self._sizer))
            sweep = evaluator.sweep(batch.variants, self._windows, None, is_stage=True)
            sweep.run(batch, doing)

    def _measure_on_cluster(self, file: ComparedFile, doing: str) -> None:
        """The workers share its windows, and are sent the reference's states."""
        reference, ctx = self._states.network, self._sizer.ctx
        network = file.open(reference)
        variants = {store_name(row): with_cache(network, row["kv_type"]) for row in file.rows}
        with connect(self._settings, [network, reference]) as cluster:
            backend, memory, speed, workers = cluster.capacity(self._windows[0].ids, ctx)
            sizer = Sizer(network, reference, ctx, self._settings.memory or memory, speed, backend, workers)
            runner = WithStates(cluster, self._states)
            evaluator = Evaluator(self._bar, self.store, runner, sizer)
            evaluator.sweep(variants, self._windows, None, is_stage=True).run(runner, doing)
