"""How a model on the Hub is spelt, and which of a repository's files a quantisation's tag means."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from surgery.model_file import SHARD_NAME
from surgery.support.errors import SurgeryError

PREFIX = "hf:"
IN_HUB_CACHE = re.compile(r".*/models--(?P<repo>[^/]+--[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})(?P<within>/.*)?")
_SITE = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/", re.I)
_REVISION = r"refs/pr/\d+|\w[\w.%-]*"
_PAGE = re.compile(rf"(?P<repo>[^/]+/[^/]+)/(?:blob|resolve|raw|tree)/(?P<revision>{_REVISION})(?P<file>/.*)?")
_NAME = re.compile(
    rf"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>{_REVISION}))?(?::(?P<tag>\w[\w.-]*)|/(?P<file>[^\\]*))?", re.ASCII
)
_NOT_MODELS = ("datasets/", "spaces/", "buckets/", "collections/")
# llama.cpp's words for projectors, importance matrices and draft heads. "MTP-" in capitals is a whole model.
_COMPANION = re.compile(r"(?i:mmproj)|imatrix|(?:mtp|dflash|eagle3|dspark)-")
_USUAL_TAGS = ("Q4_K_M", "Q8_0")  # what llama.cpp takes when it is given none


class Name(NamedTuple):
    repository: str
    revision: str
    file: str | None
    tag: str | None


def is_hub_name(spec: object) -> bool:
    if not isinstance(spec, str):
        return False
    return spec.startswith(PREFIX) or bool(_SITE.match(spec) and not Path(spec).exists())


def read_name(spec: str) -> Name:
    """From `hf:`, `hf://`, `hf.co/` or the address of a page or a download."""
    rest = _from_address(spec) if _SITE.match(spec) else re.sub(r"^hf:(//(models/)?)?", "", spec)
    if rest.startswith(_NOT_MODELS):
        raise SurgeryError(f"{spec} is not in a model's repository. Download the file, and name it on this machine.")
    name = _NAME.fullmatch(rest)
    if not name or ".." in (name["file"] or "").split("/"):
        raise SurgeryError(
            f"cannot read the model name {spec}. Write hf:owner/repo, hf:owner/repo:Q4_K_M or hf:owner/repo/file.gguf."
        )
    if name["file"] and not name["file"].lower().endswith(".gguf"):
        raise SurgeryError(f"{name['file']} is not a .gguf file. Name one, or the whole of hf:{name['repo']}.")
    return Name(name["repo"], unquote(name["revision"] or "main"), name["file"] or None, name["tag"])


def _from_address(address: str) -> str:
    parts = urlsplit("//site/" + _SITE.sub("", address, count=1))
    path = parts.path.strip("/")
    if page := _PAGE.fullmatch(path):
        path = f"{page['repo']}@{page['revision']}{unquote(page['file'] or '')}"
    shown = parse_qs(parts.query).get("show_file_info")  # a file that is open in a model page's side panel
    return f"{path}/{shown[0]}" if shown and not path.lower().endswith(".gguf") else path


def is_import_of(repository: str, name: str) -> bool:
    """Whether a model of this file name, from owner/repo, is the GGUF that its checkpoint is imported as."""
    return name == f"{repository.partition('/')[2]}.gguf"


def name_on_the_hub(source: str | None, revision: str | None, name: str) -> str | None:
    """What a recorded model is called on any machine, if it came from a commit on the Hub.

    A GGUF's name goes as a tag, which finds it in whichever of the repository's folders it lies.
    """
    if not (source and revision and re.fullmatch(r"[0-9a-f]{40}", revision)):
        return None
    spelt = f"{source}@{revision}" if is_import_of(source, name) else f"{source}@{revision}:{name}"
    return f"{PREFIX}{spelt}" if _NAME.fullmatch(spelt) else None


def models_among(files: Iterable[str]) -> list[str]:
    """The GGUFs that llama.cpp would choose from, one for each set of shards."""
    return sorted(
        file for file in files if is_first_gguf(name := PurePosixPath(file).name) and not _COMPANION.search(name)
    )


def is_first_gguf(name: str) -> bool:
    shard = SHARD_NAME.fullmatch(name)
    # macOS leaves a "._name.gguf" of metadata beside each file on a foreign disk.
    return name.lower().endswith(".gguf") and not name.startswith(".") and not (shard and int(shard["number"]) != 1)


def matching(models: list[str], tag: str) -> list[str]:
    """llama.cpp takes the first. A tag is a whole word of the path, so F16 is not BF16 and Q4_K is not Q4_K_M.

    Ollama's `latest`, and its use of a file's name as the tag, are understood too.
    """
    if tag.lower() == "latest":
        return next(filter(None, (matching(models, usual) for usual in _USUAL_TAGS)), models)
    word = re.compile(rf"(^|[-./]){re.escape(tag)}([.-]|$)", re.I)
    return [model for model in models if word.search(model)]


def choices(repository: str, models: list[str]) -> str:
    """A sentence with a name that works, and a short way to say each of the others."""
    usual, *others = (_ending(model, models) for model in dict.fromkeys([*matching(models, "latest")[:1], *models]))
    rest = f" The others are {', '.join(others[:40])}{', ...' if len(others) > 40 else ''}." if others else ""
    return f"Name one, such as {PREFIX}{repository}{usual}.{rest}"


def _ending(model: str, models: list[str]) -> str:
    shard = SHARD_NAME.fullmatch(model)
    tag = re.split(r"[-./]", shard["stem"] if shard else model[: -len(".gguf")])[-1]
    return (
        f":{tag}"
        if re.fullmatch(r"[A-Za-z]+\d\w*", tag, re.ASCII) and matching(models, tag) == [model]
        else f"/{model}"
    )
