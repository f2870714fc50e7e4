"""What an importance matrix holds: for each matrix, the sum over tokens of the square of each of its inputs."""

import math
from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np

from ablation.walk import Side, Walk
from engine.architectures.sublayer import Tap, TensorRef
from engine.backend import Array, Routing
from engine.network import Network
from surgery.anatomy import Anatomy
from surgery.model_file.imatrix import Importance
from surgery.plan.requantising import requantisable
from surgery.support.errors import SurgeryError

_NEED_NO_ENTRY = ("token_embd.weight", "per_layer_token_embd.weight", "output.weight")


def no_importance(network: Network, with_output: bool) -> dict[str, Importance]:
    """Zeros for what `llama-imatrix` covers: every matrix of every block, routers too, and if asked the head's."""
    sublayers = network.sublayers if with_output else network.steps
    tensors = {}
    for name, matrix in (item for sublayer in sublayers for item in sublayer.matrices.items()):
        experts = matrix.shape[0] if len(matrix.shape) == 3 else 1
        tensors[f"{name}.weight"] = Importance(np.zeros((experts, matrix.columns)), np.zeros(experts, np.int64))
    return tensors


def unmeasured(anatomy: Anatomy, measured: Collection[str]) -> dict[str, Importance]:
    """Zeros for the other matrices, without which llama-quantize refuses its smallest types.

    With a count of 0 it weighs all columns alike. The kernels of a vision tower, with their four axes, need none.
    """
    tensors = {}
    for tensor in requantisable(anatomy):
        if tensor.name not in measured and tensor.name not in _NEED_NO_ENTRY and len(tensor.shape) <= 3:
            experts = math.prod(tensor.shape[:-2])
            tensors[tensor.name] = Importance(np.zeros((experts, tensor.shape[-1])), np.zeros(experts, np.int64))
    return tensors


def add_importance(network: Network, windows: Sequence[np.ndarray], ctx: int, tensors: dict[str, Importance]) -> None:
    """One batch. No logits are computed."""
    Walk(network, [windows], ctx, Side(_Squares(network, tensors))).finish()


class _Squares(Tap):
    def __init__(self, network: Network, tensors: dict[str, Importance]) -> None:
        self._network, self._waiting = network, dict(tensors)
        self._input: Array = None  # the latest, which Q, K and V share, as gate and up do

    def matrix(self, ref: TensorRef, x: Array, routing: Routing | None) -> None:
        # The parts of a fused tensor have one input, which counts once.
        if importance := self._waiting.pop(f"{ref.name}.weight", None):
            if x is not self._input:
                self._input, self._batch = x, self._summed(ref, x, routing)
            importance.sums += self._batch.sums
            importance.counts += self._batch.counts

    def _summed(self, ref: TensorRef, x: Array, routing: Routing | None) -> Importance:
        download = self._network.ops.download
        rows, starts = download(x), np.array([0, len(x)]) if routing is None else download(routing.starts)
        # An expert's slots are consecutive. einsum makes no array of squares, and so reads each value just once.
        sums = np.stack([np.einsum("ij,ij->j", rows[first:end], rows[first:end]) for first, end in pairwise(starts)])
        if not np.isfinite(sums).all():
            raise SurgeryError(
                f"{self._network.source.path.name} gives values that are not finite by {ref.name}, so it has no "
                "importance matrix."
            )
        return Importance(sums, np.diff(starts))
