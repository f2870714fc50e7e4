"""The cases of `test_operations.py`, on shapes that do not divide into registers, tiles or blocks.

A case runs on any back end and yields host arrays, which must be those that it yields on the reference.
"""

import os
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product

import gguf
import numba
import numpy as np

from engine.backend import MAX_HEAD_SIZE, Batch, Gating, Heads, Matrix, Past, ScanRule, State
from engine.cpu.products.rounded_rows import kind_for
from engine.reference.backend import ReferenceBackend
from engine.shapes import empty_past, held_as
from engine.tensor_types import ACTIVATION_BLOCKS, DECODERS
from testkit.random_weights import random_blocks

Type = gguf.GGMLQuantizationType


@dataclass
class Case:
    name: str
    run: Callable
    atol: float = 1e-5
    rtol: float = 0


def machine(device):
    """What runs the kernels, and so how large a case can be."""
    if device == "cpu" or device.startswith("torch"):
        return "cpu"
    if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") != "0":
        return "simulator"
    return "gpu"


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def random_matrix(type_name, *shape, bias=None):
    return Matrix(type_name, shape[-1], random_blocks(Type[type_name], shape, np.random.default_rng(0)), bias)


def batch_of(ops, *lengths, first=0):
    positions = ops.upload(np.concatenate([first + np.arange(length, dtype=np.int32) for length in lengths]))
    return Batch(positions, positions, lengths, 1000)


def assert_same(ops, found, expected):
    """In two batches. PyTorch's sums, and the reference's, may then go in another order."""
    slack = 1e-5 if ops.name.startswith("torch") else 1e-6 if ops.name == "reference" else 0
    np.testing.assert_allclose(found, expected, rtol=0, atol=slack)


def uploaded(ops, value):
    if isinstance(value, Matrix):
        return replace(value, bias=uploaded(ops, value.bias))
    return ops.upload(value.copy()) if isinstance(value, np.ndarray) else value


@contextmanager
def one_thread():
    threads = numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        yield
    finally:
        numba.set_num_threads(threads)


def in_a_batch(step, rows, constants, ops):
    """The later rows, alone and on one thread, must also keep their bits."""
    rows, constants = ([uploaded(ops, value) for value in values] for values in (rows, constants))
    whole, first = ops.download(step(ops, *rows, *constants)), len(rows[0]) * 2 // 3
    yield whole
    if ops.name != "reference":
        with one_thread():
            later = step(ops, *(x[first:] for x in rows), *constants)
        assert_same(ops, ops.download(later), whole[first:])


def as_a_token(step, rows, constants, ops, activations="float32"):
    """Captured with the first row, and replayed with the last."""
    inputs = [uploaded(ops, value) for value in (*(x[:1] for x in rows), *constants)]
    replay = ops.capture(lambda ops: step(ops, *inputs), activations)
    for array, values in zip(inputs, rows, strict=False):
        ops.write(array, values[-1:])
    yield replay()


def both_paths(name, step, rows, *constants, **tolerance):
    """For `step(ops, *rows, *constants)`, where each array in `rows` has a row for each token."""
    yield Case(f"{name}-batch", partial(in_a_batch, step, rows, constants), **tolerance)
    yield Case(f"{name}-token", partial(as_a_token, step, rows, constants), **tolerance)


def operation(name):
    return lambda ops, *arguments: getattr(ops, name)(*arguments)


