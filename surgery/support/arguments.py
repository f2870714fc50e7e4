"""Gives Python callers the checks that a command's options have, before any work.

A rule takes an argument's name and value, and returns the value as a plain Python one or refuses it.
"""

import json
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from difflib import get_close_matches
from functools import wraps
from inspect import Parameter, signature
from numbers import Real
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from surgery.support.errors import SurgeryError
from surgery.support.sizes import expand_count, parse_size

Rule = Callable[[str, Any], Any]
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class UnknownKeywordError(SurgeryError, TypeError):
    """A TypeError too, as Python's own is."""


def checked(**rules: Rule) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Apply each rule to the function's argument of that name, and refuse keywords that it does not have."""

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        declared = signature(function)
        parameters = declared.parameters
        takes_any = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values())

        @wraps(function)
        def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
            if not takes_any:
                check_keywords(keywords, parameters)
            bound = declared.bind(*arguments, **keywords)
            for name, rule in rules.items():
                if name in bound.arguments:
                    bound.arguments[name] = _apply(rule, parameters[name], bound.arguments[name])
            return function(*bound.args, **bound.kwargs)

        return call

    return decorate


def check_fields(record: Any, **rules: Rule) -> None:
    """The same for a frozen dataclass, from its `__post_init__`."""
    parameters = signature(type(record)).parameters
    for name, rule in rules.items():
        object.__setattr__(record, name, _apply(rule, parameters[name], getattr(record, name)))


def check_keywords(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            close = get_close_matches(str(name), known, 1)
            advice = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(known)}."
            raise UnknownKeywordError(f"{name!r} is not an option here. {advice}")


def _apply(rule: Rule, parameter: Parameter, value: Any) -> Any:
    """None is left alone where the annotation allows it."""
    return None if value is None and "None" in str(parameter.annotation) else rule(parameter.name, value)


def _refuse(name: str, wanted: str, value: Any) -> SurgeryError:
    return SurgeryError(f"{name} must be {wanted}, not {value!r:.60}.")


def _plain(value: Any) -> Any:
    """A NumPy scalar as Python's."""
    return value.item() if getattr(value, "shape", None) == () else value


def whole(least: int, most: float = math.inf) -> Rule:
    def rule(name: str, value: Any) -> int:
        value = _plain(value)
        if isinstance(value, bool) or not isinstance(value, int | float) or value % 1 or not least <= value <= most:
            limits = f"of at least {least:,}" if most == math.inf else f"from {least:,} to {most:,}"
            raise _refuse(name, f"a whole number {limits}", value)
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
    if not 0 <= (value := number(name, value)) < 1:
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


def keywords(**rules: Rule) -> Rule:
    """A dict with some of these keys. None stands for a key's default."""

    def rule(name: str, value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise _refuse(name, "a dict", value)
        check_keywords(value, rules)
        return {key: rules[key](key, item) for key, item in value.items() if item is not None}

    return rule


def json_object(name: str, value: Any) -> dict[str, Any]:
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
