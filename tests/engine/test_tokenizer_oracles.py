"""The tokenizer against llama.cpp, its published test vectors, and `tokenizers`."""

import re
import subprocess
from pathlib import Path

import pytest
from gguf import TokenType

from surgery.model_file import ModelFile
from testkit import llama_cpp
from tests.support.vocabularies import (
    ALL_PARTS,
    CONTROLS,
    USER_DEFINED,
    mixed_texts,
    tokenizer_of,
    write_vocabulary,
)

VECTORS = Path(__file__).parents[3] / "shared" / "data" / "vocab"
SPECIAL_PARTS = [*ALL_PARTS, *[*CONTROLS, *USER_DEFINED, "<thin"] * 3]


def assert_same_as_llama_cpp(path, texts, parse_special=False):
    tokenizer = tokenizer_of(path)
    for text in texts:
        expected = llama_cpp.tokenize(path, text, parse_special=parse_special)
        assert tokenizer.encode(text, parse_special=parse_special) == expected, repr(text)


def stop_ids_in_llama_cpp(path):
    command = [llama_cpp.program("llama-tokenize"), "-m", path, "-p", "a", "--ids"]
    log = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stderr
    return set(map(int, re.findall(r"EOG token += (\d+)", log)))


def long_texts(parts, count=8):
    """llama.cpp loads the file for each text, so many short ones go in one, kept apart by a user-defined token."""
    return ["", *("<think>".join(mixed_texts(40, parts, seed)) for seed in range(count))]


@pytest.mark.optional
@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "starcoder"])
def test_published_vectors(name):
    path = VECTORS / f"ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip(f"llama.cpp's vocabulary tests are not in {VECTORS}")
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    tokenizer = tokenizer_of(path)

    assert len(texts) > 40
    assert [tokenizer.encode(text, add_bos=False) for text in texts] == expected


@pytest.mark.parametrize("parse_special", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"kind": "gpt2", "add_bos_token": True},
        {"kind": "gpt2", "pre": "llama-bpe", "add_bos_token": False},
        {"kind": "gpt2", "add_eos_token": True},
        {"kind": "llama"},
        {"kind": "llama", "add_eos_token": True},
        {"kind": "llama", "add_space_prefix": False, "add_bos_token": False},
        {"kind": "llama", "bos_token_id": None, "eos_token_id": None},
        {"kind": "llama", "name": "Phi-3 Mini", "extra": [("<|endoftext|>", TokenType.CONTROL)]},
        {"kind": "gemma4"},
        {"kind": "gemma4", "model": "gpt2", "pre": "sarvam-moe"},
        {"kind": "gemma4", "add_bos_token": False},
    ],
    ids=str,
)
def test_every_algorithm_with_special_tokens(tmp_path, options, parse_special):
    path = write_vocabulary(tmp_path / "v.gguf", **options)
    assert_same_as_llama_cpp(path, long_texts(SPECIAL_PARTS), parse_special)


@pytest.mark.parametrize(
    "spellings",
    [
        ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|start_header_id|>"],
        ["<|endoftext|>", "<|fim_prefix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"],
        ["<eos>", "<turn|>", "<|turn>", "<|tool_response>"],
        ["<end_of_turn>", "<|end|>", "<｜end▁of▁sentence｜>", "<end_of_utterance>", "[EOS]", "[EOT]", "<EOT>"],
        ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>", "<|calls|>"],
    ],
    ids=lambda spellings: spellings[0],
)
def test_stop_tokens_are_those_of_llama_cpp(tmp_path, spellings):
    extra = [(spelling, TokenType.USER_DEFINED) for spelling in spellings]
    path = write_vocabulary(tmp_path / "v.gguf", extra=extra, eos_token_id=3, eot_token_id=40)

    assert tokenizer_of(path).stop_ids == stop_ids_in_llama_cpp(path)
    assert_same_as_llama_cpp(path, [" ".join(spellings)])


@pytest.mark.parametrize("ends", [["<|return|>", "<|call|>"], ["<|flush|>", "<|calls|>"]], ids=["gpt-oss", "solar"])
def test_a_reply_in_channels_goes_on_after_the_end_of_one(tmp_path, ends):
    path = write_vocabulary(tmp_path / "v.gguf", extra=[(end, TokenType.CONTROL) for end in [*ends, "<|end|>"]])
    tokenizer = tokenizer_of(path)

    assert tokenizer.stop_ids == stop_ids_in_llama_cpp(path)
    assert {tokenizer.decode([stop]) for stop in tokenizer.stop_ids} == {*ends, "</s>", "<|im_end|>"}
    assert len(tokenizer.encode("<|end|>")) > len(tokenizer.encode("<|end|>", parse_special=True)) == 1


@pytest.mark.parametrize("parse_special", [False, True])
def test_ollamas_gemma4_gives_the_ids_of_the_file_that_ollama_makes_of_it(tmp_path, parse_special):
    proper = write_vocabulary(tmp_path / "proper.gguf", "gemma4")
    types = ModelFile.open(proper).get("tokenizer.ggml.token_type")
    unmarked = [int(TokenType.NORMAL) if kind == TokenType.BYTE else kind for kind in types]
    keys = {"model": "llama", "pre": "gemma4", "add_bos_token": False, "token_type": unmarked}
    tokenizer = tokenizer_of(write_vocabulary(tmp_path / "ollama.gguf", "gemma4", **keys))

    for text in long_texts(SPECIAL_PARTS):
        expected = llama_cpp.tokenize(proper, text, parse_special=parse_special)
        assert tokenizer.encode(text, parse_special=parse_special) == expected
    assert tokenizer.decode(tokenizer.encode("a 🙂")) == "<s>a 🙂"


def test_real_smollm2(smollm2):
    texts = ["<|im_start|>".join(mixed_texts(200, [*SPECIAL_PARTS, "\x04"])), Path(__file__).read_text("utf-8")]
    assert_same_as_llama_cpp(smollm2("BF16"), texts)
    assert_same_as_llama_cpp(smollm2("BF16"), texts, parse_special=True)


def test_tekken_splits_by_unicode_case_as_the_models_do(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    path = write_vocabulary(tmp_path / "v.gguf", pre="tekken")
    tokens, merges = (ModelFile.open(path).get(f"tokenizer.ggml.{key}") for key in ("tokens", "merges"))
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    pattern = (
        rf"[^\r\n\p{{L}}\p{{N}}]?{upper}*{lower}+|[^\r\n\p{{L}}\p{{N}}]?{upper}+{lower}*"
        r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    ids = {token: index for index, token in enumerate(tokens)}
    peer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [tuple(m.split(" ")) for m in merges], ignore_merges=True))
    peer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer = tokenizer_of(path)

    for text in mixed_texts(400):
        assert tokenizer.encode(text, add_bos=False) == peer.encode(text).ids, repr(text)
