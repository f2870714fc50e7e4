"""The loader against what people have published of real files' headers, in llama.cpp's logs and `gguf-dump`.

A listing gives a tensor's type and its shape in GGUF's order. The tensors that none lists are made from the keys, and
the file's published count of tensors then checks them. A key that an excerpt leaves out has its usual value.
"""

import pytest

from surgery.anatomy import Anatomy
from surgery.loading import admit, llama_cpp
from surgery.model_file import ModelFile
from testkit.blueprint import Blueprint
from testkit.sparse import sparse_model


def ssm(inner, heads, groups):
    sizes = {"conv_kernel": 4, "state_size": 128, "inner_size": inner, "time_step_rank": heads, "group_count": groups}
    return {f"ssm.{name}": size for name, size in sizes.items()}


def model(blocks, width, hidden, heads, kv_heads, head=None, eps=1e-5):
    keys = {"block_count": blocks, "context_length": 262_144, "embedding_length": width, "feed_forward_length": hidden}
    keys |= {"attention.head_count": heads, "attention.head_count_kv": kv_heads}
    keys |= {"attention.key_length": head, "attention.value_length": head, "attention.layer_norm_rms_epsilon": eps}
    return {key: value for key, value in keys.items() if value}


def experts(count, used, shared, width=None):
    keys = {"expert_count": count, "expert_used_count": used, "expert_shared_feed_forward_length": shared}
    return keys | ({"expert_feed_forward_length": width} if width else {})


def by_block(value, blocks, count):
    return [value * (block in blocks) for block in range(count)]


QWEN = {"full_attention_interval": 4, "rope.dimension_count": 64, "rope.freq_base": 1e7}
QWEN35 = QWEN | {"rope.dimension_sections": [11, 11, 10, 0]}
NANO_MLPS = (1, 3, 5, 8, 10, 13, 15, 18, 20, 22, 25, 27, 29, 33, 37, 39, 41)
NANO_4B = model(42, 3136, by_block(12544, NANO_MLPS, 42), 40, by_block(8, (12, 17, 24, 32), 42), 128)
NANO_4B |= ssm(7680, 96, 8) | {"rope.dimension_count": 78, "vocab_size": 131_072}
NANO_30B = model(8, 2688, by_block(1856, (1, 3, 6), 8), 32, by_block(2, (5,), 8), 128) | ssm(4096, 64, 8)
NANO_30B |= experts(128, 6, 3712, 1856) | {"expert_group_count": 1, "expert_group_used_count": 1}
NANO_30B |= {"expert_shared_count": 1, "expert_weights_norm": True, "expert_weights_scale": 2.5}
NANO_30B |= {"rope.freq_base": 1e4, "rope.dimension_count": 84, "rope.scaling.finetuned": False}
NANO_30B |= {"attention.layer_norm_epsilon": 1e-5}
GRANITE = model(40, 1536, 512, 12, by_block(4, (5, 15, 25, 35), 40)) | ssm(3072, 48, 1) | experts(64, 6, 1024)
GRANITE |= {"rope.scaling.finetuned": False, "rope.freq_base": 1e4}
LFM2 = model(16, 2048, 8192, 32, by_block(8, (2, 5, 8, 10, 12, 14), 16))
LFM2 |= {"shortconv.l_cache": 3, "rope.freq_base": 1e6, "vocab_size": 65536}

