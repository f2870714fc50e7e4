"""The files of a safetensors model."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from surgery.support.errors import SurgeryError

CONFIG, CARD = "config.json", "README.md"
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
REQUIRED = (CONFIG, "tokenizer.json")
GENERATION = "generation_config.json"
MORE_TEMPLATES = "additional_chat_templates"
_OPTIONAL = ("tokenizer_config.json", "chat_template.jinja", "chat_template.json", GENERATION, WEIGHT_INDEX)


def describing_files(present: Collection[str]) -> list[str]:
    """All that is read but the weights and the card, with config.json first."""
    templates = sorted(name for name in present if re.fullmatch(rf"{MORE_TEMPLATES}/[^/]+\.jinja", name))
    return [name for name in (*REQUIRED, *_OPTIONAL) if name in present] + templates


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise SurgeryError(f"its {path.name} is not valid JSON ({error}).") from error
    if not isinstance(document, dict):
        raise SurgeryError(f"its {path.name} is not a JSON object.")
    return document


def require_files(present: Collection[str]) -> None:
    for name in REQUIRED:
        if name not in present:
            raise SurgeryError(f"it has no {name}.")
    if WEIGHTS not in present and WEIGHT_INDEX not in present:
        raise SurgeryError(f"it has no {WEIGHTS}, and weights in other formats are not read.")


def weight_files(
    folder: Path, present: Collection[str], wanted: Callable[[Collection[str]], Iterable[str]]
) -> list[str]:
    """The names of the safetensors files that hold the `wanted` ones of the tensors, provided that all are there."""
    if WEIGHTS in present:
        return [WEIGHTS]
    weight_map = read_json(folder / WEIGHT_INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise SurgeryError(f"its {WEIGHT_INDEX} has no weight_map.")
    names = sorted({str(weight_map[tensor]) for tensor in wanted(weight_map)})
    for name in (name for name in names if name not in present):
        raise SurgeryError(f"its index lists {name}, which is missing.")
    return names
