"""Convert a model once, and find the result again without the network."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from surgery.sources.hub import DownloadError, Repository
from surgery.sources.importer import source
from surgery.support.cache import cache_dir
from surgery.support.console import say
from surgery.support.errors import SurgeryError

# Raise this when the same source would convert to other bytes.
_VERSION = "v1"


def import_repository(repository: Repository) -> Path:
    """The GGUF of a model on the Hub, in a folder named after the commit that it came from."""
    home = cache_dir() / "imported" / _VERSION / f"{repository.name.replace('/', '--')}@{repository.revision}"
    name = repository.name.partition("/")[2]

    def converted() -> Path | None:
        return next(home.glob(f"*/{name}.gguf"), None)

    if path := converted():
        return path
    commit, files = repository.listing()
    if source.REQUIRED[0] not in files or not any(file.endswith(".safetensors") for file in files):
        _suggest_gguf(repository, files)

    from surgery.sources.importer.convert import Conversion

    with _locked(home), _naming(repository.name):
        if path := converted():
            return path
        pinned = Repository(repository.name, commit)
        source.require_files(files)
        described = [pinned.download(file) for file in (*source.REQUIRED, *source.OPTIONAL) if file in files]
        # Whatever can be refused without the weights is refused before they are downloaded.
        conversion = Conversion(described[0].parent, name)
        weights = source.weight_files(described[0].parent, files, pinned.size)
        say(f"Fetching {repository.name} and converting it to GGUF. This is done once.")
        return conversion.write([pinned.download(file) for file in weights], home / commit / f"{name}.gguf")


def import_folder(folder: Path) -> Path:
    """The GGUF of a model in a local folder, converted again whenever one of its files changes."""
    folder = folder.resolve()
    with _naming(str(folder)):
        files = {path.name: path.stat() for path in folder.iterdir() if path.is_file()}
        source.require_files(files)
        weights = source.weight_files(folder, files, lambda name: files[name].st_size)
        used = [name for name in (*source.REQUIRED, *source.OPTIONAL, *weights) if name in files]
        identity = repr([folder, *((name, files[name].st_size, files[name].st_mtime_ns) for name in used)])
        home = cache_dir() / "imported" / _VERSION / f"local-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
        target = home / f"{folder.name}.gguf"
        if target.exists():
            return target

        from surgery.sources.importer.convert import Conversion

        with _locked(home):
            if not target.exists():
                conversion = Conversion(folder, folder.name)
                say(f"Converting {folder.name} to GGUF. This is done once.")
                conversion.write([folder / name for name in weights], target)
    return target


def _suggest_gguf(repository: Repository, files: list[str]) -> None:
    if models := sorted(file for file in files if file.endswith(".gguf") and "mmproj" not in file.lower()):
        raise SurgeryError(
            f"{repository.name} holds GGUF files, not a model to convert. "
            f"Name one, such as hf:{repository.name}/{models[0]}."
        )


@contextmanager
def _locked(home: Path) -> Iterator[None]:
    from filelock import FileLock

    home.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{home}.lock"):
        yield


@contextmanager
def _naming(model: str) -> Iterator[None]:
    """Complete the importer's reasons, which are clauses such as "it has no config.json"."""
    try:
        yield
    except DownloadError:
        raise
    except SurgeryError as error:
        raise SurgeryError(f"cannot import {model}: {error} A GGUF of the model can be named instead.") from error
