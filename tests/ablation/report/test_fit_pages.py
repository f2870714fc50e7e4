import json
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from ablation.report.fit import Ladder, shares, strips
from surgery.support.console import command_line
from tests.support.commands import run
from tests.support.reports import PAYLOAD, card_tokens, edit, succeed
from tests.support.shell import words_in_a_shell
from tests.support.sweeps import ablate

MARKUP = {"html_inline", "html_block", "link_open", "image", "em_open"}


def stored(path="the fit/fit.json"):
    return json.loads(Path(path).read_bytes())


def card():
    tokens = card_tokens("card.md")
    assert not {token.type for token in tokens} & MARKUP
    return ModelCard(Path("card.md").read_text("utf-8")).data, " ".join(
        token.content for token in tokens if token.content
    )


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ((1000, 0.06, "f16"), "KLD 40% lower than A's, in a file of the same size"),
        ((1990, 0.03, "f16"), "KLD 50% higher than B's, in a file 0.5% smaller"),
        ((1100, 0.1, "q8_0"), "KLD equal to A's, in a file 10.0% larger and with a q8_0 cache for its f16"),
        ((1400, 0.01, "f16"), ""),
        ((1000, None, "f16"), ""),
    ],
)
def test_a_file_is_weighed_only_against_a_preset_of_about_its_size(file, words):
    size, kld, kv_type = file
    files = [{"output": {"name": "x"}, "bytes": size, "held_out": {"held_out": True, "kld": kld}, "kv_type": kv_type}]
    presets = [{"name": "A", "bytes": 1000, "kld": 0.1}, {"name": "B", "bytes": 2000, "kld": 0.02}]

    document = {"files": files, "presets": presets, "reference": None, "model": {}, "runtime": {"kernel_set": {}}}
    assert Ladder(document).rungs[0].against_peer == words


def test_the_grid_wraps_evenly_and_its_key_counts_weights():
    tensors = [
        {"name": "blk.34.ffn_up.weight", "block": 34, "type": "Q8_0", "bytes": 34},
        {"name": "output.weight", "block": None, "type": "Q4_0", "bytes": 3 * 18},
    ]
    first, second = strips(tensors, 36)

    assert (first.blocks, second.blocks) == (range(18), range(18, 36))
    assert second.rows == {"ffn_up": [None] * 16 + [tensors[0], None]}
    assert list(shares(tensors).items()) == [("Q4_0", 0.75), ("Q8_0", 0.25)]


def test_the_card_of_a_ladder_has_every_file_and_preset_as_text(fitted):
    succeed("card", "the fit", "-o", "card.md")
    (data, text), document = card(), stored()

    assert (data.base_model, data.base_model_relation) == ("owner/repo", "quantized")
    expected = [f"{preset['name']} " for preset in document["presets"]] + ["30% lower than Q4_0's", "without attn:1"]
    for file in document["files"]:
        expected += [*file["output"].values(), f"{file['held_out']['kld']:.4f}", command_line(file["command"])]
    assert [part for part in expected if part not in text] == []


def test_the_card_of_one_fitted_file_is_short_and_its_check_passes(fitted):
    Path(stored()["files"][1]["output"]["name"]).rename("renamed.gguf")
    succeed("card", "renamed.gguf", "-o", "card.md")
    data, text = card()

    assert "pruned" not in data.tags
    expected = ["with 30 tensors requantised, in the stock form", "attn_q 4 Q8_0", "does not pay", "<b id=x>"]
    expected += ["llama-server -m renamed.gguf -c 200", "surgery replay SURGERY.json"]
    assert [part for part in expected if part not in text] == []
    assert "blk.0" not in text
    check, _for_cmd = (token.content for token in card_tokens("card.md") if token.content.startswith("surgery verify"))
    assert "Verified" in run(*words_in_a_shell(check))


def test_a_score_leaves_out_the_text_that_a_fit_used(fitted):
    for file in stored()["files"]:
        assert file["held_out"]["held_out"]
        assert 0 < file["held_out"]["positions"] <= file["held_out"]["corpus"]["tokens"] - 512


def test_an_unfinished_fit_has_a_report_and_no_card(fitted):
    def interrupt(document):
        document |= {"partial": True, "presets": [], "warnings": [PAYLOAD]}
        document["files"] = [document["files"][0] | {"held_out": None}]

    edit(fitted / "the fit/fit.json", interrupt)
    succeed("report", "the fit")

    page = Path("the fit/report.html").read_text("utf-8")
    assert [part for part in ("This fit is unfinished", "not measured yet", "No preset") if part not in page] == []
    assert "is unfinished" in ablate("card", "the fit").stderr


@pytest.mark.parametrize(
    ("size", "kld", "words"),
    [
        (1740, 0.0195, "as close to the original as B, and 13% smaller"),
        (2000, 0.01, "50% closer to the original than B, at the same size"),
        (1100, 0.05, "50% closer to the original than A, but 10% larger"),
        (900, 0.2, ""),
    ],
)
def test_the_headline_names_the_largest_preset_that_is_no_closer(size, kld, words):
    files = [{"output": {"name": "x"}, "bytes": size, "held_out": {"held_out": True, "kld": kld}}]
    presets = [{"name": "A", "bytes": 1000, "kld": 0.1}, {"name": "B", "bytes": 2000, "kld": 0.02}]
    document = {"files": files, "presets": presets, "reference": None, "model": {}, "runtime": {"kernel_set": {}}}
    assert Ladder(document).rungs[0].headline == words
