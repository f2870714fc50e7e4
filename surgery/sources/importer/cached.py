"""A safetensors model as a GGUF: read where it lies, or converted once and found again without the network."""

import filecmp
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from surgery.model_file import ModelFile
from surgery.model_file.header import Field
from surgery.model_file.virtual import HeaderOnly, VirtualFile, lay_out
from surgery.sources.hub import PARALLEL_REQUESTS, DownloadError, Repository, check_room, say_once
from surgery.sources.hub_names import IN_HUB_CACHE, choices, models_among
from surgery.sources.importer import source
from surgery.support.atomic import whole_or_nothing
from surgery.support.cache import cache_dir
from surgery.support.console import command_line, progress, say
from surgery.support.errors import SurgeryError
from surgery.support.hashing import hashed_name

if TYPE_CHECKING:
    from surgery.sources.importer.checkpoint import Checkpoint, CheckpointHeader

# Raise this when the same source would convert to other bytes. Recipes name their parent by its hash, so then add the
# earlier header to `Importable._other_imports`.
_VERSION = "v3"


class Importable(ABC):
    """A checkpoint that has been found. Nothing of it is read until it is asked for."""

    label: str  # by which messages name it
    name: str  # of its GGUF, without the suffix
    first_name: str  # that the first release gave it
    target: Path  # where that is, or would be written
    # A card that can be edited is not copied, or the model's hash would change with it.
    has_fixed_card: bool

    def path(self) -> Path:
        """Of the GGUF, which is written if it is not there."""
        if not self.target.exists():
            with _locked(self.target.parent):
                if not self.target.exists():
                    self._write(self._virtual(self._checkpoint(to_write=True)))
        return self.target

    def open(self) -> ModelFile:
        """The GGUF if it is there, and else the checkpoint as that same file."""
        file = ModelFile.open(self.target) if self.target.exists() else self._virtual(self._checkpoint())
        file.other_imports = self._other_imports
        with suppress(OSError):
            self.target.parent.mkdir(parents=True, exist_ok=True)  # an envelope goes beside the model
        return file

    def preview(self) -> tuple[ModelFile, int]:
        """Its header, and the bytes that are still to be downloaded."""
        return self.open(), 0

    @abstractmethod
    def _folder(self) -> Path:
        """Which has every file but the weights."""

    @abstractmethod
    def _files(self) -> Collection[str]: ...

    @abstractmethod
    def _fetch_weights(self, *, to_write: bool) -> list[Path]: ...

    @abstractmethod
    def _converter_arguments(self) -> list[str | Path]: ...

    @cached_property
    def _header(self) -> "CheckpointHeader":
        from surgery.sources.importer.checkpoint import CheckpointHeader

        header = CheckpointHeader(self._folder())
        if header.has_tower:
            say_once(
                f"Taking only the text model of {self.label}. For images or sound, give `llama-server --mmproj` the "
                f"mmproj file of any GGUF of it, or make one with `{self._converter('--mmproj')}`."
            )
        return header

    @cached_property
    def _weight_files(self) -> list[str]:
        from surgery.sources.importer.naming import text_names

        return source.weight_files(self._header.folder, self._files(), partial(text_names, config=self._header.config))

    def _checkpoint(self, *, to_write: bool = False) -> "Checkpoint":
        from surgery.sources.importer.checkpoint import Checkpoint
        from surgery.sources.importer.stored import WeightFile

        with self._naming():
            files = list(map(WeightFile.open, self._fetch_weights(to_write=to_write)))
            return Checkpoint(self._header, files, self.name, with_card=self.has_fixed_card)

    def _virtual(self, checkpoint: "Checkpoint", fields: dict[str, Field] | None = None) -> VirtualFile:
        method = f"{_VERSION} {hashed_name(ascii(checkpoint.header.config.settings.values))}"
        return VirtualFile(checkpoint, fields or checkpoint.fields, self.target, checkpoint.weights, method)

    def _other_imports(self) -> Iterator[ModelFile]:
        """As the first release imported it, and as a copy of it in a folder or on the Hub is imported."""
        checkpoint = self._checkpoint()
        tried, header = [checkpoint.fields], checkpoint.header
        first = checkpoint.fields_with(self.first_name, header.first_keys())
        for fields in (first, checkpoint.fields_with(self.name, header.keys(with_card=not self.has_fixed_card))):
            if fields not in tried:
                tried.append(fields)
                yield self._virtual(checkpoint, fields)

    def _write(self, model: VirtualFile) -> None:
        check_room(self.label, written=(self.target, model.size))
        say(f"Converting {self.label} to GGUF. This is done once.")
        with whole_or_nothing(self.target) as partial, partial.open("wb") as file:
            with progress(f"Writing {self.target.name}", model.size) as advance:
                for run in model.runs():
                    advance(file.write(run.data))
            model.check_unchanged()
        within = self.target.relative_to(cache_dir() / "imported" / _VERSION)
        for older in (version / within for version in (cache_dir() / "imported").iterdir()):
            if older != self.target and older.exists() and not filecmp.cmp(older, self.target, shallow=False):
                say(f"An earlier release imported it otherwise. The parent of what was made then is {older}.")

    def _converter(self, *options: str) -> str:
        return command_line(["python", "convert_hf_to_gguf.py", *options, *self._converter_arguments()])

    @contextmanager
    def _naming(self) -> Iterator[None]:
        """Complete the importer's reasons, which are clauses such as "it has no config.json"."""
        try:
            yield
        except (DownloadError, NotACheckpointError):
            raise
        except SurgeryError as error:
            converter = self._converter("--outtype", "bf16", "--outfile", f"{self.name}.gguf")
            raise SurgeryError(
                f"cannot import {self.label}: {error} Name a GGUF of it instead, which llama.cpp's `{converter}` makes."
            ) from error


