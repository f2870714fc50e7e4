"""Random gradients whose mean square is the Fisher information, which is the curvature of the KLD.

A watcher is shown them one sublayer at a time. Only the stream before each sublayer is kept, and each sublayer is
computed again on the way back. No weight gets a gradient.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from engine.architectures.stream import Stream
from engine.architectures.sublayer import Step, Tap, TensorRef
from engine.backend import Backend, Batch, Matrix, Routing
from engine.encoding.workers import runs
from engine.network import UNCUT, Network, guard_files
from engine.torch.backend import TorchBackend
from engine.torch.device import within_memory

_LEAST_TILE_ROWS = 16
Carried = dict[Hashable, Tensor]  # what one sublayer passes to later ones, or its gradient


class Watch:
    """Override what you need. Sublayers come last first. Arrays are on the device, and must not be changed."""

    def product(
        self, ref: TensorRef, x: Tensor, routing: Routing | None, gradient: Tensor, input_gradient: Tensor
    ) -> None:
        """`gradient` is by `x @ matrix.T + bias`, before `ref.scale`. `input_gradient` is by x, through it alone.

        Products that share an input are given the same object. The head's comes once for each tile of rows, in order.
        """

    def embedding(self, ref: TensorRef, ids: Tensor, gradient: Tensor) -> None:
        """`gradient` is by the table's rows at `ids`."""

    def sublayer(self, step: Step, result: Tensor, gradient: Tensor) -> None:
        """What a step added to the stream, and the gradient by that. A donor's "kv" step adds nothing."""


@within_memory()
def backward(network: Network, batch: Batch, seed: int, watch: Watch, counts: np.ndarray | None = None) -> None:
    """It starts from `logit_gradient`, which `seed` decides on any device.

    `counts` says for how many positions' KLD each one's stands, which is otherwise one.
    """
    assert isinstance(network.ops, TorchBackend), "gradients need the PyTorch back end"
    with guard_files(network), torch.no_grad():
        streams = [network.start(replace(batch, memo={}))]
        in_memo = list(streams[0].batch.memo)  # the embedding's work. What steps put there comes from positions.
        for step in network.steps:
            streams.append(network.advance(streams[-1], step, UNCUT))
        gradients = _only_x(_through_head(network, streams.pop().x, np.random.default_rng(seed), watch, counts))
        for step in reversed(network.steps):
            gradients = _through_step(network, step, streams.pop(), in_memo, gradients, watch)
        tape = _Tape()
        with torch.enable_grad():
            start = network.start(replace(batch, memo={}), tap=tape)
        tape.unwind(carried(start, in_memo), gradients, {}, watch)


def carried(stream: Stream, in_memo: list[Any]) -> Carried:
    shared = {(block, side): pair[side] for block, pair in stream.shared_kv.items() for side in (0, 1)}
    return {"x": stream.x, **shared, **{key: stream.batch.memo[key] for key in in_memo}}


def restarted(stream: Stream, in_memo: list[Any]) -> tuple[Stream, Carried]:
    """The same stream, with all that it carries as leaves that take gradients; and those leaves."""
    inputs = {key: x.detach().requires_grad_() for key, x in carried(stream, in_memo).items()}
    batch = replace(stream.batch, memo=stream.batch.memo | {key: inputs[key] for key in in_memo})
    shared = {block: (inputs[block, 0], inputs[block, 1]) for block in stream.shared_kv}
    return Stream(inputs["x"], batch, shared), inputs


