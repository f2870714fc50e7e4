"""From the name that a user gives a model to a GGUF file on this machine."""

import json
import re
from pathlib import Path

from surgery.model_file import SHARD_NAME
from surgery.sources import hub
from surgery.sources.importer.cached import import_folder, import_repository
from surgery.sources.importer.source import WEIGHT_INDEX, WEIGHTS
from surgery.support.errors import SurgeryError

_IN_HUB_CACHE = re.compile(r".*/models--(?P<repo>[^/]+--[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})(/.*)?")


def locate(spec: str | Path | None) -> Path:
    """The GGUF (or first shard) that `spec` names, downloaded and converted if need be.

    `spec` is a file, `hf:owner/repo/file.gguf`, `hf:owner/repo`, a folder that holds one GGUF or a safetensors model,
    or None for the current folder. `hf:owner/repo@revision` names a branch, tag or commit.
    """
    if spec is None:
        return _only_model(Path())
    if isinstance(spec, str) and spec.startswith(hub.PREFIX):
        repository, file = hub.parse(spec)
        return _download_shards(repository, file) if file else import_repository(repository)
    if spec == "":
        raise SurgeryError("the model's name is empty. Give a GGUF file or hf:owner/repo.")
    if "://" in str(spec):
        raise SurgeryError(f"{spec} is a web address. Name a model on Hugging Face as hf:owner/repo/file.gguf.")
    path = Path(spec)
    if not path.exists() and path.parts[0] == "~":  # a shell leaves the tilde in --model=~/file
        path = path.expanduser()
    if path.is_dir():
        return _only_model(path)
    if not path.exists():
        on_hub = re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", str(spec)) and not Path(path.parts[0]).exists()
        hint = (
            f"For a model on Hugging Face, write hf:{spec}." if on_hub and path.suffix != ".gguf" else "Check the path."
        )
        raise SurgeryError(f"{path} does not exist. {hint}")
    if path.suffix == ".safetensors":
        raise SurgeryError(f"{path} is not a GGUF. Name its folder, {path.absolute().parent}, to have it converted.")
    return path


def source_of(spec: str | Path | None) -> str | None:
    """`owner/repo@commit` for a model that came from Hugging Face, by name or by a path into its cache; else None."""
    if isinstance(spec, str) and spec.startswith(hub.PREFIX):
        repository, file = hub.parse(spec)
        if file is None:
            return f"{repository.name}@{locate(spec).parent.name}"
    cached = _IN_HUB_CACHE.fullmatch(locate(spec).absolute().as_posix())
    return f"{cached['repo'].replace('--', '/')}@{cached['commit']}" if cached else None


def _download_shards(repository: hub.Repository, file: str) -> Path:
    shard = SHARD_NAME.fullmatch(file)
    if not shard:
        return repository.download(file)

    def name(number: int) -> str:
        return f"{shard['stem']}-{number:05}-of-{shard['count']}{shard['suffix']}"

    first = repository.download(name(1))
    # The rest come from the first one's commit, even if the branch has moved since.
    pinned = hub.Repository(repository.name, first.parents[file.count("/")].name)
    for number in range(2, int(shard["count"]) + 1):
        pinned.download(name(number))
    return first


def _only_model(folder: Path) -> Path:
    place = "this folder" if folder == Path() else str(folder)
    found = sorted(path for path in folder.iterdir() if _is_model(path))
    outputs = _our_outputs(folder)
    models = [path for path in found if path.name not in outputs]
    if len(models) == 1:
        return models[0]
    if models:
        raise SurgeryError(f"{place} holds {len(models)} models: {_some(models)}. Choose one with --model.")
    if (folder / WEIGHTS).exists() or (folder / WEIGHT_INDEX).exists():
        return import_folder(folder)
    if found:
        raise SurgeryError(f"{place} holds only models that were cut here: {_some(found)}. Choose one with --model.")
    raise SurgeryError(f"{place} holds no GGUF model. Name one with --model: a file, or hf:owner/repo.")


def _is_model(path: Path) -> bool:
    name = path.name.lower()
    shard = SHARD_NAME.fullmatch(name)
    # macOS leaves a "._name.gguf" of metadata beside each file on a foreign disk.
    if not name.endswith(".gguf") or name.startswith(".") or "mmproj" in name or (shard and int(shard["number"]) != 1):
        return False
    return path.is_file()


def _our_outputs(folder: Path) -> set[str]:
    try:
        return {record["child"]["name"] for record in json.loads((folder / "SURGERY.json").read_bytes())["surgeries"]}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return set()  # with no usable record every model counts, and the user is asked to choose


def _some(paths: list[Path]) -> str:
    return ", ".join(path.name for path in paths[:5]) + (", ..." if len(paths) > 5 else "")
