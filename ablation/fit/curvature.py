"""What the loss feels: the Fisher information of each product, from gradients with labels that the parent samples.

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
from ablation.walk import Ids, batched
from engine.architectures.sublayer import Step, TensorRef
from engine.backend import Array, Routing
from engine.encoding.waves import Wave, probes, waves_of
from engine.host import return_freed_memory
from engine.network import Network, guard_files
from engine.tensor_types import ACTIVATION_BLOCKS
from surgery.plan.requantising import requantisable
from surgery.support.console import progress

_PLAIN_SHARE = 0.3  # of a Hessian's trace: one sampled label says little of a token
_IN_WAVES = ("attn_q", "attn_k", "ffn_down")  # the others gain nothing by it, and V and experts lose


@dataclass(frozen=True)
class Curvature:
    """Sums over the text, each under its kind and a name."""

    sums: Mapping[str, np.ndarray]
    positions: int

    def _of(self, kind: str) -> dict[str, np.ndarray]:
        return {key.partition("/")[2]: value for key, value in self.sums.items() if key.startswith(f"{kind}/")}

    def _costs(self, kind: str) -> dict[str, float]:
        return {name: float(sums.sum(dtype=np.float64)) / 2 / self.positions for name, sums in self._of(kind).items()}

    @cached_property
    def of_rows(self) -> dict[str, np.ndarray]:
        """[experts, rows]: the squared gradient times the input's squared length."""
        return self._of("rows")

    @cached_property
    def of_table_rows(self) -> dict[str, np.ndarray]:
        return self._of("table rows")

    @cached_property
    def per_error(self) -> dict[str, float]:
        return self._costs("rows")

    @cached_property
    def per_table_error(self) -> dict[str, float]:
        return self._costs("table rows")

    @cached_property
    def of_rounding(self) -> dict[str, float]:
        return self._costs("rounding")

    @cached_property
    def of_removal(self) -> dict[str, float]:
        return self._costs("removal")

    @cached_property
    def token_weights(self) -> dict[str, np.ndarray]:
        plain, weights = self._of("plain"), {}
        for name, squares in self._of("tokens").items():
            if felt := self.of_rows[name].sum(dtype=np.float64):
                weights[name] = (_PLAIN_SHARE + (1 - _PLAIN_SHARE) * (plain[name] / felt) * squares).astype(np.float32)
        return weights

    @cached_property
    def waves(self) -> dict[str, list[Wave]]:
        return {name: waves_of(sums[:, 0], sums[:, 1:]) for name, sums in self._of("sketch").items()}


def is_in_waves(tensor: str) -> bool:
    return tensor.split(".")[-2] in _IN_WAVES


def gradients_platform(network: Network) -> dict[str, str]:
    return {**network.ops.describe(), "torch": version("torch")}


def curvature_of(
    network: Network, windows: Ids, ctx: int, rows: int, work: WorkFolder, *, for_prices: bool = False
) -> Curvature | None:
    """`network` is on the torch back end, and a batch has that many rows. None if a gradient is not finite."""
    from engine.torch.gradients import Watch, backward

    batches, file = batched(windows, max(map(len, windows)), rows), "curvature.npz" if for_prices else "tokens.npz"
    sums = work.read_arrays(file) if work.has(file) else {}
    done = int(sums.pop("batches", 0))
    with progress("Weighing tensors" if for_prices else "Weighing tokens", len(batches) - done) as advance:
        for number, ids in enumerate(batches[done:], done):
            watch = _FisherSums(network, sum(map(len, ids)), for_prices=for_prices)
            with guard_files(network):
                backward(network, network.batch(ids, ctx), number, cast(Watch, watch))
            for key, found in watch.downloaded():
                joins = key.startswith("tokens/") and key in sums
                sums[key] = np.concatenate([sums[key], found]) if joins else found + sums.get(key, 0)
            work.write_arrays(file, sums | {"batches": number + 1})
            del watch
            return_freed_memory()
            advance(1)
    return Curvature(sums, sum(map(len, windows))) if all(np.isfinite(one).all() for one in sums.values()) else None


class _FisherSums:
    """One batch's sums, on the device. It is a `Watch`, which cannot be imported without PyTorch."""

    def __init__(self, network: Network, tokens: int, *, for_prices: bool) -> None:
        self._network, self._tokens, self._roundings = network, tokens, ROUNDINGS if for_prices else ()
        self._sketches = not for_prices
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
        by_row = self._total("rows", name, x, math.prod(tensor.shape[:-2]), tensor.shape[-2])
        by_row = by_row if ref.rows is None else by_row[:, ref.rows[0] : ref.rows[0] + ref.rows[1]]
        if routing is None:
            by_row += lengths @ squares
            by_token, plain = squares.sum(1), lengths.sum()
        else:
            slots, gates = routing.slots.long(), routing.weights.square()
            owners = routing.experts[None] == routing.experts.new_tensor(range(len(by_row)))[:, None]
            by_row += (owners * lengths) @ squares
            by_token = squares.sum(1)[slots].sum(1) / gates.sum(1).clamp_min(1e-30)
            plain = (lengths[slots] * gates).sum()
        if self._sketches and is_in_waves(name):
            probed = gradient @ self._network.ops.upload(probes(gradient.shape[1]))
            sketch = self._total("sketch", name, x, gradient.shape[1], 1 + probed.shape[1])
            sketch[:, 0] += lengths @ squares
            sketch[:, 1:] += gradient.T @ (probed * lengths[:, None])
        if len(by_token) <= self._tokens:  # or else it has a row for each head, and keeps even weights
            first = self._rows_seen[ref] % self._tokens
            self._rows_seen[ref] += len(by_token)
            self._total("tokens", name, x, self._tokens)[first : first + len(by_token)] += by_token
            self._sums[f"plain/{name}"] += plain
        if x is not self._input:
            fitting = (kind for kind in self._roundings if x.shape[1] % ACTIVATION_BLOCKS[kind] == 0)
            self._input, self._misses = x, {kind: self._network.ops.round_activations(x, kind) - x for kind in fitting}
        for kind, misses in self._misses.items():
            self._sums[f"rounding/{name}@{kind}"] += (misses * input_gradient).square_().sum()

    def embedding(self, ref: TensorRef, ids: Array, gradient: Array) -> None:
        name = f"{ref.name}.weight"
        ops, rows = self._network.ops, self._network.source.tensors[name].shape[0]
        by_row = np.bincount(ops.download(ids), ops.download(gradient.square().sum(1)), rows)  # in a fixed order
        self._sums[f"table rows/{name}"] += ops.upload(by_row[None].astype(np.float32))

    def sublayer(self, step: Step, result: Array, gradient: Array) -> None:
        if step.kind in ("attn", "mlp"):
            self._sums[f"removal/{step.kind}:{step.block}"] += (result * gradient).sum(1).square().sum()
