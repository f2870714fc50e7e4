"""The engine's operations on a GPU: each works out its shapes, and queues kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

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
from engine.compiling import say_once
from engine.cuda import products
from engine.cuda.attention import attend_batch, attend_token
from engine.cuda.device import Device, Launch, StaticInt
from engine.cuda.device import DeviceArray as Array
from engine.cuda.kernels import activation_types, kv_types, ranking, recurrent, rowwise
from engine.cuda.launching import Launcher, threads_for
from engine.cuda.layout import THREADS, TILE, WARP, round_up
from engine.cuda.memory import Memory, RowPanel
from engine.graph import dependencies
from engine.options import LLAMA_CPP
from engine.tensor_types import ACTIVATION_BLOCKS, activation_type
from surgery.support.console import human_bytes

_WEIGHTS_ROOM = 2 << 30  # an expanded panel, a sublayer, and a large head
_CODE_BITS = {"Q8_0": StaticInt(8), "Q4_0": StaticInt(4)}


class CudaBackend(Launcher):
    """See `engine.backend.Backend` for what each operation computes."""

    name = "cuda"

    def __init__(
        self, device: Device, memory: Memory, precision: str = "float32", activations: str = "float32"
    ) -> None:
        super().__init__(device, memory)
        self.precision, self._as_llama_cpp = precision, activations == LLAMA_CPP

    def describe(self) -> dict[str, str]:
        exact = {"backend": self.name, "instruction_set": self.device.description, "precision": self.precision}
        return exact | {"activations": LLAMA_CPP} if self._as_llama_cpp else exact

    def with_activations(self, activations: str) -> Backend:
        if self._as_llama_cpp == (activations == LLAMA_CPP):
            return self
        return CudaBackend(self.device, self.memory, self.precision, activations)

    def memory_limit(self) -> int | None:
        return self.memory.budget - min(self.memory.budget // 2, _WEIGHTS_ROOM)

    def _fill_rows(self, rows: Array, table: Matrix, ids: Array) -> None:
        self.write(rows, table.data[self.download(ids)])

    def embed(self, table: Matrix, ids: Array) -> Array:
        """Only the rows wanted cross the bus: a table can take gigabytes."""
        count, width = shapes.embed(table, ids)
        rows, panel = self.empty((count, table.data.shape[1]), np.uint8), RowPanel(table, 0, table.rows)
        self._fill_rows(rows, table, ids)
        tiles = self.empty((round_up(count, TILE), panel.shape[2]), np.uint8)
        self.queue(panel.interleaving(tiles, rows))
        out = products.expanded(self, panel, tiles, count, np.float32)
        return out if panel.depth == width else self.columns(out, 0, width)

    def matmul(self, x: Array, matrix: Matrix, routing: Routing | None = None) -> Array:
        out = self.empty(shapes.matmul(x, matrix, routing))
        x = self.round_activations(x, activation_type(matrix.type_name)) if self._as_llama_cpp else x
        for panel in self.memory.panels(matrix):
            bias = None if matrix.bias is None else matrix.bias[panel.first : panel.first + panel.rows]
            with self.memory.using(panel) as tiles:
                self._multiply(x, routing, panel, tiles, bias, out)
        return out

    def _multiply(
        self, x: Array, routing: Routing | None, panel: RowPanel, tiles: Array, bias: Any, out: Array
    ) -> None:
        if routing is None:
            products.multiply_dense(self, x, panel, tiles, bias, out, self.precision)
        else:
            products.multiply_experts(self, x, routing, panel, tiles, bias, out, self.precision)

    def round_activations(self, x: Array, type_name: str) -> Array:
        shape, length = shapes.round_activations(x, type_name), ACTIVATION_BLOCKS[type_name]
        if type_name == "F32":
            return x
        out, count = self.empty(shape), x.size // length
        if length == 1:
            self.launch_threads(activation_types.round_floats, count, x, out, count, type_name == "F16")
        else:
            has_half_scale = type_name != "Q8_K"
            self.launch_threads(activation_types.round_blocks, count * WARP, x, out, count, length, has_half_scale)
        return out

    def norm(self, x: Array, size: int, eps: float, weight: Array | None, bias: Array | None = None) -> Array:
        out, runs = self.empty(shapes.norm(x, size, weight, bias)), x.size // size
        threads = threads_for(size)
        constants = map(StaticInt, (size, threads, -(-size // threads)))
        self.launch(rowwise.norm, runs, threads, x, weight, bias, out, runs, float(eps), *constants)
        return out

    def rotation(self, positions: Array, frequencies: Array, magnitude: float) -> Array:
        out, rows, pairs = self.empty(shapes.rotation(positions, frequencies)), len(positions), len(frequencies)
        self.launch_threads(rowwise.rotation, rows * pairs, positions, frequencies, out, rows, pairs, float(magnitude))
        return out

    def rope(self, x: Array, head_size: int, rotation: Array, adjacent: bool) -> Array:
        out, count, pairs = self.empty(shapes.rope(x, head_size, rotation)), x.size // head_size, rotation.shape[1] // 2
        threads = min(THREADS, round_up(pairs, WARP))
        self.launch(rowwise.rope, count, threads, x, rotation, out, count, count // len(x), head_size, pairs, adjacent)
        return out

    def hadamard(self, x: Array, size: int) -> Array:
        out, runs, each = self.empty(shapes.hadamard(x, size)), x.size // size, size // WARP
        constants = StaticInt(each), StaticInt(each.bit_length() - 1)
        self.launch_threads(kv_types.hadamard, runs * WARP, x, out, runs, size**-0.5, *constants)
        return out

    def round_to(self, type_name: str, x: Array) -> Array:
        shape, (length, dtype) = shapes.round_to(type_name, x), shapes.held_as(type_name, x.shape[1])
        if type_name == "F32":
            return x
        out = self.empty(shape)
        if type_name in _CODE_BITS:
            held, blocks = self.empty((len(x), length), dtype), x.size // kv_types.GROUP
            self.launch_threads(kv_types.quantise, blocks, x, None, held, blocks, 0, 0, 0, _CODE_BITS[type_name])
            self.launch_threads(kv_types.widen, x.size, type_name, held, out, x.size)
        else:
            self.launch_threads(kv_types.round_halves, x.size, x, out, x.size)
        return out

    def attend(self, q: Array, k: Array, v: Array, batch: Batch, heads: Heads, past: Past | None) -> Array:
        out = self.empty(shapes.attend(q, k, v, batch, heads, past))
        attend_batch(self, q, k, v, batch, heads, past or Past(k, v), out)
        return out

    def remember(self, past: Past, k: Array, v: Array, batch: Batch) -> None:
        (kv_heads, capacity, _), size = past.keys.shape, past.head_size
        shapes.keys_and_values(k, v, batch, kv_heads, size, past)
        k, v, positions = k[-capacity:], v[-capacity:], batch.positions[-capacity:]
        if past.quantised:
            blocks = k.size // kv_types.GROUP
            layout = kv_heads, size // kv_types.GROUP, capacity, _CODE_BITS[past.quantised]
            for x, held in ((k, past.keys), (v, past.values)):
                self.launch_threads(kv_types.quantise, blocks, x, positions, held, blocks, *layout)
        else:
            self.launch_threads(
                kv_types.remember, k.size, k, v, past.keys, past.values, positions, len(k), kv_heads, size, capacity
            )

    def convolve(self, x: Array, batch: Batch, taps: Array, bias: Array | None, state: State | None) -> Array:
        out, width, held = self.empty(shapes.convolve(x, batch, taps, bias, state)), x.shape[1], len(taps) - 1
        inputs = state.inputs if state else self.empty((max(1, held), width))
        for rows in shapes.sequences(batch):
            arrays = x[rows], batch.positions[rows], taps, bias, inputs, out[rows]
            self.launch_threads(recurrent.convolve, width, *arrays, rows.stop - rows.start, width, held)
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
        self.launch_threads(
            recurrent.gates, steps.size, steps, betas, rule.rates, rule.step_bias, gated, steps.size, rule.heads
        )
        for rows in shapes.sequences(batch):
            self.launch_threads(
                recurrent.scan,
                rule.heads * rule.value_size * WARP,
                *(q[rows], k[rows], v[rows], gated[rows], rule.skip, batch.positions[rows], matrix, out[rows]),
                *(rows.stop - rows.start, rule.heads, rule.groups, rule.run, rule.value_size),
                *map(StaticInt, (betas is not None, rule.key_size, -(-rule.key_size // WARP))),
            )
        return out

    def _apply(self, function: str, parameters: tuple[float, ...], x: Array, times: Any, plus: Any) -> Array:
        out = self.empty(shapes.elementwise(function, parameters, x, times, plus))
        index, four = rowwise.FUNCTIONS.index(function), [*map(float, parameters), 0.0, 0.0, 0.0, 0.0][:4]
        self.launch_threads(rowwise.apply, x.size, index, x, times, plus, out, x.size, *four)
        return out

    def activate(self, kind: Activation, x: Array, times: Array | None = None, *parameters: float) -> Array:
        return self._apply(kind, parameters, x, times, None)

    def add(self, x: Array, y: Array, y_scale: float = 1.0) -> Array:
        return self._apply("scaled", (y_scale,), y, None, x)

    def scale(self, x: Array, factor: float) -> Array:
        return self._apply("scaled", (factor,), x, None, None)

    def columns(self, x: Array, start: int, count: int) -> Array:
        out = self.empty(shapes.columns(x, start, count))
        self.copy_rows(x.flat(start), None, None, out, out.shape, x.shape[1], count)
        return out

    def stack(self, parts: Sequence[Array]) -> Array:
        out, first = self.empty(shapes.stack(parts)), 0
        for part in parts:
            self.copy_rows(part, None, None, out[first:], part.shape, out.shape[1], out.shape[1])
            first += len(part)
        return out

    def beside(self, x: Array, y: Array) -> Array:
        out = self.empty(shapes.beside(x, y))
        for start, part in ((0, x), (x.shape[1], y)):
            self.copy_rows(part, None, None, out.flat(start), part.shape, part.shape[1], out.shape[1])
        return out

    def reshape(self, x: Array, width: int) -> Array:
        return replace(x, shape=shapes.reshape(x, width))

    def take(self, x: Array, indices: Array) -> Array:
        out = self.empty(shapes.take(x, indices))
        self.copy_rows(x, indices, None, out, out.shape, x.shape[1], x.shape[1])
        return out

    def scale_rows(self, x: Array, factors: Array) -> Array:
        out = self.empty(shapes.scale_rows(x, factors))
        self.launch_threads(rowwise.scale_rows, x.size, x, factors, out, x.size, x.shape[1])
        return out

    def route(self, scores: Array, used: int, expert_scales: Array | None, gating: Gating | None = None) -> Routing:
        routing, (rows, count) = shapes.empty_routing(self, scores, used, expert_scales, gating), scores.shape
        chosen, lists = self.empty((rows, used), np.int32), (routing.sources, routing.experts, routing.starts)
        ranked: tuple[Array, Array | None] = scores, None
        if gating:
            odds, preferences, merits = (self.empty((rows, width)) for width in (count, count, gating.groups))
            rules = rows, count, gating.sigmoid, gating.groups, gating.groups_used
            threads = min(THREADS, round_up(count, WARP))
            self.launch(ranking.gate, rows, threads, scores, gating.bias, odds, preferences, merits, *rules)
            ranked = preferences, odds
        sizes = rows, count, used, not gating or gating.normalised
        self.launch_threads(
            ranking.choose_experts, rows * WARP, *ranked, expert_scales, chosen, routing.weights, *sizes
        )
        threads = threads_for(rows * used)
        self.launch(ranking.assign_slots, count + 1, threads, chosen, routing.slots, *lists, rows * used, count, used)
        return routing

    def dispatch(self, x: Array, routing: Routing) -> Array:
        shapes.dispatch(x, routing)
        return self.take(x, routing.sources)

    def combine(self, y: Array, routing: Routing) -> Array:
        out, (rows, used) = self.empty(shapes.combine(y, routing)), routing.slots.shape
        self.launch_threads(rowwise.combine, out.size, y, routing.slots, routing.weights, out, rows, used, y.shape[1])
        return out

    def compare(self, parent: Array, variant: Array, targets: Array) -> Comparison:
        rows, vocabulary = shapes.compare(parent, variant, targets)
        ids, results = self.empty((rows, 2, TOP_TOKENS), np.int32), self.empty((rows, 3 + 4 * TOP_TOKENS), np.float64)
        self.launch(
            ranking.compare, rows, threads_for(vocabulary), parent, variant, targets, ids, results, rows, vocabulary
        )
        values = self.download(results)
        return Comparison(values[:, 0], self.download(ids), values[:, 3:].reshape(rows, 2, 2, -1), values[:, 1:3])

    def capture(self, step: Callable[[Backend], Array], activations: str) -> Callable[[], np.ndarray]:
        """Activations stay float32 even if integers are allowed: memory, not arithmetic, bounds a token here."""
        return capture(self, step, activations)


def capture(ops: CudaBackend, step: Callable[[Backend], Array], activations: str) -> Callable[[], np.ndarray]:
    """A graph needs every weight at a fixed address. Where they do not fit, each token is queued anew."""
    try:
        return _GraphRecorder(ops.device, ops.memory, activations).record(step)
    except MemoryError:
        pass  # left before going on, so that the exception lets go of the recorder and of what it holds
    say_once(
        f"The model does not fit in {human_bytes(ops.memory.budget)} of GPU memory. Its first blocks stay there and "
        "the rest are sent again for every token, so --device cpu may be faster."
    )
    single = _SingleRow(ops.device, ops.memory, activations=activations)
    return lambda: single.download(step(single))


class _SingleRow(CudaBackend):
    """With the kernels that suit one token."""

    def _multiply(
        self, x: Array, routing: Routing | None, panel: RowPanel, tiles: Array, bias: Any, out: Array
    ) -> None:
        products.multiply_vectors(
            self, self.padded(x, len(x), panel.depth), routing.experts if routing else None, panel, tiles, bias, out
        )

    def attend(self, q: Array, k: Array, v: Array, batch: Batch, heads: Heads, past: Past | None) -> Array:
        assert past is not None
        out = self.empty(shapes.attend(q, k, v, batch, heads, past))
        shapes.require(len(q) == 1, "one token")
        attend_token(self, q, k, v, batch, heads, past, out)
        return out


class _GraphRecorder(_SingleRow):
    """Keeps launches instead of queueing them. Their arrays and weights stay in place for as long as it lives."""

    def __init__(self, device: Device, memory: Memory, activations: str) -> None:
        super().__init__(device, memory, activations=activations)
        self._launches: list[Launch] = []
        self._lookups: list[Callable[[], None]] = []

    def queue(self, launch: Launch) -> None:
        self._launches.append(launch)

    def _multiply(
        self, x: Array, routing: Routing | None, panel: RowPanel, tiles: Array, bias: Any, out: Array
    ) -> None:
        super()._multiply(x, routing, panel, tiles, bias, out)
        panel.holders.add(self)

    def _fill_rows(self, rows: Array, table: Matrix, ids: Array) -> None:
        self._lookups.append(partial(CudaBackend(self.device, self.memory)._fill_rows, rows, table, ids))

    def record(self, step: Callable[[Backend], Array]) -> Callable[[], np.ndarray]:
        result = step(self)
        calls = ((launch.kernel, launch.arguments) for launch in self._launches)
        needs = dependencies(calls, lambda array: id(array.owner) if isinstance(array, Array) else None)
        queue_all = self.device.graph(self._launches, needs)
        values = self.device.host_array(result.shape, result.dtype)

        def replay() -> np.ndarray:
            for look_up in self._lookups:
                look_up()
            queue_all()
            return self.device.copy_out(result, values)

        return replay
