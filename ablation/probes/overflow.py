"""Inputs that are too large for llama.cpp, which keeps parts of a product's input in float16 and then gives NaN.

What it keeps so depends on the matrix's type and the back end. The engine never overflows, so a KLD cannot show this.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ablation.settings import Settings
from ablation.sweep.cluster import connect
from ablation.sweep.runner import LocalRunner
from ablation.walk import Ids, Side, Walk, batched
from engine.architectures.sublayer import Tap, TensorRef
from engine.backend import Array, Routing
from engine.encoding.encoder import Encoder
from engine.encoding.opening import open_encoder
from engine.encoding.peaks import Peak, highest
from engine.network import Network
from engine.options import FASTEST
from engine.tensor_types import activation_type, is_quantised
from surgery.provenance.results import Overflow
from surgery.support.console import progress

FLOAT16_MAX = float(np.finfo(np.float16).max)
NEAR = 0.5  # of a limit: other text may well pass it
_LARGEST_CODE = 127  # a group's float16 scale is its largest value over this
_CUDA_READS_SUMS = ("Q4_0", "Q5_0", "Q2_K", "Q4_K", "Q5_K", "IQ1_S")  # beside the two whose sums a CPU reads
_MOST_NAMED = 3


@dataclass
class Peaks:
    by_tensor: dict[str, Peak] = field(default_factory=dict)
    of_cache: float = 0.0  # the largest key or value

    def add(self, other: "Peaks") -> None:
        for name, peak in other.by_tensor.items():
            self.by_tensor[name] = highest([peak, self.by_tensor.get(name, peak)])
        self.of_cache = max(self.of_cache, other.of_cache)

    def overflows(self, network: Network) -> list[Overflow]:
        """The matrices whose inputs came near a limit of their type in that network, and the cache."""
        types = {f"{name}.weight": m.type_name for part in network.sublayers for name, m in part.matrices.items()}
        in_cache = overflow("the KV cache", "F16", Peak(self.of_cache))
        return [*filter(None, [in_cache]), *overflows_of(types, self.by_tensor)]


class PeakTap(Tap):
    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self.peaks = encoder, Peaks()
        self._input: Array = None  # the latest, which Q, K and V share, as gate and up do

    def matrix(self, ref: TensorRef, x: Array, routing: Routing | None) -> None:
        if x is not self._input:
            self._input, self._peak = x, self._peak_of(x)
        self.peaks.add(Peaks({f"{ref.name}.weight": self._peak}))

    def attention(self, k: Array, v: Array) -> None:
        self.peaks.add(Peaks(of_cache=max(self._peak_of(x).value for x in (k, v))))

    def _peak_of(self, x: Array) -> Peak:
        meter = self._encoder.meter(1, x.shape[1])
        meter.add(x, None)
        return meter.totals().peak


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


def peaks_on(network: Network, windows: Sequence[np.ndarray], ctx: int, settings: Settings) -> Peaks:
    """It costs one fast pass, on the cluster if there is one."""
    batches, peaks = batched(windows, ctx), Peaks()
    with ExitStack() as stack:
        advance = stack.enter_context(progress("Looking for overflow", len(batches)))
        find = partial(_peaks_of_batch, ctx=ctx)
        found: Iterable[Peaks]
        if settings.scheduler:
            found = stack.enter_context(connect(settings, [network])).map(find, batches)
        else:
            found = (find(LocalRunner(network), batch) for batch in batches)
        for more in found:
            peaks.add(more)
            advance(1)
    return peaks


def _peaks_of_batch(runner: LocalRunner, batch: Ids, ctx: int) -> Peaks:
    ops = runner.network.ops.with_activations(FASTEST)
    with open_encoder(ops) as encoder:
        tap = PeakTap(encoder)
        Walk(runner.network, [batch], ctx, Side(tap, ops=ops)).finish()
    return tap.peaks


def overflow_sentence(found: Sequence[Overflow]) -> str:
    """A clause, with no capital and no full stop."""
    named = ", ".join(
        f"{one['tensor']} as {one['type']} reaches {one['peak']:,.0f} of {one['limit']:,.0f} ({one['where']})"
        for one in found[:_MOST_NAMED]
    )
    more = f", and {len(found) - _MOST_NAMED:,} more come as near" if len(found) > _MOST_NAMED else ""
    return f"llama.cpp may give NaN, since inputs pass or come near the limit of a float16: {named}{more}"
