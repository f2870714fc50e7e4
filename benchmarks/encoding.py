"""Each type's error and time, over those of ggml's encoder with an imatrix: python -m benchmarks.encoding MODEL

The error is that of the products on text that calibration did not see, as a geometric mean over some rows of one
block's matrices. The time is one thread's, for rounding and packing, and leaves out the Hessians.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import click
import numpy as np
from scipy.stats import gmean

from ablation.fit.text import default_corpus
from ablation.settings import Settings
from ablation.study.models import open_networks
from ablation.study.text import cut_text
from ablation.walk import Side, Walk, batched
from benchmarks.common import machine
from engine.architectures.sublayer import Tap, TensorRef
from engine.backend import Array, Routing
from engine.encoding import ggml
from engine.encoding.feedback import PANEL, Feedback, factorise
from engine.encoding.floats import FLOATS
from engine.encoding.hessians import shrinkage
from engine.encoding.rows import TRIES, pack, round_rows
from engine.encoding.tensor import by_expert, decoded, encodable_types
from engine.encoding.workers import workers
from engine.network import Network
from engine.tokenizer import Tokenizer
from surgery.support.console import show, show_table

CTX, ROWS, MOST_COLUMNS = 256, 256, 2048
_UNSEEN = 6  # one part in so many of the inputs


@dataclass(frozen=True)
class Sample:
    weights: np.ndarray  # float32 [rows, columns]
    feedback: Feedback
    importance: np.ndarray  # each input's mean square
    unseen: np.ndarray  # float32 [tokens, columns]


Encoder = Callable[[Sample, str], np.ndarray]


class _Inputs(Tap):
    """Of each matrix, or of its first expert."""

    def __init__(self) -> None:
        self.batches: dict[str, list[np.ndarray]] = defaultdict(list)

    def matrix(self, ref: TensorRef, x: Array, routing: Routing | None) -> None:
        self.batches[ref.name].append(np.array(x[: routing.starts[1] if routing else None, :MOST_COLUMNS]))


def samples(network: Network, block: int, positions: int) -> Iterator[Sample]:
    file = network.file
    windows = cut_text(default_corpus(file), Tokenizer.of(file), CTX, Settings(), file).windows
    walk = Walk(network, batched([window.ids for window in windows][: positions // CTX], CTX), CTX)
    for step in (step for step in network.steps if step.block == block):
        walk.take(step, Side(inputs := _Inputs()))
        for name, batches in inputs.batches.items():
            matrix, x = step.matrices[name], np.vstack(batches)
            if matrix.rows < ROWS or matrix.columns % PANEL:
                continue
            stored = by_expert(matrix.data)[0, :: matrix.rows // ROWS][:ROWS]
            weights = decoded(stored, matrix.type_name)
            unseen, seen = np.split(x, [len(x) // _UNSEEN])
            yield Sample(weights[:, :MOST_COLUMNS].copy(), _feedback(seen), np.square(seen).mean(0), unseen)


def _feedback(x: np.ndarray) -> Feedback:
    with workers() as each:
        return factorise([x.T @ x], [1.0], [shrinkage(x.shape[1], len(x))], each)[0]


def ours(tries: int) -> Encoder:
    def encode(sample: Sample, type_name: str) -> np.ndarray:
        return pack(round_rows(sample.weights, type_name, sample.feedback, tries)[0], type_name)

    return encode


def theirs(sample: Sample, type_name: str) -> np.ndarray:
    return ggml.encode(sample.weights, type_name, sample.importance)


def measure(encode: Encoder, type_name: str, chosen: list[Sample]) -> tuple[float, float]:
    """The error, and the seconds for each weight."""
    encode(replace(chosen[0], weights=chosen[0].weights[:1]), type_name)  # both build something on first use
    errors, seconds = [], 0.0
    for sample in chosen:
        started = time.thread_time()
        packed = encode(sample, type_name)
        seconds += time.thread_time() - started
        misses = decoded(packed, type_name) - sample.weights
        errors.append(np.square(sample.unseen @ misses.T).sum())
    return float(gmean(errors)), seconds / sum(sample.weights.size for sample in chosen)


@click.command(help=__doc__)
@click.argument("model")
@click.option("--block", default=1, show_default=True, help="Whose matrices to encode.")
@click.option("--positions", default=6144, show_default=True, help="Of text, of which a sixth is kept unseen.")
@click.option("--tries", multiple=True, default=[8, TRIES], show_default=True, help="May be repeated.")
@click.option("--type", "types", multiple=True, help="May be repeated.  [default: all but the floats]")
def main(model: str, block: int, positions: int, tries: tuple[int, ...], types: tuple[str, ...]) -> None:
    if not ggml.is_available():
        raise click.ClickException("ggml's encoders are not available here, so there is nothing to compare with.")
    (network,) = open_networks([model], Settings(device="cpu"))
    chosen, lines = list(samples(network, block, positions)), []
    if not chosen:
        raise click.ClickException(f"block {block} has no matrix whose rows are a multiple of {PANEL} long.")
    with workers(1):  # so that BLAS works on this thread
        for type_name in types or [name for name in encodable_types() if name not in FLOATS]:
            their_error, their_seconds = measure(theirs, type_name, chosen)
            for count in tries:
                error, seconds = measure(ours(count), type_name, chosen)
                ratios = (f"{error / their_error:.3f}", f"{seconds / their_seconds:.2f}")
                lines.append([type_name, str(count), *ratios, f"{seconds * 1e9:.0f}"])
    show(f"{len(chosen)} matrices of {network.file.path.name} on {machine()}")
    show_table(["type", "tries", "error", "time", "ns a weight"], lines, right=range(1, 5))


if __name__ == "__main__":
    main()
