"""Sums what a matrix's inputs are like, for each expert, without leaving the device."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine.backend import Routing
from engine.encoding.encoder import HessianShape, InputTotals
from engine.encoding.hessians import (
    HEAVIEST,
    LOUDEST,
    MASSIVE,
    SpanFactors,
    absorbed_share,
    borrowed_shares,
    sample_count,
    shrinkage,
    spans,
    unshrunk,
)
from engine.encoding.peaks import GROUP, Peak
from engine.encoding.workers import runs
from engine.torch.device import TorchDevice, download, upload, within_memory
from engine.torch.encoding.feedback import DeviceFeedback, factorise, median, nonzero_or
from engine.torch.tiles import ExpertTiles


def _sums_from(starts: Tensor, x: Tensor) -> Tensor:
    """Of the runs of x that begin at `starts`. `index_add` would sum in another order each time."""
    everything = torch.arange(len(x), device=x.device)
    return functional.embedding_bag(everything, x.flatten(1), starts.long(), mode="sum").unflatten(1, x.shape[1:])


def _by_expert(x: Tensor, routing: Routing | None) -> Tensor:
    return x.sum(0, keepdim=True) if routing is None else _sums_from(routing.starts[:-1], x)


class DeviceMeter:
    def __init__(self, device: TorchDevice, experts: int, columns: int) -> None:
        self._squares, self._peak = (torch.zeros(shape, device=device.place) for shape in ((experts, columns), (2,)))
        self._counts = torch.zeros(experts, dtype=torch.int64, device=device.place)

    @within_memory()
    def add(self, x: Tensor, routing: Routing | None) -> None:
        self._squares += _by_expert(x.square(), routing)
        self._counts += len(x) if routing is None else routing.starts.diff()
        halves = x[:, : x.shape[1] // GROUP * GROUP].reshape(len(x), x.shape[1] // GROUP, 2, GROUP // 2).sum(3)
        sums = torch.cat([halves.flatten(), halves.sum(2).flatten(), self._peak[1:]])
        peak = torch.stack([values.abs().nan_to_num(0, 0).max() for values in (x, sums)])
        self._peak = self._peak.maximum(peak)

    def totals(self) -> InputTotals:
        return InputTotals(download(self._squares), download(self._counts), Peak(*download(self._peak).tolist()))


@dataclass(frozen=True)
class DeviceSpan:
    columns: slice
    feedback: DeviceFeedback
    pull: Tensor | None = None  # [experts, rows, columns]


class DeviceFactors(Sequence[Sequence[SpanFactors]]):
    """They serve the host's encoder too, which fetches each expert's when it first needs them."""

    def __init__(self, spans: Sequence[DeviceSpan]) -> None:
        self.spans, self._fetched, self._lock = spans, dict[int, list[SpanFactors]](), threading.Lock()

    def __len__(self) -> int:
        return len(self.spans[0].feedback.order)

    def __getitem__(self, expert: Any) -> Any:
        with self._lock:  # Apple's GPUs take one thread at a time
            if expert not in self._fetched:
                self._fetched[expert] = [self._on_host(span, expert) for span in self.spans]
            return self._fetched[expert]

    @staticmethod
    def _on_host(span: DeviceSpan, expert: int) -> SpanFactors:
        pull = None if span.pull is None else download(span.pull[expert])
        return SpanFactors(span.columns, span.feedback.on_host(expert), pull)


class DeviceHessians:
    @within_memory()
    def __init__(self, device: TorchDevice, shape: HessianShape) -> None:
        def zeros(*sizes: int) -> Tensor:
            return torch.zeros((shape.experts, *sizes), device=device.place)

        self._device, self._shape, self._spans = device, shape, spans(shape.columns, shape.span)
        self._sums = [zeros(part.stop - part.start, part.stop - part.start) for part in self._spans]
        self._pulls = zeros(shape.rows, shape.columns)
        self._weights = zeros(3)  # as `sample_count` takes them
        self._massive = zeros(shape.columns)  # their part of the diagonal

    @within_memory()
    def add(
        self, x: Tensor, routing: Routing | None, weights: Tensor | None = None, misses: Tensor | None = None
    ) -> None:
        if routing is not None:
            sources, gates = routing.sources.long(), x.new_empty(len(x))
            gates[routing.slots.long()] = routing.weights
            weights = gates.square() * (1 if weights is None else weights[sources])
            if misses is not None:
                totals = routing.weights.square().sum(1).clamp(min=float(np.finfo(np.float32).tiny))
                misses = misses[sources] * (gates / totals[sources])[:, None]
        weights = self._set_apart_massive(x, routing, x.new_ones(len(x)) if weights is None else weights)
        capped = weights.minimum(nonzero_or(HEAVIEST * median(weights), torch.inf))
        self._weights += _by_expert(torch.stack([weights, capped, capped.square()], 1), routing)
        roots, tiles = weights.sqrt()[:, None], ExpertTiles(routing) if routing else None

        def laid_out(rows: Tensor) -> Tensor:
            return tiles.spread(rows * roots) if tiles else rows * roots

        x = laid_out(x)
        for part, sums in zip(self._spans, self._sums, strict=True):
            self._add_products(sums, x[..., part], x[..., part], tiles)
        if misses is not None:
            self._add_products(self._pulls, laid_out(misses), x, tiles)

    def _set_apart_massive(self, x: Tensor, routing: Routing | None, weights: Tensor) -> Tensor:
        squares = x.square()
        lengths = squares.sum(1)
        is_massive = lengths > nonzero_or(MASSIVE * median(lengths), torch.inf)
        most = nonzero_or(LOUDEST * median(weights * lengths), torch.inf) / lengths
        weights = torch.where(is_massive, weights.minimum(most), weights)
        self._massive += _by_expert(squares.mul_((weights * is_massive)[:, None]), routing)
        return weights

    def _add_products(self, total: Tensor, left: Tensor, right: Tensor, tiles: ExpertTiles | None) -> None:
        if tiles is None:
            total[0].addmm_(left.T, right)
            return
        for rows in runs(total.shape[1], max(1, self._device.panel // (tiles.count * total.shape[2]))):
            total[:, rows] += _sums_from(tiles.firsts, left[..., rows].mT @ right)

    def rescale(self, scales: np.ndarray) -> None:
        factors = upload(scales, self._device.place)
        self._massive *= factors.square()
        for part, sums in zip(self._spans, self._sums, strict=True):
            sums.mul_(factors[:, part, None]).mul_(factors[:, None, part])

    @within_memory()
    def factorise(self) -> DeviceFactors:
        """In the sums' own memory."""
        shape, samples = self._shape, sample_count(self._weights)[:, None]
        if shape.pooled:
            shares = borrowed_shares(self._weights, shape.columns)[:, None, None]
            for sums in self._sums:
                sums.addcmul_(shares, sums.sum(0))
            samples += shape.columns
        diagonals = [sums.diagonal(0, 1, 2) for sums in self._sums]
        for diagonal in diagonals:
            diagonal += shape.evenness * median(diagonal)
        scales, found = 1 / nonzero_or(torch.cat(diagonals, 1).sum(1, keepdim=True), 1), []
        for part, sums, diagonal in zip(self._spans, self._sums, diagonals, strict=True):
            shrinkages: Tensor = shrinkage(sums.shape[1], samples)
            diagonal -= shrinkages * unshrunk(diagonal, self._massive[:, part])
            at_once = max(1, self._device.panel // sums[0].numel())
            orders = [factorise(sums[some], scales[some], shrinkages[some]) for some in runs(len(sums), at_once)]
            self._pulls[..., part] *= (scales * absorbed_share(shrinkages, len(self._spans)))[..., None]
            pull = self._pulls[..., part] if shape.rows else None
            found.append(DeviceSpan(part, DeviceFeedback(torch.cat(orders), sums), pull))
        self._sums = []
        return DeviceFactors(found)
