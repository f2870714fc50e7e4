"""Products with packed weights. A gradient decodes the weights again, so autograd never holds any."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from engine.backend import Matrix, Routing
from engine.torch.decoding import decode
from engine.torch.rounding import round_activations
from engine.torch.tiles import ExpertTiles
from engine.torch.weights import DeviceWeights


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """The result is float32 even for bfloat16, to which a logit of 20 would be rounded by up to 0.06."""
    product = torch.mm if a.ndim == 2 else torch.bmm
    return product(a, b) if a.dtype == torch.float32 else product(a, b, out_dtype=torch.float32)


@dataclass(frozen=True)
class PackedProduct:
    """`x @ matrix.T`, with x first rounded to `input_type`, which the gradient passes straight through."""

    weights: DeviceWeights
    matrix: Matrix
    routing: Routing | None
    dtype: torch.dtype  # of the two inputs
    input_type: str

    def __call__(self, x: Tensor) -> Tensor:
        return _Differentiable.apply(x, self) if x.requires_grad else self.forward(x)

    def forward(self, x: Tensor) -> Tensor:
        return self._apply(round_activations(x, self.input_type).to(self.dtype), PackedProduct._by_rows)

    def backward(self, gradient: Tensor) -> Tensor:
        return self._apply(gradient.to(self.dtype), PackedProduct._by_columns)

    def _apply(self, x: Tensor, times: Callable[["PackedProduct", Tensor, Tensor | None], Tensor]) -> Tensor:
        if self.routing is None:
            return times(self, x, None)
        if self.weights.device.is_host:  # where padding would cost more than a product for each expert
            used = [(e, rows) for e, rows in enumerate(pairwise(self.routing.starts.tolist())) if rows[0] < rows[1]]
            return torch.cat([times(self._of_expert(expert), x[first:end], None) for expert, (first, end) in used])
        tiles = ExpertTiles(self.routing)
        return tiles.gather(times(self, tiles.spread(x), tiles.experts))

    def _of_expert(self, expert: int) -> "PackedProduct":
        return replace(self, matrix=replace(self.matrix, data=self.matrix.data[expert]))

    def _panel(self, rows: slice, experts: Tensor | None) -> Tensor:
        """Decoded, and if there are `experts`, that of each in turn."""
        if experts is None:
            return self.weights.decoded(self.matrix, rows, self.dtype)
        if len(experts) < len(self.matrix.data):
            packed = self.weights.packed(self.matrix, rows)
            return decode(packed.index_select(0, experts), self.matrix.type_name, self.dtype)
        return self.weights.decoded(self.matrix, rows, self.dtype).index_select(0, experts)

    def _by_rows(self, x: Tensor, experts: Tensor | None) -> Tensor:
        panels = self.weights.panels(self.matrix)
        if len(panels) == 1:
            return multiply(x, self._panel(panels[0], experts).mT)
        out = x.new_empty((*x.shape[:-1], self.matrix.rows), dtype=torch.float32)
        for rows in panels:
            out[..., rows] = multiply(x, self._panel(rows, experts).mT)
        return out

    def _by_columns(self, x: Tensor, experts: Tensor | None) -> Tensor:
        first, *others = self.weights.panels(self.matrix)
        out = multiply(x[..., first], self._panel(first, experts))
        for rows in others:
            out += multiply(x[..., rows], self._panel(rows, experts))
        return out


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, product: PackedProduct) -> Tensor:
        context.product = product
        return product.forward(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.product.backward(gradient), None
