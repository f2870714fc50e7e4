import pytest

from surgery.anatomy.cuts import Cut, parse_cuts
from surgery.support.errors import SurgeryError


@pytest.mark.parametrize(
    "request_",
    ["block:10-11,attn:9,mlp:9", " MLP: 9, attn:09 block:10 - 11,", ["attn:9,mlp:9", Cut("block", 11), "block:10"]],
)
def test_lists_ranges_and_loose_spelling_give_the_same_sorted_cuts(request_):
    assert [str(cut) for cut in parse_cuts(request_)] == ["attn:9", "mlp:9", "block:10", "block:11"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("attn:3,attn:2-4", "attn:3 is listed twice"),
        ("ffn:3", "'ffn:3' is not a cut"),
        ("attn:-1", "not a cut"),
        ("attn:3,4", "'4' is not a cut"),
        ("block:5-3", "Write block:3-5"),
        ("block:0-99999999999", "out of range"),
        ("attn:" + "9" * 5000, "not a cut"),
    ],
    ids=range(7),
)
def test_a_bad_cut_is_refused_with_its_cause(text, cause):
    with pytest.raises(SurgeryError, match=cause):
        parse_cuts(text)
