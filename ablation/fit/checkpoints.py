"""Saves a pass's streams between blocks, so that a kill loses little."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ablation.fit.work import WorkFolder
from ablation.walk import Walk
from engine.architectures.stream import Stream
from engine.architectures.sublayer import Step
from engine.network import Network

KEPT = 2  # the last one stays while the next is written
SECONDS_BETWEEN_SAVES = 30.0  # where a block takes less, to spare the disk


def steps_left(
    network: Network,
    work: WorkFolder | None,
    name: str,
    walks: Sequence[Walk],
    others: Sequence[list[Stream]] = (),
    notes: dict[str, Any] | None = None,
    most_taken: int | None = None,
) -> Iterator[Step]:
    """The steps that a pass has still to take. Its streams and its `notes` are first put back as it last saved them.

    `name` must stand for all that they depend on. A checkpoint that is past `most_taken` steps is of no use.
    """
    if not work:
        yield from network.steps
        return
    lists, taken = [*(walk.streams for walk in walks), *others], 0
    files = {int(path.stem.rpartition("-")[2]): path for path in work.path.glob(f"streams-{name}-*.npz")}
    files = {number: files[number] for number in sorted(files) if most_taken is None or number <= most_taken}
    for path in set(work.path.glob("streams-*.npz")) - set(files.values()):  # of a pass that was given up
        path.unlink()
    if files:
        arrays = work.read_arrays(files[taken := max(files)].name)
        _restore(network, lists, arrays)
        if notes is not None:
            notes.update(json.loads(str(arrays["notes"])))
        for walk in walks:
            walk.taken = taken
    saved = time.monotonic()
    for number, step in enumerate(network.steps[taken:], taken + 1):
        yield step
        ends_block = number == len(network.steps) or network.steps[number].block != step.block
        if ends_block and time.monotonic() - saved >= SECONDS_BETWEEN_SAVES:
            while len(files) >= KEPT:
                files.pop(min(files)).unlink()
            path = work.path / f"streams-{name}-{number}.npz"
            if _save(network, work, path.name, lists, json.dumps(notes), KEPT - len(files)):
                files[number] = path
            saved = time.monotonic()
    for path in files.values():
        path.unlink()


def _save(
    network: Network, work: WorkFolder, file: str, lists: Sequence[list[Stream]], notes: str, copies: int
) -> bool:
    """Unless there is no room for that many copies. A stream that plans share is saved once."""
    streams = [stream for streams in lists for stream in streams]
    numbers = {stream: number for number, stream in enumerate(dict.fromkeys(streams))}
    arrays = {f"{number}": stream.x for stream, number in numbers.items()}
    for stream, number in numbers.items():
        for block, pair in stream.shared_kv.items():
            arrays |= {f"{number}.{block}.{part}": array for part, array in zip("kv", pair, strict=True)}
    size = sum(4 * array.shape[0] * array.shape[1] for array in arrays.values())
    if copies * size + work.bytes_used() > work.room:
        return False
    lazily = {key: _Download(network, array) for key, array in arrays.items()}
    work.write_arrays(file, {**lazily, "notes": notes, "numbers": [numbers[stream] for stream in streams]})
    return True


class _Download:
    """An array that comes to the host only while it is written."""

    def __init__(self, network: Network, array: Any) -> None:
        self._ops, self._array = network.ops, array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self._ops.download(self._array)


def _restore(network: Network, lists: Sequence[list[Stream]], arrays: dict[str, np.ndarray]) -> None:
    numbers, made = iter(arrays["numbers"].tolist()), dict[int, Stream]()

    def take(key: str) -> Any:
        return network.ops.upload(arrays.pop(key))

    for streams in lists:
        for index, stream in enumerate(streams):
            if (number := next(numbers)) not in made:
                blocks = [key.split(".")[1] for key in arrays if key.startswith(f"{number}.") and key.endswith(".k")]
                shared = {int(block): (take(f"{number}.{block}.k"), take(f"{number}.{block}.v")) for block in blocks}
                made[number] = replace(stream, x=take(f"{number}"), shared_kv=shared)
            streams[index] = made[number]