def head_tiles(network: Network, rows: int) -> list[slice]:
    """Runs of positions whose logits are held at once."""
    panel = cast(TorchBackend, network.ops).device.panel
    return list(runs(rows, max(_LEAST_TILE_ROWS, panel // network.anatomy.vocabulary_size)))


def _through_step(
    network: Network, step: Step, before: Stream, in_memo: list[Any], gradients: Carried, watch: Watch
) -> Carried:
    """The gradients by what the step was given, from those by what it passed on."""
    (stream, inputs), tape = restarted(before, in_memo), _Tape()
    with torch.enable_grad():
        after = network.advance(stream, step, UNCUT, tap=tape)
    if step.kind != "kv":
        watch.sublayer(step, after.x - before.x, gradients["x"])
    return tape.unwind(carried(after, in_memo), gradients, inputs, watch)


def _through_head(
    network: Network, x: Tensor, rng: np.random.Generator, watch: Watch, counts: np.ndarray | None
) -> Tensor:
    """The gradient by the last stream."""
    ops, gradients = cast(TorchBackend, network.ops), []
    for rows in head_tiles(network, len(x)):
        tape, inputs = _Tape(), _only_x(x[rows].detach().requires_grad_())
        with torch.enable_grad():
            logits = network.head(ops, inputs["x"], tap=tape)
        by_logits = logit_gradient(logits, rng, ops.upload)
        if counts is not None:
            by_logits *= ops.upload(np.sqrt(counts[rows, None], dtype=np.float32))
        gradients.append(tape.unwind(_only_x(logits), _only_x(by_logits), inputs, watch)["x"])
        del tape, logits, by_logits
    return torch.cat(gradients)


def _only_x(x: Tensor) -> Carried:
    return {"x": x}


def logit_gradient(logits: Tensor, rng: np.random.Generator, upload: Callable[[np.ndarray], Tensor]) -> Tensor:
    """Its covariance is the logits' Fisher matrix, diag(p) - p p'. Every token of the vocabulary gets a random sign.

    The gradient for one sampled label has that covariance too, but is nearly nothing for a likely label and large for
    any other, so a few positions would outweigh the rest by chance. Signs need only be uncorrelated in pairs, so each
    is a product of two, and the host makes little noise.
    """
    rows, vocabulary = logits.shape
    side = math.isqrt(vocabulary - 1) + 1
    signs = upload(np.where(rng.random((rows, 2, side)) < 0.5, np.float32(-1), np.float32(1)))
    p = logits.softmax(1)
    signed = p.sqrt().mul_((signs[:, 0, :, None] * signs[:, 1, None, :]).flatten(1)[:, :vocabulary])
    return signed.addcmul_(p, signed.sum(1, keepdim=True), value=-1)


class _Tape(Tap):
    """Notes one sublayer's products and lookups."""

    def __init__(self) -> None:
        self._products: list[tuple[TensorRef, Tensor, Routing | None]] = []
        self._lookups: list[tuple[TensorRef, Tensor]] = []
        self._results: list[Tensor] = []  # of the products
        self._shares: list[Tensor] = []  # each product's own view of its input
        self._rows: list[Tensor] = []  # of the lookups

    def multiply(self, ops: Backend, ref: TensorRef, x: Tensor, matrix: Matrix, routing: Routing | None) -> Tensor:
        self._products.append((ref, x, routing))
        self._shares.append(x.view_as(x))
        self._results.append(ops.matmul(self._shares[-1], matrix, routing))
        return self._results[-1]

    def look_up(self, ops: Backend, ref: TensorRef, table: Matrix, ids: Tensor) -> Tensor:
        self._lookups.append((ref, ids))
        self._rows.append(ops.embed(table, ids).requires_grad_())
        return self._rows[-1]

    def unwind(self, outputs: Carried, gradients: Carried, inputs: Carried, watch: Watch) -> Carried:
        """The gradients by the inputs, from those by the outputs. The watcher is shown the ones in between."""
        groups = [self._results, self._shares, self._rows, list(inputs.values())]
        found = iter(
            torch.autograd.grad(
                [outputs[key] for key in gradients],
                [x for group in groups for x in group],
                list(gradients.values()),
                materialize_grads=True,
            )
        )
        by_result, by_share, by_rows, by_input = ([next(found).detach() for _ in group] for group in groups)
        plain = {id(x): x.detach() for _, x, _ in self._products}
        for (ref, x, routing), gradient, share in zip(self._products, by_result, by_share, strict=True):
            routing = routing and replace(routing, weights=routing.weights.detach())
            watch.product(ref, plain[id(x)], routing, gradient, share)
        for (ref, ids), gradient in zip(self._lookups, by_rows, strict=True):
            watch.embedding(ref, ids, gradient)
        return dict(zip(inputs, by_input, strict=True))
