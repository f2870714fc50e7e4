"""The gradient of a child's KLD from its parent, by a factor for each row of its blocks' matrices.

As in `gradients`, only the stream before each sublayer is kept, and the sublayer is computed again on the way back.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from engine.architectures.stream import Stream
from engine.architectures.sublayer import Step, Sublayer, Tap, TensorRef
from engine.backend import Backend, Matrix, Routing
from engine.network import Network, Variant, guard_files
from engine.torch.device import download, take, within_memory
from engine.torch.gradients import Carried, carried, head_tiles, restarted

_Logs = Mapping[str, Tensor]


@dataclass(frozen=True)
class Student:
    """`network` is the parent, on the torch back end. A sublayer's variant is dropped once it has been used.

    `state` is the parent's last stream for `windows`. `logs` has [experts or 1, rows] by tensor: the logarithm of
    each row's factor.
    """

    network: Network
    variant_of: Callable[[Sublayer], Variant]
    ctx: int

    def total_kld(self, windows: Sequence[np.ndarray], state: np.ndarray, logs: Mapping[str, np.ndarray]) -> float:
        return float(self._run(windows, state, {name: self.network.ops.upload(x) for name, x in logs.items()}))

    def gradients(
        self, windows: Sequence[np.ndarray], state: np.ndarray, logs: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Of that total, by the logs that it depends on."""
        leaves = {name: self.network.ops.upload(x).requires_grad_() for name, x in logs.items()}
        self._run(windows, state, leaves)
        return {name: download(x.grad) for name, x in leaves.items() if x.grad is not None}

    @within_memory()
    def _run(self, windows: Sequence[np.ndarray], state: np.ndarray, logs: _Logs) -> Tensor:
        network, learns = self.network, any(x.requires_grad for x in logs.values())
        with guard_files(network), torch.no_grad():
            streams = [network.start(network.batch(windows, self.ctx), variant=self.variant_of(network.embedding))]
            in_memo = list(streams[0].batch.memo)
            for step in network.steps:
                streams.append(self._advance(streams[-1] if learns else streams.pop(), step, logs))
            total, by_x = self._through_head(streams.pop().x, network.ops.upload(state), learns)
            gradients: Carried = {"x": by_x}
            for step in reversed(network.steps) if learns else ():
                before, inputs = restarted(streams.pop(), in_memo)
                with torch.enable_grad():
                    outputs = carried(self._advance(before, step, logs), in_memo)
                torch.autograd.backward([outputs[key] for key in gradients], list(gradients.values()))
                gradients = {key: x.grad for key, x in inputs.items() if x.grad is not None}
        return total

    def _advance(self, stream: Stream, step: Step, logs: _Logs) -> Stream:
        return self.network.advance(stream, step, self.variant_of(step), tap=_Scaling(logs))

    def _through_head(self, x: Tensor, parent_state: Tensor, learns: bool) -> tuple[Tensor, Tensor]:
        network, total, gradient = self.network, x.new_zeros(()), torch.zeros_like(x)
        head = network.head_of(self.variant_of(network.head))
        for rows in head_tiles(network, len(x)):
            wanted, tile = network.head(network.ops, parent_state[rows]).log_softmax(1), x[rows].requires_grad_(learns)
            with torch.enable_grad():
                logits = head(network.ops, tile)
            found, chances = logits.log_softmax(1), wanted.exp()
            total += wanted.sub_(found).mul_(chances).sum()
            if learns:
                (gradient[rows],) = torch.autograd.grad(logits, tile, found.exp_().sub_(chances))
        return total, gradient


class _Scaling(Tap):
    """Scales each product, and so no matrix."""

    def __init__(self, logs: _Logs) -> None:
        self._logs = logs

    def multiply(self, ops: Backend, ref: TensorRef, x: Tensor, matrix: Matrix, routing: Routing | None) -> Tensor:
        product = ops.matmul(x, matrix, routing)
        if (logs := self._logs.get(f"{ref.name}.weight")) is None:
            return product
        factors = (logs if ref.rows is None else logs.narrow(1, *ref.rows)).exp()
        factors = factors if routing is None else take(factors, routing.experts)
        return product * factors if matrix.bias is None else (product - matrix.bias) * factors + matrix.bias
