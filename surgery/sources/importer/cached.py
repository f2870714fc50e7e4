"""Convert a model once, and find the result again without the network."""

import filecmp
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from surgery.model_file.header import encode_header
from surgery.model_file.source import TensorSource
from surgery.sources.hub import DownloadError, Repository
from surgery.sources.hub_names import choices, models_among
from surgery.sources.importer import source
from surgery.support.atomic import whole_or_nothing
from surgery.support.cache import cache_dir
from surgery.support.console import human_bytes, say
from surgery.support.errors import SurgeryError
from surgery.support.hashing import hashed_name

# Raise this when the same source would convert to other bytes. Recipes name their parent by its hash, so change those
# bytes only for a model that ran wrongly.
_VERSION = "v2"
_ALIGNMENT = 32


def import_repository(repository: Repository) -> Path:
    """The GGUF of a model on the Hub, in a folder named after the commit that it came from."""
    imports, place = cache_dir() / "imported" / _VERSION, repository.name.replace("/", "--")
    home, name = imports / f"{place}@{quote(repository.revision, safe='')}", repository.name.partition("/")[2]
    earlier = next(imports.parent.glob(f"*/{home.name}/*/{name}.gguf"), None)  # by any version
    pinned = repository.pinned(earlier.parent.name if earlier else None)

    def converted() -> Path | None:
        return min(imports.glob(f"{place}@*/{pinned.revision}/{name}.gguf"), default=None)

    if path := converted():
        return path
    files = pinned.files()
    convertible = source.REQUIRED[0] in files and any(file.endswith(".safetensors") for file in files)
    if not convertible and (models := models_among(files)):
        raise SurgeryError(
            f"{repository.name} holds GGUF files, not a model to convert. {choices(repository.spelt, models)}"
        )

    from surgery.sources.importer.checkpoint import Checkpoint, CheckpointHeader

    with _locked(home), _naming(repository.name):
        if path := converted():
            return path
        source.require_files(files)
        described = [pinned.download(file) for file in source.describing_files(files)]
        # Whatever can be refused without the weights is refused before they are downloaded.
        header = CheckpointHeader(described[0].parent, name)
        weights = source.weight_files(described[0].parent, files, pinned.size)
        if missing := [file for file in weights if not pinned.cached(file)]:
            pinned.announce(missing)
        say(f"Converting {repository.name} to GGUF. This is done once.")
        checkpoint = Checkpoint(header, [pinned.download(file) for file in weights])
        path = _write(checkpoint, home / pinned.revision / f"{name}.gguf")
    _name_earlier_imports(path, f"{place}@*/{pinned.revision}")
    return path


def import_folder(folder: Path) -> Path:
    """The GGUF of a model in a local folder, converted again whenever one of its files changes."""
    folder = folder.resolve()
    with _naming(str(folder)):
        paths = [*folder.iterdir(), *folder.glob(f"{source.MORE_TEMPLATES}/*")]
        files = {path.relative_to(folder).as_posix(): path.stat() for path in paths if path.is_file()}
        source.require_files(files)
        weights = source.weight_files(folder, files, lambda name: files[name].st_size)
        used = [*source.describing_files(files), *weights]
        identity = repr([folder, *((name, files[name].st_size, files[name].st_mtime_ns) for name in used)])
        home = cache_dir() / "imported" / _VERSION / f"local-{hashed_name(identity)}"
        target = home / f"{folder.name}.gguf"
        if target.exists():
            return target

        from surgery.sources.importer.checkpoint import Checkpoint, CheckpointHeader

        with _locked(home):
            if not target.exists():
                header = CheckpointHeader(folder, folder.name)
                say(f"Converting {folder.name} to GGUF. This is done once.")
                _write(Checkpoint(header, [folder / name for name in weights]), target)
                _name_earlier_imports(target, home.name)
    return target


def _write(model: TensorSource, target: Path) -> Path:
    """With one tensor in memory at a time."""
    size = sum(tensor.nbytes for tensor in model.tensors.values())
    target.parent.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(target.parent).free < size:
        raise SurgeryError(f"the cache has no room for {human_bytes(size)}; GGUF_SURGERY_CACHE moves it.")
    with whole_or_nothing(target) as partial, partial.open("wb") as file:
        file.write(encode_header(model.fields, model.tensors.values(), _ALIGNMENT))
        for name in model.tensors:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            file.write(model.data(name).data)
        file.write(bytes(-file.tell() % _ALIGNMENT))
        model.check_unchanged()
    return target


def _name_earlier_imports(path: Path, folders: str) -> None:
    for older in (cache_dir() / "imported").glob(f"*/{folders}/*.gguf"):
        if older != path and older.name == path.name and not filecmp.cmp(older, path, shallow=False):
            say(f"An earlier release imported it otherwise. The parent of what was made then is {older}.")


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
