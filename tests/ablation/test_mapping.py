import json

import numba
import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax

import engine
import surgery
from ablation.corpus import read_corpus
from ablation.sweep import sizing
from ablation.sweep.runner import LocalRunner
from ablation.windows import cut_windows
from engine.network import Network
from surgery.model_file import ModelFile
from testkit import llama_cpp
from tests.support.sweeps import ablate, corpus_file, graded_model, run_map


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return graded_model(tmp_path_factory.mktemp("graded") / "graded.gguf")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return corpus_file(tmp_path_factory.mktemp("corpus") / "text.txt")


@pytest.fixture
def common(corpus, tmp_path):
    return ["--corpus", corpus, "--ctx", 48, "--positions", 960, "--device", "cpu", "--out", tmp_path / "map"]


def by_cut(document):
    return {row["cut"]: row for row in document["rows"]}


def windows_of(path, corpus, ctx, positions):
    return [
        w.ids for w in cut_windows(read_corpus([corpus]), engine.load(path, "cpu").tokenizer, ctx, 0).take(positions)
    ]


def metrics_by_definition(parent, variant, windows):
    p, q = (log_softmax(np.concatenate(side).astype(np.float64), axis=1) for side in (parent, variant))
    rows, best, choice = np.arange(len(p)), p.argmax(1), q.argmax(1)
    top_p, top_q = np.argsort(-p)[:, :20], np.argsort(-q)[:, :20]
    decisive = p[rows, top_p[:, 0]] - p[rows, top_p[:, 1]] > 0.5
    targets = np.concatenate([np.append(ids[1:], -1) for ids in windows])

    def top20(row):
        union = np.union1d(top_p[row], top_q[row])
        a, b = (
            np.exp(np.where(np.isin(union, top[row]), side[row, union], side[row, top[row, -1]] - 1))
            for side, top in ((p, top_p), (q, top_q))
        )
        a, b = a / a.sum(), b / b.sum()
        return (a * np.log(a / b)).sum()

    return {
        "kld": (np.exp(p) * (p - q)).sum(1).mean(),
        "top1": (best == choice).mean(),
        "margin_top1": (p[rows, best] - p[rows, choice] <= 0.5).mean(),
        "top8_overlap": np.mean([len({*a[:8]} & {*b[:8]}) / 8 for a, b in zip(top_p, top_q, strict=True)]),
        "strict_top1": (best == choice)[decisive].mean(),
        "top20_kld": np.mean([top20(row) for row in rows]),
        "perplexity": np.exp(-q[rows, targets][targets >= 0].mean()),
        "parent_accuracy": (best == targets)[targets >= 0].mean(),
    }


@pytest.mark.parametrize("variant", ["llama", "gemma4-e", "qwen3moe"])
def test_every_row_equals_its_definition_on_the_masked_model(tiny, variant, corpus, tmp_path):
    path = tiny(variant)
    document = run_map("-m", path, "--corpus", corpus, "--ctx", 40, "--positions", 120, "--exhaustive", "-o", tmp_path)

    windows = windows_of(path, corpus, 40, 120)
    parent = [engine.load(path, "cpu").logits(ids) for ids in windows]
    assert len(document["rows"]) == 3 * document["model"]["blocks"]
    for row in document["rows"]:
        masked = engine.load(path, "cpu", without=[row["cut"]])
        expected = metrics_by_definition(parent, [masked.logits(ids) for ids in windows], windows)
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-5, abs=1e-6), row["cut"]
        assert row["kld_low"] < row["kld"] < row["kld_high"]


def test_rows_of_the_real_model_equal_llama_cpp_on_zeroed_files(smollm2, corpus, tmp_path):
    path = smollm2("Q8_0")
    document = run_map("-m", path, "--corpus", corpus, "--ctx", 64, "--positions", 64, "--blocks", 20, "-o", tmp_path)

    windows = windows_of(path, corpus, 64, 64)
    parent = [llama_cpp.logits(path, ids.tolist()) for ids in windows]
    assert len(document["rows"]) == 3
    for row in document["rows"]:
        zeroed = surgery.remove(path, row["cut"], tmp_path / "zeroed.gguf", form="zeroed").path
        outside = metrics_by_definition(parent, [llama_cpp.logits(zeroed, ids.tolist()) for ids in windows], windows)
        zeroed.unlink()
        assert row["kld"] == pytest.approx(outside["kld"], abs=1e-4)


