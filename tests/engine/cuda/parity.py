"""The CUDA back end against the CPU's. These run in a process of their own, on whichever device it opens.

`test_devices_agree.py` runs them in the simulator and on emulated PTX, and `benchmarks.cuda` on a GPU.
"""

import json
import os
import shutil

import gguf
import numpy as np
import pytest
from click.testing import CliRunner

import engine
from engine.backend import Batch, Heads, Matrix, Past
from engine.cpu.backend import CpuBackend
from engine.cuda import memory, self_check
from engine.cuda.backend import CudaBackend
from engine.cuda.layout import SIMULATED
from engine.devices import open_backend
from engine.tensor_types import DECODERS
from surgery.cli import main as surgery
from testkit.random_weights import random_blocks
from tests.support.tiny import TOKENS, VARIANTS

Type = gguf.GGMLQuantizationType
ON_HARDWARE = not SIMULATED and "EMULATED_GPU" not in os.environ
IDS = TOKENS if ON_HARDWARE else TOKENS[:11]  # still past the sliding window


def sized(simulated, otherwise):
    return simulated if SIMULATED else otherwise


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def random_matrix(type_name, *shape, bias=None):
    data = random_blocks(Type[type_name], shape, np.random.default_rng(0), shape[-1] ** -0.5)
    return Matrix(type_name, shape[-1], data.view(np.uint8).reshape(*shape[:-1], -1), bias)


def batch_of(ops, *lengths, first=0):
    positions = ops.upload(np.concatenate([first + np.arange(length, dtype=np.int32) for length in lengths]))
    return Batch(positions, positions, lengths, 1000)


@pytest.fixture
def gpu():
    return open_backend("cuda")


@pytest.fixture
def agree(gpu):
    """Runs `compute(ops, *inputs)` on both back ends, and returns the GPU's result."""

    def run(compute, *inputs, atol=1e-5, rtol=1e-6):
        results = [compute(ops, *map(ops.upload, inputs)) for ops in (gpu, CpuBackend())]
        found = results[0] if isinstance(results[0], np.ndarray) else gpu.download(results[0])
        np.testing.assert_allclose(found, results[1], rtol=rtol, atol=atol, equal_nan=False)
        return found

    return run


