"""Every pre-tokenizer against llama.cpp, on text that tells them all apart."""

import random
import string
from itertools import pairwise

import gguf
import pytest
from gguf import TokenType

from engine.tokenizer.pretokenizers import PRE_TOKENIZERS
from surgery.loading import vocabulary
from testkit import llama_cpp
from tests.support.vocabularies import ALL_PARTS, CASELESS_PARTS, mixed_texts, tokenizer_of, write_vocabulary

RARER_PARTS = [
    *string.punctuation,
    *["1234567", "100000", " " * 7, " " * 21, "\r", "\v", "\u2003", "<sentinel:12>", "IMGIMGABZ", " thecat", "\ue000"],
    *"，。、！：“—€©।،ー・한ㄱㄅ㐀鿐𠀀ไｱ⼀Ⅷ５\u200c",
]
CASED_PARTS = ["'ſ", "ʕ", "ʰ", "ß", "ա", "Ա", "ა", "𝐀", "Ａ", "\u0301", "a\u0301 b"]
CASELESS, CASED = (
    "<think>".join(mixed_texts(200, parts, seed=2))  # that token keeps the texts apart
    for parts in ([*CASELESS_PARTS, *RARER_PARTS], [*ALL_PARTS, *RARER_PARTS, *CASED_PARTS])
)
CASELESS += " " * 1100 + "a"
SPLIT_BY_CASE = {PRE_TOKENIZERS[name] for name in ("tekken", "tekken-num3", "gpt-4o", "inkling2")}
# Build 9222 merges GLM's words that are already tokens, and does not count a tilde among the symbols.
MENDED_LATER = {"glm4", "deepseek-v3", "hunyuan-dense", "joyai-llm", "afmoe"}


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    """A vocabulary that joins any two bytes which meet in the texts, so that a boundary shows in the ids."""
    letters, rng = gguf.vocab.bytes_to_unicode(), random.Random(0)
    pairs = sorted({(letters[a], letters[b]) for a, b in pairwise((CASELESS + CASED).encode())})
    rng.shuffle(pairs)
    pairs += [(digit, "".join(pair)) for pair in pairs if "".join(pair).isdigit() for digit in string.digits]
    pairs += [("Ġ" * left, "Ġ" * (size - left)) for size in range(3, 24) for left in range(1, size)]
    extra = [("".join(pair), TokenType.NORMAL) for pair in pairs]
    folder = tmp_path_factory.mktemp("vocabularies")

    def file(pre):
        path = folder / f"{pre}.gguf"
        merges = list(map(" ".join, pairs))
        return path if path.exists() else write_vocabulary(path, pre=pre, extra=extra, merges=merges)

    return file


@pytest.mark.parametrize("pre", [*(name for name in PRE_TOKENIZERS if vocabulary.PRE_TOKENIZERS[name]), None])
def test_the_ids_are_those_of_the_oldest_build_that_is_said_to_have_it(write, pre):
    path, build = write(pre), vocabulary.PRE_TOKENIZERS[pre or "default"]
    if build != 9222:
        with pytest.raises(llama_cpp.LlamaCppError, match="unknown pre-tokenizer"):
            llama_cpp.tokenize(path, "")
    # Outside ASCII, llama.cpp only approximates a split by case.
    text = CASELESS if PRE_TOKENIZERS.get(pre) in SPLIT_BY_CASE else CASELESS + CASED

    assert tokenizer_of(path).encode(text) == llama_cpp.tokenize(
        path, text, build=11549 if pre in MENDED_LATER else build
    )


def test_the_texts_tell_all_pre_tokenizers_apart(write):
    names = {pre_tokenizer: name for name, pre_tokenizer in PRE_TOKENIZERS.items()}.values()
    assert len({tuple(tokenizer_of(write(name)).encode(CASED)) for name in names}) == len(names)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("tekken-num3", ["It", " is", " ", "1", "234", "567", "Km", "/s"]),
        ("flint", ["camelCase's", " ", "123", "4", "の中", " $+\n", "a"]),
        ("zonos3", ["one, two three ", "123", "4", " ?!\n", "so", "  ", " on"]),
    ],
)
def test_those_that_neither_build_has(tmp_path, pre, words):
    """In a vocabulary that can join any stretch of the text, each word is one token."""
    text = "".join(words)
    spelt = "".join(map(gguf.vocab.bytes_to_unicode().get, text.encode()))
    stretches = {spelt[first:end] for end in range(len(spelt) + 1) for first in range(end)}
    merges = sorted(f"{whole[:at]} {whole[at:]}" for whole in stretches for at in range(1, len(whole)))
    extra = [(stretch, TokenType.NORMAL) for stretch in sorted(stretches)]
    tokenizer = tokenizer_of(write_vocabulary(tmp_path / "v.gguf", pre=pre, extra=extra, merges=merges))

    assert [tokenizer.decode([token]) for token in tokenizer.encode(text, add_bos=False)] == words
