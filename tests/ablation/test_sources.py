"""With several corpus paths, every result gives each one's KLD."""

import json

import numpy as np
import pandas as pd
import pytest

import engine
from ablation.settings import Settings
from ablation.study import Study
from surgery.provenance.removal import remove
from tests.support.sweeps import ablate, corpus_file, graded_model, run_map


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graded_model(tmp_path / "model.gguf")
    text = corpus_file(tmp_path / "prose.txt", 900).read_text("utf-8")
    texts = {"prose.txt": text, "<tiny>.txt": "qq zz", "digits.txt": " ".join(map(str, range(1000, 1100)))}
    for name, text in texts.items():
        (tmp_path / name).write_text(text, "utf-8")
    return list(texts)


def options(paths):
    return [*(word for path in paths for word in ("--corpus", path)), "--ctx", 64, "--device", "cpu"]


def test_each_position_counts_for_the_path_of_its_token(paths, tmp_path):
    (row,) = run_map("-m", "model.gguf", "--kinds", "attn", "--blocks", 2, "--exhaustive", *options(paths))["rows"]

    study = Study("model.gguf", None, Settings(corpus=paths, ctx=64, device="cpu"))
    parent, child = (engine.load("model.gguf", "cpu", without=cuts) for cuts in ([], ["attn:2"]))
    texts, klds = ["", "", ""], [[], [], []]
    for window in sorted(study.windows, key=lambda window: window.span):
        logits = (model.logits(window.ids).astype(float) for model in (parent, child))
        p, q = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in logits)
        for source, part in window.stretches():
            texts[source] += study.tokenizer.decode(window.ids[part].tolist())
            klds[source] += (np.exp(p) * (p - q)).sum(1)[part].tolist()

    assert "qq zz" in texts[1] and len(texts[1]) < 16 and texts[2].endswith("1099") and "1000" in texts[2]
    assert [(part["name"], part["positions"]) for part in row["by_source"]] == [
        *zip(paths, map(len, klds), strict=True)
    ]
    assert [part["kld"] for part in row["by_source"]] == pytest.approx([np.mean(kld) for kld in klds], rel=1e-4)
    assert pd.read_csv("model-map/map.csv")["kld:digits.txt"][0] == pytest.approx(row["by_source"][2]["kld"])
    page = (tmp_path / "model-map/report.html").read_text("utf-8")
    assert "&lt;tiny&gt;.txt" in page and f"{row['by_source'][2]['kld']:.4f}" in page


def test_a_score_and_its_card_say_which_path_the_sample_missed(paths, tmp_path):
    remove("model.gguf", "attn:2", "cut.gguf")
    arguments = ["-m", "cut.gguf", "--reference", "model.gguf", "--positions", 64, "--recall-ctx", 0]
    result = ablate("score", *arguments, *options(paths))
    ablate("card", "cut.gguf")

    (measurement,) = json.loads((tmp_path / "cut.gguf.envelope.json").read_bytes())["measurements"]
    assert sum(part["positions"] for part in measurement["by_source"]) == measurement["positions"]
    assert None in [part["kld"] for part in measurement["by_source"]]
    assert "not sampled" in result.stdout and "not sampled" in (tmp_path / "cut.gguf.report.html").read_text("utf-8")
    assert "KLD on digits.txt" in (tmp_path / "README.md").read_text("utf-8")
