import pickle
import tracemalloc
from typing import Annotated, Literal, NotRequired

import pytest
from typing_extensions import TypedDict

from surgery.support.validation import CheckedAs, InvalidValueError, Invariant, Spec, Wanted, parse

Count = Annotated[int, Spec(ge=0)]


class Entry(TypedDict, total=False):
    count: Annotated[Count, Spec("At most a hand's.", le=5)]
    form: Literal["stock", "zeroed"]
    share: Annotated[float, Spec(ge=0, le=1), Wanted("a number from 0 to 1")]
    even: Annotated[int, Invariant(lambda n: n % 2 == 0, "is odd", {"multipleOf": 2})]
    loose: Annotated[int, CheckedAs(str)]


class Listing(TypedDict):
    rows: list[Entry]
    named: NotRequired[dict[str, int]]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([], "it must be an object, not []."),
        ({}, "it.rows is missing."),
        ({"rows": [{}, {"count": -1}]}, "it.rows[1].count must be at least 0, not -1."),
        ({"rows": [{"count": 6}]}, "it.rows[0].count must be at most 5, not 6."),
        ({"rows": [{"count": "1"}]}, 'it.rows[0].count must be a whole number, not "1".'),
        ({"rows": [{"count": True}]}, "it.rows[0].count must be a whole number, not true."),
        ({"rows": [{"form": [1]}]}, "it.rows[0].form must be 'stock' or 'zeroed', not that list."),
        ({"rows": [{"share": None}]}, "it.rows[0].share must be a number from 0 to 1, not null."),
        ({"rows": [{"even": 3}]}, "it.rows[0].even is odd."),
        ({"rows": [{"loose": 3}]}, "it.rows[0].loose must be a string, not 3."),
    ],
)
def test_a_refusal_names_the_place_the_rule_and_the_value(value, message):
    with pytest.raises(InvalidValueError) as caught:
        parse(Listing, value, "it")

    assert str(caught.value) == str(pickle.loads(pickle.dumps(caught.value))) == message


@pytest.mark.parametrize("bad", [{"rows": [0] * 50_000}, {"rows": [], "named": dict.fromkeys(map(str, range(50_000)))}])
def test_many_faults_take_no_more_memory_than_one(bad):
    parse(Listing, {"rows": []})
    tracemalloc.start()
    try:
        with pytest.raises(InvalidValueError):
            parse(Listing, bad)
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()
