"""Files from the Hugging Face Hub, through its own client and cache. The client is imported only when it is needed."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import quote

from surgery.model_file import SHARD_NAME
from surgery.sources.hub_names import PREFIX, choices, matching, models_among, read_name
from surgery.sources.transfer import DownloadError, RemoteFile
from surgery.support.atomic import write_json
from surgery.support.cache import cache_dir
from surgery.support.console import human_bytes, say
from surgery.support.errors import SurgeryError

_COMMIT = re.compile(r"[0-9a-f]{40}")
_UPDATE = "If it has changed since its first use here, give the same name to `surgery inspect --update`."
# Read once, so that a name keeps its meaning for the whole of a run, even if another command moves it.
_notes: dict[Path, object] = {}
say_once = cache(say)
PARALLEL_REQUESTS = 16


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
        wanted = [file for model in models for file in shards_of(model)]
        if missing := [file for file in wanted if not self.cached(file)]:
            self.announce(missing)
        paths = {file: self.download_resuming(file) for file in wanted}
        return [paths[shards_of(model)[0]] for model in models]

    def bytes_to_download(self, files: list[str]) -> int:
        """Of files that are not cached, less what an unfinished download left."""
        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            return sum(remote.bytes_to_download() for remote in pool.map(self._described, files))

    def announce(self, files: list[str], written: tuple[Path, int] | None = None) -> None:
        """Say how much is about to be downloaded, if the disk can hold it and any file that is then `written`."""
        total = self.bytes_to_download(files)
        check_room(self.name, total, written)
        count = f"{len(files)} {'file' if len(files) == 1 else 'files'}"
        say(f"Downloading {human_bytes(total)} in {count} from {self.name}, at commit {self.revision[:7]}.")

    def download_resuming(self, file: str) -> Path:
        """As `download`, but what arrives is kept for the next try if this one breaks off."""
        if self.cached(file) or not (remote := self._described(file)).is_resumable:
            return self.download(file)
        with self._refusals(file):
            remote.download()
        path = self.download(file)  # which only links to the blob
        if not path.is_symlink():  # or copies it, where links are not allowed
            remote.blob.unlink(missing_ok=True)
        return path

    def download(self, file: str) -> Path:
        """The file's place in the Hub's cache. A cached file is used as it is, without asking the network."""
        import huggingface_hub

        if cached := self.cached(file):
            return cached
        with self._refusals(file):
            return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.revision))

    def size(self, file: str) -> int:
        cached = self.cached(file)
        return cached.stat().st_size if cached else self._described(file).size

    def first_bytes(self, file: str, count: int) -> bytes:
        """No more of the file is downloaded."""
        if cached := self.cached(file):
            with cached.open("rb") as opened:
                return opened.read(count)
        with self._refusals(file):
            return self._described(file).first_bytes(count)

    def _described(self, file: str) -> RemoteFile:
        with self._refusals(file):
            return _remote(self, file)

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
        except DownloadError:
            raise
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


@cache
def _remote(repository: Repository, file: str) -> RemoteFile:
    import huggingface_hub

    url = huggingface_hub.hf_hub_url(repository.name, file, revision=repository.revision)
    metadata = huggingface_hub.get_hf_file_metadata(url)
    return RemoteFile(repository.name, file, url, metadata.size or 0, metadata.etag or "")


def check_room(what: str, downloaded: int = 0, written: tuple[Path, int] | None = None) -> None:
    """Refuse a download, or the GGUF that is written of a checkpoint, that the disks cannot hold."""
    needs = [(*written, "its GGUF", "GGUF_SURGERY_CACHE")] if written else []
    if downloaded:
        from huggingface_hub import constants

        needs.insert(0, (Path(constants.HF_HUB_CACHE), downloaded, "the download", "HF_HUB_CACHE"))
    taken = Counter[int]()  # by disk
    for path, size, part, variable in needs:
        folder = next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())
        free = max(0, shutil.disk_usage(folder).free - taken[folder.stat().st_dev])
        if size > free:
            raise DownloadError(
                f"there is no room for {what}: {part} takes {human_bytes(size)}, and {folder} would have "
                f"{human_bytes(free)} free. Make room, or set {variable} to a folder on another disk."
            )
        taken[folder.stat().st_dev] += size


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
        say_once(f"Taking {found[0]} as {name.tag}{f', rather than {found[1]}' if found[1:] else ''}.")
    return repository, found[0]


def shards_of(file: str) -> list[str]:
    if not (shard := SHARD_NAME.fullmatch(file)):
        return [file]
    numbers = range(1, max(1, int(shard["count"])) + 1)
    return [f"{shard['stem']}-{number:05}-of-{shard['count']}{shard['suffix']}" for number in numbers]
