"""What a fitted file's header says of its licence, its base model and who quantised it."""

from gguf import Metadata

from ablation.fit.parent import published_as
from ablation.settings import Credits
from surgery.model_file import ModelFile
from surgery.plan.keys import DescriptiveKeys
from surgery.sources.hub_names import is_import_of

TOOL = "gguf-surgery"  # who quantised a file, if no person is named
_BASE = "general.base_model."


def credit_keys(parent: ModelFile, source: str | None, asked: Credits) -> DescriptiveKeys:
    """`source` is the parent's owner/repo@commit. Its own licence stays unless another is asked for."""
    keys: dict[str, str | int | None] = {"general.quantized_by": asked.quantized_by or TOOL}
    if asked.license:
        keys["general.license"] = asked.license
    if base := asked.base_model or _original(parent, source):
        owner, name = base.split("/")
        keys |= {key: None for key in parent.fields if key.startswith(_BASE)}  # what the parent was tuned from
        keys |= {
            f"{_BASE}count": 1,
            f"{_BASE}0.name": Metadata.id_to_title(name),
            f"{_BASE}0.organization": Metadata.id_to_title(owner),
        }
        keys |= dict.fromkeys((f"{_BASE}0.repo_url", "general.source.repo_url"), f"https://huggingface.co/{base}")
    return keys


def _original(parent: ModelFile, source: str | None) -> str | None:
    """A GGUF is seldom in its model's own repository, so what its header says comes first."""
    repository = source and source.partition("@")[0]
    if repository and is_import_of(repository, parent.path.name):
        return repository
    return published_as(parent) or repository
