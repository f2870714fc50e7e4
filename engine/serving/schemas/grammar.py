"""A JSON Schema as a grammar for llguidance, in which an object's keys come in any order.

llguidance's own translation holds keys to the schema's order, so a model that begins with a later key loses the earlier
ones. It is used for strings and multiples alone. A rule here is for a value that fits several subschemas at once.
"""

import json
from collections.abc import Iterable, Iterator
from decimal import Decimal

from llguidance import LLMatcher

from engine.serving.schemas import numerals
from engine.serving.schemas.schema import FORMATS, MOST_CHARACTERS, Json, Schema
from engine.serving.schemas.validation import fits, matches

_Parts = list[dict[str, Json]]
_Taken = frozenset[tuple[int, str]]  # the unions and lists of values from which one has been chosen

# Its tokens are not the model's, so it must not insist on its own way of dividing the text that it can foresee. More
# room for spaces would let a weak model write them until its budget ends.
_HEAD = '%llguidance {"no_forcing": true}\nCOMMA: /, ?/\nCOLON: /: ?/\n'
_OPTIONS = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
_ANY_KEY = r'/"([^"\\\x00-\x1F\x7F]|\\(["\\\/bfnrt]|u[0-9a-fA-F]{4}))*"/'
_MOST_RULES = 20_000  # unions that hold at once multiply
# Rules that each name the next. llguidance follows them by recursion, and some thousands overflow its stack.
_MOST_CHAINED = 400

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_ON_SCALARS = {"type", "enum", "const", "multipleOf", "pattern", "minLength", "maxLength", *_BOUNDS}
_ADDING_KEYS = {"if", "dependentRequired", "dependentSchemas", "unevaluatedProperties", "$dynamicRef"}
_UNENFORCED = {"not", "uniqueItems", "contains", "propertyNames", "unevaluatedItems", *_ADDING_KEYS}
_KEYWORDS = {
    *("anyOf", "oneOf", "format", "items", "prefixItems", "minItems", "maxItems", "properties", "required"),
    *("patternProperties", "additionalProperties", "minProperties", "maxProperties", *_ON_SCALARS, *_UNENFORCED),
}

# An object's rules pass on 64 bits: one for each key that has been written, and two counts. Past that many keys, the
# required ones keep their order among themselves, and the optional ones are not kept from coming twice.
_KEY_BITS, _LATE_REQUIRED, _OTHERS, _MOST_COUNTED = 46, "[46:55]", "[55:64]", 511


class TooComplexError(Exception):
    """The message says how."""


