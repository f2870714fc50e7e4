import numpy as np
import pytest

from surgery.anatomy import Anatomy
from surgery.anatomy.cuts import Cut
from surgery.model_file import ModelFile
from surgery.plan import plan
from surgery.support.errors import SurgeryError
from surgery.views.inspection import inspect
from testkit import llama_cpp
from testkit.blueprint import Blueprint
from testkit.sparse import gemma4_e4b, sparse_model
from tests.support.tiny import VARIANTS, blueprint


def anatomy(path):
    return Anatomy.of(ModelFile.open(path))


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_kv_cache_is_what_llama_cpp_allocates(tiny, variant):
    assert anatomy(tiny(variant)).kv_bytes(256) == llama_cpp.kv_bytes(tiny(variant), 256)


def test_e4b_has_its_windows_and_donors(tmp_path):
    model = anatomy(gemma4_e4b(tmp_path / "e4b.gguf", unused_kv=False))

    assert model.kv_readers(23) == (29, 35, 41)
    assert model.kv_readers(22) == tuple(block for block in range(24, 42) if block % 6 != 5)
    assert [(b.window, b.head_size, b.kv_donor) for b in model.blocks[22:25]] == [
        (512, 256, None),
        (None, 512, None),
        (512, 256, 22),
    ]
    assert model.kv_bytes(4096, "window") == 20 * 512 * 2048 + 4 * 4096 * 4096


def test_deci_declares_its_own_absences_and_linear_blocks(tiny):
    model = anatomy(tiny("deci"))

    assert model.absent == (Cut("attn", 1),)
    assert [block.index for block in model.blocks if block.is_linear] == [2]
    assert len(model.possible_cuts()) == 17


@pytest.mark.parametrize("variant", ["llama", "llama-experts", "gemma4-moe", "gemma4-e", "apertus", "phi3", "gpt2"])
def test_a_missing_weight_is_named_and_never_taken_for_a_cut(tiny, tmp_path, variant):
    shapes = blueprint(variant).shapes()
    optional = ("layer_output_scale.weight", "attn_v.weight") if variant.startswith("gemma4") else ()
    names = [n for n in shapes if n.startswith("blk.1.") and n.endswith(".weight") and not n.endswith(optional)]
    for name in names:
        lacking = blueprint(variant)
        lacking.shapes = lambda name=name: {other: shape for other, shape in shapes.items() if other != name}
        # The alternative to a fused tensor is its parts, so that is what is asked for.
        with pytest.raises(SurgeryError, match=name.replace("gate_up", "gate")):
            anatomy(sparse_model(tmp_path / name, lacking, "F16"))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"attention.head_count": [4, 0, 4, 4]}, "blk.1.attn_q.weight is present"),
        ({"attention.head_count": [4, 4, 4]}, "each of its 4 blocks"),
        ({"attention.head_count": [4, -4, 4, 4]}, "each of its 4 blocks"),
        ({"attention.head_count": [4] * 5000}, "far too long"),
        ({"block_count": 4_000_000_000}, "claims 4,000,000,000 blocks"),
        ({"block_count": "4"}, "not a whole number"),
        ({"embedding_length": None}, "has no llama.embedding_length"),
    ],
)
def test_a_header_that_contradicts_itself_is_refused(tiny, keys, cause):
    with pytest.raises(SurgeryError, match=cause):
        anatomy(tiny(keys=keys))


@pytest.mark.parametrize(
    ("cuts", "cause"),
    [("mlp:6", "6 blocks, numbered 0 to 5"), ("attn:1", "already removed"), ("block:3,mlp:3", "cut twice")],
)
def test_check_refuses(tiny, cuts, cause):
    with pytest.raises(SurgeryError, match=cause):
        anatomy(tiny("deci")).check(cuts)


def foreign(path, name, keys=None, add=None, drop=()):
    """A llama's tensors under another architecture's name."""
    llama = blueprint("llama")
    shapes = {n: shape for n, shape in llama.shapes().items() if not n.startswith(drop)} | (add or {})
    model = Blueprint(name, llama.keys | (keys or {}), llama.vocabulary)
    model.shapes = lambda: shapes
    return ModelFile.open(sparse_model(path / f"{name}.gguf", model, "F16"))


def test_an_unknown_architecture_laid_out_like_llama_can_be_cut_but_not_renumbered(tmp_path):
    model = foreign(tmp_path, "novel")

    assert plan(model, "attn:1").bytes_freed == 2 * 64 * (64 + 32 + 32 + 64)
    assert plan(model, "block:1", "stock").methods[Cut("block", 1)][0] == "zeroed"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"add": {"blk.2.attn_output_norm.weight": (64,)}}, "the role of blk.2.attn_output_norm.weight"),
        ({"keys": {"attention.shared_kv_layers": 1}}, "block 3 is not a plain attention"),
        ({"keys": {"attention.causal": False}}, "encoder"),
        ({"add": {"blk.4.attn_q.weight": (64, 64)}}, "beyond the model's 4 blocks"),
    ],
)
def test_an_unknown_architecture_with_uncertain_roles_is_inspected_but_not_cut(tmp_path, changes, cause):
    model = foreign(tmp_path, "novel", **changes)

    with pytest.raises(SurgeryError, match=cause):
        plan(model, "mlp:0", "zeroed")
    assert (len(inspect(model)["blocks"]), inspect(model)["cuts"]) == (4, [])


def test_a_stray_tensor_in_a_known_architecture_stops_a_cut(tiny):
    with pytest.raises(SurgeryError, match=r"role of blk\.1\.attn_sinks"):
        plan(ModelFile.open(tiny(tensors={"blk.1.attn_sinks.weight": np.ones(4)})), "attn:1")


@pytest.mark.parametrize("keys", [{"attention.head_count_kv": [2, 0, 2, 2]}, {}])
def test_a_recurrent_block_is_not_counted_as_attention_or_as_a_cut(tmp_path, keys):
    recurrent = {"blk.1.ssm_out.weight": (64, 64), "blk.1.attn_qkv.weight": (128, 64)}
    model = foreign(tmp_path, "hybrid", keys, recurrent, drop=("blk.1.attn_",))

    report = inspect(model, kv_ctx=10)

    assert [block["kind"] for block in report["blocks"]] == ["global", "recurrent", "global", "global"]
    assert (report["absent"], report["kv"]["full_bytes"]) == ([], 3 * 10 * 128)
    with pytest.raises(SurgeryError, match=r"block 1 .* is recurrent"):
        plan(model, "attn:1")


def test_a_prediction_block_is_not_counted_as_part_of_the_model(tmp_path):
    model = foreign(tmp_path, "predicts", {"nextn_predict_layers": 1}, {"blk.3.nextn.eh_proj.weight": (64, 128)})

    report = inspect(model, kv_ctx=10)

    assert (report["shape"]["blocks"], report["shape"]["prediction_blocks"], len(report["cuts"])) == (3, 1, 9)
    assert report["kv"]["full_bytes"] == 3 * 10 * 128
    assert plan(model, "attn:2").fields["predicts.attention.head_count"].value == [4, 4, 0, 4]
    with pytest.raises(SurgeryError, match="multi-token-prediction"):
        plan(model, "attn:3")
