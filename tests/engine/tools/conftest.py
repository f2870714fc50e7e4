from functools import cache

import pytest

from tests.support.tool_models import SPEECHES, Speaker


@pytest.fixture(scope="session")
def speaker(tmp_path_factory):
    """By the name of a syntax, or else from a template and the special tokens that it needs."""

    @cache
    def make(template, special=""):
        if speech := SPEECHES.get(template):
            template, special = speech.template, speech.special
        return Speaker(tmp_path_factory.mktemp("speaker") / "v.gguf", template, special)

    return make