class Grammar:
    """`text` is None if no value fits. It allows nothing more than the schema does, but for `loosened` and overlaps.

    Those are a value that fits two branches of a `oneOf`, and a key that two entries of an object describe.
    """

    def __init__(self, schema: Schema, *, is_arguments: bool) -> None:
        self.loosened: set[str] = set()  # the keywords that were left out
        self._schema, self._is_arguments = schema, is_arguments
        self._chained = 0
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._values: dict[tuple[frozenset[int], _Taken], tuple[str | None, _Parts]] = {}  # parts keep their ids alive
        try:
            start = self._value([schema.root])
        except (RecursionError, TimeoutError):
            raise TooComplexError("it is nested too deeply, or a pattern takes too long") from None
        self.text = start and "\n".join([f"{_HEAD}start: {start}", *self._lines])

    def _value(self, schemas: list[Json], taken: _Taken = frozenset()) -> str | None:
        """The name of the rule for what fits them all, or None if nothing does."""
        if (found := self._schema.conjuncts(schemas)) is None:
            return None
        parts = [part for part in found if not _KEYWORDS.isdisjoint(part)]
        key = frozenset(map(id, parts)), taken
        if key not in self._values:
            if len(self._values) + len(self._lines) > _MOST_RULES:
                raise TooComplexError("its unions have too many combinations")
            name = f"value{len(self._values)}"
            self._values[key] = name, parts  # first, since a value may hold its like
            ways = [way for way in self._ways(parts, taken) if way]
            self._lines.append(f"{name}: {' | '.join(ways) or name}")
            if not ways:
                self._values[key] = None, parts
        return self._values[key][0]

    def _ways(self, parts: _Parts, taken: _Taken) -> Iterable[str | None]:
        if any(part.get("not") in ({}, True) for part in parts):
            return []
        for part in parts:
            self.loosened |= _UNENFORCED & part.keys()
            for key in ("anyOf", "oneOf"):
                if key in part and (id(part), key) not in taken:
                    return [self._value([*parts, branch], taken | {(id(part), key)}) for branch in part[key]]
        lists = [(part, key) for part in parts for key in ("const", "enum") if key in part]
        if lists and (id(lists[0][0]), lists[0][1]) not in taken:
            return self._listed(parts, taken, *lists[0])
        kinds = [kind for kind in _TYPES if all(_has_type(part, kind) for part in parts)]
        return [self._of_type(kind, parts) for kind in kinds if kind != "integer" or "number" not in kinds]

    def _of_type(self, kind: str, parts: _Parts) -> str | None:
        match kind:
            case "null":
                return '"null"'
            case "boolean":
                return '"true" | "false"'
            case "string":
                return self._string(parts)
            case "array":
                return self._array(parts)
            case "object":
                return self._object(parts)
        return self._number(parts, kind)

    def _listed(self, parts: _Parts, taken: _Taken, source: Json, key: str) -> Iterator[str | None]:
        others = [{k: part[k] for k in _ON_SCALARS & part.keys() if part is not source or k != key} for part in parts]
        values = source[key] if key == "enum" else [source[key]]
        spellings = []
        for value in (value for value in values if fits({"allOf": others}, value)):
            if isinstance(value, dict | list):
                yield self._value([*parts, _only(value)], taken | {(id(source), key)})
            else:
                spellings += _spellings(value)
        if spellings:
            yield self._named("LISTED", " | ".join(map(_literal, dict.fromkeys(spellings))))

    def _string(self, parts: _Parts) -> str | None:
        rules: list[Json] = [{"minLength": _most(parts, "minLength")}]
        rules += [{"maxLength": min(part["maxLength"], MOST_CHARACTERS)} for part in parts if "maxLength" in part]
        rules += [{"format": part["format"]} for part in parts if part.get("format") in FORMATS]
        for pattern in (part["pattern"] for part in parts if "pattern" in part):
            if _problem({"type": "string", "pattern": pattern}):
                self.loosened.add("pattern")
            else:
                rules.append({"pattern": pattern})
        schema = {"type": "string", "allOf": rules}
        if rules != [{"minLength": 0}] and "Unsatisfiable" in _problem(schema):
            return None
        return self._named("string", _by_llguidance(schema))

    def _number(self, parts: _Parts, kind: str) -> str | None:
        if any("multipleOf" in part for part in parts):
            rules = [{key: part[key]} for part in parts for key in (*_BOUNDS, "multipleOf") if key in part]
            wide = [rule for rule in rules if any(abs(rule.get(key, 0)) > 2**53 for key in _BOUNDS)]
            schema = {"type": kind, "allOf": [rule for rule in rules if rule not in wide]}
            if not (problem := _problem(schema)):
                self.loosened.update(*wide)
                return self._named("multiple", _by_llguidance(schema))
            if "Unsatisfiable" in problem:
                return None
            self.loosened.add("multipleOf")
        terminal = numerals.between(parts, is_integer=kind == "integer")
        return terminal and self._named("NUMBER", terminal)

    def _array(self, parts: _Parts) -> str | None:
        least, most = _most(parts, "minItems"), _least(parts, "maxItems")
        items: list[str] = []
        for index in range(max((len(part.get("prefixItems", ())) for part in parts), default=0) + 1):
            inside = [part.get("prefixItems", ())[index : index + 1] or [part.get("items", True)] for part in parts]
            if index == most or not (item := self._value([schema for (schema,) in inside])):
                most = index
                break
            items.append(item)
        if most is not None and least > most:
            return None
        if not items:
            return '"[" "]"'
        rest = ""
        if most is None or most > len(items):  # the last of them stands for all later ones
            upper = "" if most is None or most > MOST_CHARACTERS else most - len(items)
            rest = f"(COMMA {items[-1]}){{{max(0, least - len(items))},{upper}}}"
        items[1:] = [f"COMMA {item}" for item in items[1:]]
        self._chained += max(0, len(items[least:]) - 1)
        if self._chained > _MOST_CHAINED:
            raise TooComplexError("it has too many optional prefixItems")
        for item in reversed(items[least:]):
            rest = self._named("items", f"{item} {rest}") + "?"
        return f'"[" {" ".join(items[:least])} {rest} "]"'

    def _object(self, parts: _Parts) -> str | None:
        required = list(dict.fromkeys(key for part in parts for key in part.get("required", ())))
        keys = list(dict.fromkeys([*required, *(key for part in parts for key in part.get("properties", ()))]))
        if len(required) > _MOST_COUNTED:
            raise TooComplexError("an object requires too many keys")
        members = []
        for key in keys:
            if value := self._value([schema for part in parts for schema in _describing(part, key)]):
                members.append(f"{_literal(_spellings(key)[0])} COLON {value}")
            elif key in required:
                return None
        others = list(self._other_members(parts, keys))
        least, most = _most(parts, "minProperties") - len(required), _least(parts, "maxProperties")
        most = None if most is None else most - len(required)
        if (most is not None and most < max(least, 0)) or (not others and least > len(members) - len(required)):
            return None
        if others and not members and least <= 0 and most is None:  # as a loop, there is no limit to their number
            member = self._named("member", " | ".join(others))
            return f'"{{" ({member} (COMMA {member})*)? "}}"'
        if least > _MOST_COUNTED or (most or 0) > _MOST_COUNTED:
            self.loosened.add("minProperties" if least > _MOST_COUNTED else "maxProperties")
            least, most = min(least, _MOST_COUNTED), None
        return self._in_any_order(members[: len(required)], members[len(required) :], others, least, most)

    def _other_members(self, parts: _Parts, keys: list[str]) -> Iterator[str]:
        """Those whose keys the schema does not name."""
        is_open = self._takes_any_key(parts)
        for pattern in dict.fromkeys(pattern for part in parts for pattern in part.get("patternProperties", ())):
            key = {"type": "string", "pattern": pattern}
            if _problem(key):
                self.loosened.add("patternProperties")
                key = {"type": "string"}
            inside = [
                part.get("patternProperties", {}).get(pattern, part.get("additionalProperties")) for part in parts
            ]
            if value := self._value([schema for schema in inside if schema is not None]):
                yield f"{self._named('string', _by_llguidance(key))} COLON {value}"
        if is_open and (value := self._value([part.get("additionalProperties", True) for part in parts])):
            named = " | ".join(_literal(_spellings(key)[0]) for key in keys)
            yield f"{self._named('KEY', f'{_ANY_KEY} & ~({named})') if keys else self._string([])} COLON {value}"

    def _takes_any_key(self, parts: _Parts) -> bool:
        """A model is kept to the keys that are listed, unless the schema suggests that the list is not whole."""
        if any(key in part for part in parts for key in ("additionalProperties", "minProperties", *_ADDING_KEYS)):
            return True
        lists = [part["properties"] for part in parts if "properties" in part]
        if len(lists) != 1:
            return bool(lists) or not any("patternProperties" in part for part in parts)
        if not lists[0]:  # of a tool it means no arguments, and elsewhere any object
            return not self._is_arguments or lists[0] is not self._schema.root.get("properties")
        return any(key not in lists[0] for part in parts for key in part.get("required", ()))

    def _in_any_order(
        self, required: list[str], optional: list[str], others: list[str], least: int, most: int | None
    ) -> str:
        """`least` and `most` count the members that are not required."""
        name = f"members{len(self._lines)}"
        first_bit, end_bit = min(len(required), _KEY_BITS), min(len(required) + len(optional), _KEY_BITS)
        has_room = "true" if most is None else f"not({_has_written(most, first_bit, end_bit)})"
        ways = []
        for at, member in enumerate([*required, *optional, *others]):
            if at < first_bit:
                ways.append(f"{member} {name}::set_bit({at}) %if bit_clear({at})")
            elif at < len(required):
                ways.append(f"{member} {name}::incr({_LATE_REQUIRED}) %if eq({_LATE_REQUIRED}, {at - _KEY_BITS})")
            elif at < end_bit:
                ways.append(f"{member} {name}::set_bit({at}) %if and(bit_clear({at}), {has_room})")
            else:
                ways.append(f"{member} {name}::incr({_OTHERS}) %if {has_room}")
        is_whole = _has_written(max(least, 0), first_bit, end_bit)
        if required:
            is_whole = (
                f"and({is_whole}, and(is_ones([0:{first_bit}]), eq({_LATE_REQUIRED}, {len(required) - first_bit})))"
            )
        ending = f'"}}" %if {is_whole}'
        # The comma is a part of each way, so that there is none when no key is left.
        self._lines += [
            f"{name}_first::_: {' | '.join([ending, *ways])}",
            f"{name}::_: {' | '.join([ending, *(f'COMMA {way}' for way in ways)])}",
        ]
        return f'"{{" {name}_first::0'

    def _named(self, kind: str, definition: str) -> str:
        """A kind in capitals is a terminal."""
        if (kind, definition) not in self._names:
            self._names[kind, definition] = name = f"{kind}{len(self._names)}"
            self._lines.append(f"{name}: {definition}")
        return self._names[kind, definition]


