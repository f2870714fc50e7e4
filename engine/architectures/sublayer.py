"""A sublayer is its mathematics and, apart from that, its tensors by name: an edit swaps one and a tap watches it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from engine.architectures.kv_format import KvFormat
from engine.architectures.stream import Stream
from engine.backend import Array, Backend, Batch, Heads, Matrix, Past, Routing


@dataclass(frozen=True)
class TensorRef:
    """How the mathematics names a tensor: without `.weight`, and with its rows in a fused matrix."""

    name: str
    rows: tuple[int, int] | None = None  # the first, and how many
    scale: float = 1.0  # of its products, bias included

    def part(self, start: int, count: int) -> "TensorRef":
        return replace(self, rows=(start, count))


class Tap:
    """Watches a pass, and may stand in for its products and lookups. Override what you need.

    Arrays are on the device, and must not be changed.
    """

    def multiply(self, ops: Backend, ref: TensorRef, x: Array, matrix: Matrix, routing: Routing | None) -> Array:
        """The product that the pass goes on with, before `ref.scale`."""
        return ops.matmul(x, matrix, routing)

    def look_up(self, ops: Backend, ref: TensorRef, table: Matrix, ids: Array) -> Array:
        return ops.embed(table, ids)

    def matrix(self, ref: TensorRef, x: Array, routing: Routing | None) -> None:
        """What a matrix is about to multiply. With a routing, x has a row for each of its slots."""

    def vector(self, ref: TensorRef, x: Array) -> None:
        """What a norm is about to be applied to: once for its weight, and once for any bias."""

    def attention(self, k: Array, v: Array) -> None:
        """The keys and values that a cache would hold."""

    def experts(self, outputs: Array, routing: Routing) -> None:
        """Each slot's result, before it is weighted."""

    def sublayer(self, step: "Step", inputs: Array, result: Any) -> None:
        """A step's normed input and its result."""

    def advanced(self, sublayer: "Sublayer", before: Stream, after: Stream) -> None:
        """A walk has taken one batch through a sublayer. The head leaves the stream as it was."""


class Scope:
    """A back end as one sublayer sees it: the same operations, with a `TensorRef` where they take a matrix."""

    def __init__(self, ops: Backend, sublayer: "Sublayer", tap: Tap) -> None:
        self._ops, self._sublayer, self._tap = ops, sublayer, tap

    def __getattr__(self, operation: str) -> Any:
        return getattr(self._ops, operation)

    def embed(self, table: TensorRef, ids: Array) -> Array:
        return self._tap.look_up(self._ops, table, self._sublayer.matrix(table), ids)

    def matmul(self, x: Array, ref: TensorRef, routing: Routing | None = None) -> Array:
        self._tap.matrix(ref, x, routing)
        product = self._tap.multiply(self._ops, ref, x, self._sublayer.matrix(ref), routing)
        return product if ref.scale == 1 else self._ops.scale(product, ref.scale)

    def vector(self, ref: TensorRef, x: Array) -> Array:
        """The values that are about to be applied to x."""
        self._tap.vector(ref, x)
        return self._sublayer.vectors[ref.name]

    def attend(self, q: Array, k: Array, v: Array, batch: Batch, heads: Heads, past: Past | None) -> Array:
        self._tap.attention(k, v)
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
    norm: Layer  # of the stream, before the function
    matrices: Mapping[str, Matrix]
    vectors: Mapping[str, Array]  # of its norms
    home: Backend  # which holds the vectors, and the matrices' biases
    flops: int = 0  # of its matrix products, for one position
    kv_format: KvFormat = field(default_factory=KvFormat)  # of the keys and values that it makes or reads
    _parts: dict[TensorRef, Matrix] = field(default_factory=dict, init=False)  # a GPU knows a matrix by its identity

    def __call__(self, ops: Backend, *inputs: Any, tap: Tap = NO_TAP) -> Any:
        return self.function(Scope(ops, self, tap), *inputs)

    def normed(self, ops: Backend, x: Array, tap: Tap = NO_TAP) -> Array:
        return self.norm(Scope(ops, self, tap), x)

    def swapped(self, tensors: Mapping[str, Matrix | Array]) -> Self:
        """With others in place of these matrices and vectors."""
        assert tensors.keys() <= self.matrices.keys() | self.vectors.keys(), f"not all its own: {list(tensors)}"
        matrices = {name: tensors.get(name, matrix) for name, matrix in self.matrices.items()}
        vectors = {name: tensors.get(name, vector) for name, vector in self.vectors.items()}
        return replace(self, matrices=matrices, vectors=vectors)

    def matrix(self, ref: TensorRef) -> Matrix:
        if ref.rows and ref not in self._parts:
            self._parts[ref] = self.matrices[ref.name].part(*ref.rows)
        return self._parts[ref] if ref.rows else self.matrices[ref.name]


@dataclass(frozen=True, eq=False)
class Step(Sublayer):
    """A sublayer in its place. `step(ops, step.normed(ops, x), stream)` gives what an "attn" or "mlp" step adds to x,
    the k and v that a donor's "kv" step shares, or the new x of a "tail" step, which belongs to the block alone.
    """

    block: int
    kind: Literal["kv", "attn", "mlp", "tail"]
    kv: int | None = None  # the block whose keys and values it attends to


class Head(Sublayer):
    """The last norm, and then a projection by one matrix, which gives the logits."""

    def __call__(self, ops: Backend, *inputs: Any, tap: Tap = NO_TAP) -> Array:
        (x,) = inputs
        return super().__call__(ops, self.normed(ops, x, tap), tap=tap)

    def show_input(self, ops: Backend, x: Array, tap: Tap) -> None:
        """The tap sees what the matrix would multiply, and no logits are made."""
        (name,) = self.matrices
        tap.matrix(TensorRef(name), self.normed(ops, x, tap), None)
