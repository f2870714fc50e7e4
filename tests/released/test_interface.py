"""A script written against df4a597 keeps working."""

import json
import pkgutil
from pathlib import Path

import pytest

from tests.released import inputs

RELEASE = Path(__file__).with_name("df4a597")
INTERFACE = json.loads((RELEASE / "interface.json").read_bytes())
# Generating takes the fastest path that adds a KLD under 1e-4. docs/engine.md tells how to get the released behaviour.
NEW_DEFAULTS = {("gguf-engine run", "--activations"): "int16"}


@pytest.mark.parametrize("words", INTERFACE["commands"])
def test_a_command_takes_the_flags_that_it_took(words):
    program, *name = words.split()
    group = pkgutil.resolve_name(INTERFACE["programs"][program])
    now = inputs.flags(group.commands[name[0]] if name else group)

    for flag, then in INTERFACE["commands"][words].items():
        today = now.pop(flag)
        default = NEW_DEFAULTS.get((words, flag), then["default"])
        assert (today["values"], today["default"]) == (then["values"], default), flag
        assert today["required"] <= then["required"] and today["repeatable"] >= then["repeatable"], flag
        assert not today["choices"] or set() < set(then["choices"]) <= set(today["choices"]), flag
    assert [flag for flag, usage in now.items() if usage["required"]] == []
