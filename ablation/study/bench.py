"""Where a job measures: a store that is bound to its models and text, and the machines that fill it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ablation.settings import Bar, Settings
from ablation.study.text import Text
from ablation.sweep import Sweep
from ablation.sweep.cluster import connect
from ablation.sweep.runner import LocalRunner, Runner
from ablation.sweep.sizing import Sizer
from ablation.sweep.store import Identity, Store, open_store
from ablation.windows import Window
from engine.network import Network, Variant
from surgery.provenance.removal import hash_model
from surgery.support.console import human_bytes, human_duration, say

_LONG_RUN_SECONDS = 20


@dataclass(frozen=True)
class Bench:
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
    ) -> Sweep:
        """Set up, with what the store holds already. Say what a long one will take, and if it is a stage of more."""
        sweep = Sweep(variants, windows, self.bar, error_rate, self.store, self.sizer)
        memory = self.sizer.peak_bytes(len(variants))
        seconds = sweep.remaining_flops() / (self.sizer.speed * self.sizer.workers)
        if seconds > _LONG_RUN_SECONDS:
            expected = (
                f"about {human_duration(seconds)}"
                if error_rate is None
                else f"at most {human_duration(seconds)}, and far less as rows are stopped early"
            )
            say(
                f"Expected time{' of the next stage' * is_stage}: {expected}. Working memory: up to "
                f"{human_bytes(memory)}, beside the mapped weights."
            )
        return sweep


@contextmanager
def open_bench(
    folder: Path, network: Network, reference: Network | None, text: Text, settings: Settings
) -> Iterator[Bench]:
    """Claim the folder's store, and the machines."""
    identity, ctx = store_identity(network, reference, text, settings), text.windows.ctx
    with ExitStack() as stack:
        runner: Runner = LocalRunner(network, reference)
        if settings.scheduler:
            runner = stack.enter_context(connect(settings, [network, reference] if reference else [network]))
        backend, memory, speed, workers = runner.capacity(text.windows[0].ids, ctx)
        sizer = Sizer(network, reference, ctx, settings.memory or memory, speed, backend, workers)
        sizer.shape(1)  # refuses too little memory before the folder is made
        yield Bench(settings.bar, stack.enter_context(open_store(folder, identity)), runner, sizer)


def store_identity(network: Network, reference: Network | None, text: Text, settings: Settings) -> Identity:
    def by_hash(name: str, sha256: str) -> tuple[str, str]:
        return sha256, f"{name} (SHA-256 {sha256[:12]})"

    def of_model(model: Network | None) -> tuple[str, str]:
        return by_hash(model.file.path.name, hash_model(model.file, show_progress=True)) if model else ("", "none")

    precision = settings.device_options.get("precision", "float32")
    protocol = {"ctx": text.windows.ctx, "seed": text.windows.seed, "precision": precision}
    # As a part of the corpus, so that a store from before the option is known to be without it.
    parsed = " with --parse-special" * text.windows.parse_special
    sha256, label = by_hash(text.corpus.name, text.corpus.sha256)
    return {
        "model": of_model(network),
        "reference": of_model(reference),
        "corpus": (sha256 + parsed, label + parsed),
        **{f"protocol (--{name})": (str(value), str(value)) for name, value in protocol.items()},
    }
