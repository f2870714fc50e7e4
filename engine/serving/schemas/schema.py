"""A client's JSON Schema: its limits, its modern form, and what it says of one place."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import jsonschema

from surgery.support.errors import SurgeryError

Json = Any
Path = tuple[str | int, ...]

MOST_VALUES = 20_000
MOST_CHARACTERS = 1 << 20
MOST_DEPTH = 64
MOST_SUBSCHEMAS = 2_000  # in one schema

FORMATS = {  # those that llguidance knows, each with a value to close with. Any other is only an annotation.
    "date": "1970-01-01",
    "time": "00:00:00Z",
    "date-time": "1970-01-01T00:00:00Z",
    "duration": "PT0S",
    "email": "a@example.invalid",
    "hostname": "example.invalid",
    "ipv4": "0.0.0.0",
    "ipv6": "::",
    "uuid": "00000000-0000-0000-0000-000000000000",
    "uri": "about:blank",
}

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_BRANCHES = ("allOf", "anyOf", "oneOf")
_SINGLE = (
    "items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames", "unevaluatedItems",
    "unevaluatedProperties",
)  # fmt: skip


class Schema:
    """Checked when it is made. `what` names it in errors."""

    def __init__(self, given: Json, what: str) -> None:
        self.what = what
        self.root = _rewritten(given, _modern)
        self._all = list(_within(self.root))
        if len(self._all) > MOST_SUBSCHEMAS:
            raise SurgeryError(
                f"{what} has {len(self._all):,} subschemas, and the limit is {MOST_SUBSCHEMAS:,}. Simplify it."
            )
        self._check_draft()
        self._referred = self._references()

    @property
    def excess(self) -> str | None:
        """What it has too much of to be enforced."""

        def most(*keys: str) -> int:
            return max(len(schema.get(key, ())) for schema in self._all for key in keys)

        referring = (target for target in self._referred.values() if any("$ref" in s for s in _within(target)))
        patterns = (pattern for s in self._all for pattern in (s.get("pattern", ""), *s.get("patternProperties", ())))
        counts = [
            (sum(map(_levels, referring)), 400, "levels of definitions that refer to others"),
            (most("properties", "required"), 400, "properties in one object"),
            (most("patternProperties"), 16, "patternProperties in one object"),
            (most("enum"), 1_000, "values in one enum"),
            (sum(map(len, patterns)), 8_000, "characters of patterns"),
        ]
        return next((f"{n:,} {name}, and the limit is {limit:,}" for n, limit, name in counts if n > limit), None)

    def conjuncts(self, schemas: list[Json]) -> list[dict[str, Json]] | None:
        """These and all that `allOf` and `$ref` add. None if one is `false`, or is defined only by itself."""
        found: dict[int, dict[str, Json]] = {}

        def add(schema: Json, within: tuple[int, ...]) -> bool:
            if isinstance(schema, bool):
                return schema
            if id(schema) in found:
                return id(schema) not in within
            found[id(schema)] = schema
            added = [*schema.get("allOf", ()), *([self._referred[schema["$ref"]]] if "$ref" in schema else [])]
            return all(add(other, (*within, id(schema))) for other in added)

        return list(found.values()) if all(add(schema, ()) for schema in schemas) else None

    @cached_property
    def always_closes(self) -> bool:
        """Whether any beginning is sure to get a valid ending. If not, nothing is sent until there is one."""
        unsure = {"pattern", "patternProperties", "multipleOf", "minProperties", "oneOf"}
        filling = 1  # more than the longest ending, in units of some dozens of bytes
        for schema in self._all:
            listed = len(json.dumps([schema.get(key) for key in ("enum", "const", "default")]))
            filling *= max(1, schema.get("minItems", 1)) * max(1, schema.get("minLength", 1) // 16, listed // 256)
        return filling <= 64 and all(map(unsure.isdisjoint, self._all)) and self.inlined(500) is not self.root

    def at(self, path: Sequence[str | int]) -> list[dict[str, Json]]:
        """The subschemas that may describe the value at `path`, from every branch of a union."""
        found = self._spread([self.root])
        for step in path:
            found = self._spread([inner for schema in found for inner in _inside(schema, step)])
        return found

    def inlined(self, room: int = MOST_SUBSCHEMAS) -> Json:
        """Without references, for templates that do not follow them. As it is, if that would be endless or huge."""

        def inline(schema: dict[str, Json]) -> dict[str, Json]:
            nonlocal room
            if (room := room - 1) < 0:
                raise RecursionError
            target = _rewritten(self._referred[schema.pop("$ref")], inline) if "$ref" in schema else {}
            merged = target | schema if isinstance(target, dict) else schema
            return {key: value for key, value in merged.items() if key not in ("$defs", "definitions")}

        try:
            return _rewritten(self.root, inline)
        except RecursionError:
            return self.root

    def _spread(self, schemas: list[Json]) -> list[dict[str, Json]]:
        found: dict[int, dict[str, Json]] = {}
        waiting = schemas[::-1]
        while waiting:
            if isinstance(schema := waiting.pop(), dict) and id(schema) not in found:
                found[id(schema)] = schema
                waiting += [branch for key in _BRANCHES for branch in schema.get(key, ())][::-1]
                waiting += [self._referred[schema["$ref"]]] if "$ref" in schema else []
        return list(found.values())

    def _check_draft(self) -> None:
        try:
            jsonschema.Draft202012Validator.check_schema(self.root, format_checker=None)
        except jsonschema.SchemaError as error:
            where, problem = pointer(tuple(error.path))[:200], error.message[:200]
            raise SurgeryError(f"{self.what} is not a valid JSON Schema: at {where!r}, {problem}.") from None

    def _references(self) -> dict[str, Json]:
        places, referred = set(map(id, self._all)), {}
        for reference in (schema["$ref"] for schema in self._all if "$ref" in schema):
            target = self.root if reference == "#" or reference.startswith("#/") else None
            for step in unquote(reference).split("/")[1:]:
                children = {str(at): item for at, item in enumerate(target)} if isinstance(target, list) else target
                key = step.replace("~1", "/").replace("~0", "~")
                target = children.get(key) if isinstance(children, dict) else None
            if id(target) not in places and not isinstance(target, bool):
                raise SurgeryError(
                    f"{self.what} refers to {reference[:200]!r}, which is not a part of it, and nothing is fetched. "
                    "Put that schema under $defs, and refer to it as #/$defs/NAME."
                )
            referred[reference] = target
        return referred


def check_size(value: Json, what: str, most_values: int = MOST_VALUES) -> None:
    """Refuses what is too large, or is not JSON, having looked at no more of it than the limits allow."""
    level, values, characters = [value], 1, 0
    for _ in range(MOST_DEPTH):
        containers = [item for item in level if isinstance(item, dict | list)]
        values += sum(map(len, containers))
        characters += sum(len(item) for item in level if isinstance(item, str))
        if values > most_values or characters > MOST_CHARACTERS:
            break
        level = [
            inner for item in containers for inner in ([*item, *item.values()] if isinstance(item, dict) else item)
        ]
    if level:
        raise SurgeryError(
            f"{what} is too large: the limits are {most_values:,} values, {MOST_CHARACTERS:,} characters and "
            f"{MOST_DEPTH} levels. Send less."
        )
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError):
        raise SurgeryError(
            f"{what} holds a number that is not finite or text that is not Unicode. Give JSON."
        ) from None


def pointer(path: Path) -> str:
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)


def _children(schema: dict[str, Json]) -> Iterator[Json]:
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            yield from value.values()
        elif key in (*_BRANCHES, "prefixItems") and isinstance(value, list):
            yield from value
        elif key in _SINGLE:
            yield value


def _within(schema: Json) -> Iterator[dict[str, Json]]:
    if isinstance(schema, dict):
        yield schema
        for child in _children(schema):
            yield from _within(child)


def _levels(schema: Json) -> int:
    return 1 + max(map(_levels, _children(schema)), default=0) if isinstance(schema, dict) else 0


def _rewritten(schema: Json, change: Callable[[dict[str, Json]], dict[str, Json]]) -> Json:
    """A copy, with `change` applied to a copy of each subschema, innermost first."""
    if isinstance(schema, list):
        return [_rewritten(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            copy[key] = {name: _rewritten(item, change) for name, item in value.items()}
        elif key in (*_BRANCHES, *_SINGLE, "prefixItems", "additionalItems"):
            copy[key] = _rewritten(value, change)
    return change(copy)


def _modern(schema: dict[str, Json]) -> dict[str, Json]:
    """In the words of draft 2020-12, and without what says nothing or would change how the rest is read."""
    for key in ("$schema", "$id", "x-guidance"):
        schema.pop(key, None)
    for key, vacuous in (("uniqueItems", False), ("propertyNames", {"type": "string"})):
        if schema.get(key) == vacuous:
            del schema[key]
    rest = schema.pop("additionalItems", True)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], rest
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if schema.get("nullable") is True and isinstance(schema.get("type"), str) and schema["type"] != "null":
        schema["type"] = [schema["type"], "null"]  # OpenAPI's word
    if isinstance(dependencies := schema.pop("dependencies", None), dict):
        schema["dependentSchemas"] = {
            key: {"required": needs} if isinstance(needs, list) else _rewritten(needs, _modern)
            for key, needs in dependencies.items()
        }
    return schema


def _inside(schema: dict[str, Json], step: str | int) -> list[Json]:
    if isinstance(step, int):
        first = schema.get("prefixItems", ())
        return [first[step] if step < len(first) else schema.get("items")]
    if step in schema.get("properties", ()):
        return [schema["properties"][step]]
    return [*schema.get("patternProperties", {}).values(), schema.get("additionalProperties")]
