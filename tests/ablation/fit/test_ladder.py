"""Sizes as publishers name them, and a ladder that grows."""

import json
from pathlib import Path

import pytest

import ablation
from ablation.fit.options import FitOptions
from ablation.fit.preset_names import USUAL, NamedSize
from ablation.fit.presets import preset_sizes
from ablation.fit.rungs import compared_presets
from surgery.model_file import ModelFile
from tests.support.fitting import FASTEST, budget_for, size_at, states
from tests.support.sweeps import ablate


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def foreseen(parent, **options):
    return {file["name"]: file for file in ablation.forecast_fit(parent, "m.gguf", **options)["files"]}


def fitted(parent, corpus, *options):
    result = ablate("fit", "-m", parent, "--corpus", corpus, *FASTEST, *options, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def by_name(document):
    return {file["output"]["name"]: file for file in document["files"]}


def test_sizes_are_named_in_any_case_and_in_lists():
    asked = FitOptions("m.gguf", file_size=["q4_k, 4.50 BPW", "4GB,IQ3_m", 5000], budget="8G,12G")

    assert asked.file_size == (NamedSize("Q4_K_M"), NamedSize("4.5bpw"), 4 * 10**9, NamedSize("IQ3_M"), 5000)
    assert asked.budget == (8 << 30, 12 << 30)


def test_a_dry_run_settles_names_bits_and_budgets_together(tiny):
    parent = tiny(width=256, blocks=2)
    budget = budget_for(parent, size_at(parent, 6), 256)

    files = foreseen(parent, file_size=["IQ3_M", "4.5bpw", budget], budget=budget)

    ending = f"{budget / 2**20:.1f}MiB".replace(".0M", "M")
    assert list(files) == ["m-IQ3_M.gguf", "m-4.5bpw.gguf", parent.name, f"m-{ending}-budget.gguf"]
    own = {"name": "IQ3_M", "bytes": preset_sizes(ModelFile.open(parent))["IQ3_M"]}
    assert files["m-IQ3_M.gguf"]["goal"] == {"kind": "file-size", **own}
    assert files["m-IQ3_M.gguf"]["nearest_preset"] == own
    assert 4.45 < files["m-4.5bpw.gguf"]["bits_per_weight"] <= 4.5


def test_the_ladder_has_the_usual_rungs_but_for_those_that_this_model_makes_pointless(tiny):
    def rungs(parent, **options):
        return [file["goal"]["name"] for file in foreseen(parent, ladder=True, **options).values()]

    wide = foreseen(tiny(width=256, blocks=2), ladder=True)
    bits = [file["bits_per_weight"] for file in wide.values()]
    assert len(wide) >= 9 and bits == sorted(bits) and bits[0] < 2.5 and bits[-1] > 8.4
    # Rows of 64 take no type below 4.5 bits, and Q6_K falls back on Q8_0.
    assert rungs(tiny()) == ["IQ4_XS", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q8_0"]
    assert rungs(tiny(tensor_type="Q8_0")) == ["IQ4_XS", "Q3_K_M", "Q4_K_M", "Q5_K_M"]
    assert rungs(tiny(width=256, blocks=2), types="Q4_K,Q6_K") == ["Q4_K_M", "Q5_K_M", "Q6_K"]
    assert "The ladder leaves out Q6_K, " in ablate("fit", "-m", tiny(), "--ladder", "--dry-run").stdout


def test_each_file_is_measured_beside_one_preset_unless_it_is_alone():
    sizes = {name: 100 * (1 + place) for place, name in enumerate(sorted(USUAL))} | {"IQ3_M": 250}

    def compared(*files, **options):
        goals = [({"name": file}, sizes[file]) if isinstance(file, str) else ({}, file) for file in files]
        return list(compared_presets(FitOptions("m", **options), sizes, 1100, goals, is_alone=len(files) == 1))

    assert compared("IQ3_M") == ["IQ3_M"] and compared(503) == ["Q2_K"] and compared(530) == ["Q2_K", "Q3_K_M"]
    assert compared(530, effort="quick") == ["Q2_K"] and compared(570, effort="quick") == ["Q3_K_M"]
    assert compared(530, "Q4_K_M") == ["Q2_K", "Q4_K_M"]
    assert compared("Q8_0") == ["Q6_K"], "a preset that is as large as the parent shows nothing"
    assert compared("IQ4_XS", "IQ3_M", ladder=True) == ["IQ3_M", "IQ4_XS"]
    assert compared("IQ4_XS", "IQ3_M", ladder=True, effort="quick", file_size="IQ3_M") == ["IQ3_M", "Q2_K"]


def test_a_ladder_grows_by_names_numbers_and_budgets(tiny, corpus):
    parent = tiny(blocks=1, width=128)  # whose cache can be quantised
    size, presets = size_at(parent, 7), preset_sizes(ModelFile.open(parent))
    first = by_name(fitted(parent, corpus, "--file-size", "Q4_K_M"))
    assert list(first) == ["llama-fitted-Q4_K_M.gguf"]
    assert 0.98 * presets["Q4_K_M"] < Path("llama-fitted-Q4_K_M.gguf").stat().st_size <= presets["Q4_K_M"]

    mixed = by_name(fitted(parent, corpus, "--ladder", "--budget", budget_for(parent, size_at(parent, 5), 256)))
    document = fitted(parent, corpus, "--file-size", size)

    files = by_name(document)
    assert first.items() < mixed.items() < files.items() and len(files) == len(mixed) + 1 > 5
    assert f"llama-fitted-{size / 1024:.1f}KiB.gguf".replace(".0K", "K") in files
    assert all((states(file)["cache"] == "not applicable") == ("name" in file["goal"]) for file in mixed.values())
    assert {"Q4_K_M", "Q8_0"} <= {preset["name"] for preset in document["presets"]}
    report = Path("llama-fitted-fit/report.html").read_text("utf-8")
    assert all(name in report for name in files) and fitted(parent, corpus, "--file-size", "q8_0") == document
