import json
from pathlib import Path

import pytest

from surgery.sources.hub_names import choices, matching, models_among, read_name
from surgery.sources.locate import locate, locate_all, source_of
from surgery.support.errors import SurgeryError
from tests.support.raw_gguf import typed_gguf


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
        ("owner/repo:Q4_K_M", "write hf:owner/repo:Q4_K_M"),
        ("hf://datasets/owner/repo/x.gguf", "not in a model's repository"),
        ("https://huggingface.co/owner/repo/discussions/3", r"not a \.gguf file"),
        ("hf:owner/repo/../x.gguf", "cannot read the model name"),
        ("hf:owner/repo/model.bin", r"not a \.gguf file"),
    ],
)
def test_a_name_that_gives_no_model_is_explained(spec, cause):
    touch("weights/model.safetensors")

    with pytest.raises(SurgeryError, match=cause):
        locate(spec)


def test_a_folders_models_are_told_from_other_ggufs_by_their_headers():
    touch("a-lora-imatrix-Q4_0.gguf", "Q8/b-00001-of-00002.gguf", "Q8/b-00002-of-00002.gguf", ".cache/c.gguf")
    for kind in ("adapter", "imatrix", "mmproj"):
        Path(f"{kind[::-1]}.gguf").write_bytes(typed_gguf(kind))

    assert set(locate_all(".")) == {Path("a-lora-imatrix-Q4_0.gguf"), Path("Q8/b-00001-of-00002.gguf")}
    assert locate_all("a-lora-imatrix-Q4_0.gguf") == [locate(None)]


@pytest.mark.parametrize(
    ("spec", "meaning"),
    [
        ("hf:o/r:Q4_K_M", ("main", None, "Q4_K_M")),
        ("hf:o/r@v1.0:UD-Q4_K_XL", ("v1.0", None, "UD-Q4_K_XL")),
        ("hf://o/r", ("main", None, None)),
        ("hf://models/o/r@refs/pr/3/Q4/m.gguf", ("refs/pr/3", "Q4/m.gguf", None)),
        ("hf://o/r@feature%2Fx/m.gguf", ("feature/x", "m.gguf", None)),
        ("hf.co/o/r:Q8_0", ("main", None, "Q8_0")),
        ("huggingface.co/o/r:latest", ("main", None, "latest")),
        ("https://huggingface.co/o/r/", ("main", None, None)),
        ("https://huggingface.co/o/r/tree/v2", ("v2", None, None)),
        ("https://huggingface.co/o/r/blob/main/Q4/a%20b.gguf", ("main", "Q4/a b.gguf", None)),
        ("https://huggingface.co/o/r/resolve/refs%2Fpr%2F3/m.gguf?download=true", ("refs/pr/3", "m.gguf", None)),
        ("https://huggingface.co/o/r?show_file_info=Q4%2Fm.gguf", ("main", "Q4/m.gguf", None)),
    ],
)
def test_the_spellings_of_other_tools(spec, meaning):
    assert read_name(spec) == ("o/r", *meaning)


FILES = [
    "BF16/m-BF16-00001-of-00002.gguf",
    "BF16/m-BF16-00002-of-00002.gguf",
    "m-Q4_K_M.gguf",
    "m-Q4_K_M-imatrix.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m.iq4_xs.gguf",
    "mmproj-F16.gguf",
    "mtp-m-Q8_0.gguf",
    "m-MTP-Q8_0.gguf",
    "Q2_K/m.gguf",
    "README.md",
]


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        *[(tag, "m-Q4_K_M.gguf") for tag in ("Q4_K_M", "q4_k_m", "latest", "m-Q4_K_M.gguf")],
        *[(tag, "m-UD-Q4_K_XL.gguf") for tag in ("UD-Q4_K_XL", "Q4_K_XL")],
        ("BF16", "BF16/m-BF16-00001-of-00002.gguf"),
        ("IQ4_XS", "m.iq4_xs.gguf"),
        ("Q8_0", "m-MTP-Q8_0.gguf"),
        *[(tag, None) for tag in ("Q4_K", "F16", "Q4_XS", "Q2_K")],
    ],
)
def test_a_tag_means_what_it_does_to_llama_cpp(tag, file):
    assert matching(models_among(FILES), tag) == [file] * bool(file)


def test_the_hint_names_the_usual_quantisation_first():
    assert choices("o/r", models_among(FILES)) == (
        "Name one, such as hf:o/r:Q4_K_M. The others are :BF16, /Q2_K/m.gguf, :Q8_0, :Q4_K_XL, :iq4_xs."
    )
