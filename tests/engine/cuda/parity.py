"""What only the CUDA back end has, and whole models on it. These run in a process of their own.

`test_devices_agree.py` runs them in the simulator, and `benchmarks.cuda` on a GPU.
"""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import engine
from engine.backend import Heads
from engine.cuda import memory
from engine.cuda.backend import CudaBackend
from engine.cuda.layout import SIMULATED
from engine.devices import open_backend
from engine.reference import self_check
from engine.reference.backend import ReferenceBackend
from surgery.cli import main as surgery
from testkit import gpu_measurements as benchmark
from tests.engine.operation_cases import batch_of, both_paths, machine, normal, random_matrix, through_experts
from tests.engine.scheduling import alone, finish, job, scheduler_of
from tests.support.tiny import TOKENS, VARIANTS
from tests.support.tiny_hybrids import EVERY_HYBRID
from tests.support.tiny_newer import NEWER

ON_HARDWARE = machine("cuda") == "gpu"
IDS = TOKENS if ON_HARDWARE else TOKENS[:11]  # still past the sliding window


@pytest.fixture
def gpu():
    return open_backend("cuda")


def test_a_matrix_goes_in_several_panels_and_parts(gpu, monkeypatch):
    monkeypatch.setattr(memory, "PANEL_WEIGHTS", 128 * 32)
    monkeypatch.setattr(memory, "UPLOAD_BYTES", 34 * 50)
    matrix = random_matrix("Q8_0", 310, 32, bias=normal(310))

    def product(ops, x, matrix):
        return ops.matmul(x, matrix.part(9, 299))

    assert len(gpu.memory.panels(matrix.part(9, 299))) == 3
    for case in both_paths("panels", product, [normal(9, 32)], matrix):
        np.testing.assert_allclose(*(list(case.run(ops)) for ops in (gpu, ReferenceBackend())), rtol=0, atol=case.atol)


def test_experts_go_in_several_panels_and_calls(gpu, monkeypatch):
    monkeypatch.setattr(memory, "PANEL_WEIGHTS", 4 * 16 * 64)
    rows = 3 * gpu.device.expert_rows
    matrix, scores = random_matrix("F16", 11, 15, 45, bias=normal(15)), normal(rows, 11)
    scores[:, 1] += 9  # so it has several runs
    scores[:, 4:9] -= 99  # so a whole panel has none

    for case in both_paths("experts", through_experts, [normal(rows, 45), scores], matrix):
        np.testing.assert_allclose(*(list(case.run(ops)) for ops in (gpu, ReferenceBackend())), rtol=0, atol=case.atol)


def test_a_value_that_is_not_finite_reaches_only_the_rows_that_attend_to_it(gpu):
    q, k, v = (normal(9, 8, seed=seed) for seed in range(3))
    v[2, 3] = np.nan

    mixed = gpu.attend(*map(gpu.upload, (q, k, v)), batch_of(gpu, 6, 3), Heads(1, 1, 8, 1.0, 3), None)

    assert np.argwhere(np.isnan(gpu.download(mixed))).tolist() == [[2, 3], [3, 3], [4, 3]]


def test_an_array_in_host_memory_is_refused(gpu):
    with pytest.raises(TypeError, match="host memory"):
        gpu.scale(normal(2, 8), 2.0)


@pytest.mark.parametrize(("precision", "least", "most"), [("tf32", 1e-5, 5e-3), ("bfloat16", 1e-3, 4e-2)])
def test_reduced_precision_is_named_and_rounds(precision, least, most):
    ops, matrix, x = open_backend("cuda", precision=precision), random_matrix("Q4_0", 64, 128), normal(9, 128)

    product = ops.download(ops.matmul(ops.upload(x), matrix))

    assert least < np.abs(product - ReferenceBackend().matmul(x, matrix)).max() < most
    np.testing.assert_array_equal(ops.download(ops.matmul(ops.upload(x[5:]), matrix)), product[5:])
    assert ops.describe()["precision"] == precision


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

    found = [session.prefill(IDS[:-2]), *(session.decode(token).copy() for token in IDS[-2:])]

    np.testing.assert_allclose(found, engine.load(path, "cpu").logits(IDS)[-3:], rtol=0, atol=1e-3)


