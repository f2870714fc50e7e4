"""One walk over the calibration text that leaves, for every matrix, the factors of its Hessian and its peak input."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from ablation.fit.work import WorkFolder
from ablation.probes.overflow import Peak, Peaks
from ablation.study.passes import unreached_experts
from ablation.sweep.sizing import Sizer
from ablation.walk import Side, Walk, batched
from ablation.windows import Windows
from engine.architectures.stream import Stream
from engine.architectures.sublayer import Step, Sublayer, Tap, TensorRef
from engine.backend import Array, Matrix, Routing
from engine.encoding.feedback import PANEL
from engine.encoding.hessians import HessianFactors, Hessians, factors_type, spans
from engine.encoding.tensor import TILE_ROWS
from engine.encoding.workers import Each, workers
from engine.network import Network
from surgery.plan.requantising import requantisable
from surgery.support.console import human_bytes, progress
from surgery.support.errors import SurgeryError

SPANS = (8192, 4096, 2048, 1024, 512, PANEL)
_HESSIAN_ROWS = 2048  # of a batch; fixed, since the order of the sums decides the bytes
_TIED_EVENNESS = 0.3


def _experts(matrix: Matrix) -> int:
    return len(matrix.data) if matrix.data.ndim == 3 else 1


def memory_needed(network: Network, positions: int, ctx: int, span: int, threads: int = 1) -> int:
    """At most: matrices that share an input are counted each."""
    sizer = Sizer(network, None, ctx, 0, 1.0, network.ops.name, 1)
    batch = min(positions, max(ctx, _HESSIAN_ROWS))
    streams = sizer.bytes_needed(positions, 1, 0) - sizer.bytes_needed(positions, 0, 0)

    def hessians(sublayer: Sublayer) -> int:
        shapes = [(_experts(matrix), matrix.columns) for matrix in sublayer.matrices.values()]
        return sum(4 * count * (part.stop - part.start) ** 2 for count, width in shapes for part in spans(width, span))

    widest = max(matrix.columns for sublayer in network.sublayers for matrix in sublayer.matrices.values())
    one_thread = max(4 * min(span, widest) * (min(span, widest) + 4 * PANEL), 16 * TILE_ROWS * widest)
    return streams + sizer.bytes_needed(batch, 0, 0) + max(map(hessians, network.sublayers)) + threads * one_thread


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
    matrices = (matrix for sublayer in network.sublayers for matrix in sublayer.matrices.values())
    return sum(_experts(matrix) * factors_type(matrix.columns, span).itemsize for matrix in matrices)


@dataclass(frozen=True)
class Calibration:
    work: WorkFolder
    files: Mapping[str, str]  # of each tensor's factors, for those that multiply anything
    peaks: Mapping[str, Peak]  # likewise
    unreached: list[str]  # the experts that no token used
    threads: int  # how many may work with these factors at once, in the memory that there is

    def factors(self, tensor: str, columns: int) -> HessianFactors:
        if tensor in self.files:
            return HessianFactors(self.work.array(self.files[tensor]), self.work.span)
        even = HessianFactors(np.empty(1, factors_type(columns, PANEL)), PANEL)  # in a table, all columns count alike
        Hessians(1, columns, PANEL).factorise(even.records, lambda function, tasks: list(map(function, tasks)))
        return even


class _Index(TypedDict):
    """Of one sublayer."""

    files: dict[str, str]
    peaks: dict[str, Peak]
    unreached: list[str]


def calibrate(network: Network, windows: Windows, work: WorkFolder, memory: int) -> Calibration:
    """A run that was stopped goes on."""
    alone, with_one = (memory_needed(network, windows.positions, windows.ctx, work.span, count) for count in (0, 1))
    threads = (memory - alone) // (with_one - alone)
    names = [f"hessians-{number}" for number in range(len(network.sublayers))]
    if not all(work.has(f"{name}.json") for name in names):
        batches = batched([window.ids for window in windows], windows.ctx, _HESSIAN_ROWS)
        wanted = {tensor.name for tensor in requantisable(network.anatomy)}
        flops = sum(step.flops for step in network.steps) * len(batches)
        with progress("Calibrating", flops) as advance, workers(threads) as each:
            walk = Walk(network, batches, windows.ctx, advance=advance)
            for sublayer, name in zip(network.sublayers, names, strict=True):
                if not work.has(f"{name}.json"):
                    tap = _HessianTap(network, sublayer, wanted, work.span, each)
                    walk.take(sublayer, Side(tap))
                    work.write(f"{name}.json", tap.save(work, name))
    indexes: list[_Index] = [work.read(f"{name}.json") for name in names]
    return Calibration(
        work,
        {tensor: file for index in indexes for tensor, file in index["files"].items()},
        {tensor: Peak(*peak) for index in indexes for tensor, peak in index["peaks"].items()},
        [expert for index in indexes for expert in index["unreached"]],
        threads,
    )


class _HessianTap(Tap):
    def __init__(self, network: Network, sublayer: Sublayer, wanted: Collection[str], span: int, each: Each) -> None:
        self._network, self._sublayer, self._span, self._each = network, sublayer, span, each
        self._wanted = {name for name in sublayer.matrices if f"{name}.weight" in wanted}
        self._hessians: dict[str, Hessians] = {}  # by the first matrix that takes the input
        self._leaders: dict[str, str] = {}  # that matrix, for each
        self._peaks = Peaks(network)
        self._inputs: list[tuple[Array, str]] = []  # of this batch

    def advanced(self, sublayer: Sublayer, before: Stream, after: Stream) -> None:
        self._inputs = []

    def matrix(self, ref: TensorRef, x: Array, routing: Routing | None) -> None:
        if ref.name in self._wanted:
            self._peaks.matrix(ref, x, routing)
            leader = next((name for seen, name in self._inputs if seen is x), None)
            self._leaders.setdefault(ref.name, leader or ref.name)
            if leader is None:
                self._inputs.append((x, ref.name))
                self._add(ref.name, x, routing)

    def _add(self, name: str, x: Array, routing: Routing | None) -> None:
        download = self._network.ops.download
        starts = np.array([0, len(x)]) if routing is None else download(routing.starts)
        if name not in self._hessians:
            self._hessians[name] = Hessians(len(starts) - 1, x.shape[1], self._span)
        self._hessians[name].add(download(x), starts, self._each)

    def save(self, work: WorkFolder, stem: str) -> _Index:
        files, uses = {}, {}
        while self._hessians:
            name, hessians = self._hessians.popitem()
            if not hessians.are_finite():
                raise SurgeryError(
                    f"{self._network.source.path.name} gives values that are not finite by {name}, so no fit is made."
                )
            if len(hessians.counts) > 1 and isinstance(self._sublayer, Step):
                uses[self._sublayer.block] = hessians.counts.tolist()
            files[name] = f"{stem}.{len(self._hessians)}.npy"
            kind = factors_type(self._sublayer.matrices[name].columns, self._span)
            with work.new_array(files[name], kind, hessians.counts.shape) as records:
                hessians.factorise(
                    records, self._each, _TIED_EVENNESS if name in self._network.embedding.matrices else 0
                )
        return {
            "files": {f"{name}.weight": files[leader] for name, leader in self._leaders.items()},
            "peaks": self._peaks.by_tensor,
            "unreached": unreached_experts(uses),
        }