# The architecture, its keys, whether the embedding is tied, the count of tensors if it is known, and a listing.
PUBLISHED = {
    "Qwen3.5-2B Q4_0": (
        *("qwen35", model(24, 2048, 6144, 8, 2, 256, 1e-6) | ssm(2048, 16, 16) | QWEN35, True, 320),
        "0.ssm_alpha.weight Q8_0 2048 16; 0.ssm_out.weight Q5_K 2048 2048; 0.ffn_down.weight Q4_1 6144 2048",
    ),
    "Qwen 27B with its prediction head": (
        "qwen35",
        model(65, 5120, 17408, 24, 4, 256, 1e-6) | ssm(6144, 48, 16) | QWEN35 | {"nextn_predict_layers": 1},
        *(False, None),
        """0.attn_qkv.weight Q6_K 5120 10240; 0.ffn_down.weight Q6_K 17408 5120; 0.ffn_gate.weight Q4_K 5120 17408;
        0.ssm_a F32 48; 0.ssm_alpha.weight F32 5120 48; 0.ssm_beta.weight F32 5120 48; 0.ssm_conv1d.weight F32 4 10240;
        0.ssm_dt.bias F32 48; 0.ssm_norm.weight F32 128; 0.ssm_out.weight Q5_K 6144 5120""",
    ),
    "MiniCPM-V 4.7 35B-A3B Q8_0": (
        "qwen35moe",
        model(40, 2048, None, 16, 2, 256, 1e-6) | ssm(4096, 32, 16) | QWEN35 | experts(256, 8, 512, 512),
        *(False, None),
        """0.attn_qkv.weight Q8_0 2048 8192; 0.attn_gate.weight Q8_0 2048 4096; 0.ssm_beta.weight Q8_0 2048 32;
        0.ssm_conv1d.weight F32 4 8192; 0.ssm_out.weight Q8_0 4096 2048; 3.attn_q.weight Q8_0 2048 8192;
        3.attn_k.weight Q8_0 2048 512; 3.attn_q_norm.weight F32 256; 3.attn_output.weight Q8_0 4096 2048;
        0.ffn_gate_inp.weight F32 2048 256; 0.ffn_up_exps.weight Q8_0 2048 512 256;
        0.ffn_gate_inp_shexp.weight F32 2048; 0.ffn_down_shexp.weight Q8_0 512 2048""",
    ),
    "Qwen3-Next-80B-A3B UD-TQ1_0": (
        "qwen3next",
        model(48, 2048, 5120, 16, 2, 256, 1e-6) | ssm(4096, 32, 16) | QWEN | experts(512, 10, 512, 512),
        *(False, 807),
        """0.ffn_down_exps.weight IQ1_S 512 2048 512; 0.ffn_gate_inp.weight F32 2048 512;
        0.ffn_gate_inp_shexp.weight BF16 2048; 0.ffn_up_shexp.weight IQ4_NL 2048 512; 0.ssm_a F32 32;
        0.post_attention_norm.weight F32 2048; 0.ssm_ba.weight IQ1_S 2048 64; 0.ssm_conv1d.weight F32 4 8192;
        0.ssm_in.weight IQ1_S 2048 12288; 0.ssm_norm.weight F32 128; 0.ssm_out.weight IQ1_S 4096 2048""",
    ),
    "Nemotron 3 Nano 4B": ("nemotron_h", NANO_4B, False, 263, ""),
    "the first blocks of Nemotron 3 Nano 30B-A3B": ("nemotron_h_moe", NANO_30B, False, None, ""),
    "granite-4.0-h-tiny Q4_0": (
        *("granitehybrid", GRANITE, True, 666),
        """0.ffn_down_exps.weight Q4_1 512 1536 64; 0.ffn_down_shexp.weight Q6_K 1024 1536; 0.ssm_a F32 1 48;
        0.ffn_gate_inp.weight F32 1536 64; 0.ssm_conv1d.bias F32 3328; 0.ssm_conv1d.weight F32 4 3328; 0.ssm_d F32 1 48;
        0.ssm_dt.bias F32 48; 0.ssm_in.weight Q4_0 1536 6448; 0.ssm_norm.weight F32 3072;
        0.ssm_out.weight Q4_0 3072 1536""",
    ),
    "LFM2 1.2B": ("lfm2", LFM2, True, 148, "0.shortconv.in_proj.weight Q4_0 2048 6144"),
}


def published(folder, name):
    architecture, keys, tied, _, listing = PUBLISHED[name]
    plan = Blueprint(architecture, keys, 320, tied, optional=("ssm_in",) if "ssm_in" in listing else ())
    lines = (line.split() for line in listing.split(";") if line)
    listed = {f"blk.{tensor}": (kind, tuple(map(int, reversed(sizes)))) for tensor, kind, *sizes in lines}
    return Anatomy.of(ModelFile.open(sparse_model(folder / "model.gguf", plan, "Q8_0", listed=listed)))


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_header_is_admitted_with_nothing_assumed(tmp_path, name):
    anatomy, count = published(tmp_path, name), PUBLISHED[name][3]

    admitted = admit(anatomy)

    assert not admitted.assumptions
    assert llama_cpp.judge(anatomy) == ("yes", "")
    assert count in (None, len(admitted.shapes))


@pytest.mark.parametrize(("name", "kv", "state"), [("Nemotron 3 Nano 4B", 64, 81.09), ("LFM2 1.2B", 48, 0.16)])
def test_the_cache_and_the_state_have_their_published_mebibytes(tmp_path, name, kv, state):
    anatomy = published(tmp_path, name)

    assert (anatomy.kv_bytes(4096) / 2**20, round(anatomy.state_bytes / 2**20, 2), anatomy.absent) == (kv, state, ())
