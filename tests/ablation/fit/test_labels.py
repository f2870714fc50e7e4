"""The label that tools know each file by, and what its header says of it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ablation.fit.credits import credit_keys
from ablation.fit.labels import Unlabelled, file_type_number, labels_for
from ablation.fit.preset_names import PRESETS
from ablation.fit.presets import preset_sizes
from ablation.settings import Credits
from surgery import SurgeryError
from surgery.model_file import ModelFile
from surgery.model_file.types import file_type_of
from surgery.plan import plan
from surgery.provenance.replay import replay
from surgery.provenance.verify import verify
from tests.support.fitting import FASTEST, fit, refusal
from tests.support.hub_labels import label_on_the_hub

SIZES = {name: round(1000 * 1.07**place) for place, name in enumerate(PRESETS)}
TUNED = {"general.base_model.count": 2, "general.base_model.1.name": "Pretrained", "general.license": "mit"}


def labels(*files, taken=()):
    asked = [(file, SIZES[file]) if isinstance(file, str) else (None, file) for file in files]
    return labels_for([Unlabelled(*pair, ["Q5_1"]) for pair in asked], SIZES, taken)


def test_a_label_goes_by_size_and_a_name_that_was_asked_for_comes_first():
    four = SIZES["Q4_K_M"]

    assert labels(four + 5) == ["Q4_K_M"] and labels(SIZES["Q5_1"] - 1) == ["Q5_K_M"] and labels("Q5_1") == ["Q5_1"]
    assert labels(four - 9, four - 1) == labels(four, "Q4_K_M") == ["Q4_K_S", "Q4_K_M"]
    assert labels("Q4_K_M", taken=["Q4_K_M"]) == ["Q4_K_M_S"]
    assert labels(*(SIZES["Q8_0"] + more for more in (900, 1000, 1100))) == ["Q8_0", "Q8_0_L", "Q8_0_XL"]
    assert labels_for([Unlabelled("Q8_0", SIZES["Q3_K_M"], ["Q3_K"])], SIZES, ()) == ["Q3_K_M"]
    assert labels_for([Unlabelled(None, 2 * SIZES["Q8_0"], ["BF16"])], SIZES, ()) == ["BF16"]


@given(st.lists(st.sampled_from(list(PRESETS)) | st.integers(900, 7000), min_size=1, max_size=40))
def test_labels_are_distinct_as_the_hub_reads_them_and_each_has_a_file_type(files):
    found = labels(*files)

    assert [label_on_the_hub(f"Model-7B-fitted-{label}.gguf") for label in found] == found
    assert len(set(found)) == len(files)
    assert all(label.startswith(file_type_of({"general.file_type": file_type_number(label)})) for label in found)


def test_the_header_has_its_label_and_credits_which_verify_and_replay_keep(tiny, tmp_path, corpus):
    parent = tiny(blocks=1, keys=TUNED)
    size = preset_sizes(ModelFile.open(parent))["Q4_K_M"]
    options = [*FASTEST, "--no-presets", "--folder", tmp_path / "all", "--base-model", "org/Model-7B"]
    credits = ["--license", "Apache-2.0", "--quantized-by", "Ana"]
    fit(parent, tmp_path / "a.gguf", corpus, "--file-size", size, *options, *credits)

    later, first = fit(parent, tmp_path / "b.gguf", corpus, "--file-size", size - 999, *options)["files"]

    a, b = (ModelFile.open(tmp_path / name) for name in ("a.gguf", "b.gguf"))
    assert first["label"] == file_type_of(a) == "Q4_K_M" != later["label"] == file_type_of(b) and a.size <= size
    assert [(file.get("general.license"), file.get("general.quantized_by")) for file in (a, b)] == [
        ("apache-2.0", "Ana"),
        ("mit", "gguf-surgery"),
    ]
    assert a.get("general.base_model.0.repo_url") == "https://huggingface.co/org/Model-7B"
    assert a.get("general.base_model.count") == 1 and "general.base_model.1.name" not in a
    assert verify(a, ModelFile.open(parent)).ok
    assert replay(tmp_path / "SURGERY.json", parent, tmp_path / "c.gguf", child="a.gguf", corpus=[corpus]).sha256
    uncredited = ["--file-size", size, *options, "-o", tmp_path / "a.gguf"]
    assert "with other options" in refusal(parent, tmp_path, corpus, *uncredited)

    records = json.loads((tmp_path / "SURGERY.json").read_bytes())
    records["surgeries"][1]["recipe"]["keys"]["general.license"] = "unlicense"
    (tmp_path / "SURGERY.json").write_text(json.dumps(records))
    assert "general.license has another value" in verify(b, ModelFile.open(parent)).difference


@pytest.mark.parametrize(
    ("source", "stated", "base"),
    [
        ("org/llama@c0ffee", "https://huggingface.co/other/older", "org/llama"),  # its checkpoint
        ("maker/llama-GGUF@c0ffee", "https://huggingface.co/org/llama", "org/llama"),
        ("maker/llama-GGUF@c0ffee", "", "maker/llama-GGUF"),
        (None, "", None),
    ],
)
def test_the_base_model_is_the_original_and_never_what_that_was_tuned_from(tiny, source, stated, base):
    parent = ModelFile.open(tiny(blocks=1, keys=TUNED | ({"general.source.repo_url": stated} if stated else {})))
    found = credit_keys(parent, source, Credits()).get("general.base_model.0.repo_url")
    assert found == (base and f"https://huggingface.co/{base}")


@pytest.mark.parametrize(
    "keys", [{"llama.rope.freq_base": 1}, {"general.name": "Phi-3"}, {"general.file_type": "x"}, {"general.license": 1}]
)
def test_a_recipe_cannot_set_a_key_that_a_runtime_acts_on(tiny, keys):
    with pytest.raises(SurgeryError, match="cannot set"):
        plan(ModelFile.open(tiny()), "attn:1", keys=keys)
