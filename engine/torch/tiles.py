"""Lays a routing's slots out in equal tiles of one expert each, so that all experts take one batched product."""

import torch
from torch import Tensor

from engine.backend import Routing


class ExpertTiles:
    """The number of tiles is the most that any routing of this size could need, so no count goes to the host.

    A tile is half of the mean expert's slots. Padding then adds at most a half, and there are three tiles an expert.
    """

    def __init__(self, routing: Routing) -> None:
        slots, experts, place = len(routing.experts), len(routing.starts) - 1, routing.starts.device
        self.rows = rows = -(-slots // (2 * experts))
        self.count = (slots + experts * (rows - 1)) // rows
        starts, owners = routing.starts.long(), routing.experts.long()
        needed = (starts[1:] - starts[:-1] + rows - 1) // rows
        ends = needed.cumsum(0)
        self.experts = torch.searchsorted(ends, torch.arange(self.count, device=place), right=True)
        self.experts.clamp_(max=experts - 1)  # the tiles left over hold zeros
        self.firsts = ends - needed  # each expert's first tile
        self._places = (self.firsts * rows - starts[:-1])[owners] + torch.arange(slots, device=place)

    def spread(self, x: Tensor) -> Tensor:
        """[slots, width] as [tiles, rows, width], padded with zeros."""
        padded = x.new_zeros((self.count * self.rows, x.shape[1]))
        padded[self._places] = x
        return padded.view(self.count, self.rows, -1)

    def gather(self, tiles: Tensor) -> Tensor:
        return tiles.flatten(0, 1).index_select(0, self._places)
