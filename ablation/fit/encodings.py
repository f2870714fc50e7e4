"""Tensors in other types, and their errors there. Each is made once, and kept in the work folder."""

import gc
import math
from collections.abc import Iterable, Mapping
from importlib.metadata import version

import numpy as np
from threadpoolctl import threadpool_info

from ablation.fit.calibration import Calibration
from ablation.fit.work import WorkFolder
from engine.backend import Matrix
from engine.encoding.tensor import encode, encode_as_ggml, packed_shape, sample_error
from engine.encoding.workers import workers
from engine.network import NUMERICS_VERSION, Network, guard_files
from surgery.plan.edits import Requantise
from surgery.plan.requantising import requantisable
from surgery.support.console import progress

METHOD = "1"  # a change to the bytes that calibration and the encoders give needs a new one
_ERRORS_BETWEEN_STEPS = 256  # of the progress bar
Types = Mapping[str, str]  # by tensor


def platform_of(network: Network) -> dict[str, str]:
    """Error feedback magnifies a change in the last bit of any sum, so the bytes depend on all of these."""
    blas = {str(found.get("architecture")) for found in threadpool_info() if found["user_api"] == "blas"}
    packages = {name: version(name) for name in ("numba", "numpy", "scipy")}
    return {**network.ops.describe(), "blas": ",".join(sorted(blas)), "engine": str(NUMERICS_VERSION), **packages}


class EncodingCache:
    def __init__(self, parent: Network, calibration: Calibration, work: WorkFolder) -> None:
        self.parent, self.calibration, self.work = parent, calibration, work
        self.tensors = {tensor.name: tensor for tensor in requantisable(parent.anatomy)}
        self._places = {name: place for place, name in enumerate(self.tensors)}  # a name may not suit a file
        self._edits: dict[str, Requantise] = {}  # by file

    def edits(self, types: Types, description: str = "Encoding", *, as_ggml: bool = False) -> list[Requantise]:
        """With their bytes. A tensor that has its type already needs none."""
        encoder = "ggml" if as_ggml else "fit"
        changed = {
            f"{self._places[name]}.{kind}.{encoder}.npy": (name, kind)
            for name, kind in types.items()
            if kind != self.tensors[name].type.name
        }
        if missing := {file: pair for file, pair in changed.items() if not self.work.has(file)}:
            self._encode(missing, description, as_ggml)
        for file in changed.keys() - self._edits.keys():
            self._edits[file] = Requantise(*changed[file], self.work.array(file), f"{self.work.path.name}-{encoder}")
        return [self._edits[file] for file in changed]

    def _encode(self, files: Mapping[str, tuple[str, str]], description: str, as_ggml: bool) -> None:
        weights = {name: math.prod(self.tensors[name].shape) for name, _ in files.values()}
        with progress(description, sum(weights.values())) as advance, workers(self.calibration.threads) as each:
            for file, (name, kind) in files.items():
                matrix = self._matrix(name)
                factors = self.calibration.factors(name, matrix.columns)
                with self.work.new_array(file, np.uint8, packed_shape(matrix, kind)) as out, guard_files(self.parent):
                    if as_ggml:  # llama-imatrix covers only the blocks
                        encode_as_ggml(matrix, kind, factors if name.startswith("blk.") else None, out, each)
                    else:
                        encode(matrix, kind, factors, out, each)
                advance(weights[name])

    def as_stored(self, name: str) -> Requantise:
        """An edit that gives a tensor its own bytes."""
        return Requantise(name, self.tensors[name].type.name, self._matrix(name).data)

    def discard_presets(self) -> None:
        self._edits = {file: edit for file, edit in self._edits.items() if not file.endswith(".ggml.npy")}
        gc.collect()  # Windows deletes no file that is mapped
        for path in self.work.path.glob("*.ggml.npy"):
            path.unlink()

    def errors(self, pairs: Iterable[tuple[str, str]]) -> dict[tuple[str, str], float]:
        """For each tensor and type, the squared error of a sample's products; none in the tensor's own type."""
        pairs, known = list(pairs), self.work.once("errors.json", dict)
        missing = [pair for pair in pairs if pair[1] != self.tensors[pair[0]].type.name and "=".join(pair) not in known]

        def error(pair: tuple[str, str]) -> float | None:
            matrix = self._matrix(pair[0])
            found = sample_error(matrix, pair[1], self.calibration.factors(pair[0], matrix.columns))
            return found if np.isfinite(found) else None

        if missing:
            with progress("Trying types", len(missing)) as advance, workers(self.calibration.threads) as each:
                for start in range(0, len(missing), _ERRORS_BETWEEN_STEPS):
                    some = missing[start : start + _ERRORS_BETWEEN_STEPS]
                    with guard_files(self.parent):
                        known.update(zip(map("=".join, some), each(error, some), strict=True))
                    advance(len(some))
            self.work.write("errors.json", known)
        found = {pair: known.get("=".join(pair), 0.0) for pair in pairs}
        return {pair: np.inf if value is None else value for pair, value in found.items()}

    def _matrix(self, name: str) -> Matrix:
        tensor = self.tensors[name]
        data = self.parent.source.data(name).reshape(*tensor.shape[:-1], -1)
        return Matrix(tensor.type.name, tensor.shape[-1], data)
