"""`ablate compare`, and `--kv-type` in a score."""

import json
import shutil
import weakref
from collections import Counter
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from scipy import stats

import ablation
import surgery
from ablation.comparing import batches
from ablation.comparing.ranking import mark_frontier
from ablation.sweep.metrics import paired_difference
from ablation.walk import Walk
from engine.network import Network
from surgery.anatomy import Anatomy
from surgery.anatomy.kv import KvCache
from surgery.model_file import ModelFile
from tests.support.reports import succeed
from tests.support.sweeps import ablate, corpus_file, graded_model
from tests.support.tiny import tiny_model

TEXT = ("--corpus", "text.txt", "--ctx", 64, "--device", "cpu")
OPTIONS = ("--reference", "ref.gguf", *TEXT, "--positions", 512)
METRICS = ("kld", "kld_low", "kld_high", "margin_top1", "top1", "top8_overlap", "positions", "perplexity")


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("compare")):
        Path("files").mkdir()
        tiny_model(folder / "ref.gguf", width=128)
        for name in ("Q8_0", "Q4_0"):
            tiny_model(folder / f"files/{name}.gguf", width=128, tensor_type=name)
        surgery.remove("files/Q8_0.gguf", "attn:2", "files/cut.gguf")
        corpus_file(folder / "text.txt", 4000)
    return folder


@pytest.fixture(autouse=True)
def here(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path, dirs_exist_ok=True))


@pytest.fixture
def passes(monkeypatch):
    """The positions that each file has been run on, by name."""
    counts, forward, finish = Counter(), Network.forward, Walk.finish

    def counted(network, batch, *arguments, **keywords):
        counts[network.file.path.name] += sum(batch.lengths)
        return forward(network, batch, *arguments, **keywords)

    def walked(walk):
        counts[walk._network.file.path.name] += sum(sum(stream.batch.lengths) for stream in walk.streams)
        finish(walk)

    monkeypatch.setattr(Network, "forward", counted)
    monkeypatch.setattr(Walk, "finish", walked)
    return counts


def compare(*arguments):
    return json.loads(succeed("compare", *arguments, "--json").stdout)


def by_label(document):
    return {row["label"]: row for row in document["rows"]}


def score(model, *arguments):
    return json.loads(succeed("score", "-m", model, *OPTIONS, "--recall-ctx", 0, *arguments, "--json").stdout)


def test_each_row_is_that_files_score_with_that_cache():
    document = compare("files", "ref.gguf", *OPTIONS, "--kv-type", "f16, Q4_0")
    rows = by_label(document)

    assert len(rows) == 8 and document["size_counts"] == "file and cache"
    for label, model, kv_type in [
        ("Q8_0.gguf", "files/Q8_0.gguf", "f16"),
        ("cut.gguf + q4_0 cache", "files/cut.gguf", "q4_0"),
        ("ref.gguf + q4_0 cache", "ref.gguf", "q4_0"),
    ]:
        alone = score(model, "--kv-type", kv_type)["measurements"][0]
        assert [rows[label]["exact"][name] for name in METRICS] == [alone[name] for name in METRICS]
        assert rows[label]["kld"] == alone.get("llama_cpp", rows[label])["kld"]  # which cannot run the cut file
        assert rows[label]["bytes"] == Path(model).stat().st_size
    assert rows["ref.gguf"]["kld"] == 0 < rows["ref.gguf + q4_0 cache"]["kld"]
    values = 4096 * 2 * 2 * 32  # a block's: positions, K and V, heads, their size
    assert (rows["Q8_0.gguf"]["kv_bytes"], rows["cut.gguf + q4_0 cache"]["kv_bytes"]) == (
        4 * values * 2,
        3 * values * 18 // 32,
    )
    assert all(row["size"] == row["bytes"] + row["kv_bytes"] for row in rows.values())
    assert len(document["differences"]) == 8 * 7 // 2
    for pair in document["differences"]:
        assert pair["kld"] == pytest.approx(rows[pair["worse"]]["kld"] - rows[pair["better"]]["kld"])


