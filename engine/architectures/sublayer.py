"""A sublayer is its mathematics and, apart from that, its matrices by name: an edit swaps one and a tap watches it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from engine.architectures.kv_format import KvFormat
from engine.backend import Array, Backend, Batch, Heads, Matrix, Past, Routing


@dataclass(frozen=True)
class Slot:
    """How the mathematics names a matrix: by its tensor, without `.weight`, and by its rows in a fused one."""

    name: str
    rows: tuple[int, int] | None = None  # the first, and how many
    scale: float = 1.0  # of its products, bias included

    def part(self, start: int, count: int) -> "Slot":
        return replace(self, rows=(start, count))


class Tap:
    """Watches a pass. Override what you need; arrays are on the device, and must not be changed."""

    def matrix(self, slot: Slot, x: Array, routing: Routing | None) -> None:
        """What a matrix is about to multiply. With a routing, x has a row for each of its slots."""

    def experts(self, outputs: Array, routing: Routing) -> None:
        """Each slot's result, before it is weighted."""

    def sublayer(self, step: "Step", inputs: Array, result: Any) -> None:
        """A step's normed input and its result."""


class Scope:
    """A back end as one sublayer sees it: the same operations, with a `Slot` where they take a matrix."""

    def __init__(self, ops: Backend, sublayer: "Sublayer", tap: Tap) -> None:
        self._ops, self._sublayer, self._tap = ops, sublayer, tap

    def __getattr__(self, operation: str) -> Any:
        return getattr(self._ops, operation)

    def embed(self, table: Slot, ids: Array) -> Array:
        return self._ops.embed(self._sublayer.matrix(table), ids)

    def matmul(self, x: Array, slot: Slot, routing: Routing | None = None) -> Array:
        self._tap.matrix(slot, x, routing)
        product = self._ops.matmul(x, self._sublayer.matrix(slot), routing)
        return product if slot.scale == 1 else self._ops.scale(product, slot.scale)

    def attend(self, q: Array, k: Array, v: Array, batch: Batch, heads: Heads, past: Past | None) -> Array:
        return self._sublayer.kv_format.attend(self._ops, q, k, v, batch, heads, past)

    def remember(self, past: Past, k: Array, v: Array, batch: Batch) -> None:
        self._sublayer.kv_format.remember(self._ops, past, k, v, batch)

    def combine(self, y: Array, routing: Routing) -> Array:
        self._tap.experts(y, routing)
        return self._ops.combine(y, routing)


Layer = Callable[[Scope, Array], Array]
NO_TAP = Tap()


@dataclass(frozen=True, eq=False, kw_only=True)
class Sublayer:
    function: Callable[..., Any]  # of a Scope and the inputs
    matrices: Mapping[str, Matrix]
    home: Backend  # which holds the matrices' biases
    flops: int = 0  # of its matrix products, for one position
    kv_format: KvFormat = field(default_factory=KvFormat)  # of the keys and values that it makes or reads
    _parts: dict[Slot, Matrix] = field(default_factory=dict, init=False)  # a GPU knows a matrix by its identity

    def __call__(self, ops: Backend, *inputs: Any, tap: Tap = NO_TAP) -> Any:
        return self.function(Scope(ops, self, tap), *inputs)

    def matrix(self, slot: Slot) -> Matrix:
        if slot.rows and slot not in self._parts:
            self._parts[slot] = self.matrices[slot.name].part(*slot.rows)
        return self._parts[slot] if slot.rows else self.matrices[slot.name]


@dataclass(frozen=True, eq=False)
class Step(Sublayer):
    """A sublayer in its place. `compute(ops, norm(ops, x), stream)` gives what an "attn" or "mlp" step adds to x, the k
    and v that a donor's "kv" step shares, or the new x of a "tail" step, which is the block's but neither sublayer's.
    """

    block: int
    kind: Literal["kv", "attn", "mlp", "tail"]
    norm: Callable[[Any, Array], Array]
    kv: int | None = None  # the block whose keys and values it attends to
    compute = Sublayer.__call__

    def swapped(self, matrices: Mapping[str, Matrix]) -> "Step":
        return replace(self, matrices={**self.matrices, **matrices})
