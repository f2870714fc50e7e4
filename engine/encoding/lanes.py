"""What the rounding kernels share. They work on one panel at a time, and each lane is a row of the matrix.

Their scratch memory holds one vector for each column or group, in the order of rounding.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import njit, types

from engine.cpu.runtime.kernel_cache import KernelCache
from engine.cpu.simd.target import LANES
from engine.cpu.simd.vector import (
    FLOATS,
    SINGLES,
    Pointer,
    Vector,
    at,
    compiled,
    emit_halves_to_singles,
    emit_singles_to_halves,
    fma,
    if_less,
    inlined,
    instructions,
    load,
    maximum,
    splat,
    store,
)
from engine.encoding.feedback import PANEL
from engine.tensor_types.staging import SINGLE

RUN = 8  # columns that a lattice rounds at once, and that `feed_forward` moves at once
ROUNDER = 12582912.0  # 1.5 * 2**23: adding it to a float32 leaves a whole number, in the low bits
_LARGEST_HALF, _SMALLEST_HALF = 65504.0, 2.0**-24


class PanelWork(NamedTuple):
    """Contiguous arrays, all float32 but `places`. Padded rows are a multiple of LANES."""

    values: np.ndarray  # [rows, columns]: the whole matrix, as it is stored
    places: np.ndarray  # int32 [width]: the panel's columns in it
    within: np.ndarray  # [width, width], as a `Panel` has it
    errors: np.ndarray  # [width, padded rows]: how far earlier panels move each target; gets each weight's error
    losses: np.ndarray  # [padded rows]: the squared error of each row's products is added


def read_only(array: np.ndarray, kind: type) -> np.ndarray:
    """Some arrays are maps of files, and numba would compile a kernel anew for those that are not."""
    view: np.ndarray = np.ascontiguousarray(array, kind).view()
    view.flags.writeable = False
    return view


def kernel(*sources: str) -> Callable[[Callable[..., Any]], Any]:
    """Compiled on first use, and kept until its own file changes, or this one, or any of `sources` beside it."""

    def define(function: Callable[..., Any]) -> Any:
        files = [Path(function.__code__.co_filename), Path(__file__), *map(Path(__file__).with_name, sources)]
        made: Any = njit(nogil=True, error_model="numpy")(function)
        made._cache = KernelCache(function, hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest())
        return made

    return define


@instructions(types.CPointer(types.float32))
def singles_at(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, SINGLE.as_pointer())


@instructions(types.CPointer(types.float32))
def scratch(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """Room for that many vectors on the stack, until the function returns. Not for use in a loop."""
    return builder.bitcast(builder.alloca(FLOATS, count), SINGLE.as_pointer())


@instructions(SINGLES)
def _through_half(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return emit_halves_to_singles(builder, emit_singles_to_halves(builder, value))


@inlined
def clipped(x: Vector, least: float, most: float) -> Vector:
    """A NaN gives `least`."""
    return if_less(most, x, most, if_less(least, x, x, least))


@inlined
def whole(x: Vector, least: float, most: float) -> Vector:
    return clipped(x, least, most) + ROUNDER - ROUNDER


@inlined
def over(a: Vector, b: Vector) -> Vector:
    return if_less(0.0, b * b, a / b, 0.0)


@inlined
def nearest_half(x: Vector) -> Vector:
    return _through_half(clipped(x, -_LARGEST_HALF, _LARGEST_HALF))


@inlined
def half_above(x: Vector) -> Vector:
    """x >= 0 rounded up to a float16, so that small weights do not vanish."""
    half = nearest_half(clipped(x, 0.0, _LARGEST_HALF))
    return if_less(half, x, nearest_half(maximum(half * (1 + 3 / 4096), half + _SMALLEST_HALF)), half)


@inlined
def index_of(level: Vector, levels: Pointer, count: int) -> Vector:
    index = splat(0.0)
    for k in range(count - 1):
        index += if_less(levels[k], level, 1.0, 0.0)
    return index


@compiled
def read_panel(work: PanelWork, row: int, weights: Pointer, targets: Pointer) -> None:
    """The weights of LANES rows from `row` on, and the values that would cancel the earlier panels' errors."""
    values, places, errors = work.values, work.places, singles_at(work.errors.ctypes.data)
    for lane in range(LANES):
        for j in range(len(places)):
            weights[j * LANES + lane] = values[row + lane, places[j]] if row + lane < len(values) else 0
    for j in range(len(places)):
        store(targets, j * LANES, load(weights, j * LANES) + load(errors, j * len(work.losses) + row))