def test_racing_keeps_the_passing_rows_and_their_values(model, common, tmp_path):
    raced = by_cut(run_map("-m", model, *common))
    exhaustive = by_cut(run_map("-m", model, *common, "--exhaustive", "--out", tmp_path / "all"))

    passing = {cut for cut, row in exhaustive.items() if row["passes"]}
    assert "attn:1" in passing
    assert {cut: row for cut, row in raced.items() if row["passes"]} == {cut: exhaustive[cut] for cut in passing}
    assert {row["positions"] for row in exhaustive.values()} == {960}
    assert (raced["mlp:0"]["status"], raced["mlp:0"]["positions"]) == ("stopped", 96)


def test_memory_time_and_threads_change_no_number(model, common, tmp_path, monkeypatch):
    roomy = run_map("-m", model, *common)
    numba.set_num_threads(numba.config.NUMBA_NUM_THREADS)  # each test here starts with one
    tight = run_map("-m", model, *common, "--memory", "500K", "--out", tmp_path / "tight")
    monkeypatch.setattr(sizing, "SECONDS_BETWEEN_SAVES", 1e-9)
    hurried = run_map("-m", model, *common, "--out", tmp_path / "hurried")

    assert tight == roomy == hurried


def test_running_out_of_memory_shrinks_the_batch(model, common, tmp_path, monkeypatch):
    expected, real = run_map("-m", model, *common, "--exhaustive", "--out", tmp_path / "plain"), Network.start

    def start(self, batch, ops=None):
        if len(batch.lengths) > 2:
            raise MemoryError
        return real(self, batch, ops)

    monkeypatch.setattr(Network, "start", start)
    assert run_map("-m", model, *common, "--exhaustive", "--memory", "64M") == expected


def test_more_positions_reuse_what_is_stored_and_give_a_fresh_runs_map(model, common, tmp_path, monkeypatch):
    fresh = run_map("-m", model, *common, "--out", tmp_path / "fresh")
    computed, real = [], LocalRunner.run

    def run(self, jobs):
        computed.extend(
            (row, ids.tobytes()) for job in jobs for group in job.groups for row in group for ids in job.windows
        )
        return real(self, jobs)

    monkeypatch.setattr(LocalRunner, "run", run)
    run_map("-m", model, *common, "--positions", 240, "--exhaustive")

    assert run_map("-m", model, *common) == fresh
    assert len(computed) == len(set(computed))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (["--ctx", 32], "--ctx"),
        (["--seed", 1], "--seed"),
        (["-m"], "model"),
        (["--corpus"], "corpus"),
        (["--reference"], "reference"),
    ],
)
def test_a_folder_refuses_another_sweep(model, tiny, common, tmp_path, change, named):
    run_map("-m", model, *common, "--positions", 48)
    before = (tmp_path / "map" / "map.json").read_bytes()
    if len(change) == 1:
        change = [*change, corpus_file(tmp_path / "other.txt", 9000) if named == "corpus" else tiny("llama")]

    result = ablate("map", *([] if "-m" in change else ["-m", model]), *common, *change)

    assert result.exit_code == 1
    assert f"different {named}" in result.stderr or f"different protocol ({named})" in result.stderr
    assert (tmp_path / "map" / "map.json").read_bytes() == before


def test_a_reference_adds_the_uncut_model_as_a_row(tiny, common, tmp_path):
    quantised = tiny("llama", tensor_type="Q4_0")
    document = run_map(
        "-m", quantised, "--reference", tiny("llama"), *common, "--exhaustive", "--kinds", "attn", "--blocks", "1-2"
    )

    windows = windows_of(quantised, common[1], 48, 960)
    parent = [engine.load(tiny("llama"), "cpu").logits(ids) for ids in windows]
    assert set(by_cut(document)) == {"none", "attn:1", "attn:2"}
    for cut, without in (("none", []), ("attn:2", ["attn:2"])):
        variant = [engine.load(quantised, "cpu", without).logits(ids) for ids in windows]
        assert by_cut(document)[cut]["kld"] == pytest.approx(
            metrics_by_definition(parent, variant, windows)["kld"], abs=1e-6
        )
    removed = surgery.remove(quantised, "attn:1", tmp_path / "cut.gguf", evidence=tmp_path / "map" / "map.json")
    assert [row["cut"] for row in removed.record["evidence"]["rows"]] == ["attn:1"]


