"""The folder in which a fit keeps its guides and the tensors that it has encoded, so that none is made twice."""

import gc
import hashlib
import json
import shutil
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

from ablation.fit.calibration import calibrate, memory_needed, new_array, read_work
from ablation.sweep.lockstep import unchanged
from ablation.sweep.store import window_key
from engine.backend import Matrix
from engine.encoding.feedback import PANEL
from engine.encoding.tensor import Grams, Guide, encode, encode_as_ggml, guide_type, packed_shape, sample_error, workers
from engine.network import NUMERICS_VERSION, Network
from surgery.plan.edits import Requantise
from surgery.plan.requantising import requantisable
from surgery.provenance.removal import hash_model
from surgery.support.atomic import write_json
from surgery.support.console import progress
from surgery.support.errors import SurgeryError

METHOD = "1"  # a change to the calibration or the encoders needs a new one, and the old one kept for replays
_MOST_THREADS = 256
Types = Mapping[str, str]  # by tensor


def platform_of(network: Network) -> dict[str, str]:
    """Rounding with feedback magnifies a change in the last bit of any sum, so the bytes depend on all of these."""
    blas = {str(found.get("architecture")) for found in threadpool_info() if found["user_api"] == "blas"}
    packages = {name: version(name) for name in ("numba", "numpy", "scipy")}
    return {**network.ops.describe(), "blas": ",".join(sorted(blas)), "engine": str(NUMERICS_VERSION), **packages}


class Workshop:
    """Making one does no work, and writes nothing."""

    def __init__(
        self, network: Network, windows: Sequence[np.ndarray], ctx: int, span: int, parent: Path, memory: int
    ) -> None:
        self.network, self.span, self._windows, self._ctx = network, span, windows, ctx
        self.tensors = {tensor.name: tensor for tensor in requantisable(network.anatomy)}
        identity = [
            METHOD,
            hash_model(network.file, True),
            ctx,
            span,
            platform_of(network),
            [*map(window_key, windows)],
        ]
        self.key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
        self.folder = parent / self.key
        alone, with_one = (memory_needed(network, sum(map(len, windows)), ctx, span, threads) for threads in (0, 1))
        self._threads = min(_MOST_THREADS, (memory - alone) // (with_one - alone))
        self._guides: dict[str, Path] | None = None
        self._edits: dict[tuple[str, str, bool], Requantise] = {}

    def calibrate(self) -> Mapping[str, Path]:
        if self._guides is None:
            with workers(self._threads) as each:
                folder = self.folder / "guides"
                self._guides = calibrate(self.network, self._windows, self._ctx, self.tensors, self.span, folder, each)
        return self._guides

    def edits(self, types: Types, description: str = "Encoding", *, as_ggml: bool = False) -> list[Requantise]:
        """With their bytes. A tensor that has its type already needs none."""
        changed = [(name, kind, as_ggml) for name, kind in types.items() if kind != self.tensors[name].type.name]
        if missing := [key for key in changed if key not in self._edits and not self._path(*key).exists()]:
            self.calibrate()
            weights = [np.prod(self.tensors[name].shape, dtype=float) for name, _, _ in missing]
            with progress(description, sum(weights)) as advance, workers(self._threads) as each:
                for (name, kind, _), work in zip(missing, weights, strict=True):
                    matrix, guide = self._matrix(name), self.guide(name)
                    with (
                        new_array(self._path(name, kind, as_ggml), np.uint8, packed_shape(matrix, kind)) as out,
                        unchanged(self.network),
                    ):
                        if as_ggml:  # llama-imatrix covers only the blocks
                            encode_as_ggml(matrix, kind, guide if name.startswith("blk.") else None, out, each)
                        else:
                            encode(matrix, kind, guide, out, each)
                    advance(work)
        for key in changed:
            if key not in self._edits:
                self._edits[key] = Requantise(*key[:2], _mapped(self._path(*key)), f"{self.key}{'-ggml' * as_ggml}")
        return [self._edits[key] for key in changed]

    def unchanged(self, name: str) -> Requantise:
        """An edit that gives a tensor its own bytes."""
        return Requantise(name, self.tensors[name].type.name, self._matrix(name).data)

    def discard(self) -> None:
        """All of it, and what earlier runs with other text left."""
        self._edits, self._guides = {}, None
        gc.collect()  # Windows deletes no file that is mapped
        shutil.rmtree(self.folder.parent, ignore_errors=True)

    def discard_presets(self) -> None:
        self._edits = {key: edit for key, edit in self._edits.items() if not key[2]}
        gc.collect()
        for path in self.folder.glob("*.ggml.npy"):
            path.unlink()

    def errors(self, pairs: Iterable[tuple[str, str]]) -> dict[tuple[str, str], float]:
        """For each tensor and type, the squared error of a sample's products; none in the tensor's own type."""
        pairs, path = list(pairs), self.folder / "errors.json"
        known = read_work(path) if path.exists() else {}
        missing = [pair for pair in pairs if pair[1] != self.tensors[pair[0]].type.name and "=".join(pair) not in known]

        def error(pair: tuple[str, str]) -> float | None:
            found = sample_error(self._matrix(pair[0]), pair[1], self.guide(pair[0]))
            return found if np.isfinite(found) else None

        if missing:
            self.calibrate()
            with progress("Trying types", len(missing)) as advance, workers(self._threads) as each:
                for start in range(0, len(missing), _MOST_THREADS):
                    with unchanged(self.network):
                        some = missing[start : start + _MOST_THREADS]
                        known.update(zip(map("=".join, some), each(error, some), strict=True))
                    advance(len(some))
            write_json(path, known)
        return {pair: np.inf if (found := known.get("=".join(pair), 0.0)) is None else found for pair in pairs}

    def _path(self, name: str, type_name: str, as_ggml: bool) -> Path:
        """By the tensor's place, since its name comes from the file."""
        return self.folder / f"{list(self.tensors).index(name)}.{type_name}{'.ggml' * as_ggml}.npy"

    def _matrix(self, name: str) -> Matrix:
        *rows, columns = (tensor := self.tensors[name]).shape
        return Matrix(tensor.type.name, columns, self.network.file.data(name).reshape(*rows, -1))

    def guide(self, name: str) -> Guide:
        if path := self.calibrate().get(name):
            return Guide(_mapped(path), self.span)
        columns = self.tensors[name].shape[-1]  # of a table that is only looked up, in which all columns count alike
        guide = Guide(np.empty(1, guide_type(columns, PANEL)), PANEL)
        Grams(1, columns, PANEL).write_guide(guide.records, lambda function, tasks: list(map(function, tasks)))
        return guide


def _mapped(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.load(path, mmap_mode="r"))
    except (ValueError, EOFError) as error:
        raise SurgeryError(f"{path} is damaged. Delete {path.parents[1]}, and that work is done again.") from error
