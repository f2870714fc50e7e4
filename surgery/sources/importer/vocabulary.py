"""From a model's tokenizer files and its stop tokens to the `tokenizer.*` keys."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gguf import TokenType

from surgery.anatomy.families import CheckpointRules
from surgery.model_file.turn_ends import TURN_ENDS
from surgery.sources.importer.source import MORE_TEMPLATES, read_json
from surgery.support.console import warn
from surgery.support.errors import SurgeryError

_MAX_TOKENS = 1 << 21
_TEMPLATE = "tokenizer.chat_template"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}  # sic
_CLEANING_SPACES = ("gpt-2", "llama-bpe")  # unless told, llama.cpp decodes " ." as "." with these
_SPARE_STOPS = ("eot_token_id", "eom_token_id")
# llama.cpp's converter makes these control tokens even where the tokenizer does not call them special.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = [rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+", rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"]
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_CASED_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT_4O = "|".join(f"{word}{_CONTRACTIONS}?" for word in _CASED) + r"|\p{N}{1,3}" + _CASED_REST
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_QWEN_35 = _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _SPACES
_DEEPSEEK_3 = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"""
    + _SPACES
)
_CASED_LETTERS = "\\s?[A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf"  # how DeepSeek 2's long list begins
_DEEPSEEK_2 = (
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
)

