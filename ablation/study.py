"""What a map, a score and a search all start from: the models, the text, the protocol, and the words to record them."""

import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from ablation.corpus import read_corpus
from ablation.sweep import Sweep
from ablation.sweep.metrics import MARGIN_NATS, Bar
from ablation.sweep.runner import LocalRunner, Runner
from ablation.sweep.sizing import Sizer
from ablation.sweep.store import Identity, Store, open_store
from ablation.windows import Window, Windows, cut_windows
from engine.backend import TOP_TOKENS
from engine.devices import open_backend
from engine.network import Network, Variant
from engine.tokenizer import Tokenizer
from surgery.model_file import ModelFile
from surgery.sources.locate import locate
from surgery.support.console import human_bytes, human_duration, progress, say
from surgery.support.errors import SurgeryError

DEFAULT_CTX = 512
LIMITS = "Agreement with the parent on this text is not a capability benchmark."
_LONG_RUN_SECONDS = 20


@dataclass(frozen=True)
class Settings:
    """The options that the `ablate` commands share, under the same names."""

    corpus: str | Path | Sequence[str | Path] = ()
    text_field: str | None = None
    positions: int | None = None
    ctx: int | None = None  # None: 512, or the model's context if that is shorter
    seed: int = 0
    max_kld: float = Bar.max_kld
    min_margin_top1: float = Bar.min_margin_top1
    passages: int = 5  # quoted from the corpus, for each row that gets any
    memory: int | None = None  # bytes
    scheduler: str | None = None
    device: str = "auto"
    device_options: Mapping[str, Any] = field(default_factory=dict)


