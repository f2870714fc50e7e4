"""From the name that a user gives a model to a GGUF file on this machine."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from surgery.model_file import ModelFile
from surgery.sources import hub, ollama_store
from surgery.sources.hub_gguf import HubGguf
from surgery.sources.hub_names import IN_HUB_CACHE, PREFIX, is_first_gguf, is_hub_name, models_among, read_name
from surgery.sources.importer.cached import HubCheckpoint, LocalCheckpoint
from surgery.sources.importer.source import WEIGHT_INDEX, WEIGHTS
from surgery.support.console import say
from surgery.support.errors import SurgeryError

_OTHER_TYPES, _OTHER_ARCHITECTURES = ("adapter", "imatrix", "mmproj"), ("clip", "controlvector")


class Found(Protocol):
    """A model that a name means. Finding it downloads none of it."""

    def path(self) -> Path: ...

    def open(self) -> ModelFile: ...

    def preview(self) -> tuple[ModelFile, int]: ...


@dataclass(frozen=True)
class LocalGguf:
    file: Path

    def path(self) -> Path:
        return self.file

    def open(self) -> ModelFile:
        return ModelFile.open(self.file)

    def preview(self) -> tuple[ModelFile, int]:
        return self.open(), 0


def open_model(spec: str | Path | None) -> ModelFile:
    """The model that `spec` names, as for `locate`, downloaded if need be. A checkpoint is not converted.

    It opens as the GGUF that `locate` would write, with the same name and hash. The result's `location` is a `spec`
    that opens it again on the same disk.
    """
    return _find(spec).open()


def open_header(spec: str | Path | None) -> tuple[ModelFile, int]:
    """The same without downloading any weights, and the bytes that `open_model` would still download.

    Weights that are not here read as zeros, and such a model cannot be hashed or copied.
    """
    return _find(spec).preview()


def locate(spec: str | Path | None) -> Path:
    """The GGUF (or first shard) that `spec` names, downloaded and converted if need be.

    `spec` is a file, `hf:owner/repo:Q4_K_M`, `hf:owner/repo/file.gguf`, `hf:owner/repo`, a folder that holds one GGUF
    or a safetensors model, a model in Ollama's store, or None for the current folder. `hf:owner/repo@revision` names a
    branch, tag or commit.
    """
    return _find(spec).path()


def _find(spec: str | Path | None) -> Found:
    if spec is None:
        return _only_model(Path())
    if is_hub_name(spec):
        return _on_the_hub(str(spec))
    if spec == "":
        raise SurgeryError("the model's name is empty. Give a GGUF file or hf:owner/repo.")
    if "://" in str(spec):
        raise SurgeryError(f"{spec} is a web address. Name a model on Hugging Face as hf:owner/repo/file.gguf.")
    path = _local(spec)
    if path.is_dir():
        return _only_model(path)
    if not path.exists():
        if isinstance(spec, str) and (pulled := ollama_store.find(spec)):
            return LocalGguf(pulled)
        on_hub = re.fullmatch(r"[\w-][\w.-]*/[\w.-]+(:[\w.-]+)?", str(spec)) and not Path(path.parts[0]).exists()
        hint = (
            f"For a model on Hugging Face, write hf:{spec}." if on_hub and path.suffix != ".gguf" else "Check the path."
        )
        raise SurgeryError(f"{path} does not exist. {hint}")
    if path.suffix == ".safetensors":
        raise SurgeryError(f"{path} is not a GGUF. Name its folder, {path.absolute().parent}, to have it converted.")
    return LocalGguf(path)


def _on_the_hub(spec: str) -> HubCheckpoint | HubGguf:
    repository, file = hub.parse(spec)
    return HubCheckpoint(repository) if file is None else HubGguf(repository, file)


def locate_all(spec: str | Path | None) -> list[Path]:
    """Every model in an `hf:` repository, or in a folder and the folders just inside it, by its first shard.

    Projectors, importance matrices and adapters are left out. A name of one model gives that one.
    """
    found: list[Path] = []
    if is_hub_name(spec):
        repository, file = hub.parse(str(spec))
        pinned = None if file else repository.pinned()
        if pinned and (models := models_among(pinned.files())):
            if others := [name for name in pinned.files() if is_first_gguf(name) and name not in models]:
                say(f"Leaving out, by their names: {', '.join(others)}.")
            found = pinned.download_models(models)
    elif spec != "" and (folder := _local(spec or ".")).is_dir():
        found = sorted(path for pattern in ("*", "[!.]*/*") for path in folder.glob(pattern))
    return [path for path in found if _is_model(path)] or [locate(spec)]


def source_of(spec: str | Path | None) -> str | None:
    """`owner/repo@commit` for a model that came from Hugging Face, by name or by a path into its cache; else None."""
    if is_hub_name(spec):
        repository = _on_the_hub(str(spec)).repository
        return f"{repository.name}@{repository.revision}"
    cached = IN_HUB_CACHE.fullmatch(Path(spec or ".").absolute().as_posix())
    return f"{cached['repo'].replace('--', '/')}@{cached['commit']}" if cached else None


def pinned_name(spec: str) -> str:
    """For a command that we print: a name that means these bytes on any machine. A local name stays as it is."""
    if not is_hub_name(spec):
        return spec
    file = hub.parse(spec)[1]
    return f"{PREFIX}{source_of(spec)}{f'/{file}' if file else ''}"


def update(spec: str | None) -> None:
    """Move every name in the same repository, and on the same branch, to its newest commit."""
    if not is_hub_name(spec):
        raise SurgeryError("only a name on Hugging Face can be updated. Give one, such as hf:owner/repo:Q4_K_M.")
    name = read_name(str(spec))
    say(f"{spec} now means commit {hub.Repository(name.repository, name.revision).pin().revision}.")


def _local(spec: str | Path) -> Path:
    path = Path(spec)
    return path.expanduser() if not path.exists() and path.parts[0] == "~" else path  # a shell leaves --model=~/file


def _only_model(folder: Path) -> Found:
    place = "this folder" if folder == Path() else str(folder)
    found = sorted(path for path in folder.iterdir() if _is_model(path))
    outputs = _our_outputs(folder)
    models = [path for path in found if path.name not in outputs]
    if len(models) == 1:
        return LocalGguf(models[0])
    if models:
        raise SurgeryError(f"{place} holds {len(models)} models: {_some(models)}. Choose one with --model.")
    if (folder / WEIGHTS).exists() or (folder / WEIGHT_INDEX).exists():
        return LocalCheckpoint(folder)
    if found:
        raise SurgeryError(f"{place} holds only models that were cut here: {_some(found)}. Choose one with --model.")
    raise SurgeryError(f"{place} holds no GGUF model. Name one with --model: a file, or hf:owner/repo.")


def _is_model(path: Path) -> bool:
    if not is_first_gguf(path.name) or "mmproj" in path.name.lower() or not path.is_file():
        return False
    try:
        with ModelFile.open(path) as file:
            return file.get("general.type") not in _OTHER_TYPES and file.architecture not in _OTHER_ARCHITECTURES
    except SurgeryError:
        return True  # a damaged model is not passed over: opening it says what is wrong


def _our_outputs(folder: Path) -> set[str]:
    try:
        return {record["child"]["name"] for record in json.loads((folder / "SURGERY.json").read_bytes())["surgeries"]}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return set()  # with no usable record every model counts, and the user is asked to choose


def _some(paths: list[Path]) -> str:
    return ", ".join(path.name for path in paths[:5]) + (", ..." if len(paths) > 5 else "")
