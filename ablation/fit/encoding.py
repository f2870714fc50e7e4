"""The encode pass: each sublayer's Hessians are summed, used for every file that shares the pass, and dropped."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Protocol
from uuid import uuid4

import numpy as np
from threadpoolctl import threadpool_info

from ablation.fit.absorbing import StreamWriter, absorbing_factors, writer_of
from ablation.fit.calibration import Calibrator, tensors_of
from ablation.fit.checkpoints import steps_left
from ablation.fit.sizes import Structure
from ablation.fit.work import WorkFolder
from ablation.walk import Side, Walk
from engine.architectures.sublayer import Step, Sublayer
from engine.backend import Matrix
from engine.encoding.encoder import Encoder, Encoding, Factors, InputTotals
from engine.encoding.peaks import Peak
from engine.encoding.tensor import as_trained
from engine.network import NUMERICS_VERSION, Network, Variant, guard_files
from surgery.plan.edits import Requantise

METHOD = "2"  # a change to the bytes that calibration and the encoders give needs a new one
_SCOUT_TOKENS = 8
Types = Mapping[str, str]  # by tensor


def platform_of(network: Network) -> dict[str, str]:
    """Error feedback magnifies a change in the last bit of any sum, so the bytes depend on all of these."""
    blas = {str(found.get("architecture")) for found in threadpool_info() if found["user_api"] == "blas"}
    packages = {name: version(name) for name in ("numba", "numpy", "scipy")}
    return {**network.ops.describe(), "blas": ",".join(sorted(blas)), "engine": str(NUMERICS_VERSION), **packages}


def changed(network: Network, types: Types) -> dict[str, str]:
    """A tensor that has its type already keeps its bytes."""
    return {name: kind for name, kind in types.items() if kind != network.source.tensors[name].type.name}


def matrix_of(network: Network, name: str) -> Matrix:
    tensor = network.source.tensors[name]
    return Matrix(tensor.type.name, tensor.shape[-1], network.source.data(name).reshape(*tensor.shape[:-1], -1))


def fresh_edit(name: str, type_name: str, packed: np.ndarray) -> Requantise:
    """Its bytes need never be hashed to tell it from another."""
    return Requantise(name, type_name, packed, uuid4().hex)


def encoded(
    network: Network, encoder: Encoder, pairs: Collection[tuple[str, str]], factors: Mapping[str, Factors], tries: int
) -> dict[tuple[str, str], Requantise]:
    """By tensor and type."""
    with guard_files(network):
        wanted = {(name, kind): Encoding(matrix_of(network, name), kind, factors.get(name)) for name, kind in pairs}
        trained = {pair: as_trained(one.matrix, one.type_name) for pair, one in wanted.items()}
        rounded = iter(encoder.encode([one for pair, one in wanted.items() if trained[pair] is None], tries))
    return {pair: fresh_edit(*pair, next(rounded) if packed is None else packed) for pair, packed in trained.items()}


class Destination(Protocol):
    """One file of a pass."""

    structure: Structure
    types: Types  # of the tensors that change
    stages: int  # how many it has finished: the tables, then each sublayer

    def put(self, edit: Requantise) -> None: ...
    def edit(self, tensor: str) -> Requantise:
        """What was put, from the disk."""

    def finish_stage(self, stages: int) -> None: ...


@dataclass(frozen=True)
class EncodePass:
    """A file's bytes depend on its own types and structure, but not on which others share the pass."""

    calibrator: Calibrator
    files: Sequence[Destination]
    tries: int
    follows_child: bool
    work: WorkFolder
    advance: Callable[[float], None] = lambda weights: None

    def run(self, name: str) -> None:
        """`name` stands for the files' plans. A pass that was stopped goes on."""
        parent = self.calibrator.parent
        multiplied = {tensor for sublayer in parent.sublayers for tensor in tensors_of(sublayer)}
        unfinished = [file for file in self.files if not file.stages]
        for tensor in dict.fromkeys(name for file in unfinished for name in file.types if name not in multiplied):
            self._encode(dict.fromkeys(unfinished, (tensor,)), {})
        for file in unfinished:
            file.finish_stage(1)
        stages = enumerate(parent.sublayers, 2)
        first = next((stage - 2 for stage, _ in stages if self._behind(stage) or not self._has_totals(stage)), None)
        if first is None:
            return
        children = {file: self._start(file) for file in self.files if self.follows_child}
        scout = Walk(parent, [[self.calibrator.batches[0][0][:_SCOUT_TOKENS]]], self.calibrator.ctx)
        walks = [self.calibrator.walk, scout, *children.values()]
        for step in steps_left(parent, self.work, name, walks, most_taken=first):
            writer = writer_of(parent, step, scout.streams[0]) if children else None
            scout.take(step)
            self._take(step, children, writer)
        self._take(parent.head, {}, None)

    def _behind(self, stage: int) -> list[Destination]:
        return [file for file in self.files if file.stages < stage]

    def _has_totals(self, stage: int) -> bool:
        return self.work.has(_totals_file(stage - 2))

    def _start(self, file: Destination) -> Walk:
        """A tied table is encoded last, for the head's inputs, so the stream starts from the parent's own."""
        calibrator, parent = self.calibrator, self.calibrator.parent
        tables = set(tensors_of(parent.embedding)) - set(tensors_of(parent.head))
        return Walk(parent, calibrator.batches, calibrator.ctx, Side(variant=_variant(file, tables)))

    def _take(self, sublayer: Sublayer, children: Mapping[Destination, Walk], writer: StreamWriter | None) -> None:
        stage, tensors = self.calibrator.parent.sublayers.index(sublayer) + 2, tensors_of(sublayer)
        files = self._behind(stage)
        left = {file: writer.tensor for file in files if writer and _absorbs(file, sublayer, writer)}
        if files or not self._has_totals(stage):
            self._take_parent(sublayer, {file: [name for name in tensors if name != left.get(file)] for file in files})
        else:
            self.calibrator.walk.take(sublayer)
        for file in left:
            assert writer and isinstance(sublayer, Step)
            variant = _variant(file, set(tensors) - {writer.tensor})
            factors = absorbing_factors(self.calibrator, children[file], sublayer, variant, writer)
            self._encode({file: [writer.tensor]}, {writer.tensor: factors})
            del factors
        for file in files:
            file.finish_stage(stage)
        for file, child in children.items():
            child.take(sublayer, Side(variant=_variant(file, tensors)))
        self.advance(sublayer.flops)

    def _take_parent(self, sublayer: Sublayer, tensors: Mapping[Destination, Sequence[str]]) -> None:
        """Encode those tensors of each file, by the Hessians of the parent's own inputs."""
        wanted = {name for file, names in tensors.items() for name in names if name in file.types}
        factors, totals = self.calibrator.take(sublayer, wanted)
        _save_totals(self.work, self.calibrator.parent.sublayers.index(sublayer), totals)
        self._encode(tensors, factors)

    def _encode(self, tensors: Mapping[Destination, Sequence[str]], factors: Mapping[str, Factors]) -> None:
        """A file at a time, to bound the memory. A tensor is encoded once for all that give it the same type."""
        wanted = {file: [(n, file.types[n]) for n in names if n in file.types] for file, names in tensors.items()}
        parent, encoder, done = self.calibrator.parent, self.calibrator.encoder, set[tuple[str, str]]()
        for pairs in wanted.values():
            new = [pair for pair in pairs if pair not in done]
            for pair, edit in encoded(parent, encoder, new, factors, self.tries).items():
                for file in (file for file, own in wanted.items() if pair in own):
                    file.put(edit)
            done.update(new)


