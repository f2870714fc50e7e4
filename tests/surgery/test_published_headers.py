"""The loader on the keys of real files, held to the tensors and sizes that llama.cpp and gguf-dump printed of them."""

import math
from pathlib import Path
from types import SimpleNamespace

import pytest
from gguf import GGMLQuantizationType, GGUFValueType

from surgery.anatomy import survey
from surgery.loading import admit, llama_cpp
from surgery.model_file.header import Field, TensorInfo
from testkit import published

# Block 1 of Kimi-K2-Instruct-UD-IQ3_XXS, with each shape in the file's own order.
KIMI_BLOCK = """
    attn_k_b.weight 128,512,64 Q8_0            attn_kv_a_mqa.weight 7168,576 IQ4_XS     attn_kv_a_norm.weight 512 F32
    attn_norm.weight 7168 F32                  attn_output.weight 8192,7168 IQ4_XS      attn_q_a.weight 7168,1536 Q4_K
    attn_q_a_norm.weight 1536 F32              attn_q_b.weight 1536,12288 IQ4_XS        attn_v_b.weight 512,128,64 Q8_0
    ffn_down_exps.weight 2048,7168,384 IQ4_XS  ffn_down_shexp.weight 2048,7168 Q6_K     exp_probs_b.bias 384 F32
    ffn_gate_exps.weight 7168,2048,384 IQ3_S   ffn_gate_shexp.weight 7168,2048 IQ4_XS   ffn_gate_inp.weight 7168,384 F32
    ffn_up_exps.weight 7168,2048,384 IQ3_S     ffn_up_shexp.weight 7168,2048 IQ4_XS     ffn_norm.weight 7168 F32
"""
GLM_PREDICTION = {f"blk.46.nextn.{stem}.weight": (151_552, 4096) for stem in ("embed_tokens", "shared_head_head")}


def anatomy_of(plan, shapes=(), types=()):
    """Matrices are Q8_0, unless `types` says otherwise."""
    kinds = {int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32, bool: GGUFValueType.BOOL}
    fields = {
        plan.full_key(key): Field.string(value) if isinstance(value, str) else Field.number(kinds[type(value)], value)
        for key, value in plan.keys.items()
    }
    tensors = {}
    for name, shape in (plan.shapes() | dict(shapes)).items():
        is_exact = len(shape) == 1 or name.endswith((".bias", "ffn_gate_inp.weight"))
        kind = dict(types).get(name, "F32" if is_exact else "Q8_0")
        tensors[name] = TensorInfo.of(name, GGMLQuantizationType[kind], shape)
    return survey(
        SimpleNamespace(path=Path("real.gguf"), architecture=plan.architecture, fields=fields, tensors=tensors)
    )


@pytest.mark.parametrize(
    ("model", "tensors", "in_f32", "billions", "kv"),
    [
        (published.gpt_oss_20b, 459, 289, "20.91", (131_072, 2 * 3072)),  # half of its blocks took 3,072 MiB
        (published.deepseek_coder_v2_lite, 377, 108, "15.706", (512, 135)),
        (published.kimi_k2, 1096, None, None, None),
        (published.glm_45_air, 803, 331, "110.469", None),
        (published.smollm3_3b, None, None, "3.1", None),
        (published.devstral_small_2, 363, 81, "23.57", (256, 40)),
    ],
)
def test_the_keys_imply_the_published_counts(model, tensors, in_f32, billions, kv):
    anatomy = anatomy_of(model(), GLM_PREDICTION if model is published.glm_45_air else {})

    assert anatomy.doubt is None
    assert admit(anatomy).assumptions == ()
    assert llama_cpp.judge(anatomy).note.startswith("it has no vocabulary")  # which is left out, and judged last
    assert tensors in (None, len(anatomy.tensors))
    assert in_f32 in (None, sum(tensor.type.name == "F32" for tensor in anatomy.tensors.values()))
    weights = sum(math.prod(tensor.shape) for tensor in anatomy.tensors.values())
    assert billions is None or f"{weights / 1e9:.{len(billions.partition('.')[2])}f}" == billions
    assert kv is None or anatomy.kv_bytes(kv[0]) == kv[1] << 20


def test_a_block_of_latent_attention_has_the_published_tensors():
    words = KIMI_BLOCK.split()
    names = [f"blk.1.{name}" for name in words[::3]]
    shapes = {name: tuple(map(int, dims.split(",")))[::-1] for name, dims in zip(names, words[1::3], strict=True)}

    applied = admit(anatomy_of(published.kimi_k2(), shapes, dict(zip(names, words[2::3], strict=True)))).shapes

    assert {name: shape for name, shape in applied.items() if name.startswith("blk.1.")} == shapes
