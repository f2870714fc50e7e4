"""The ways to write a number between bounds, as a terminal of llguidance's grammars.

llguidance's own ranges have no exponents, and hold their bounds in 53 bits. Here digits are compared as text, so any
bound is exact. A number with an exponent has one digit before its point, as every printer of numbers gives it.
"""

import math
from collections.abc import Iterable
from decimal import Context, Decimal
from itertools import groupby
from typing import NamedTuple

from engine.serving.schemas.schema import Json

_FRACTION = r"(\.[0-9]+)?"
_MANTISSA = r"[1-9](\.[0-9]{1,17})?[eE]"  # of limited length, since it may be out of bounds until its exponent
_LEAST_EXPONENT, _MOST_EXPONENT = -323, 308  # of a float64
_PRECISION = Context(prec=40)  # enough for 128 bits


class _Bound(NamedTuple):
    value: Decimal
    is_exclusive: bool

    @property
    def negated(self) -> "_Bound":
        return _Bound(self.value.copy_negate(), self.is_exclusive)


def between(schemas: list[Json], *, is_integer: bool) -> str | None:
    """For the bounds that these subschemas state together. None if no number is within them."""
    low = _lower_bound(schemas, "minimum", "exclusiveMinimum", 1, is_integer)
    high = _lower_bound(schemas, "maximum", "exclusiveMaximum", -1, is_integer).negated
    if low.value.is_infinite() and high.value.is_infinite():
        return "/-?(0|[1-9][0-9]*)/" if is_integer else f"/-?(0|[1-9][0-9]*){_FRACTION}([eE][-+]?[0-9]+)?/"
    if not _are_in_order(low, high):
        return None
    ways, zero = [], _Bound(Decimal(0), False)
    if high.value > 0:
        ways.append(_positive(low, high, is_integer))
    if low.value < 0:
        ways.append(f'"-" {_positive(high.negated, low.negated, is_integer)}')
    if _are_in_order(low, zero) and _are_in_order(zero, high):
        sign = "-?" if low.value < 0 else ""
        ways.append('"0"' if is_integer else rf"/{sign}0(\.0+)?/")
    return " | ".join(ways)


def _lower_bound(schemas: list[Json], inclusive: str, exclusive: str, sign: int, is_integer: bool) -> _Bound:
    """The tightest, with each value multiplied by `sign`."""
    bounds = [_Bound(Decimal("-Infinity"), False)]
    for key, value in ((key, sign * s[key]) for s in schemas for key in (inclusive, exclusive) if key in s):
        if is_integer:
            bounds.append(_Bound(Decimal(math.floor(value) + 1 if key == exclusive else math.ceil(value)), False))
        else:
            bounds.append(_Bound(Decimal(repr(value)), key == exclusive))
    return max(bounds)


def _are_in_order(low: _Bound, high: _Bound) -> bool:
    return low.value < high.value or (low.value == high.value and not low.is_exclusive and not high.is_exclusive)


def _positive(low: _Bound, high: _Bound, is_integer: bool) -> str:
    exponents = _exponents(range(_LEAST_EXPONENT, _MOST_EXPONENT + 1))
    terms = ["/[1-9][0-9]*/" if is_integer else rf"/[1-9][0-9]*{_FRACTION}|0\.0*[1-9][0-9]*|{_MANTISSA}{exponents}/"]
    if low.value > 0:
        terms.append(_above(low.value, or_equal=not low.is_exclusive))
    if high.value.is_finite():
        terms.append("~" + _above(high.value, or_equal=high.is_exclusive))
    return f"({' & '.join(terms)})"


def _above(bound: Decimal, *, or_equal: bool) -> str:
    """Its first digit stands higher than the bound's, or in the same place with greater digits from there on."""
    bound = bound.normalize(_PRECISION)
    place, digits = bound.adjusted(), bound.as_tuple().digits
    if place >= 0:
        higher, level = f"[1-9][0-9]{{{place + 1},}}{_FRACTION}", f"[1-9][0-9]{{{place}}}{_FRACTION}"
    else:
        higher, level = f"[1-9][0-9]*{_FRACTION}", rf"0\.0{{{-place - 1}}}[1-9][0-9]*"
        if place < -1:
            higher += rf"|0\.0{{0,{-place - 2}}}[1-9][0-9]*"
    if place < _MOST_EXPONENT:
        higher += f"|{_MANTISSA}{_exponents(range(place + 1, _MOST_EXPONENT + 1))}"
    level += f"|{_MANTISSA}{_exponents([place])}"
    greater = "" if or_equal else "[0.]*[1-9]"
    for digit in reversed(digits):
        greater = rf"({digit}\.?{greater}" + (f"|[{digit + 1}-9])" if digit < 9 else ")")
    return f"(/{higher}/ | (/{level}/ & /[0.]*{greater}[-+.0-9eE]*/))"


def _exponents(values: Iterable[int]) -> str:
    """A pattern for these whole numbers, with or without a plus and a leading zero."""
    ways = []
    for (is_negative, tens), group in groupby(values, lambda value: (value < 0, abs(value) // 10)):
        units = "".join(str(abs(value) % 10) for value in group)
        ways.append(f"{'-' if is_negative else '[+]?'}0{{0,2}}{tens or ''}[{units}]")
    return f"({'|'.join(ways)})"
