"""What the loss feels: the Fisher information of each product, from the parent's random gradients.

To second order, a change d in a product at one token adds (g . d)^2 / 2 to the KLD, where g is the gradient there.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Any, cast

import numpy as np

from ablation.fit.moves import ROUNDINGS
from ablation.fit.work import WorkFolder
from ablation.walk import Ids, batched, positions_of
from engine.architectures.sublayer import Step, TensorRef
from engine.backend import Array, Routing
from engine.encoding.hessians import HEAVIEST
from engine.encoding.waves import Wave, bundle_size, felt_by_row, waves_of
from engine.host import return_freed_memory
from engine.network import Network, guard_files
from engine.tensor_types import ACTIVATION_BLOCKS
from surgery.plan.requantising import requantisable
from surgery.support.console import progress

_PLAIN_SHARE = 0.3  # of a Hessian's trace: one random gradient says little of a token
_IN_WAVES = ("attn_q", "attn_k")  # the others' rows are hardly felt together
# The token that attention rests on can be most of what the loss feels of these. Its input is much the same in every
# text, so a Hessian that weighs it has its error cancelled, and it must not set their prices.
_RESTED_ON = ("attn_q", "attn_k", "attn_v")
_FILE = "curvature.npz"


@dataclass(frozen=True)
class Curvature:
    """Sums over the text, each under its kind and a name."""

    sums: Mapping[str, np.ndarray]
    positions: int

    def _of(self, kind: str) -> dict[str, np.ndarray]:
        return {key.partition("/")[2]: value for key, value in self.sums.items() if key.startswith(f"{kind}/")}

    def _costs(self, by_name: Mapping[str, np.ndarray]) -> dict[str, float]:
        return {name: float(sums.sum(dtype=np.float64)) / 2 / self.positions for name, sums in by_name.items()}

    @cached_property
    def of_rows(self) -> dict[str, np.ndarray]:
        """[experts, rows]: the squared gradient times the input's squared length, less what later waves cancel."""
        return self._of("rows") | {name: felt_by_row(waves)[None] for name, waves in self.waves.items()}

    @cached_property
    def of_table_rows(self) -> dict[str, np.ndarray]:
        return self._of("table rows")

    @cached_property
    def per_error(self) -> dict[str, float]:
        return self._costs(self.of_rows)

    @cached_property
    def per_table_error(self) -> dict[str, float]:
        return self._costs(self.of_table_rows)

    @cached_property
    def of_rounding(self) -> dict[str, float]:
        """Beside a massive activation the other channels round to zero, and their misses act as one. Where a few
        tokens decide a price, though, the parent's misses may cancel by chance, and the child's will be others."""
        joint = self._costs(self._of("joint rounding"))
        return {key: max(cost, joint.get(key, 0)) for key, cost in self._costs(self._of("rounding")).items()}

    @cached_property
    def of_removal(self) -> dict[str, float]:
        return self._costs(self._of("removal"))

    @cached_property
    def token_weights(self) -> dict[str, np.ndarray]:
        plain, felt = self._of("plain"), self._of("felt")
        return {
            name: (_PLAIN_SHARE + (1 - _PLAIN_SHARE) * (plain[name] / np.float64(felt[name])) * squares).astype("f4")
            for name, squares in self._of("tokens").items()
            if felt[name]
        }

    @cached_property
    def waves(self) -> dict[str, list[Wave]]:
        return {name: waves_of(sums) for name, sums in self._of("bundles").items()}


def is_in_waves(tensor: str) -> bool:
    return _role(tensor) in _IN_WAVES


def _role(tensor: str) -> str:
    return tensor.split(".")[-2]


def gradients_platform(network: Network) -> dict[str, str]:
    return {**network.ops.describe(), "torch": version("torch")}


def curvature_of(
    network: Network, windows: Ids, ctx: int, rows: int, work: WorkFolder, counts: np.ndarray | None = None
) -> Curvature | None:
    """`network` is on the torch back end, and a batch has that many rows. None if a gradient is not finite.

    With `counts`, of the positions for which each stands, the windows are a sample. That prices an encoder which
    neither weighs tokens nor rounds in waves.
    """
    from engine.torch.gradients import Watch, backward

    batches, for_encoding = batched(windows, max(map(len, windows)), rows), counts is None
    positions = positions_of(batches)
    sums = work.read_arrays(_FILE) if work.has(_FILE) else {}
    done = int(sums.pop("batches", 0))
    with progress("Weighing tokens" if for_encoding else "Weighing tensors", len(batches) - done) as advance:
        for number, ids in enumerate(batches[done:], done):
            watch = _FisherSums(network, sum(map(len, ids)), for_encoding=for_encoding)
            counted = None if counts is None else counts[positions[number]]
            with guard_files(network):
                backward(network, network.batch(ids, ctx), number, cast(Watch, watch), counted)
            for key, found in watch.downloaded():
                joins = key.startswith("tokens/") and key in sums
                sums[key] = np.concatenate([sums[key], found]) if joins else found + sums.get(key, 0)
            work.write_arrays(_FILE, sums | {"batches": number + 1})
            del watch
            return_freed_memory()
            advance(1)
    return Curvature(sums, sum(map(len, windows))) if all(np.isfinite(one).all() for one in sums.values()) else None


