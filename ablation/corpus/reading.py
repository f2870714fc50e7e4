"""The text that cuts are measured on: the user's files and folders, or the starter corpus."""

import hashlib
import os
import re
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import resources
from itertools import accumulate, islice
from pathlib import Path

from ablation.corpus import folders
from ablation.corpus.documents import MAX_BYTES, MAX_CORPUS_BYTES, Document, TooLargeError, as_text, normalise
from ablation.corpus.files import read_documents
from ablation.corpus.large import LargeCorpus, LargeFile
from ablation.corpus.layouts import RECORD_SUFFIXES, TABLE_SUFFIXES, layout_of
from ablation.corpus.messages import Note
from surgery.support.errors import SurgeryError

# A folder may hold images or settings, which are passed over. A file with one of these endings was meant to be read.
_CORPUS_SUFFIXES = (".txt", ".md", ".jsonl", ".ndjson", ".parquet")
# One with these may have been, and was if it outweighs all that could be read and is no small file of settings.
_DATA_SUFFIXES = (*TABLE_SUFFIXES, ".json", ".arrow", ".gz", ".zst", ".xz", ".bz2", ".zip", ".pdf", ".docx", ".xlsx")
_DATA_NAME = re.compile(r"(train|test|val|dev|eval|data|corpus)", re.IGNORECASE)
_SETTINGS_BYTES = 4096
_MOST_LISTED = 5


@dataclass(frozen=True)
class Corpus:
    name: str  # file and folder names, without their location
    documents: tuple[Document, ...]
    model_written: bool = False
    skipped: tuple[str, ...] = ()  # files in a folder that hold no readable text
    warnings: tuple[str, ...] = ()  # sentences on each guess, and on what was passed over
    parts: tuple[tuple[str, int], ...] = ()  # for each path given, a name of its own and its number of documents
    large: LargeCorpus | None = None  # in place of `documents`, where there are too many to read

    @property
    def sources(self) -> list[str]:
        """The names of the paths that were given, in order."""
        return [name for name, _ in self.parts] or [self.name]

    def source_of(self, document: int) -> int:
        """The index in `sources` of the path that a document came from."""
        return bisect_right(self._ends, document)

    @cached_property
    def _ends(self) -> list[int]:
        return list(accumulate(count for _, count in self.parts))

    @cached_property
    def sha256(self) -> str:
        """Of the documents in order, so neither a file's name nor its format changes it, unless it is `large`."""
        if self.large:
            return self.large.sha256
        digest = hashlib.sha256()
        for document in self.documents:
            data = as_text(document).encode()
            digest.update(b"%s %d\n" % (b"text" if isinstance(document, str) else b"chat", len(data)))
            digest.update(data)
        return digest.hexdigest()


def read_corpus(paths: Sequence[Path], *, text_field: str | None = None) -> Corpus:
    """Read files and folders in the order given. With no paths, the starter corpus."""
    paths = [Path(os.path.expanduser(path)) for path in paths]  # noqa: PTH111 - it takes "~name" for no user
    for path in paths:
        if not os.path.exists(path):  # noqa: PTH110 - unlike Path.exists, it takes a name that is too long
            raise SurgeryError(f"the corpus {path} does not exist. Give a file or a folder.")
    if text_field is not None and not any(_has_fields(path, text_field) for path in paths):
        raise SurgeryError(
            "--text-field names a field of a JSON Lines, Parquet or CSV corpus, and none was given. Leave it out."
        )
    if not paths:
        return _starter_corpus()

    with suppress(TooLargeError):
        return _read(paths, text_field, _Reader(text_field))
    if pipe := next((path for path in paths if not (path.is_file() or path.is_dir())), None):
        raise SurgeryError(
            f"the corpus is over {MAX_BYTES >> 20} MiB, so it is read in parts, and {pipe} can only be read once. "
            "Save it as a file."
        )
    opener = _Opener(text_field)
    corpus, files = _read(paths, text_field, opener), iter(opener.files)
    large = LargeCorpus([list(islice(files, count)) for _, count in corpus.parts], text_field)
    return replace(corpus, parts=tuple((name, 0) for name in corpus.sources), large=large)


def _read(paths: Sequence[Path], text_field: str | None, reader: "_Reader") -> Corpus:
    parts: dict[str, int] = {}
    for path in paths:
        before, name = reader.count, _name([path])
        if path.is_dir():
            reader.read_folder(path)
        else:
            reader.read_file(path, name, text_field)
        if reader.count == before:
            reader.warnings.append(f"{name} holds no text.")
        parts[f"{name} ({len(parts) + 1})" if name in parts else name] = reader.count - before
    if not reader.count:
        raise SurgeryError(
            f"the corpus {_name(paths)} is empty: it holds no readable text. "
            "Give UTF-8 text, JSON Lines or Parquet, or leave out --corpus to use the starter corpus."
        )
    warnings = tuple(warning.encode(errors="replace").decode() for warning in reader.all_warnings())
    return Corpus(_name(paths), tuple(reader.documents), False, tuple(reader.skipped), warnings, tuple(parts.items()))


