"""One pass over the calibration text that leaves, for every matrix, the factors of its Hessian and its peak input.

All the text goes through one step before the next, so each weight is read once and only one step's Hessians exist.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from ablation.fit.work import WorkFolder
from ablation.probes.overflow import Peak, Peaks
from ablation.study.passes import unreached_experts
from ablation.sweep.lockstep import UNCUT, unchanged
from ablation.sweep.sizing import Sizer
from ablation.windows import Windows
from engine.architectures.stream import Stream
from engine.architectures.sublayer import TensorRef, Step, Sublayer, Tap
from engine.backend import Array, Matrix, Routing
from engine.encoding.feedback import PANEL
from engine.encoding.tensor import TILE_ROWS, Each, Grams, Guide, guide_type, spans, workers
from engine.network import Network
from surgery.plan.requantising import requantisable
from surgery.support.console import human_bytes, progress
from surgery.support.errors import SurgeryError

SPANS = (8192, 4096, 2048, 1024, 512, PANEL)
_BATCH_ROWS = 2048  # fixed, since the order of the sums decides the bytes
_TIED_EVENNESS = 0.3


def _experts(matrix: Matrix) -> int:
    return len(matrix.data) if matrix.data.ndim == 3 else 1


def _sublayers(network: Network) -> list[Sublayer]:
    return [*network.steps, network.head]


def memory_needed(network: Network, positions: int, ctx: int, span: int, threads: int = 1) -> int:
    """At most: matrices that share an input are counted each."""
    sizer = Sizer(network, None, ctx, 0, 1.0, network.ops.name, 1)
    batch = min(positions, max(ctx, _BATCH_ROWS))
    streams = sizer.bytes_needed(positions, 1, 0) - sizer.bytes_needed(positions, 0, 0)

    def grams(sublayer: Sublayer) -> int:
        shapes = [(_experts(matrix), matrix.columns) for matrix in sublayer.matrices.values()]
        return sum(4 * count * (part.stop - part.start) ** 2 for count, width in shapes for part in spans(width, span))

    widest = max(matrix.columns for sublayer in _sublayers(network) for matrix in sublayer.matrices.values())
    one_thread = max(4 * min(span, widest) * (min(span, widest) + 4 * PANEL), 16 * TILE_ROWS * widest)
    return streams + sizer.bytes_needed(batch, 0, 0) + max(map(grams, _sublayers(network))) + threads * one_thread


def longest_span(network: Network, positions: int, ctx: int, memory: int) -> int:
    for span in SPANS:
        if (needed := memory_needed(network, positions, ctx, span)) <= memory:
            return span
    raise SurgeryError(
        f"calibrating on {positions:,} positions needs {human_bytes(needed)} of working memory, and there is "
        f"{human_bytes(memory)}. Raise --memory or lower --fit-positions."
    )


def disk_needed(network: Network, span: int) -> int:
    """At most, for the same reason."""
    matrices = (matrix for sublayer in _sublayers(network) for matrix in sublayer.matrices.values())
    return sum(_experts(matrix) * guide_type(matrix.columns, span).itemsize for matrix in matrices)


@dataclass(frozen=True)
class Calibration:
    work: WorkFolder
    files: Mapping[str, str]  # of each tensor's factors, for those that multiply anything
    peaks: Mapping[str, Peak]  # likewise
    unreached: list[str]  # the experts that no token used
    threads: int  # how many may work with these factors at once, in the memory that there is

    def factors(self, tensor: str, columns: int) -> Guide:
        if tensor in self.files:
            return Guide(self.work.array(self.files[tensor]), self.work.span)
        guide = Guide(np.empty(1, guide_type(columns, PANEL)), PANEL)  # in a table, all columns count alike
        Grams(1, columns, PANEL).write_guide(guide.records, lambda function, tasks: list(map(function, tasks)))
        return guide


class _Index(TypedDict):
    """Of one sublayer."""

    files: dict[str, str]
    peaks: dict[str, Peak]
    unreached: list[str]


def calibrate(network: Network, windows: Windows, work: WorkFolder, memory: int) -> Calibration:
    """A run that was stopped goes on."""
    alone, with_one = (memory_needed(network, windows.positions, windows.ctx, work.span, count) for count in (0, 1))
    threads, sublayers = (memory - alone) // (with_one - alone), _sublayers(network)
    names = [f"hessians-{number}" for number in range(len(sublayers))]
    if not all(work.has(f"{name}.json") for name in names):
        ids, size = [window.ids for window in windows], max(1, _BATCH_ROWS // windows.ctx)
        streams = [network.start(network.batch(ids[i : i + size], windows.ctx)) for i in range(0, len(ids), size)]
        wanted = {tensor.name for tensor in requantisable(network.anatomy)}
        flops = sum(step.flops for step in network.steps) * len(streams)
        with progress("Calibrating", flops) as advance, workers(threads) as each:
            for sublayer, name in zip(sublayers, names, strict=True):
                is_done = work.has(f"{name}.json")
                tap = _Watcher(network, sublayer, () if is_done else wanted, work.span, each)
                with unchanged(network):
                    for number, stream in enumerate(streams):
                        streams[number] = tap.watch(stream)
                        advance(0 if sublayer is network.head else sublayer.flops)
                if not is_done:
                    work.write(f"{name}.json", tap.save(work, name))
    indexes: list[_Index] = [work.read(f"{name}.json") for name in names]
    return Calibration(
        work,
        {tensor: file for index in indexes for tensor, file in index["files"].items()},
        {tensor: Peak(*peak) for index in indexes for tensor, peak in index["peaks"].items()},
        [expert for index in indexes for expert in index["unreached"]],
        threads,
    )


class _Seen(Exception):
    """Ends the head before it makes any logits."""


class _Watcher(Tap):
    def __init__(self, network: Network, sublayer: Sublayer, wanted: Collection[str], span: int, each: Each) -> None:
        self._network, self._sublayer, self._span, self._each = network, sublayer, span, each
        self._wanted = {name for name in sublayer.matrices if f"{name}.weight" in wanted}
        self._grams: dict[str, Grams] = {}  # by the first matrix that takes the input
        self._leaders: dict[str, str] = {}  # that matrix, for each
        self._peaks = Peaks(network)

    def watch(self, stream: Stream) -> Stream:
        self._inputs: list[tuple[Array, str]] = []
        network, sublayer = self._network, self._sublayer
        if isinstance(sublayer, Step):
            return network.advance(stream, sublayer, UNCUT, tap=self)
        with suppress(_Seen):
            sublayer(network.ops, stream.x, tap=self)
        return stream

    def matrix(self, slot: TensorRef, x: Array, routing: Routing | None) -> None:
        if slot.name in self._wanted:
            self._peaks.matrix(slot, x, routing)
            leader = next((name for seen, name in self._inputs if seen is x), None)
            self._leaders.setdefault(slot.name, leader or slot.name)
            if leader is None:
                self._inputs.append((x, slot.name))
                self._add(slot.name, x, routing)
        if self._sublayer is self._network.head:
            raise _Seen

    def _add(self, name: str, x: Array, routing: Routing | None) -> None:
        download = self._network.ops.download
        starts = np.array([0, len(x)]) if routing is None else download(routing.starts)
        if name not in self._grams:
            self._grams[name] = Grams(len(starts) - 1, x.shape[1], self._span)
        self._grams[name].add(download(x), starts, self._each)

    def save(self, work: WorkFolder, stem: str) -> _Index:
        files, uses = {}, {}
        while self._grams:
            name, grams = self._grams.popitem()
            if not grams.are_finite():
                raise SurgeryError(
                    f"{self._network.file.path.name} gives values that are not finite by {name}, so no fit is made."
                )
            if len(grams.counts) > 1 and isinstance(self._sublayer, Step):
                uses[self._sublayer.block] = grams.counts.tolist()
            files[name] = f"{stem}.{len(self._grams)}.npy"
            kind = guide_type(self._sublayer.matrices[name].columns, self._span)
            with work.new_array(files[name], kind, grams.counts.shape) as records:
                grams.write_guide(records, self._each, _TIED_EVENNESS * (name in self._network.embedding.matrices))
        return {
            "files": {f"{name}.weight": files[leader] for name, leader in self._leaders.items()},
            "peaks": self._peaks.by_tensor,
            "unreached": unreached_experts(uses),
        }
