import json
from pathlib import Path

import pytest

from ablation.fit.encoding import METHOD
from ablation.fit.replay import encode
from surgery.support.errors import SurgeryError

STORED = Path(__file__).parents[2] / "released/886d562/files/fitted/SURGERY.json"


METHOD_2 = {"method": METHOD, "tries": 48, "follows_child": True, "gradients": None}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"windows": []}, r"\$\.windows, the value must be of length at least 1"),
        ({"ctx": True}, r"\$\.ctx, the value must be a whole number"),
        ({"corpus": {"name": "a"}}, r"\$\.corpus\.sha256, the value is missing"),
        ({"text_field": 7}, r"\$\.text_field, the value must be a string"),
        ({"span": 3}, "no fit has its span"),
        ({"tries": 6}, "no fit has its span and tries"),
        ({"training": {"windows": ["a"], "rows": 512, "rate": 7}}, r"\$\.training\.rate"),
        ({"training": {"windows": ["a"], "rows": 512, "rate": 0.1}, "gradients": None}, "no fit trains without"),
    ],
)
def test_a_damaged_encoding_is_refused_before_any_work(damage, message, tmp_path):
    encoding = json.loads(STORED.read_bytes())["surgeries"][0]["recipe"]["encoding"] | METHOD_2

    with pytest.raises(SurgeryError, match=message):
        encode(None, [], encoding | damage, tmp_path, [], False)
