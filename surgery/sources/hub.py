"""Files from the Hugging Face Hub, through its own client and cache. The client is imported only when it is needed."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import quote

from surgery.model_file import SHARD_NAME
from surgery.sources.hub_names import PREFIX, choices, matching, models_among, read_name
from surgery.support.atomic import write_json
from surgery.support.cache import cache_dir
from surgery.support.console import human_bytes, say
from surgery.support.errors import SurgeryError

_COMMIT = re.compile(r"[0-9a-f]{40}")
_UPDATE = "If it has changed since its first use here, give the same name to `surgery inspect --update`."
# Read once, so that a name keeps its meaning for the whole of a run, even if another command moves it.
_notes: dict[Path, object] = {}
_say_once = cache(say)


class DownloadError(SurgeryError):
    """The Hub could not be reached, or would not give a file."""


@dataclass(frozen=True)
class Repository:
    name: str  # owner/repo
    revision: str = "main"

    def pinned(self, found: str | None = None) -> "Repository":
        """At the commit that the revision named when it was first used here. If that is now, `found` or the Hub's.

        The client's own note of a branch will not do: any program that shares its cache moves it.
        """
        if _COMMIT.fullmatch(self.revision):
            return self
        commit = self._recall("commit")
        return Repository(self.name, commit) if isinstance(commit, str) else self.pin(found)

    def pin(self, commit: str | None = None) -> "Repository":
        """From now on the revision means `commit`, or what it does on the Hub today."""
        if commit is None:
            commit, files = self.listing()
            Repository(self.name, commit)._remember("files", files)
        self._remember("commit", commit)
        return Repository(self.name, commit)

    def files(self) -> list[str]:
        """Those of a pinned repository. They are remembered, so that a tag means the same file offline."""
        files = self._recall("files")
        if not isinstance(files, list):
            self._remember("files", files := self.listing()[1])
        return files

    def _note(self, kind: str) -> Path:
        place = f"{self.name.lower().replace('/', '--')}@{quote(self.revision, safe='')}"  # the Hub ignores capitals
        return cache_dir() / "hub" / f"{place}.{kind}.json"

    def _recall(self, kind: str) -> object:
        if (note := self._note(kind)) not in _notes:
            with suppress(FileNotFoundError, NotADirectoryError, ValueError):
                _notes[note] = json.loads(note.read_bytes())
        return _notes.get(note)

    def _remember(self, kind: str, value: object) -> None:
        note = self._note(kind)
        _notes[note] = value
        try:
            note.parent.mkdir(parents=True, exist_ok=True)
            write_json(note, value)
        except (OSError, SurgeryError):
            if kind == "commit":
                say(f"{note.parent} cannot be written. To get the same files later, write {PREFIX}{self.name}@{value}.")

    def cached(self, file: str) -> Path | None:
        import huggingface_hub

        with self._refusals(file):
            cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(cached) if isinstance(cached, str) else None

    def download_models(self, models: list[str]) -> list[Path]:
        """Each model's first shard, with the others beside it. Nothing is fetched unless all of it fits."""
        wanted = [file for model in models for file in _shards(model)]
        if missing := [file for file in wanted if not self.cached(file)]:
            self.announce(missing)
        paths = {file: self.download(file) for file in wanted}
        return [paths[_shards(model)[0]] for model in models]

    def announce(self, files: list[str]) -> None:
        """Say how much is about to be downloaded, and refuse what the disk cannot hold."""
        from huggingface_hub import constants

        home, total = Path(constants.HF_HUB_CACHE).absolute(), sum(map(self.size, files))
        what = f"{human_bytes(total)} in {len(files)} {'file' if len(files) == 1 else 'files'} from {self.name}"
        free = shutil.disk_usage(next(folder for folder in (home, *home.parents) if folder.exists())).free
        if total > free:
            raise DownloadError(
                f"cannot download {what}: {home} has {human_bytes(free)} free. "
                "Make room, or set HF_HUB_CACHE to a folder on another disk."
            )
        say(f"Downloading {what}, at commit {self.revision[:7]}.")

    def download(self, file: str) -> Path:
        """The file's place in the Hub's cache. A cached file is used as it is, without asking the network."""
        import huggingface_hub

        if cached := self.cached(file):
            return cached
        with self._refusals(file):
            return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.revision))

    def size(self, file: str) -> int:
        import huggingface_hub

        if cached := self.cached(file):
            return cached.stat().st_size
        with self._refusals(file):
            url = huggingface_hub.hf_hub_url(self.name, file, revision=self.revision)
            return huggingface_hub.get_hf_file_metadata(url).size or 0

    def listing(self) -> tuple[str, list[str]]:
        """The commit that the revision names, and its files."""
        import huggingface_hub

        with self._refusals("its list of files"):
            info = huggingface_hub.model_info(self.name, revision=self.revision, timeout=30)
        return str(info.sha), [sibling.rfilename for sibling in info.siblings or []]

    @property
    def spelt(self) -> str:
        """As it is written after `hf:`."""
        return self.name if self.revision == "main" else f"{self.name}@{quote(self.revision, safe='')}"

    @contextmanager
    def _refusals(self, file: str) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError as error:
            raise DownloadError(
                f"{self.name} is gated. Accept its terms on Hugging Face, then set HF_TOKEN or run `hf auth login`."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise DownloadError(
                f"Hugging Face has no public model {self.name}. Check the name, or set HF_TOKEN if it is private."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise DownloadError(
                f"{self.name} has no revision {self.revision}. Name a branch, tag or commit. {_UPDATE}"
            ) from error
        except Exception as error:  # the client's HTTP library, and so its errors, differ between its versions
            if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
                raise DownloadError(
                    f"{self.name} has no file {file}. Check the name, capitals included. {_UPDATE}"
                ) from error
            cause = error.__cause__ or error
            reason = str(cause).strip().partition("\n")[0].partition(". ")[0].rstrip(".") or type(cause).__name__
            raise DownloadError(
                f"cannot download {file} from {self.name}: {reason}. Check the connection, or name a local file."
            ) from error


def parse(spec: str) -> tuple[Repository, str | None]:
    """The repository that a name gives and its GGUF, if it gives one. A tag is looked up in the repository."""
    name = read_name(spec)
    repository = Repository(name.repository, name.revision)
    if name.tag is None:
        return repository, name.file
    pinned = repository.pinned()
    if not (models := models_among(pinned.files())):
        raise SurgeryError(f"{repository.name} holds no GGUF model. To convert it, write {PREFIX}{repository.name}.")
    if not (found := matching(models, name.tag)):
        raise SurgeryError(f"{repository.name} has no {name.tag} model. {choices(repository.spelt, models)} {_UPDATE}")
    if len(found) > 1 or name.tag.lower() == "latest":
        _say_once(f"Taking {found[0]} as {name.tag}{f', rather than {found[1]}' if found[1:] else ''}.")
    return repository, found[0]


def _shards(file: str) -> list[str]:
    if not (shard := SHARD_NAME.fullmatch(file)):
        return [file]
    numbers = range(1, max(1, int(shard["count"])) + 1)
    return [f"{shard['stem']}-{number:05}-of-{shard['count']}{shard['suffix']}" for number in numbers]
