"""Inputs that are too large for llama.cpp, which keeps parts of a product's input in float16 and then gives NaN.

What it keeps so depends on the matrix's type and the back end. The engine never overflows, so a KLD cannot show this.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ablation.walk import Side, Walk, batched
from engine.architectures.sublayer import Tap, TensorRef
from engine.backend import Array, Routing
from engine.network import Network
from engine.options import FASTEST
from engine.tensor_types import activation_type, is_quantised
from surgery.provenance.results import Overflow
from surgery.support.console import progress

FLOAT16_MAX = float(np.finfo(np.float16).max)
NEAR = 0.5  # of a limit: other text may well pass it
_GROUP = 32
_LARGEST_CODE = 127  # a group's float16 scale is its largest value over this
_CUDA_READS_SUMS = ("Q4_0", "Q5_0", "Q2_K", "Q4_K", "Q5_K", "IQ1_S")  # beside the two whose sums a CPU reads
_MOST_NAMED = 3


class Peak(NamedTuple):
    """The largest magnitudes in a matrix's inputs."""

    value: float
    group_sum: float  # of 32 neighbours, or of either half of them, which Q2_K takes


class Peaks(Tap):
    def __init__(self, network: Network) -> None:
        self._download = network.ops.download
        self._input: Array = None  # the latest, which Q, K and V share, as gate and up do
        self.by_tensor: dict[str, Peak] = {}
        self.of_cache = 0.0  # the largest key or value

    def matrix(self, ref: TensorRef, x: Array, routing: Routing | None) -> None:
        if x is not self._input:
            self._input, self._peak = x, _peak_of(self._download(x))
        name = f"{ref.name}.weight"
        self.by_tensor[name] = Peak(*map(max, self._peak, self.by_tensor.get(name, self._peak)))

    def attention(self, k: Array, v: Array) -> None:
        self.of_cache = max(self.of_cache, *(_peak_of(self._download(x)).value for x in (k, v)))


def _peak_of(x: np.ndarray) -> Peak:
    """A value that is not finite is the measurement's to report, so it counts for nothing here."""
    whole = x.shape[1] // _GROUP * _GROUP
    with np.errstate(invalid="ignore", over="ignore"):
        halves = np.einsum("ijkl->ijk", x[:, :whole].reshape(len(x), -1, 2, _GROUP // 2))
        sums = np.concatenate([halves, halves.sum(2, keepdims=True)], 2)
    value, group_sum = (float(np.abs(part).max(initial=0, where=np.isfinite(part))) for part in (x, sums))
    return Peak(value, group_sum)


def overflow(tensor: str, type_name: str, peak: Peak, near: float = NEAR) -> Overflow | None:
    """The limit that such a matrix comes within the share `near` of, if any; a CPU's before CUDA's."""
    rounded_to = activation_type(type_name)
    limits = []
    if rounded_to == "F16":
        limits.append((peak.value, FLOAT16_MAX, "CPU and CUDA"))
    if rounded_to == "Q8_1":
        limits.append((peak.group_sum, FLOAT16_MAX, "CPU and CUDA"))
    if is_quantised(type_name):  # a CPU's Q8_K has a float32 scale
        limits.append((peak.value, FLOAT16_MAX * _LARGEST_CODE, "CUDA" if rounded_to == "Q8_K" else "CPU and CUDA"))
    if type_name in _CUDA_READS_SUMS:
        limits.append((peak.group_sum, FLOAT16_MAX, "CUDA"))
    for reached, limit, where in limits:
        if reached > near * limit:
            return Overflow(tensor=tensor, type=type_name, peak=reached, limit=limit, where=where)
    return None


def overflows_of(types: Mapping[str, str], peaks: Mapping[str, Peak]) -> list[Overflow]:
    """The furthest past its limit first."""
    found = (overflow(name, types[name], peak) for name, peak in peaks.items() if name in types)
    return sorted(filter(None, found), key=lambda one: -one["peak"] / one["limit"])


def overflows(network: Network, windows: Sequence[np.ndarray], ctx: int) -> list[Overflow]:
    """The matrices whose inputs on this text come near a limit of their type, and the cache. It costs one fast pass."""
    types = {f"{name}.weight": matrix.type_name for part in network.sublayers for name, matrix in part.matrices.items()}
    ops, peaks = network.ops.with_activations(FASTEST), Peaks(network)
    with progress("Looking for overflow", len(windows)) as advance:
        for batch in batched(windows, ctx):
            Walk(network, [batch], ctx, Side(peaks, ops=ops)).finish()
            advance(len(batch))
    in_cache = overflow("the KV cache", "F16", Peak(peaks.of_cache, 0))
    return [*filter(None, [in_cache]), *overflows_of(types, peaks.by_tensor)]


def overflow_sentence(found: Sequence[Overflow]) -> str:
    """A clause, with no capital and no full stop."""
    named = ", ".join(
        f"{one['tensor']} as {one['type']} reaches {one['peak']:,.0f} of {one['limit']:,.0f} ({one['where']})"
        for one in found[:_MOST_NAMED]
    )
    more = f", and {len(found) - _MOST_NAMED:,} more come as near" if len(found) > _MOST_NAMED else ""
    return f"llama.cpp may give NaN, since inputs pass or come near the limit of a float16: {named}{more}"
