"""Measures plans whose tensors are never stored: each sublayer is encoded, taken by every stream, and dropped."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from ablation.fit.calibration import Calibrator, tensors_of
from ablation.fit.checkpoints import steps_left
from ablation.fit.effort import ROUGH_SPAN, ROUGH_TRIES
from ablation.fit.encoding import Types, changed, encoded, fresh_edit, matrix_of
from ablation.fit.farm import Bench
from ablation.fit.sizes import Structure
from ablation.settings import Bar
from ablation.sweep.lockstep import Outcome, SweepJob, compare_states
from ablation.sweep.metrics import row_of, spread_of
from ablation.sweep.sizing import Sizer
from ablation.sweep.states import ReferenceStates
from ablation.walk import FASTEST_ROWS, Ids, batched
from ablation.windows import Window, Windows
from engine.architectures.stream import Stream
from engine.architectures.sublayer import Step, Sublayer
from engine.backend import Matrix
from engine.encoding.encoder import Encoder, Encoding
from engine.network import UNCUT, Network, Variant, guard_files
from surgery.plan.edits import Requantise
from surgery.plan.requantising import packed_shape
from surgery.provenance.results import KldSpread, Metrics
from surgery.support.console import progress

Edits = Mapping[tuple[str, str], Requantise]  # by tensor and type
TableRows = Callable[[str, str, np.ndarray], np.ndarray]  # the bytes of a table in a type, at some ids


@dataclass(frozen=True)
class Entrant:
    structure: Structure
    types: Types  # of the tensors that change

    @classmethod
    def of(cls, network: Network, structure: Structure, types: Types) -> "Entrant":
        return cls(structure, changed(network, types))


class Tried(TypedDict):
    row: Metrics
    by_window: list[float]  # the sums of the KLD; none if it failed
    spread: KldSpread


class Trial:
    """Entrants share one stream for as long as they have been treated alike."""

    def __init__(
        self,
        network: Network,
        entrants: Sequence[Entrant],
        windows: Sequence[Window],
        ctx: int,
        table_rows: TableRows,
    ) -> None:
        self._network, self._entrants, self._windows, self._ctx = network, entrants, windows, ctx
        self._batches = batched([window.ids for window in windows], ctx, FASTEST_ROWS[network.ops.name])
        used, tables = np.unique(np.concatenate([window.ids for window in windows])), {}
        for name, kind in self.pairs(network.embedding):
            packed = np.zeros(packed_shape(network.source.tensors[name], kind), np.uint8)
            packed[used] = table_rows(name, kind, used)  # no others are read
            tables[name, kind] = fresh_edit(name, kind, packed)
        variants, self.streams = self._variants(tables), list[list[Stream]]()  # by batch, then by entrant
        for batch in (network.batch(ids, ctx) for ids in self._batches):
            distinct = {variant.with_types(network.embedding): variant for variant in variants}
            starts = {embedding: network.start(batch, variant=variant) for embedding, variant in distinct.items()}
            self.streams.append([starts[variant.with_types(network.embedding)] for variant in variants])

    def pairs(self, sublayer: Sublayer) -> list[tuple[str, str]]:
        """The tensors and types that it needs of a sublayer."""
        names = tensors_of(sublayer)
        return list(dict.fromkeys((n, one.types[n]) for one in self._entrants for n in names if n in one.types))

    def _variants(self, edits: Edits) -> list[Variant]:
        return [
            one.structure.variant(edit for (name, kind), edit in edits.items() if one.types.get(name) == kind)
            for one in self._entrants
        ]

    def take(self, step: Step, edits: Edits) -> None:
        variants = self._variants(edits)
        with guard_files(self._network):
            for streams in self.streams:
                alike = defaultdict(list)
                for member, variant in enumerate(variants):
                    alike[id(streams[member]), variant.edited(step)].append(member)
                for members in alike.values():
                    after = self._network.advance(streams[members[0]], step, variants[members[0]])
                    for member in members:
                        streams[member] = after

    def finish(
        self, edits: Edits, bench: Bench, bar: Bar, reference: Network | None, known: ReferenceStates | None = None
    ) -> list[Tried]:
        """`edits` are the head's. With no reference, the first entrant stands for it."""
        network, variants = self._network, {str(n): variant for n, variant in enumerate(self._variants(edits))}
        tile_rows = Sizer(network, None, self._ctx, bench.memory // 2, 1.0, network.ops.name, 1).shape(1)[2]
        outcomes = defaultdict[str, list[Outcome]](list)
        first_scored = self._windows.first_scored if isinstance(self._windows, Windows) else 0
        with guard_files(network, reference):
            for ids, streams in zip(self._batches, self.streams, strict=True):
                parent_state = streams[0].x
                if known:
                    parent_state = network.ops.upload(known.of(ids))
                elif reference:
                    parent_state = reference.forward(reference.batch(ids, self._ctx), UNCUT, {}).x
                states = {name: (network, stream.x) for name, stream in zip(variants, streams, strict=True)}
                job = SweepJob(ids, [variants], self._ctx, tile_rows, first_scored=first_scored)
                for outcome in compare_states(reference or network, parent_state, states, job):
                    outcomes[outcome.row].append(outcome)
        return [self._tried(outcomes[name], bar) for name in variants]

    def _tried(self, outcomes: Sequence[Outcome], bar: Bar) -> Tried:
        row = row_of([one.tally for one in outcomes], [one.kld for one in outcomes], self._windows, bar)
        if row["kld"] is None:
            return Tried(row=row, by_window=[], spread={})
        spread = spread_of(np.concatenate([one.kld for one in outcomes]))
        return Tried(row=row, by_window=[one.tally.sums["kld"] for one in outcomes], spread=spread)


def rows_of(network: Network, table: str, ids: np.ndarray) -> Matrix:
    whole = matrix_of(network.source, table)
    return Matrix(whole.type_name, whole.columns, whole.data[ids])


def rough_rows(network: Network, encoder: Encoder) -> TableRows:
    return lambda name, kind, ids: encoder.encode([Encoding(rows_of(network, name, ids), kind, None)], ROUGH_TRIES)[0]


@dataclass(frozen=True)
class RoughTrial:
    """A task: plans encoded quickly for the sample, and measured as llama.cpp rounds. It is good for ranking them."""

    name: str
    entrants: Sequence[Entrant]
    sample: Ids
    windows: Sequence[Window]
    ctx: int
    bar: Bar

    def __call__(self, bench: Bench) -> list[Tried]:
        parent = bench.parent
        with bench.encoder() as encoder, progress("Racing", sum(step.flops for step in parent.steps)) as advance:
            calibrator = Calibrator(parent, encoder, self.sample, self.ctx, ROUGH_SPAN)
            trial = Trial(bench.rounding, self.entrants, self.windows, self.ctx, rough_rows(parent, encoder))

            def edits(sublayer: Sublayer) -> Edits:
                pairs = trial.pairs(sublayer)
                factors, _ = calibrator.take(sublayer, {name for name, _ in pairs})
                return encoded(parent, encoder, pairs, factors, ROUGH_TRIES)

            for step in steps_left(parent, bench.work, self.name, [calibrator.walk], trial.streams):
                trial.take(step, edits(step))
                advance(step.flops)
            return trial.finish(edits(parent.head), bench, self.bar, bench.reference)


def in_groups(items: Sequence, most: int, fewest_groups: int = 1) -> Iterator[Sequence]:
    """Runs of nearly equal length."""
    count = min(len(items), max(fewest_groups, -(-len(items) // max(1, most))))
    return (items[len(items) * i // count : len(items) * (i + 1) // count] for i in range(count))
