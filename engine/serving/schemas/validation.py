"""The last check of a document against its schema, by `jsonschema`: bounded in time, and fetching nothing."""

import json
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import referencing
import regex
from jsonschema import Draft202012Validator, ValidationError, validators

from engine.serving.schemas.schema import Json, Schema

_MOST_REFERENCES = 5_000  # forty definitions that each refer twice to the next would take 2**40
_SECONDS_A_PATTERN = 0.25

Errors = Iterator[ValidationError]


def is_valid(schema: Schema, text: str) -> bool:
    """False too where that cannot be shown within the limits."""
    followed = 0

    def reference(validator: Any, target: str, instance: Json, parent: Json) -> Errors:
        nonlocal followed
        if (followed := followed + 1) > _MOST_REFERENCES + 4 * len(text):
            raise TimeoutError
        return Draft202012Validator.VALIDATORS["$ref"](validator, target, instance, parent)

    bounded = validators.extend(_Validator, {"$ref": reference})
    try:
        return bounded(schema.root, registry=referencing.Registry()).is_valid(json.loads(text))
    except (ValueError, RecursionError, TimeoutError, referencing.exceptions.Unresolvable):
        return False


def fits(schema: Json, value: Json) -> bool:
    """For a schema with no reference. A slow pattern raises `TimeoutError`."""
    return _Validator(schema).is_valid(value)


def matches(pattern: str, text: str) -> bool:
    """Python's own `re` lacks `\\p{L}`, and cannot be stopped once it backtracks. What is unreadable matches."""
    try:
        return regex.search(pattern, text, timeout=_SECONDS_A_PATTERN) is not None
    except regex.error:
        return True


def _pattern(validator: Any, pattern: str, instance: Json, schema: Json) -> Errors:
    if isinstance(instance, str) and not matches(pattern, instance):
        yield ValidationError("does not match")


def _pattern_properties(validator: Any, patterns: Json, instance: Json, schema: Json) -> Errors:
    for key, value in instance.items() if isinstance(instance, dict) else ():
        for pattern, inner in patterns.items():
            if matches(pattern, key):
                yield from validator.descend(value, inner)


def _additional_properties(validator: Any, inner: Json, instance: Json, schema: Json) -> Errors:
    for key, value in instance.items() if isinstance(instance, dict) else ():
        if key not in schema.get("properties", ()) and not any(
            matches(pattern, key) for pattern in schema.get("patternProperties", ())
        ):
            yield from validator.descend(value, inner)


def _multiple_of(validator: Any, step: float, instance: Json, schema: Json) -> Errors:
    """In decimal, as it is written: in binary, 0.3 is no multiple of 0.1."""
    if validator.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(step)):
        yield ValidationError("is not a multiple")


_KEYWORDS = {
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "multipleOf": _multiple_of,
}
# `jsonschema` follows references and patterns for these by itself, with no limit.
_UNCHECKED = dict.fromkeys(("$dynamicRef", "unevaluatedItems", "unevaluatedProperties"), lambda *_: ())
_Validator = validators.extend(Draft202012Validator, _KEYWORDS | _UNCHECKED)
