import random
from itertools import product

import pytest
from gguf import TokenType
from hypothesis import given
from hypothesis import strategies as st

from engine.tokenizer import merge
from surgery.support.errors import SurgeryError
from tests.support.vocabularies import ALL_PARTS, CONTROLS, mixed_texts, tokenizer_of, write_vocabulary

TEXTS = st.lists(st.sampled_from([*ALL_PARTS, *CONTROLS, "<think>"]) | st.text(max_size=3), max_size=20).map("".join)


@pytest.fixture(scope="module", params=["gpt2", "llama", "gemma4"])
def tokenizer(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("vocabulary") / "v.gguf"
    return tokenizer_of(write_vocabulary(path, request.param, add_space_prefix=False))


@given(TEXTS)
def test_text_survives_a_round_trip_whole_and_streamed(tokenizer, text):
    text = text.replace("▁", " ")  # two of the algorithms cannot tell these apart
    ids = tokenizer.encode(text, add_bos=False)
    decoder = tokenizer.decoder()

    assert tokenizer.decode(ids) == text
    assert "".join(map(decoder.push, ids)) + decoder.finish() == text


def test_the_stream_holds_back_an_unfinished_character(tmp_path):
    tokenizer = tokenizer_of(write_vocabulary(tmp_path / "v.gguf", "gemma4"))
    ids = tokenizer.encode("🙂", add_bos=False)
    decoder = tokenizer.decoder()

    assert [decoder.push(token_id) for token_id in [*ids, ids[0]]] == ["", "", "", "🙂", ""]
    assert decoder.finish() == "\ufffd"


@given(TEXTS, st.booleans())
def test_offsets_name_the_character_that_holds_each_first_byte(tokenizer, text, parse_special):
    text = text.replace("▁", " ")
    ids, starts = tokenizer.encode_with_offsets(text, parse_special=parse_special)
    character_of_byte = [index for index, character in enumerate(text) for _ in character.encode()]
    lengths = [len(tokenizer.piece(token_id)) for token_id in ids]

    assert ids.tolist() == tokenizer.encode(text, add_bos=False, parse_special=parse_special)
    assert starts.tolist() == [character_of_byte[sum(lengths[:index])] for index in range(len(ids))]


@pytest.mark.parametrize(
    ("options", "text", "pieces"),
    [
        ({"kind": "llama"}, "q<think>z", {0: b" q", 1: b"<think>", 8: b" z"}),
        ({"kind": "llama", "name": "phi3"}, "q<think> \n z", {0: b" q", 1: b"<think>", 11: b" z"}),
        ({"kind": "gpt2", "without": ["q"]}, "zqqz", {0: b"z", 3: b"z"}),
    ],
)
def test_offsets_allow_for_text_that_is_added_or_lost(tmp_path, options, text, pieces):
    extra = [("▁q", TokenType.NORMAL), ("▁z", TokenType.NORMAL)]
    tokenizer = tokenizer_of(write_vocabulary(tmp_path / "v.gguf", extra=extra, **options))
    ids, starts = tokenizer.encode_with_offsets(text)

    assert list(zip(starts.tolist(), map(tokenizer.piece, ids), strict=True)) == list(pieces.items())


def test_merges_never_make_a_control_token(tmp_path):
    tokenizer = tokenizer_of(write_vocabulary(tmp_path / "v.gguf", "llama", extra=[("<s", TokenType.NORMAL)]))

    assert tokenizer.bos_id not in tokenizer.encode("x<s>", add_bos=False)
    assert tokenizer.bos_id in tokenizer.encode("x<s>", add_bos=False, parse_special=True)


def by_definition(word, ranks):
    symbols = list(word)
    while ranked := [
        (ranks[pair], index)
        for index in range(len(symbols) - 1)
        if (pair := " ".join(symbols[index : index + 2])) in ranks
    ]:
        _, index = min(ranked)
        symbols[index : index + 2] = [symbols[index] + symbols[index + 1]]
    return symbols


@pytest.mark.parametrize("step", [1, 5, 32])
def test_merging_in_steps_equals_the_plain_definition(monkeypatch, step):
    monkeypatch.setattr(merge, "_STEP", step)
    rng = random.Random(step)
    symbols = ["".join(letters) for size in (1, 2, 3, 4) for letters in product("ab", repeat=size)]
    for _ in range(150):  # ranks in any order and with ties, as no training gives them
        ranks = {" ".join(pair): rng.randrange(20) for pair in product(symbols, repeat=2) if rng.random() < 0.7}
        word = "".join(rng.choices("ab", (1, rng.random()), k=rng.randrange(100)))
        assert merge.merge_pairs(word, ranks.get, " ") == by_definition(word, ranks)


@pytest.mark.parametrize("length", [199, 200])
def test_the_last_letter_of_a_word_can_decide_its_first_symbol(length):
    word = "".join(map(chr, range(256, 256 + length)))
    ranks = {f"{word[index]} {word[index + 1]}": length - index for index in range(length - 1)}
    symbols = merge.merge_pairs(word, ranks.get, " ")

    assert symbols == by_definition(word, ranks)
    assert len(symbols[0]) == 2 - length % 2


def test_one_very_long_word(tokenizer):
    text = "".join(mixed_texts(500, ["the", "cat", "camelCase", "it", "a"]))
    assert tokenizer.decode(tokenizer.encode(text, add_bos=False)) == text


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma4"])
def test_a_word_may_have_any_length(tmp_path, kind):
    runs = ["q" * size for size in (1, 2, 4, 8, 16)]
    keys = {"extra": [(run, TokenType.NORMAL) for run in runs], "merges": [f"{run} {run}" for run in runs[:-1]]}
    tokenizer = tokenizer_of(write_vocabulary(tmp_path / "v.gguf", kind, add_space_prefix=False, **keys))
    (one,), (sixteen,) = (tokenizer.encode(run, add_bos=False) for run in (runs[0], runs[-1]))

    assert tokenizer.encode("q" * (2**20 + 1), add_bos=False) == [sixteen] * 2**16 + [one]


def test_fingerprint_follows_the_tokens_alone(tmp_path):
    def fingerprint(name, **options):
        return tokenizer_of(write_vocabulary(tmp_path / name, name=name, **options)).fingerprint

    def ending_in(*spellings):
        return [(spelling, TokenType.NORMAL) for spelling in spellings]

    first = fingerprint("a", extra=ending_in("xq", "zq"))
    assert first == fingerprint("b", extra=ending_in("xq", "zq"), eos_token_id=4, template="x")
    assert first != fingerprint("c", extra=ending_in("zq", "xq"))
    assert fingerprint("d", extra=ending_in("xqz", "qq")) != fingerprint("e", extra=ending_in("xq", "zqq"))


def test_suppressed_ids_outside_the_vocabulary_are_dropped(tmp_path):
    path = write_vocabulary(tmp_path / "v.gguf", suppress_tokens=[3, 9, -1, 10**6])
    assert tokenizer_of(path).suppressed_ids == (3, 9)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pre": "soprano"}, "v.gguf uses the pre-tokenizer 'soprano'.*qwen2"),
        ({"model": "bert"}, "uses the tokenizer 'bert'"),
        ({"model": "none"}, "has no vocabulary"),
        ({"kind": "gemma4", "model": "gpt2"}, "its tokens are SentencePiece's"),
        ({"merges": None}, "lacks tokenizer.ggml.merges"),
        ({"tokens": None}, "lacks tokenizer.ggml.tokens"),
        ({"token_type": [1, 1]}, "but 2 entries in tokenizer.ggml.token_type"),
        ({"bos_token_id": None, "add_bos_token": True}, "names no BOS token"),
    ],
)
def test_refusals_name_the_cause(tmp_path, keys, message):
    with pytest.raises(SurgeryError, match=message):
        tokenizer_of(write_vocabulary(tmp_path / "v.gguf", **keys)).encode("a")


def test_bad_text_and_ids_are_refused(tokenizer):
    with pytest.raises(SurgeryError, match="not valid Unicode at character 4"):
        tokenizer.encode("caf\udce9")  # a Latin-1 argument, as Python receives it
    for token_id in (-1, len(tokenizer)):
        with pytest.raises(SurgeryError, match="outside the vocabulary"):
            tokenizer.decode([token_id])