@compiled
def report(work: PanelWork, row: int, weights: Pointer, decoded: Pointer, loss: Vector) -> None:
    errors, losses = singles_at(work.errors.ctypes.data), singles_at(work.losses.ctypes.data)
    for j in range(len(work.places)):
        store(errors, j * len(work.losses) + row, load(weights, j * LANES) - load(decoded, j * LANES))
    store(losses, row, load(losses, row) + loss)


@compiled
def write_field(work: PanelWork, row: int, source: Pointer, field: np.ndarray) -> None:
    """Into a field of `Rounded`, from a vector for each of its entries in this panel."""
    share = work.values.shape[1] // field.shape[1]
    for entry in range(len(work.places) // share):
        place = np.uint32(work.places[entry * share]) // np.uint32(share)
        for lane in range(min(LANES, len(field) - row)):
            field[row + lane, place] = source[entry * LANES + lane]


@compiled
def feed_forward(targets: Pointer, within: Pointer, width: int, misses: Pointer, count: int) -> None:
    """Take `count` misses off RUN targets. `within` points at the first target's factor for the first miss."""
    a, b, c, d = load(targets, 0), load(targets, LANES), load(targets, 2 * LANES), load(targets, 3 * LANES)
    e, f, g, h = load(targets, 4 * LANES), load(targets, 5 * LANES), load(targets, 6 * LANES), load(targets, 7 * LANES)
    for i in range(count):
        miss, factors = load(misses, i * LANES) * -1.0, at(within, i)
        a, b = fma(miss, factors[0], a), fma(miss, factors[width], b)
        c, d = fma(miss, factors[2 * width], c), fma(miss, factors[3 * width], d)
        e, f = fma(miss, factors[4 * width], e), fma(miss, factors[5 * width], f)
        g, h = fma(miss, factors[6 * width], g), fma(miss, factors[7 * width], h)
    for j, target in enumerate((a, b, c, d, e, f, g, h)):
        store(targets, j * LANES, target)


@inlined
def settle(errors: Pointer, corner: Pointer, width: int, count: int) -> Vector:
    """Turn the errors of columns that were rounded at once into their misses. Returns what they add to the loss."""
    loss = splat(0.0)
    for j in range(count):
        miss, factors = load(errors, j * LANES), at(corner, j * width)
        for i in range(j):
            miss = fma(load(errors, i * LANES), -factors[i], miss)
        store(errors, j * LANES, miss)
        loss = fma(miss * factors[j], miss, loss)
    return loss


@kernel()
def account(work: PanelWork, decoded: np.ndarray) -> None:
    """Fill in `work` for a panel that was rounded elsewhere, to decoded: float32 [width, padded rows]."""
    width, within = len(work.places), singles_at(work.within.ctypes.data)
    weights, misses, rounded = scratch(PANEL), scratch(PANEL), scratch(PANEL)
    for row in range(0, len(work.losses), LANES):
        read_panel(work, row, weights, misses)
        for j in range(width):
            store(rounded, j * LANES, load(singles_at(decoded.ctypes.data), j * len(work.losses) + row))
            store(misses, j * LANES, load(misses, j * LANES) - load(rounded, j * LANES))
        report(work, row, weights, rounded, settle(misses, within, width, width))