@pytest.mark.parametrize("type_name", DECODERS)
def test_type_decodes_to_the_bits_that_gguf_gives_and_multiplies(gpu, agree, type_name):
    weights, size = gguf.GGML_QUANT_SIZES[Type[type_name]]
    data = np.random.default_rng(1).integers(0, 256, (sized(9, 70), 512 // weights * size), np.uint8)
    ids = np.arange(len(data), dtype=np.int32)[::-1]
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data[ids], Type[type_name])

    decoded = gpu.download(gpu.embed(Matrix(type_name, 512, data), gpu.upload(ids)))

    finite = np.isfinite(expected)
    assert finite.mean() > 0.7
    np.testing.assert_array_equal(decoded.view(np.uint32)[finite], expected.view(np.uint32)[finite])
    assert not np.isfinite(decoded[~finite]).any()
    matrix = random_matrix(type_name, sized(5, 37), sized(768, 1280))
    agree(lambda ops, x: ops.capture(lambda ops: ops.matmul(x, matrix), "float32")(), normal(1, matrix.columns))


SHAPES = [("F32", 1, 1, 1), ("F16", 7, 45, 19), ("BF16", 13, 67, 70), ("Q4_0", *sized((19, 96, 64), (1100, 160, 320)))]
if ON_HARDWARE:  # cuBLAS picks its algorithm by shape: these are Gemma 4's
    SHAPES += [
        ("Q4_0", 700, 21504, 5376),
        ("Q4_0", 700, 5376, 21504),
        ("Q8_0", 700, 2560, 512),
        ("Q6_K", 520, 2560, 65536),
    ]


@pytest.mark.parametrize(("type_name", "rows", "depth", "width"), SHAPES)
@pytest.mark.parametrize("biased", [False, True])
def test_product_of_any_shape_is_the_same_in_any_batch(gpu, agree, type_name, rows, depth, width, biased):
    def matrix(ops):
        return random_matrix(type_name, width, depth, bias=ops.upload(normal(width)) if biased else None)

    x = normal(rows, depth)

    whole = agree(lambda ops, x: ops.matmul(x, matrix(ops)), x, atol=1e-4)

    np.testing.assert_array_equal(gpu.download(gpu.matmul(gpu.upload(x)[rows // 3 :], matrix(gpu))), whole[rows // 3 :])
    last, stored = gpu.upload(x)[-1:], matrix(gpu)
    np.testing.assert_allclose(gpu.capture(lambda ops: ops.matmul(last, stored), "float32")(), whole[-1:], atol=1e-4)
    agree(lambda ops, ids: ops.embed(stored, ids), np.array([width - 1, 0], np.int32), atol=0)


def test_a_matrix_goes_in_several_panels_and_parts(gpu, agree, monkeypatch):
    monkeypatch.setattr(memory, "PANEL_WEIGHTS", 128 * 32)
    monkeypatch.setattr(memory, "UPLOAD_BYTES", 34 * 50)

    def matrix(ops):
        return random_matrix("Q8_0", 310, 32, bias=ops.upload(normal(310))).part(9, 299)

    def recorded(ops, x):
        stored = matrix(ops)
        return ops.capture(lambda ops: ops.matmul(x, stored), "float32")()

    assert len(gpu.memory.panels(matrix(gpu))) == 3
    agree(lambda ops, x: ops.matmul(x, matrix(ops)), normal(9, 32))
    agree(recorded, normal(1, 32))


@pytest.mark.parametrize(("precision", "least", "most"), [("tf32", 1e-5, 5e-3), ("bfloat16", 1e-3, 4e-2)])
def test_reduced_precision_is_named_and_rounds(precision, least, most):
    ops, matrix, x = open_backend("cuda", precision=precision), random_matrix("Q4_0", 64, 128), normal(9, 128)

    product = ops.download(ops.matmul(ops.upload(x), matrix))

    assert least < np.abs(product - CpuBackend().matmul(x, matrix)).max() < most
    np.testing.assert_array_equal(ops.download(ops.matmul(ops.upload(x[5:]), matrix)), product[5:])
    assert ops.describe()["precision"] == precision


HEADS = sized(
    [Heads(4, 2, 6, 0.4, None), Heads(2, 1, 5, 1.0, 4)], [Heads(6, 2, 256, 0.06, None), Heads(3, 1, 80, 0.3, 9)]
)
LONG = sized(9, 40)


def qkv(heads, rows):
    """Values that a float16 cache holds exactly."""
    counts = heads.count, heads.kv_count, heads.kv_count
    return [normal(rows, n * heads.size, seed=i).astype(np.float16).astype(np.float32) for i, n in enumerate(counts)]


@pytest.mark.parametrize("heads", HEADS)
def test_attention_keeps_sequences_apart(gpu, agree, heads):
    inputs = qkv(heads, LONG + 7)

    mixed = agree(lambda ops, *qkv: ops.attend(*qkv, batch_of(ops, LONG, 1, 6), heads, None), *inputs)

    alone = gpu.attend(*(gpu.upload(x[-6:]) for x in inputs), batch_of(gpu, 6), heads, None)
    np.testing.assert_array_equal(gpu.download(alone), mixed[-6:])


@pytest.mark.parametrize(("heads", "cache_type"), list(zip(HEADS, [np.float32, np.float16], strict=True)))
def test_attention_through_a_cache_of_one_window(gpu, heads, cache_type):
    q, k, v = map(gpu.upload, qkv(heads, LONG))
    past = Past(*(gpu.empty((heads.kv_count, heads.window or LONG, heads.size), cache_type) for _ in "kv"))

    parts = []
    for rows in (slice(0, LONG - 3), slice(LONG - 3, LONG - 1)):
        batch = batch_of(gpu, rows.stop - rows.start, first=rows.start)
        parts.append(gpu.download(gpu.attend(q[rows], k[rows], v[rows], batch, heads, past)))
        gpu.remember(past, k[rows], v[rows], batch)
    batch = batch_of(gpu, 1, first=LONG - 1)
    last = gpu.capture(lambda ops: ops.attend(q[-1:], k[-1:], v[-1:], batch, heads, past), "float32")

    whole = gpu.download(gpu.attend(q, k, v, batch_of(gpu, LONG), heads, None))
    np.testing.assert_array_equal(np.concatenate(parts), whole[:-1])
    np.testing.assert_allclose(last(), whole[-1:], atol=1e-5)


@pytest.mark.parametrize("size", [21, 5376])
def test_norms(agree, size):
    x, weight, bias = normal(3, 2 * size) + 2, normal(size), normal(size, seed=1)

    agree(lambda ops, x: ops.norm(x, size, 0.1, None), x)
    agree(lambda ops, x, weight, bias: ops.norm(x, size, 0.1, weight, bias), x, weight, bias)


@pytest.mark.parametrize("adjacent", [False, True])
def test_rotation_holds_at_a_long_context(agree, adjacent):
    def turn(ops, x, positions, frequencies):
        return ops.rope(x, 80, ops.rotation(positions, frequencies, 1.25), adjacent)

    agree(turn, normal(3, 240), np.array([0, 7, 262_143], np.int32), np.geomspace(1, 1e-6, 35))


def test_elementwise_operations_hold_far_from_zero(agree):
    x = np.concatenate([np.linspace(-12, 12, 296), [-1e4, -100, 100, 1e4]]).astype(np.float32).reshape(3, 100)

    for kind, *parameters in [("silu",), ("gelu",), ("xielu", 0.8, 1.1, 0.5, -1e-6), ("softcap", 5.0)]:
        agree(lambda ops, x, y, kind=kind, rest=parameters: ops.activate(kind, x, y, *rest), x, normal(3, 100))
    agree(lambda ops, x, y: ops.columns(ops.scale(ops.add(x, y, 0.3), 2), 7, 50), x, normal(3, 100))


def test_experts_are_chosen_weighted_and_mixed(agree):
    rows, count = sized((9, 5), (300, 40))
    matrix, scores = random_matrix("Q8_0", count, 24, 64).part(4, 19), np.round(normal(rows, count), 1)  # with ties
    scores[:, 2] -= 9  # an expert that nothing uses
    inputs = normal(rows, 64), scores, normal(count)

    def mix(ops, x, scores, scales):
        routing = ops.route(scores, 3, scales)
        return ops.combine(ops.matmul(ops.dispatch(x, routing), matrix, routing), routing)

    agree(mix, *inputs)
    agree(
        lambda ops, x, scores, scales: ops.capture(lambda ops: mix(ops, x[:1], scores[:1], scales), "float32")(),
        *inputs,
    )
    for part in ("slots", "sources", "experts", "starts"):
        agree(lambda ops, scores, part=part: getattr(ops.route(scores, 3, None), part), scores, atol=0)


def test_comparison_of_logits(gpu):
    parent = np.round(normal(4, sized(103, 262_147 if ON_HARDWARE else 1003)) * 4, 1) - 3  # with ties
    variant, targets = parent + normal(*parent.shape, seed=1), np.arange(4, dtype=np.int32)
    variant[0], variant[2, -1], variant[3, 7] = parent[0], np.nan, -np.inf

    found, expected = (ops.compare(*map(ops.upload, (parent, variant, targets))) for ops in (gpu, CpuBackend()))

    assert found.kld[0] == 0
    assert np.isnan(found.kld[2:]).all()
    assert ((found.top_ids >= 0) & (found.top_ids < parent.shape[1])).all()
    for name, values in vars(found).items():
        np.testing.assert_allclose(values[:2], getattr(expected, name)[:2], rtol=0, atol=1e-6, err_msg=name)


def test_self_check_passes_and_names_a_wrong_operation(gpu, monkeypatch):
    self_check.check(gpu)

    norm = CudaBackend.norm
    monkeypatch.setattr(CudaBackend, "norm", lambda ops, x, size, eps, weight: norm(ops, x, size, 0.01, weight))
    with pytest.raises(self_check.SelfCheckError, match="its norm is off by"):
        self_check.check(gpu)


def small(tiny, variant):
    """The simulator's time goes with the number of weights and of blocks."""
    if ON_HARDWARE:
        return tiny(variant)
    return tiny(variant, width=32, tensor_type="Q4_0", blocks={"gemma4-e": 6, "deci": 3}.get(variant, 2))


@pytest.mark.parametrize("variant", VARIANTS if ON_HARDWARE else ["gemma4-e", "gemma4-moe", "gpt2", "phi3", "apertus"])
def test_model_prefills_and_decodes_as_on_the_cpu(tiny, variant):
    path = small(tiny, variant)
    session = engine.load(path, "cuda").session(len(IDS))

    found = [session.prefill(IDS[:-2]), *(session.decode(token) for token in IDS[-2:])]

    np.testing.assert_allclose(found, engine.load(path, "cpu").logits(IDS)[-3:], rtol=0, atol=1e-3)


def test_model_is_bit_identical_in_the_three_forms_of_a_cut(tiny, tmp_path):
    parent, ids = small(tiny, "llama"), IDS[: sized(3, None)]
    masked = engine.load(parent, "cuda", without="attn:1").logits(ids)

    for form in ("declared", "zeroed"):
        child = tmp_path / f"{form}.gguf"
        result = CliRunner().invoke(surgery, f"remove -m {parent} --sublayer attn:1 --form {form} -o {child}")
        assert result.exit_code == 0, result.output
        np.testing.assert_array_equal(engine.load(child, "cuda").logits(ids), masked)
    assert not np.allclose(engine.load(parent, "cpu").logits(ids), masked, atol=1e-2), "the cut did nothing"


def test_model_larger_than_the_budget_gives_the_same_bits(gpu, tiny, capsys):
    path, ids = tiny("llama", width=32, blocks=4, tensor_type="F16"), IDS[:2]
    panel = 320 * 32 * 4 + gpu.device.product_rows * (320 + 32) * 4  # the head, expanded, with its input and output
    budget = panel + 64_000  # of 123,000 bytes of weights

    def run(model):
        session = model.session(4)
        return session.prefill(ids), session.decode(5)

    tight = engine.load(path, "cuda", device_memory=budget)
    np.testing.assert_array_equal(run(tight), run(engine.load(path, "cuda")))
    assert tight.network.ops.memory.peak <= budget
    assert tight.network.ops.memory.uploaded > 123_000, "nothing was sent twice"
    session = engine.load(path, "cuda", device_memory=64_000).session(4)
    np.testing.assert_allclose(session.decode(5), engine.load(path, "cpu").logits([5])[0], atol=1e-3)
    assert "does not fit in 62.5 KiB of GPU memory" in capsys.readouterr().err


def test_model_has_the_same_map_as_on_the_cpu(tiny, tmp_path):
    from ablation.cli import main as ablate

    model, corpus, maps = shutil.copy(small(tiny, "llama"), tmp_path), tmp_path / "corpus.txt", {}
    corpus.write_text("The river rises in the hills, and reaches the sea in spring.")
    for device in ("cuda", "cpu"):
        options = f"--corpus {corpus} --positions 8 --ctx 4 --kinds attn,mlp --exhaustive --out {tmp_path / device}"
        result = CliRunner().invoke(ablate, f"map -m {model} --device {device} {options}", catch_exceptions=False)
        assert result.exit_code == 0, result.output
        maps[device] = json.loads((tmp_path / device / "map.json").read_text())

    rows = [{row["cut"]: row for row in maps[device]["rows"]} for device in ("cuda", "cpu")]
    assert rows[0].keys() == rows[1].keys() >= {"attn:0", "mlp:0", "attn:1", "mlp:1"}
    assert '"backend": "cuda"' in json.dumps(maps["cuda"])
    for cut, expected in rows[1].items():
        assert expected["kld"] > 1e-3
        for metric in ("kld", "top1", "margin_top1", "top8_overlap", "positions"):
            assert rows[0][cut][metric] == pytest.approx(expected[metric], abs=1e-5), (cut, metric)


@pytest.mark.skipif(SIMULATED, reason="the benchmark calls the driver")
def test_model_goes_through_each_measurement_of_the_benchmark(tiny):
    from benchmarks import cuda as benchmark

    path, ops = small(tiny, "llama"), open_backend("cuda", device_memory=8 << 20)
    model = engine.load(path, "cuda")

    rates = benchmark.bandwidth(ops), benchmark.cublas_rate(ops, 64), benchmark.sweep_rate(model.network, 4, 2)
    tokens, read = benchmark.decode_speed(model, 4, 2)

    assert min(rates) > 0
    assert 0.5 < read / tokens / path.stat().st_size < 1
    assert 0 < benchmark.logit_error(path, {"device": "cuda"}) < 1e-3
