"""The shape of each operation's result, once its arguments are found to be what the kernels trust them to be.

A kernel sees only addresses, so it would turn a wrong shape, type or stride into wrong numbers. Token ids,
positions and other indices are values, not shapes: `Network.batch` checks those that come from outside.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from engine import backend
from engine.backend import Array, Backend, Batch, Gating, Heads, Matrix, Past, Routing, ScanRule, State
from engine.tensor_types import ACTIVATION_BLOCKS, block_shape, is_quantised
from surgery.anatomy.recurrence import Recurrence

Shape = tuple[int, ...]
_INDICES = (np.int32, np.int64)
_CACHE_TYPES = {"F32": np.float32, "F16": np.float16, "Q8_0": np.uint8, "Q4_0": np.uint8}
_LEAST_HADAMARD = 32  # a warp, and any register
_PARAMETERS = {
    "silu": 0,
    "gelu": 0,
    "xielu": 4,
    "softcap": 1,
    "scaled": 1,
    "sigmoid": 0,
    "relu2": 0,
    "swish": 2,
    "clip": 2,
}


def require(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"the operation needs {what}")


def _expect(shape: Shape, types: tuple[Any, ...] = (np.float32,), **arrays: Array | None) -> Shape:
    """A vector may have more axes of length 1, as it may in a file."""
    for name, x in arrays.items():
        if x is not None and (x.dtype not in types or shape not in (x.shape, (x.size,))):
            raise ValueError(f"{name} is {x.dtype} {x.shape}, where {np.dtype(types[0])} {shape} is needed")
        require(not isinstance(x, np.ndarray) or x.flags.c_contiguous, f"{name} to be contiguous")
    return shape


def _rows(x: Array) -> Shape:
    return _expect((len(x), x.shape[-1]), x=x)


def _stored(matrix: Matrix, *experts: int) -> None:
    """Experts may lie any distance apart, as those of `Matrix.part` do."""
    weights, size = block_shape(matrix.type_name)
    require(matrix.columns <= backend.MAX_COLUMNS, "shorter rows")
    require(not is_quantised(matrix.type_name) or matrix.columns % weights == 0, "rows of whole blocks")
    require(matrix.data.shape[:-2] == experts, "a matrix for each expert of a routing, or one without")
    first = matrix.data[0] if experts else matrix.data
    _expect((matrix.rows, matrix.columns * size // weights), (np.uint8,), matrix=first)


def embed(table: Matrix, ids: Array) -> Shape:
    _stored(table)
    return *_expect((len(ids),), _INDICES, ids=ids), table.columns


def matmul(x: Array, matrix: Matrix, routing: Routing | None) -> Shape:
    _stored(matrix, *([len(routing.starts) - 1] if routing else []))
    _expect((len(routing.experts if routing else x), matrix.columns), x=x)
    return len(x), *_expect((matrix.rows,), bias=matrix.bias)


def round_activations(x: Array, type_name: str) -> Shape:
    require(type_name in ACTIVATION_BLOCKS, f"one of {', '.join(ACTIVATION_BLOCKS)}")
    require(x.shape[-1] % ACTIVATION_BLOCKS[type_name] == 0, "rows of whole blocks")
    return _rows(x)


def norm(x: Array, size: int, weight: Array | None, bias: Array | None) -> Shape:
    require(size > 0 and x.shape[-1] % size == 0, f"rows that divide into runs of {size}")
    _expect((size,), weight=weight, bias=bias)
    return _expect(x.shape, x=x)


def rotation(positions: Array, frequencies: Array) -> Shape:
    _expect((len(frequencies),), (np.float64,), frequencies=frequencies)
    return *_expect((len(positions),), _INDICES, positions=positions), 2 * len(frequencies)


def rope(x: Array, head_size: int, rotation: Array) -> Shape:
    require(rotation.shape[-1] <= head_size and x.shape[-1] % head_size == 0, "whole heads that the rotation fits")
    _expect((len(x), rotation.shape[-1] // 2 * 2), rotation=rotation)
    return _rows(x)


def hadamard(x: Array, size: int) -> Shape:
    is_power = _LEAST_HADAMARD <= size <= backend.MAX_HEAD_SIZE and size & (size - 1) == 0
    require(is_power and x.shape[-1] % size == 0, f"rows that divide into runs of a power of two, not of {size}")
    return _rows(x)


def round_to(type_name: str, x: Array) -> Shape:
    held_as(type_name, x.shape[-1])
    return _rows(x)


def attend(q: Array, k: Array, v: Array, batch: Batch, heads: Heads, past: Past | None) -> Shape:
    group, rest = divmod(heads.count, heads.kv_count)
    require(not rest and group <= backend.MAX_HEADS_PER_KV, "as many heads on each KV head, up to the limit")
    require(heads.size <= backend.MAX_HEAD_SIZE, "smaller heads")
    _expect((heads.count,), sinks=heads.sinks)
    keys_and_values(k, v, batch, heads.kv_count, heads.size, past)
    return _expect((len(k), heads.count * heads.size), q=q)


def keys_and_values(k: Array, v: Array, batch: Batch, kv_heads: int, size: int, past: Past | None) -> None:
    (rows,) = _expect((sum(batch.lengths),), _INDICES, positions=batch.positions)
    _expect((rows, kv_heads * size), k=k, v=v)
    if past is not None:
        length, dtype = held_as(past.type_name, size)
        _expect((kv_heads, past.keys.shape[1], length), (dtype,), keys=past.keys, values=past.values)


def held_as(type_name: str, values: int) -> tuple[int, Any]:
    """The length and the NumPy type of a row of a cache."""
    require(type_name in _CACHE_TYPES, f"one of {', '.join(_CACHE_TYPES)}")
    if not is_quantised(type_name):
        return values, _CACHE_TYPES[type_name]
    weights, size = block_shape(type_name)
    require(values % weights == 0, "rows of whole blocks")
    return values // weights * size, _CACHE_TYPES[type_name]


def empty_past(ops: Backend, type_name: str, kv_heads: int, capacity: int, size: int, keys_only: bool = False) -> Past:
    """`keys_only` is for an attention that gives its keys as its values, which then share their memory."""
    length, dtype = held_as(type_name, size)
    keys = ops.empty((kv_heads, capacity, length), dtype)
    values = keys if keys_only else ops.empty(keys.shape, dtype)
    return Past(keys, values, type_name if is_quantised(type_name) else None)


def empty_state(ops: Backend, mixer: Recurrence) -> State:
    matrix = ops.empty((mixer.heads, mixer.key_size, mixer.inner // mixer.heads)) if mixer.heads else None
    return State(ops.empty((mixer.taps - 1, mixer.channels)), matrix)


def convolve(x: Array, batch: Batch, taps: Array, bias: Array | None, state: State | None) -> Shape:
    count, channels = _expect((len(taps), x.shape[-1]), taps=taps)
    _expect((channels,), bias=bias)
    _expect((count - 1, channels), inputs=state and state.inputs)
    return _expect((_sequence_rows(batch, state), channels), x=x)


def scan(
    q: Array, k: Array, v: Array, steps: Array, betas: Array | None, batch: Batch, rule: ScanRule, state: State | None
) -> Shape:
    rows = _sequence_rows(batch, state)
    require(rule.key_size <= backend.MAX_HEAD_SIZE, "smaller heads")
    require(state is None or state.matrix is not None, "a state with a matrix")
    _expect((rule.heads,), rates=rule.rates, step_bias=rule.step_bias, skip=rule.skip)
    _expect((rule.heads, rule.key_size, rule.value_size), matrix=state and state.matrix)
    _expect((rows, rule.groups * rule.key_size), q=q, k=k)
    _expect((rows, rule.heads), steps=steps, betas=betas)
    return _expect((rows, rule.heads * rule.value_size), v=v)


def _sequence_rows(batch: Batch, state: State | None) -> int:
    require(state is None or len(batch.lengths) == 1, "a lone sequence for a state")
    return _expect((sum(batch.lengths),), _INDICES, positions=batch.positions)[0]


def sequences(batch: Batch) -> Iterator[slice]:
    """The rows of each."""
    return (slice(*ends) for ends in pairwise(accumulate(batch.lengths, initial=0)))


def elementwise(function: str, parameters: tuple[float, ...], x: Array, times: Array, plus: Array) -> Shape:
    require(len(parameters) == _PARAMETERS[function], f"{_PARAMETERS[function]} parameters for {function}")
    return _expect(x.shape, x=x, times=times, plus=plus)


def columns(x: Array, start: int, count: int) -> Shape:
    require(0 <= start < start + count <= _rows(x)[1], f"columns within the {x.shape[-1]} that there are")
    return len(x), count


def stack(parts: Sequence[Array]) -> Shape:
    width = parts[0].shape[-1]
    return sum(_expect((len(part), width), part=part)[0] for part in parts), width


def beside(x: Array, y: Array) -> Shape:
    return len(x), _rows(x)[1] + _expect((len(x), y.shape[-1]), y=y)[1]


def reshape(x: Array, width: int) -> Shape:
    require(_rows(x) and width > 0 and x.size % width == 0, f"values that divide into rows of {width}")
    return x.size // width, width


def take(x: Array, indices: Array) -> Shape:
    return *_expect((len(indices),), (np.int32,), indices=indices), _rows(x)[1]


def scale_rows(x: Array, factors: Array) -> Shape:
    _expect((len(x), 1), factors=factors)
    return _rows(x)


def empty_routing(
    ops: Backend, scores: Array, used: int, expert_scales: Array | None, gating: Gating | None
) -> Routing:
    rows, count = _rows(scores)
    require(0 < used <= count, f"1 to {count} experts for a row")
    _expect((count,), expert_scales=expert_scales, bias=gating and gating.bias)
    if gating and gating.groups != 1:
        require(0 < 2 * gating.groups <= count and count % gating.groups == 0, "equal groups of two experts or more")
    lists = (ops.empty((length,), np.int32) for length in (rows * used, rows * used, count + 1))
    return Routing(ops.empty((rows, used), np.int32), ops.empty((rows, used)), *lists)


def dispatch(x: Array, routing: Routing) -> Shape:
    return len(routing.sources), _expect((len(routing.slots), x.shape[-1]), x=x)[1]


def combine(y: Array, routing: Routing) -> Shape:
    return len(routing.slots), _expect((len(routing.sources), y.shape[-1]), y=y)[1]


def compare(parent: Array, variant: Array, targets: Array) -> Shape:
    """Of the logits."""
    _expect((len(parent),), _INDICES, targets=targets)
    return _expect(_rows(parent), variant=variant)
