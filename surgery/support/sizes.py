"""Sizes and counts of tokens, as people type them. Nothing heavy is imported here."""

import re
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import click

from surgery.support.errors import SurgeryError

_NUMBER = r"(?:\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})"
_UNIT = r"(?:[kmgt]i?b?|b)"
_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}
_FEWEST_BARE_BYTES = 1024  # a smaller number with no unit was meant as gigabytes


def parse_size(typed: str, bare: bool = False, *, decimal: bool = False) -> int:
    """Bytes, typed as `8G`, `.5Gi`, `512MiB` or `1.5 GB`, or if `bare` with no unit.

    Units are binary, as memory is sold. With `decimal`, kB to TB are powers of 1,000, as the Hub counts files.
    """
    match = re.fullmatch(rf"({_NUMBER})\s*({_UNIT})?", typed.strip().lower())
    if match and match[2]:
        prefix, rest = match[2][0], match[2][1:]
        base = 1000 if decimal and rest == "b" else 1024
        if size := int(Fraction(match[1]) * base ** _POWERS.get(prefix, 0)):
            return size
    elif match and 0 < float(match[1]) < _FEWEST_BARE_BYTES:
        raise SurgeryError(f"{match[1]} has no unit. Did you mean {match[1]}G?")
    elif match and bare and match[1].isdecimal() and int(match[1]):
        return int(match[1])
    raise SurgeryError(f"{typed[:60]!r} is not a size. Give a number above 0 and a unit, such as 8G or 512MiB.")


def expand_count(typed: Any) -> Any:
    """`32k` as 32,768 and `1M` as 1,048,576, as contexts are named. Anything else is left for the caller to judge."""
    match = re.fullmatch(rf"({_NUMBER})\s*([km])", typed.strip().lower()) if isinstance(typed, str) else None
    return int(Fraction(match[1]) * 1024 ** _POWERS[match[2]]) if match else typed


class ByteSize(click.ParamType):
    name = "size"

    def __init__(self, bare: bool = False, *, decimal: bool = False) -> None:
        self._bare, self._decimal = bare, decimal

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return value if isinstance(value, int) else parse_size(value, self._bare, decimal=self._decimal)
        except SurgeryError as error:
            self.fail(str(error), param, ctx)


class TokenCount(click.IntRange):
    name = "count"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(expand_count(value), param, ctx)


def join_units(args: Sequence[str], parameters: Iterable[click.Parameter]) -> list[str]:
    """A shell hands over `--budget 12 GB` as three words. This gives the unit back to its number."""
    flags = {flag for parameter in parameters if isinstance(parameter.type, ByteSize) for flag in parameter.opts}
    joined: list[str] = []
    for word in args:
        before = re.search(rf"(--[\w-]+)={_NUMBER}$", "=".join(joined[-2:]))  # as one word or as two
        if before and before[1] in flags and re.fullmatch(f"{_UNIT}|bpw", word.lower()):
            joined[-1] += word
        else:
            joined.append(word)
    return joined
