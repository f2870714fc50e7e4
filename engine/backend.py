"""The operations that architectures are written in. Each back end implements them and knows no architecture.

An `Array` lives on the back end's device and is contiguous. Activations are float32 [rows, width], and no operation
changes its inputs, so streams can branch without copying. A row's result depends on nothing but its own sequence:
not on the other rows of the batch, and not on the number of threads, though with PyTorch its last bits may.
`engine.reference` has each one's formula.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

import numpy as np

from engine.tensor_types import block_shape
from surgery.loading import limits
from surgery.support.errors import SurgeryError

Array = Any
Activation = Literal["scaled", "silu", "gelu", "xielu", "softcap", "sigmoid", "relu2", "swish", "clip"]
NO_MASS_NATS = 80.0  # a token this far below the best has no mass. The CPU's `exp` is 0 from there.
TOP_TOKENS = 20
FEW_ROWS = 4  # a recorded step may have kernels of its own for each number of rows up to this
LEAST_WEIGHT = 2.0**-14  # as in llama.cpp
MAX_HEAD_SIZE, MAX_HEADS_PER_KV, MAX_COLUMNS = limits.MAX_HEAD_SIZE, limits.MAX_HEADS_PER_KV, limits.MAX_COLUMNS


class DeviceMemoryError(SurgeryError, MemoryError):
    """The GPU, or `--device-memory`, is too small for what was asked."""


@dataclass(frozen=True, eq=False)
class Matrix:
    """Weights as the file stores them. `data` is host memory: uint8 [rows, row bytes], after [experts] if any."""

    type_name: str
    columns: int
    data: np.ndarray
    bias: Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """That of `data`. A checkpoint may have to make `data` when it is read, so ask this, and keep no view of it."""
        return self.data.shape

    @property
    def rows(self) -> int:
        return self.shape[-2]

    def part(self, start: int, count: int) -> "Matrix":
        """Consecutive rows, of each expert if there are experts."""
        bias = None if self.bias is None else self.bias[start : start + count]
        return replace(self, data=self.data[..., start : start + count, :], bias=bias)


@dataclass(frozen=True, eq=False)
class Batch:
    """Sequences laid end to end. Each starts at position 0, except a lone one that continues a KV cache."""

    ids: Array  # int32 [rows]
    positions: Array  # int32 [rows]
    lengths: tuple[int, ...]
    context: int  # the length that the run is set up for
    memo: dict[Any, Array] = field(default_factory=dict)  # what depends on the tokens alone, shared by all streams


@dataclass(frozen=True, eq=False)
class Past:
    """One block's cached keys and values, each [kv heads, capacity, head size]. Position p is at p % capacity.

    They are float32 or float16. With a `quantised` type they are uint8, and each head is a row of that type's blocks.
    """

    keys: Array
    values: Array
    quantised: str | None = None  # "Q8_0" or "Q4_0"

    @property
    def type_name(self) -> str:
        return self.quantised or ("F16" if self.keys.dtype.itemsize == 2 else "F32")

    @property
    def head_size(self) -> int:
        values, size = block_shape(self.type_name)
        return self.keys.shape[2] * self.keys.dtype.itemsize * values // size


@dataclass(frozen=True, eq=False)
class State:
    """All that one recurrent block keeps of one sequence, in float32. Unlike a `Past`, it cannot be cut back."""

    inputs: Array  # [taps - 1, channels]: the convolution's latest, oldest first
    matrix: Array | None  # [heads, key size, value size], where the block has a scan


@dataclass(frozen=True, eq=False)
class ScanRule:
    """The shape and the constants of one scan. Heads share queries and keys in `groups`."""

    heads: int
    groups: int
    key_size: int
    value_size: int
    run: int  # head h is in group h // run % groups
    rates: Array  # [heads], negative
    step_bias: Array  # [heads]
    skip: Array | None = None  # [heads]


@dataclass(frozen=True)
class Heads:
    """The shape of one attention. Query head `h` reads KV head `h // (count // kv_count)`."""

    count: int
    kv_count: int
    size: int
    scale: float
    window: int | None  # counts the token itself
    sinks: Array | None = field(default=None, compare=False)  # [count]: one more score for each head, of no value

    @property
    def reach(self) -> int:
        return self.window or 1 << 30


@dataclass(frozen=True, eq=False)
class Gating:
    """A routing other than the usual one. An expert's probability is the softmax of the scores, or their sigmoid.

    Experts are chosen by probability plus `bias`, within the `groups_used` of `groups` equal runs whose best two add up
    to most. They are weighted by probability alone. One whose score is minus infinity counts as absent, bit for bit.
    """

    sigmoid: bool = False
    normalised: bool = True  # the weights are divided by their sum, or by LEAST_WEIGHT if that is more
    bias: Array | None = None  # [experts]
    groups: int = 1
    groups_used: int = 1


@dataclass(frozen=True, eq=False)
class Routing:
    """Which experts each row uses. A slot is one row's use of one expert; slots are ordered by expert, then row."""

    slots: Array  # int32 [rows, used]: each row's slots, best expert first
    weights: Array  # float32 [rows, used]
    sources: Array  # int32 [slots]: the row
    experts: Array  # int32 [slots]
    starts: Array  # int32 [experts + 1]: each expert's first slot


