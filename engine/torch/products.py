"""Products with packed weights. A gradient decodes the weights again, so autograd never holds any."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from engine.backend import Matrix, Routing
from engine.cpu.backend import CpuBackend
from engine.options import FASTEST
from engine.torch.rounding import round_activations
from engine.torch.tiles import ExpertTiles
from engine.torch.weights import MatrixPanels

_ROWS_APART = 32  # oneDNN compiles a product for each number of rows, which would take as long as running it


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """The result is float32 even for bfloat16, to which a logit of 20 would be rounded by up to 0.06."""
    product = torch.mm if a.ndim == 2 else torch.bmm
    return product(a, b) if a.dtype == torch.float32 else product(a, b, out_dtype=torch.float32)


def _product(a: Tensor, b: Tensor, panels: MatrixPanels) -> Tensor:
    """A CPU has no product of bfloat16 that gives float32, so only gradients use its own."""
    return (a @ b).float() if panels.weights.device.is_host else multiply(a, b)


def _forward(x: Tensor, panels: MatrixPanels, experts: Tensor | None) -> Tensor:
    if len(panels.runs) == 1:
        return _product(x, panels.floats(panels.runs[0], x.dtype, experts).mT, panels)
    out = x.new_empty((*x.shape[:-1], panels.matrix.rows), dtype=torch.float32)
    for rows in panels.runs:
        out[..., rows] = _product(x, panels.floats(rows, x.dtype, experts).mT, panels)
    return out


def _backward(gradient: Tensor, panels: MatrixPanels, experts: Tensor | None) -> Tensor:
    parts = (
        _product(gradient[..., rows], panels.floats(rows, gradient.dtype, experts), panels) for rows in panels.runs
    )
    return reduce(Tensor.add_, parts)


def _in_int16(x: Tensor, matrix: Matrix) -> Tensor:
    return torch.from_numpy(CpuBackend().with_activations(FASTEST).matmul(x.detach().contiguous().numpy(), matrix))


def _forward_in_int16(x: Tensor, panels: MatrixPanels, experts: Tensor | None) -> Tensor:
    return _in_int16(x, panels.without_bias)


def _backward_in_int16(gradient: Tensor, panels: MatrixPanels, experts: Tensor | None) -> Tensor:
    def part(rows: slice) -> Tensor:
        transposed = panels.floats(rows, torch.bfloat16).T.contiguous()
        return _in_int16(gradient[:, rows], Matrix("BF16", transposed.shape[1], transposed.view(torch.uint8).numpy()))

    return reduce(Tensor.add_, map(part, panels.runs))


@dataclass(frozen=True)
class PackedProduct:
    """`x @ matrix.T`, with x first rounded to `input_type`, which the gradient passes straight through."""

    panels: MatrixPanels
    routing: Routing | None
    dtype: torch.dtype  # of the two inputs
    input_type: str
    in_int16: bool  # by the CPU back end's kernel

    def __call__(self, x: Tensor) -> Tensor:
        return _Differentiable.apply(x, self) if x.requires_grad else self.forward(x)

    def forward(self, x: Tensor) -> Tensor:
        times = _forward_in_int16 if self.in_int16 else _forward
        return self._routed(times, round_activations(x, self.input_type), self.panels.matrix.rows)

    def backward(self, gradient: Tensor) -> Tensor:
        """An expert has too few rows to pay for transposing its weights."""
        times = _backward_in_int16 if self.in_int16 and self.routing is None else _backward
        return self._routed(times, gradient, self.panels.matrix.columns)

    def _routed(self, times: Callable[[Tensor, MatrixPanels, Tensor | None], Tensor], x: Tensor, width: int) -> Tensor:
        if self.routing is None:
            return times(x.to(self.dtype), self.panels, None)
        if not self.panels.weights.device.is_host:
            tiles = ExpertTiles(self.routing)
            return tiles.gather(times(tiles.spread(x.to(self.dtype)), self.panels, tiles.experts))
        out = x.new_empty((len(x), width))  # here tiles would cost more than a product for each expert
        for expert, (start, stop) in enumerate(pairwise(self.routing.starts.tolist())):
            if start < stop:
                more = x[start : stop + (start - stop) % _ROWS_APART].to(self.dtype)
                out[start:stop] = times(more, self.panels.of_expert(expert), None)[: stop - start]
        return out


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, product: PackedProduct) -> Tensor:
        context.product = product
        return product.forward(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.product.backward(gradient), None
