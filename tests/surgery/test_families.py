from dataclasses import asdict, fields
from typing import Literal, get_args, get_origin

import gguf
import pytest

from surgery.anatomy.families import FAMILIES


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_has_a_name_of_ggufs_and_values_that_its_fields_allow(name):
    family = FAMILIES[name]

    assert name in gguf.MODEL_ARCH_NAMES.values()
    for record in (family, family.mixture, family.llama_cpp, family.ollama, *family.checkpoints.values()):
        for field in fields(record):
            value = getattr(record, field.name)
            if get_origin(field.type) is Literal:
                assert value in get_args(field.type), field.name
            elif field.type in (bool, int, str):
                assert type(value) is field.type, field.name


def test_a_family_takes_traits_from_the_one_that_it_is_like_but_not_its_checkpoint():
    granite, hybrid = asdict(FAMILIES["granite"]), asdict(FAMILIES["granitehybrid"])

    assert {key for key in granite if granite[key] != hybrid[key]} == {
        *("recurrence", "partial_rope", "llama_cpp", "checkpoints")
    }
    assert (hybrid["llama_cpp"]["experts"], "granite" in hybrid["checkpoints"]) == ("optional", False)
