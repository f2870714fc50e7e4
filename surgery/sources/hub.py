"""Files from the Hugging Face Hub, through its own client and cache. The client is imported only when it is needed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from surgery.support.errors import SurgeryError

PREFIX = "hf:"
_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\w[\w.-]*))?(?:/(?P<file>[^\\]*))?", re.ASCII)


class DownloadError(SurgeryError):
    """The Hub could not be reached, or would not give a file."""


@dataclass(frozen=True)
class Repository:
    name: str  # owner/repo
    revision: str = "main"

    def download(self, file: str) -> Path:
        """The file's place in the Hub's cache. A cached file is used as it is, without asking the network."""
        import huggingface_hub

        with self._refusals(file):
            cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
            if isinstance(cached, str):
                return Path(cached)
            return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.revision))

    def size(self, file: str) -> int:
        import huggingface_hub

        with self._refusals(file):
            cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
            if isinstance(cached, str):
                return Path(cached).stat().st_size
            url = huggingface_hub.hf_hub_url(self.name, file, revision=self.revision)
            return huggingface_hub.get_hf_file_metadata(url).size or 0

    def listing(self) -> tuple[str, list[str]]:
        """The commit that the revision names, and its files."""
        import huggingface_hub

        with self._refusals("its list of files"):
            info = huggingface_hub.model_info(self.name, revision=self.revision, timeout=30)
        return str(info.sha), [sibling.rfilename for sibling in info.siblings or []]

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
                f"{self.name} has no revision {self.revision}. Name a branch, tag or commit."
            ) from error
        except Exception as error:  # the client's HTTP library, and so its errors, differ between its versions
            if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
                raise DownloadError(f"{self.name} has no file {file}. Check the name, capitals included.") from error
            cause = error.__cause__ or error
            reason = str(cause).strip().partition("\n")[0].partition(". ")[0].rstrip(".") or type(cause).__name__
            raise DownloadError(
                f"cannot download {file} from {self.name}: {reason}. Check the connection, or name a local file."
            ) from error


def parse(spec: str) -> tuple[Repository, str | None]:
    """Split `hf:owner/repo[@revision][/file.gguf]`."""
    name = _NAME.fullmatch(spec.removeprefix(PREFIX))
    if not name or ".." in (name["file"] or "").split("/"):
        raise SurgeryError(f"cannot read the model name {spec}. Write hf:owner/repo or hf:owner/repo/file.gguf.")
    if name["file"] and not name["file"].lower().endswith(".gguf"):
        raise SurgeryError(f"{name['file']} is not a .gguf file. Name one, or write hf:{name['repo']} to convert it.")
    return Repository(name["repo"], name["revision"] or "main"), name["file"] or None