def test_nothing_is_run_twice_and_a_file_is_known_by_its_bytes(passes):
    first = by_label(compare("files/Q8_0.gguf", "files/Q4_0.gguf", *OPTIONS))
    # Both ways; and each file once more, to look for overflow.
    assert passes == {"ref.gguf": 2 * 512, "Q8_0.gguf": 3 * 512, "Q4_0.gguf": 3 * 512}
    passes.clear()
    Path("other").mkdir()
    Path("files/Q8_0.gguf").rename("other/Q4_0.gguf")
    Path("files/cut.gguf").rename("files/Q8_0.gguf")

    second = by_label(compare("files", "other", "files/Q4_0.gguf", *OPTIONS))

    assert set(passes) == {"Q8_0.gguf"} and len(second) == 3
    assert second["other/Q4_0.gguf"]["kld"] == first["Q8_0.gguf"]["kld"] != second["Q8_0.gguf"]["kld"]
    assert second["files/Q4_0.gguf"]["kld"] == first["Q4_0.gguf"]["kld"]
    assert second["Q8_0.gguf"]["cuts"] == ["attn:2"]


def test_an_interrupted_comparison_resumes_to_the_same_numbers_even_with_a_damaged_state(passes, monkeypatch):
    whole, run = compare("files", *OPTIONS, "-o", "whole"), batches.FileBatch.run

    def interrupted(self, jobs):
        if passes["Q4_0.gguf"] == 3 * 512:
            raise KeyboardInterrupt
        return run(self, jobs)

    passes.clear()
    with monkeypatch.context() as patch:
        patch.setattr(batches, "_MOST_FILES", 1)
        patch.setattr(batches.FileBatch, "run", interrupted)
        assert ablate("compare", "files", *OPTIONS).exit_code == 130
    partial = json.loads(Path("ref-compare/compare.json").read_bytes())
    assert (partial["partial"], partial["unmeasured"]) == (True, ["Q8_0.gguf", "cut.gguf"])
    assert "unfinished" in Path("ref-compare/report.html").read_text("utf-8")
    assert "unfinished" in ablate("card", "ref-compare").stderr
    state = max(Path("ref-compare/reference-states").iterdir(), key=lambda path: path.stat().st_size)
    state.write_bytes(state.read_bytes()[:1000] + bytes(1000) + state.read_bytes()[2000:])
    passes.clear()

    assert compare("files", *OPTIONS, "--memory", "1500K") == whole
    assert (passes["ref.gguf"], passes["Q4_0.gguf"]) == (64, 0)


def test_only_the_files_at_work_are_open(monkeypatch):
    opened, most, open_file, forward = weakref.WeakSet(), [], ModelFile.open, Network.forward
    monkeypatch.setattr(batches, "_MOST_FILES", 1)
    monkeypatch.setattr(ModelFile, "open", lambda path: opened.add(file := open_file(path)) or file)
    monkeypatch.setattr(Network, "forward", lambda *given, **more: most.append(len(opened)) or forward(*given, **more))

    compare("files", *OPTIONS)

    assert max(most) == 2


def test_files_are_grouped_only_while_they_fit():
    class File:
        bytes = 10

    assert [len(group) for group in batches.file_batches([File] * 20, 10**6)] == [8, 8, 4]
    assert [len(group) for group in batches.file_batches([File] * 3, 25)] == [2, 1]
    assert [len(group) for group in batches.file_batches([File] * 2, 5)] == [1, 1]


def test_text_that_chose_a_cut_is_left_out_for_all_or_the_row_is_marked(passes):
    graded_model(Path("ref.gguf"), width=128)
    before = compare("files/Q8_0.gguf", *OPTIONS, "-o", "earlier")
    succeed("map", "-m", "ref.gguf", *TEXT, "--positions", 512, "--blocks", 1, "--kinds", "attn")
    surgery.remove("ref.gguf", "attn:1", "chosen.gguf", evidence="ref-map")

    fresh = by_label(compare("files/Q8_0.gguf", "chosen.gguf", *OPTIONS))
    passes.clear()
    added = by_label(compare("files/Q8_0.gguf", "chosen.gguf", *OPTIONS, "-o", "earlier"))

    assert (fresh["chosen.gguf"]["held_out"], fresh["Q8_0.gguf"]["held_out"]) == (True, None)
    assert (added["chosen.gguf"]["held_out"], set(passes)) == (False, {"chosen.gguf"})
    assert fresh["chosen.gguf"]["exact"]["kld"] == score("chosen.gguf")["measurements"][0]["kld"]
    assert fresh["Q8_0.gguf"]["kld"] != added["Q8_0.gguf"]["kld"] == before["rows"][0]["kld"]
    assert by_label(compare("files/Q8_0.gguf", *OPTIONS))["Q8_0.gguf"]["kld"] == fresh["Q8_0.gguf"]["kld"]


