import json
from pathlib import Path

import pytest

from surgery.sources.locate import locate, source_of
from surgery.support.errors import SurgeryError


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def record_outputs(*names):
    Path("SURGERY.json").write_text(json.dumps({"surgeries": [{"child": {"name": name}} for name in names]}))


def test_a_file_is_itself_whatever_its_name():
    touch("sha256-0123")

    assert locate("sha256-0123") == locate(Path("sha256-0123")) == Path("sha256-0123")
    assert source_of("sha256-0123") is None


def test_a_tilde_that_the_shell_left_is_the_home_folder(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    touch("a.gguf")

    assert locate("~/a.gguf") == tmp_path / "a.gguf"


def test_the_one_model_is_found_among_projectors_shards_and_our_outputs():
    touch("m-00001-of-00002.GGUF", "m-00002-of-00002.GGUF", "mmproj-F16.gguf", "m.mmproj.gguf", "._m.gguf")
    touch("m-attn4-removed.gguf", "m-attn4-removed.gguf.envelope.json", "folder.gguf/other.gguf")
    record_outputs("m-attn4-removed.gguf")

    assert locate(None) == Path("m-00001-of-00002.GGUF")
    assert locate("folder.gguf") == Path("folder.gguf/other.gguf")


@pytest.mark.parametrize("record", ["", "[]", '{"surgeries": [{"child": 3}]}'])
def test_with_several_models_the_user_is_asked_even_if_the_record_is_damaged(record):
    touch("a.gguf", "b.gguf")
    Path("SURGERY.json").write_text(record)

    with pytest.raises(SurgeryError, match=r"2 models: a\.gguf, b\.gguf\. Choose one with --model"):
        locate(None)


def test_an_output_is_never_picked_silently():
    touch("child.gguf")
    record_outputs("child.gguf")

    with pytest.raises(SurgeryError, match=r"only models that were cut here: child\.gguf"):
        locate(None)


def test_a_path_into_the_download_cache_has_a_source():
    path = f"hub/models--some-one--Model-GGUF/snapshots/{'a' * 40}/Q4/model.gguf"
    touch(path)

    assert source_of(path) == f"some-one/Model-GGUF@{'a' * 40}"


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (None, "holds no GGUF model"),
        ("", "name is empty"),
        ("models/gone.gguf", "does not exist. Check the path"),
        ("owner/Model-1.5B", r"write hf:owner/Model-1\.5B"),
        ("https://example.invalid/owner/repo", "web address"),
        ("weights/model.safetensors", "Name its folder"),
        ("hf:gpt2", "Write hf:owner/repo"),
        ("hf:owner/repo:Q4_K_M", "Write hf:owner/repo"),
        ("hf:owner/repo/../x.gguf", "cannot read the model name"),
        ("hf:owner/repo/model.bin", r"not a \.gguf file"),
    ],
)
def test_a_name_that_gives_no_model_is_explained(spec, cause):
    touch("weights/model.safetensors")

    with pytest.raises(SurgeryError, match=cause):
        locate(spec)
