"""Linear repair: a square matrix on an attention's normed input that imitates what the attention adds to the stream.

Each matrix is a weighted ridge regression on the uncut model's activations.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

import gguf
import numpy as np
import scipy.linalg

from ablation.sweep.store import Store, window_key
from ablation.walk import Side, Walk, batched
from ablation.windows import Window
from engine.architectures.stream import Stream
from engine.architectures.sublayer import Step, Sublayer, Tap
from engine.backend import Array
from engine.network import NUMERICS_VERSION, Network
from surgery.anatomy.cuts import Cut
from surgery.model_file.mapping import mapped_array
from surgery.plan.edits import REPAIR_TYPE, Replace
from surgery.support.atomic import whole_or_nothing
from surgery.support.console import progress
from surgery.support.errors import SurgeryError
from surgery.support.hashing import hashed_name

RIDGES = np.geomspace(1e-5, 10, 13)  # each a share of the Gram matrix's own diagonal
_METHOD = "1"  # part of a saved fit's name; a change to the mathematics needs a new one


class Regression:
    """Sums for the fit of `targets = inputs @ matrix.T`, in two halves, so that one can tune the other's ridge."""

    def __init__(self, width: int) -> None:
        self._grams, self._crosses = np.zeros((2, width, width)), np.zeros((2, width, width))

    def add(self, half: int, inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        inputs = inputs.astype(np.float64)
        weighted = (inputs * weights[:, None]).T
        self._grams[half] += weighted @ inputs
        self._crosses[half] += weighted @ targets

    def solve(self) -> np.ndarray:
        """float32 [width, width]. It uses up the sums."""
        grams, crosses = self._grams, self._crosses
        # A norm's weights differ a hundredfold between channels, and the ridge should treat the channels alike.
        scale = np.sqrt(grams[0].diagonal() + grams[1].diagonal())
        scale[scale == 0] = 1
        grams /= scale[:, None]
        grams /= scale
        crosses /= scale[:, None]
        ridge = RIDGES[np.argmin(self._validation_errors())]
        grams[0] += grams[1]
        crosses[0] += crosses[1]
        grams[0][np.diag_indices(len(scale))] += ridge
        solution = scipy.linalg.cho_solve(scipy.linalg.cho_factor(grams[0]), crosses[0])
        return np.ascontiguousarray((solution / scale[:, None]).T, np.float32)

    def _validation_errors(self) -> np.ndarray:
        """For each ridge, the squared error on the second half of a fit to the first, less a constant."""
        values, vectors = scipy.linalg.eigh(self._grams[0], driver="evd")
        fitted = vectors.T @ self._crosses[0]
        gain = np.einsum("ij,ij->i", fitted, vectors.T @ self._crosses[1])
        loss = fitted @ fitted.T
        del fitted
        loss *= vectors.T @ self._grams[1] @ vectors
        shrunk = 1 / (np.maximum(values, 0) + RIDGES[:, None])
        return ((shrunk @ loss) * shrunk).sum(1) - 2 * shrunk @ gain


def fit_repairs(
    network: Network,
    windows: Sequence[Window],
    ctx: int,
    blocks: Collection[int],
    folder: Path,
    store: Store | None = None,
) -> dict[int, Replace]:
    """A repair for each of these blocks' attention. Each is saved under `folder`, by the model and the text.

    The first release named them by the text alone. Those are used only if this model's `store` has measured them.
    """
    text = [_METHOD, *(window_key(window.ids) for window in windows)]
    model = [network.file.sha256(), str(NUMERICS_VERSION), network.ops.describe()["precision"], str(ctx)]
    unbound, bound = (folder / "repairs" / hashed_name(" ".join(words)) for words in (text, text + model))
    folder = unbound if store and _were_measured(unbound, store, network.anatomy.width) else bound
    folder.mkdir(parents=True, exist_ok=True)
    paths = {block: folder / f"{block}.npy" for block in sorted(blocks)}
    if missing := {block: path for block, path in paths.items() if not path.exists()}:
        _fit(network, windows, ctx, missing)
    return {block: _load(path, network.anatomy.width) for block, path in paths.items()}


def _were_measured(folder: Path, store: Store, width: int) -> bool:
    names = {name for row in store.rows() for name in row.split(",")}
    paths = (path for path in folder.glob("*.npy") if path.stem.isdecimal())
    return any(str(_load(path, width)) in names for path in paths)


def _fit(network: Network, windows: Sequence[Window], ctx: int, paths: dict[int, Path]) -> None:
    # In the corpus's order the two halves share few documents, so the ridge is tuned on text that is really new.
    ids = [window.ids for window in sorted(windows, key=lambda window: window.span)]
    batches, steps = batched(ids, ctx), [step for step in network.steps if step.kind == "attn" and step.block in paths]
    flops = sum(step.flops for step in network.steps[: network.steps.index(steps[-1]) + 1])
    with progress("Fitting repairs", flops * len(batches)) as advance:
        walk = Walk(network, batches, ctx, advance=advance)
        for step in steps:
            packed = gguf.quantize(_regress(network, step, walk, sum(map(len, ids))), REPAIR_TYPE)
            with whole_or_nothing(paths[step.block]) as partial, partial.open("wb") as file:
                np.save(file, packed)


def _regress(network: Network, step: Step, walk: Walk, positions: int) -> np.ndarray:
    """The step's matrix. The walk is taken past the step."""
    tap = _RegressionTap(network, step.block, positions // 2)
    walk.take(step, Side(tap))
    return tap.regression.solve()


class _RegressionTap(Tap):
    def __init__(self, network: Network, block: int, first_half: int) -> None:
        self._network, self._block, self._left = network, block, first_half
        self.regression = Regression(network.anatomy.width)

    def sublayer(self, step: Step, inputs: Array, result: Array) -> None:
        self._seen = inputs, result

    def advanced(self, sublayer: Sublayer, before: Stream, after: Stream) -> None:
        inputs, targets, x = map(self._network.ops.download, (*self._seen, after.x))
        if not np.isfinite(x).all():
            raise SurgeryError(
                f"{self._network.source.path.name} gives values that are not finite by block {self._block}, so no "
                "repair can be fitted."
            )
        # Later steps norm the stream, so an error counts in proportion to it. This also keeps the few positions
        # with a huge stream, such as the first, from deciding the fit.
        energy = np.square(x, dtype=np.float64).sum(1)
        weights = np.divide(1, energy, np.zeros_like(energy), where=energy > 0)
        split = max(0, self._left)
        for half, rows in enumerate((slice(split), slice(split, None))):
            if len(weights[rows]):
                self.regression.add(half, inputs[rows], targets[rows], weights[rows])
        self._left -= len(weights)


def _load(path: Path, width: int) -> Replace:
    try:
        data = mapped_array(path)
    except (ValueError, EOFError, IsADirectoryError):
        data = None
    if data is None or data.dtype != np.uint8 or data.shape != (width, width // 32 * 34):
        raise SurgeryError(f"{path} is damaged. Delete it, and it will be fitted again.")
    return Replace(Cut("attn", int(path.stem)), data)
