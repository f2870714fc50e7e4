import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import ablation
import surgery
from tests.support.sweeps import corpus_file, graded_model, run_map


@pytest.fixture
def options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graded_model(tmp_path / "model.gguf")
    return {"corpus": corpus_file(tmp_path / "text.txt", 4000), "ctx": 64, "positions": 512, "device": "cpu"}


def test_a_map_is_the_commands_map_and_leads_to_a_held_out_score(options):
    frame = ablation.run_map("model.gguf", kinds="attn", **options)
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    document = run_map("-m", "model.gguf", "-o", "again", "--kinds", "attn", *flags)

    assert frame[["cut", "kld"]].to_numpy().tolist() == [[row["cut"], row["kld"]] for row in document["rows"]]
    pd.testing.assert_frame_equal(ablation.read_map("again"), frame)

    child = surgery.remove("model.gguf", frame.cut[0], evidence=frame.attrs["path"]).path
    measurement = ablation.run_score(child, "model.gguf", recall_ctx=0, **options)

    assert measurement["held_out"]
    assert surgery.read_envelope(child).document["measurements"] == [measurement | {"passages": []}]
    assert Path("model-map/report.html").exists() and Path(f"{child}.report.html").exists()
    with pytest.raises(surgery.SurgeryError, match="not a map"):
        ablation.read_map(child)


def test_a_search_takes_its_objective_and_settings_as_keywords(options):
    search = ablation.run_search("model.gguf", "cut.gguf", form="stock", blocks=[1], max_kld=0.01, **options)

    assert (search["choice"]["cuts"], search["objective"]["form"]) == (["attn:1"], "stock")
    assert search["bar"]["max_kld"] == 0.01
    assert Path("cut.gguf").exists() and Path("cut-search/report.html").exists()


def test_a_misspelt_keyword_is_not_ignored(options):
    with pytest.raises(TypeError, match="max_kl"):
        ablation.run_map("model.gguf", max_kl=1, **options)


def test_importing_the_commands_loads_nothing_heavy():
    code = "import sys, ablation.cli, engine.cli, surgery.cli; print(*sys.modules)"

    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()

    assert not {"numpy", "numba", "pandas", "matplotlib", "jinja2", "pydantic"} & set(loaded)
