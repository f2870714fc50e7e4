"""`ablate fit --dry-run`, and the same lines at the start of a real fit."""

import json
import time

import numpy as np
import pytest

import ablation
from ablation.fit import speeds
from ablation.fit.inputs import check_inputs
from ablation.fit.options import FitOptions
from surgery.model_file import ModelFile
from surgery.support import console
from testkit import published, synthetic
from testkit.sparse import sparse_model
from tests.support.fitting import QUICK, budget_for, size_at
from tests.support.sweeps import ablate

FAST = [*QUICK, "--no-gradients", "--types", "Q4_0,Q8_0"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_it_reads_no_weight_writes_nothing_and_a_real_run_opens_with_its_lines(tiny, tmp_path, corpus, monkeypatch):
    parent = tiny(blocks=2, width=128)
    budget = budget_for(parent, size_at(parent, 6), 256)
    options = ["fit", "-m", parent, "--corpus", corpus, "--budget", budget, "--without", "cache", *FAST]
    with monkeypatch.context() as patch:
        patch.setattr(ModelFile, "sha256", lambda *_, **__: pytest.fail("the weights were hashed"))
        foreseen, lines = (
            json.loads(ablate(*options, "--dry-run", "--json").stdout),
            ablate(*options, "--dry-run").stdout,
        )
    assert not list(tmp_path.iterdir()) and foreseen["download_bytes"] == 0

    real = ablate(*options, "--json")

    (expected,), (file,) = foreseen["files"], json.loads(real.stdout)["files"]
    assert not expected["already_fits"] and expected["command"] == file["command"]
    for key in ("bytes", "bits_per_weight", "memory"):
        assert expected[key] == pytest.approx(file[key], rel=0.02)
    assert expected["nearest_preset"]["name"] in lines and lines.strip() in real.stderr


def test_more_effort_is_priced_at_more_time(tiny):
    seconds = ablation.forecast_fit(tiny(width=256), file_size="1M")["seconds_by_effort"]
    assert 0 < seconds["quick"] < seconds["normal"] < seconds["best"]


def test_a_quick_fit_gives_experts_twice_the_text(tiny):
    def calibrates_on(variant):
        options = FitOptions(tiny(variant), "out.gguf", file_size="1G", effort="quick", ctx=64)
        return check_inputs(options).text.calibration.positions

    assert (calibrates_on("llama"), calibrates_on("qwen3moe")) == (16_384, 32_768)


def test_a_parent_that_fits_is_told_so_at_once_with_its_command(tiny, tmp_path):
    parent = tiny()

    said = ablate("fit", "-m", parent, "--budget", "1G")

    assert said.exit_code == 0 and "already fits" in said.stdout and f"llama-server -m {parent} -c 256" in said.stdout
    assert not list(tmp_path.iterdir())
    assert ablation.forecast_fit(parent, budget="1G")["files"][0]["already_fits"]


def test_below_two_bits_it_advises_a_smaller_model(tiny):
    parent = tiny(width=256)
    said = [ablate("fit", "-m", parent, "--file-size", size_at(parent, bits), "--dry-run").stdout for bits in (1.8, 3)]
    assert ["a smaller model will serve better" in text for text in said] == [True, False]


def test_a_budget_that_cannot_be_met_is_refused_as_in_a_real_run(tiny):
    result = ablate("fit", "-m", tiny(), "--budget", "20M", "--dry-run")
    assert result.exit_code == 1 and "The least that can be reached" in result.stderr


def test_the_speed_test_leaves_out_the_time_that_other_programs_take(monkeypatch):
    products = []
    monkeypatch.setattr(np, "matmul", lambda *arrays: products.append(2 * len(arrays[0]) ** 3))
    monkeypatch.setattr(time, "thread_time", lambda: sum(products) / 1e11)
    monkeypatch.setattr(time, "perf_counter", lambda: 3 * sum(products) / 1e11)

    assert speeds._plain_product.__wrapped__(1) == pytest.approx(1e11)


def test_progress_counts_the_stages_that_are_to_come(monkeypatch, capsys):
    monkeypatch.setattr(console, "PLAIN_PROGRESS_SECONDS", 0)
    clock = iter(range(1000))
    monkeypatch.setattr(time, "monotonic", lambda: next(clock) / 1000)

    with console.Timeline({"first": 600, "second": 120, "third": 3600}):
        console.begin_stage("second")
        with console.progress("Working", 2) as advance:
            advance(1)

    assert capsys.readouterr().err == "Working: 50%, about 1 h 02 min left in all\n"


@pytest.mark.parametrize("shape", [synthetic.gemma4_31b_shape, published.qwen3_30b_a3b])
def test_a_large_models_work_takes_under_a_quarter_of_its_parent(shape, tmp_path):
    parent = sparse_model(tmp_path / "large.gguf", shape(), mix="F16")

    found = ablation.forecast_fit(parent, file_size="14G", memory="16G")

    assert 0 < found["work_bytes"] < found["model_bytes"] / 4 and 3 < found["files"][0]["bits_per_weight"] < 4.5


def test_an_effort_that_would_not_fit_in_memory_does_not_bar_another(tmp_path):
    parent = sparse_model(tmp_path / "large.gguf", synthetic.llama3_8b_shape(), mix="F16")
    found = ablation.forecast_fit(parent, file_size="4G", effort="quick", memory="2G")
    assert "quick" in found["seconds_by_effort"] and "best" not in found["seconds_by_effort"]