class NotACheckpointError(SurgeryError):
    """A repository has GGUFs instead."""


class LocalCheckpoint(Importable):
    """It is converted again whenever one of its files changes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder = folder.resolve()
        snapshot = IN_HUB_CACHE.fullmatch(folder.as_posix())
        self.has_fixed_card = bool(snapshot and not snapshot["within"])
        self.label, self.first_name = str(folder), folder.name
        self.name = snapshot["repo"].partition("--")[2] if snapshot and self.has_fixed_card else folder.name
        paths = [*folder.iterdir(), *folder.glob(f"{source.MORE_TEMPLATES}/*")]
        self._stats = {path.relative_to(folder).as_posix(): path.stat() for path in paths if path.is_file()}
        with self._naming():
            source.require_files(self._stats)
        used = [
            *source.describing_files(self._stats),
            *sorted(name for name in self._stats if name.endswith(".safetensors")),
        ]
        identity = repr([folder, *((name, self._stats[name].st_size, self._stats[name].st_mtime_ns) for name in used)])
        self.target = cache_dir() / "imported" / _VERSION / f"local-{hashed_name(identity)}" / f"{self.name}.gguf"

    def _folder(self) -> Path:
        return self.folder

    def _files(self) -> Collection[str]:
        return self._stats

    def _fetch_weights(self, *, to_write: bool) -> list[Path]:
        return [self.folder / name for name in self._weight_files]

    def _converter_arguments(self) -> list[str | Path]:
        return [self.folder]


class HubCheckpoint(Importable):
    """Its GGUF goes in a folder named after the commit that it came from."""

    has_fixed_card = True

    def __init__(self, repository: Repository) -> None:
        self.label = repository.name
        self.name = self.first_name = repository.name.partition("/")[2]
        imports, place = cache_dir() / "imported" / _VERSION, repository.name.replace("/", "--")
        home = imports / f"{place}@{quote(repository.revision, safe='')}"
        earlier = next(imports.parent.glob(f"*/{home.name}/*/{self.name}.gguf"), None)  # by any version
        self.repository, self._spelt = repository.pinned(earlier.parent.name if earlier else None), repository.spelt
        ending = f"{self.repository.revision}/{self.name}.gguf"
        self.target = min(imports.glob(f"{place}@*/{ending}"), default=home / ending)

    def preview(self) -> tuple[ModelFile, int]:
        if not self.target.exists():
            with self._naming():
                if missing := self._missing():
                    return self._header_only(), self.repository.bytes_to_download(missing)
        return super().preview()

    def _folder(self) -> Path:
        source.require_files(files := self._files())
        wanted = source.describing_files(files) + [file for file in files if file == source.CARD]
        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            config, *_ = pool.map(self.repository.download, wanted)
        return config.parent

    def _files(self) -> Collection[str]:
        files = self.repository.files()
        convertible = source.CONFIG in files and any(file.endswith(".safetensors") for file in files)
        if not convertible and (models := models_among(files)):
            raise NotACheckpointError(
                f"{self.label} holds GGUF files, not a model to convert. {choices(self._spelt, models)}"
            )
        return files

    def _missing(self) -> list[str]:
        return [file for file in self._weight_files if not self.repository.cached(file)]

    def _header_only(self) -> HeaderOnly:
        from surgery.sources.importer.checkpoint import Checkpoint
        from surgery.sources.importer.stored import WeightFile, read_tensors

        def described(file: str) -> WeightFile:
            return WeightFile(
                read_tensors(file, self.repository.size(file), partial(self.repository.first_bytes, file))
            )

        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            checkpoint = Checkpoint(
                self._header, list(pool.map(described, self._weight_files)), self.name, with_card=True
            )
        return HeaderOnly([lay_out(checkpoint, checkpoint.fields, self.target)[1]])

    def _fetch_weights(self, *, to_write: bool) -> list[Path]:
        if missing := self._missing():
            size = self._header_only().size  # whatever can be refused is refused before the weights are downloaded
            self.repository.announce(missing, (self.target, size) if to_write else None)
        return list(map(self.repository.download_resuming, self._weight_files))

    def _converter_arguments(self) -> list[str | Path]:
        return ["--remote", self.label]


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    from filelock import FileLock

    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        yield
