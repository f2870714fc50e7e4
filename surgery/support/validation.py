"""Holds a value to a type with pydantic, and puts the first fault into one sentence.

pydantic is slow to import, so a type states its rules with the marks below, in `Annotated`, and it is imported only
when something is validated.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal

from surgery.support.errors import SurgeryError

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails, SchemaValidator

# By pydantic's name for an error, and filled in from its context.
_WANTED = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "a string",
    "list_type": "a list",
    "dict_type": "an object",
    "dataclass_type": "an object",
    "literal_error": "{expected}",
    "greater_than": "over {gt}",
    "greater_than_equal": "at least {ge}",
    "less_than": "under {lt}",
    "less_than_equal": "at most {le}",
    "too_short": "of length at least {min_length}",
    "too_long": "of length at most {max_length}",
    "string_too_short": "of length at least {min_length}",
    "string_too_long": "of length at most {max_length}",
    "string_pattern_mismatch": "of the form {pattern}",
    "wanted": "{wanted}",
}


class InvalidValueError(SurgeryError):
    def __init__(self, where: str, problem: str, kind: str) -> None:
        super().__init__(where, problem, kind)
        self.where = where  # such as rows[3].kld
        self.problem = problem  # such as "must be a number, not null"
        self.kind = kind  # pydantic's name for the error, such as "missing"

    def __str__(self) -> str:
        return f"{self.where} {self.problem}."


def parse(kind: Any, value: Any, name: str = "") -> Any:
    """`value` as pydantic makes it for the type `kind`, strictly: "1" is no number, and 1 is not true.

    A refusal calls the whole value `name`, and quotes what was wrong as JSON.
    """
    from pydantic_core import ValidationError

    try:
        return _validator(kind).validate_python(value, strict=True)
    except ValidationError as error:
        raise translate(error.errors()[0], name) from None


def translate(error: "ErrorDetails", name: str = "") -> InvalidValueError:
    steps = [f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in error["loc"] if step != "[key]"]
    where = "".join([name, *steps]).removeprefix(".")
    kind, context = error["type"], error.get("ctx", {})
    if kind == "missing":
        problem = "is missing"
    elif kind in _WANTED:
        found = context.get("actual_length") or as_json(error["input"])
        problem = f"must be {_WANTED[kind].format(**context)}, not {found}"
    elif kind == "value_error":
        problem = str(context["error"])
    else:
        problem = f"is not valid ({error['msg']})"
    return InvalidValueError(where, problem, kind)


def as_json(value: Any) -> str:
    """Short, however large the value."""
    if isinstance(value, list | dict) and value:
        return "that list" if isinstance(value, list) else "that object"
    return json.dumps(value[:40] if isinstance(value, str) else value, default=repr)[:60]


@cache
def _validator(kind: Any) -> "SchemaValidator":
    from pydantic import TypeAdapter
    from pydantic_core import SchemaValidator

    return SchemaValidator(_failing_fast(TypeAdapter(kind).core_schema))


def _failing_fast(schema: Any) -> Any:
    """Left alone, pydantic keeps an error for each bad item, which takes many times the memory of the input."""
    if isinstance(schema, list):
        return [_failing_fast(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {key: _failing_fast(part) for key, part in schema.items()}
    if schema.get("type") in ("list", "dict"):
        copy["fail_fast"] = True
    return copy


class Spec:
    """pydantic's `Field`: a description for the JSON Schema, and constraints such as `ge` and `pattern`."""

    __is_annotated_types_grouped_metadata__ = True  # so pydantic iterates over it

    def __init__(self, description: str | None = None, **constraints: Any) -> None:
        self._description, self._constraints = description, constraints

    def __iter__(self) -> Iterator[Any]:
        import pydantic

        yield from pydantic.Field(**self._constraints).metadata
        if self._description:
            yield pydantic.Field(description=self._description)


@dataclass(frozen=True)
class Wanted:
    """Words for all the rules before it, which a refusal gives in place of the one that was broken."""

    words: str

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core.core_schema import custom_error_schema

        return custom_error_schema(
            handler(source), "wanted", custom_error_message="{wanted}", custom_error_context={"wanted": self.words}
        )


@dataclass(frozen=True, eq=False)
class Invariant:
    """A rule that no constraint can state, for a value that has its type."""

    holds: Callable[[Any], object]
    problem: str  # such as "must not be empty"
    schema: Mapping[str, Any]  # the same rule in JSON Schema

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core.core_schema import no_info_after_validator_function

        return no_info_after_validator_function(self._check, handler(source))

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Any) -> Any:
        return {**handler(core_schema), **self.schema}

    def _check(self, value: Any) -> Any:
        if not self.holds(value):
            raise ValueError(self.problem)
        return value


@dataclass(frozen=True)
class CheckedAs:
    """The type that a value is held to, where that is not the one that mypy should see."""

    kind: Any

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return handler.generate_schema(self.kind)


def one_of(*values: object) -> CheckedAs:
    return CheckedAs(Literal[values])


def with_keys(*keys: str) -> Invariant:
    """For a TypedDict in which they are optional."""
    return Invariant(lambda value: value.keys() >= set(keys), f"must have {', '.join(keys)}", {"required": list(keys)})


# A constraint on a string's length would refuse the lone surrogates of a file name that is not UTF-8.
NotEmpty = Annotated[str, Invariant(bool, "must not be empty", {"minLength": 1})]
