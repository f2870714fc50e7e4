"""Plain values that some subschemas suggest, as JSON in symbols. The matcher has the last word on each."""

import json
import math
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from re import _parser  # type: ignore[attr-defined]  # nothing public takes a pattern apart
from typing import Any

from engine.serving.lexicon import as_symbols
from engine.serving.schemas.schema import FORMATS, Json

_LONGEST = 256


def spelt(value: Json) -> str:
    return as_symbols(json.dumps(value, ensure_ascii=False))


def listed(schemas: list[Json]) -> list[str]:
    """The values that are named one by one: by `enum`, by `const`, or as a boolean or null."""
    found = []
    for schema in schemas:
        found += schema.get("enum", [schema["const"]] if "const" in schema else [])
        if "boolean" in _types(schema):
            found += [False, True]
        if "null" in _types(schema):
            found.append(None)
    return list(dict.fromkeys(map(spelt, found)))


def are_all_listed(schemas: list[Json]) -> bool:
    return all("enum" in schema or "const" in schema or _types(schema) <= {"boolean", "null"} for schema in schemas)


def defaults(schemas: list[Json]) -> list[str]:
    return [spelt(schema["default"]) for schema in schemas if "default" in schema]


def numbers(schemas: list[Json], begun: str = "") -> Iterator[str]:
    """0, those at the bounds, and the multiples that begin with the digits written."""
    yield "0"
    for schema in schemas:
        step = schema.get("multipleOf", 1)
        for key in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"):
            if key in schema:
                with suppress(OverflowError):
                    near = math.floor(schema[key] / step)
                    yield from map(spelt, (schema[key], near * step, (near + 1) * step, (near - 1) * step))
        if isinstance(step, int) and step > 1 and (digits := begun.lstrip("-")).isdigit() and len(digits) < _LONGEST:
            sign = begun.removesuffix(digits)
            yield from (f"{sign}{-(-int(digits) * 10**more // step) * step}" for more in range(len(str(step)) + 2))


def string_endings(patterns: Iterable[str], formats: Iterable[str]) -> list[str]:
    """Every ending of a short string that fits each, with its closing quote. The shortest are first."""
    examples = [*map(_matching, patterns), *(FORMATS.get(name, "") for name in formats), ""]
    endings = {spelt(example[at:])[1:] for example in examples for at in range(len(example) + 1)}
    return sorted(endings, key=lambda ending: (len(ending), ending))


def _types(schema: Json) -> set[str]:
    kinds = schema.get("type", [])
    return {kinds} if isinstance(kinds, str) else set(kinds)


def _matching(pattern: str) -> str:
    """A short string that a pattern matches, or nothing if Python cannot read it."""
    with suppress(re.error, OverflowError, RecursionError), warnings.catch_warnings(action="ignore"):
        return _shortest(_parser.parse(pattern)).encode(errors="ignore").decode()
    return ""


def _shortest(items: Any) -> str:
    text = ""
    for operation, argument in items:
        match operation.name:
            case "LITERAL":
                text += chr(argument)
            case "MAX_REPEAT" | "MIN_REPEAT":
                text += _shortest(argument[2]) * min(argument[0], _LONGEST)
            case "SUBPATTERN":
                text += _shortest(argument[3])
            case "BRANCH":
                text += min(map(_shortest, argument[1]), key=len)
            case "IN":
                text += _shortest(argument[:1])
            case "RANGE":
                text += chr(argument[0])
            case "CATEGORY":
                text += {"CATEGORY_DIGIT": "0", "CATEGORY_SPACE": " ", "CATEGORY_NOT_WORD": " "}.get(argument.name, "a")
            case "ANY" | "NOT_LITERAL" | "NEGATE":
                text += "a"
    return text[:_LONGEST]
