"""Header keys that say what a child is and who made it. No runtime computes anything from them."""

import re
from collections.abc import Mapping

from gguf import GGUFValueType

from surgery.model_file.header import Field
from surgery.plan.draft import Draft
from surgery.support.errors import SurgeryError

DescriptiveKeys = Mapping[str, str | int | None]  # None drops a key
_NUMBERS = ("general.file_type", "general.base_model.count")
_TEXTS = re.compile(r"general\.(quantized_by|license|source\.repo_url|base_model\..+)")


def set_keys(draft: Draft, keys: DescriptiveKeys) -> None:
    """A recipe may come from anyone, and `verify` vouches for what it makes, so no other key can be set."""
    for key, value in keys.items():
        if key not in _NUMBERS and not _TEXTS.fullmatch(key):
            raise SurgeryError(f"cannot set {key[:100]}: only the file's type, its licence and its makers can be set.")
        if value is None:
            draft.fields.pop(key, None)
        elif key in _NUMBERS and type(value) is int and 0 <= value < 1 << 32:
            draft.fields[key] = Field.number(GGUFValueType.UINT32, value)
        elif key not in _NUMBERS and isinstance(value, str) and value.isprintable():
            draft.fields[key] = Field.string(value)
        else:
            raise SurgeryError(f"cannot set {key[:100]} to {value!r:.60}.")
