"""How far each change to one matrix moves the stream, by which a probe's KLD is shared among its tensors."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from ablation.fit.calibration import tensors_of
from engine.architectures.stream import Stream
from engine.architectures.sublayer import Step, Sublayer, Tap, TensorRef
from engine.backend import Array, Backend, Matrix, Routing
from engine.network import UNCUT, Network, Variant
from engine.tensor_types import ACTIVATION_BLOCKS, activation_type
from surgery.plan.edits import Requantise

TINY = 1e-12
ROUNDINGS = ("Q8_0", "Q8_K")  # 16-bit floats cost too little to count


def rounding_key(tensor: str, type_name: str) -> str:
    """The name for llama.cpp's rounding of the input, where the tensor has this type."""
    return f"{tensor}@{activation_type(type_name).replace('Q8_1', 'Q8_0')}"  # those two have the same codes


class MovesTap(Tap):
    """The mean squared change in the stream, over its own square, by tensor, by `rounding_key` and by sublayer.

    The head moves no stream, so what its roundings get is their KLD. It watches one batch.
    """

    def __init__(self, network: Network, edits: Mapping[str, Requantise]) -> None:
        self._network, self._edits = network, edits
        self.totals = defaultdict[str, float](lambda: TINY)

    def advanced(self, sublayer: Sublayer, before: Stream, after: Stream) -> None:
        ops = self._network.ops
        if isinstance(sublayer, Step):
            for name, other in _changed(self._network, before, sublayer, self._edits):
                self.totals[name] += _distance(ops, sublayer, other, after)
            return
        logits, targets = sublayer(ops, before.x), ops.upload(np.zeros(len(before.x), np.int32))
        for key, rounding in _roundings(sublayer, self._edits):
            kld = ops.compare(logits, sublayer(ops, before.x, tap=rounding), targets).kld
            self.totals[key] += float(np.nan_to_num(kld, posinf=1).clip(0).mean())


def _changed(
    network: Network, stream: Stream, step: Step, edits: Mapping[str, Requantise]
) -> Iterator[tuple[str, Stream]]:
    yield f"{step.kind}:{step.block}", stream
    for name in tensors_of(step):
        if name in edits:
            yield name, network.advance(stream, step, Variant([edits[name]]))
    if step.kind != "kv":  # shared keys and values move no stream by themselves
        for key, rounding in _roundings(step, edits):
            yield key, network.advance(stream, step, UNCUT, tap=rounding)


def _distance(ops: Backend, step: Step, other: Stream, advanced: Stream) -> float:
    if step.kind == "kv":  # so its matrices count alike
        return 1.0
    after = ops.download(advanced.x)
    moved = np.square(ops.download(other.x) - after).sum(1) / (np.square(after).sum(1) + TINY)
    return float(np.nan_to_num(moved.mean(), nan=1, posinf=1))


def _roundings(sublayer: Sublayer, edits: Mapping[str, Requantise]) -> Iterator[tuple[str, Tap]]:
    for name, matrix in sublayer.matrices.items():
        for rounded_to in ROUNDINGS:
            if f"{name}.weight" in edits and matrix.columns % ACTIVATION_BLOCKS[rounded_to] == 0:
                yield f"{name}.weight@{rounded_to}", _InputRounding(name, rounded_to)


class _InputRounding(Tap):
    """Rounds one matrix's input."""

    def __init__(self, name: str, rounded_to: str) -> None:
        self._name, self._rounded_to = name, rounded_to

    def multiply(self, ops: Backend, ref: TensorRef, x: Array, matrix: Matrix, routing: Routing | None) -> Array:
        return ops.matmul(ops.round_activations(x, self._rounded_to) if ref.name == self._name else x, matrix, routing)
