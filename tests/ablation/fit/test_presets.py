import numpy as np
import pytest

from ablation.fit.preset_names import PRESETS, USUAL
from ablation.fit.presets import preset_sizes, preset_types
from surgery.anatomy import Anatomy
from surgery.model_file import ModelFile
from surgery.model_file.imatrix import Importance, write_imatrix
from testkit import llama_cpp
from testkit.sparse import sparse_model
from tests.support.tiny import EVERY_VARIANT, blueprint

OTHER_MODALITIES = """
    v.blk.0.attn_v v.blk.0.ffn_down v.blk.1.attn_output v.blk.1.cross_attn_v v.output v.patch_embd v.position_embd
    v.sam.blk.0.attn.qkv v.sam.neck.0 a.conv1d.0 a.token_embd mm.output
"""


def ours(path, preset):
    return preset_types(Anatomy.of(ModelFile.open(path)), preset)


def check(path, presets=USUAL):
    imatrix = path.with_name("imatrix.gguf")  # the rules ask only whether there is one
    write_imatrix(imatrix, {"other.weight": Importance(np.ones((1, 32)), np.ones(1))}, ["text"], 1, 32)
    for preset in presets:
        assert ours(path, preset) == llama_cpp.planned_types(path, preset, "--imatrix", imatrix), preset


@pytest.mark.parametrize("variant", [name for name in EVERY_VARIANT if name != "qwen35-fused"])
def test_each_tensor_of_each_family_gets_the_type_that_llama_quantize_plans(tmp_path, variant):
    check(sparse_model(tmp_path / "model.gguf", blueprint(variant, 256, 18), "F16"))


@pytest.mark.parametrize(
    ("variant", "width", "blocks", "keys"),
    [
        ("qwen3", 256, 8, {"attention.head_count_kv": 1}),
        ("qwen35", 256, 8, {"attention.head_count_kv": 1}),
        ("lfm2", 256, 4, {"attention.head_count_kv": [0, 0, 0, 1]}),
        ("granitemoe", 256, 9, {"expert_count": 8}),
        ("granitemoe-shared", 256, 18, {}),
        ("llama", 256, 80, {}),
        ("apertus", 256, 80, {}),
        ("llama", 64, 4, {}),
    ],
)
def test_the_rules_for_shared_heads_eight_experts_many_blocks_and_short_rows(tmp_path, variant, width, blocks, keys):
    plan = blueprint(variant, width, blocks)
    plan.keys |= keys
    check(sparse_model(tmp_path / "model.gguf", plan, "F16"), PRESETS)


@pytest.mark.parametrize(("variant", "width"), [("granitemoe", 256), ("llama", 64)])
def test_a_presets_size_is_that_of_llama_quantizes_file(tiny, tmp_path, variant, width):
    parent = tiny(variant, width=width, blocks=1, tensor_type="F16")
    sizes = preset_sizes(ModelFile.open(parent))
    for preset in ("Q2_K", "Q4_K_M", "Q8_0"):
        assert llama_cpp.quantize(parent, tmp_path / f"{preset}.gguf", preset).stat().st_size == sizes[preset]


def test_rows_that_no_block_divides_get_f16(tiny, tmp_path):
    path = tmp_path / "model.gguf"
    path.write_bytes(
        tiny(tensor_type="BF16", keys={"feed_forward_length": 100}, blocks=1, tensors=mlp_of(100)).read_bytes()
    )

    check(path, set(USUAL) - {"Q8_0"})  # for which only later builds fall back
    assert ours(path, "Q8_0")["blk.0.ffn_down.weight"] == "F16"


def mlp_of(width):
    shapes = {"gate": (width, 64), "up": (width, 64), "down": (64, width)}
    return {f"blk.0.ffn_{part}.weight": np.ones(shape) for part, shape in shapes.items()}


def test_vision_and_audio_tensors_are_planned_as_llama_quantize_plans_them(tmp_path):
    listed = {f"{name}.weight": ("F16", (256, 256)) for name in OTHER_MODALITIES.split()}
    check(sparse_model(tmp_path / "model.gguf", blueprint("gemma3", 256), "F16", listed=listed))


def test_a_fused_matrix_that_this_build_predates_gets_the_type_of_its_first_part(tmp_path):
    fused, apart = (
        sparse_model(tmp_path / f"{name}.gguf", blueprint(name, 256, 18), "F16") for name in ("qwen35-fused", "qwen35")
    )
    for preset in PRESETS:
        types = {
            name.replace("qkv_gate", "qkv").replace("beta_alpha", "beta"): kind
            for name, kind in ours(fused, preset).items()
        }
        assert types.items() < ours(apart, preset).items()
