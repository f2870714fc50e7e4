"""The state of a forward pass between two sublayers, and the steps that carry it on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from engine.backend import Array, Backend, Batch, Past

Layer = Callable[[Backend, Array], Array]


@dataclass(frozen=True, eq=False)
class Stream:
    """All that later steps need. It is never changed, so any number of variants can go on from one."""

    x: Array  # [rows, width]
    batch: Batch
    shared_kv: Mapping[int, tuple[Array, Array]] = field(default_factory=dict)  # the batch's k and v, by donor
    cache: Mapping[int, Past] = field(default_factory=dict)  # earlier positions, by block; only when generating


@dataclass(frozen=True, eq=False)
class Step:
    """`compute(ops, norm(x), stream)` gives what an "attn" or "mlp" step adds to x, the k and v that a donor's "kv"
    step shares, or the new x of a "tail" step, which belongs to the block but to neither sublayer.
    """

    block: int
    kind: Literal["kv", "attn", "mlp", "tail"]
    norm: Layer
    compute: Callable[[Backend, Array, Stream], Any]
    flops: int  # of its matrix products, for one position
