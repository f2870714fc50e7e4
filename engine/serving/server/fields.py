"""A request's JSON object, and the kinds of field that the routes' bodies are made of."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, NoReturn, Self

from pydantic import BaseModel, BeforeValidator, ValidationError

from engine.serving.server.errors import ApiError
from surgery.support.validation import CheckedAs, Spec, Wanted, as_json, translate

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


def read_object(body: bytes, most_ids: int = 0) -> dict[str, Any]:
    _check_values(body, most_ids)
    try:
        document = json.loads(body.decode("utf-8-sig"), parse_constant=_no_constant)
    except RecursionError:
        raise ApiError("the body is nested too deeply.", code="invalid_json") from None
    except ValueError as error:
        raise ApiError(f"the body is not JSON: {error}.", code="invalid_json") from None
    if not isinstance(document, dict):
        raise ApiError("the body must be a JSON object.", code="invalid_json")
    return document


class Body(BaseModel, strict=True):
    """A field that is null is absent, and one that the class lacks is refused.

    A typed list or dict needs `fail_fast`, or pydantic keeps an error for each bad item.
    """

    @classmethod
    def read(cls, document: Mapping[str, Any], name: str = "") -> Self:
        known = {key: document[key] for key in cls.model_fields if document.get(key) is not None}
        try:
            body = cls.model_validate(known)
        except ValidationError as error:
            fault = translate(error.errors()[0], name)
            code = "missing_required_parameter" if fault.kind == "missing" else "invalid_value"
            raise ApiError(str(fault), fault.where, code) from None
        for key, value in document.items():
            if key not in known and value is not None and not body.ignores(key, value):
                param = f"{name}.{key[:100]}" if name else key[:100]
                raise ApiError(f"{param!r} is not supported. Leave it out.", param, "unsupported_parameter")
        return body

    def ignores(self, key: str, value: Any) -> bool:
        """Whether an unknown field cannot change the result."""
        return False


def _as_int(value: Any) -> Any:
    """Some clients write every number as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def whole(least: int, most: int) -> CheckedAs:
    words = f"a whole number from {least:,} to {most:,}"
    return CheckedAs(Annotated[int, Spec(ge=least, le=most), BeforeValidator(_as_int), Wanted(words)])


def number(least: float, most: float) -> CheckedAs:
    return CheckedAs(Annotated[float, Spec(ge=least, le=most), Wanted(f"a number from {least} to {most}")])


def wrong(name: str, rule: str, value: Any) -> ApiError:
    """For a rule that depends on the model, or on another field."""
    return ApiError(f"{name} must be {rule}, not {as_json(value)}.", name, "invalid_value")


def check_token_ids(name: str, ids: Any, vocabulary: int) -> None:
    """In place, since there may be millions, which pydantic would copy."""
    rule = f"token ids from 0 to {vocabulary - 1}"
    if not isinstance(ids, list):
        raise wrong(name, f"a list of {rule}", ids)
    for token in ids:
        if type(token) is not int or not 0 <= token < vocabulary:
            raise wrong(name, rule, token)