def test_a_file_that_overflows_in_llama_cpp_is_named_and_never_passes():
    plain = ModelFile.open("ref.gguf")
    scales = {"blk.1.ffn_up.weight": 3000, "blk.1.ffn_gate.weight": 20}
    loud = {name: plain.data(name).view("<f4").reshape(plain.tensors[name].shape) * k for name, k in scales.items()}
    for name, type_name in (("loud", "F32"), ("Q4_1", "Q4_1"), ("Q8_0", "Q8_0")):
        tiny_model(Path(f"{name}.gguf"), width=128, tensor_type=type_name, tensors=loud)
    bar = ("--max-kld", 9, "--min-margin-top1", 0)
    arguments = ("Q4_1.gguf", "Q8_0.gguf", "--reference", "loud.gguf", *TEXT, "--positions", 128, *bar)

    printed, rows = succeed("compare", *arguments).output, by_label(compare(*arguments))
    succeed("card", "loud-compare")

    bad, good = rows["Q4_1.gguf"], rows["Q8_0.gguf"]
    assert [one["tensor"] for one in bad["overflows"]] == ["blk.1.ffn_down.weight"]
    assert (bad["exact"]["passes"], bad["passes"], bad["on_frontier"]) == (True, False, False)
    assert (good["overflows"], good["passes"], good["on_frontier"]) == ([], True, True)
    for text in (printed, *(Path("loud-compare", name).read_text("utf-8") for name in ("report.html", "README.md"))):
        assert "may give NaN in llama.cpp" in text and "Q4_1 reaches" in text.replace("\\", "")


def test_recurrent_state_counts_in_a_size_as_it_does_in_a_fit(tiny):
    shutil.copy(tiny("qwen35"), "ref.gguf")
    surgery.remove("ref.gguf", "attn:1", "stateless.gguf")

    document = compare("ref.gguf", "stateless.gguf", *OPTIONS, "--positions", 64, "--kv-ctx", 1000)

    whole, cut = document["rows"]
    assert whole["kv_bytes"] == cut["kv_bytes"] and whole["state_bytes"] > cut["state_bytes"]
    assert whole["kv_bytes"] == KvCache(1024).size(Anatomy.of(ModelFile.open("ref.gguf")).blocks)  # llama.cpp rounds up
    for row in (whole, cut):
        assert row["size"] == row["bytes"] + row["kv_bytes"] + row["state_bytes"]


def test_a_lost_global_attention_that_the_windows_cannot_exercise_is_warned_of(tiny):
    shutil.copy(tiny("gemma3", keys={"attention.sliding_window": 64}), "ref.gguf")
    for block in (4, 5):
        surgery.remove("ref.gguf", f"attn:{block}", f"{block}.gguf")

    warnings = compare("4.gguf", "5.gguf", *OPTIONS, "--positions", 64)["warnings"]

    assert [warning.split()[0] for warning in warnings if "global attention" in warning] == ["5.gguf"]


def test_a_file_that_does_not_run_is_a_failed_row_off_the_frontier():
    Path("nan.gguf").write_bytes(Path("ref.gguf").read_bytes()[:-4096] + b"\xff" * 4096)

    assert "not finite" in succeed("compare", "nan.gguf", "files/Q4_0.gguf", *OPTIONS).stdout
    succeed("card", "ref-compare")

    frame = ablation.run_compare(["nan.gguf", "files/Q4_0.gguf"], "ref.gguf", corpus="text.txt", ctx=64, positions=64)
    assert frame[["status", "on_frontier"]].values.tolist() == [["failed", False], ["complete", True]]
    assert frame.attrs["size_counts"] == "file"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "nothing to compare"),
        (["empty"], "no GGUF"),
        (["missing.gguf"], "does not exist"),
        (["ref.gguf"], "reference itself"),
        (["files", "text.txt"], "--skip-unusable"),
        (["text.txt", "--skip-unusable"], "no file is left"),
        (["files", "vocabulary.gguf"], "different vocabularies"),
        (["narrow.gguf", "--kv-type", "q8_0"], "groups of 32"),
        (["files", "--kv-type", "q5_1"], "f16, q8_0 or q4_0"),
        (["files", "--memory", "1K"], "--memory"),
        (["files", "--positions", 10**6], "were asked for"),
    ],
)
def test_bad_input_is_refused_before_any_work(tiny, passes, arguments, cause):
    Path("empty").mkdir()
    shutil.copy(tiny(), "narrow.gguf")
    tokens = ModelFile.open("ref.gguf").get("tokenizer.ggml.tokens")
    tiny_model(Path("vocabulary.gguf"), keys={"tokenizer.ggml.tokens": tokens[:3] + tokens[:2:-1]})

    result = ablate("compare", *OPTIONS, *arguments)

    assert (result.exit_code, passes, Path("ref-compare").exists()) == (1, {}, False)
    assert cause in result.stderr


