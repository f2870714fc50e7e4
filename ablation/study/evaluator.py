"""Where a job measures: a store that is bound to its models and text, and the machines that fill it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ablation.settings import Bar, Settings
from ablation.study.text import Text
from ablation.sweep import Sweep
from ablation.sweep.cluster import connect
from ablation.sweep.runner import LocalRunner, Runner
from ablation.sweep.sizing import Sizer
from ablation.sweep.store import (
    NUMERICS,
    PRECISION,
    ROUNDING,
    Identity,
    Store,
    open_store,
    rounds_as_llama_cpp,
    window_key,
)
from ablation.windows import Window
from engine.network import NUMERICS_VERSION, UNCUT, Network, Variant, guard_files
from engine.options import LLAMA_CPP
from surgery.support.console import human_bytes, human_duration, say

NO_MODEL = ("", "none")  # in an identity, for a job with no reference
_LONG_RUN_SECONDS = 20
_SAME_NATS = 1e-3  # between two machines' mean log-probabilities on a window
_UNCUT_ROWS = ("none", "model")  # what a map and a score call the model itself


@dataclass(frozen=True)
class Evaluator:
    bar: Bar
    store: Store
    runner: Runner
    sizer: Sizer

    def sweep(
        self,
        variants: Mapping[str, Variant],
        windows: Sequence[Window],
        error_rate: float | None,
        is_stage: bool = False,
        screen: bool = False,
    ) -> Sweep:
        """Set up, with what the store holds already. Say what a long one will take, and if it is a stage of more."""
        sweep = Sweep(variants, windows, self.bar, error_rate, self.store, self.sizer, screen)
        memory = self.sizer.peak_bytes(len(variants))
        seconds = sweep.remaining_flops() / (self.sizer.speed * self.sizer.workers)
        if seconds > _LONG_RUN_SECONDS:
            expected = (
                f"about {human_duration(seconds)}"
                if error_rate is None
                else f"at most {human_duration(seconds)}, and far less as rows are stopped early"
            )
            say(
                f"Expected time{' of the next stage' if is_stage else ''}: {expected}. Working memory: up to "
                f"{human_bytes(memory)}, beside the mapped weights."
            )
        return sweep

    def say_if_text_differs(self, windows: Sequence[Window]) -> None:
        """`windows` are all that this job could measure on, however many positions it is asked for."""
        stored = self.store.windows()
        if lost := stored - {window_key(window.ids) for window in windows}:
            say(
                f"{len(lost):,} of the {len(stored):,} windows with saved results are not in this run's split of the "
                "text, so that work starts again. Another command, or another release of gguf-surgery or NumPy, "
                "saved them."
            )


@contextmanager
def open_evaluator(
    folder: Path, network: Network, reference: Network | None, text: Text, settings: Settings
) -> Iterator[Evaluator]:
    """Claim the folder's store, and the machines."""
    identity, ctx = store_identity(network, reference, text, settings), text.windows.ctx
    with ExitStack() as stack:
        runner: Runner = LocalRunner(network, reference)
        if settings.scheduler:
            runner = stack.enter_context(connect(settings, [network, reference] if reference else [network]))
        backend, memory, speed, workers = runner.capacity(text.windows[0].ids, ctx)
        memory = settings.memory or memory
        sizer = Sizer(network, reference, ctx, memory, speed, backend, workers, first_scored=text.windows.first_scored)
        sizer.shape(1)  # refuses too little memory before the folder is made
        if backend == "cpu":  # as a cluster's workers may turn out to be
            identity = {**identity, PRECISION: ("float32", "float32")}
        store = stack.enter_context(open_store(folder, identity, partial(_reproduces, runner, sizer, text)))
        with guard_files(network, reference):
            yield Evaluator(settings.bar, store, runner, sizer)


def _reproduces(runner: Runner, sizer: Sizer, text: Text, store: Store) -> bool:
    """Whether the uncut models still rate a stored window's tokens as they did. It costs one pass over that window."""
    stored, rows = store.windows(), sorted(store.rows(), key=lambda row: (row not in _UNCUT_ROWS, row))
    for window in (window for window in text.windows if window_key(window.ids) in stored):
        for row in rows:
            if (then := store.tally(row, window_key(window.ids))) and not then.failed:
                ((_, (outcome,), _),) = runner.run([sizer.job([window.ids], {row: UNCUT})])
                now, names = outcome.tally, ["parent_nll", "nll"] if row in _UNCUT_ROWS else ["parent_nll"]
                return now.failed or all(abs(now.sums[n] - then.sums[n]) <= _SAME_NATS * len(window.ids) for n in names)
    return True  # nothing that is stored will be used


def known_by_hash(name: str, sha256: str) -> tuple[str, str]:
    return sha256, f"{name} (SHA-256 {sha256[:12]})"


def corpus_identity(name: str, sha256: str, parse_special: bool) -> tuple[str, str]:
    """The option is a part of the corpus, so that a store from before the option is known to be without it."""
    value, label = known_by_hash(name, sha256)
    parsed = " with --parse-special" if parse_special else ""
    return value + parsed, label + parsed


def store_identity(network: Network, reference: Network | None, text: Text, settings: Settings) -> Identity:
    def of_model(model: Network | None) -> tuple[str, str]:
        return known_by_hash(model.file.path.name, model.file.sha256(show_progress=True)) if model else NO_MODEL

    # A CPU computes in float32 whatever is asked. A cluster's devices are not known here.
    precision = (settings.device_options if settings.scheduler else network.ops.describe()).get("precision", "float32")
    protocol = {"ctx": text.windows.ctx, "seed": text.windows.seed, "precision": precision}
    if text.windows.first_scored:
        protocol["proof-corpus"] = text.windows.first_scored
    identity = {
        "model": of_model(network),
        "reference": of_model(reference),
        "corpus": corpus_identity(text.corpus.name, text.corpus.sha256, text.windows.parse_special),
        **{f"protocol (--{name})": (str(value), str(value)) for name, value in protocol.items()},
        NUMERICS: (str(NUMERICS_VERSION),) * 2,
    }
    if rounds_as_llama_cpp(network.ops.describe()):
        identity[ROUNDING] = (LLAMA_CPP, LLAMA_CPP)
    return identity