def decoded_bits(type_name, rows, ops):
    """Of random bytes, and so of scales of every size."""
    weights, size = gguf.GGML_QUANT_SIZES[Type[type_name]]
    data = np.random.default_rng(1).integers(0, 256, (rows, 512 // weights * size), np.uint8)
    with np.errstate(all="ignore"):
        values = ops.download(
            ops.embed(Matrix(type_name, 512, data), ops.upload(np.arange(rows, dtype=np.int32)[::-1]))
        )
    assert np.isfinite(values).mean() > 0.7
    yield np.where(np.isfinite(values), values.view(np.uint32), np.nan)


def tensor_types(on):
    rows, width, depth = (9, 5, 768) if on == "simulator" else (70, 37, 1280)
    for name in DECODERS:
        yield Case(f"each_type-{name}-bits", partial(decoded_bits, name, rows), atol=0)
        matrix = random_matrix(name, width, depth, bias=normal(width) if on == "cpu" else None)
        one_row = partial(as_a_token, operation("matmul"), [normal(2, depth)], [matrix])
        yield Case(f"each_type-{name}-token", one_row)
        if on == "cpu":  # a GPU ignores the option
            yield Case(f"each_type-{name}-int16", partial(one_row, activations="int16"), atol=5e-4)
        if on == "cpu" and kind_for(name, "int8") == "int8":  # which holds -1, 0 and 1 exactly
            step = partial(as_a_token, operation("matmul"), [np.rint(normal(2, depth)).clip(-1, 1)], [matrix])
            yield Case(f"each_type-{name}-int8", partial(step, activations="int8"))
    for name in ("Q2_K", "Q3_K", "Q6_K") if on == "cpu" else ():
        step = partial(as_a_token, operation("matmul"), [np.float32([[1], [-1]]).repeat(512, 1)], [fullest(name, 512)])
        yield Case(f"each_type-{name}-int16-fullest", partial(step, activations="int16"), atol=5e-4)


def fullest(type_name, depth):
    """Four rows with the largest codes, which a row of equal values takes to the limit of every integer sum."""
    words = np.full((4, depth // 256, gguf.GGML_QUANT_SIZES[Type[type_name]][1] // 2), 0xFFFF, np.uint16)
    words[..., DECODERS[type_name].scale_words] = np.float16(2**-14).view(np.uint16)
    return Matrix(type_name, depth, words.view(np.uint8).reshape(4, -1))


def products(on):
    shapes = [("F32", 1, 1, 1), ("F16", 7, 45, 19)]  # rows, depth, width
    if on == "simulator":
        shapes += [("BF16", 13, 67, 70), ("Q4_0", 19, 96, 64)]
    elif on == "cpu":
        shapes += [("BF16", 13, 803, 70), ("Q4_0", 200, 1568, 333), ("Q6_K", 5, 1792, 65)]
    else:
        shapes += [("BF16", 13, 67, 70), ("Q4_0", 1100, 160, 320)]
        # cuBLAS picks its algorithm by shape: these are Gemma 4's
        shapes += [("Q4_0", 700, 21504, 5376), ("Q4_0", 700, 5376, 21504)]
        shapes += [("Q8_0", 700, 2560, 512), ("Q6_K", 520, 2560, 65536)]
    for type_name, rows, depth, width in shapes:
        name, matrix = f"{type_name}-{rows}x{depth}x{width}", random_matrix(type_name, width, depth)
        x, atol = normal(rows, depth), 1e-4 if on == "gpu" else 2e-5
        yield from both_paths(f"matmul-{name}", operation("matmul"), [x], matrix, atol=atol)
        biased = replace(matrix, bias=normal(width))
        yield from both_paths(f"matmul-{name}-bias", operation("matmul"), [x], biased, atol=atol)
        ids = np.array([0, width - 1], np.int32)
        yield from both_paths(f"embed-{name}", lambda ops, ids, table: ops.embed(table, ids), [ids], matrix, atol=0)


def several_tokens(step, x, constants, activations, ops):
    """Captured together, the rows must get the bits that they get alone."""
    constants = [uploaded(ops, value) for value in constants]

    def captured(rows):
        rows = [uploaded(ops, values[rows]) for values in x]
        return ops.capture(lambda ops: step(ops, *rows, *constants), activations)()

    yield (together := captured(slice(None)))
    if ops.name != "reference":
        for rows in (slice(0, 1), slice(-1, None), slice(2, 4), slice(1, 4), slice(0, 4)):
            assert_same(ops, captured(rows), together[rows])


def through_experts(ops, x, scores, matrix):
    routing = ops.route(scores, 2, None)
    return ops.combine(ops.matmul(ops.dispatch(x, routing), matrix, routing), routing)


def hardest_for_integers(ops):
    """Rows that lie along a column fill the 32-bit sums; zeros have no length; a NaN must not be rounded away."""
    weights = np.vstack([np.ones(256), -np.eye(256)[3], np.zeros(256), normal(5, 256)]).astype(np.float32)
    matrix = Matrix("Q8_0", 256, gguf.quantize(weights, Type.Q8_0))
    x = ops.upload(np.vstack([weights, -weights, np.where(np.arange(256) == 70, np.nan, weights[3])]))
    yield ops.download(ops.with_activations("int16").matmul(x, matrix))
    yield ops.capture(lambda ops: ops.matmul(x, matrix), "int16")()


def hardest_for_bytes(ops):
    """The highest codes meet the largest values, in 16-bit sums. Zeros have no peak, and a NaN must stay."""
    block = np.concatenate([np.full(192, 255), np.ones(16), [0, 0x3C]]).astype(np.uint8)
    x = np.float32([np.ones(256), -np.ones(256), np.zeros(256), np.where(np.arange(256) == 70, np.nan, 1)])
    yield ops.capture(lambda ops: ops.matmul(x, Matrix("Q6_K", 256, np.tile(block, (4, 1)))), "int8")()


def lone_outliers(ops):
    """A group's offset is applied in another lane than its values, and that lane may hold nothing but zeros."""
    x, matrix = ops.upload(np.eye(256, dtype=np.float32)[::23] * 2**40), random_matrix("Q4_K", 7, 256)
    for activations in ("int16", "int8"):
        yield ops.capture(lambda ops: ops.matmul(x, matrix), activations)() / 2**40


def fast_products(on):
    """Depths that end inside a run, a span and a slab; more rows than one pass takes; widths that end inside a tile."""

    if on != "cpu":  # a GPU ignores the option
        return

    def rounded(step):
        return lambda ops, *arguments: step(ops.with_activations("int16"), *arguments)

    yield Case("int16-hardest", hardest_for_integers, rtol=1e-4, atol=3e-3)
    yield Case("int16-outliers", lone_outliers)
    yield Case("int8-hardest", hardest_for_bytes, rtol=1e-6)
    for type_name, rows, depth, width in [("Q5_1", 40, 1184, 333), ("Q4_K", 7, 512, 65), ("F16", 7, 192, 19)]:
        dense = operation("matmul"), [normal(rows, depth)], [random_matrix(type_name, width, depth, bias=normal(width))]
        routed = through_experts, [normal(rows, depth), normal(rows, 3)], [random_matrix(type_name, 3, width, depth)]
        for kind, (step, x, constants) in {"dense": dense, "experts": routed}.items():
            name = f"{type_name}-{kind}"
            yield Case(f"int16-{name}-batch", partial(in_a_batch, rounded(step), x, constants), atol=6e-4)
            yield Case(f"int16-{name}-tokens", partial(several_tokens, step, x, constants, "int16"), atol=3e-4)
            yield Case(f"int8-{name}-tokens", partial(several_tokens, step, x, constants, "int8"), atol=0.03)
            yield Case(f"float32-{name}-tokens", partial(several_tokens, step, x, constants, "float32"))
    ragged = rounded(operation("matmul")), [normal(7, 45)], [random_matrix("F16", 19, 45)]
    yield Case("int16-ragged-batch", partial(in_a_batch, *ragged), atol=6e-4)


def as_llama_cpp(on):
    """Sizes run from float16's subnormals to past its largest, and whole numbers make ties."""
    x = normal(6, 256) * np.geomspace(1e-9, 1e9, 6, dtype=np.float32)[:, None]
    x = np.vstack([np.zeros(256), x, np.arange(256) + 2048, np.arange(256) % 255]).astype(np.float32)
    for name in ACTIVATION_BLOCKS:
        ragged = x[:, :45].copy() if name == "BF16" else x
        yield from both_paths(f"round_activations-{name}", operation("round_activations"), [ragged], name, atol=0)

    def rounded(step):
        return lambda ops, *arguments: step(ops.with_activations("llama.cpp"), *arguments)

    rows, width = (4, 5) if on == "simulator" else (20, 37)
    for type_name in ["Q4_K"] if on == "simulator" else ["Q4_K", "Q5_1", "F16"]:
        dense = operation("matmul"), [normal(rows, 256)], [random_matrix(type_name, width, 256)]
        routed = through_experts, [normal(rows, 256), normal(rows, 3)], [random_matrix(type_name, 3, width, 256)]
        for kind, (step, x, constants) in {"dense": dense, "experts": routed}.items():
            name = f"llama.cpp-{type_name}-{kind}"
            yield Case(f"{name}-batch", partial(in_a_batch, rounded(step), x, constants), atol=6e-4)
            yield Case(f"{name}-tokens", partial(several_tokens, step, x, constants, "llama.cpp"), atol=3e-4)


def qkv(ops, heads, rows, held_by="F32"):
    counts = heads.count, heads.kv_count, heads.kv_count
    values = (normal(rows, count * heads.size, seed=i) for i, count in enumerate(counts))
    return [ops.upload(ReferenceBackend().round_to(held_by, x)) for x in values]


def separate_sequences(heads, lengths, ops):
    inputs, last = qkv(ops, heads, sum(lengths)), slice(-lengths[-1], None)
    mixed = ops.download(ops.attend(*inputs, batch_of(ops, *lengths), heads, None))
    yield mixed
    if ops.name != "reference":
        alone = ops.attend(*(x[last] for x in inputs), batch_of(ops, lengths[-1]), heads, None)
        assert_same(ops, ops.download(alone), mixed[last])


def through_a_cache(heads, cache_type, length, ops):
    """Of one window: two batches, and then a token. All must give what one batch gives without a cache."""
    q, k, v = qkv(ops, heads, length, cache_type)
    past = empty_past(ops, cache_type, heads.kv_count, heads.window or length, heads.size)
    for held in (past.keys, past.values):
        nans = np.full((*held.shape[:2], held.shape[2] * held.dtype.itemsize), 255, np.uint8)
        ops.write(held, nans.view(held_as(cache_type, heads.size)[1]))

    def step(rows, batch, ops):
        mixed = ops.attend(q[rows], k[rows], v[rows], batch, heads, past)
        ops.remember(past, k[rows], v[rows], batch)
        return mixed

    middle = length * 2 // 3
    parts = [
        ops.download(step(rows, batch_of(ops, rows.stop - rows.start, first=rows.start), ops))
        for rows in (slice(0, middle), slice(middle, length - 1))
    ]
    token = ops.capture(partial(step, slice(-1, None), batch_of(ops, 1, first=length - 1)), "float32")()
    yield from (*parts, token, ops.download(past.keys), ops.download(past.values))
    whole = ops.download(ops.attend(q, k, v, batch_of(ops, length), heads, None))
    assert_same(ops, np.concatenate(parts), whole[:-1])
    np.testing.assert_allclose(token, whole[-1:], rtol=0, atol=1e-5)


def rounded_by_a_half_precision_cache(ops):
    values = np.concatenate([normal(2000) * np.geomspace(1e-9, 1e6, 2000), [0, 65520, -np.inf]])
    row, past = ops.upload(values.astype(np.float32)[None]), Past(*(ops.empty((1, 1, 2003), np.float16) for _ in "kv"))
    with np.errstate(over="ignore"):
        ops.remember(past, row, row, batch_of(ops, 1))
    yield ops.download(past.keys).view(np.uint16)


def attention(on):
    kinds, lengths = [Heads(6, 2, 256, 0.06, None), Heads(3, 1, 80, 0.3, 9)], (40, 1, 6)
    if on == "simulator":
        kinds, lengths = [Heads(4, 2, 6, 0.4, None), Heads(2, 1, 5, 1.0, 4)], (9, 1, 6)
    else:
        kinds += [Heads(6, 2, 64, 0.125, None), Heads(3, 3, 20, 0.3, 150), Heads(7, 1, 6, 1.0, 5)]
        kinds, lengths = [*kinds, Heads(2, 1, MAX_HEAD_SIZE, 0.03, None)], (300, 1, 77)
    for heads in kinds:
        name = f"attend-{heads.count}x{heads.size}"
        yield Case(f"{name}-sequences", partial(separate_sequences, heads, lengths))
        for cache_type in ("F32", "F16"):
            yield Case(f"{name}-{cache_type}", partial(through_a_cache, heads, cache_type, lengths[0]))
    kinds = [Heads(2, 2, 32, 0.2, 4)] if on == "simulator" else [Heads(6, 2, 64, 0.125, None), Heads(3, 1, 96, 0.1, 9)]
    for heads, cache_type in product(kinds, ("Q8_0", "Q4_0")):
        name = f"attend-{heads.count}x{heads.size}-{cache_type}"
        yield Case(name, partial(through_a_cache, heads, cache_type, lengths[0]))
    heads = Heads(6, 2, 6, 0.4, 5 if on == "simulator" else 150)

    def with_sinks(run, ops):
        return run(replace(heads, sinks=ops.upload(2 * normal(6))), ops=ops)

    yield Case("attend-sinks-sequences", partial(with_sinks, partial(separate_sequences, lengths=lengths)))
    yield Case("attend-sinks-F16", partial(with_sinks, partial(through_a_cache, cache_type="F16", length=lengths[0])))
    yield Case("remember-float16", rounded_by_a_half_precision_cache, atol=0)


def along_sequences(step, rows, shapes, lengths, ops):
    """For `step(ops, *rows, batch, state)`. The first sequence again, in parts and through a state, keeps its bits."""
    rows, length = [ops.upload(x) for x in rows], lengths[0]
    whole = ops.download(step(ops, *rows, batch_of(ops, *lengths), None))
    state = State(*(ops.upload(np.full(shape, np.nan, np.float32)) for shape in shapes))  # position 0 ignores it

    def part(start, stop, ops):
        return step(ops, *(x[start:stop] for x in rows), batch, state)

    parts = []
    for start, stop in pairwise([0, 1, length - 3, length - 1]):
        batch = batch_of(ops, stop - start, first=start)
        with one_thread():
            parts.append(ops.download(part(start, stop, ops)))
    batch = batch_of(ops, 1, first=length - 1)
    parts.append(ops.capture(partial(part, length - 1, length), "float32")())
    yield from (whole, *map(ops.download, vars(state).values()))
    assert_same(ops, np.concatenate(parts), whole[:length])


def recurrences(on):
    lengths, width = ((6, 1), 37) if on == "simulator" else ((40, 1, 6), 300)
    rows = sum(lengths)

    def convolve(taps, bias, ops, x, batch, state):
        return ops.convolve(x, batch, uploaded(ops, taps), uploaded(ops, bias), state)

    for count, bias in ((4, normal(width)), (3, None)):
        step, shapes = partial(convolve, normal(count, width), bias), [(count - 1, width), (1,)]
        yield Case(f"convolve-{count}", partial(along_sequences, step, [normal(rows, width)], shapes, lengths))

    def scan(rule, is_delta, ops, q, k, v, steps, betas, batch, state):
        rule = ScanRule(*(uploaded(ops, value) for value in vars(rule).values()))
        return ops.scan(q, k, v, steps, betas if is_delta else None, batch, rule, state)

    # Heads, groups, key size, value size and run: a delta net's two orders of heads, and Mamba-2.
    kinds = {"tiled": (6, 2, 128, 128, 1), "grouped": (6, 2, 21, 21, 3), "mamba": (4, 2, 40, 80, 2)}
    if on == "simulator":
        kinds = {"tiled": (2, 2, 34, 1, 1), "mamba": (2, 1, 3, 2, 2)}
    for name, sizes in kinds.items():
        (heads, groups, key_size, value_size, _), is_delta = sizes, name != "mamba"
        rates = -np.geomspace(0.01, 60, heads, dtype=np.float32)  # from a long memory to none
        rule = ScanRule(*sizes, rates, normal(heads), None if is_delta else normal(heads, seed=1))
        inputs = [normal(rows, groups * key_size, seed=seed) / np.float32(key_size**0.5) for seed in (1, 2)]
        inputs += [normal(rows, heads * value_size), normal(rows, heads, seed=3), normal(rows, heads, seed=4)]
        inputs[3][2, :2], inputs[4][3, :2] = (-100, 9), (100, -60)
        shapes = [(1,), (heads, key_size, value_size)]
        yield Case(f"scan-{name}", partial(along_sequences, partial(scan, rule, is_delta), inputs, shapes, lengths))


def hard_to_quantise(on):
    """Blocks of every size of scale, blocks whose values lie on and beside the halfway points, and ties of sign."""
    count = 6 if on == "simulator" else 600
    scaled = normal(count, 32) * np.geomspace(1e-9, 1e5, count, dtype=np.float32)[:, None]
    halfway = [np.r_[top, np.arange(31) % (2 * top) - min(top, 16) + 0.5].astype(np.float32) for top in (127, 8)]
    near = [block * step for block in halfway for step in (np.float32(1), *normal(count // 2))]
    beside = [np.r_[127, np.nextafter(halfway[0][1:], np.float32(0))]]
    special = np.zeros(32), np.r_[1, -3, 3, np.zeros(29)], np.r_[1, 3, -3, np.zeros(29)]
    return np.vstack([scaled, near, beside, special], dtype=np.float32).reshape(2, -1)


def quantised_bytes(type_name, x, ops):
    past, rows = empty_past(ops, type_name, 1, *x.shape), ops.upload(x)
    ops.remember(past, rows, rows, batch_of(ops, len(x)))
    yield ops.download(past.keys)


def not_finite_stays_so(type_name, ops):
    x = normal(3, 32)
    x[0, 5], x[1, 31] = np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        yield np.isfinite(ops.download(ops.round_to(type_name, ops.upload(x))))


def cache_types(on):
    x = hard_to_quantise(on)
    for name in ("F16", "Q8_0", "Q4_0"):
        rows = normal(3, 45) if name == "F16" else x
        yield from both_paths(f"round_to-{name}", lambda ops, x, name: ops.round_to(name, x), [rows], name, atol=0)
        yield Case(f"round_to-{name}-not_finite", partial(not_finite_stays_so, name), atol=0)
        if name != "F16":
            yield Case(f"remember-{name}", partial(quantised_bytes, name, x), atol=0)
    for size in (64,) if on == "simulator" else (64, 128, MAX_HEAD_SIZE):
        yield from both_paths(f"hadamard-{size}", operation("hadamard"), [normal(3, 2 * size)], size, atol=2e-6)


def rowwise(on):
    for size, atol in ((21, 1e-6), (5376, 1e-5)):
        x, weight, bias = normal(3, 2 * size) + 2, normal(size), normal(size, seed=1)
        for name, vectors in {"bare": [None], "rms": [weight], "layer": [weight, bias]}.items():
            yield from both_paths(
                f"norm-{size}-{name}", operation("norm"), [x], size, 0.1, *vectors, atol=atol, rtol=1e-6
            )

    def turn(ops, x, positions, frequencies, adjacent):
        return ops.rope(x, 80, ops.rotation(positions, frequencies, 1.25), adjacent)

    rows = normal(3, 240), np.array([0, 7, 262_143], np.int32)
    for name, adjacent in {"halves": False, "adjacent": True}.items():
        yield from both_paths(f"rope-{name}", turn, rows, np.geomspace(1, 1e-6, 35), adjacent)

    def activate(ops, x, times, kind, *parameters):
        return ops.activate(kind, x, times, *parameters)

    x = np.concatenate([np.linspace(-12, 12, 995), [-1e4, -100, 100, 1e4]]).astype(np.float32).reshape(3, 333)
    y, others = normal(3, 333), [("scaled", 0.7), ("sigmoid",), ("relu2",), ("swish", 1.702, 7.0), ("clip", 7.0, 1.0)]
    for function in [("silu",), ("gelu",), ("xielu", 0.8, 1.1, 0.5, -1e-6), ("softcap", 5.0), *others]:
        yield from both_paths(f"activate-{function[0]}", activate, [x], None, *function, atol=2e-6, rtol=1e-6)
        yield from both_paths(f"activate-{function[0]}-times", activate, [x, y], *function, rtol=1e-6)
    yield from both_paths("add", operation("add"), [x, y], 0.3, rtol=1e-6)
    yield from both_paths("scale", operation("scale"), [x], 2, atol=0)
    yield from both_paths("columns", operation("columns"), [x], 7, 50, atol=0)
    yield Case("stack", lambda ops: [ops.download(ops.stack([ops.upload(x)[1:], ops.upload(y)]))], atol=0)
    yield from both_paths("stack-rows", lambda ops, x: ops.stack([x[i : i + 1] for i in range(len(x))]), [x], atol=0)
    yield from both_paths("beside", operation("beside"), [x, normal(3, 21)], atol=0)
    yield from both_paths("scale_rows", operation("scale_rows"), [x, normal(3, 1)], rtol=1e-6)
    yield from both_paths("take", lambda ops, rows, x: ops.take(x, rows), [np.array([2, 2, 0], np.int32)], y, atol=0)

    def of_each_head(ops, x):
        return ops.reshape(ops.columns(ops.reshape(x, 111), 5, 20), 60)

    yield from both_paths("reshape", of_each_head, [x], atol=0)

    def with_numpy_numbers(ops, x):
        x = ops.norm(ops.columns(x, np.int64(7), np.int32(50)), np.int64(25), np.float32(0.1), None)
        turns = ops.columns(x, np.uint8(1), np.int64(4))
        return ops.scale(ops.rope(x, np.int64(10), turns, np.True_), np.float64(0.5))

    yield from both_paths("numpy_numbers", with_numpy_numbers, [y])


def experts(on):
    rows, count = (9, 5) if on == "simulator" else (300, 40)
    scores = np.round(normal(rows, count), 1)  # with ties
    scores[:, 2] -= 9  # an expert that nothing uses

    def mix(ops, x, scores, scales, matrix):
        routing = ops.route(scores, 3, scales)
        return ops.combine(ops.matmul(ops.dispatch(x, routing), matrix, routing), routing)

    def fields(ops):
        yield from map(ops.download, vars(ops.route(ops.upload(scores), 3, None)).values())

    matrix = random_matrix("Q8_0", count, 24, 64).part(4, 19)
    yield from both_paths("experts", mix, [normal(rows, 64), scores], normal(count), matrix)
    yield Case("route", fields, atol=1e-6)

    def gated(gating, ops):
        """Barring two experts of each group must give the bits of a router that lacks them."""
        scores, kept = 3 * normal(rows, 20) - np.linspace(0, 16, rows, dtype=np.float32)[:, None], np.arange(20) % 5 > 1
        found = []
        for given, columns in ((np.where(kept, scores, -np.inf), ...), (scores[:, kept], kept)):
            bias = None if gating.bias is None else ops.upload(gating.bias[columns])
            routing = ops.route(ops.upload(given.copy()), 3, None, replace(gating, bias=bias))
            found.append([ops.download(array) for array in vars(routing).values()])
        np.testing.assert_allclose(found[0][1], found[1][1], rtol=1e-6 if ops.name.startswith("torch") else 0)
        np.testing.assert_array_equal(found[0][3], np.flatnonzero(kept)[found[1][3]])
        yield from found[0]

    bias = normal(20) / 4
    for name, gating in {
        "unnormalised": Gating(normalised=False),
        "softmax-groups": Gating(bias=bias, groups=4, groups_used=1),
        "sigmoid-groups": Gating(True, True, bias, 4, 2),
    }.items():
        yield Case(f"route-{name}", partial(gated, gating), atol=1e-6)


def comparisons(on):
    def compare(vocabulary, offset, ops):
        parent = np.round(normal(rows, vocabulary) * 4, 1) + offset  # with ties
        variant, targets = parent + normal(rows, vocabulary, seed=1), np.arange(rows, dtype=np.int32)
        variant[0], variant[-2, -1], variant[-1, 7] = parent[0], np.nan, -np.inf
        parent[:2, 8:11], variant[0, 8:11], variant[1, 8:10] = -np.inf, -np.inf, -np.inf  # barred tokens
        parent[1, 11], variant[1, 11] = -1e30, -np.inf
        found = ops.compare(*map(ops.upload, (parent, variant, targets)))
        assert found.kld[0] == 0 < found.kld[1] < 5
        assert np.isnan(found.kld[-2])
        assert found.kld[-1] == np.inf
        assert ((found.top_ids >= 0) & (found.top_ids < vocabulary)).all()
        yield from (values[:-2] for values in vars(found).values())

    rows = 4 if on == "simulator" else 6
    vocabulary, offset = {"simulator": (103, -3), "gpu": (262_147, -3), "cpu": (1003, -30)}[on]
    yield Case("compare", partial(compare, vocabulary, offset), atol=1e-6)


def cases(device):
    groups = tensor_types, products, attention, recurrences, cache_types, rowwise, experts, comparisons
    return [case for group in (*groups, fast_products, as_llama_cpp) for case in group(machine(device))]