def test_a_variant_that_overflows_is_a_failed_row_and_the_rest_go_on(tiny, common):
    # The two biases cancel, and either alone is infinite once the next one is added to it.
    huge = np.full(64, 3e38, np.float32)
    biases = {
        "blk.0.attn_output.bias": huge,
        "blk.0.ffn_down.bias": -huge,
        "blk.1.attn_output.bias": huge,
        "blk.1.ffn_down.bias": -huge,
    }

    rows = by_cut(run_map("-m", tiny("llama-biases", tensors=biases), *common))

    assert (rows["mlp:0"]["status"], rows["mlp:0"]["kld"], rows["mlp:0"]["passes"]) == ("failed", None, False)
    assert "not finite" in rows["mlp:0"]["failure"]
    assert rows["mlp:3"]["kld"] > 0


def test_a_parent_that_gives_nan_is_refused(tiny, common):
    result = ablate("map", "-m", tiny("llama", tensors={"output_norm.weight": np.full(64, np.nan)}), *common)

    assert result.exit_code == 1
    assert "llama.gguf gives logits that are not finite" in result.stderr


def test_passages_quote_the_worst_positions_or_nothing(model, corpus, common):
    worst = run_map("-m", model, *common, "--passages", 3)["passages"]["attn:1"]

    assert len(worst) == 3
    assert worst[0]["kld"] > worst[1]["kld"] > worst[2]["kld"]
    assert all(passage["context"].removeprefix("<s>").strip("\ufffd") in corpus.read_text("utf-8") for passage in worst)
    assert not any(run_map("-m", model, *common, "--passages", 0)["passages"].values())


def test_the_files_and_the_table_agree(tiny, common, tmp_path):
    result = ablate("map", "-m", tiny("gemma4-e"), *common, "--ctx", 8, "--positions", 16, "--blocks", "5,8")

    document, table = json.loads((tmp_path / "map" / "map.json").read_text()), pd.read_csv(tmp_path / "map" / "map.csv")
    rows = by_cut(document)
    assert table["cut"].tolist() == list(rows) == [line.split()[0] for line in result.stdout.splitlines()[1:7]]
    assert table["kld"].tolist() == pytest.approx([row["kld"] for row in rows.values()])
    assert "block 8 reads" in rows["block:5"]["reason"]
    assert rows["attn:8"]["kv_bytes_freed"] == 0
    sizes = ModelFile.open(tiny("gemma4-e")).tensors
    assert rows["mlp:8"]["bytes_freed"] == sum(
        sizes[f"blk.8.ffn_{part}.weight"].nbytes for part in ("gate", "up", "down")
    )
    assert "global attention (blocks 5, 8) is not exercised" in result.stderr
    assert str(tmp_path) not in json.dumps(document)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--blocks", "9"], "block 9 is out of range"),
        (["--blocks", "x"], "--blocks takes numbers"),
        (["--kinds", "ffn"], "not a kind of cut"),
        (["--ctx", 4096], "more than the 256"),
        (["--positions", 10**6], "positions, but 1,000,000 were asked for"),
        (["--min-margin-top1", 97], "fraction from 0 to 1"),
        (["--max-kld", "nan"], "must be 0 or more"),
        (["--memory", "1K"], "Raise --memory"),
        (["-m", "absent.gguf"], "does not exist"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(model, common, tmp_path, arguments, cause):
    result = ablate("map", *([] if "-m" in arguments else ["-m", model]), *common, *arguments)

    assert result.exit_code == 1
    assert cause in result.stderr
    assert not list(tmp_path.iterdir())
