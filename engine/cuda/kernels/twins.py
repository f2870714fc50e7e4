"""The primitives of `intrinsics`, for numba's simulator. A pointer is a flat NumPy array, so overruns raise."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import cuda

from engine.cuda.layout import TILE, WARP, pieces
from engine.tensor_types import DECODERS, block_shape, is_quantised
from engine.tensor_types.decoder import Block, Value

_PATIENCE = 120  # seconds at a barrier: longer means that some thread will never come
_own = threading.local()


def run(kernel: Callable[..., None], blocks: int, threads: int, arguments: Sequence[Any]) -> None:
    """Launched from here because the simulator gives thread indices only to the module of the function it runs.

    Its own barriers are polled, which takes most of the time. So these are Python's, and its poll is made to wait.
    """
    meetings = [threading.Barrier(count, timeout=_PATIENCE) for count in [threads] + [WARP] * (threads // WARP)]

    def thread_body() -> None:
        vars(threading.current_thread())["is_alive"] = threading.current_thread().join
        _own.shared, _own.asked = memories[block()], itertools.count()
        _own.block, _own.warp = meetings[0], meetings[1 + thread() // WARP]
        try:
            with np.errstate(all="ignore"):
                kernel(*arguments)
        except Exception as error:
            failures.append(error)
            for meeting in meetings:
                meeting.abort()

    failures: list[Exception] = []
    memories: list[dict[Any, np.ndarray]] = [{} for _ in range(blocks)]
    cuda.jit(thread_body)[blocks, threads]()
    if failures:
        raise failures[0]


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def thread() -> int:
    return cuda.threadIdx.x


def threads() -> int:
    return cuda.blockDim.x


def block() -> int:
    return cuda.blockIdx.x


def blocks() -> int:
    return cuda.gridDim.x


def barrier() -> None:
    _own.block.wait()


def shared(like: Any, count: int) -> np.ndarray:
    """Threads ask in the same order, and so get the same arrays."""
    return _own.shared.setdefault(next(_own.asked), np.full(count, -1 << 30, np.result_type(like)))


def exchange(value: Any, lanes_apart: int) -> Any:
    slots = _own.shared.setdefault("exchanged", {})
    slots[thread()] = value
    _own.warp.wait()
    other = slots[thread() ^ lanes_apart]
    _own.warp.wait()
    return other


def registers(count: int) -> np.ndarray:
    return np.full(count, np.nan, np.float32)


def integers(count: int) -> np.ndarray:
    return np.full(count, -1 << 30, np.int32)


def await_inputs() -> None:
    """Kernels never overlap here."""


def prefetch(pointer: np.ndarray, size: int) -> None:
    if not 0 < size <= len(pointer):
        raise IndexError(f"{size} bytes were asked for, of {len(pointer)}")


def as_float16(value: np.float32) -> np.float32:
    return np.float32(np.float16(value))


def at(pointer: np.ndarray, offset: int) -> np.ndarray:
    if offset < 0:
        raise IndexError(f"a pointer was moved back by {-offset}")
    return pointer[offset:]


def as_half(pointer: np.ndarray) -> np.ndarray:
    return pointer[:2].view(np.float16)


def value_at(type_name: str, row: np.ndarray, index: int) -> np.float32:
    if not is_quantised(type_name):
        return np.float32(row[index])
    count, size = block_shape(type_name)
    return _decoded(type_name, row[index // count * size :][:size], index % count)


def write(pointer: np.ndarray, index: int, value: np.float32) -> None:
    pointer[index] = value


def bits_of(value: np.float32) -> int:
    return int(value.view(np.int32))


def from_bits(bits: int) -> np.float32:
    return np.uint32(bits & 0xFFFFFFFF).view(np.float32)


exp, expm1, tanh, sqrt, log, log1p = np.exp, np.expm1, np.tanh, np.sqrt, np.log, np.log1p
exp2, floor, product = np.exp2, np.floor, np.multiply


def add_unless_negative(total: np.float32, weight: np.float32, value: np.float32) -> np.float32:
    return total if weight < 0 else total + weight * value


def sin_pi(half_turns: np.float32) -> np.float32:
    return np.float32(np.sin(np.pi * float(half_turns)))


def cos_pi(half_turns: np.float32) -> np.float32:
    return np.float32(np.cos(np.pi * float(half_turns)))


class HostBlock(Block):
    """A `Block` whose bytes are in a NumPy array."""

    def __init__(self, data: np.ndarray) -> None:
        self._bytes = data.astype(np.int64)

    def byte(self, offset: Value) -> Value:
        return self._bytes[offset]

    def signed_byte(self, offset: Value) -> Value:
        return (self._bytes[offset] ^ 128) - 128

    def word(self, offset: Value) -> Value:
        return self._bytes[offset] | self._bytes[offset + 1] << 8

    def single(self, offset: Value) -> Value:
        return self.single_from_bits(self.two_words(offset))

    def half_from_bits(self, bits: Value) -> Value:
        return np.asarray(bits).astype(np.uint16).view(np.float16).astype(np.float32)

    def single_from_bits(self, bits: Value) -> Value:
        return np.asarray(bits).astype(np.uint32).view(np.float32)

    def lookup(self, table: np.ndarray, index: Value) -> Value:
        return table[index].astype(np.float32 if table.dtype.kind == "f" else np.int64)

    def where(self, condition: Value, chosen: Value, otherwise: Value) -> Value:
        return np.where(condition, chosen, otherwise)


def _weights(type_name: str, tile_block: np.ndarray, row: int) -> np.ndarray:
    count, size = block_shape(type_name)
    block = np.concatenate([tile_block[at * TILE + row * width :][:width] for at, width in pieces(size)])
    return _decoded(type_name, block, np.arange(count))


def _decoded(type_name: str, block: np.ndarray, i: Value) -> Value:
    decoder, stored = DECODERS[type_name], HostBlock(block)
    weights: Value = np.float32(decoder.code(stored, i))
    if (scale := decoder.scale(stored, i // decoder.group)) is not None:
        weights = weights * np.float32(scale)
    offset = decoder.offset(stored, i // decoder.group)
    return weights if offset is None else weights + np.float32(offset)


def decode_block(type_name: str, tile_block: np.ndarray, row: int, target: np.ndarray) -> None:
    weights = _weights(type_name, tile_block, row)
    target[: len(weights)] = weights


def dot_block(type_name: str, tile_block: np.ndarray, row: int, x: np.ndarray, totals: np.ndarray, each: int) -> None:
    for j in range(each):
        weights = _weights(type_name, tile_block, row + j * TILE // each)
        totals[j] += (weights * x[: len(weights)]).sum()