@dataclass(frozen=True, eq=False)
class Comparison:
    """Two sets of logits, reduced to a few host values a position. Side 0 is the parent and side 1 the variant."""

    kld: np.ndarray  # float64 [rows]: KL(parent || variant); see `compare`
    top_ids: np.ndarray  # int32 [rows, side, TOP_TOKENS]: best first, the lower id on a tie
    top_logprobs: np.ndarray  # float64 [rows, side that chose, side that rates, TOP_TOKENS]
    target_logprobs: np.ndarray  # float64 [rows, side]


class Backend(Protocol):
    name: str  # "reference", or the device that opens it: "cpu", "cuda", "torch:cpu", "torch:cuda" or "torch:mps"

    def describe(self) -> dict[str, str]:
        """What bit identity depends on: `backend`, `instruction_set` and `precision`, and any `activations`."""

    def with_activations(self, activations: str) -> "Backend":
        """This back end, with leave to round the inputs of a batch's matrix products to "int16" where that is faster.

        "int8" gives the same leave, and more only to `capture`. PyTorch takes either as leave to use bfloat16. With
        "float32", or where rounding gains nothing, it is the exact one. With "llama.cpp", every product's input first
        goes through `round_activations` for its matrix, and on the CPU the product has that same leave. The choice
        replaces any earlier one. All share their arrays.
        """

    def memory_limit(self) -> int | None:
        """The bytes that activations may take on the device, or None where they are in host memory."""

    def upload(self, values: np.ndarray) -> Array: ...
    def download(self, array: Array) -> np.ndarray: ...
    def write(self, array: Array, values: np.ndarray) -> None:
        """Replace the contents of an input of a captured step."""

    def empty(self, shape: tuple[int, ...], dtype: Any = np.float32) -> Array: ...
    def embed(self, table: Matrix, ids: Array) -> Array:
        """The table's rows at `ids`, decoded."""

    def matmul(self, x: Array, matrix: Matrix, routing: Routing | None = None) -> Array:
        """`x @ matrix.T + bias`. With a routing, x has a row for each slot, which meets that slot's expert."""

    def round_activations(self, x: Array, type_name: str) -> Array:
        """x as llama.cpp's CPU holds a matrix's input in that `activation_type`, except that nothing overflows."""

    def norm(self, x: Array, size: int, eps: float, weight: Array | None, bias: Array | None = None) -> Array:
        """RMS norm of each run of `size` values. With a bias it is a layer norm: the mean is taken off first."""

    def rotation(self, positions: Array, frequencies: Array, magnitude: float) -> Array:
        """[rows, 2 * pairs]: `magnitude` times the cosines, then the sines, of position * float64 frequency."""

    def rope(self, x: Array, head_size: int, rotation: Array, adjacent: bool) -> Array:
        """Rotate pair j of each head: elements (2j, 2j + 1) if `adjacent`, else (j, j + pairs). The rest are copied."""

    def hadamard(self, x: Array, size: int) -> Array:
        """Each run of `size` values, a power of two, times the orthonormal Hadamard matrix. Done twice, it gives x."""

    def round_to(self, type_name: str, x: Array) -> Array:
        """x as a cache of "F16", "Q8_0" or "Q4_0" holds it: stored bit for bit as `gguf.quantize` does, and read."""

    def attend(self, q: Array, k: Array, v: Array, batch: Batch, heads: Heads, past: Past | None) -> Array:
        """Causal attention. `k` and `v` are the batch's own; positions before the batch's first come from `past`."""

    def remember(self, past: Past, k: Array, v: Array, batch: Batch) -> None:
        """Put the batch's keys and values in the cache, rounded to its type, or the last of them if it holds fewer."""

    def convolve(self, x: Array, batch: Batch, taps: Array, bias: Array | None, state: State | None) -> Array:
        """Each channel's latest values times `taps`, [taps, channels] and oldest first. Before the text they are 0.

        A `state`, which takes a lone sequence, supplies what came before the batch, and is brought up to date.
        """

    def scan(
        self,
        q: Array,
        k: Array,
        v: Array,
        steps: Array,
        betas: Array | None,
        batch: Batch,
        rule: ScanRule,
        state: State | None,
    ) -> Array:
        """Each head's matrix S starts at 0, and takes the tokens in order. `state` is used as in `convolve`.

        With step = softplus(steps + step_bias), a token multiplies S by exp(step * rate), adds outer(k, w), and gives
        q @ S + skip * v. In a delta net w = sigmoid(beta) * (v - k @ S); without `betas`, as in Mamba-2, w = step * v.
        """

    def activate(self, kind: Activation, x: Array, times: Array | None = None, *parameters: float) -> Array:
        """`kind(x) * times`. scaled takes a factor; xielu (a_p, a_n, beta, eps), after softplus; softcap the cap.

        swish takes (slope, cap), and is `y * sigmoid(slope * y)` of `y = min(x, cap)`. clip takes (limit, offset), and
        adds the offset after clipping to within the limit of 0.
        """

    def add(self, x: Array, y: Array, y_scale: float = 1.0) -> Array: ...
    def scale(self, x: Array, factor: float) -> Array: ...
    def columns(self, x: Array, start: int, count: int) -> Array: ...
    def stack(self, parts: Sequence[Array]) -> Array:
        """The rows of each part, one part after another."""

    def beside(self, x: Array, y: Array) -> Array:
        """The columns of x, and then those of y."""

    def reshape(self, x: Array, width: int) -> Array:
        """The same memory, in rows of `width`."""

    def take(self, x: Array, indices: Array) -> Array:
        """The rows of x at int32 `indices`."""

    def scale_rows(self, x: Array, factors: Array) -> Array:
        """Each row times its factor, of [rows, 1]."""

    def route(self, scores: Array, used: int, expert_scales: Array | None, gating: Gating | None = None) -> Routing:
        """Each row's `used` best experts, weighted by the softmax over those or as `gating` says, times any scales."""

    def dispatch(self, x: Array, routing: Routing) -> Array:
        """A copy of its row of x for each slot."""

    def combine(self, y: Array, routing: Routing) -> Array:
        """Each row's weighted sum of its slots."""

    def compare(self, parent: Array, variant: Array, targets: Array) -> Comparison:
        """Reduce two [rows, vocabulary] logits; `targets` is int32 [rows]. Sums are float64, or lose as little.

        A token with no mass in the parent adds nothing, and one with mass that the variant gives -inf makes the KLD
        infinite. It is NaN where a logit is NaN or +inf, or all are -inf.
        """

    def capture(self, step: Callable[["Backend"], Array], activations: str) -> Callable[[], np.ndarray]:
        """Record what `step` does for one token, and return a function that does it again and gives its result.

        The step's operations may sum in another order than a batch's, and `attend` may round the token's own key and
        value as the cache does. `activations` is as for `with_activations`. A matrix product may have a row for each
        of several sequences, and gives each the bits that it gets alone.
        """
