import numpy as np
import pytest

import engine
import surgery
from ablation.sweep.lockstep import SweepJob, branch_point, run_job
from engine.network import UNCUT, Variant
from surgery.anatomy.cuts import Cut
from surgery.plan.edits import Replace, Requantise, pack_repair
from surgery.support.errors import SurgeryError
from testkit import llama_cpp
from tests.support.encodings import encoded, mixed
from tests.support.tiny import TOKENS, VARIANTS, tolerance


def logits(path, edits=()):
    return engine.load(path, "cpu", edits).logits(TOKENS)


@pytest.mark.parametrize("variant", [variant for variant in VARIANTS if variant != "gemma3-62"])
def test_new_types_in_memory_are_the_written_file(tiny, variant, tmp_path):
    edits = mixed(path := tiny(variant))
    child = surgery.remove(path, edits, tmp_path / "child.gguf").path

    np.testing.assert_array_equal(logits(child), logits(path, edits))
    assert np.abs(logits(child) - logits(path)).max() > 0.01


@pytest.mark.parametrize("form", ["declared", "stock", "zeroed"])
@pytest.mark.parametrize(
    ("variant", "cuts"),
    [("llama", "attn:1,mlp:2"), ("llama", "mlp:0,attn:1,block:2"), ("granitemoe", "mlp:1"), ("gemma4-e", "block:1")],
)
def test_types_combine_with_cuts_in_every_form(tiny, variant, cuts, form, tmp_path):
    edits = [cuts, *mixed(path := tiny(variant))]
    if variant == "gemma4-e":
        edits.append(encoded(path, "per_layer_model_proj.weight", "Q8_0"))
    removal = surgery.remove(path, edits, tmp_path / "child.gguf", form=form)

    assert removal.path.stat().st_size == removal.plan.size
    np.testing.assert_array_equal(logits(removal.path), logits(path, edits))


@pytest.mark.parametrize("variant", ["granitemoe", "gemma4-moe"])
def test_the_survivors_of_a_slice_keep_their_new_bytes(tiny, variant, tmp_path):
    path = tiny(variant)
    blocks = len(engine.load(path, "cpu").network.anatomy.blocks)
    edits = [*(f"expert:{block}.{block % 4}" for block in range(blocks)), *mixed(path)]
    child = surgery.remove(path, edits, tmp_path / "child.gguf").path

    np.testing.assert_array_equal(logits(child), logits(path, edits))


def test_a_repair_takes_the_place_of_requantised_matrices(tiny, tmp_path):
    repair = pack_repair(1, np.random.default_rng(0).normal(0, 0.1, (64, 64)), 64)
    edits = [Replace(Cut("attn", 1), repair), *mixed(tiny())]
    child = surgery.remove(tiny(), edits, tmp_path / "child.gguf", form="stock").path

    np.testing.assert_array_equal(logits(child), logits(tiny(), edits))


@pytest.mark.parametrize(
    ("variant", "cuts"),
    [("llama", ["attn:1"]), ("phi3", []), ("granitemoe", ["expert:0-3.1"]), ("gemma4-e", ["block:1"])],
)
def test_llama_cpp_runs_the_file(tiny, variant, cuts, tmp_path):
    edits = [*cuts, *mixed(path := tiny(variant), ("Q4_0", "Q8_0"))]
    theirs = llama_cpp.logits(surgery.remove(path, edits, tmp_path / "child.gguf", form="stock").path, TOKENS)

    # llama.cpp rounds activations to 8 bits, which must matter far less than the new types do.
    ours, before = (np.median(np.abs(theirs - logits(path, how))) for how in (edits, cuts))
    assert ours < before / 3 + tolerance(variant)


def test_a_session_decodes_with_the_new_embedding_and_head(tiny, tmp_path):
    edits = [encoded(path := tiny("qwen3"), "token_embd.weight", "Q4_0")]
    child = surgery.remove(path, edits, tmp_path / "child.gguf").path
    masked, written = (model.session(16) for model in (engine.load(path, "cpu", edits), engine.load(child, "cpu")))

    np.testing.assert_array_equal(masked.prefill(TOKENS[:4]), written.prefill(TOKENS[:4]))
    np.testing.assert_array_equal(masked.decode(5), written.decode(5))


@pytest.mark.parametrize(
    ("variant", "outer"),
    [("llama", ["token_embd", "output"]), ("gemma4-e", ["token_embd", "per_layer_token_embd", "per_layer_model_proj"])],
)
def test_a_sweep_scores_each_variant_as_its_own_pass_does(tiny, variant, outer):
    path = tiny(variant)
    network, late = engine.load(path, "cpu").network, encoded(path, "blk.3.ffn_down.weight", "Q4_0")
    sets = {name: [encoded(path, f"{name}.weight", "Q4_0")] for name in outer}
    sets |= {"both": [*sets["token_embd"], late], "late": [late], "cut": ["attn:1"]}
    variants = {name: Variant(edits) for name, edits in sets.items()}

    [outcomes] = run_job(network, None, SweepJob([np.array(TOKENS)], [variants], len(TOKENS), 16))

    def logprobs(edits):
        values = logits(path, edits).astype(np.float64)
        return values - np.logaddexp.reduce(values, axis=1, keepdims=True)

    parent = logprobs(())
    for outcome in outcomes:
        expected = (np.exp(parent) * (parent - logprobs(sets[outcome.row]))).sum(axis=1)
        assert expected.mean() > 1e-6
        np.testing.assert_allclose(outcome.kld, expected, rtol=1e-2, atol=1e-7, err_msg=outcome.row)


def test_variants_share_every_step_until_their_types_differ(tiny):
    network = engine.load(tiny(), "cpu").network
    first, again, other = (
        Variant([encoded(tiny(), "blk.2.attn_q.weight", "Q4_0"), encoded(tiny(), "blk.3.ffn_up.weight", last)])
        for last in ("Q4_0", "Q4_0", "Q8_0")
    )

    assert branch_point(network, first) == 4
    assert branch_point(network, Variant([encoded(tiny(), "output.weight", "Q4_0")])) == len(network.steps)
    assert all(first.edited(step) is again.edited(step) for step in network.steps)
    assert [first.edited(step) is other.edited(step) for step in network.steps] == [True] * 7 + [False]
    assert network.head_of(first) is network.head_of(UNCUT)


@pytest.mark.parametrize("type_name", ["F16", "BF16"])
def test_a_float_type_takes_rows_of_any_length(tiny, tmp_path, type_name):
    parent = tiny(width=72)
    edits = mixed(parent, [type_name])
    child = surgery.remove(parent, edits, tmp_path / "child.gguf").path

    np.testing.assert_array_equal(
        engine.load(parent, "cpu", edits).logits(TOKENS), engine.load(child, "cpu").logits(TOKENS)
    )


def test_an_edit_that_the_model_cannot_take_is_refused_at_load(tiny):
    with pytest.raises(SurgeryError, match="no such tensor"):
        logits(tiny(), [Requantise("blk.9.ffn_up.weight", "Q4_0")])
    with pytest.raises(SurgeryError, match=r"without \[192, 36\] bytes"):
        logits(tiny(), [Requantise("blk.1.ffn_up.weight", "Q4_0")])