def _variant(file: Destination, tensors: Iterable[str]) -> Variant:
    """With an exact cache, since no weight can make up for its rounding."""
    return Variant([*file.structure.edits, *(file.edit(name) for name in tensors if name in file.types)])


def _absorbs(file: Destination, step: Sublayer, writer: StreamWriter) -> bool:
    """Whether the writer changes in it, and the step is neither cut nor repaired."""
    assert isinstance(step, Step)
    is_cut = any(edit.cut.block == step.block and edit.cut.covers(step.kind) for edit in file.structure.cuts)
    return writer.tensor in file.types and not is_cut


def _totals_file(sublayer: int) -> str:
    return f"inputs-{sublayer}.npz"


def _save_totals(work: WorkFolder, sublayer: int, totals: Mapping[str, InputTotals]) -> None:
    if not work.has(_totals_file(sublayer)):
        arrays = {f"{name}:{field}": value for name, one in totals.items() for field, value in one._asdict().items()}
        work.write_arrays(_totals_file(sublayer), arrays)


def has_totals(network: Network, work: WorkFolder) -> bool:
    return all(work.has(_totals_file(number)) for number in range(len(network.sublayers)))


def read_totals(network: Network, work: WorkFolder) -> dict[str, InputTotals]:
    """Once a pass has run."""
    totals = {}
    for number in range(len(network.sublayers)):
        arrays = work.read_arrays(_totals_file(number))
        for name in dict.fromkeys(key.rpartition(":")[0] for key in arrays):
            peak = Peak(*arrays[f"{name}:peak"].tolist())
            totals[name] = InputTotals(arrays[f"{name}:squares"], arrays[f"{name}:counts"], peak)
    return totals
