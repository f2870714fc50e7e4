"""Takes the parent over the calibration text, and gives each sublayer's Hessians as it is passed."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ablation.study.passes import unreached_experts
from ablation.walk import Ids, Side, Walk, batched, positions_of
from engine.architectures.stream import Stream
from engine.architectures.sublayer import Sublayer, Tap, TensorRef
from engine.backend import Array, Routing
from engine.encoding.encoder import Encoder, Factors, Hessians, HessianShape, InputMeter, InputTotals
from engine.encoding.peaks import Peak
from engine.network import Network
from surgery.plan.requantising import requantisable
from surgery.support.errors import SurgeryError

_BATCH_ROWS = 2048  # fixed, since the order of the sums decides the bytes
_TIED_EVENNESS = 0.3
TokenWeights = Mapping[str, np.ndarray]  # by tensor, for each position of the calibration text
SharedHessians = dict[tuple[str, ...], Hessians]  # by the tensors that take one input


def batch_rows(network: Network) -> int:
    return _BATCH_ROWS * (2 if network.anatomy.experts else 1)  # each expert sees only some of them


def tensors_of(sublayer: Sublayer) -> list[str]:
    return [f"{name}.weight" for name in sublayer.matrices]


def experts_of(network: Network, tensor: str) -> int:
    shape = network.source.tensors[tensor].shape
    return shape[0] if len(shape) == 3 else 1


def factorised(hessians: SharedHessians) -> dict[str, Factors]:
    """Each sum is dropped as it is used."""
    factors = {names: hessians.pop(names).factorise() for names in list(hessians)}
    return {name: found for names, found in factors.items() for name in names}


@dataclass(frozen=True)
class Calibration:
    """What is kept of each tensor's inputs."""

    totals: Mapping[str, InputTotals]

    @property
    def peaks(self) -> dict[str, Peak]:
        return {name: totals.peak for name, totals in self.totals.items()}

    @property
    def unreached(self) -> list[str]:
        """The experts that no token used."""
        routed = {int(name.split(".")[1]): one.counts for name, one in self.totals.items() if "_exps" in name}
        return unreached_experts({block: counts.tolist() for block, counts in routed.items()})

    def importance(self, tensor: str) -> np.ndarray | None:
        """Each input's mean square, as llama-quantize reads it from an imatrix, which covers only the blocks."""
        if not (tensor.startswith("blk.") and tensor in self.totals):
            return None
        squares, counts, _ = self.totals[tensor]
        return np.where(counts[:, None], squares / np.maximum(counts, 1)[:, None], 1).astype(np.float32)


class Calibrator:
    def __init__(
        self,
        parent: Network,
        encoder: Encoder,
        windows: Ids,
        ctx: int,
        span: int,
        weights: TokenWeights | None = None,
        advance: Callable[[float], None] = lambda flops: None,
    ) -> None:
        self.parent, self.encoder, self.ctx, self.span, self._weights = parent, encoder, ctx, span, weights or {}
        self.batches = batched(windows, max(map(len, windows)), batch_rows(parent))
        self.walk = Walk(parent, self.batches, ctx, advance=advance)
        self._positions = positions_of(self.batches)
        self._metered = {tensor.name for tensor in requantisable(parent.anatomy)}

    def take(self, sublayer: Sublayer, wanted: Collection[str]) -> tuple[dict[str, Factors], dict[str, InputTotals]]:
        """The factors of the tensors that are wanted, and the totals of all that could be given a type."""
        hessians, totals = self.sums(sublayer, wanted)
        return factorised(hessians), totals

    def sums(self, sublayer: Sublayer, wanted: Collection[str]) -> tuple[SharedHessians, dict[str, InputTotals]]:
        """The same, before they are factorised."""
        tap = InputTap()
        meters, hessians = dict[tuple[str, ...], InputMeter](), SharedHessians()
        for batch, _ in enumerate(self.walk.taking(sublayer, Side(tap))):
            for seen in tap.inputs(self._metered):
                names = seen.tensors
                if not batch:
                    meters[names] = self.encoder.meter(experts_of(self.parent, names[0]), seen.x.shape[1])
                    if any(name in wanted for name in names):
                        hessians[names] = self.encoder.hessians(self.shape_of(seen))
                meters[names].add(seen.x, seen.routing)
                if names in hessians:
                    hessians[names].add(seen.x, seen.routing, self.weights_of(names, batch))
        totals = {names: meter.totals() for names, meter in meters.items()}
        for names, found in totals.items():
            if not np.isfinite(found.squares).all():
                raise SurgeryError(
                    f"{self.parent.source.path.name} gives values that are not finite by "
                    f"{names[0].removesuffix('.weight')}, so no fit is made."
                )
        return hessians, {name: found for names, found in totals.items() for name in names}

    def shape_of(self, seen: "Input", rows: int = 0) -> HessianShape:
        name = seen.tensors[0]
        evenness = _TIED_EVENNESS if name in tensors_of(self.parent.embedding) else 0
        return HessianShape(experts_of(self.parent, name), seen.x.shape[1], self.span, rows, seen.is_copied, evenness)

    def weights_of(self, tensors: Iterable[str], batch: int) -> Array | None:
        """Of that batch's tokens, for tensors that share an input."""
        known = [self._weights[name][self._positions[batch]] for name in tensors if name in self._weights]
        return self.parent.ops.upload(np.stack(known).mean(0)) if known else None


@dataclass(frozen=True)
class Input:
    tensors: tuple[str, ...]  # that multiply it
    x: Array
    routing: Routing | None
    is_copied: bool  # it is the tokens' own rows, sent to their experts


class InputTap(Tap):
    """Holds one batch's inputs to a sublayer's matrices."""

    def __init__(self) -> None:
        self._seen, self._finished = (
            list[tuple[str, Array, Routing | None]](),
            list[tuple[str, Array, Routing | None]](),
        )

    def matrix(self, ref: TensorRef, x: Array, routing: Routing | None) -> None:
        self._seen.append((f"{ref.name}.weight", x, routing))

    def advanced(self, sublayer: Sublayer, before: Stream, after: Stream) -> None:
        self._finished, self._seen, self._tokens = self._seen, [], len(before.x)

    def inputs(self, wanted: Collection[str]) -> list[Input]:
        """Each once, however many matrices take it. They are then let go."""
        seen, self._finished = self._finished, []
        first_routed = next((x for _, x, routing in seen if routing and len(routing.weights) == self._tokens), None)
        readers = {
            id(x): tuple(dict.fromkeys(n for n, other, _ in seen if other is x and n in wanted)) for _, x, _ in seen
        }
        distinct = {readers[id(x)]: (x, routing) for _, x, routing in seen if readers[id(x)]}
        return [Input(names, x, routing, x is first_routed) for names, (x, routing) in distinct.items()]
