"""A GGUF on the Hub, whole or by its header alone."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from surgery.model_file import ModelFile
from surgery.model_file.file import Shard, shards_from
from surgery.model_file.header import MoreHeaderError, read_header
from surgery.model_file.virtual import HeaderOnly
from surgery.sources.hub import PARALLEL_REQUESTS, Repository, shards_of

_FIRST_TRY_BYTES = 1 << 20  # a vocabulary takes 1 to 16 MiB, and the header of a later shard far less


class HubGguf:
    def __init__(self, repository: Repository, file: str) -> None:
        earlier = repository.cached(file)  # by another program, perhaps, and then no network is needed
        self.repository = repository.pinned(earlier.parents[file.count("/")].name if earlier else None)
        self.file = file

    def path(self) -> Path:
        return self.repository.download_models([self.file])[0]

    def open(self) -> ModelFile:
        return ModelFile.open(self.path())

    def preview(self) -> tuple[ModelFile, int]:
        """Its header, and the bytes that are still to be downloaded."""
        files = shards_of(self.file)
        if not (missing := [file for file in files if not self.repository.cached(file)]):
            return self.open(), 0
        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            first, *others = pool.map(self._shard, files)
        return HeaderOnly(shards_from(first, lambda _: others)), self.repository.bytes_to_download(missing)

    def _shard(self, file: str) -> Shard:
        path, size, count = Path(self.repository.name, file), self.repository.size(file), _FIRST_TRY_BYTES
        while True:
            try:
                return Shard(path, read_header(self.repository.first_bytes(file, count), str(path), size), size)
            except MoreHeaderError:
                count *= 4
