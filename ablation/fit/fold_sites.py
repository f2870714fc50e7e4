"""Finds where a channel's scale can move from the tensor that makes the channel to the matrices that read it.

Each likely place is tried on a few tokens, so no family need say where it has them.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ablation.fit.encoding import matrix_of
from engine.architectures.stream import Stream
from engine.architectures.sublayer import Step, Sublayer, Tap, TensorRef
from engine.backend import Array, Backend, Matrix, Routing
from engine.encoding.tensor import as_trained
from engine.network import UNCUT, Network, guard_files
from engine.tensor_types import is_quantised
from surgery.plan.requantising import takes_new_values

_TOKENS = 8
_OCTAVES = 12  # of a trial's scales, each way: enough to meet a clamp that these tokens would not reach
_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class FoldSite:
    readers: tuple[str, ...]  # the matrices that take the input
    makers: tuple[str, ...]  # a norm's weight and any bias, or one matrix
    rows: slice | None  # those of such a matrix that make the input
    sources: np.ndarray  # for each column of the input, its place in the norm or among those rows

    @property
    def tensors(self) -> tuple[str, ...]:
        return (*self.readers, *self.makers)


FoldSites = Mapping[Sublayer, Sequence[FoldSite]]


def with_norms(sublayer: Sublayer) -> list[str]:
    """Its tensors."""
    return [*map(_tensor, (*sublayer.matrices, *sublayer.vectors))]


def rewritten(parent: Network, sites: FoldSites) -> dict[str, str]:
    """The types that the folds' tensors have."""
    names = (name for own in sites.values() for site in own for name in site.tensors)
    return {name: parent.source.tensors[name].type.name for name in names}


def fold_sites(parent: Network) -> FoldSites:
    network = Network(parent.source, parent.ops.with_activations("float32"))
    ids = np.random.default_rng(0).integers(network.anatomy.vocabulary_size, size=_TOKENS)
    uses = Counter(name for step in network.steps for name in step.vectors)
    shared = {_tensor(name) for name, count in uses.items() if count > 1}
    found, stream = dict[Sublayer, list[FoldSite]](), network.start(network.batch([ids], _TOKENS))
    with guard_files(network), np.errstate(all="ignore"):
        for own, step in zip(parent.steps, network.steps, strict=True):
            watch = _Products(network.ops)
            before, stream = stream, network.advance(stream, step, UNCUT, tap=watch)
            found[own] = []
            for readers, columns in watch.inputs() if step.kind in ("attn", "mlp") else ():
                likely = _likely(network, step, watch, readers, columns)
                free = (site for site in likely if not shared.intersection(site.makers) and _may_change(network, site))
                if site := next((site for site in free if _keeps(network, step, before, watch.result, site)), None):
                    found[own].append(site)
    return {step: sites for step, sites in found.items() if sites}


def _tensor(name: str) -> str:
    """A `TensorRef`'s name, as the file has it."""
    return name if name.endswith((".bias", ".scale")) else f"{name}.weight"


class _Products(Tap):
    def __init__(self, ops: Backend) -> None:
        self._ops, self.products = ops, list[tuple[TensorRef, np.ndarray]]()

    def matrix(self, ref: TensorRef, x: Array, routing: Routing | None) -> None:
        self.products.append((ref, self._ops.download(x)))

    def sublayer(self, step: Step, inputs: Array, result: Any) -> None:
        self.result = result

    def inputs(self) -> list[tuple[tuple[str, ...], int]]:
        """The readers and the width of each. What is sent to experts is the same input, in other rows."""
        readers: dict[frozenset[bytes], dict[str, int]] = {}
        for ref, x in self.products:
            readers.setdefault(frozenset(row.tobytes() for row in x), {})[_tensor(ref.name)] = x.shape[1]
        return [(tuple(widths), max(widths.values())) for widths in readers.values()]


def _likely(network: Network, step: Step, watch: _Products, readers: tuple[str, ...], width: int) -> Iterator[FoldSite]:
    columns, head_size = np.arange(width), network.anatomy.blocks[step.block].head_size
    for name, vector in step.vectors.items():
        makers = {_tensor(own): step.vectors[own] for own in (name, f"{name}.bias") if own in step.vectors}
        values = {tensor: network.ops.download(given).ravel() for tensor, given in makers.items()}
        is_as_stored = all(np.array_equal(given, network.source.values(n).ravel()) for n, given in values.items())
        if is_as_stored and width % (size := int(np.prod(vector.shape))) == 0:
            yield FoldSite(readers, tuple(makers), None, columns % size)
    for ref, _ in reversed(watch.products):
        matrix, first = step.matrix(ref), ref.rows[0] if ref.rows else 0
        if matrix.bias is None and _tensor(ref.name) not in readers and width % matrix.rows == 0:
            rows, repeats = slice(first, first + matrix.rows), width // matrix.rows
            if repeats == 1:
                yield FoldSite(readers, (_tensor(ref.name),), rows, columns)
            elif head_size and matrix.rows % head_size == 0:  # query heads that share a head of values
                sources = columns // (head_size * repeats) * head_size + columns % head_size
                yield FoldSite(readers, (_tensor(ref.name),), rows, sources)


def _may_change(network: Network, site: FoldSite) -> bool:
    """Weights that lie on a grid already would be taken off it."""
    return all(
        takes_new_values(tensor := network.source.tensors[name])
        and not is_quantised(tensor.type.name)
        and (
            tensor.shape[-1] % 32
            or len(tensor.shape) < 2
            or as_trained(matrix_of(network.source, name), "Q4_0") is None
        )
        for name in site.tensors
    )


def _keeps(network: Network, step: Step, before: Stream, result: Array, site: FoldSite) -> bool:
    """Whether the step gives the same result with such a fold."""
    ops, rng = network.ops, np.random.default_rng(0)
    scales = np.exp2(rng.integers(-_OCTAVES, _OCTAVES + 1, site.sources.max() + 1)).astype(np.float32)
    vectors = {name: ops.download(vector) for name, vector in step.vectors.items() if _tensor(name) in site.makers}
    step = step.swapped({name: ops.upload(vector * scales.reshape(vector.shape)) for name, vector in vectors.items()})
    found = step(ops, step.normed(ops, before.x), before, tap=_Folding(site, scales))
    found, expected = ops.download(found), ops.download(result)
    return bool(np.linalg.norm(found - expected) < _TOLERANCE * np.linalg.norm(expected))


class _Folding(Tap):
    """Stands for a fold, and copies no matrix."""

    def __init__(self, site: FoldSite, scales: np.ndarray) -> None:
        self._site, self._scales = site, scales

    def multiply(self, ops: Backend, ref: TensorRef, x: Array, matrix: Matrix, routing: Routing | None) -> Array:
        site = self._site
        if _tensor(ref.name) in site.readers:
            x = ops.upload(ops.download(x) / self._scales[site.sources])
        product, first = ops.matmul(x, matrix, routing), ref.rows[0] if ref.rows else 0
        if _tensor(ref.name) in site.makers and site.rows == slice(first, first + matrix.rows):
            return ops.upload(ops.download(product) * self._scales)
        return product
