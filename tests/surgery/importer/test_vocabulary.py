import json

import gguf
import pytest

from engine.tokenizer import Tokenizer
from surgery.sources.locate import locate, open_model
from surgery.support.errors import SurgeryError
from testkit import llama_cpp
from testkit.checkpoints import BYTE_LEVEL, added_token, random_checkpoint, tokenizer_json
from tests.support.safetensors_model import safetensors_model

TEXT = "The model's cut isn't on  the rest, 12345 times.\n\nnaïve 東京 🙂<|im_end|>"
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
GPT_4O = TEKKEN.replace("]+|[^", f"]+{CONTRACTION}|[^").replace(r"|\p{N}|", CONTRACTION + r"|\p{N}{1,3}|")
QWEN_35 = LLAMA_3.replace(r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}", r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}")
DEEPSEEK_3 = (
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
)
ADD_BOS = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
    "pair": [],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [316], "tokens": ["<s>"]}},
}
WHOLE_WORDS = {"model": tokenizer_json()["model"] | {"ignore_merges": True}, "post_processor": ADD_BOS}


def sequence(*steps):
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": list(steps)}}


def split_by(*patterns):
    splits = [
        {"type": "Split", "pattern": {"Regex": text}, "behavior": "Isolated", "invert": False} for text in patterns
    ]
    return sequence(*splits, BYTE_LEVEL | {"use_regex": False})


def sentencepiece():
    merges = [["h", "e"], ["▁", "t"], ["t", "h"], ["▁t", "he"], ["▁", "▁"], ["r", "e"], ["e", "s"], ["s", "t"]]
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thers", *sorted(map("".join, merges))]
    tokens += [f"<filler{index}>" for index in range(len(tokens), 316)]
    model = {"vocab": {text: index for index, text in enumerate(tokens)}, "merges": merges}
    steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    return {
        "model": model | {"type": "BPE", "byte_fallback": True, "unk_token": "<unk>"},
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": None,
        "post_processor": ADD_BOS,
    }


TOKENIZERS = {
    "gpt-2": {},
    "smollm": sequence({"type": "Digits", "individual_digits": True}, BYTE_LEVEL),
    "llama-bpe": split_by(LLAMA_3) | WHOLE_WORDS,
    "tekken": split_by(TEKKEN) | WHOLE_WORDS,
    "gpt-4o": split_by(GPT_4O),
    "dbrx": split_by(LLAMA_3),
    "qwen2": split_by(LLAMA_3.replace("{1,3}", "")) | {"normalizer": {"type": "NFC"}},
    "qwen35": split_by(QWEN_35),
    "deepseek-v3": split_by(r"\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+", DEEPSEEK_3),
    None: sentencepiece(),
}


@pytest.fixture
def published(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("GGUF_SURGERY_CACHE", str(tmp_path / "cache"))
    return lambda **options: safetensors_model(tmp_path / "model", tiny("llama"), **options)


def keys_of(folder):
    return {name: field.contents() for name, field in gguf.GGUFReader(locate(folder)).fields.items()}


@pytest.mark.parametrize("pre", TOKENIZERS)
def test_the_pre_tokenizer_is_named_from_its_rules(published, pre):
    keys = keys_of(published(tokenizer=TOKENIZERS[pre]))

    assert keys.get("tokenizer.ggml.pre") == pre
    assert keys["tokenizer.ggml.model"] == ("gpt2" if pre else "llama")
    assert keys["tokenizer.ggml.add_bos_token"] == (pre in ("llama-bpe", "tekken", None))


@pytest.mark.parametrize("pre", TOKENIZERS)
def test_llama_cpp_gives_the_ids_of_the_source_tokenizer(published, pre):
    tokenizers = pytest.importorskip("tokenizers")
    folder = published(tokenizer=TOKENIZERS[pre])
    expected = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids

    assert llama_cpp.tokenize(locate(folder), TEXT, parse_special=True) == expected


@pytest.mark.parametrize(("name", "kind"), [("gemma3", "llama"), ("gemma4", "gemma4")])
def test_gemmas_tokenizers_give_the_ids_and_the_text_of_the_source(tmp_path, monkeypatch, name, kind):
    tokenizers, _ = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    monkeypatch.setenv("GGUF_SURGERY_CACHE", str(tmp_path / "cache"))
    random_checkpoint(name, tmp_path, "bfloat16")
    gemmas = tokenizer_json() | sentencepiece()
    gemmas["model"]["merges"].sort(key=lambda pair: pair != ["▁", "▁"])  # as in the real one, spaces join first
    gemmas["normalizer"] = gemmas["normalizer"]["normalizers"][1]
    gemmas["pre_tokenizer"] = {
        "type": "Split",
        "pattern": {"String": " "},
        "behavior": "MergedWithPrevious",
        "invert": False,
    }
    gemmas["added_tokens"] += [added_token(gemmas["model"]["vocab"]["▁▁"], "▁▁", False), added_token(320, "<image>")]
    (tmp_path / "tokenizer.json").write_text(json.dumps(gemmas))
    expected = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(TEXT).ids
    ours = Tokenizer.of(open_model(tmp_path))

    assert keys_of(tmp_path)["tokenizer.ggml.model"] == kind
    assert llama_cpp.tokenize(locate(tmp_path), TEXT, parse_special=True) == expected
    assert ours.decode(expected[1:-1]) == TEXT.removesuffix("<|im_end|>")


def test_special_tokens_padding_and_the_chat_template_are_carried_over(published):
    added = [added_token(316, "<s>"), added_token(317, "</s>"), added_token(318, "<think>", special=False)]
    folder = published(tokenizer={"added_tokens": added}, config={"bos_token_id": 316, "eos_token_id": [5, 6]})
    templates = [{"name": "tools", "template": "no"}, {"name": "default", "template": "{{ messages }}"}]
    settings = {"eos_token": {"content": "</s>"}, "add_bos_token": True, "chat_template": templates}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    keys = keys_of(folder)

    assert keys["tokenizer.ggml.tokens"][316:] == ["<s>", "</s>", "<think>", "[PAD319]"]
    assert keys["tokenizer.ggml.token_type"][315:] == [1, 3, 3, 4, 5]
    assert [keys[f"tokenizer.ggml.{key}"] for key in ("bos_token_id", "eos_token_id")] == [316, 317]
    assert keys["tokenizer.ggml.add_bos_token"]
    assert keys["tokenizer.chat_template"] == "{{ messages }}"

    (folder / "chat_template.jinja").write_text("«{{ newer }}»", encoding="utf-8")
    assert keys_of(folder)["tokenizer.chat_template"] == "«{{ newer }}»"


@pytest.mark.parametrize(
    ("tokenizer", "cause"),
    [
        (split_by(r"\w+"), "cannot record.*Regex"),
        ({"pre_tokenizer": None}, "cannot record"),
        ({"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}}, "add_prefix_space"),
        ({"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ({"post_processor": {"type": "RobertaProcessing"}}, "RobertaProcessing"),
        ({"model": {"type": "Unigram"}}, "neither byte-level BPE"),
        ({"model": {"vocab": []}}, "damaged"),
    ],
)
def test_a_tokenizer_that_a_gguf_would_change_is_refused(published, tokenizer, cause):
    with pytest.raises(SurgeryError, match=cause):
        locate(published(tokenizer=tokenizer))
