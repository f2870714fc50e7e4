"""From tokenizer.json and tokenizer_config.json to the `tokenizer.*` keys."""

import json
import re
from pathlib import Path
from typing import Any

from gguf import TokenType

from surgery.sources.importer.source import read_json
from surgery.support.errors import SurgeryError

_MAX_TOKENS = 1 << 21
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = [rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+", rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"]
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_CASED_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"

# A GGUF names its pre-tokenizer. The key is how the text is split, and whether a piece that is a token skips merging.
_PRE_TOKENIZERS = {
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((_WORDS + r"|\p{N}{1,3}" + _REST,), True): "llama-bpe",
    ((_WORDS + r"|\p{N}{1,3}" + _REST,), False): "dbrx",
    ((_WORDS + r"|\p{N}" + _REST,), False): "qwen2",
    (("|".join(_CASED) + r"|\p{N}" + _CASED_REST,), True): "tekken",
    (("|".join(f"{word}{_CONTRACTIONS}?" for word in _CASED) + r"|\p{N}{1,3}" + _CASED_REST,), False): "gpt-4o",
}


def tokenizer_keys(folder: Path, config: dict[str, Any], size: int) -> dict[str, Any]:
    """The keys, by full name, for a model whose embedding has `size` rows."""
    if size > _MAX_TOKENS:
        raise SurgeryError(f"its vocabulary of {size:,} is over the importer's limit of {_MAX_TOKENS:,}.")
    tokenizer = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "tokenizer_config.json") if (folder / "tokenizer_config.json").exists() else {}
    try:
        keys = _vocabulary(tokenizer, size)
        keys |= _special_tokens(tokenizer, settings, config, keys["tokens"])
        templates = _chat_templates(folder, settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SurgeryError(f"its tokenizer files are damaged ({type(error).__name__}: {error}).") from error
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | templates


def _vocabulary(tokenizer: dict[str, Any], size: int) -> dict[str, Any]:
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise SurgeryError("its tokenizer is neither byte-level BPE nor SentencePiece BPE.")
    entries = {index: (text, TokenType.NORMAL) for text, index in model["vocab"].items()}
    for added in tokenizer.get("added_tokens") or []:
        entries[added["id"]] = added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    if not 0 <= min(entries) <= max(entries) < size:
        raise SurgeryError(f"its tokenizer has ids up to {max(entries):,}, but the model has only {size:,} tokens.")
    # Embeddings are often padded beyond the tokenizer.
    padded = [entries.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
    tokens, kinds = [text for text, _ in padded], [int(kind) for _, kind in padded]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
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
                splits.append(pattern)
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
            case _:
                raise _unsupported(step)
    return prefix


def _special_tokens(
    tokenizer: dict[str, Any], settings: dict[str, Any], config: dict[str, Any], tokens: list[str]
) -> dict[str, Any]:
    ids = {text: index for index, text in enumerate(tokens)}
    keys: dict[str, Any] = {}
    for role, key in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
        named, numbered = settings.get(f"{role}_token"), config.get(f"{role}_token_id")
        text = named["content"] if isinstance(named, dict) else named
        fallback = numbered[0] if isinstance(numbered, list) and numbered else numbered
        index = ids[text] if text is not None and text in ids else fallback
        if isinstance(index, int) and 0 <= index < len(tokens):
            keys[f"{key}_token_id"] = index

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


def _chat_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    template = settings.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = (folder / "chat_template.jinja").read_text(encoding="utf-8-sig")
    elif isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return {"tokenizer.chat_template": str(template)} if template else {}
