"""The text that cuts are measured on: the user's files and folders, or the starter corpus."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from pathlib import Path

from ablation.corpus.files import (
    MAX_BYTES,
    RECORD_SUFFIXES,
    Document,
    TooLargeError,
    as_text,
    normalise,
    read_documents,
)
from surgery.support.errors import SurgeryError

# A folder may hold images or settings, which are passed over. A file with one of these endings was meant to be read.
_CORPUS_SUFFIXES = (".txt", ".md", ".jsonl", ".ndjson", ".parquet")


@dataclass(frozen=True)
class Corpus:
    name: str  # file and folder names, without their location
    documents: tuple[Document, ...]
    model_written: bool = False
    skipped: tuple[str, ...] = ()  # files in a folder that hold no readable text

    @cached_property
    def sha256(self) -> str:
        """Of the documents in order, so neither a file's name nor its format changes it."""
        digest = hashlib.sha256()
        for document in self.documents:
            data = as_text(document).encode()
            digest.update(b"%s %d\n" % (b"text" if isinstance(document, str) else b"chat", len(data)))
            digest.update(data)
        return digest.hexdigest()


def read_corpus(paths: Sequence[Path], *, text_field: str | None = None) -> Corpus:
    """Read files and folders in the order given. With no paths, the starter corpus."""
    files = [(file, file != path) for path in map(Path, paths) for file in _files(path)]
    if text_field is not None and not any(file.suffix.lower() in RECORD_SUFFIXES for file, _ in files):
        raise SurgeryError("--text-field names a field of a JSON Lines or Parquet corpus, and none was given.")
    if not paths:
        return _starter_corpus()

    documents: list[Document] = []
    skipped = []
    size = 0
    for file, in_folder in files:
        count_before, size_before = len(documents), size
        try:
            for document in read_documents(file, text_field):
                documents.append(document)
                size += len(as_text(document).encode())
                if size > MAX_BYTES:
                    raise TooLargeError(file)
        except SurgeryError as error:
            if not in_folder or file.suffix.lower() in _CORPUS_SUFFIXES or isinstance(error, TooLargeError):
                raise
            del documents[count_before:]
            size = size_before
            skipped.append(file.name)
    name = _name(paths)
    if not documents:
        raise SurgeryError(
            f"the corpus {name} is empty: it holds no readable text. "
            "Give UTF-8 text, JSON Lines or Parquet, or leave out --corpus to use the starter corpus."
        )
    return Corpus(name, tuple(documents), skipped=tuple(skipped))


def _starter_corpus() -> Corpus:
    files = sorted((resources.files("ablation") / "starter_corpus").iterdir(), key=lambda file: file.name)
    texts = (file.read_text(encoding="utf-8") for file in files if file.name.endswith(".txt"))
    return Corpus("starter corpus", tuple(map(normalise, texts)), model_written=True)


def _files(path: Path) -> Iterator[Path]:
    """The path itself, or the visible files under it in an order that is the same on every system."""
    if not os.path.exists(path):  # noqa: PTH110 - unlike Path.exists, it takes a name that is too long
        raise SurgeryError(f"the corpus {path} does not exist. Give a file or a folder.")
    if not path.is_dir():
        yield path
        return
    for folder, subfolders, names in os.walk(path, onerror=_refuse_folder):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        files = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, files)


def _refuse_folder(error: OSError) -> None:
    raise SurgeryError(f"cannot read {error.filename}: {error.strerror}.")


def _name(paths: Sequence[Path]) -> str:
    names = [Path(os.path.abspath(path)).name for path in paths[:3]]  # noqa: PTH100 - a link keeps its own name
    listed = ", ".join(names) + (f" and {len(paths) - 3} more" if len(paths) > 3 else "")
    return listed.encode(errors="replace").decode()