class _FisherSums:
    """One batch's sums, on the device. It is a `Watch`, which cannot be imported without PyTorch."""

    def __init__(self, network: Network, tokens: int, *, for_encoding: bool) -> None:
        self._network, self._tokens, self._for_encoding = network, tokens, for_encoding
        self._input: Array = None  # the latest, which Q, K and V share, as gate and up do
        self._tensors = {tensor.name: tensor for tensor in requantisable(network.anatomy)}
        self._sums: dict[str, Any] = defaultdict(float)
        self._rows_seen = Counter[TensorRef]()  # the head comes in tiles

    def downloaded(self) -> Iterable[tuple[str, np.ndarray]]:
        return ((key, np.array(self._network.ops.download(sums))) for key, sums in self._sums.items())

    def _total(self, kind: str, name: str, like: Array, *shape: int) -> Array:
        if (key := f"{kind}/{name}") not in self._sums:
            self._sums[key] = like.new_zeros(shape)
        return self._sums[key]

    def product(
        self, ref: TensorRef, x: Array, routing: Routing | None, gradient: Array, input_gradient: Array
    ) -> None:
        if not (tensor := self._tensors.get(name := f"{ref.name}.weight")):
            return
        squares, lengths = gradient.square(), x.norm(dim=1).square_()
        by_slot = squares.sum(1)
        self._add_tokens(ref, by_slot, lengths, routing)
        self._add_rounding(name, x, input_gradient)
        if self._for_encoding and _role(name) in _RESTED_ON:
            most = HEAVIEST * by_slot.median()
            lengths = (lengths * most / by_slot).where((by_slot > most) & (most > 0), lengths)
        if self._for_encoding and is_in_waves(name):
            bundles = (gradient * lengths.sqrt()[:, None]).unflatten(1, (-1, bundle_size(gradient.shape[1])))
            self._sums[f"bundles/{name}"] += bundles.permute(1, 2, 0) @ bundles.transpose(0, 1)
        by_row = self._total("rows", name, x, math.prod(tensor.shape[:-2]), tensor.shape[-2])
        by_row = by_row if ref.rows is None else by_row[:, ref.rows[0] : ref.rows[0] + ref.rows[1]]
        if routing is not None:
            lengths = lengths * (routing.experts[None] == routing.experts.new_tensor(range(len(by_row)))[:, None])
        by_row += lengths @ squares

    def _add_tokens(self, ref: TensorRef, by_slot: Array, lengths: Array, routing: Routing | None) -> None:
        """Both arrays have a square for each of the product's rows: its gradient's, and its input's."""
        name, by_token, plain = f"{ref.name}.weight", by_slot, lengths.sum()
        if routing is not None:
            slots, gates = routing.slots.long(), routing.weights.square()
            by_token, plain = by_slot[slots].sum(1) / gates.sum(1).clamp_min(1e-30), (lengths[slots] * gates).sum()
        if len(by_token) <= self._tokens:  # or else it has a row for each head, and keeps even weights
            first = self._rows_seen[ref] % self._tokens
            self._rows_seen[ref] += len(by_token)
            self._total("tokens", name, by_token, self._tokens)[first : first + len(by_token)] += by_token
            self._sums[f"plain/{name}"] += plain
            self._sums[f"felt/{name}"] += lengths @ by_slot

    def _add_rounding(self, name: str, x: Array, input_gradient: Array) -> None:
        if x is not self._input:
            fitting = (kind for kind in ROUNDINGS if x.shape[1] % ACTIVATION_BLOCKS[kind] == 0)
            self._input, self._misses = x, {kind: self._network.ops.round_activations(x, kind) - x for kind in fitting}
        for kind, misses in self._misses.items():
            felt = misses * input_gradient
            self._sums[f"joint rounding/{name}@{kind}"] += felt.sum(1).square_().sum()
            self._sums[f"rounding/{name}@{kind}"] += felt.square_().sum()

    def embedding(self, ref: TensorRef, ids: Array, gradient: Array) -> None:
        name = f"{ref.name}.weight"
        ops, rows = self._network.ops, self._network.source.tensors[name].shape[0]
        by_row = np.bincount(ops.download(ids), ops.download(gradient.square().sum(1)), rows)  # in a fixed order
        self._sums[f"table rows/{name}"] += ops.upload(by_row[None].astype(np.float32))

    def sublayer(self, step: Step, result: Array, gradient: Array) -> None:
        if step.kind in ("attn", "mlp"):
            self._sums[f"removal/{step.kind}:{step.block}"] += (result * gradient).sum(1).square().sum()
