"""The families that have recurrent mixers: their logits, their state, and their cuts in each form."""

import gguf
import numpy as np
import pytest

import engine
import surgery
from engine.architectures.sublayer import Tap
from engine.generation.model import Model
from engine.network import Network, Variant
from engine.reference.backend import ReferenceBackend
from surgery.anatomy import Anatomy
from surgery.anatomy.cuts import Cut
from surgery.loading import builds
from surgery.model_file import ModelFile
from surgery.plan.edits import Replace, pack_repair
from surgery.provenance.verify import verify
from surgery.support.errors import SurgeryError
from testkit import llama_cpp
from tests.support.tiny import TOKENS
from tests.support.tiny_hybrids import HYBRID_LAYOUTS, HYBRIDS, PREDICTING

TIGHT = 1e-4


def logits(path, **options):
    return engine.load(path, "cpu", **options).logits(TOKENS)


def anatomy_of(path):
    return Anatomy.of(ModelFile.open(path))


def tensors_of(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("variant", [*HYBRIDS, *HYBRID_LAYOUTS, *PREDICTING])
def test_logits_match_llama_cpp_in_prefill_and_token_by_token(tiny, variant):
    path = tiny(variant)
    model, build = engine.load(path, "cpu"), builds.oldest_build(anatomy_of(path))
    whole, session = model.logits(TOKENS), model.session(len(TOKENS), kv_type="f32")

    parts = [session.prefill(TOKENS[:1]), session.prefill(TOKENS[1:3]), session.prefill(TOKENS[3:20])]
    stepwise = [session.decode(token).copy() for token in TOKENS[20:]]

    assert not model.network.assumptions
    np.testing.assert_array_equal(parts, whole[[0, 2, 19]])
    np.testing.assert_allclose(whole, llama_cpp.logits(path, TOKENS, build=build), rtol=0, atol=TIGHT)
    np.testing.assert_allclose(stepwise, llama_cpp.logits(path, TOKENS, build=11549, prefill=20)[20:], atol=TIGHT)


@pytest.mark.parametrize("variant", ["qwen35", "nemotron_h", "lfm2"])
def test_the_reference_agrees_and_sequences_of_a_batch_do_not_mix(tiny, variant):
    network = engine.load(tiny(variant), "cpu").network
    reference = Model(Network(ModelFile.open(tiny(variant)), ReferenceBackend()), Variant())

    stream = network.forward(network.batch([TOKENS[::-1], TOKENS[:1], TOKENS], 64), Variant(), {})

    ours = network.head(network.ops, stream.x[-len(TOKENS) :])
    np.testing.assert_array_equal(ours, logits(tiny(variant)))
    np.testing.assert_allclose(ours, reference.logits(TOKENS), rtol=0, atol=TIGHT)


def test_the_newest_converters_fused_tensors_give_the_same_logits(tiny):
    apart, changes = tensors_of(tiny("qwen35")), {}
    for block in range(3):
        for fused, parts in {"attn_qkv_gate": "attn_qkv attn_gate", "ssm_beta_alpha": "ssm_beta ssm_alpha"}.items():
            names = [f"blk.{block}.{part}.weight" for part in parts.split()]
            changes |= dict.fromkeys(names) | {f"blk.{block}.{fused}.weight": np.vstack([apart[n] for n in names])}

    np.testing.assert_array_equal(logits(tiny("qwen35", tensors=changes)), logits(tiny("qwen35")))


def test_ollamas_layout_gives_the_same_logits(tiny):
    usual, changes = tensors_of(tiny("qwen35")), {"mtp.fc.weight": np.ones((64, 128)), "v.norm.weight": np.ones(8)}
    for name in (f"blk.{block}.ssm_dt" for block in range(3)):
        changes |= {name: usual[f"{name}.bias"], f"{name}.bias": None}
    keys = {"attention.head_count_kv": [0, 0, 0, 2], "rope.dimension_sections": [2, 1, 1], "image_token_id": 7}
    keys |= {"ssm.v_head_reordered": True, "rope.mrope_interleaved": True}

    model = engine.load(tiny("qwen35", keys=keys, tensors=changes), "cpu")

    assert not model.network.assumptions
    np.testing.assert_array_equal(model.logits(TOKENS), logits(tiny("qwen35")))


@pytest.mark.parametrize("variant", ["qwen35-fused", "qwen3next-early", "nemotron_h_moe-latent", "lfm2"])
def test_a_tap_sees_the_input_of_every_matrix(tiny, variant):
    network, seen = engine.load(tiny(variant), "cpu").network, set()

    class Names(Tap):
        def matrix(self, ref, x, routing):
            seen.add(f"{ref.name}.weight")

    network.forward(network.batch([TOKENS], 64), Variant(), {}, tap=Names())

    flat = ("conv1d.weight", "conv.weight", "norm.weight")
    names = {name for name in network.file.tensors if name.startswith("blk.") and name.endswith(".weight")}
    assert seen == {name for name in names if not name.endswith(flat)}


@pytest.mark.parametrize("variant", ["qwen35", "nemotron_h", "lfm2"])
def test_a_session_holds_the_state_that_the_anatomy_counts_and_none_for_a_cut_mixer(tiny, variant):
    anatomy = anatomy_of(tiny(variant))

    for context, without, freed in ((8, [], 0), (200, [], 0), (8, ["attn:2"], anatomy.blocks[2].state_bytes)):
        session = engine.load(tiny(variant), "cpu", without=without).session(context, kv_type="f16")
        assert (session.state_bytes, session.kv_bytes) == (anatomy.state_bytes - freed, anatomy.kv_bytes(context))
    assert anatomy.state_bytes > freed > 0


@pytest.mark.parametrize("variant", HYBRIDS)
@pytest.mark.parametrize("cuts", ["attn:0,mlp:1", "block:2,attn:3"])
def test_every_form_computes_what_the_map_scored(tiny, tmp_path, variant, cuts):
    parent = tiny(variant)
    masked = logits(parent, without=[cuts])

    for form in ("declared", "zeroed", "stock"):
        child = surgery.remove(parent, cuts, tmp_path / f"{form}.gguf", form=form)
        np.testing.assert_array_equal(logits(child.path), masked)
        assert child.plan.state_bytes_freed == anatomy_of(parent).state_bytes - anatomy_of(child.path).state_bytes
    assert not np.allclose(logits(parent), masked, atol=0.1), "the cuts did nothing"


@pytest.mark.parametrize("variant", ["qwen35", "nemotron_h", "lfm2"])
def test_a_recurrent_mixer_can_give_way_to_a_matrix(tiny, tmp_path, variant):
    matrix = np.random.default_rng(0).normal(0, 0.1, (64, 64))
    child = surgery.remove(tiny(variant), "attn:2", tmp_path / "child.gguf", repairs={2: matrix})
    masked = Model(
        engine.load(tiny(variant), "cpu").network, Variant([Replace(Cut("attn", 2), pack_repair(2, matrix, 64))])
    )

    session = engine.load(child.path, "cpu").session(len(TOKENS), kv_type="f32")

    assert anatomy_of(child.path).blocks[2].mixer == "linear"
    assert child.plan.state_bytes_freed == anatomy_of(tiny(variant)).blocks[2].state_bytes
    np.testing.assert_array_equal(session.prefill(TOKENS), masked.logits(TOKENS)[-1])


QWEN_DELETIONS = [
    ("block:2-5", 4, 9222),  # any four in a row
    ("block:6-7", 6, 9222),  # the tail
    ("block:0,block:5", 6, 9222),  # a delta net of every group, which shortens the period
    ("block:0-2,block:4-6", 3, 11549),  # one delta net stays, as zeros
    ("block:1", 7, 11549),
    ("block:3", 7, 9222),
    ("mlp:2,attn:3,block:5", 6, 9222),
    ("mlp:3,attn:4", 7, 11549),
    ("block:3,block:7", 7, 9222),  # one attention stays, as zeros
]
ANY_DELETIONS = [("block:0", 7), ("block:3", 7), ("block:0-2,block:4-6", 3), ("block:3,block:7", 7)]


@pytest.mark.parametrize(
    ("variant", "cuts", "blocks", "build"),
    [
        *((variant, *row) for variant in ("qwen35", "qwen35moe", "qwen3next") for row in QWEN_DELETIONS),
        *((variant, *row, 9222) for variant in HYBRIDS[3:] for row in ANY_DELETIONS),
        *((variant, "attn:0,attn:3,mlp:5", 5, 9222) for variant in ("nemotron_h", "nemotron_h_moe")),
        *((variant, "mlp:2,attn:3", 7, 9222) for variant in ("lfm2", "lfm2moe", "granitehybrid-moe")),
        ("lfm2moe", "mlp:0,attn:1", 7, 9222),  # its one dense MLP goes
        ("qwen35-mtp", "block:2-5", 5, 9222),
        ("qwen35moe-mtp", "block:1", 8, 11549),
        ("nemotron_h_moe-mtp", "mlp:1", 8, 11549),
    ],
)
def test_a_stock_cut_gives_the_zeroed_forms_logits_in_llama_cpp(tiny, tmp_path, variant, cuts, blocks, build):
    parent = tiny(variant, blocks=8)
    stock, zeroed = (surgery.remove(parent, cuts, tmp_path / form, form=form) for form in ("stock", "zeroed"))

    assert (len(stock.plan.child.blocks), stock.record["llama_cpp_build"]) == (blocks, build)
    np.testing.assert_array_equal(*(llama_cpp.logits(child.path, TOKENS, build=build) for child in (stock, zeroed)))
    if build > 9222:
        with pytest.raises(llama_cpp.LlamaCppError, match="error loading model"):
            llama_cpp.logits(stock.path, TOKENS)


@pytest.mark.parametrize(
    ("variant", "first", "form", "then"),
    [
        ("qwen35", "block:1", "stock", "block:4"),  # from a list of kinds back to a period
        ("qwen35", "block:0,block:4", "declared", "block:7"),
        ("nemotron_h", "attn:0", "declared", "attn:2"),
        ("lfm2", "block:0", "declared", "block:3"),
    ],
)
def test_a_child_is_cut_again_for_the_older_build(tiny, tmp_path, variant, first, form, then):
    child = surgery.remove(tiny(variant, blocks=8), first, tmp_path / "child.gguf", form=form).path

    stock = surgery.remove(child, then, tmp_path / "stock.gguf", form="stock").path

    np.testing.assert_allclose(llama_cpp.logits(stock, TOKENS), logits(child, without=[then]), rtol=0, atol=TIGHT)


@pytest.mark.parametrize("variant", PREDICTING)
@pytest.mark.parametrize(("cuts", "form"), [((), "declared"), ("block:0", "stock"), ("attn:2", "zeroed")])
def test_dropping_the_prediction_head_changes_no_logit(tiny, tmp_path, variant, cuts, form):
    child = surgery.remove(tiny(variant), cuts, tmp_path / "child.gguf", form=form, drop_prediction=True)
    expected = logits(tiny(variant), without=cuts)

    assert "block:4" in child.record["recipe"]["cuts"]
    assert not any("nextn" in name or "blk.4." in name for name in ModelFile.open(child.path).tensors)
    assert verify(ModelFile.open(child.path), ModelFile.open(tiny(variant))).difference is None
    np.testing.assert_array_equal(logits(child.path), expected)
    np.testing.assert_allclose(llama_cpp.logits(child.path, TOKENS), expected, rtol=0, atol=TIGHT)


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("qwen35", {"tensors": {"blk.0.ssm_gamma.weight": np.ones(4)}}, "blk.0.ssm_gamma.weight, that qwen35 does not"),
        ("qwen35", {"tensors": {"blk.0.ssm_out.bias": np.ones(64)}}, "blk.0.ssm_out.bias"),
        ("qwen35", {"tensors": {"blk.0.ssm_conv1d.bias": np.ones(256)}}, "blk.0.ssm_conv1d.bias"),
        ("qwen35", {"tensors": {"blk.3.attn_gate.weight": np.ones((128, 64))}}, "blk.3.attn_gate.weight"),
        ("qwen35", {"tensors": {"blk.1.ssm_a": None}}, "blk.1.ssm_a is missing"),
        ("qwen35", {"keys": {"full_attention_interval": 2}}, "blk.1.attn_output.weight is missing"),
        ("qwen35", {"keys": {"full_attention_interval": 0}}, "full_attention_interval"),
        ("qwen35", {"keys": {"ssm.inner_size": 64}}, "ssm.inner_size is 64"),
        ("qwen35", {"keys": {"ssm.v_head_reordered": False}}, "ssm.v_head_reordered"),
        ("qwen35", {"keys": {"nextn_predict_layers": 1}}, "block 3, which has no nextn tensors"),
        ("qwen35", {"keys": {"nextn_predict_layers": 4}}, "leaves none"),
        ("qwen35", {"tensors": {"blk.3.nextn.enorm.weight": np.ones(64)}}, "blk.3.nextn.enorm.weight"),
        ("qwen35-mtp", {"tensors": {"blk.4.mystery.weight": np.ones(64)}}, "blk.4.mystery.weight"),
        ("qwen35", {"keys": {"general.architecture": "qwen4exp"}}, "qwen4exp, is not supported"),
        ("nemotron_h", {"keys": {"ssm.group_count": 3}}, "ssm.group_count = 3"),
        ("nemotron_h", {"keys": {"ssm.time_step_rank": 0}}, "ssm.time_step_rank = 0"),
        ("nemotron_h", {"keys": {"ssm.state_size": None}}, "ssm.state_size"),
        ("nemotron_h", {"tensors": {"blk.1.ssm_d": np.ones((8, 1))}}, "blk.1.ssm_d"),
        ("lfm2", {"keys": {"shortconv.l_cache": 4}}, r"blk.0.shortconv.conv.weight has the shape \[64, 3\]"),
        ("lfm2", {"keys": {"shortconv.l_cache": 0}}, "shortconv.l_cache is 0"),
    ],
)
def test_what_would_be_ignored_or_misread_is_refused_by_name(tiny, variant, changes, message):
    with pytest.raises(SurgeryError, match=message):
        engine.load(tiny(variant, **changes), "cpu")


@pytest.mark.parametrize(
    ("variant", "request_", "message"),
    [
        ("nemotron_h", {"cuts": "attn:1"}, "block 1 has no attention"),
        ("nemotron_h", {"cuts": "mlp:0"}, "block 0 has no MLP"),
        ("nemotron_h", {"cuts": "attn:0,mlp:1,attn:2-3"}, "every block"),
        ("qwen35-mtp", {"cuts": "block:0-3"}, "every block"),
        ("qwen35-mtp", {"cuts": "mlp:4"}, "--drop-prediction"),
        ("qwen35", {"drop_prediction": True}, "has no multi-token-prediction block"),
    ],
)
def test_a_cut_that_the_model_lacks_is_refused(tiny, variant, request_, message):
    with pytest.raises(SurgeryError, match=message):
        surgery.remove(tiny(variant), dry_run=True, **request_)
