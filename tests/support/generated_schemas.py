"""Seeded JSON Schemas, each with a value that fits it."""

import json
import random

_WORDS = ["Paris", "", 'a "b" \\', "é🙂", "two\nlines", "12", "x, y]}", "null"]
_KEYS = ["a", "ab", "b/c", "d~", "kind", "é"]


def _tree(leaf):
    pair = {"op": {"const": "add"}, "p": {"$ref": "#/$defs/Tree"}, "q": {"$ref": "#/$defs/Tree"}}
    return {"oneOf": [_object(pair, list(pair)), _object({"op": {"const": "leaf"}, "v": leaf}, ["op", "v"])]}


def _object(properties, required):
    return {"type": "object", "properties": properties, "required": required}


def _scalar(rng):
    word, low = rng.choice(_WORDS), rng.choice([-500, 1, 1000])
    return rng.choice(
        [
            ({"type": "string"}, word),
            ({"type": "string", "minLength": 5, "maxLength": 12}, "é" * 3 + word[:6].ljust(2)),
            ({"type": "string", "default": "usual"}, word),
            ({"type": "string", "format": "date"}, "2024-11-30"),
            ({"type": "string", "format": "date-time"}, "2024-11-30T23:59:01Z"),
            ({"type": "string", "format": "email"}, "me@b.org"),
            ({"type": "string", "format": "uuid"}, "123e4567-e89b-12d3-a456-426614174000"),
            ({"type": "string", "pattern": r"^.*\.json$"}, "a.js.json"),
            ({"type": "string", "pattern": r"^(cat|dog)s?-\d{3}[A-Z]+$"}, "dogs-123XY"),
            ({"type": "boolean"}, rng.random() < 0.5),
            ({"enum": ["up", "upper", "down", 'q"']}, rng.choice(["up", "upper", "down", 'q"'])),
            ({"enum": [1, 12, 3.5, None, "one"]}, rng.choice([1, 12, 3.5, None, "one"])),
            ({"const": "fixed"}, "fixed"),
            ({"type": "integer"}, low * 37),
            ({"type": "integer", "minimum": low, "maximum": low + 400}, low + 234),
            ({"type": "integer", "multipleOf": 997, "minimum": 1}, 997 * 53),
            ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, 0.0625),
            ({"type": "number"}, -1.5e-07),
            ({"anyOf": [{"type": "string"}, {"type": "null"}]}, rng.choice([None, "none"])),
            ({"allOf": [{"type": "integer"}, {"minimum": 10}]}, 42),
        ]
    )


def _any(rng, depth):
    kind = rng.random() if depth else 1
    if kind < 0.15:
        return _members(rng, depth - 1)
    if kind < 0.3:
        (schema, value), least = _any(rng, depth - 1), rng.randint(0, 2)
        return {"type": "array", "items": schema, "minItems": least}, [value] * rng.randint(least, 2)
    if kind < 0.35:
        (first, one), (second, two) = _scalar(rng), _scalar(rng)
        return {"type": "array", "prefixItems": [first, second], "minItems": 2, "maxItems": 2}, [one, two]
    if kind < 0.4:
        schema, value = _scalar(rng)
        return {"type": "object", "additionalProperties": schema}, {"k": value, "kk": value}
    if kind < 0.44:
        return {}, {"x": [1, {"y": None}]}
    if kind < 0.48:
        leaf = {"op": "leaf", "v": True}
        return {"$ref": "#/$defs/Tree"}, {"op": "add", "p": leaf, "q": leaf}
    return _scalar(rng)


def _members(rng, depth):
    members = {key: _any(rng, depth) for key in sorted(rng.sample(_KEYS, rng.randint(1, 3)))}
    required = [key for key in members if rng.random() < 0.6]
    schema = _object({key: schema for key, (schema, _) in members.items()}, required)
    return schema, {key: value for key, (_, value) in members.items() if key in required or rng.random() < 0.7}


def schema_and_value(seed, longest=90):
    """The value takes at most `longest` characters of JSON."""
    rng = random.Random(seed)
    while True:
        schema, value = _members(rng, 2)
        if 15 < len(json.dumps(value)) <= longest:
            return schema | ({"$defs": {"Tree": _tree({"type": "boolean"})}} if "Tree" in str(schema) else {}), value
