"""Where a file leaves the ids open, and where a reference's vocabulary differs."""

import numpy as np
import pytest
from gguf import TokenType

import engine
from engine.tokenizer.comparison import compare_vocabularies
from surgery.model_file import ModelFile
from surgery.support.errors import SurgeryError
from tests.support.vocabularies import follow_advice, mixed_texts, tokenizer_of, write_vocabulary

TEXT = "".join(mixed_texts(40))
STATED = {"add_bos_token": True, "add_space_prefix": True}
GEMMA3 = {"general.architecture": "gemma3"}


@pytest.fixture
def make(tmp_path):
    return lambda name="v", **keys: tokenizer_of(write_vocabulary(tmp_path / f"{name}.gguf", **STATED | keys))


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma4"])
def test_a_file_that_says_everything_needs_no_assumption(make, kind):
    assert make(kind=kind).assumptions == ()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"pre": None}, "names no pre-tokenizer"),
        ({"pre": "default"}, "names no pre-tokenizer"),
        ({"add_bos_token": None}, "no text starts with BOS"),
        ({"add_bos_token": None, "pre": "llama-bpe"}, "so text starts with BOS"),
        ({"add_eos_token": True}, "asks for EOS"),
        ({"token_type": None}, "token_type"),
        ({"normalizer.nfc": True}, "not applied"),
        ({"kind": "llama", "scores": None}, "scores"),
        ({"kind": "llama", "bos_token_id": 10**6}, "token 1 is taken for BOS"),
        ({"kind": "llama", "add_space_prefix": None}, "so text gets a leading space"),
        ({"kind": "llama", "add_space_prefix": None, "header": GEMMA3}, "no text gets a leading space"),
        ({"kind": "llama", "header": {"general.architecture": "phi3"}}, "not called Phi-3"),
        ({"kind": "gemma4", "add_bos_token": False}, "Gemma 4 needs one"),
        ({"kind": "gemma4", "model": "llama", "header": {"general.architecture": "gemma4"}}, "it is Gemma 4's"),
    ],
    ids=str,
)
def test_each_assumption_is_one_sentence(make, keys, words):
    (sentence,) = make(**keys).assumptions
    assert sentence.startswith("v.gguf ")
    assert words in sentence


def test_ollamas_gemma3_gets_no_leading_space(make):
    ollama = make(kind="llama", add_space_prefix=None, header=GEMMA3).encode(TEXT)
    assert (
        ollama == make("b", kind="llama", add_space_prefix=False).encode(TEXT) != make("c", kind="llama").encode(TEXT)
    )


def test_llama3_is_known_by_its_tokens_when_it_names_no_pre_tokenizer(make):
    tokens = make("small").vocabulary.tokens
    tokens = tokens + [f"<{index}>" for index in range(len(tokens), 128_010)]
    tokens[128_000], tokens[128_006], tokens[128_009] = "<|begin_of_text|>", "<|start_header_id|>", "<|eot_id|>"
    keys = {"tokens": tokens, "token_type": [1] * len(tokens), "scores": None, "bos_token_id": 128_000}
    ollama = make(pre="default", add_bos_token=False, **keys)
    text = TEXT.replace("<", "")

    assert ollama.encode(text) == make("b", pre="llama-bpe").encode(text, add_bos=False)
    assert ["'llama-bpe' is used" in ollama.assumptions[0], "gets none" in ollama.assumptions[1]] == [True, True]


@pytest.mark.parametrize(("architecture", "warnings"), [("llama", 1), ("smollm3", 0)])
def test_only_llama3_itself_is_said_to_need_its_bos(make, architecture, warnings):
    tokens = make("small").vocabulary.tokens
    tokens[1] = "<|begin_of_text|>"
    tokenizer = make(tokens=tokens, bos_token_id=1, add_bos_token=False, header={"general.architecture": architecture})

    assert (tokenizer.adds_bos, len(tokenizer.assumptions)) == (False, warnings)


def test_the_advice_on_a_missing_pre_tokenizer_works(make, tmp_path):
    (sentence,) = make(pre=None).assumptions
    mended = tokenizer_of(follow_advice(sentence, tmp_path / "v.gguf", tmp_path, NAME="smollm"))

    assert (mended.assumptions, mended.encode(TEXT)) == ((), make("b", pre="smollm").encode(TEXT))


def test_ollamas_list_of_end_tokens_stops_generation(make):
    assert make(eos_token_ids=[2, 40, 10**6]).stop_ids == make("b").stop_ids | {40}


def test_tokens_that_the_model_has_no_row_for_are_dropped(tiny):
    file = ModelFile.open(tiny())
    tokens, types = (file.get(f"tokenizer.ggml.{key}") for key in ("tokens", "token_type"))
    longer = {"tokenizer.ggml.tokens": [*tokens, "<image>"], "tokenizer.ggml.token_type": [*types, 4]}
    tokenizer = tokenizer_of(tiny(keys=longer))

    assert (len(tokenizer), tokenizer.encode("<image>")) == (len(tokens), tokenizer_of(tiny()).encode("<image>"))


def test_a_prompt_is_continued_without_the_eos_that_the_file_asks_for(tiny):
    plain, ending = (engine.load(tiny(keys=keys), "cpu") for keys in ({}, {"tokenizer.ggml.add_eos_token": True}))
    ids = ending.tokenize("the cat")

    assert ids == [*plain.tokenize("the cat"), plain.tokenizer.eos_id]
    assert list(ending.generate(ids, 8)) == list(plain.generate(ids[:-1], 8)) != list(plain.generate(ids, 8))


def ending_in(*spellings, kind=TokenType.NORMAL):
    return [(spelling, kind) for spelling in spellings]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ending_in("xq"), ending_in("zq")),
        (
            ending_in(*(f"[PAD{index}]" for index in range(300)), kind=TokenType.USER_DEFINED),
            ending_in(*(f"[PAD{index + 100}]" for index in range(300)), kind=TokenType.UNUSED),
        ),
    ],
    ids=["one word", "padding"],
)
def test_tokens_that_the_text_does_not_use_may_be_spelt_otherwise(make, ours, theirs):
    first, second = make(extra=ours), make("b", extra=theirs)
    used = np.array(first.encode(TEXT))
    (sentence,) = compare_vocabularies(first, second, used, TEXT)

    assert f"spell {len(ours)} of their tokens differently" in sentence
    with pytest.raises(SurgeryError, match=r"different vocabularies .* the text uses it"):
        compare_vocabularies(first, second, np.append(used, len(first) - 1), TEXT)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (["xq"], ["xq", "zq"]),
        (["xq", "zq"], ["zq", "xq"]),
        ([f"xq{index}" for index in range(50)], [f"zq{index}" for index in range(50)]),
    ],
    ids=["longer", "reordered", "many"],
)
def test_another_vocabulary_is_refused(make, ours, theirs):
    with pytest.raises(SurgeryError, match="different vocabularies"):
        compare_vocabularies(make(extra=ending_in(*ours)), make("b", extra=ending_in(*theirs)), np.array([9]), "")


def test_a_reference_that_would_tokenise_otherwise_is_pointed_out(make):
    assert compare_vocabularies(make(), make("b"), np.array([9]), TEXT) == []
    for keys in ({"pre": "qwen2"}, {"add_bos_token": False}):
        (sentence,) = compare_vocabularies(make("a"), make(str(len(str(keys))), **keys), np.array([9]), TEXT)
        assert "would tokenise the text otherwise" in sentence
