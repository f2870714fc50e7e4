"""The rows of a Parquet file, whose size is checked before they are unpacked. A kilobyte can stand for gigabytes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ablation.corpus.documents import MAX_BYTES, MAX_VALUES, TooLargeError
from ablation.corpus.messages import BadRecordError
from ablation.corpus.records import Records
from surgery.support.errors import SurgeryError

_MAX_STORED = 2 * MAX_BYTES  # pages hold lengths and levels beside the text
_ROWS_IN_ARROW = 1 << 16
_ROWS_IN_PYTHON = 256


def parquet_rows(path: Path, records: Records) -> Iterator[tuple[str, Any]]:
    """Each row after the words for its place, with the columns that `records` reads."""
    number = size = 0
    try:
        for batch in _batches(path, records):
            size += sum(map(_text_bytes, batch.columns))
            if size > MAX_BYTES:
                raise TooLargeError(path)
            for first in range(0, len(batch), _ROWS_IN_PYTHON):
                for row in batch.slice(first, _ROWS_IN_PYTHON).to_pylist():
                    number += 1
                    yield f"row {number} of {path}", {name: _cleaned(value) for name, value in row.items()}
    except BadRecordError as problem:
        raise SurgeryError(f"{path} {problem}.") from None
    except (pa.ArrowException, UnicodeDecodeError):
        raise SurgeryError(f"{path} is not a whole Parquet file. Download or export it again.") from None


def _batches(path: Path, records: Records) -> Iterator[pa.RecordBatch]:
    with path.open("rb") as file:
        table = pq.ParquetFile(file)
        metadata, schema = table.metadata, table.schema_arrow
        columns = records.fields_to_read(schema.names)

        def is_read(chunk: pq.ColumnChunkMetaData) -> bool:
            return any(f"{chunk.path_in_schema}.".startswith(f"{column}.") for column in columns)

        groups = []
        for index in range(metadata.num_row_groups):
            chunks = list(map(metadata.row_group(index).column, range(metadata.num_columns)))
            groups.append(list(filter(is_read, chunks)))
            for chunk in chunks:
                if not is_read(chunk) and _is_prose(chunk):
                    records.count_unread(chunk.path_in_schema.partition(".")[0], chunk.total_uncompressed_size)
        if sum(chunk.total_uncompressed_size for chunks in groups for chunk in chunks) > _MAX_STORED:
            raise TooLargeError(path)
        if sum(max((chunk.num_values for chunk in chunks), default=0) for chunks in groups) > MAX_VALUES:
            raise TooLargeError(path, f"{MAX_VALUES:,} rows or messages")

        for index, chunks in enumerate(groups):
            # A value that repeats is stored once, so it stays in its dictionary until the copies have been counted.
            shared = [chunk.path_in_schema for chunk in chunks if chunk.has_dictionary_page and not _is_delta(chunk)]
            # Values stored as changes to the one before cannot be kept so, but none is longer than its chunk.
            longest = sum(chunk.total_uncompressed_size for chunk in chunks if _is_delta(chunk))
            rows = max(1, min(_ROWS_IN_ARROW, MAX_BYTES // max(1, longest)))
            reader = pq.ParquetFile(file, metadata=metadata, read_dictionary=shared)
            yield from reader.iter_batches(rows, row_groups=[index], columns=columns)


def _is_delta(chunk: pq.ColumnChunkMetaData) -> bool:
    return "DELTA_BYTE_ARRAY" in chunk.encodings


def _is_prose(chunk: pq.ColumnChunkMetaData) -> bool:
    """Whether its strings are longer on average than an id or an address."""
    return chunk.physical_type == "BYTE_ARRAY" and chunk.total_uncompressed_size > 200 * chunk.num_values + 1024


def _text_bytes(array: pa.Array) -> int:
    """The size of its strings, once every copy is spelt out."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        if not _is_text(kind.value_type):
            return 0
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if pa.types.is_struct(kind):
        return sum(map(_text_bytes, array.flatten()))
    if pa.types.is_nested(kind):
        return _text_bytes(array.values)
    if isinstance(array, pa.ExtensionArray):
        return _text_bytes(array.storage)
    return (pc.sum(pc.binary_length(array)).as_py() or 0) if _is_text(kind) else array.nbytes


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
