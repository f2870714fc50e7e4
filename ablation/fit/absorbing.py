"""Lets the last matrix of each sublayer make up for what the child's stream has gone astray so far.

The child takes the sublayer with its other matrices encoded. What its stream then lacks of the parent's is regressed
on the last matrix's input, and that matrix is encoded with the result added.
"""

from dataclasses import dataclass, replace

import numpy as np

from ablation.fit.calibration import Calibrator, InputTap
from ablation.walk import Side, Walk
from engine.architectures.stream import Stream
from engine.architectures.sublayer import Step, Tap, TensorRef
from engine.backend import Array, Routing
from engine.encoding.encoder import Factors
from engine.network import UNCUT, Network, Variant

_TOLERANCE = 0.02  # of a push; the fast path rounds inputs


@dataclass(frozen=True)
class StreamWriter:
    """A matrix whose product joins the stream as it is, but for a factor and any experts' gates."""

    tensor: str
    gain: float


class _Gates(Tap):
    def __init__(self) -> None:
        self.routings: dict[str, Routing | None] = {}

    def matrix(self, ref: TensorRef, x: Array, routing: Routing | None) -> None:
        self.routings[ref.name] = routing


def writer_of(network: Network, step: Step, before: Stream) -> StreamWriter | None:
    """Found by pushing each product and watching the stream, so no family need say. A norm after it rules one out."""
    if step.kind not in ("attn", "mlp"):
        return None
    ops, tap = network.ops, _Gates()
    after = ops.download(network.advance(before, step, UNCUT, tap=tap).x).astype(np.float64)
    push = np.random.default_rng(0).standard_normal(after.shape[1]) * (np.abs(after).max() + 1)
    latest_first = reversed(tap.routings)
    for name in sorted(latest_first, key=lambda name: tap.routings[name] is None):  # routed experts before a shared one
        matrix, routing = step.matrices[name], tap.routings[name]
        if matrix.rows != len(push) or (routing and len(routing.weights) != len(after)):  # a row for each head
            continue
        bias = push + (0 if matrix.bias is None else ops.download(matrix.bias))
        pushed = step.swapped({name: replace(matrix, bias=ops.upload(bias.astype(np.float32)))})
        moved = ops.download(network.advance(before, pushed, UNCUT).x) - after
        expected = np.outer(ops.download(routing.weights).sum(1) if routing else np.ones(len(moved)), push)
        with np.errstate(all="ignore"):
            gain = float(np.vdot(moved, expected) / np.vdot(expected, expected))
            if np.linalg.norm(moved - gain * expected) < _TOLERANCE * np.linalg.norm(moved):
                return StreamWriter(f"{name}.weight", gain)
    return None


def absorbing_factors(
    calibrator: Calibrator, child: Walk, step: Step, variant: Variant, writer: StreamWriter
) -> Factors:
    """The parent has taken the step, and the child has not. In `variant` the writer has the parent's weights."""
    ops, tap, hessians = calibrator.parent.ops, InputTap(), None
    pairs = zip(child.preview(step, Side(tap, variant)), calibrator.walk.streams, strict=True)
    for batch, (after, aim) in enumerate(pairs):
        (seen,) = tap.inputs([writer.tensor])
        hessians = hessians or calibrator.encoder.hessians(calibrator.shape_of(seen, after.x.shape[1]))
        misses = ops.scale(ops.add(aim.x, after.x, -1.0), 1 / writer.gain)
        hessians.add(seen.x, seen.routing, calibrator.weights_of(seen.tensors, batch), misses)
    assert hessians
    return hessians.factorise()
