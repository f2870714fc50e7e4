"""The licence, the base models and the source that a model's card states, as llama.cpp's converter records them."""

import re
from pathlib import Path
from typing import Any

import yaml
from gguf import Metadata

from surgery.sources.importer.source import CARD

_FRONT_MATTER = re.compile(r"---\n(.*?\n)---$", re.S | re.M)
_REPOSITORY = re.compile(r"(?:https?://huggingface\.co/)?(\w[\w.-]*)/(\w[\w.-]*)", re.ASCII)
_KEYS = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
    **{name: f"general.source.{name}" for name in ("url", "doi", "uuid", "repo_url")},
}


def card_keys(folder: Path) -> dict[str, Any]:
    card = _front_matter(folder / CARD)
    keys: dict[str, Any] = {key: ",".join(texts) for name, key in _KEYS.items() if (texts := _texts(card.get(name)))}
    bases = list(filter(None, map(_REPOSITORY.fullmatch, _texts(card.get("base_model")))))
    if bases:
        keys["general.base_model.count"] = len(bases)
    for number, (owner, name) in enumerate(base.groups() for base in bases):
        keys[f"general.base_model.{number}.name"] = Metadata.id_to_title(name)
        keys[f"general.base_model.{number}.organization"] = Metadata.id_to_title(owner)
        keys[f"general.base_model.{number}.repo_url"] = f"https://huggingface.co/{owner}/{name}"
    return keys


def _front_matter(path: Path) -> dict[str, Any]:
    """It changes no logit, so one that cannot be read does not stop the import."""
    try:
        found = _FRONT_MATTER.match(path.read_text("utf-8-sig"))
        card = yaml.safe_load(found[1]) if found else None
    except (OSError, RecursionError, ValueError, yaml.YAMLError):
        return {}
    return card if isinstance(card, dict) else {}


def _texts(value: Any) -> list[str]:
    return [text for text in (value if isinstance(value, list) else [value])[:64] if isinstance(text, str) and text]