class Study:
    """Opening one checks all the input, and writes nothing."""

    def __init__(self, model: str | Path | None, reference: str | Path | None, settings: Settings) -> None:
        self.settings, self.bar = settings, Bar(settings.max_kld, settings.min_margin_top1)
        paths = [settings.corpus] if isinstance(settings.corpus, str | Path) else settings.corpus
        self.corpus = read_corpus([Path(path) for path in paths], text_field=settings.text_field)
        file = ModelFile.open(locate(model))
        reference_file = None if reference is None else ModelFile.open(locate(reference))
        # With a cluster, the device is the workers'. Here the models are only checked and measured up.
        ops = open_backend("cpu") if settings.scheduler else open_backend(settings.device, **settings.device_options)
        self.network = Network(file, ops)
        self.reference = Network(reference_file, ops) if reference_file else None
        self.networks = [network for network in (self.network, self.reference) if network]
        self.tokenizer = Tokenizer.of(file)
        if reference_file and Tokenizer.of(reference_file).fingerprint != self.tokenizer.fingerprint:
            raise SurgeryError(
                f"{file.path.name} and {reference_file.path.name} have different vocabularies, so their logits "
                "cannot be compared."
            )
        if self.network.anatomy.vocabulary_size < TOP_TOKENS:
            raise SurgeryError(
                f"{file.path.name} has fewer than {TOP_TOKENS} tokens, too few for the top-token metrics."
            )
        self.ctx = settings.ctx or min(DEFAULT_CTX, *(network.context_length for network in self.networks))
        for network in self.networks:
            network.check_length(self.ctx, "a window of --ctx")
        self.windows = cut_windows(self.corpus, self.tokenizer, self.ctx, settings.seed, file)
        self._announce_corpus()

    def of_child(self, path: Path) -> "Study":
        """The same text and protocol, for a model cut from this one, which becomes its reference."""
        study = copy(self)
        study.network, study.reference = Network(ModelFile.open(path), self.network.ops), self.network
        study.networks = [study.network, study.reference]
        return study

    def _announce_corpus(self) -> None:
        if self.corpus.model_written:
            say(
                "Using the starter corpus, which is model-written. A decision deserves your own text: give it with "
                "--corpus."
            )
        if skipped := self.corpus.skipped:
            say(f"Passed over {len(skipped):,} files that hold no text, such as {skipped[0]}.")
        if self.windows.repeats_dropped or self.windows.repeated_documents:
            say(
                f"Dropped {self.windows.repeats_dropped:,} repeated windows and {self.windows.repeated_documents:,} "
                "repeated documents."
            )

    @contextmanager
    def bench(self, folder: Path) -> Iterator["Bench"]:
        """Claim the folder's store, and the machines."""
        with ExitStack() as stack:
            runner: Runner = LocalRunner(self.network, self.reference)
            identity = self.identity()
            if self.settings.scheduler:
                from ablation.sweep.cluster import connect

                runner = stack.enter_context(connect(self.settings, self.networks))
            backend, memory, speed, workers = runner.capacity(self.windows[0].ids, self.ctx)
            sizer = Sizer(
                self.network, self.reference, self.ctx, self.settings.memory or memory, speed, backend, workers
            )
            sizer.shape(1)  # refuses too little memory before the folder is made
            yield Bench(self.bar, stack.enter_context(open_store(folder, identity)), runner, sizer)

    def identity(self) -> Identity:
        def by_hash(name: str, sha256: str) -> tuple[str, str]:
            return sha256, f"{name} (SHA-256 {sha256[:12]})"

        def of_model(network: Network | None) -> tuple[str, str]:
            return by_hash(network.file.path.name, _hash(network.file)) if network else ("", "none")

        protocol = {
            "ctx": self.ctx,
            "seed": self.settings.seed,
            "precision": self.settings.device_options.get("precision", "float32"),
        }
        return {
            "model": of_model(self.network),
            "reference": of_model(self.reference),
            "corpus": by_hash(self.corpus.name, self.corpus.sha256),
            **{f"protocol (--{name})": (str(value), str(value)) for name, value in protocol.items()},
        }

    def describe(self, windows: Windows, store: Store) -> dict[str, Any]:
        """The `corpus`, `protocol`, `runtime` and `bar` of a result measured on these windows."""
        first, *others = store.runtimes() or [self.network.ops.describe()]
        return {
            "corpus": {
                "name": self.corpus.name,
                "sha256": self.corpus.sha256,
                "model_written": self.corpus.model_written,
                "tokens": self.windows.positions,
                "repeated_windows_dropped": self.windows.repeats_dropped,
                "repeated_documents_dropped": self.windows.repeated_documents,
                "fingerprint": windows.fingerprint(),
            },
            "protocol": {
                "ctx": self.ctx,
                "seed": self.settings.seed,
                "positions": windows.positions,
                "windows": len(windows),
                "margin_nats": MARGIN_NATS,
            },
            "runtime": {
                "name": "gguf-surgery",
                "version": metadata.version("gguf-surgery"),
                "kernel_set": first | {"os": platform.system().lower(), "arch": platform.machine()},
                **({"other_kernel_sets": others} if others else {}),
            },
            "bar": asdict(self.bar),
        }

    def passages(self, sweep: Sweep, name: str) -> list[dict[str, Any]]:
        """Where a row differs most from the parent, at most once a window, with both models' choices."""
        found = [
            (tally.worst, window)
            for tally, window in zip(sweep.tallies(name), sweep.windows, strict=False)
            if tally.worst
        ]
        found.sort(key=lambda item: -item[0][1])
        decode = self.tokenizer.decode
        return [
            {
                "kld": kld,
                "position": position,
                "context": decode(window.ids[max(0, position - 39) : position + 1].tolist()),
                "actual": decode(window.ids[position + 1 : position + 2].tolist()),
                "parent_choice": decode([parent_token]),
                "choice": decode([token]),
            }
            for (position, kld, parent_token, token), window in found[: self.settings.passages]
        ]


@dataclass(frozen=True)
class Bench:
    """A store and the machines that fill it."""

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


def describe_model(network: Network) -> dict[str, Any]:
    file = network.file
    return {
        "name": file.path.name,
        "sha256": _hash(file),
        "bytes": file.size,
        "architecture": file.architecture,
        "blocks": len(network.anatomy.blocks),
    }


def unexercised_blocks(network: Network, ctx: int) -> list[int]:
    """The global blocks of a model with sliding ones, if windows of `ctx` never reach past the sliding window."""
    blocks = network.anatomy.blocks
    reach = max(block.window or 0 for block in blocks)
    return [block.index for block in blocks if block.window is None] if ctx <= reach else []


def _hash(file: ModelFile) -> str:
    with progress(f"Hashing {file.path.name}", file.size) as advance:
        return file.sha256(advance)
