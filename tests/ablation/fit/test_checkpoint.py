"""A fit of a safetensors model, which is never written as a GGUF."""

import ml_dtypes

from surgery.model_file import ModelFile
from surgery.provenance.replay import replay
from surgery.provenance.verify import verify
from surgery.sources.importer import checkpoint
from surgery.sources.locate import locate, open_model
from tests.support.fitting import QUICK, fit
from tests.support.safetensors_model import safetensors_model


def test_a_checkpoint_is_fitted_where_it_lies_to_the_same_file_as_its_import(tiny, tmp_path, corpus, monkeypatch):
    monkeypatch.setattr("surgery.sources.importer.cached.cache_dir", lambda: tmp_path / "cache")
    monkeypatch.setattr(checkpoint, "LEAST_KEPT_BYTES", 0)
    folder = safetensors_model(tmp_path / "Tiny", tiny("granitemoe"), dtype=ml_dtypes.bfloat16, shards=2)
    options, out = [*QUICK, "--file-size", "600K"], tmp_path / "direct.gguf"

    fit(folder, out, corpus, *options)
    assert verify(ModelFile.open(out), open_model(folder)).ok
    replay(tmp_path / "SURGERY.json", folder, tmp_path / "again.gguf", corpus=[corpus])
    assert not list((tmp_path / "cache").rglob("*.gguf"))

    fit(locate(folder), tmp_path / "imported.gguf", corpus, *options)
    assert out.read_bytes() == (tmp_path / "imported.gguf").read_bytes() == (tmp_path / "again.gguf").read_bytes()
