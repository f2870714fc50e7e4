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
    lists, file, taken = [*(walk.streams for walk in walks), *others], f"streams-{name}.npz", 0
    for path in work.path.glob("streams-*.npz"):
        if path.name != file:  # of a pass that was given up
            path.unlink()
    if work.has(file):
        arrays = work.read_arrays(file)
        if most_taken is None or arrays["taken"] <= most_taken:
            taken = int(arrays["taken"])
            _restore(network, lists, arrays)
            if notes is not None:
                notes.update(json.loads(str(arrays["notes"])))
            for walk in walks:
                walk.taken = taken
        del arrays
    saved = time.monotonic()
    for number, step in enumerate(network.steps[taken:], taken + 1):
        yield step
        ends_block = number == len(network.steps) or network.steps[number].block != step.block
        if ends_block and time.monotonic() - saved >= SECONDS_BETWEEN_SAVES:
            _save(network, work, file, lists, {"taken": number, "notes": json.dumps(notes)})
            saved = time.monotonic()
    (work.path / file).unlink(missing_ok=True)


def _save(network: Network, work: WorkFolder, file: str, lists: Sequence[list[Stream]], rest: dict[str, Any]) -> None:
    """Nothing is saved without room for the old file and the new one. A stream that plans share is saved once."""
    streams = [stream for streams in lists for stream in streams]
    numbers = {stream: number for number, stream in enumerate(dict.fromkeys(streams))}
    arrays = {f"{number}": stream.x for stream, number in numbers.items()}
    for stream, number in numbers.items():
        for block, pair in stream.shared_kv.items():
            arrays |= {f"{number}.{block}.{part}": array for part, array in zip("kv", pair, strict=True)}
    size = sum(4 * array.shape[0] * array.shape[1] for array in arrays.values())
    if size + work.bytes_used() + (0 if work.has(file) else size) <= work.room:
        lazily = {key: _Download(network, array) for key, array in arrays.items()}
        work.write_arrays(file, {**lazily, **rest, "numbers": [numbers[stream] for stream in streams]})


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
