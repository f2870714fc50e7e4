"""The `Encoder` of a GPU. Only codes come back, to be packed; the types that have no `Grid` are left to the host."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.encoding.encoder import Encoder, Encoding, HessianShape
from engine.encoding.feedback import panels
from engine.encoding.grids import GRIDS, Grid, Rounded
from engine.encoding.rows import pack
from engine.encoding.tensor import TILE_ROWS, by_expert, bytes_of, empty_packed
from engine.encoding.waves import Wave, one_wave, rows_of, size_of, within
from engine.encoding.workers import Each, runs
from engine.torch.decoding import decode
from engine.torch.device import TorchDevice, download, upload, within_memory
from engine.torch.encoding.feedback import DeviceFeedback
from engine.torch.encoding.hessians import DeviceHessians, DeviceMeter, DeviceSpan
from engine.torch.encoding.rows import round_rows


class RoundedPiece(NamedTuple):
    experts: slice
    rows: np.ndarray
    columns: slice
    rounded: Rounded  # on the device


class DeviceEncoder:
    def __init__(self, device: TorchDevice, host: Encoder, each: Each) -> None:
        self._device, self._host, self._each = device, host, each

    def meter(self, experts: int, columns: int) -> DeviceMeter:
        return DeviceMeter(self._device, experts, columns)

    def hessians(self, shape: HessianShape) -> DeviceHessians:
        return DeviceHessians(self._device, shape)

    def errors(self, encodings: Sequence[Encoding], samples: Sequence[np.ndarray], tries: int) -> list[np.ndarray]:
        """On the host: a few rows would take as many launches as all of them."""
        return self._host.errors(encodings, samples, tries)

    def encode(self, encodings: Sequence[Encoding], tries: int) -> list[np.ndarray]:
        others = iter(self._host.encode([one for one in encodings if one.type_name not in GRIDS], tries))
        return [
            encode_on(self._device, one, tries, self._each) if one.type_name in GRIDS else next(others)
            for one in encodings
        ]


@within_memory()
def encode_on(device: TorchDevice, encoding: Encoding, tries: int, each: Each) -> np.ndarray:
    out, kind = empty_packed(encoding.matrix, encoding.type_name), encoding.type_name
    for experts, rows, columns, rounded in pieces_of(device, encoding, tries):
        place = experts, rows, bytes_of(columns, kind)
        by_expert(out)[place] = _packed(Rounded(*map(download, rounded)), kind, each)
    return out


def _packed(rounded: Rounded, type_name: str, each: Each) -> np.ndarray:
    experts, rows = rounded.codes.shape[:2]
    tiles = product(range(experts), runs(rows, TILE_ROWS))
    packed = each(lambda tile: pack(Rounded(*(field[tile] for field in rounded)), type_name), tiles)
    return np.concatenate(packed).reshape(experts, rows, -1)


def pieces_of(device: TorchDevice, encoding: Encoding, tries: int) -> Iterator[RoundedPiece]:
    """Each is as large as memory allows, since the launches do not grow with it."""
    matrix, grid, place = encoding.matrix, GRIDS[encoding.type_name], device.place
    stored, waves = by_expert(matrix.data), encoding.waves or one_wave(matrix.rows)
    spans = encoding.factors.spans if encoding.factors else _even_spans(matrix.columns, place)
    at_once = max(1, device.scratch // (6 * matrix.columns + 2 * grid.group * tries))
    tiles = runs(matrix.rows, max(1, at_once // size_of(waves)) * size_of(waves))
    for experts, tile, span in product(runs(len(stored), max(1, at_once // matrix.rows)), tiles, spans):
        aims = decode(upload(stored[experts, tile, bytes_of(span.columns, matrix.type_name)], place), matrix.type_name)
        feedback = DeviceFeedback(*(_of(x, len(stored), experts) for x in vars(span.feedback).values()))
        if span.pull is not None:
            aims = aims + feedback.solve(_of(span.pull, len(stored), experts)[:, tile])
        for rows, rounded in _in_waves(aims, within(waves, tile), grid, feedback, tries):
            yield RoundedPiece(experts, tile.start + rows, span.columns, rounded)


def _in_waves(
    aims: Tensor, waves: Sequence[Wave], grid: Grid, feedback: DeviceFeedback, tries: int
) -> Iterator[tuple[np.ndarray, Rounded]]:
    """Of aims: [experts, rows, columns], each wave's rows and how they are rounded."""
    earlier = aims.new_empty((len(aims), len(waves[0].places), 0, aims.shape[2]))  # their errors, by bundle
    for wave, rows in zip(waves, rows_of(waves), strict=True):
        move = (upload(wave.gains, aims.device) @ earlier).flatten(1, 2)
        moved = aims.index_select(1, upload(rows.ravel(), aims.device)) + move
        rounded, errors = round_rows(moved, grid, feedback, tries)
        earlier = torch.cat([earlier, (errors - move).unflatten(1, rows.shape)], 2)
        yield rows.ravel(), rounded


def _of(x: Tensor, count: int, experts: slice) -> Tensor:
    """x has a part for each of `count` experts, or one for all."""
    return x.expand(count, *x.shape[1:])[experts]


def _even_spans(columns: int, place: torch.device) -> list[DeviceSpan]:
    def even(width: int) -> DeviceFeedback:
        return DeviceFeedback(torch.arange(width, device=place)[None], torch.eye(width, device=place)[None])

    return [DeviceSpan(part, even(part.stop - part.start)) for part in panels(columns)]
