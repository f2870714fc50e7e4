"""Every family's checkpoints, held to `transformers` and to what llama.cpp's converter made of the same files."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFValueType

from engine.devices import open_backend
from engine.generation.model import Model
from engine.network import UNCUT, Network
from surgery.anatomy import Anatomy, survey
from surgery.anatomy.families import FAMILIES
from surgery.loading import admit
from surgery.model_file.header import Field
from surgery.model_file.transformed import Transformed
from surgery.provenance.runtimes import oldest_llama_cpp
from surgery.sources.importer.readers import read_config, text_config
from surgery.sources.locate import locate, open_model
from surgery.support.errors import SurgeryError
from testkit import llama_cpp
from testkit.checkpoints import CONFIGS, QUANTISED, TOWERS, edit, quantised_checkpoint, random_checkpoint
from testkit.converter import tensor_hashes, write_checkpoint
from tests.support.tiny import TOKENS, tolerance

CONVERTED = json.loads(Path(__file__).with_name("converted.json").read_bytes())
# Where the converter's file is not the model that `transformers` runs, and so the importer does not follow it.
OTHER_CONSTANTS = {"mistral4": {"temperature"}}
OTHER_TENSORS = {"granitehybrid-bamba": {"attn_q", "attn_k"}}  # it pairs rows across all of a head, not RoPE's half


@pytest.fixture(autouse=True)
def oracles(tmp_path, monkeypatch):
    pytest.importorskip("torch"), pytest.importorskip("transformers")
    monkeypatch.setattr("surgery.sources.importer.cached.cache_dir", lambda: tmp_path / "cache")


def test_every_family_and_every_model_type_has_a_case():
    model_types = {model_type for family in FAMILIES.values() for model_type in family.checkpoints}

    assert {made["architecture"] for made in CONVERTED.values()} == set(FAMILIES)
    assert {model_type for model_type, _ in CONFIGS.values()} | {"nemotron-nas"} == model_types


@pytest.mark.parametrize("name", CONFIGS)
def test_a_checkpoint_and_its_import_give_the_logits_of_transformers(tmp_path, capsys, name):
    expected = random_checkpoint(name, tmp_path, "float32", TOKENS)
    network = Network(open_model(tmp_path), open_backend("cpu"))
    theirs = llama_cpp.logits(locate(tmp_path), TOKENS, build=llama_cpp.BUILDS[0])

    assert network.assumptions == ()
    assert oldest_llama_cpp(network.anatomy) == llama_cpp.BUILDS[0]
    assert ("--mmproj" in capsys.readouterr().err) == (name in TOWERS)
    np.testing.assert_allclose(Model(network, UNCUT).logits(TOKENS), expected, rtol=0, atol=2e-4)
    np.testing.assert_allclose(theirs, expected, rtol=0, atol=tolerance(name))


def meaning(anatomy):
    """All that the engine takes from the keys."""
    blocks = [replace(block, mlp_width=0) if block.has_experts else block for block in anatomy.blocks]
    counts = anatomy.experts, anatomy.experts_used, anatomy.expert_groups, anatomy.expert_groups_used
    return asdict(admit(anatomy).constants) | {"blocks": blocks, "counts": counts}


def field_of(value):
    if isinstance(value, str):
        return Field.string(value)
    if isinstance(value, list):
        return Field.array(GGUFValueType.get_type(value[0]), value)
    return Field.number(GGUFValueType.get_type(value), value)


@pytest.mark.parametrize("name", [*CONFIGS, *QUANTISED])
def test_an_import_has_the_tensors_of_the_converter_and_keys_that_mean_the_same(tmp_path, name):
    file, theirs = open_model(write_checkpoint(name, tmp_path)), CONVERTED[name]
    converted, prefix = Transformed(file, {}), f"{file.architecture}."
    converted.fields = {key: field for key, field in file.fields.items() if key.startswith(("general.", "tokenizer."))}
    converted.fields |= {
        key if "xielu" in key else prefix + key: field_of(value) for key, value in theirs["keys"].items()
    }
    ours, meant, hashes = meaning(Anatomy.of(file)), meaning(survey(converted)), tensor_hashes(file)

    assert (file.architecture, hashes.keys()) == (theirs["architecture"], theirs["tensors"].keys())
    assert {stem for stem in hashes if hashes[stem] != theirs["tensors"][stem]} == OTHER_TENSORS.get(name, set())
    assert {key: (ours[key], meant[key]) for key in ours if ours[key] != meant[key]}.keys() == OTHER_CONSTANTS.get(
        name, set()
    )


@pytest.mark.parametrize("name", QUANTISED)
def test_quantised_weights_decode_as_in_transformers(tmp_path, name):
    quantised_checkpoint(name, tmp_path / "quantised")
    quantised_checkpoint(name, tmp_path / "decoded", decoded=True)
    quantised, decoded = open_model(tmp_path / "quantised"), open_model(tmp_path / "decoded")

    assert {tensor.type.name for tensor in quantised.tensors.values()} - {"F32", "BF16"} == {"MXFP4"} & {name.upper()}
    for tensor in decoded.tensors:
        np.testing.assert_array_equal(quantised.values(tensor), decoded.values(tensor), err_msg=tensor)


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "deci"])
def test_a_setting_that_is_left_out_is_refused_or_takes_the_default_of_transformers(tmp_path, name):
    from transformers import AutoConfig

    def read(config):
        reader = read_config(config)
        return reader.keys, reader.optional, {name: list(values) for name, values in reader.constants.items()}

    random_checkpoint(name, tmp_path, "bfloat16")
    config = text_config(json.loads((tmp_path / "config.json").read_bytes()))
    for setting in config.keys() - {"model_type"}:
        shorter = {key: value for key, value in config.items() if key != setting}
        try:
            filled = json.loads(AutoConfig.for_model(**json.loads(json.dumps(shorter))).to_json_string(False))
            ours, theirs = read(shorter), read(filled)
        except Exception:  # one of the two refuses it
            continue
        assert ours == theirs, setting


def add(tensors):
    def change(config, stored):
        stored |= {name: stored[like].clone() for name, like in tensors.items()}

    return change


@pytest.mark.parametrize(
    ("name", "unused"),
    [
        ("deepseek2", {"model.layers.2.eh_proj.weight": "lm_head.weight"}),
        ("qwen3next", {"mtp.fc.weight": "lm_head.weight"}),
        ("gemma4-e", {"model.language_model.layers.3.self_attn.k_norm.weight": "model.language_model.norm.weight"}),
    ],
)
def test_prediction_heads_and_the_unread_keys_of_shared_blocks_are_left_out(tmp_path, name, unused):
    before = open_model(write_checkpoint(name, tmp_path)).sha256()
    edit(tmp_path, add(unused))

    assert open_model(tmp_path).sha256() == before


def without(name):
    return lambda config, tensors: tensors.pop(name)


def setting(**values):
    return lambda config, tensors: config.update(values)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (
            "qwen3moe",
            without("model.layers.1.mlp.experts.1.up_proj.weight"),
            r"lack layers\.1\.mlp\.experts\.1\.up_proj",
        ),
        ("qwen3moe", without("model.layers.1.mlp.experts.3.up_proj.weight"), r"shape \(3, 48, 64\)"),
        ("qwen3moe", setting(norm_topk_prob=False), "norm_topk_prob"),
        ("qwen3moe", setting(mlp_only_layers=[0]), "mlp_only_layers"),
        ("qwen3next", setting(linear_num_key_heads=3), "equal heads and groups"),
        ("deepseek2-lite", setting(topk_method="group_limited_greedy"), "topk_method"),
        ("deepseek2", setting(rope_interleave=False), "rope_interleave"),
        ("gemma4", setting(use_bidirectional_attention="all"), "use_bidirectional_attention"),
        ("gpt-oss", setting(swiglu_limit=5), "swiglu_limit"),
        ("lfm2moe", setting(routed_scaling_factor=2), "routed_scaling_factor"),
        ("granitehybrid", setting(time_step_limit=[0, 1]), "time_step_limit"),
        ("nemotron_h", setting(hybrid_override_pattern="M-E*"), "either MLPs or experts"),
        ("apertus", without("model.layers.1.mlp.act_fn.beta"), r"lack layers\.1\.mlp\.act_fn\.beta"),
        ("fp8-blocks", without("model.layers.0.mlp.up_proj.weight_scale_inv"), "has no scale"),
        ("fp8-blocks", setting(quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]}), "not tile"),
        ("mxfp4", without("model.layers.0.mlp.experts.down_proj_scales"), "down_proj_blocks has no place"),
    ],
)
def test_what_would_be_another_model_is_refused_by_name(tmp_path, name, change, cause):
    edit(write_checkpoint(name, tmp_path), change)

    with pytest.raises(SurgeryError, match=cause):
        open_model(tmp_path)
