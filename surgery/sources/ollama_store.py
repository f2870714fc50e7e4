"""A model in Ollama's store on this machine, by the name that `ollama list` gives it. The store is only read."""

import os
import re
from contextlib import suppress
from pathlib import Path

from surgery.support.cache import cache_dir
from surgery.support.errors import SurgeryError
from surgery.support.json_files import read_json

_PART = r"\w[\w.-]{0,79}"
_NAME = re.compile(
    rf"(?:(?:(?P<host>\w[\w.:-]*)/)?(?P<owner>\w[\w-]*)/)?(?P<model>{_PART})(?::(?P<tag>{_PART}))?", re.ASCII
)
_UNSAID = {"host": "registry.ollama.ai", "owner": "library", "tag": "latest"}
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # of the service that its Linux installer sets up
_WEIGHTS, _ADAPTER = "application/vnd.ollama.image.model", "application/vnd.ollama.image.adapter"


def find(spec: str) -> Path | None:
    """Its GGUF. None if the store has no such model, unless `spec`, like `smollm2:135m`, can be nothing else."""
    name = _NAME.fullmatch(spec)
    if not name or spec.lower().endswith(".gguf"):
        return None
    host, owner, model, tag = (name[part] or _UNSAID[part] for part in ("host", "owner", "model", "tag"))
    for store in _stores():
        if manifest := _in_any_case(store / "manifests", [host, owner, model, tag]):
            return _named_link(_weights(spec, store, manifest), f"{model}-{tag}.gguf".lower())
    if name["tag"] and not name["owner"]:
        raise SurgeryError(
            f"{spec} is a name in Ollama's style, and no such model can be read in {' or '.join(map(str, _stores()))}. "
            "Pull it with Ollama, set OLLAMA_MODELS to the folder of its models, or name a GGUF or hf:owner/repo."
        )
    return None


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip("\"' "):
        return [Path(chosen).expanduser()]
    return [Path.home() / ".ollama" / "models", *([_SERVICE_STORE] if os.path.lexists(_SERVICE_STORE) else [])]


def _in_any_case(folder: Path, parts: list[str]) -> Path | None:
    """Ollama's names ignore case."""
    try:
        for part in parts:
            folder = next(entry for entry in sorted(folder.iterdir()) if entry.name.lower() == part.lower())
    except (OSError, StopIteration):
        return None
    return folder


def _weights(spec: str, store: Path, manifest: Path) -> Path:
    try:
        layers = read_json(manifest, "one of Ollama's manifests")["layers"] or []
        has_adapter = any(layer["mediaType"] == _ADAPTER for layer in layers)
        digests = [layer["digest"] for layer in layers if layer["mediaType"] == _WEIGHTS]
        is_sound = all(re.fullmatch(r"sha256[:-][0-9a-fA-F]{64}", digest) for digest in digests)
    except (KeyError, TypeError):
        is_sound = False
    if not is_sound:
        raise SurgeryError(f"Ollama's manifest of {spec}, {manifest}, is damaged. Pull the model again.")
    if has_adapter:
        raise SurgeryError(f"Ollama's {spec} is a model with an adapter. Name a GGUF into which that is merged.")
    if len(digests) != 1:
        raise SurgeryError(
            f"Ollama's {spec} is not one GGUF: it runs in the cloud, or is stored in several files. Name a GGUF of it."
        )
    blob = store / "blobs" / digests[0].replace(":", "-")
    if not blob.is_file():
        raise SurgeryError(f"the weights of Ollama's {spec}, {blob}, are gone. Pull the model again.")
    return blob.absolute()


def _named_link(blob: Path, name: str) -> Path:
    """Outputs are named after the model and an envelope goes beside it, but Ollama deletes strays among its blobs."""
    link = cache_dir() / "ollama" / blob.name[: len("sha256-") + 16] / name
    with suppress(OSError):  # Windows allows few users to make links
        link.parent.mkdir(parents=True, exist_ok=True)
        if link.is_symlink() and link.readlink() != blob:
            link.unlink()
        link.symlink_to(blob)
    return link if link.exists() else blob
