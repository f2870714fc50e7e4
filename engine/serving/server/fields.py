"""A request's JSON object. Each field is taken once, with its rule, and one that nothing takes is refused."""

import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from engine.serving.server.errors import ApiError

# Parsed, each of these takes up to 200 bytes, however few it takes in the body.
MOST_VALUES = 500_000
_STRING = re.compile(rb'"[^"]*"')


def _check_values(body: bytes, most_ids: int) -> None:
    """Counts them without making them. Token ids are allowed besides."""
    body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    strings = body.count(b'"') // 2
    if strings <= MOST_VALUES:
        body = _STRING.sub(b"", body)
    if strings + body.count(b"[") + body.count(b"{") > MOST_VALUES or body.count(b",") > MOST_VALUES + most_ids:
        raise ApiError(f"the body holds over {MOST_VALUES:,} JSON values. Send less.", code="too_many_values")


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _shown(value: Any) -> str:
    if isinstance(value, list | dict):
        return "that list" if isinstance(value, list) else "that object"
    return json.dumps(value[:40] if isinstance(value, str) else value)[:60]


class Fields:
    """A field that is null is absent."""

    def __init__(self, document: dict[str, Any], prefix: str = "") -> None:
        self._left = {name: value for name, value in document.items() if value is not None}
        self._prefix = prefix

    @classmethod
    def parse(cls, body: bytes, most_ids: int = 0) -> "Fields":
        _check_values(body, most_ids)
        try:
            document = json.loads(body.decode("utf-8-sig"), parse_constant=_no_constant)
        except RecursionError:
            raise ApiError("the body is nested too deeply.", code="invalid_json") from None
        except ValueError as error:
            raise ApiError(f"the body is not JSON: {error}.", code="invalid_json") from None
        if not isinstance(document, dict):
            raise ApiError("the body must be a JSON object.", code="invalid_json")
        return cls(document)

    def wrong(self, name: str, rule: str, value: Any) -> ApiError:
        name = self._prefix + name
        if value is None:
            return ApiError(f"{name} is missing. It must be {rule}.", name, "missing_required_parameter")
        return ApiError(f"{name} must be {rule}, not {_shown(value)}.", name, "invalid_value")

    def take(self, name: str, default: Any = None) -> Any:
        return self._left.pop(name, default)

    def flag(self, name: str, default: bool = False) -> bool:
        if not isinstance(value := self.take(name, default), bool):
            raise self.wrong(name, "true or false", value)
        return value

    def text(self, name: str, default: str | None = None) -> str:
        if not isinstance(value := self.take(name, default), str):
            raise self.wrong(name, "a string", value)
        return value

    def mapping(self, name: str) -> dict[str, Any]:
        if not isinstance(value := self.take(name, {}), dict):
            raise self.wrong(name, "an object", value)
        return value

    def number(self, name: str, default: float, least: float, most: float) -> float:
        if type(value := self.take(name, default)) not in (int, float) or not least <= value <= most:
            raise self.wrong(name, f"a number from {least} to {most}", value)
        return float(value)

    def whole(self, name: str, least: int, most: int) -> int | None:
        """Some clients write every number as a float."""
        if (value := self.take(name)) is None:
            return None
        if type(value) not in (int, float) or not least <= value <= most or value != int(value):
            raise self.wrong(name, f"a whole number from {least:,} to {most:,}", value)
        return int(value)

    def token_ids(self, name: str, value: Any, vocabulary: int) -> list[int]:
        rule = f"token ids from 0 to {vocabulary - 1}"
        if not isinstance(value, list):
            raise self.wrong(name, f"a list of {rule}", value)
        for token in value:
            if type(token) is not int or not 0 <= token < vocabulary:
                raise self.wrong(name, rule, "null" if token is None else token)
        return value

    def finish(self, inert: tuple[str, ...] = (), neutral: Mapping[str, Any] | None = None) -> None:
        """`inert` fields cannot change the result, and `neutral` ones do not at the value given there."""
        for name, value in self._left.items():
            if name not in inert and value != (neutral or {}).get(name):
                name = self._prefix + name[:100]
                raise ApiError(f"{name!r} is not supported. Leave it out.", name, "unsupported_parameter")
