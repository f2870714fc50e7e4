"""One pass over the calibration text that leaves, for every matrix, a guide to encoding it.

All the text goes through one step before the next, so each weight is read once and only one step's Gram matrices exist.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from ablation.sweep.lockstep import UNCUT, unchanged
from ablation.sweep.sizing import Sizer
from engine.architectures.stream import Stream
from engine.architectures.sublayer import Slot, Step, Sublayer, Tap
from engine.backend import Array, Matrix, Routing
from engine.encoding.feedback import PANEL
from engine.encoding.tensor import TILE_ROWS, Each, Grams, guide_type, spans
from engine.network import Network
from surgery.support.atomic import whole_or_nothing, write_json
from surgery.support.console import human_bytes, progress
from surgery.support.errors import SurgeryError
from surgery.support.json_files import read_json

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


@contextmanager
def new_array(path: Path, dtype: np.dtype | type, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """A map of an .npy file that appears whole or not at all."""
    with whole_or_nothing(path) as partial:
        size = (array := np.lib.format.open_memmap(partial, "w+", dtype, shape)).offset + array.nbytes
        with partial.open("r+b") as file:  # writing to a map of a sparse file on a full disk would kill the process
            file.seek(array.offset)
            while left := size - file.tell():
                file.write(bytes(min(left, 1 << 22)))
        yield array
        array.flush()
        array._mmap.close()  # type: ignore[attr-defined]  # Windows renames no file that is mapped


def calibrate(
    network: Network,
    windows: Sequence[np.ndarray],
    ctx: int,
    wanted: Collection[str],
    span: int,
    folder: Path,
    each: Each,
) -> dict[str, Path]:
    """The file of each wanted tensor's guide, for those that multiply anything. A run that was stopped goes on."""
    folder.mkdir(parents=True, exist_ok=True)
    sublayers = _sublayers(network)
    indexes = [folder / f"{number}.json" for number in range(len(sublayers))]
    if not all(index.exists() for index in indexes):
        size = max(1, _BATCH_ROWS // ctx)
        streams = [network.start(network.batch(windows[i : i + size], ctx)) for i in range(0, len(windows), size)]
        with progress("Calibrating", sum(step.flops for step in network.steps) * len(streams)) as advance:
            for sublayer, index in zip(sublayers, indexes, strict=True):
                tap = _Watcher(network, sublayer, () if index.exists() else wanted, span, each)
                with unchanged(network):
                    for number, stream in enumerate(streams):
                        streams[number] = tap.watch(stream)
                        advance(sublayer.flops * (sublayer is not network.head))
                if not index.exists():
                    write_json(index, tap.save(index))
    return {tensor: folder / name for index in indexes for tensor, name in read_work(index).items()}


def read_work(path: Path) -> Any:
    return read_json(path, "a part of a fit's work, which is done again once it is deleted")


class _Seen(Exception):
    """Ends the head before it makes any logits."""


class _Watcher(Tap):
    def __init__(self, network: Network, sublayer: Sublayer, wanted: Collection[str], span: int, each: Each) -> None:
        self._network, self._sublayer, self._span, self._each = network, sublayer, span, each
        self._wanted = {name for name in sublayer.matrices if f"{name}.weight" in wanted}
        self._grams: dict[str, Grams] = {}  # by the first matrix that takes the input
        self._leaders: dict[str, str] = {}  # that matrix, for each

    def watch(self, stream: Stream) -> Stream:
        self._inputs: list[tuple[Array, str]] = []
        network, sublayer = self._network, self._sublayer
        if isinstance(sublayer, Step):
            return network.advance(stream, sublayer, UNCUT, tap=self)
        with suppress(_Seen):
            sublayer(network.ops, stream.x, tap=self)
        return stream

    def matrix(self, slot: Slot, x: Array, routing: Routing | None) -> None:
        if slot.name in self._wanted:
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

    def save(self, index: Path) -> Mapping[str, str]:
        files = {}
        while self._grams:
            name, grams = self._grams.popitem()
            if not grams.are_finite():
                raise SurgeryError(
                    f"{self._network.file.path.name} gives values that are not finite by {name}, so no fit is made."
                )
            path = index.with_suffix(f".{len(self._grams)}.npy")
            kind = guide_type(self._sublayer.matrices[name].columns, self._span)
            with new_array(path, kind, grams.counts.shape) as records:
                grams.write_guide(records, self._each, _TIED_EVENNESS * (name in self._network.embedding.matrices))
            files[name] = path.name
        return {f"{name}.weight": files[leader] for name, leader in self._leaders.items()}
