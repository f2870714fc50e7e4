"""What an import keeps beside the weights. The keys and their types are those of llama.cpp's converter."""

import json
import subprocess

import gguf
import pytest

from engine.tokenizer import Tokenizer
from surgery.model_file import ModelFile
from surgery.sources.locate import locate
from surgery.support.errors import SurgeryError
from testkit import llama_cpp
from testkit.checkpoints import added_token
from tests.support.safetensors_model import safetensors_model

ADDED = [added_token(316 + index, text) for index, text in enumerate(["<a>", "<b>", "<c>", "<d>"])]


@pytest.fixture
def imported(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("GGUF_SURGERY_CACHE", str(tmp_path / "cache"))

    def make(files=None, variant="llama", added=ADDED, **config):
        folder = safetensors_model(tmp_path / "m", tiny(variant), config=config, tokenizer={"added_tokens": added})
        for name, content in (files or {}).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return ModelFile.open(locate(folder))

    return make


def stops_in_llama_cpp(file):
    command = [llama_cpp.program("llama-tokenize"), "-m", file.path, "-p", "a"]
    log = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stderr
    return {int(line.split("=")[1].split()[0]) for line in log.splitlines() if "EOG token" in line and "=" in line}


@pytest.mark.parametrize(
    ("configured", "generation", "expected"),
    [
        ([318, 319], None, {318, 319}),
        (317, [318, 319], {317, 318, 319}),
        (None, [319, 10**6, 316], {316, 319}),
        ([318, 2], 319, {318, 319}),
    ],
)
def test_every_stop_token_stops_here_and_in_llama_cpp(imported, configured, generation, expected):
    file = imported({"generation_config.json": {"eos_token_id": generation}}, eos_token_id=configured)

    assert Tokenizer.of(file).stop_ids == stops_in_llama_cpp(file) == expected


def test_a_stop_token_for_which_llama_cpp_has_no_key_is_named(imported, capsys):
    assert Tokenizer.of(imported(eos_token_id=[316, 317, 318, 319])).stop_ids == {316, 317, 318, 319}
    assert "as stop strings: <d>" in capsys.readouterr().err


def test_a_stop_token_that_is_known_by_its_spelling_takes_no_key(imported):
    file = imported(added=[ADDED[0], added_token(317, "<|im_end|>"), *ADDED[2:]], eos_token_id=[316, 317, 318, 319])

    assert stops_in_llama_cpp(file) == {316, 317, 318, 319}


def test_the_settings_for_generation_are_carried_over(imported):
    generation = {"temperature": 1, "top_k": 20, "repetition_penalty": 1.5, "top_p": None, "suppress_tokens": [7]}
    file = imported({"generation_config.json": generation})
    expected = {"temp": 1.0, "top_k": 20, "penalty_repeat": 1.5, "top_p": None}
    fields = gguf.GGUFReader(file.path).fields

    assert {key: file.get(f"general.sampling.{key}") for key in expected} == expected
    assert [fields[f"general.sampling.{key}"].types[0].name for key in ("temp", "top_k")] == ["FLOAT32", "INT32"]
    assert Tokenizer.of(file).suppressed_ids == (7,)


def test_a_damaged_generation_config_is_named_and_passed_over(imported, capsys):
    assert imported({"generation_config.json": "{"}, eos_token_id=318).get("tokenizer.ggml.eos_token_id") == 318
    assert "generation_config.json is not valid JSON" in capsys.readouterr().err


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": "{{ a }}", "additional_chat_templates/tool_use.jinja": "{{ b }}"},
        *(
            {
                name: {
                    "chat_template": [
                        {"name": "tool_use", "template": "{{ b }}"},
                        {"name": "default", "template": "{{ a }}"},
                    ]
                }
            }
            for name in ("tokenizer_config.json", "chat_template.json")
        ),
    ],
)
def test_the_template_for_tools_is_kept(imported, files):
    file = imported(files)

    assert [file.get(f"tokenizer.chat_template{end}") for end in ("", ".tool_use", "s")] == [
        "{{ a }}",
        "{{ b }}",
        ["tool_use"],
    ]


def test_added_tokens_are_those_of_the_converter(imported):
    settings = {"added_tokens_decoder": {"318": {"content": "<late>", "special": True}}, "sep_token": "<late>"}
    added = [added_token(316, "<|fim|>", special=False), added_token(317, "<think>", special=False)]
    file = imported({"tokenizer_config.json": settings | {"clean_up_tokenization_spaces": False}}, added=added)

    assert file.get("tokenizer.ggml.tokens")[316:] == ["<|fim|>", "<think>", "<late>", "[PAD319]"]
    assert file.get("tokenizer.ggml.token_type")[316:] == [3, 4, 3, 5]
    assert (file.get("tokenizer.ggml.seperator_token_id"), file.get("tokenizer.ggml.clean_spaces")) == (318, False)


@pytest.mark.parametrize(
    ("variant", "config"),
    [("qwen3", {"layer_types": ["full_attention"] * 28}), ("smollm3", {"no_rope_layers": [1, 1, 1, 0] * 7})],
)
def test_a_pruned_models_stale_list_is_named_and_does_no_harm(imported, capsys, variant, config):
    stale = imported(variant=variant, **config)

    assert f"28 entries in {next(iter(config))}" in capsys.readouterr().err
    assert stale.sha256() == imported(variant=variant).sha256()


def test_a_stale_list_that_leaves_a_block_in_doubt_is_refused_by_name(imported):
    with pytest.raises(SurgeryError, match=r"for block 5.* 6 entries in layer_types but 4 in num_hidden_layers"):
        imported(layer_types=["full_attention"] * 5 + ["sliding_attention"])