# A GGUF names its pre-tokenizer. The key is how the text is split, and whether a piece that is a token skips merging.
_PRE_TOKENIZERS = {
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((_WORDS + r"|\p{N}{1,3}" + _REST,), True): "llama-bpe",
    ((_WORDS + r"|\p{N}{1,3}" + _REST,), False): "dbrx",
    ((_WORDS + r"|\p{N}" + _REST,), False): "qwen2",
    (("|".join(_CASED) + r"|\p{N}" + _CASED_REST,), True): "tekken",
    ((_GPT_4O,), False): "gpt-4o",
    ((_GPT_4O,), True): "gpt-4o",  # gpt-oss's, whose merges reach every token
    ((_QWEN_35,), False): "qwen35",
    ((r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", _DEEPSEEK_3), False): "deepseek-v3",
    ((r"[\r\n]", "cased letters", *_DEEPSEEK_2, "digits"), False): "deepseek-llm",
}
_FIRST_KEYS = re.compile(r"model|pre|tokens|token_type|merges|scores|add_.*|(bos|eos|unknown|padding)_token_id")


def tokenizer_keys(
    folder: Path, config: dict[str, Any], generation: dict[str, Any], size: int, rules: CheckpointRules
) -> dict[str, Any]:
    """The keys, by full name, for a model whose embedding has `size` rows."""
    if size > _MAX_TOKENS:
        raise SurgeryError(f"its vocabulary of {size:,} is over the importer's limit of {_MAX_TOKENS:,}.")
    tokenizer, settings = _read_files(folder)
    try:
        keys = _vocabulary(tokenizer, settings, size, _LOOKS_SPECIAL.fullmatch)
        keys |= _special_tokens(tokenizer, settings, [config, generation], keys["tokens"])
        keys |= _stop_tokens(keys, config, generation)
        if keys["model"] == "llama":
            _finish_sentencepiece(keys, tokenizer, rules)
        if suppressed := _ids(generation.get("suppress_tokens"), size):
            keys["suppress_tokens"] = suppressed
        cleans = settings.get("clean_up_tokenization_spaces")
        if isinstance(cleans, bool) and cleans != (keys.get("pre") in _CLEANING_SPACES):
            keys["clean_spaces"] = cleans
        templates = _chat_templates(folder, settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SurgeryError(f"its tokenizer files are damaged ({type(error).__name__}: {error}).") from error
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | templates


def first_tokenizer_keys(folder: Path, config: dict[str, Any], size: int) -> dict[str, Any]:
    """Those that the first release wrote, of files that `tokenizer_keys` has accepted."""
    tokenizer, settings = _read_files(folder)
    keys = _vocabulary(tokenizer, {}, size, lambda _: False)
    keys |= _special_tokens(tokenizer, settings, [config], keys["tokens"])
    kept = {f"tokenizer.ggml.{key}": value for key, value in keys.items() if _FIRST_KEYS.fullmatch(key)}
    template = _chat_templates(folder, settings, from_json=False).get(_TEMPLATE)
    return kept | ({_TEMPLATE: template} if template else {})


def _read_files(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    settings = folder / "tokenizer_config.json"
    return read_json(folder / "tokenizer.json"), read_json(settings) if settings.exists() else {}


def _finish_sentencepiece(keys: dict[str, Any], tokenizer: dict[str, Any], rules: CheckpointRules) -> None:
    tokens, kinds = keys["tokens"], keys["token_type"]
    for index, text in enumerate(tokens):
        if text in rules.shown_tokens:
            kinds[index] = int(TokenType.USER_DEFINED)
        elif kinds[index] == TokenType.USER_DEFINED and "▁" in text:
            # llama.cpp matches and prints such a token just as it is spelt.
            if rules.merges_characters:
                kinds[index] = int(TokenType.NORMAL)
            else:
                tokens[index] = text.replace("▁", " ")
    if rules.merges_characters:
        del keys["scores"]
        keys |= {"model": "gemma4", "merges": list(map(" ".join, _merges(tokenizer["model"]))), "add_bos_token": True}


def _merges(model: dict[str, Any]) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]


def _vocabulary(
    tokenizer: dict[str, Any], settings: dict[str, Any], size: int, looks_special: Callable[[str], object]
) -> dict[str, Any]:
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise SurgeryError("its tokenizer is neither byte-level BPE nor SentencePiece BPE.")
    entries = {index: (text, TokenType.NORMAL) for text, index in model["vocab"].items()}
    # `transformers` also adds those that only tokenizer_config.json lists. One that has no row can never be used.
    listed = [{**added, "id": int(index)} for index, added in (settings.get("added_tokens_decoder") or {}).items()]
    unknown = [added for added in listed if added["id"] not in entries and added["id"] < size]
    for added in [*unknown, *(tokenizer.get("added_tokens") or [])]:
        is_control = added.get("special") or looks_special(added["content"])
        entries[added["id"]] = added["content"], TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    # A text-only Gemma 3 lists the special token of images, for which it has no row.
    if min(entries) < 0 or any(index >= size and kind != TokenType.CONTROL for index, (_, kind) in entries.items()):
        raise SurgeryError(f"its tokenizer has ids up to {max(entries):,}, but the model has only {size:,} tokens.")
    # Embeddings are often padded beyond the tokenizer.
    padded = [entries.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
    tokens, kinds = [text for text, _ in padded], [int(kind) for _, kind in padded]
    merges = _merges(model)
    if not merges:
        raise SurgeryError("its tokenizer has no merges.")

    if not model.get("byte_fallback"):
        pre, joined = _pre_tokenizer(tokenizer), [f"{left} {right}" for left, right in merges]
        return {"model": "gpt2", "pre": pre, "tokens": tokens, "token_type": kinds, "merges": joined}

    # SentencePiece joins the pair that makes the best-scored token, and tokenizer.json lists merges in that order.
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    for index, text in enumerate(tokens):
        if re.fullmatch("<0x[0-9A-F]{2}>", text):
            kinds[index] = int(TokenType.BYTE)
        elif text == model.get("unk_token"):
            kinds[index] = int(TokenType.UNKNOWN)
    scores = [float(-ranks.get(text, len(merges))) for text in tokens]
    prefix = _space_prefix(tokenizer)
    return {"model": "llama", "tokens": tokens, "token_type": kinds, "scores": scores, "add_space_prefix": prefix}


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer, pre-tokenizer or post-processor as a flat list."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    parts = stage.get("normalizers") or stage.get("pretokenizers") or stage.get("processors") or []
    return [step for part in parts for step in _steps(part)]


def _unsupported(step: Any) -> SurgeryError:
    return SurgeryError(f"its tokenizer prepares text in a way that a GGUF cannot record: {json.dumps(step)[:200]}.")


def _pre_tokenizer(tokenizer: dict[str, Any]) -> str:
    for step in _steps(tokenizer.get("normalizer")):
        if step["type"] != "NFC":  # Qwen asks for NFC, which no GGUF applies and most text is already in
            raise _unsupported(step)
    steps, splits = _steps(tokenizer.get("pre_tokenizer")), []
    for step in steps:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False} if step is steps[-1]:
                splits += ["gpt-2"] if step.get("use_regex", True) else []
            case {"type": "Digits", "individual_digits": True}:
                splits.append("digits")
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False} | {
                "type": "Split",
                "pattern": {"Regex": pattern},
                "behavior": "Removed",
                "invert": True,
            }:
                escaped = pattern.replace("\r", r"\r").replace("\n", r"\n")
                splits.append("cased letters" if pattern.startswith(_CASED_LETTERS) else escaped)
            case _:
                raise _unsupported(step)
    name = _PRE_TOKENIZERS.get((tuple(splits), bool(tokenizer["model"].get("ignore_merges"))))
    if name is None or steps[-1]["type"] != "ByteLevel":
        raise _unsupported(steps)
    return name


def _space_prefix(tokenizer: dict[str, Any]) -> bool:
    prefix = False
    for step in _steps(tokenizer.get("normalizer")) + _steps(tokenizer.get("pre_tokenizer")):
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                prefix = True
            case {"type": "Metaspace", "replacement": "▁"}:
                prefix |= step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                pass
            case {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}:
                pass  # Gemma's, which finds no space left to split at
            case _:
                raise _unsupported(step)
    return prefix


def _special_tokens(
    tokenizer: dict[str, Any], settings: dict[str, Any], configs: list[dict[str, Any]], tokens: list[str]
) -> dict[str, Any]:
    ids = {text: index for index, text in enumerate(tokens)}
    keys: dict[str, Any] = {}
    for role, key in _ROLES.items():
        named = settings.get(f"{role}_token")
        text = named["content"] if isinstance(named, dict) else named
        numbered = [index for config in configs for index in _ids(config.get(f"{role}_token_id"), len(tokens))]
        if text in ids or numbered:
            keys[f"{key}_token_id"] = ids[text] if text in ids else numbered[0]

    for role in ("bos", "eos"):
        keys[f"add_{role}_token"] = bool(settings.get(f"add_{role}_token")) and f"{role}_token_id" in keys
    for step in _steps(tokenizer.get("post_processor")):
        if step["type"] == "TemplateProcessing":
            template = step["single"]
            text_at = next(place for place, part in enumerate(template) if "Sequence" in part)
            for role, added in {"bos": template[:text_at], "eos": template[text_at + 1 :]}.items():
                if len(added) > 1:
                    raise _unsupported(template)
                if added:
                    keys |= {f"add_{role}_token": True, f"{role}_token_id": ids[added[0]["SpecialToken"]["id"]]}
        elif step["type"] != "ByteLevel":
            raise _unsupported(step)
    return keys


def _stop_tokens(keys: dict[str, Any], config: dict[str, Any], generation: dict[str, Any]) -> dict[str, Any]:
    """Ollama and the engine read a list. llama.cpp has two more single keys, and knows others by their spelling."""
    tokens, eos = keys["tokens"], keys.get("eos_token_id")
    asked, configured = (_ids(source.get("eos_token_id"), len(tokens)) for source in (generation, config))
    if asked:  # it overrules config.json, whose id may be a stale default that is now an ordinary word
        configured = [index for index in configured if keys["token_type"][index] != TokenType.NORMAL]
    others = [index for index in dict.fromkeys([*asked, *configured]) if index != eos]
    if not others:
        return {}
    unspelt = [index for index in others if tokens[index] not in TURN_ENDS]
    if beyond := ", ".join(tokens[index] for index in unspelt[len(_SPARE_STOPS) :]):
        warn([f"llama.cpp cannot read all of this model's stop tokens. Give it these as stop strings: {beyond}"])
    return {"eos_token_ids": [eos, *others], **dict(zip(_SPARE_STOPS, unspelt, strict=False))}


def _ids(value: Any, size: int) -> list[int]:
    """The valid ones, of one id or a list."""
    return [
        index for index in (value if isinstance(value, list) else [value]) if type(index) is int and 0 <= index < size
    ]


def _chat_templates(folder: Path, settings: dict[str, Any], *, from_json: bool = True) -> dict[str, Any]:
    given = settings.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        more = sorted(folder.glob(f"{MORE_TEMPLATES}/*.jinja"))
        files = {"default": folder / "chat_template.jinja", **{path.stem: path for path in more}}
        given = [{"name": name, "template": path.read_text(encoding="utf-8-sig")} for name, path in files.items()]
    elif from_json and (folder / "chat_template.json").exists():
        given = read_json(folder / "chat_template.json").get("chat_template")
    by_name = {entry["name"]: entry["template"] for entry in given} if isinstance(given, list) else {"default": given}
    named = {re.sub("[^A-Za-z0-9]", "_", name): str(template) for name, template in by_name.items() if template}
    keys: dict[str, Any] = {_TEMPLATE: named.pop("default")} if "default" in named else {}
    keys |= {f"tokenizer.chat_template.{name}": template for name, template in named.items()}
    return keys | {"tokenizer.chat_templates": list(named)} if named else keys