def test_an_unusable_file_may_be_left_out_and_another_reference_is_refused():
    Path("files/broken.gguf").write_bytes(b"GGUF")

    document = compare(Path("files").absolute(), *OPTIONS, "--skip-unusable")

    assert str(Path.cwd()) not in json.dumps(document)
    assert len(document["rows"]) == 3 and "broken.gguf is left out" in " ".join(document["warnings"])
    result = ablate("compare", "files/cut.gguf", *TEXT, "--reference", "files/Q8_0.gguf", "-o", "ref-compare")
    assert "different reference" in result.stderr


def test_the_page_the_sheet_and_the_card_show_every_row_and_path_as_text():
    name = "=1+1 <img id=x> *a* |[a](b).gguf"
    Path("files/Q4_0.gguf").rename(f"files/{name}")
    Path("digits.txt").write_text(" ".join(map(str, range(1000, 1600))))
    document = compare("files", *OPTIONS, "--corpus", "digits.txt")
    drawn = Path("ref-compare/report.html").read_text("utf-8")

    succeed("report", "ref-compare", "-o", "again.html")
    succeed("card", "ref-compare", "--license", "mit")

    assert Path("again.html").read_text("utf-8") == drawn and "<img" not in drawn and "&lt;img" in drawn
    assert f"'{name}" in pd.read_csv("ref-compare/compare.csv")["model"].tolist()
    card = ModelCard(Path("ref-compare/README.md").read_text("utf-8"))
    blocks = MarkdownIt("commonmark").enable("table").parse(card.text)
    cells = ["".join(token.content for token in block.children) for block in blocks if block.children]
    assert card.data.license == "mit" and "without attn:2; not known to be held out" in cells
    for row in document["rows"]:
        assert {row["model"], f"{row['kld']:.4f}", f"{row['by_source'][1]['kld']:.4f}", row["sha256"]} <= set(cells)


def test_scores_with_different_caches_are_kept_side_by_side_and_say_which():
    score("files/Q8_0.gguf")
    envelope = score("files/Q8_0.gguf", "--kv-type", "q4_0")
    succeed("card", "files/Q8_0.gguf")

    rounded, plain = envelope["measurements"]
    assert (rounded["protocol"]["kv_type"], "kv_type" in plain["protocol"]) == ("q4_0", False)
    assert rounded["kld"] > plain["kld"]
    assert "with a q4_0 KV cache" in surgery.read_envelope("files/Q8_0.gguf").summary()
    for text in ("files/README.md", "files/Q8_0.gguf.report.html"):
        assert "with a q4_0 KV cache" in Path(text).read_text("utf-8")


def test_the_reference_with_a_quantised_cache_is_a_real_score_in_its_probes_too():
    (measurement,) = score("ref.gguf", "--kv-type", "q4_0", "--recall-ctx", 256)["measurements"]

    assert measurement["held_out"] and "itself" not in " ".join(measurement["not_certified_because"])
    assert all(part["logprob"] != part["parent_logprob"] for part in measurement["recall"]["by_distance"])


def test_the_frontier_and_each_rows_rival():
    points = {"a": (10, 0.1), "twin": (10, 0.1), "b": (8, 0.3), "worse": (9, 0.4), "big": (12, 0.1), "nan": (1, None)}
    rows = [{"label": label, "size": size, "kld": kld} for label, (size, kld) in points.items()]

    mark_frontier(rows)

    assert [row["label"] for row in rows if row.get("on_frontier")] == ["a", "twin", "b"]
    assert [row.get("rival") for row in rows] == [None, None, "a", "b", "a", None]


def test_a_paired_interval_is_students_and_covers_the_truth_with_unequal_windows():
    random = np.random.default_rng(0)
    first, second = random.lognormal(size=(2, 12))
    expected = stats.ttest_rel(first, second).confidence_interval()
    assert paired_difference(64 * (first - second), np.full(12, 64))[1:] == pytest.approx(expected)

    sizes = random.integers(200, 512, (2000, 16))
    intervals = [paired_difference(row * random.normal(0.01, 0.02, 16), row) for row in sizes]
    assert 0.93 < np.mean([low < 0.01 < high for _, low, high in intervals]) < 0.97
    assert paired_difference(np.array([3.0]), np.array([6])) == (0.5, None, None)
