"""Each operation as its formula: worked out in float64, and rounded once to float32. Speed and memory do not count."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import gguf
import numpy as np

from engine.backend import (
    NO_MASS_NATS,
    TOP_TOKENS,
    Activation,
    Backend,
    Batch,
    Comparison,
    Gating,
    Heads,
    Matrix,
    Past,
    Routing,
    ScanRule,
    State,
)
from engine.options import LLAMA_CPP
from engine.reference.activations import ACTIVATIONS, gelu_from_table
from engine.reference.gating import preferences, probabilities, weights
from engine.reference.rounding import round_activations
from engine.tensor_types import activation_type

Array = np.ndarray


def _wide(x: Array) -> Array:
    return x.astype(np.float64)


def _rounded(x: Array) -> Array:
    return np.ascontiguousarray(x, np.float32)


def _decoded(matrix: Matrix, index: Any = ...) -> Array:
    return gguf.dequantize(matrix.data[index], gguf.GGMLQuantizationType[matrix.type_name])


def _stored(type_name: str, x: Array) -> Array:
    return gguf.quantize(x, gguf.GGMLQuantizationType[type_name])


def _read(type_name: str, stored: Array) -> Array:
    return gguf.dequantize(stored, gguf.GGMLQuantizationType[type_name])


def _log_softmax(x: Array) -> Array:
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _best(scores: Array, count: int) -> Array:
    """The indices of the largest scores: best first, and the lower on a tie."""
    return np.argsort(-scores, kind="stable")[..., :count]


def _attention(q: Array, k: Array, v: Array, heads: Heads) -> Array:
    """Of one sequence, in [rows, heads, head size]. The queries are those of the last rows of k and v."""
    k, v = (np.repeat(x, heads.count // heads.kv_count, axis=1) for x in (k, v))
    age = np.subtract.outer(np.arange(len(k) - len(q), len(k)), np.arange(len(k)))
    scores = np.einsum("qhd,khd->hqk", q, k, optimize=True) * heads.scale
    scores = np.where((age >= 0) & (age < heads.reach), scores, -np.inf)
    if heads.sinks is not None:
        scores = np.dstack([scores, np.repeat(heads.sinks[:, None], len(q), 1)])
    return np.einsum("hqk,khd->qhd", np.exp(_log_softmax(scores))[..., : len(k)], v, optimize=True)


class ReferenceBackend:
    """With `gelu_table`, GELU is rounded as llama.cpp rounds it, for comparing the two."""

    name = "reference"

    def __init__(self, gelu_table: bool = False, activations: str = "float32") -> None:
        self._gelu_table, self._as_llama_cpp = gelu_table, activations == LLAMA_CPP
        self._activations = ACTIVATIONS | {"gelu": gelu_from_table} if gelu_table else ACTIVATIONS

    def describe(self) -> dict[str, str]:
        exact = {"backend": self.name, "instruction_set": f"NumPy {np.__version__}", "precision": "float32"}
        return exact | {"activations": LLAMA_CPP} if self._as_llama_cpp else exact

    def with_activations(self, activations: str) -> Backend:
        return ReferenceBackend(self._gelu_table, activations)

    def memory_limit(self) -> int | None:
        return None

    def upload(self, values: np.ndarray) -> Array:
        return values.copy()

    def download(self, array: Array) -> np.ndarray:
        return array

    def write(self, array: Array, values: np.ndarray) -> None:
        array[...] = values

    def empty(self, shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
        return np.zeros(shape, dtype)

    def embed(self, table: Matrix, ids: Array) -> Array:
        return _decoded(table, ids)

    def matmul(self, x: Array, matrix: Matrix, routing: Routing | None = None) -> Array:
        if self._as_llama_cpp:
            x = round_activations(x, activation_type(matrix.type_name))
        if routing is None:
            product = _wide(x) @ _decoded(matrix).T
        else:
            by_expert = np.split(_wide(x), routing.starts[1:-1])
            product = np.concatenate([rows @ _decoded(matrix, expert).T for expert, rows in enumerate(by_expert)])
        return _rounded(product if matrix.bias is None else product + matrix.bias)

    def round_activations(self, x: Array, type_name: str) -> Array:
        return round_activations(x, type_name)

    def norm(self, x: Array, size: int, eps: float, weight: Array | None, bias: Array | None = None) -> Array:
        runs = _wide(x).reshape(-1, size)
        if bias is not None:
            runs -= runs.mean(1, keepdims=True)
        runs /= np.sqrt((runs * runs).mean(1, keepdims=True) + eps)
        return _rounded(runs * (1 if weight is None else weight) + (0 if bias is None else bias)).reshape(x.shape)

    def rotation(self, positions: Array, frequencies: Array, magnitude: float) -> Array:
        angles = np.outer(positions, frequencies)
        return _rounded(magnitude * np.hstack([np.cos(angles), np.sin(angles)]))

    def rope(self, x: Array, head_size: int, rotation: Array, adjacent: bool) -> Array:
        heads, (cos, sin) = _wide(x).reshape(len(x), -1, head_size), np.split(rotation[:, None], 2, axis=-1)
        j = np.arange(cos.shape[-1])
        first, second = (2 * j, 2 * j + 1) if adjacent else (j, j + len(j))
        a, b = heads[..., first], heads[..., second]
        heads[..., first], heads[..., second] = a * cos - b * sin, a * sin + b * cos
        return _rounded(heads).reshape(x.shape)

    def hadamard(self, x: Array, size: int) -> Array:
        matrix = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (size.bit_length() - 1)) / np.sqrt(size)
        return _rounded(_wide(x).reshape(-1, size) @ matrix).reshape(x.shape)

    def round_to(self, type_name: str, x: Array) -> Array:
        return _read(type_name, _stored(type_name, x))

    def attend(self, q: Array, k: Array, v: Array, batch: Batch, heads: Heads, past: Past | None) -> Array:
        q, k, v = (_wide(x).reshape(len(x), -1, heads.size) for x in (q, k, v))
        mixed = np.empty_like(q)
        for start, stop in pairwise(np.cumsum([0, *batch.lengths])):
            keys, values = k[start:stop], v[start:stop]
            if past is not None:
                first = int(batch.positions[start])
                places = np.arange(max(0, first - heads.reach + 1), first) % past.keys.shape[1]
                keys = np.concatenate([_read(past.type_name, past.keys)[:, places].swapaxes(0, 1), keys])
                values = np.concatenate([_read(past.type_name, past.values)[:, places].swapaxes(0, 1), values])
            mixed[start:stop] = _attention(q[start:stop], keys, values, heads)
        return _rounded(mixed).reshape(len(q), -1)

    def remember(self, past: Past, k: Array, v: Array, batch: Batch) -> None:
        kv_heads, capacity, _ = past.keys.shape
        for position, key, value in zip(batch.positions, k, v, strict=True):
            past.keys[:, position % capacity] = _stored(past.type_name, key.reshape(kv_heads, -1))
            past.values[:, position % capacity] = _stored(past.type_name, value.reshape(kv_heads, -1))

    def convolve(self, x: Array, batch: Batch, taps: Array, bias: Array | None, state: State | None) -> Array:
        out = np.empty(x.shape)
        for start, stop in pairwise(np.cumsum([0, *batch.lengths])):
            before = state.inputs if state and batch.positions[start] else np.zeros_like(taps[1:])
            seen = _wide(np.concatenate([before, x[start:stop]]))
            out[start:stop] = sum(seen[j : j + stop - start] * tap for j, tap in enumerate(taps))
            if state:
                state.inputs[...] = seen[stop - start :]
        return _rounded(out if bias is None else out + bias)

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
        groups = np.arange(rule.heads) // rule.run % rule.groups
        q, k = (_wide(x).reshape(len(x), rule.groups, -1)[:, groups] for x in (q, k))
        v, steps = _wide(v).reshape(len(v), rule.heads, -1), np.logaddexp(0, _wide(steps) + rule.step_bias)
        out, matrix = np.empty_like(v), _wide(np.asarray(state.matrix if state else 0))
        for t, position in enumerate(batch.positions):
            if position == 0:
                matrix = np.zeros((rule.heads, rule.key_size, rule.value_size))
            matrix *= np.exp(steps[t] * rule.rates)[:, None, None]
            if betas is None:
                written = steps[t, :, None] * v[t]
            else:
                sigmoid = np.exp(-np.logaddexp(0, -_wide(betas[t, :, None])))
                written = sigmoid * (v[t] - np.einsum("hk,hkv->hv", k[t], matrix))
            matrix += np.einsum("hk,hv->hkv", k[t], written)
            out[t] = np.einsum("hk,hkv->hv", q[t], matrix)
        if state and state.matrix is not None:
            state.matrix[...] = matrix
        return _rounded(out if rule.skip is None else out + rule.skip[:, None] * v).reshape(len(v), -1)

    def activate(self, kind: Activation, x: Array, times: Array | None = None, *parameters: float) -> Array:
        return _rounded(self._activations[kind](_wide(x), *parameters) * (1 if times is None else times))

    def add(self, x: Array, y: Array, y_scale: float = 1.0) -> Array:
        return _rounded(x + _wide(y) * y_scale)

    def scale(self, x: Array, factor: float) -> Array:
        return _rounded(_wide(x) * factor)

    def columns(self, x: Array, start: int, count: int) -> Array:
        return x[:, start : start + count].copy()

    def stack(self, parts: Sequence[Array]) -> Array:
        return np.concatenate(parts)

    def beside(self, x: Array, y: Array) -> Array:
        return np.hstack([x, y])

    def reshape(self, x: Array, width: int) -> Array:
        return x.reshape(-1, width)

    def take(self, x: Array, indices: Array) -> Array:
        return x[indices]

    def scale_rows(self, x: Array, factors: Array) -> Array:
        return x * factors

    def route(self, scores: Array, used: int, expert_scales: Array | None, gating: Gating | None = None) -> Routing:
        if gating:
            chosen = _best(preferences(scores, gating), used)
            shares = weights(np.take_along_axis(probabilities(scores, gating), chosen, 1), gating)
        else:
            chosen = _best(scores, used)
            shares = np.exp(_log_softmax(_wide(np.take_along_axis(scores, chosen, 1))))
        choice_in_slot = np.argsort(chosen.ravel(), kind="stable")
        experts = chosen.ravel()[choice_in_slot]
        return Routing(
            slots=np.argsort(choice_in_slot).reshape(chosen.shape).astype(np.int32),
            weights=_rounded(shares if expert_scales is None else shares * expert_scales[chosen]),
            sources=(choice_in_slot // used).astype(np.int32),
            experts=experts.astype(np.int32),
            starts=np.searchsorted(experts, np.arange(scores.shape[1] + 1)).astype(np.int32),
        )

    def dispatch(self, x: Array, routing: Routing) -> Array:
        return x[routing.sources]

    def combine(self, y: Array, routing: Routing) -> Array:
        return _rounded((_wide(y)[routing.slots] * routing.weights[..., None]).sum(1))

    def compare(self, parent: Array, variant: Array, targets: Array) -> Comparison:
        logits = _wide(np.stack([parent, variant], axis=1))  # [rows, side, vocabulary]
        with np.errstate(invalid="ignore"):
            logprobs, top = _log_softmax(logits), _best(logits, TOP_TOKENS)
            massless = logprobs[:, 0] < logprobs[:, 0].max(1, keepdims=True) - NO_MASS_NATS
            kld = np.where(massless, 0, np.exp(logprobs[:, 0]) * (logprobs[:, 0] - logprobs[:, 1])).sum(1)
        return Comparison(
            kld=np.where(np.isnan(logprobs).any((1, 2)), np.nan, kld),
            top_ids=top.astype(np.int32),
            top_logprobs=np.take_along_axis(logprobs[:, None], top[:, :, None], -1),
            target_logprobs=logprobs[np.arange(len(logits)), :, targets],
        )

    def capture(self, step: Callable[[Backend], Array], activations: str) -> Callable[[], np.ndarray]:
        return lambda: step(self.with_activations(activations))
