"""Gives Python callers the checks that a command's options have, before any work.

An argument's annotation is its rule: `bool`, `int`, `float`, `str`, a `Literal`, or `Annotated[type, rule]`, each with
or without `| None`. A rule takes the name and the value, and returns the value as a plain Python one or refuses it.
pydantic is not used, since its import would add a tenth of a second to `surgery remove` and `gguf-engine run`.
"""

import json
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import fields
from difflib import get_close_matches
from functools import wraps
from inspect import signature
from numbers import Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin

from surgery.support.errors import SurgeryError
from surgery.support.sizes import expand_count, parse_size

Rule = Callable[[str, Any], Any]
_Arguments = ParamSpec("_Arguments")
_Record = TypeVar("_Record")
_Result = TypeVar("_Result")


class UnknownKeywordError(SurgeryError, TypeError):
    """A TypeError too, as Python's own is."""


def checked(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Hold each argument to its annotation, and refuse keywords that the function does not have."""
    declared = signature(function)

    @wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        _check_keywords(keywords, declared.parameters)
        bound = declared.bind(*arguments, **keywords)
        for name, value in bound.arguments.items():
            bound.arguments[name] = _apply(declared.parameters[name].annotation, name, value)
        return function(*bound.args, **bound.kwargs)

    return call


def check_fields(record: Any) -> None:
    """The same for a frozen dataclass, from its `__post_init__`."""
    for field in fields(record):
        object.__setattr__(record, field.name, _apply(field.type, field.name, getattr(record, field.name)))


def takes(
    record: Callable[_Arguments, _Record],
) -> Callable[[Callable[[_Record], _Result]], Callable[_Arguments, _Result]]:
    """Turn a function of one record into a function of the record's fields, which mypy, editors and `help` see."""
    declared = signature(record)

    def decorate(function: Callable[[_Record], _Result]) -> Callable[_Arguments, _Result]:
        @wraps(function)
        def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
            _check_keywords(keywords, declared.parameters)
            return function(record(*arguments, **keywords))

        vars(call)["__signature__"] = declared.replace(return_annotation=signature(function).return_annotation)
        return call

    return decorate


def _check_keywords(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            close = get_close_matches(str(name), known, 1)
            advice = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(known)}."
            raise UnknownKeywordError(f"{name!r} is not an option here. {advice}")


def _apply(annotation: Any, name: str, value: Any) -> Any:
    """A value whose annotation states no rule is left as it is."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return parts[-1](name, value)
    if origin is Literal:
        return choice(*parts)(name, value)
    if origin in (Union, UnionType) and parts[1:] == (NoneType,):
        return None if value is None else _apply(parts[0], name, value)
    rule = {bool: flag, int: whole(), float: number, str: text}.get(annotation)
    return rule(name, value) if rule else value


def _refuse(name: str, wanted: str, value: Any) -> SurgeryError:
    return SurgeryError(f"{name} must be {wanted}, not {value!r:.60}.")


def _plain(value: Any) -> Any:
    """A NumPy scalar as Python's."""
    return value.item() if getattr(value, "shape", None) == () else value


def whole(least: float = -math.inf, most: float = math.inf) -> Rule:
    def rule(name: str, value: Any) -> int:
        value = _plain(value)
        if isinstance(value, bool) or not isinstance(value, int | float) or value % 1 or not least <= value <= most:
            limits = f" of at least {least:,}" if most == math.inf else f" from {least:,} to {most:,}"
            raise _refuse(name, "a whole number" if least == -math.inf else f"a whole number{limits}", value)
        return int(value)

    return rule


def token_count(least: int, most: float = math.inf) -> Rule:
    """A whole number, or text such as "32k"."""
    return lambda name, value: whole(least, most)(name, expand_count(value))


def byte_size(*, decimal: bool = False) -> Rule:
    """Bytes, or text such as "12G". `decimal` is for the size of a file, as in `parse_size`."""

    def rule(name: str, value: Any) -> int:
        typed = value if isinstance(value, str) else str(whole(1)(name, value))
        return parse_size(typed, bare=True, decimal=decimal)

    return rule


def number(name: str, value: Any) -> float:
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, Real):
        raise _refuse(name, "a number", value)
    return value if isinstance(value, int) else float(value)


def probability(name: str, value: Any) -> float:
    value = number(name, value)
    if not 0 <= value < 1:
        raise _refuse(name, "at least 0 and less than 1", value)
    return value


def flag(name: str, value: Any) -> bool:
    if _plain(value) not in (True, False, None):
        raise _refuse(name, "True or False", value)
    return bool(value)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise _refuse(name, "text", value)
    return str(value)


def choice(*choices: str) -> Rule:
    def rule(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise _refuse(name, f"one of {', '.join(choices)}", value)
        return str(value)

    return rule


def path(name: str, value: Any) -> str | Path:
    """With `~` expanded. Text stays text, since it may be an `hf:` name."""
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise _refuse(name, "a path", value)
    expanded = os.path.expanduser(value)  # noqa: PTH111 - unlike Path's, it leaves an unknown ~name as it is
    return expanded if isinstance(value, str) else Path(expanded)


def path_or_object(name: str, value: Any) -> Any:
    """For an argument that may also be the open file or the parsed document."""
    return path(name, value) if isinstance(value, str | os.PathLike | Real | bytes | list) else value


def several(each: Rule) -> Rule:
    """A tuple, from any iterable or from one value."""

    def rule(name: str, value: Any) -> tuple[Any, ...]:
        value = _plain(value)
        values = value if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
        return tuple(each(f"each of {name}", item) for item in values)

    return rule


def listed(each: Rule) -> Rule:
    """The same, where one text may also list several values, with commas between them."""

    def rule(name: str, value: Any) -> tuple[Any, ...]:
        items = several(lambda _, item: item.split(",") if isinstance(item, str) else [item])(name, value)
        return several(each)(name, [word for words in items for word in words])

    return rule


def keywords(**rules: Rule) -> Rule:
    """A dict with some of these keys. None stands for a key's default."""

    def rule(name: str, value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise _refuse(name, "a dict", value)
        _check_keywords(value, rules)
        return {key: rules[key](key, item) for key, item in value.items() if item is not None}

    return rule


def _json_object(name: str, value: Any) -> dict[str, Any]:
    """A copy, as it will be read back from a file."""
    try:
        copy = json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        copy = None
    if not isinstance(copy, dict):
        raise _refuse(name, "a dict of plain values and finite numbers", value)
    return copy


def by_block(name: str, value: Any) -> dict[int, Any]:
    if not isinstance(value, Mapping):
        raise _refuse(name, "a dict by block number", value)
    return {whole(0)(f"each key of {name}", block): item for block, item in value.items()}


PathName = Annotated[str | Path, path]
Paths = Annotated[str | Path | Sequence[str | Path], several(path)]
Memory = Annotated[int, byte_size()]
Count = Annotated[int, whole(1)]
JsonObject = Annotated[Mapping[str, Any], _json_object]
KvContext = Annotated[int, token_count(1, 1 << 32)]
