"""The name that a file gives to its mix of tensor types."""

from gguf import LlamaFileType

from surgery.model_file.file import ModelFile

_NAMES = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}


def file_type_of(file: ModelFile) -> str | None:
    """Such as Q4_K_M, from `general.file_type`. It is the maker's word, and nothing checks it against the tensors."""
    number = file.get("general.file_type")
    return (_NAMES.get(number) or None) if isinstance(number, int) else None
