"""Tensors in other types, and what their bytes depend on."""

from collections.abc import Collection, Mapping, Sequence
from importlib.metadata import version
from uuid import uuid4

import numpy as np
from threadpoolctl import threadpool_info

from engine.backend import Matrix
from engine.encoding.encoder import Encoder, Encoding, Factors
from engine.encoding.tensor import as_trained
from engine.encoding.waves import Wave
from engine.network import NUMERICS_VERSION, Network, guard_files
from surgery.model_file import TensorSource
from surgery.plan.edits import Requantise
from surgery.plan.requantising import packed_shape

METHOD = "6"  # a change to the bytes that calibration and the encoders give needs a new one
Types = Mapping[str, str]  # by tensor


def platform_of(network: Network) -> dict[str, str]:
    """Error feedback magnifies a change in the last bit of any sum, so the bytes depend on all of these."""
    blas = {str(found.get("architecture")) for found in threadpool_info() if found["user_api"] == "blas"}
    packages = {name: version(name) for name in ("numba", "numpy", "scipy")}
    return {**network.ops.describe(), "blas": ",".join(sorted(blas)), "engine": str(NUMERICS_VERSION), **packages}


def changed(network: Network, types: Types) -> dict[str, str]:
    """A tensor that has its type already keeps its bytes."""
    return {name: kind for name, kind in types.items() if kind != network.source.tensors[name].type.name}


def matrix_of(source: TensorSource, name: str) -> Matrix:
    tensor = source.tensors[name]
    return Matrix(tensor.type.name, tensor.shape[-1], source.data(name).reshape(*tensor.shape[:-1] or [1], -1))


def fresh_edit(name: str, type_name: str, packed: np.ndarray) -> Requantise:
    """Its bytes need never be hashed to tell it from another."""
    return Requantise(name, type_name, packed, uuid4().hex)


def encoded(
    network: Network,
    encoder: Encoder,
    pairs: Collection[tuple[str, str]],
    factors: Mapping[str, Factors],
    tries: int,
    source: TensorSource | None = None,
    waves: Mapping[str, Sequence[Wave]] | None = None,
) -> dict[tuple[str, str], Requantise]:
    """By tensor and type. `source` has other values than the network's own."""
    source, waves = source or network.source, waves or {}
    with guard_files(network):
        wanted = {
            (name, kind): Encoding(matrix_of(source, name), kind, factors.get(name), waves.get(name, ()))
            for name, kind in pairs
        }
        exact = {pair: _exactly(one) for pair, one in wanted.items()}
        rounded = iter(encoder.encode([one for pair, one in wanted.items() if exact[pair] is None], tries))
    made = {pair: next(rounded) if packed is None else packed for pair, packed in exact.items()}
    return {
        (name, kind): fresh_edit(name, kind, packed.reshape(packed_shape(source.tensors[name], kind)))
        for (name, kind), packed in made.items()
    }


def _exactly(encoding: Encoding) -> np.ndarray | None:
    matrix = encoding.matrix
    return matrix.data if matrix.type_name == encoding.type_name else as_trained(matrix, encoding.type_name)
