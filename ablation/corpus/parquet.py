"""The rows of a Parquet file, whose size is checked before they are unpacked. A kilobyte can stand for gigabytes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ablation.corpus.documents import MAX_BYTES, MAX_VALUES, PASSAGE_BYTES, StoredRecord, TooLargeError
from ablation.corpus.messages import BadRecordError
from ablation.corpus.records import Records
from surgery.support.errors import SurgeryError

_MAX_STORED = 2 * MAX_BYTES  # pages hold lengths and levels beside the text
_ROWS_IN_ARROW = 1 << 16
_ROWS_IN_PYTHON = 256
_BATCH_BYTES = 1 << 20
_MOST_GROWTH = 200  # of a large file's text over its size; real text grows less than tenfold


class ParquetTable:
    """The columns that `records` reads. Its bytes are those of its unpacked groups, shared equally by their rows."""

    def __init__(self, path: Path, records: Records, is_whole: bool) -> None:
        self._path, self._limit = path, MAX_BYTES if is_whole else max(MAX_BYTES, _MOST_GROWTH * path.stat().st_size)
        with _opened(path) as file:
            table = pq.ParquetFile(file)
            self._metadata, self._columns = table.metadata, records.fields_to_read(table.schema_arrow.names)
        self._groups: list[tuple[int, int, list[pq.ColumnChunkMetaData]]] = []  # rows, bytes, and what is read
        unread, values = [], 0
        for group in map(self._metadata.row_group, range(self._metadata.num_row_groups)):
            chunks = list(map(group.column, range(group.num_columns)))
            unread += [chunk for chunk in chunks if not self._is_read(chunk) and _is_prose(chunk)]
            chunks = list(filter(self._is_read, chunks))
            size = max(group.num_rows, sum(chunk.total_uncompressed_size for chunk in chunks))
            self._groups.append((group.num_rows, size if group.num_rows else 0, chunks))
            values += max((chunk.num_values for chunk in chunks), default=0)
        self.size = sum(size for _, size, _ in self._groups)
        checked = self.size if is_whole else min(PASSAGE_BYTES, self.size)  # what the other columns are held against
        for chunk in unread:
            name = chunk.path_in_schema.partition(".")[0]
            records.count_unread(name, chunk.total_uncompressed_size * checked // max(1, self.size))
        if not is_whole:
            self._check_growth(max(self.size, 16 * values))
        elif self.size > _MAX_STORED or values > MAX_VALUES:
            raise TooLargeError(path)

    def rows(self, is_wanted: Callable[[int, int], object] = lambda _start, _end: True) -> Iterator[StoredRecord]:
        """At least those in the stretches of bytes that are wanted. A group is unpacked up to the last of them."""
        start = first_row = unpacked = 0
        with _opened(self._path) as file:
            for group, (count, size, _) in enumerate(self._groups):
                row, batches = 0, self._batches(file, group)
                while row < count and is_wanted(start + row * size // count, start + size):
                    if (batch := next(batches, None)) is None:
                        raise _damaged(self._path)
                    unpacked += sum(map(_text_bytes, _leaves(batch.columns)))
                    self._check_growth(unpacked)
                    edges = [start + at * size // count for at in range(row, row + len(batch) + 1)]
                    for at, value in enumerate(_rows(batch) if is_wanted(edges[0], edges[-1]) else ()):
                        yield StoredRecord(
                            edges[at], edges[at + 1], f"row {first_row + row + at + 1} of {self._path}", value
                        )
                    row += len(batch)
                start, first_row = start + size, first_row + count

    def _check_growth(self, size: int) -> None:
        if size > self._limit:
            raise TooLargeError(
                f"unpacked, {self._path}", f"{MAX_BYTES >> 20} MiB and of {_MOST_GROWTH} times its size"
            )

    def _batches(self, file: BinaryIO, group: int) -> Iterator[pa.RecordBatch]:
        count, size, chunks = self._groups[group]
        # A value that repeats is stored once, so it stays in its dictionary until the copies have been counted.
        shared = {at for at, chunk in enumerate(chunks) if chunk.has_dictionary_page and not _is_delta(chunk)}
        # Values stored as changes to the one before cannot be kept so, but none is longer than its chunk.
        longest = sum(chunk.total_uncompressed_size for chunk in chunks if _is_delta(chunk))
        rows = max(1, min(_BATCH_BYTES * count // size, _ROWS_IN_ARROW, self._limit // max(1, longest)))
        given = 0
        while True:
            names, passed, entries = [chunks[at].path_in_schema for at in shared], 0, dict[int, int]()
            reader = pq.ParquetFile(
                file, metadata=self._metadata, read_dictionary=names, buffer_size=_BATCH_BYTES, pre_buffer=False
            )
            for batch in reader.iter_batches(rows, row_groups=[group], columns=self._columns):
                if (passed := passed + len(batch)) > given:
                    yield batch.slice(given - passed + len(batch))
                    given = passed
                # Once a writer's dictionary is full it stores values in full, and Arrow's would grow to hold them all.
                sizes = {at: len(leaf.dictionary) for at, leaf in enumerate(_leaves(batch.columns)) if _is_coded(leaf)}
                entries = entries or sizes
                if full := {at for at in shared & sizes.keys() if sizes[at] > entries[at]}:
                    shared -= full
                    break
            else:
                return

    def _is_read(self, chunk: pq.ColumnChunkMetaData) -> bool:
        return any(f"{chunk.path_in_schema}.".startswith(f"{column}.") for column in self._columns)


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except BadRecordError as problem:
        raise SurgeryError(f"{path} {problem}.") from None
    except (pa.ArrowException, UnicodeDecodeError):
        raise _damaged(path) from None


def _damaged(path: Path) -> SurgeryError:
    return SurgeryError(f"{path} is not a whole Parquet file. Download or export it again.")


def _rows(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    for first in range(0, len(batch), _ROWS_IN_PYTHON):
        for row in batch.slice(first, _ROWS_IN_PYTHON).to_pylist():
            yield {name: _cleaned(value) for name, value in row.items()}


def _is_delta(chunk: pq.ColumnChunkMetaData) -> bool:
    return "DELTA_BYTE_ARRAY" in chunk.encodings


def _is_prose(chunk: pq.ColumnChunkMetaData) -> bool:
    """Whether its strings are longer on average than an id or an address."""
    return chunk.physical_type == "BYTE_ARRAY" and chunk.total_uncompressed_size > 200 * chunk.num_values + 1024


def _leaves(arrays: Sequence[pa.Array]) -> Iterator[pa.Array]:
    """One array for each stored column, in their order."""
    for array in arrays:
        if pa.types.is_struct(array.type):
            yield from _leaves(array.flatten())
        elif pa.types.is_nested(array.type):
            yield from _leaves([array.values])
        elif isinstance(array, pa.ExtensionArray):
            yield from _leaves([array.storage])
        else:
            yield array


def _is_coded(leaf: pa.Array) -> bool:
    return pa.types.is_dictionary(leaf.type)


def _text_bytes(leaf: pa.Array) -> int:
    """The size of its strings, once every copy is spelt out."""
    if _is_coded(leaf):
        if not _is_text(leaf.type.value_type):
            return 0
        return pc.sum(pc.binary_length(leaf.dictionary).take(leaf.indices)).as_py() or 0
    return (pc.sum(pc.binary_length(leaf)).as_py() or 0) if _is_text(leaf.type) else leaf.nbytes


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def _cleaned(value: Any, depth: int = 0) -> Any:
    """A struct has every field of every row, so a call gets the arguments of all the others, as nulls."""
    if isinstance(value, list):
        return [_cleaned(item, depth) for item in value]
    if isinstance(value, dict):
        is_message = depth == 0 and ("role" in value or "from" in value)  # whose null content says that it has one
        return {name: _cleaned(item, depth + 1) for name, item in value.items() if item is not None or is_message}
    return value