def _has_written(count: int, first_bit: int, end_bit: int) -> str:
    """The condition that so many optional members have been, with these bits or without any."""
    condition = f"ge({_OTHERS}, {count})"
    for bits in range(1, min(count, end_bit - first_bit) + 1):
        condition = (
            f"or({condition}, and(bit_count_ge([{first_bit}:{end_bit}], {bits}), ge({_OTHERS}, {count - bits})))"
        )
    return condition


def _by_llguidance(schema: Json) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _OPTIONS})


def _problem(schema: Json) -> str:
    return LLMatcher.validate_grammar(f"start: {_by_llguidance(schema)}")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _spellings(scalar: Json) -> list[str]:
    if not isinstance(scalar, float):
        return [json.dumps(scalar, ensure_ascii=False)]
    exact = Decimal(repr(scalar)).normalize()
    return [repr(scalar), f"{exact:f}", *([f"{exact:e}"] if "e" in repr(scalar) else [])]


def _only(container: Json) -> Json:
    """The schema that one array or object fits."""
    if isinstance(container, list):
        items = [{"const": item} for item in container]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    properties = {key: {"const": item} for key, item in container.items()}
    return {"type": "object", "properties": properties, "required": list(container), "additionalProperties": False}


def _has_type(part: Json, kind: str) -> bool:
    kinds = part.get("type", _TYPES)
    kinds = [kinds] if isinstance(kinds, str) else kinds
    return kind in kinds or (kind == "integer" and "number" in kinds)


def _describing(part: Json, key: str) -> list[Json]:
    found = [inner for pattern, inner in part.get("patternProperties", {}).items() if matches(pattern, key)]
    if key in part.get("properties", ()):
        found.append(part["properties"][key])
    return found or [part.get("additionalProperties", True)]


def _most(parts: _Parts, key: str) -> int:
    return max((int(part[key]) for part in parts if key in part), default=0)


def _least(parts: _Parts, key: str) -> int | None:
    return min((int(part[key]) for part in parts if key in part), default=None)
