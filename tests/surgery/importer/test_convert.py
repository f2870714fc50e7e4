import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf
import ml_dtypes
import numpy as np
import pytest

from surgery.sources.importer import source
from surgery.sources.importer.checkpoint import Checkpoint
from surgery.sources.locate import locate
from surgery.support.errors import SurgeryError
from testkit import llama_cpp
from tests.support.safetensors_model import CONFIGS, safetensors_model
from tests.support.tiny import TOKENS, tolerance

LLAMA3 = {
    **{"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64},
    **{"low_freq_factor": 1.0, "high_freq_factor": 4.0},
}
UP = "model.layers.1.mlp.up_proj.weight"
QUERY, METAS_QUERY = "model.layers.1.self_attn.q_proj.weight", "model.layers.1.attention.wq.weight"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GGUF_SURGERY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def published(tiny, tmp_path):
    return lambda variant="llama", **options: safetensors_model(tmp_path / "My-Model", tiny(variant), **options)


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("variant", CONFIGS)
def test_the_import_computes_what_the_original_gguf_does(tiny, published, variant):
    imported = locate(published(variant, shards=2))

    assert imported.name == "My-Model.gguf"
    np.testing.assert_array_equal(llama_cpp.logits(imported, TOKENS), llama_cpp.logits(tiny(variant), TOKENS))


@pytest.mark.parametrize(
    ("variant", "config"),
    [
        *((variant, {}) for variant in CONFIGS),
        ("llama", {"rope_scaling": LLAMA3}),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2.0}}),
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"rope_theta": None, "rms_norm_eps": None}),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}}),
    ],
)
def test_the_import_computes_what_transformers_does(published, variant, config):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    folder = published(variant, config=config)
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([TOKENS])).logits[0]

    np.testing.assert_allclose(llama_cpp.logits(locate(folder), TOKENS), expected, rtol=0, atol=tolerance(variant))


def test_llama_3_scaling_becomes_divisors(published):
    divisors = tensors_of(locate(published(config={"rope_scaling": LLAMA3})))["rope_freqs.weight"].data

    from_transformers = [1, 1.165716, 5.358083, 8, 8, 8, 8, 8]
    np.testing.assert_allclose(divisors, from_transformers, rtol=1e-6)


@pytest.mark.parametrize(("dtype", "name"), [(np.float32, "F32"), (np.float16, "F16"), (ml_dtypes.bfloat16, "BF16")])
@pytest.mark.parametrize("variant", ["llama-biases", "gpt2"])
def test_every_value_keeps_its_precision(tiny, published, variant, dtype, name):
    imported, original = tensors_of(locate(published(variant, dtype=dtype))), tensors_of(tiny(variant))

    assert imported.keys() == original.keys()
    assert imported["blk.0.ffn_up.weight"].tensor_type.name == name
    assert imported["blk.0.ffn_norm.weight"].tensor_type.name == "F32"
    for key, tensor in imported.items():
        expected = original[key].data.astype(dtype).astype(np.float32)
        np.testing.assert_array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), expected)


def test_saved_buffers_and_a_second_copy_of_a_tied_matrix_are_left_out(tiny, published):
    original = tensors_of(tiny("gpt2"))
    extra = {"lm_head.weight": original["token_embd.weight"].data, "h.0.attn.bias": np.ones((1, 1, 4, 4), bool)}

    assert tensors_of(locate(published("gpt2", tensors=extra))).keys() == original.keys()