@pytest.mark.parametrize("variant", NEWER if ON_HARDWARE else ["gpt-oss", "deepseek2"])
def test_model_attends_and_routes_as_on_the_cpu(tiny, variant):
    path, ids = (tiny(variant), IDS) if ON_HARDWARE else (tiny(variant, width=16, blocks=2), IDS[:3])
    session = engine.load(path, "cuda").session(len(ids))

    found = [session.prefill(ids[:-1]), session.decode(ids[-1])]

    np.testing.assert_allclose(found, engine.load(path, "cpu").logits(ids)[-2:], rtol=0, atol=1e-3)


@pytest.mark.parametrize("variant", EVERY_HYBRID if ON_HARDWARE else ["qwen3next-early", "nemotron_h", "lfm2"])
def test_model_carries_its_state_as_on_the_cpu(tiny, variant):
    path, ids = (tiny(variant), IDS) if ON_HARDWARE else (tiny(variant, width=16, blocks=1), IDS[:4])
    session = engine.load(path, "cuda").session(len(ids))

    found = [session.prefill(ids[:-2]), *(session.decode(token).copy() for token in ids[-2:])]

    np.testing.assert_allclose(found, engine.load(path, "cpu").logits(ids)[-3:], rtol=0, atol=1e-3)


@pytest.mark.skipif(SIMULATED, reason="heads this large are slow there, and each operation has its own case")
def test_model_generates_with_a_quantised_cache_as_on_the_cpu(tiny):
    path = tiny("qwen3", width=128, blocks=1, tensor_type="Q4_0")  # heads of 64, which are turned

    def run(device, kv_type):
        session = engine.load(path, device).session(3, kv_type)
        return np.array([session.prefill(IDS[:2]), session.decode(IDS[2])])

    expected = run("cpu", "q4_0")
    assert np.abs(run("cuda", "q4_0") - expected).max() < np.abs(run("cpu", "f32") - expected).max() / 10


def test_model_serves_jobs_together_with_the_bits_that_each_gets_alone(tiny):
    model = engine.load(tiny("granitemoe", width=32, tensor_type="Q4_0", blocks=1), "cuda")
    scheduler = scheduler_of(model, parallel=2, context=5)
    scheduler.submit([job(IDS[:1], 3)])
    scheduler.step()

    (second,) = finish(scheduler, job(IDS[:2], 2))

    assert (second.cached_tokens, max(map(len, scheduler._steps))) == (1, 2)
    np.testing.assert_array_equal(second.writer.logits, alone(model, second, context=5))


def test_model_is_bit_identical_in_the_three_forms_of_a_cut(tiny, tmp_path):
    parent, ids = small(tiny, "llama"), IDS[: 3 if SIMULATED else None]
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


def test_model_has_the_same_observations_of_experts_and_importance_as_on_the_cpu(tiny):
    from ablation.experts.observing import observe
    from ablation.importance import add_importance, no_importance

    path, ids, found = small(tiny, "gemma4-moe"), IDS[: 1 if SIMULATED else None], {}
    for device in ("cuda", "cpu"):
        network = engine.load(path, device).network
        observed, tensors = next(observe(network, [ids], len(ids))), no_importance(network, False)
        tensors = {name: importance for name, importance in tensors.items() if name.startswith("blk.0.")}
        add_importance(network, [ids], len(ids), tensors)
        found[device] = [
            *(observed[name] for name in ("gram", "saliency", "order")),
            *(t.sums for t in tensors.values()),
        ]

    for ours, expected in zip(found["cuda"], found["cpu"], strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-3, atol=1e-3 * expected.max())


@pytest.mark.skipif(SIMULATED, reason="the benchmark calls the driver")
def test_model_goes_through_each_measurement_of_the_benchmark(tiny):
    path, ops = small(tiny, "llama"), open_backend("cuda", device_memory=8 << 20)
    model = engine.load(path, "cuda")

    rates = benchmark.bandwidth(ops), benchmark.cublas_rate(ops, 64), benchmark.sweep_rate(model.network, 4, 2)
    tokens, read = benchmark.decode_speed(model, 4, 2)

    assert min(*rates, *benchmark.prefill_speed(model, 4), benchmark.product_bandwidth(ops, "Q4_0", 256, 256)) > 0
    assert 0.5 < read / tokens / path.stat().st_size < 1
    assert 0 < benchmark.logit_error(path, {"device": "cuda"}) < 1e-3
