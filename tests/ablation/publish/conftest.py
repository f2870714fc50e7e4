import json
import shutil
from contextlib import chdir

import pytest

from testkit.serving import CHATML
from tests.support.fitting import FASTEST, size_at
from tests.support.reports import succeed
from tests.support.sweeps import corpus_file
from tests.support.tiny import tiny_model


@pytest.fixture(scope="session")
def _fitted(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("fitted")):
        keys = {"general.license": "mit", "tokenizer.chat_template": CHATML}
        parent = tiny_model(folder / "Tiny-F32.gguf", blocks=2, keys=keys)
        (folder / "private").mkdir()
        words = corpus_file(folder / "acme-merger.txt", 6000).read_text("utf-8").split()
        (folder / "private" / "hunter.txt").write_text(" ".join(f"{word} hunter2" for word in words[:300]), "utf-8")
        (folder / "models").mkdir()
        sizes = ["--file-size", f"Q4_K_M,Q8_0,{size_at(parent, 5)}", "--base-model", "org/Tiny-7B"]
        texts = ["--corpus", folder / "acme-merger.txt", "--corpus", folder / "private"]
        succeed("fit", "-m", parent, "-o", "models/m.gguf", "--folder", "results", *sizes, *texts, *FASTEST)
    return folder


@pytest.fixture
def fit(_fitted, tmp_path, monkeypatch):
    """fit.json of three files. The current folder has it in `results`, and them in `models`."""
    monkeypatch.chdir(shutil.copytree(_fitted, tmp_path, dirs_exist_ok=True))
    return json.loads((tmp_path / "results" / "fit.json").read_bytes())