@pytest.mark.parametrize(
    ("variant", "options", "cause"),
    [
        ("smollm3", {"config": {"no_rope_layers": [1] * 9}}, "no_rope_layers"),
        ("llama", {"config": {"model_type": "mamba"}}, "model_type is mamba"),
        ("llama", {"config": {"hidden_act": "gelu"}}, 'hidden_act to "gelu"'),
        ("llama", {"config": {"rope_scaling": {"type": "dynamic", "factor": 2}}}, '"dynamic"'),
        ("llama", {"config": {"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 16}}}, "beta_fast"),
        ("llama", {"config": {"rope_scaling": "linear"}}, "rope_scaling"),
        ("llama", {"config": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"config": {"quantization_config": {"quant_method": "awq"}}}, "quantization_config"),
        ("llama", {"config": {"auto_map": {"AutoModel": "custom.Model"}}}, "auto_map"),
        ("llama", {"config": {"num_hidden_layers": 10**9}}, "num_hidden_layers from 1 to 512"),
        ("llama", {"config": {"hidden_size": "64"}}, "hidden_size"),
        ("llama", {"config": {"vocab_size": 10**9}}, "limit"),
        ("llama", {"config": {"vocab_size": 300}}, "ids up to 319"),
        ("llama", {"config": {"num_hidden_layers": 3}}, r"model\.layers\.3\..* has no place"),
        ("llama", {"config": {"intermediate_size": 128}}, r"shape \(192, 64\); its config implies \(128, 64\)"),
        ("llama", {"tensors": {UP: None}}, r"lack layers\.1\.mlp\.up_proj"),
        ("llama", {"tensors": {"lm_head.weight": None}}, "lack lm_head"),
        ("llama", {"tensors": {UP: np.zeros((192, 64), np.int8)}}, "is I8"),
        ("llama", {"tensors": {QUERY: None, METAS_QUERY: np.zeros((64, 64), np.float32)}}, "wq.weight has no place"),
        ("llama", {"tensors": {METAS_QUERY: np.zeros((64, 64), np.float32)}}, "has no place"),
        ("llama", {"config": {"rope_theta": 0.5}}, "freq_base is 0.5"),
        ("llama-biases", {"config": {"mlp_bias": False}}, "bias has no place"),
        ("qwen2", {"config": {"use_sliding_window": True}}, "use_sliding_window"),
        ("qwen2", {"config": {"rope_scaling": LLAMA3}}, "llama3"),
        ("gpt2", {"config": {"scale_attn_by_inverse_layer_idx": True}}, "inverse_layer_idx"),
        ("gpt2", {"config": {"activation_function": "gelu"}}, "activation_function"),
    ],
)
def test_what_cannot_be_carried_over_is_refused_by_name(published, cache, variant, options, cause):
    with pytest.raises(SurgeryError, match=f"cannot import .*My-Model: .*{cause}"):
        locate(published(variant, **options))

    assert not list(cache.rglob("*.gguf*"))


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model-2-of-2.safetensors", source.WEIGHT_INDEX])
def test_a_truncated_or_missing_file_is_named(published, file):
    folder = published(shards=2)
    (folder / file).write_bytes((folder / file).read_bytes()[:-10])
    with pytest.raises(SurgeryError, match=f"its {file} is"):
        locate(folder)

    (folder / file).unlink()
    with pytest.raises(SurgeryError, match="no GGUF model" if file == source.WEIGHT_INDEX else file):
        locate(folder)


def test_an_index_cannot_name_a_file_outside_its_folder(published):
    folder = published(shards=2)
    (folder / source.WEIGHT_INDEX).write_text(json.dumps({"weight_map": {UP: "../My-Model/model-1-of-2.safetensors"}}))

    with pytest.raises(SurgeryError, match="which is missing"):
        locate(folder)


def test_an_unknown_family_is_refused_with_the_converters_command(published):
    folder = published(config={"model_type": "mamba"})

    with pytest.raises(SurgeryError) as refusal:
        locate(folder)
    assert f"`python convert_hf_to_gguf.py --outtype bf16 --outfile My-Model.gguf {folder}`" in str(refusal.value)


def test_a_model_is_converted_once_however_many_ask_and_again_when_it_changes(published, capsys):
    folder = published()
    with ThreadPoolExecutor(4) as pool:
        (first,) = set(pool.map(locate, [folder] * 4))

    assert capsys.readouterr().err.count("Converting") == 1
    assert locate(published(config={"rope_theta": 12345})) != first


def test_a_failed_conversion_leaves_nothing_and_the_next_one_works(published, cache, monkeypatch):
    def disk_full(*_):
        raise OSError(28, "No space left on device")

    folder = published()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Checkpoint, "run_at", disk_full)
        locate(folder)

    assert not list(cache.rglob("*.gguf*"))
    assert len(tensors_of(locate(folder))) == 39


def test_converting_needs_no_torch_and_a_cached_model_no_converter(published):
    script = "import sys; from surgery.sources.locate import locate; locate(sys.argv[1]); print(*sys.modules)"
    command = [sys.executable, "-c", script, published(dtype=ml_dtypes.bfloat16)]
    first, second = (set(subprocess.check_output(command, text=True).split()) for _ in range(2))

    assert "ml_dtypes" in first
    assert not first & {"torch", "transformers", "numba"}
    assert not second & {"ml_dtypes", "huggingface_hub"}
