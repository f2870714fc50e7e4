"""The encode pass: each sublayer's Hessians are summed, used for every file that shares the pass, and dropped."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ablation.fit.absorbing import StreamWriter, absorbing_factors, writer_of
from ablation.fit.calibration import Calibrator, factorised, tensors_of
from ablation.fit.checkpoints import steps_left
from ablation.fit.encoding import Types, encoded
from ablation.fit.fold_sites import FoldSites, with_norms
from ablation.fit.folds import Fold
from ablation.fit.sizes import Structure
from ablation.fit.totals import save_totals, totals_file
from ablation.fit.work import WorkFolder
from ablation.walk import Side, Walk
from engine.architectures.sublayer import Step, Sublayer
from engine.encoding.encoder import Factors
from engine.encoding.waves import Wave
from engine.network import Variant
from surgery.plan.edits import Requantise

_SCOUT_TOKENS = 8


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
    fold_sites: FoldSites = field(default_factory=dict)  # every file must rewrite all their tensors
    waves: Mapping[str, Sequence[Wave]] = field(default_factory=dict)

    def run(self, name: str) -> None:
        """`name` stands for the files' plans. A pass that was stopped goes on."""
        parent = self.calibrator.parent
        multiplied = {tensor for sublayer in parent.sublayers for tensor in with_norms(sublayer)}
        unfinished = [file for file in self.files if not file.stages]
        for tensor in dict.fromkeys(name for file in unfinished for name in file.types if name not in multiplied):
            self._encode(dict.fromkeys(unfinished, (tensor,)), {}, None)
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
        return self.work.has(totals_file(stage - 2))

    def _start(self, file: Destination) -> Walk:
        """A tied table is encoded last, for the head's inputs, so the stream starts from the parent's own."""
        calibrator, parent = self.calibrator, self.calibrator.parent
        tables = set(tensors_of(parent.embedding)) - set(tensors_of(parent.head))
        return Walk(parent, calibrator.batches, calibrator.ctx, Side(variant=_variant(file, tables)))

    def _take(self, sublayer: Sublayer, children: Mapping[Destination, Walk], writer: StreamWriter | None) -> None:
        stage, tensors = self.calibrator.parent.sublayers.index(sublayer) + 2, with_norms(sublayer)
        files, fold = self._behind(stage), None
        left = {file: writer.tensor for file in files if writer and _absorbs(file, sublayer, writer)}
        if files or not self._has_totals(stage):
            others = {file: [name for name in tensors if name != left.get(file)] for file in files}
            fold = self._take_parent(sublayer, others)
        else:
            self.calibrator.walk.take(sublayer)
        for file in left:
            assert writer and isinstance(sublayer, Step)
            self._absorb(file, children[file], sublayer, writer, fold)
        for file in files:
            file.finish_stage(stage)
        for file, child in children.items():
            child.take(sublayer, Side(variant=variant_of(file, sublayer)))
        self.advance(sublayer.flops)

    def _take_parent(self, sublayer: Sublayer, tensors: Mapping[Destination, Sequence[str]]) -> Fold | None:
        """Encode those tensors of each file, by the Hessians of the parent's own inputs."""
        parent, fold = self.calibrator.parent, None
        wanted = {name for file, names in tensors.items() for name in names if name in file.types}
        hessians, totals = self.calibrator.sums(sublayer, wanted)
        save_totals(self.work, parent.sublayers.index(sublayer), totals)
        if sites := self.fold_sites.get(sublayer):
            fold = Fold(parent, sites, totals)
            fold.rescale(hessians)
        self._encode(tensors, factorised(hessians), fold)
        return fold

    def _absorb(self, file: Destination, child: Walk, step: Step, writer: StreamWriter, fold: Fold | None) -> None:
        unrounded = [fold.unrounded(writer.tensor)] if fold and writer.tensor in fold.tensors else []
        variant = _variant(file, set(with_norms(step)) - {writer.tensor}, *unrounded)
        factors = absorbing_factors(self.calibrator, child, step, variant, writer)
        del variant, unrounded
        self._encode({file: [writer.tensor]}, {writer.tensor: factors}, fold)

    def _encode(
        self, tensors: Mapping[Destination, Sequence[str]], factors: Mapping[str, Factors], fold: Fold | None
    ) -> None:
        """A file at a time, to bound the memory. A tensor is encoded once for all that give it the same type."""
        wanted = {file: [(n, file.types[n]) for n in names if n in file.types] for file, names in tensors.items()}
        parent, encoder, done = self.calibrator.parent, self.calibrator.encoder, set[tuple[str, str]]()
        for pairs in wanted.values():
            new = [pair for pair in pairs if pair not in done]
            for some in ([pair] for pair in new) if fold else [new]:  # a folded tensor is held in float32
                edits = encoded(parent, encoder, some, factors, self.tries, fold.source if fold else None, self.waves)
                for pair, edit in edits.items():
                    for file in (file for file, own in wanted.items() if pair in own):
                        file.put(edit)
            done.update(new)


def variant_of(file: Destination, sublayer: Sublayer) -> Variant:
    return _variant(file, with_norms(sublayer))


def _variant(file: Destination, tensors: Iterable[str], *more: Requantise) -> Variant:
    """With an exact cache, since no weight can make up for its rounding."""
    return Variant([*file.structure.edits, *(file.edit(name) for name in tensors if name in file.types), *more])


def _absorbs(file: Destination, step: Sublayer, writer: StreamWriter) -> bool:
    assert isinstance(step, Step)
    return writer.tensor in file.types and not file.structure.is_cut(step)
