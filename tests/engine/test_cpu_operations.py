"""Each operation against NumPy in float64, on shapes that do not divide into registers, tiles or blocks."""

import gguf
import numba
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from engine.backend import MAX_HEAD_SIZE, TOP_TOKENS, Batch, Heads, Matrix, Past
from engine.cpu.backend import CpuBackend
from engine.tensor_types import DECODERS
from testkit.random_weights import random_blocks

ops = CpuBackend()
Type = gguf.GGMLQuantizationType


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def random_matrix(type_name, *shape, bias=None):
    data = random_blocks(Type[type_name], shape, np.random.default_rng(0), shape[-1] ** -0.5)
    dense = gguf.dequantize(data, Type[type_name])
    return Matrix(type_name, shape[-1], data.view(np.uint8).reshape(*shape[:-1], -1), bias), dense.astype(np.float64)


def batch_of(*lengths, first=0):
    positions = np.concatenate([first + np.arange(length, dtype=np.int32) for length in lengths])
    return Batch(np.zeros_like(positions), positions, lengths, 1000)


def test_every_type_that_gguf_dequantises_has_a_decoder():
    assert set(DECODERS) == {"F32", "F16", *(kind.name for kind in gguf.quants._type_traits)}


@pytest.mark.parametrize("type_name", DECODERS)
def test_decoding_gives_the_bits_that_gguf_gives(type_name):
    weights, size = gguf.GGML_QUANT_SIZES[Type[type_name]]
    data = np.random.default_rng(1).integers(0, 256, (64, 512 // weights * size), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, Type[type_name])

    decoded = ops.embed(Matrix(type_name, 512, data), np.arange(64, dtype=np.int32))

    finite = np.isfinite(expected)
    assert finite.mean() > 0.8
    np.testing.assert_array_equal(decoded.view(np.uint32)[finite], expected.view(np.uint32)[finite])
    assert not np.isfinite(decoded[~finite]).any()


@pytest.mark.parametrize("type_name", DECODERS)
@pytest.mark.parametrize(("activations", "tolerance"), [("float32", 1e-5), ("int16", 5e-4)])
def test_one_token_product(type_name, activations, tolerance):
    (matrix, dense), x = random_matrix(type_name, 37, 512, bias=normal(37)), normal(1, 512)

    product = ops.capture(lambda ops: ops.matmul(x, matrix), activations)()

    np.testing.assert_allclose(product, x @ dense.T + matrix.bias, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("type_name", "rows", "depth", "width"),
    [("F32", 1, 1, 1), ("F16", 7, 45, 19), ("BF16", 13, 803, 70), ("Q4_0", 200, 1568, 333), ("Q6_K", 5, 1792, 65)],
)
def test_product_of_any_shape_is_the_same_in_any_batch_and_on_any_threads(type_name, rows, depth, width):
    (matrix, dense), x = random_matrix(type_name, width, depth, bias=normal(width)), normal(rows, depth)

    product = ops.matmul(x, matrix)

    np.testing.assert_allclose(product, x @ dense.T + matrix.bias, rtol=0, atol=2e-5)
    np.testing.assert_allclose(ops.capture(lambda ops: ops.matmul(x[:1], matrix), "float32")(), product[:1], atol=2e-5)
    threads = numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        np.testing.assert_array_equal(ops.matmul(x[rows // 2 :], matrix), product[rows // 2 :])
    finally:
        numba.set_num_threads(threads)


def reference_attention(q, k, v, heads):
    q, k, v = (x.astype(np.float64).reshape(len(x), -1, heads.size) for x in (q, k, v))
    k, v = (np.repeat(x, heads.count // heads.kv_count, axis=1) for x in (k, v))
    distance = np.subtract.outer(np.arange(len(q)), np.arange(len(q)))
    visible = (distance >= 0) & (distance < (heads.window or len(q)))
    weights = softmax(np.where(visible, np.einsum("thd,uhd->htu", q, k) * heads.scale, -np.inf), axis=-1)
    return np.einsum("htu,uhd->thd", weights, v).reshape(len(q), -1)


HEADS = [
    Heads(6, 2, 64, 0.125, None),
    Heads(3, 3, 20, 0.3, 150),
    Heads(7, 1, 6, 1.0, 5),
    Heads(2, 1, MAX_HEAD_SIZE, 0.03, None),
]


@pytest.mark.parametrize("heads", HEADS)
def test_attention_keeps_sequences_apart(heads):
    lengths = (300, 1, 77)
    q, k, v = (normal(378, n * heads.size, seed=i) for i, n in enumerate((heads.count, heads.kv_count, heads.kv_count)))

    mixed = ops.attend(q, k, v, batch_of(*lengths), heads, None)

    for rows in (slice(0, 300), slice(300, 301), slice(301, 378)):
        np.testing.assert_allclose(mixed[rows], reference_attention(q[rows], k[rows], v[rows], heads), atol=1e-5)
    np.testing.assert_array_equal(ops.attend(q[301:], k[301:], v[301:], batch_of(77), heads, None), mixed[301:])


@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("cache_type", [np.float32, np.float16])
def test_attention_through_a_cache_of_one_window(heads, cache_type):
    q, k, v = (normal(300, n * heads.size, seed=i) for i, n in enumerate((heads.count, heads.kv_count, heads.kv_count)))
    k, v = (x.astype(cache_type).astype(np.float32) for x in (k, v))
    past = Past(*(np.full((heads.kv_count, heads.window or 300, heads.size), np.nan, cache_type) for _ in "kv"))

    parts = []
    for rows in (slice(0, 170), slice(170, 299)):
        batch = batch_of(rows.stop - rows.start, first=rows.start)
        parts.append(ops.attend(q[rows], k[rows], v[rows], batch, heads, past))
        ops.remember(past, k[rows], v[rows], batch)
    last = ops.capture(
        lambda ops: ops.attend(q[299:], k[299:], v[299:], batch_of(1, first=299), heads, past), "float32"
    )

    whole = ops.attend(q, k, v, batch_of(300), heads, None)
    np.testing.assert_array_equal(np.concatenate(parts), whole[:299])
    np.testing.assert_allclose(last(), whole[299:], atol=1e-5)


def test_a_half_precision_cache_rounds_as_numpy_does():
    values = np.concatenate([normal(2000) * np.geomspace(1e-9, 1e6, 2000, dtype=np.float32), [0, 65520, -np.inf]])
    values = values.astype(np.float32)[None]
    past = Past(*(np.zeros((1, 1, values.size), np.float16) for _ in "kv"))

    ops.remember(past, values, values, batch_of(1))

    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(past.keys[0], values.astype(np.float16))


def test_norms():
    x, weight, bias = normal(5, 63) + 2, normal(21), normal(21, seed=1)
    runs = x.reshape(15, 21).astype(np.float64)
    rms = runs / np.sqrt((runs**2).mean(1, keepdims=True) + 0.1)
    layer = (runs - runs.mean(1, keepdims=True)) / np.sqrt(runs.var(1, keepdims=True) + 0.1)

    np.testing.assert_allclose(ops.norm(x, 21, 0.1, None), rms.reshape(5, 63), atol=1e-6)
    np.testing.assert_allclose(ops.norm(x, 21, 0.1, weight, bias), (layer * weight + bias).reshape(5, 63), atol=2e-6)


def test_activations_hold_far_from_zero():
    x = np.concatenate([np.linspace(-12, 12, 997), [-1e4, -100, 100, 1e4]]).astype(np.float32)[None]
    u = x.astype(np.float64)
    expected = {
        ("silu",): u * (1 + np.tanh(u / 2)) / 2,
        ("gelu",): u * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3))) / 2,
        ("xielu", 0.8, 1.1, 0.5, -1e-6): np.where(u > 0, 0.8 * u * u, 1.1 * (np.expm1(np.minimum(u, -1e-6)) - u))
        + u / 2,
        ("softcap", 5.0): 5 * np.tanh(u / 5),
    }
    for (kind, *parameters), values in expected.items():
        np.testing.assert_allclose(ops.activate(kind, x, None, *parameters), values, rtol=1e-6, atol=2e-6, err_msg=kind)


def test_experts_are_chosen_weighted_and_mixed():
    (matrix, dense), x, scores, scales = random_matrix("Q8_0", 11, 24, 64), normal(9, 64), normal(9, 11), normal(11)

    def mix(ops, rows):
        routing = ops.route(scores[rows], 3, scales)
        return ops.combine(ops.matmul(ops.dispatch(x[rows], routing), matrix.part(4, 20), routing), routing)

    chosen = np.argsort(-scores)[:, :3]
    weights = softmax(np.take_along_axis(scores, chosen, 1), axis=1) * scales[chosen]
    expected = np.einsum("rk,rkod,rd->ro", weights, dense[chosen][:, :, 4:], x)
    np.testing.assert_allclose(mix(ops, slice(9)), expected, atol=1e-5)
    np.testing.assert_allclose(ops.capture(lambda ops: mix(ops, slice(1)), "float32")(), expected[:1], atol=1e-5)


def test_comparison_of_logits():
    parent = np.round(normal(6, 1003) * 4, 1) - 30  # with ties
    variant, targets = parent + normal(6, 1003, seed=1), np.arange(6, dtype=np.int32)
    variant[0], variant[4, 1002], variant[5, 7] = parent[0], np.nan, -np.inf

    comparison = ops.compare(parent, variant, targets)

    logs = log_softmax(np.stack([parent, variant], 1)[:4].astype(np.float64), axis=-1)
    np.testing.assert_allclose(comparison.kld[:4], (np.exp(logs[:, 0]) * (logs[:, 0] - logs[:, 1])).sum(1), atol=1e-6)
    assert comparison.kld[0] == 0
    assert np.isnan(comparison.kld[4:]).all()
    top = np.argsort(-logs, axis=-1, kind="stable")[..., :TOP_TOKENS]
    np.testing.assert_array_equal(comparison.top_ids[:4], top)
    rated = np.take_along_axis(logs[:, None], top[:, :, None], -1)
    np.testing.assert_allclose(comparison.top_logprobs[:4], rated, atol=1e-5)
    np.testing.assert_allclose(comparison.target_logprobs[:4], logs[np.arange(4), :, targets[:4]], atol=1e-5)
