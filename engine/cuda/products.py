"""Products with stored weights: a batch's are expanded for cuBLAS, and a token's are decoded where they are used.

cuBLAS chooses its order of summing by the shapes. So it sees one shape and one alignment for a matrix, whatever the
batch, and a row keeps its bits.
"""

from typing import Any

import ml_dtypes
import numpy as np

from engine.backend import Routing
from engine.cuda import memory
from engine.cuda.device import ALIGNMENT, StaticInt
from engine.cuda.device import DeviceArray as Array
from engine.cuda.kernels import weights
from engine.cuda.launching import Launcher
from engine.cuda.layout import MAX_THREADS, SPAN, THREADS, TILE, WARP, round_up
from engine.cuda.memory import RowPanel

_PREFETCHED_BYTES = 16 << 10  # for each thread block. With more, those that wait take the bandwidth of those at work.
_LONG_BLOCK = 256  # weights
_RESIDENT_THREADS = 512  # on one multiprocessor, with the registers for a long block. A short one needs half.
_MOST_RESIDENT_TILES = 4  # with more, each has too few threads to finish soon
_PAIRED_LONG_TYPES = ("Q2_K", "Q4_K", "Q6_K")  # the others are slower with two rows to a thread
_CALLS = 2  # for a panel's experts, if each has one run. The last call is padded, so more would waste less.


def expanded(ops: Launcher, panel: RowPanel, tiles: Array, rows: int, dtype: Any) -> Array:
    out, spans = ops.empty((rows, panel.depth), dtype), -(-rows // TILE) * -(-panel.depth // SPAN)
    shape = panel.blocks, StaticInt(panel.block_bytes), StaticInt(panel.block_weights)
    ops.launch(weights.expand, spans, THREADS // 2, panel.type_name, tiles, out, rows, *shape)
    return out


def _input_type(precision: str) -> Any:
    return ml_dtypes.bfloat16 if precision == "bfloat16" else np.float32


def multiply_dense(
    ops: Launcher, x: Array, panel: RowPanel, tiles: Array, bias: Any, out: Array, precision: str
) -> None:
    dense, step = expanded(ops, panel, tiles, panel.rows, _input_type(precision)), ops.device.product_rows
    for first in range(0, len(x), step):
        source, target = ops.padded(x[first : first + step], step, panel.depth, dense.dtype), out[first : first + step]
        in_place = target.shape == (step, panel.rows) and target.address % ALIGNMENT == 0 and bias is None
        product = target if in_place else ops.empty((step, panel.rows))
        ops.device.multiply(source, dense, product, precision)
        if not in_place:
            shape = len(target), panel.rows
            ops.copy_rows(product, None, bias, target.flat(panel.first), shape, panel.rows, out.shape[1])


def multiply_experts(
    ops: Launcher, x: Array, routing: Routing, panel: RowPanel, tiles: Array, bias: Any, out: Array, precision: str
) -> None:
    """Each expert's slots are padded to whole runs of rows. One call multiplies many runs, each by its own expert."""
    starts, run, width = ops.download(routing.starts), ops.device.expert_rows, panel.shape[1]
    groups = -(-panel.experts * width * panel.depth // memory.PANEL_WEIGHTS)
    at_once = -(-panel.experts // groups)
    a_call = -(-at_once // _CALLS)  # runs
    for first in range(0, panel.experts, at_once):
        bounds = starts[first : first + at_once + 1]
        counts, slots = np.diff(bounds), slice(bounds[0], bounds[-1])
        if not counts.any():
            continue
        runs = -(-counts // run)
        owners = np.repeat(np.arange(len(counts)), runs)
        owners = np.pad(owners, (0, -len(owners) % a_call))
        places = np.arange(slots.start, slots.stop) + np.repeat((np.cumsum(runs) - runs) * run - bounds[:-1], counts)
        sources = np.zeros(len(owners) * run, np.int32)  # what pads a run is multiplied too, and dropped
        sources[places] = np.arange(slots.start, slots.stop)
        dense = expanded(ops, panel, tiles[first:], len(counts) * width, _input_type(precision))
        spread, product = ops.empty((len(sources), panel.depth), dense.dtype), ops.empty((len(sources), width))
        shape = len(sources), x.shape[1]
        ops.copy_rows(x, ops.upload(sources), None, spread, shape, x.shape[1], panel.depth, padded=spread.shape)
        for call in range(0, len(owners), a_call):
            rows = slice(call * run, (call + a_call) * run)
            ops.device.multiply_each(
                spread[rows].reshape(a_call, run, panel.depth),
                dense.reshape(len(counts), width, panel.depth),
                owners[call : call + a_call],
                product[rows].reshape(a_call, run, width),
                precision,
            )
        gathered = ops.upload(places.astype(np.int32))
        ops.copy_rows(product, gathered, bias, out[slots], (len(places), panel.rows), width, panel.rows)


def multiply_vectors(
    ops: Launcher, x: Array, experts: Array | None, panel: RowPanel, tiles: Array, bias: Any, out: Array
) -> None:
    """A tile gets as many threads as fill the GPU. That depends on the matrix alone, so a vector keeps its bits."""
    is_short, tile_count = panel.block_weights < _LONG_BLOCK, -(-panel.rows // TILE)
    each = 2 if is_short or panel.type_name in _PAIRED_LONG_TYPES else 1
    resident = _RESIDENT_THREADS * (2 if is_short else 1)
    threads = resident // min(_MOST_RESIDENT_TILES, -(-tile_count // ops.device.processors)) // WARP * WARP
    most_slices = min(MAX_THREADS, threads) * each // TILE
    slices = -(-panel.blocks // -(-panel.blocks // most_slices))  # as few as finish in the same number of rounds
    ops.launch(
        weights.multiply_vector,
        len(x) * tile_count,
        round_up(max(slices * TILE // each, TILE), WARP),
        *(panel.type_name, tiles, x, experts, bias, out.flat(panel.first), len(x), panel.rows, out.shape[1]),
        *(panel.blocks, min(panel.blocks, _PREFETCHED_BYTES // (TILE * panel.block_bytes))),
        *map(StaticInt, (is_short, panel.block_bytes, panel.block_weights, each)),
    )
