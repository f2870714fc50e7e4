"""The engine's operations on a GPU: each works out its shapes, and queues kernels."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from engine.backend import TOP_TOKENS, Activation, Backend, Batch, Comparison, Heads, Matrix, Past, Routing
from engine.cuda.device import ALIGNMENT, Constant, Device, Launch
from engine.cuda.device import DeviceArray as Array
from engine.cuda.kernels import attention, ranking, rowwise, weights
from engine.cuda.layout import MAX_BLOCKS, MAX_THREADS, THREADS, TILE, WARP, round_up
from engine.cuda.memory import Memory, Panel

_NO_WINDOW = 1 << 30
_WEIGHTS_ROOM = 2 << 30  # an expanded panel, a sublayer, and a large head
_VALUES_A_THREAD = 8  # where a block takes one row


def _threads_for(values: int) -> int:
    return min(MAX_THREADS, round_up(-(-values // _VALUES_A_THREAD), WARP))


class CudaBackend:
    """See `engine.backend.Backend` for what each operation computes."""

    name = "cuda"

    def __init__(self, device: Device, memory: Memory, precision: str = "float32") -> None:
        self.device, self.memory, self.precision = device, memory, precision

    def describe(self) -> dict[str, str]:
        return {"backend": self.name, "instruction_set": self.device.description, "precision": self.precision}

    def memory_limit(self) -> int | None:
        return self.memory.budget - min(self.memory.budget // 2, _WEIGHTS_ROOM)

    def _queue(self, launch: Launch) -> None:
        self.device.launch(launch)

    def _launch(self, kernel: Callable[..., None], blocks: int, threads: int, *arguments: Any) -> None:
        self._queue(Launch(kernel, max(1, min(blocks, MAX_BLOCKS)), threads, arguments))

    def _launch_threads(self, kernel: Callable[..., None], count: int, *arguments: Any) -> None:
        self._launch(kernel, -(-count // THREADS), THREADS, *arguments)

    def upload(self, values: np.ndarray) -> Array:
        array = self.empty(values.shape, values.dtype)
        self.write(array, values)
        return array

    def download(self, array: Array) -> np.ndarray:
        return self.device.copy_out(array)

    def write(self, array: Array, values: np.ndarray) -> None:
        self.device.copy_in(array, values)

    def empty(self, shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
        return self.memory.empty(shape, dtype)

    def _fill_rows(self, rows: Array, table: Matrix, ids: Array) -> None:
        self.write(rows, table.data[self.download(ids)])

    def embed(self, table: Matrix, ids: Array) -> Array:
        """Only the rows wanted cross the bus: a table can take gigabytes."""
        rows, panel = self.empty((len(ids), table.data.shape[1]), np.uint8), Panel(table, 0, table.rows)
        self._fill_rows(rows, table, ids)
        tiles = self.empty((round_up(len(ids), TILE), panel.shape[2]), np.uint8)
        self._queue(panel.interleaving(tiles, rows))
        out = self._expanded(panel, tiles, len(ids), np.float32)
        return out if panel.depth == table.columns else self.columns(out, 0, table.columns)

    def _expanded(self, panel: Panel, tiles: Array, rows: int, dtype: Any) -> Array:
        out, shape = self.empty((rows, panel.depth), dtype), (panel.blocks, panel.block_bytes, panel.block_weights)
        self._launch_threads(
            weights.expand, round_up(rows, TILE) * panel.blocks, panel.type_name, tiles, out, rows, *shape
        )
        return out

    def _padded(self, x: Array, rows: int, width: int, dtype: Any = np.float32) -> Array:
        """x in an aligned array of this shape and type, with zeros around it."""
        if x.shape == (rows, width) and x.dtype == dtype and x.address % ALIGNMENT == 0:
            return x
        out = self.empty((rows, width), dtype)
        self._launch(
            rowwise.copy_rows, rows, _threads_for(width), x, None, None, out, *x.shape, x.shape[1], width, rows, width
        )
        return out

    def _copy_rows(self, x: Array, sources: Any, bias: Any, out: Array, shape: tuple[int, int], *strides: int) -> None:
        self._launch(
            rowwise.copy_rows, shape[0], _threads_for(shape[1]), x, sources, bias, out, *shape, *strides, *shape
        )

    def matmul(self, x: Array, matrix: Matrix, routing: Routing | None = None) -> Array:
        out = self.empty((len(x), matrix.rows))
        starts = [0, len(x)] if routing is None else self.download(routing.starts).tolist()
        step = self.device.product_rows if routing is None else self.device.expert_rows
        for panel in self.memory.panels(matrix):
            bias = None if matrix.bias is None else matrix.bias[panel.first : panel.first + panel.rows]
            with self.memory.using(panel) as tiles:
                for expert in range(panel.experts):
                    if (rows := slice(*starts[expert : expert + 2])).start < rows.stop:
                        self._multiply_panel(x[rows], panel, tiles[expert : expert + 1], bias, out[rows], step)
        return out

    def _multiply_panel(self, x: Array, panel: Panel, tiles: Array, bias: Any, out: Array, step: int) -> None:
        """cuBLAS sees one shape and one alignment for a panel, whatever the batch: `step` rows at a time."""
        dtype = ml_dtypes.bfloat16 if self.precision == "bfloat16" else np.float32
        dense = self._expanded(panel, tiles, panel.rows, dtype)
        for first in range(0, len(x), step):
            source, target = self._padded(x[first : first + step], step, panel.depth, dtype), out[first : first + step]
            in_place = target.shape == (step, panel.rows) and target.address % ALIGNMENT == 0 and bias is None
            product = target if in_place else self.empty((step, panel.rows))
            self.device.multiply(source, dense, product, self.precision)
            if not in_place:
                shape = len(target), panel.rows
                self._copy_rows(product, None, bias, target.flat(panel.first), shape, panel.rows, out.shape[1])

    def norm(self, x: Array, size: int, eps: float, weight: Array | None, bias: Array | None = None) -> Array:
        out, runs = self.empty(x.shape), x.size // size
        self._launch(rowwise.norm, runs, _threads_for(size), x, weight, bias, out, runs, size, float(eps))
        return out

    def rotation(self, positions: Array, frequencies: Array, magnitude: float) -> Array:
        rows, pairs = len(positions), len(frequencies)
        out = self.empty((rows, 2 * pairs))
        self._launch_threads(rowwise.rotation, rows * pairs, positions, frequencies, out, rows, pairs, float(magnitude))
        return out

    def rope(self, x: Array, head_size: int, rotation: Array, adjacent: bool) -> Array:
        out, count, pairs = self.empty(x.shape), x.size // head_size, rotation.shape[1] // 2
        threads = min(THREADS, round_up(pairs, WARP))
        self._launch(rowwise.rope, count, threads, x, rotation, out, count, count // len(x), head_size, pairs, adjacent)
        return out

    def attend(self, q: Array, k: Array, v: Array, batch: Batch, heads: Heads, past: Past | None) -> Array:
        out = self.empty(q.shape)
        self._attend(q, k, v, batch, heads, past or Past(k, v), out, None, 1)
        return out

    def _attend(
        self, q: Array, k: Array, v: Array, batch: Batch, heads: Heads, past: Past, out: Array, states: Any, parts: int
    ) -> None:
        self._launch_threads(
            attention.attend,
            len(q) * heads.count * parts * WARP,
            *(q, k, v, past.keys, past.values, batch.positions, out, states),
            *(len(q), heads.count, heads.kv_count, heads.window or _NO_WINDOW, past.keys.shape[1], parts),
            *(float(heads.scale), Constant(heads.size), Constant(-(-heads.size // WARP))),
        )

    def remember(self, past: Past, k: Array, v: Array, batch: Batch) -> None:
        kv_heads, capacity, size = past.keys.shape
        k, v, positions = k[-capacity:], v[-capacity:], batch.positions[-capacity:]
        self._launch_threads(
            attention.remember, k.size, k, v, past.keys, past.values, positions, len(k), kv_heads, size, capacity
        )

    def _apply(self, function: str, parameters: tuple[float, ...], x: Array, times: Any, plus: Any) -> Array:
        out, four = self.empty(x.shape), [*map(float, parameters), 0.0, 0.0, 0.0, 0.0][:4]
        self._launch_threads(
            rowwise.apply, x.size, rowwise.FUNCTIONS.index(function), x, times, plus, out, x.size, *four
        )
        return out

    def activate(self, kind: Activation, x: Array, times: Array | None = None, *parameters: float) -> Array:
        return self._apply(kind, parameters, x, times, None)

    def add(self, x: Array, y: Array, y_scale: float = 1.0) -> Array:
        return self._apply("scaled", (y_scale,), y, None, x)

    def scale(self, x: Array, factor: float) -> Array:
        return self._apply("scaled", (factor,), x, None, None)

    def columns(self, x: Array, start: int, count: int) -> Array:
        out = self.empty((len(x), count))
        self._copy_rows(x.flat(start), None, None, out, (len(x), count), x.shape[1], count)
        return out

    def route(self, scores: Array, used: int, expert_scales: Array | None) -> Routing:
        rows, count = scores.shape
        chosen, slots, shares = (self.empty((rows, used), dtype) for dtype in (np.int32, np.int32, np.float32))
        sources, experts, starts = (self.empty((n,), np.int32) for n in (rows * used, rows * used, count + 1))
        self._launch_threads(
            ranking.choose_experts, rows * WARP, scores, expert_scales, chosen, shares, rows, count, used
        )
        threads = _threads_for(rows * used)
        self._launch(
            ranking.assign_slots, count + 1, threads, chosen, slots, sources, experts, starts, rows * used, count, used
        )
        return Routing(slots, shares, sources, experts, starts)

    def dispatch(self, x: Array, routing: Routing) -> Array:
        shape = len(routing.sources), x.shape[1]
        out = self.empty(shape)
        self._copy_rows(x, routing.sources, None, out, shape, shape[1], shape[1])
        return out

    def combine(self, y: Array, routing: Routing) -> Array:
        (rows, used), width = routing.slots.shape, y.shape[1]
        out = self.empty((rows, width))
        self._launch_threads(rowwise.combine, out.size, y, routing.slots, routing.weights, out, rows, used, width)
        return out

    def compare(self, parent: Array, variant: Array, targets: Array) -> Comparison:
        rows, vocabulary = parent.shape
        ids, results = self.empty((rows, 2, TOP_TOKENS), np.int32), self.empty((rows, 3 + 4 * TOP_TOKENS), np.float64)
        self._launch(
            ranking.compare, rows, _threads_for(vocabulary), parent, variant, targets, ids, results, rows, vocabulary
        )
        values = self.download(results)
        return Comparison(values[:, 0], self.download(ids), values[:, 3:].reshape(rows, 2, 2, -1), values[:, 1:3])

    def capture(self, step: Callable[[Backend], Array], activations: str) -> Callable[[], np.ndarray]:
        """Activations stay float32 even if int16 is allowed: memory, not arithmetic, bounds a token here."""
        from engine.cuda.single_token import capture  # which builds on this module

        return capture(self, step)
