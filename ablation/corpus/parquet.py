"""The rows of a Parquet file, whose size is checked before they are unpacked. A kilobyte can stand for gigabytes."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ablation.corpus.documents import MAX_BYTES, MAX_VALUES, PASSAGE_BYTES, Record, Stretch, TooLargeError
from ablation.corpus.messages import BadRecordError
from ablation.corpus.records import Records
from surgery.support.errors import SurgeryError

_MAX_STORED = 2 * MAX_BYTES  # pages hold lengths and levels beside the text
_ROWS_IN_ARROW = 1 << 16
_ROWS_IN_PYTHON = 256
_BATCH_BYTES = 1 << 20
_MOST_GROWTH = 200  # of a large file's text over its size; real text grows less than tenfold


def parquet_rows(path: Path, records: Records) -> Iterator[tuple[str, Any]]:
    """Each row after the words for its place, with the columns that `records` reads."""
    number = size = 0
    with _opened(path) as file:
        table = _Table(file, records)
        for name, unread in table.unread:
            records.count_unread(name, unread)
        if sum(table.sizes) > _MAX_STORED or table.values > MAX_VALUES:
            raise TooLargeError(path)
        for group in range(len(table.rows)):
            for batch in table.batches(file, group, _ROWS_IN_ARROW, MAX_BYTES):
                size += sum(map(_text_bytes, _leaves(batch.columns)))
                if size > MAX_BYTES:
                    raise TooLargeError(path)
                for row in _rows(batch):
                    number += 1
                    yield f"row {number} of {path}", row


class LargeParquet:
    """Its bytes are those of its unpacked row groups, and the rows of a group have equal shares of them."""

    def __init__(self, path: Path, records: Records) -> None:
        self._path, self._limit = path, max(MAX_BYTES, _MOST_GROWTH * path.stat().st_size)
        with _opened(path) as file:
            self._table = table = _Table(file, records)
        self._sizes = [max(size, rows) if rows else 0 for size, rows in zip(table.sizes, table.rows, strict=True)]
        *self._starts, self.size = accumulate(self._sizes, initial=0)
        self._first_rows = list(accumulate(table.rows, initial=0))
        for name, unread in table.unread:  # in proportion to the passage that is read first
            records.count_unread(name, unread * min(PASSAGE_BYTES, self.size) // max(1, self.size))
        self._check_growth(max(self.size, 16 * table.values))

    def overlapping(self, stretches: Sequence[Stretch]) -> Iterator[Record]:
        lows, highs = zip(*stretches, strict=True)
        with _opened(self._path) as file:
            for group, (start, size) in enumerate(zip(self._starts, self._sizes, strict=True)):
                if size and (inside := stretches[bisect_right(highs, start) : bisect_left(lows, start + size)]):
                    yield from self._in_group(file, group, inside)

    def _in_group(self, file: BinaryIO, group: int, stretches: Sequence[Stretch]) -> Iterator[Record]:
        """A group can only be unpacked from its start, so that goes on up to the last row that is wanted."""
        start, size, count = self._starts[group], self._sizes[group], self._table.rows[group]

        def start_of(row: int) -> int:
            return start + row * size // count

        batches = self._table.batches(file, group, max(1, _BATCH_BYTES * count // size), self._limit)
        batch, batch_end, row, unpacked = None, 0, 0, 0
        for low, high in stretches:
            row = max(row, bisect_right(range(count), low, key=start_of) - 1)
            end = bisect_left(range(count), high, key=start_of)
            while row < end:
                while batch is None or batch_end <= row:
                    if (batch := next(batches, None)) is None:
                        raise _damaged(self._path)
                    batch_end, unpacked = (
                        batch_end + len(batch),
                        unpacked + sum(map(_text_bytes, _leaves(batch.columns))),
                    )
                    self._check_growth(unpacked)
                for value in _rows(batch.slice(row - batch_end + len(batch), end - row)):
                    place = f"row {self._first_rows[group] + row + 1} of {self._path}"
                    yield Record(start_of(row), start_of(row + 1), place, value)
                    row += 1

    def _check_growth(self, size: int) -> None:
        if size > self._limit:
            raise TooLargeError(
                f"unpacked, {self._path}", f"{MAX_BYTES >> 20} MiB and of {_MOST_GROWTH} times its size"
            )


class _Table:
    """What the footer says of the columns that `records` reads."""

    def __init__(self, file: BinaryIO, records: Records) -> None:
        table = pq.ParquetFile(file)
        self._metadata = metadata = table.metadata
        self._columns = records.fields_to_read(table.schema_arrow.names)
        self._chunks: list[list[pq.ColumnChunkMetaData]] = []
        self.rows: list[int] = []
        self.unread: list[tuple[str, int]] = []  # other columns of prose, and their bytes in a group
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            chunks = list(map(group.column, range(metadata.num_columns)))
            self._chunks.append(list(filter(self._is_read, chunks)))
            self.rows.append(group.num_rows)
            for chunk in chunks:
                if not self._is_read(chunk) and _is_prose(chunk):
                    self.unread.append((chunk.path_in_schema.partition(".")[0], chunk.total_uncompressed_size))
        self.sizes = [sum(chunk.total_uncompressed_size for chunk in chunks) for chunks in self._chunks]
        self.values = sum(max((chunk.num_values for chunk in chunks), default=0) for chunks in self._chunks)

    def batches(self, file: BinaryIO, group: int, rows: int, most_bytes: int) -> Iterator[pa.RecordBatch]:
        chunks = self._chunks[group]
        # A value that repeats is stored once, so it stays in its dictionary until the copies have been counted.
        shared = {at for at, chunk in enumerate(chunks) if chunk.has_dictionary_page and not _is_delta(chunk)}
        # Values stored as changes to the one before cannot be kept so, but none is longer than its chunk.
        longest = sum(chunk.total_uncompressed_size for chunk in chunks if _is_delta(chunk))
        rows = max(1, min(rows, _ROWS_IN_ARROW, most_bytes // max(1, longest)))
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
