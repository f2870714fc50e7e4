"""Names such as `smollm2:135m`, in a store laid out as Ollama's is."""

import hashlib
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from surgery.cli import main
from surgery.sources import ollama_store
from surgery.sources.locate import locate
from surgery.support.errors import SurgeryError

LIBRARY = "registry.ollama.ai/library"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    monkeypatch.setattr(ollama_store, "_SERVICE_STORE", tmp_path / "service")
    monkeypatch.setenv("GGUF_SURGERY_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)


def pull(place, weights=b"GGUF", store=".ollama/models", kinds=("template", "model")):
    digest = hashlib.sha256(weights).hexdigest()
    layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"} for kind in kinds]
    manifest, blob = Path(store, "manifests", place), Path(store, "blobs", f"sha256-{digest}")
    for path, content in ((manifest, json.dumps({"layers": layers}).encode()), (blob, weights)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return manifest, blob.resolve()


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("smollm2:135m", f"{LIBRARY}/smollm2/135m"),
        ("Llama3.2:1B-Q4_K_M", f"{LIBRARY}/llama3.2/1b-q4_K_M"),
        ("smollm2", f"{LIBRARY}/smollm2/latest"),
        ("someone/tuned:v1", "registry.ollama.ai/someone/tuned/v1"),
        ("models.example/someone/tuned", "models.example/someone/tuned/latest"),
    ],
)
def test_a_name_is_found_as_ollama_reads_it(name, place):
    pull(f"{LIBRARY}/smollm2/360m", b"another")
    blob = pull(place)[1]
    assert locate(name).resolve() == blob


def test_the_stores_are_ollamas_own(monkeypatch):
    of_service = pull(f"{LIBRARY}/m/1b", store="service")[1]
    assert locate("m:1b").resolve() == of_service

    moved = pull(f"{LIBRARY}/m/1b", store="disk")[1]
    monkeypatch.setenv("OLLAMA_MODELS", '"disk"')
    assert locate("m:1b").resolve() == moved


def test_a_file_of_that_name_comes_first():
    pull(f"{LIBRARY}/smollm2/latest")
    Path("smollm2").touch()
    assert locate("smollm2") == Path("smollm2")


def test_outputs_take_the_models_name_and_the_store_is_left_alone(tiny):
    pull(f"{LIBRARY}/smollm2/135m", tiny().read_bytes())
    before = set(Path(".ollama").rglob("*"))

    result = CliRunner().invoke(main, ["remove", "-m", "smollm2:135m", "--sublayer", "attn:1"])

    assert result.exit_code == 0 and Path("smollm2-135m-attn1-removed.gguf").exists(), result.output
    assert set(Path(".ollama").rglob("*")) == before


def test_without_links_the_blob_serves(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "symlink_to", refuse)
    blob = pull(f"{LIBRARY}/m/1b")[1]
    assert locate("m:1b") == blob


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda manifest, blob: manifest.unlink(), "in Ollama's style.*OLLAMA_MODELS"),
        (lambda manifest, blob: blob.unlink(), "are gone"),
        (lambda manifest, blob: manifest.write_text("[1]"), "is damaged"),
        (lambda manifest, blob: manifest.write_text(manifest.read_text().replace("sha256:", "../")), "is damaged"),
        (lambda manifest, blob: manifest.write_text('{"layers": null}'), "runs in the cloud"),
        (lambda manifest, blob: pull(f"{LIBRARY}/m/1b", kinds=("model", "adapter")), "with an adapter"),
    ],
)
def test_a_name_that_gives_no_gguf_is_explained(spoil, cause):
    spoil(*pull(f"{LIBRARY}/m/1b"))
    with pytest.raises(SurgeryError, match=cause):
        locate("m:1b")
