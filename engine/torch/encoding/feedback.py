"""Factorises Hessians, in the form of `engine.encoding.feedback`. The first axis of every array is the expert."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine.encoding.feedback import FLOOR, GROUPS, PANEL, Feedback, panels
from engine.torch.device import download


def rows_at(x: Tensor, order: Tensor) -> Tensor:
    """Each expert's rows of x, in its own order."""
    return x[torch.arange(len(x), device=x.device)[:, None], order]


def median(x: Tensor) -> Tensor:
    """Along the last axis, which is kept. `torch.median` would give the lower of the middle two."""
    count = x.shape[-1]
    return x.sort().values[..., (count - 1) // 2 : count // 2 + 1].mean(-1, keepdim=True)


def nonzero_or(x: Tensor, otherwise: Tensor | float) -> Tensor:
    return torch.where(x != 0, x, otherwise)


@dataclass(frozen=True)
class DeviceFeedback:
    order: Tensor  # int64 [experts, columns]
    factors: Tensor  # [experts, columns, columns]: in each panel's columns, its `earlier` and then its `within`

    def panels(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        for part in panels(self.order.shape[1]):
            yield part, self.factors[:, : part.start, part], self.factors[:, part, part]

    def solve(self, rows: Tensor) -> Tensor:
        """[experts, rows, columns] times the inverse of each Hessian."""
        found, ordered = rows_at(rows.mT, self.order), list(self.panels())
        for part, earlier, _ in reversed(ordered[1:]):
            found[:, : part.start] -= earlier @ found[:, part]
        for part, earlier, within in ordered:
            unit = within.tril(-1) + torch.eye(within.shape[1], device=rows.device)
            found[:, part] = unit @ (unit.mT @ found[:, part] / within.diagonal(0, 1, 2)[..., None])
            if part.start:
                found[:, part] -= earlier.mT @ found[:, : part.start]
        return rows_at(found, self.order.argsort()).mT

    def on_host(self, expert: int) -> Feedback:
        flat = [self.factors[expert, : part.stop, part].flatten() for part in panels(self.order.shape[1])]
        return Feedback(download(self.order[expert]).astype(np.int32), download(torch.cat(flat)))


def factorise(hessians: Tensor, scales: Tensor, shrinkages: Tensor) -> Tensor:
    """Overwrite the Hessians with their factors, and return their orders. The other two arguments are [experts, 1]."""
    columns, energy = hessians.shape[1], hessians.diagonal(0, 1, 2)
    energy = energy + nonzero_or(FLOOR * nonzero_or(median(energy), energy.mean(1, keepdim=True)), 1 / columns)
    order, mean = _order(energy), energy.mean(1, keepdim=True)
    root = rows_at(rows_at(hessians, order).mT, order)
    root *= ((1 - shrinkages) / mean)[..., None]
    root.diagonal(0, 1, 2).copy_(energy.gather(1, order) / mean)
    for part in reversed(panels(columns)):
        start, stop, left = part.start, part.stop, root[:, : part.stop, part]
        if stop < columns:
            left = left - root[:, :stop, stop:] @ root[:, part, stop:].mT
        # Shrinkage keeps it positive definite, so there is no error to wait for.
        corner = torch.linalg.cholesky_ex(left[:, part].flip(1, 2)).L.flip(1, 2)
        identity = torch.eye(stop - start, device=root.device).expand_as(corner)
        inverse, diagonal = torch.linalg.solve_triangular(corner, identity, upper=True), corner.diagonal(0, 1, 2)
        if start:
            root[:, :start, part] = left[:, :start] @ inverse.mT
            hessians[:, :start, part] = root[:, :start, part] @ inverse
        weights = torch.diag_embed(diagonal.square() * (mean * scales))
        hessians[:, part, part] = (diagonal[..., None] * inverse).mT.tril(-1) + weights
    return order


def _order(energy: Tensor) -> Tensor:
    """Sorted from the finest grouping to the coarsest, each sort keeping the order of the one before."""
    experts, columns = energy.shape
    order = torch.arange(columns, device=energy.device).expand(experts, -1)
    for size in reversed(GROUPS):
        sums = functional.pad(energy, (0, -columns % size)).unflatten(1, (-1, size)).sum(2)
        if size == PANEL and columns % PANEL:
            sums[:, -1].fill_(-1)
        ranks = sums.argsort(dim=1, descending=True, stable=True).argsort()
        order = order.gather(1, ranks.gather(1, order // size).argsort(dim=1, stable=True))
    return order
