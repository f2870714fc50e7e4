"""--with folds: where scales can be folded, that the model stays the same, what it gains, and who is told."""

import json

import numpy as np
import pytest

import engine
from ablation.fit.calibration import Calibrator
from ablation.fit.fold_sites import fold_sites
from ablation.fit.folds import Fold
from engine.encoding.opening import open_encoder
from surgery.model_file import ModelFile
from surgery.plan import plan
from surgery.provenance.removal import Provenance, write
from surgery.provenance.replay import replay
from surgery.provenance.verify import verify
from testkit import llama_cpp
from tests.support.fitting import FASTEST, QUICK, fit, refusal, size_at, states, tensors_of
from tests.support.reports import succeed
from tests.support.tiny import EVERY_VARIANT, TOKENS, tiny_model


def makers_in(path, block=0):
    sites = fold_sites(engine.load(path, "cpu").network)
    return {site.makers[0].split(".")[2] for step, own in sites.items() for site in own if step.block == block}


def folded(path, out):
    """Nothing is rounded."""
    network, edits = engine.load(path, "cpu").network, []
    with open_encoder(network.ops) as encoder:
        calibrator = Calibrator(network, encoder, [np.array(TOKENS[:12])], 12, 256)
        for step, sites in fold_sites(network).items():
            fold = Fold(network, sites, calibrator.sums(step, ())[1])
            edits += map(fold.unrounded, fold.tensors)
    write(plan(network.file, edits, "stock"), out, Provenance(None))
    return out


@pytest.mark.parametrize(
    ("variant", "makers"),
    [
        ("llama", {"attn_norm", "attn_v", "ffn_norm", "ffn_up"}),
        ("granitemoe", {"attn_norm", "attn_v", "ffn_norm", "ffn_up_exps"}),
        ("phi3", {"attn_norm", "attn_qkv", "ffn_norm", "ffn_up"}),
        ("gpt2", {"attn_norm", "ffn_norm"}),  # its matrices have biases, and its MLP no gate
        ("gpt-oss", {"attn_norm", "post_attention_norm"}),  # up is clamped
        ("gemma4", {"attn_norm", "ffn_norm", "ffn_up"}),  # V has a norm
    ],
)
def test_the_places_are_found(tiny, variant, makers):
    assert makers_in(tiny(variant)) == makers


@pytest.mark.parametrize("variant", [variant for variant in EVERY_VARIANT if variant != "gemma3-62"])
def test_folds_leave_every_family_the_same(tiny, tmp_path, variant):
    parent, child = tiny(variant), folded(tiny(variant), tmp_path / "child.gguf")

    before, after = tensors_of(parent), tensors_of(child)
    assert sum(not np.allclose(before[name], after[name], rtol=0.01) for name in before) >= 4
    found, expected = (engine.load(path, "cpu").logits(TOKENS[12:28]) for path in (child, parent))
    np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


def test_weights_that_are_on_a_grid_are_left_there(tiny, tmp_path):
    plain = tensors_of(tiny())["blk.0.ffn_down.weight"]
    grid = (np.random.default_rng(0).integers(-5, 6, plain.shape) / 64).astype(np.float32)

    trained = tiny_model(tmp_path / "m.gguf", tensors={"blk.0.ffn_down.weight": grid})

    assert makers_in(trained) == {"attn_norm", "attn_v", "ffn_norm"}
    assert makers_in(tiny(tensor_type="Q8_0")) == set()


@pytest.mark.parametrize("variant", ["llama", "granitemoe"])
def test_a_fit_with_folds_is_closer_and_says_so_and_replays(tmp_path, corpus, variant):
    parent, rng = tmp_path / "parent.gguf", np.random.default_rng(0)
    uneven = {
        name: values * np.exp(rng.normal(-0.7, 1, values.shape[-1])).astype(np.float32)
        for name, values in tensors_of(tiny_model(parent, variant, blocks=2)).items()
        if name.startswith("blk.") and values.ndim > 1 and "gate_inp" not in name
    }
    tiny_model(parent, variant, blocks=2, tensors=uneven)
    options = ["--file-size=1G", "--types", "Q4_0", "--no-gradients", *QUICK, "--positions", 512]

    (ours,), (plain,) = (
        fit(parent, tmp_path / f"{len(more)}.gguf", corpus, *options, *more)["files"]
        for more in (["--with", "folds"], [])
    )

    assert ours["bytes"] == plain["bytes"] and ours["held_out"]["kld"] < 0.9 * plain["held_out"]["kld"]
    assert [states(ours)["folds"], states(plain)["folds"]] == ["used", "switched off"]
    assert "LoRA" in json.dumps(json.loads((tmp_path / "SURGERY.json").read_bytes())["surgeries"][0]["fit"]["warnings"])
    assert verify(ModelFile.open(tmp_path / "2.gguf"), ModelFile.open(parent)).ok
    again = replay(tmp_path / "SURGERY.json", parent, tmp_path / "again.gguf", child="2.gguf", corpus=[corpus])
    assert again.sha256 == ours["output"]["sha256"]
    norms = (ModelFile.open(path).values("blk.0.attn_norm.weight") for path in (parent, tmp_path / "0.gguf"))
    np.testing.assert_array_equal(*norms)


@pytest.mark.parametrize("variant", ["llama", "granitemoe", "phi3", "gpt2", "gemma3"])
def test_llama_cpp_finds_a_folded_model_the_same(tiny, tmp_path, variant):
    child = folded(tiny(variant), tmp_path / "child.gguf")

    found, expected = (llama_cpp.logits(path, TOKENS) for path in (child, tiny(variant)))

    np.testing.assert_allclose(found, expected, atol=5e-3 * np.abs(expected).max())


def test_the_card_warns_of_adapters(tiny, tmp_path, corpus):
    parent = tiny(blocks=2, tensor_type="F16")
    credits = ["--license", "mit", "--base-model", "org/Tiny", "--folder", tmp_path / "results", "--no-presets"]
    fit(parent, tmp_path / "a.gguf", corpus, "--file-size", "Q8_0", *FASTEST, *credits)
    fit(parent, tmp_path / "b.gguf", corpus, "--file-size", "Q4_0", *FASTEST, *credits, "--with", "folds")

    succeed("publish", tmp_path / "results", "-o", tmp_path / "upload")

    assert "**With Q4_0, a LoRA adapter" in (tmp_path / "upload" / "README.md").read_text("utf-8")


def test_folds_do_not_go_with_repairs(tiny, tmp_path, corpus):
    options = ["--file-size", size_at(tiny(), 6), "--with", "folds,cuts,repairs"]

    assert "the norm that a repair reads" in refusal(tiny(), tmp_path, corpus, *options)
