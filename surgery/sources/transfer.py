"""Parts of a file on the Hub: its start, and the rest of a download that broke off.

`huggingface_hub` discards an unfinished download. This keeps it, in that client's cache, where it is then found.
"""

import re
from pathlib import Path
from typing import NamedTuple

from surgery.support.errors import SurgeryError
from surgery.support.hashing import read_sha256


class DownloadError(SurgeryError):
    """The Hub could not be reached, or would not give a file."""


class RemoteFile(NamedTuple):
    repository: str
    name: str
    url: str
    size: int
    etag: str  # the SHA-256 of a large file

    @property
    def blob(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, f"models--{self.repository.replace('/', '--')}", "blobs", self.etag)

    @property
    def partial(self) -> Path:
        return self.blob.with_suffix(".resume.incomplete")

    @property
    def is_resumable(self) -> bool:
        """The largest files come only through Xet."""
        from huggingface_hub import constants

        return (
            bool(re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", self.etag))
            and 0 < self.size <= constants.MAX_HTTP_DOWNLOAD_SIZE
        )

    def bytes_to_download(self) -> int:
        begun = [path.stat().st_size for path in (self.blob, self.partial) if self.is_resumable and path.exists()]
        return max(0, self.size - max(begun, default=0))

    def first_bytes(self, count: int) -> bytes:
        from huggingface_hub import constants, get_session
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        count, data = min(count, self.size), bytearray()
        if not count:
            return b""
        headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", self.url, headers=headers, follow_redirects=True, timeout=timeout) as response:
            hf_raise_for_status(response)
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > count:  # a mirror may ignore the range
                    break
        if len(data) < count:
            raise ConnectionError("it came cut short")
        return bytes(data[:count])

    def download(self) -> None:
        """To its blob."""
        from filelock import FileLock
        from huggingface_hub.file_download import http_get
        from huggingface_hub.utils import build_hf_headers

        lock = self.blob.parents[2] / ".locks" / self.blob.parents[1].name / f"{self.etag}.resume.lock"
        for folder in (self.blob.parent, lock.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            if self.blob.exists():
                return
            with self.partial.open("ab") as file:
                if file.tell() < self.size:
                    http_get(
                        self.url,
                        file,
                        resume_size=file.tell(),
                        headers=build_hf_headers(),
                        expected_size=self.size,
                        displayed_filename=self.name,
                    )
            is_whole = self.partial.stat().st_size == self.size
            if not is_whole or (len(self.etag) == 64 and read_sha256([self.partial]) != self.etag):
                self.partial.unlink()
                raise DownloadError(f"{self.name} of {self.repository} arrived damaged, and was deleted. Try again.")
            self.partial.replace(self.blob)
