"""The engine's operations on the CPU: each works out its shapes and tasks, and launches a kernel."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numba
import numpy as np

from engine import shapes
from engine.backend import (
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
from engine.cpu.kernels import attention, kv_types, ranking, recurrent, rowwise
from engine.cpu.products import (
    activation_types,
    decode,
    matmul,
    matmul_int16,
    matvec,
    matvec_rounded,
    rounded_rows,
    shares,
    slabs,
)
from engine.cpu.runtime import launch, memory
from engine.cpu.runtime.tape import KernelCall, tape_of
from engine.cpu.simd.target import INSTRUCTION_SET, INTEGERS_ARE_FASTER, TILE_ROWS
from engine.options import FAST_PATHS, LLAMA_CPP
from engine.tensor_types import ACTIVATION_BLOCKS, activation_type, block_shape, is_quantised

Array = np.ndarray
_VALUES_A_TASK = 16384  # enough that claiming a task costs little beside it
_COMPARING_TURNS = 16  # of each thread. A task waits for its first row, and fetches the others ahead.


@cache
def _zeros(count: int, dtype: type = np.float32) -> Array:
    return np.zeros(count, dtype)


def _bias(matrix: Matrix) -> Array:
    return _zeros(matrix.rows) if matrix.bias is None else matrix.bias


def _decoder(matrix: Matrix) -> int:
    return launch.kernel_address(decode.decode_row, matrix.data, matrix.type_name)


def _tiling(matrix: Matrix, routing: Routing | None, out: Array, kept: int) -> tuple[int, int, tuple[Any, ...]]:
    """A batch product's tasks, the columns of each, and common arguments. A task keeps `kept` floats for a column."""
    threads = 1 if routing else numba.get_num_threads()  # experts' rows are in parts already, enough for all threads
    starts, columns = matmul.split_work(len(out), matrix.rows, kept, threads)
    starts, expert_bytes = (starts, 0) if routing is None else (routing.starts, matrix.data.strides[0])
    sizes = matrix.columns, matrix.rows, matrix.data.shape[-1], expert_bytes
    tasks = (len(starts) - 1) * -(-matrix.rows // columns)
    return tasks, columns, (matrix.data, _bias(matrix), out, starts, _decoder(matrix), *sizes)


class CpuBackend:
    """See `engine.backend.Backend` for what each operation computes."""

    name = "cpu"

    def describe(self) -> dict[str, str]:
        return {"backend": self.name, "instruction_set": INSTRUCTION_SET, "precision": "float32"}

    def with_activations(self, activations: str) -> Backend:
        if activations == LLAMA_CPP:
            return _AsLlamaCpp()
        return _Rounding() if activations in FAST_PATHS and INTEGERS_ARE_FASTER else CpuBackend()

    def memory_limit(self) -> int | None:
        return None

    def _launch(self, kernel: Callable[..., None], tasks: int, *arguments: Any) -> None:
        launch.run(launch.record(kernel, tasks, *arguments))

    def _launch_over(self, kernel: Callable[..., None], count: int, values_each: int, *arguments: Any) -> None:
        step = max(1, _VALUES_A_TASK // values_each)
        self._launch(kernel, -(-count // step), step, count, *arguments)

    def upload(self, values: np.ndarray) -> Array:
        return np.ascontiguousarray(values)

    def download(self, array: Array) -> np.ndarray:
        return array

    def write(self, array: Array, values: np.ndarray) -> None:
        array[...] = values

    def empty(self, shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
        return memory.empty(shape, dtype)

    def embed(self, table: Matrix, ids: Array) -> Array:
        out = self.empty(shapes.embed(table, ids))
        self._launch(
            decode.embed_row, len(ids), table.data, ids, out, _decoder(table), table.columns, table.data.shape[1]
        )
        return out

    def matmul(self, x: Array, matrix: Matrix, routing: Routing | None = None) -> Array:
        out, (weights, size) = self.empty(shapes.matmul(x, matrix, routing)), block_shape(matrix.type_name)
        step = matmul.block_depth(matrix.columns, weights)
        slab = matmul.slab_depth(matrix.columns, step)
        tasks, columns, common = _tiling(matrix, routing, out, slab)
        self._launch(matmul.multiply, tasks, x, *common, step, step // weights * size, slab, columns)
        return out

    def round_activations(self, x: Array, type_name: str) -> Array:
        shape, length = shapes.round_activations(x, type_name), ACTIVATION_BLOCKS[type_name]
        if type_name == "F32":
            return x
        out, kernel = self.empty(shape), activation_types.round_blocks if length > 1 else activation_types.round_floats
        self._launch_over(kernel, x.size // length, length, x, out, type_name)
        return out

    def norm(self, x: Array, size: int, eps: float, weight: Array | None, bias: Array | None = None) -> Array:
        out = self.empty(shapes.norm(x, size, weight, bias))
        self._launch_over(rowwise.norm, x.size // size, size, x, weight, bias, out, size, float(eps))
        return out

    def rotation(self, positions: Array, frequencies: Array, magnitude: float) -> Array:
        pairs, out = len(frequencies), self.empty(shapes.rotation(positions, frequencies))
        self._launch_over(rowwise.rotation, len(out), 16 * pairs, positions, frequencies, out, pairs, float(magnitude))
        return out

    def rope(self, x: Array, head_size: int, rotation: Array, adjacent: bool) -> Array:
        out, width, pairs = self.empty(shapes.rope(x, head_size, rotation)), x.shape[1], rotation.shape[1] // 2
        self._launch_over(rowwise.rope, len(x), width, x, rotation, out, width, head_size, pairs, adjacent)
        return out

    def hadamard(self, x: Array, size: int) -> Array:
        out = self.empty(shapes.hadamard(x, size))
        self._launch_over(kv_types.hadamard, x.size // size, size, x, out, size, size**-0.5)
        return out

    def round_to(self, type_name: str, x: Array) -> Array:
        out, (rows, size) = self.empty(shapes.round_to(type_name, x)), x.shape
        (length, dtype), codec = shapes.held_as(type_name, size), kv_types.codec(type_name)
        held = self.empty((rows, length), dtype)
        self._launch_over(kv_types.round_rows, rows, size, codec.write, codec.read, x, held, out, size, length)
        return out

    def attend(self, q: Array, k: Array, v: Array, batch: Batch, heads: Heads, past: Past | None) -> Array:
        out = self.empty(shapes.attend(q, k, v, batch, heads, past))
        chunks = attention.query_chunks(batch.lengths, heads.count // heads.kv_count)
        past = past or Past(k[None], v[None])  # never read
        self._launch(
            attention.attend_batch,
            len(chunks) * heads.kv_count,
            *(q, k, v, past.keys, past.values, kv_types.codec(past.type_name).read, batch.positions, chunks, out),
            *(heads.count, heads.kv_count, heads.size, heads.reach, *past.keys.shape[1:], float(heads.scale)),
            heads.sinks,
        )
        return out

    def remember(self, past: Past, k: Array, v: Array, batch: Batch) -> None:
        (kv_heads, capacity, length), size = past.keys.shape, past.head_size
        shapes.keys_and_values(k, v, batch, kv_heads, size, past)
        self._launch(
            attention.remember,
            1,
            *(k, v, past.keys, past.values, kv_types.codec(past.type_name).write, batch.positions),
            *(len(k), kv_heads, size, capacity, length),
        )

    def convolve(self, x: Array, batch: Batch, taps: Array, bias: Array | None, state: State | None) -> Array:
        out, width, held = self.empty(shapes.convolve(x, batch, taps, bias, state)), x.shape[1], len(taps) - 1
        inputs, step = state.inputs if state else self.empty((held, width)), recurrent.CHANNELS_A_TASK
        for rows in shapes.sequences(batch):
            self._launch(
                recurrent.convolve,
                -(-width // step),
                *(step, width, x[rows], batch.positions[rows], taps, _zeros(width) if bias is None else bias, inputs),
                *(out[rows], rows.stop - rows.start, width, held),
            )
        return out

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
        out, gated = self.empty(shapes.scan(q, k, v, steps, betas, batch, rule, state)), self.empty((*steps.shape, 2))
        matrix = state.matrix if state else self.empty((rule.heads, rule.key_size, rule.value_size))
        self._launch_over(recurrent.gates, steps.size, 64, steps, betas, rule.rates, rule.step_bias, gated, rule.heads)
        for rows in shapes.sequences(batch):
            self._launch(
                recurrent.scan,
                rule.heads * -(-rule.value_size // recurrent.STRIP),
                *(q[rows], k[rows], v[rows], gated[rows], betas, rule.skip, batch.positions[rows], matrix, out[rows]),
                *(rows.stop - rows.start, rule.heads, rule.groups, rule.run, rule.key_size, rule.value_size),
            )
        return out

    def _apply(self, function: str, parameters: tuple[float, ...], x: Array, times: Any, plus: Any) -> Array:
        out = self.empty(shapes.elementwise(function, parameters, x, times, plus))
        formula = getattr(rowwise, function), np.array(parameters, np.float32)
        self._launch_over(rowwise.apply, x.size, 1, *formula, x, times, plus, out)
        return out

    def activate(self, kind: Activation, x: Array, times: Array | None = None, *parameters: float) -> Array:
        return self._apply(kind, parameters, x, times, None)

    def add(self, x: Array, y: Array, y_scale: float = 1.0) -> Array:
        return self._apply("scaled", (y_scale,), y, None, x)

    def scale(self, x: Array, factor: float) -> Array:
        return self._apply("scaled", (factor,), x, None, None)

    def columns(self, x: Array, start: int, count: int) -> Array:
        out = self.empty(shapes.columns(x, start, count))
        self._launch_over(rowwise.gather, len(x), count, x[:, start:], None, out, x.shape[1], count)
        return out

    def stack(self, parts: Sequence[Array]) -> Array:
        out, first = self.empty(shapes.stack(parts)), 0
        for part in parts:
            rows, width = part.shape
            self._launch_over(rowwise.gather, rows, width, part, None, out[first:], width, width)
            first += rows
        return out

    def beside(self, x: Array, y: Array) -> Array:
        out = self.empty(shapes.beside(x, y))
        self._launch_over(rowwise.beside, *out.shape, x, y, out, x.shape[1], y.shape[1])
        return out

    def reshape(self, x: Array, width: int) -> Array:
        return x.reshape(shapes.reshape(x, width))

    def take(self, x: Array, indices: Array) -> Array:
        out = self.empty(shapes.take(x, indices))
        self._launch_over(rowwise.gather, *out.shape, x, indices, out, x.shape[1], x.shape[1])
        return out

    def scale_rows(self, x: Array, factors: Array) -> Array:
        out = self.empty(shapes.scale_rows(x, factors))
        self._launch_over(rowwise.scale_rows, *x.shape, x, factors, out, x.shape[1])
        return out

    def route(self, scores: Array, used: int, expert_scales: Array | None, gating: Gating | None = None) -> Routing:
        routing, (rows, count) = shapes.empty_routing(self, scores, used, expert_scales, gating), scores.shape
        ranked: tuple[Array, Array | None] = scores, None
        if gating:
            odds, preferences = self.empty(scores.shape), self.empty(scores.shape)
            rules = count, gating.sigmoid, gating.groups, gating.groups_used
            self._launch_over(ranking.gate, rows, 16 * count, scores, gating.bias, odds, preferences, *rules)
            ranked = preferences, odds
        normalised = not gating or gating.normalised
        self._launch(ranking.route, 1, *ranked, expert_scales, *vars(routing).values(), rows, count, used, normalised)
        return routing

    def dispatch(self, x: Array, routing: Routing) -> Array:
        shapes.dispatch(x, routing)
        return self.take(x, routing.sources)

    def combine(self, y: Array, routing: Routing) -> Array:
        (rows, used), width = routing.slots.shape, y.shape[1]
        out = self.empty(shapes.combine(y, routing))
        self._launch_over(rowwise.combine, rows, used * width, y, routing.slots, routing.weights, out, used, width)
        return out

    def compare(self, parent: Array, variant: Array, targets: Array) -> Comparison:
        rows, vocabulary = shapes.compare(parent, variant, targets)
        top_ids, top_logprobs = np.empty((rows, 2, TOP_TOKENS), np.int32), np.empty((rows, 2, 2, TOP_TOKENS))
        comparison = Comparison(np.empty(rows), top_ids, top_logprobs, np.empty((rows, 2)))
        step = max(1, rows // (_COMPARING_TURNS * numba.get_num_threads()))
        arguments = parent, variant, targets, *vars(comparison).values(), vocabulary
        self._launch(ranking.compare, -(-rows // step), step, rows, *arguments)
        return comparison

    def capture(self, step: Callable[[Backend], Array], activations: str) -> Callable[[], np.ndarray]:
        return _Recorder(activations).record(step)


class _Rounding(CpuBackend):
    """The fast path for batches. F32 matrices stay exact: in a file of other types they are the routers."""

    def describe(self) -> dict[str, str]:
        return super().describe() | {"precision": "int16"}

    def matmul(self, x: Array, matrix: Matrix, routing: Routing | None = None) -> Array:
        if matrix.type_name == "F32":
            return super().matmul(x, matrix, routing)
        out, (rows, depth) = self.empty(shapes.matmul(x, matrix, routing)), x.shape
        rounded = self.empty((-(-depth // slabs.SLAB) * rows + TILE_ROWS, matmul_int16.SLAB_LENGTH))
        self._launch_over(matmul_int16.round_rows, rows, depth, x, rounded, rows, depth)
        weights, size = block_shape(matrix.type_name)
        tasks, columns, common = _tiling(matrix, routing, out, max(slabs.MAX_DEPTH, min(depth, slabs.SLAB) // 2))
        self._launch(
            matmul_int16.multiply_rounded, tasks, rounded, rows, *common, slabs.MAX_DEPTH // weights * size, columns
        )
        return out


class _AsLlamaCpp(CpuBackend):
    """Rounds each product's input as llama.cpp does, and then takes the fast path, whose own steps are far finer."""

    def describe(self) -> dict[str, str]:
        return self.with_activations("int16").describe() | {"activations": LLAMA_CPP}

    def matmul(self, x: Array, matrix: Matrix, routing: Routing | None = None) -> Array:
        rounded = self.round_activations(x, activation_type(matrix.type_name))
        return self.with_activations("int16").matmul(rounded, matrix, routing)


class _Recorder(CpuBackend):
    """Writes one token's operations on a tape instead of running them, with the kernels that suit a single row."""

    def __init__(self, activations: str) -> None:
        self._activations = activations
        self._calls: list[KernelCall] = []
        self._derived: dict[tuple[str, int], Any] = {}  # by the input's identity, for matrices that share an input

    def record(self, step: Callable[[Backend], Array]) -> Callable[[], np.ndarray]:
        result = step(self)
        return partial(self._replay, tape_of(self._calls), result)

    def _replay(self, tape: bytes, result: Array) -> np.ndarray:
        """A method, so that the arrays to which the tape points live as long as it."""
        launch.run(tape)
        return result

    def _launch(self, kernel: Callable[..., None], tasks: int, *arguments: Any) -> None:
        self._calls.append(KernelCall(kernel, tasks, arguments))

    def _arranged(self, x: Array) -> tuple[Array, Array]:
        if ("arranged", id(x)) not in self._derived:
            rows, depth = x.shape
            parts = self._derived["arranged", id(x)] = self.empty(x.shape), self.empty((rows, depth // matvec.RUN))
            self._launch(matvec.arrange, rows, x, *parts, depth)
        return self._derived["arranged", id(x)]

    def _as_llama_cpp(self, x: Array, type_name: str) -> Array:
        if (key := (f"as {type_name}", id(x))) not in self._derived:
            self._derived[key] = self.round_activations(x, type_name)
        return self._derived[key]

    def _rounded(self, x: Array, layout: str, integers: str) -> Array:
        if (key := (f"{integers} for {layout}", id(x))) not in self._derived:
            (rows, depth), length = x.shape, rounded_rows.rounded_length(x.shape[1], integers)
            self._derived[key] = self.empty((rows, length))
            kernel = rounded_rows.round_to_int8 if integers == "int8" else rounded_rows.round_to_int16
            self._launch(kernel, rows, x, self._derived[key], layout, integers, depth, length)
        return self._derived[key]

    def matmul(self, x: Array, matrix: Matrix, routing: Routing | None = None) -> Array:
        kind, depth, width, row_bytes = matrix.type_name, matrix.columns, matrix.rows, matrix.data.shape[-1]
        if self._activations == LLAMA_CPP:
            x = self._as_llama_cpp(x, activation_type(kind))
        if depth % block_shape(kind)[0]:
            return super().matmul(x, matrix, routing)
        out, threads = self.empty(shapes.matmul(x, matrix, routing)), numba.get_num_threads()
        if routing is None:
            experts, starts, expert_bytes = _zeros(1, np.int32), np.array([0, len(x)], np.int32), 0
        else:
            experts, starts, expert_bytes = routing.experts, routing.starts, matrix.data.strides[0]
        edges = shares.task_edges(len(experts), width * row_bytes, threads)
        tasks, common = len(edges) - 1, (decode.HALVES, matrix.data, _bias(matrix), out, experts, starts, kind)
        if self._activations != "float32" and matvec_rounded.suits(kind, depth, width):
            integers = rounded_rows.kind_for(kind, self._activations)
            x = self._rounded(x, rounded_rows.layout_of(kind), integers) if is_quantised(kind) else x
            tokens = len(x if routing is None else routing.slots)
            crowd = matvec_rounded.crowd_of(tokens) if routing is None or tokens == 1 else "many"
            sizes = x.shape[1], width, row_bytes, expert_bytes
            self._launch(matvec_rounded.multiply_rows, tasks, x, *common, integers, crowd, *sizes, edges)
        else:
            inputs, step = (self._arranged(x), 1 / matvec.GAIN) if is_quantised(kind) else ((x, x), 1.0)  # no sums
            self._launch(matvec.multiply_vectors, tasks, *inputs, *common, depth, width, expert_bytes, edges, step)
        return out

    def attend(self, q: Array, k: Array, v: Array, batch: Batch, heads: Heads, past: Past | None) -> Array:
        assert past is not None
        out, capacity = self.empty(shapes.attend(q, k, v, batch, heads, past)), past.keys.shape[1]
        shapes.require(len(q) == 1 and capacity <= heads.reach, "one token, and a cache no longer than its window")
        if ("remembered", id(past)) not in self._derived:
            self._derived["remembered", id(past)] = past
            super().remember(past, k, v, batch)
        codec, group = kv_types.codec(past.type_name), heads.count // heads.kv_count
        together = attention.heads_together(heads.count, group, numba.get_num_threads())
        self._launch(
            attention.attend_token,
            heads.count // together,
            *(q, past.keys, past.values, codec.dot, codec.mix, batch.positions, out),
            *(group, together, heads.size, *past.keys.shape[1:], float(heads.scale)),
            memory.CACHE_LINE // past.keys.itemsize,
            heads.sinks,
        )
        return out

    def remember(self, past: Past, k: Array, v: Array, batch: Batch) -> None:
        """Already done by `attend`: one token replaces only an entry that has left its window."""
        shapes.keys_and_values(k, v, batch, past.keys.shape[0], past.head_size, past)