class _Reader:
    def __init__(self, text_field: str | None) -> None:
        self.documents: list[Document] = []
        self.skipped: list[str] = []
        self.warnings: list[str] = []
        self._text_field = text_field
        self._size = 0
        self._notes: dict[str, list[str]] = {}  # the files of which each is true

    @property
    def count(self) -> int:
        return len(self.documents)

    def read_file(self, file: Path, name: str, text_field: str | None) -> None:
        """All of it, or none."""
        notes: dict[str, None] = {}
        self._size += self._take(file, name, text_field, notes.setdefault)
        for note in notes:
            self._notes.setdefault(note, []).append(name)

    def _take(self, file: Path, name: str, text_field: str | None, note: Note) -> int:
        """Returns the size of its text."""
        documents, size = [], 0
        for document in read_documents(file, text_field, note):
            documents.append(document)
            size += len(as_text(document).encode())
            if self._size + size > MAX_BYTES:
                raise TooLargeError(file)
        self.documents += documents
        return size

    def read_folder(self, folder: Path) -> None:
        size_before, read, ours = self._size, [], False
        failures: list[tuple[int, str, Path, SurgeryError]] = []
        for file in folders.entries(folder):
            name, suffix = file.relative_to(folder).as_posix(), file.suffix.lower()
            if not file.is_file():
                self._notes.setdefault("is passed over, being no file but a link or a pipe", []).append(name)
            elif folders.is_ours(file):
                ours = True
            else:
                try:
                    self.read_file(file, name, None if suffix in TABLE_SUFFIXES else self._text_field)
                    read.append(name)
                except SurgeryError as error:
                    if suffix in _CORPUS_SUFFIXES or isinstance(error, TooLargeError):
                        raise
                    failures.append((file.stat().st_size, name, file, error))
        self._pass_over(failures, self._size - size_before)
        if ours:
            self.warnings.append(f"models and results of gguf-surgery in {_name([folder])} are not read as text.")
        if "README.md" in read and any(name.lower().endswith(RECORD_SUFFIXES) for name in read):
            self.warnings.append(f"README.md is read too, beside the records in {_name([folder])}.")

    def all_warnings(self) -> list[str]:
        return [*(f"{_listed(names)} {note}." for note, names in self._notes.items()), *self.warnings]

    def _pass_over(self, failures: list[tuple[int, str, Path, SurgeryError]], size_read: int) -> None:
        if not failures:
            return
        self.skipped += [file.name for _, _, file, _ in failures]
        failures.sort(key=lambda failure: (failure[2].suffix.lower() not in _DATA_SUFFIXES, -failure[0]))
        data = [(size, name) for size, name, file, _ in failures if file.suffix.lower() in _DATA_SUFFIXES]
        meant = [size > _SETTINGS_BYTES or _DATA_NAME.search(name) for size, name in data]
        if any(meant) and sum(size for size, _ in data) > size_read:
            *_, error = next(failure for failure, is_meant in zip(failures, meant, strict=False) if is_meant)
            raise SurgeryError(f"{error} If it is no part of the corpus, move it out of the folder.")
        _, name, file, error = failures[0]
        names = ", ".join(name for _, name, _, _ in failures[:_MOST_LISTED])
        if len(failures) > _MOST_LISTED:
            names += ", ..."
        self.warnings.append(
            f"passed over {len(failures):,} of a folder's files, which cannot be read as text ({names}): "
            f"{str(error).replace(str(file), name)}"
        )


class _Opener(_Reader):
    """Takes the same files, but only opens them."""

    def __init__(self, text_field: str | None) -> None:
        super().__init__(text_field)
        self.files: list[LargeFile] = []

    @property
    def count(self) -> int:
        return len(self.files)

    def _take(self, file: Path, name: str, text_field: str | None, note: Note) -> int:
        if self._size + file.stat().st_size > MAX_CORPUS_BYTES:
            raise TooLargeError(f"with {file} the corpus", f"{MAX_CORPUS_BYTES >> 40} TiB")
        if (opened := LargeFile(file, name, text_field, note)).size:
            self.files.append(opened)
        return opened.size


def _has_fields(path: Path, text_field: str) -> bool:
    if path.is_dir():
        return any(layout_of(file, text_field) in ("json", "parquet") for file in folders.entries(path))
    return path.is_fifo() or layout_of(path, text_field) != "text"


def _listed(names: list[str]) -> str:
    return names[0] + (f", like {len(names) - 1:,} more of the files," if len(names) > 1 else "")


def _starter_corpus() -> Corpus:
    files = sorted((resources.files("ablation") / "starter_corpus").iterdir(), key=lambda file: file.name)
    texts = (file.read_text(encoding="utf-8") for file in files if file.name.endswith(".txt"))
    return Corpus("starter corpus", tuple(map(normalise, texts)), model_written=True)


def _name(paths: Sequence[Path]) -> str:
    names = [Path(os.path.abspath(path)).name for path in paths[:3]]  # noqa: PTH100 - a link keeps its own name
    listed = ", ".join(names) + (f" and {len(paths) - 3} more" if len(paths) > 3 else "")
    return listed.encode(errors="replace").decode()
