"""Prove that a child is exactly what its provenance says, or name the first difference."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from io import BufferedReader
from itertools import zip_longest
from pathlib import Path

import numpy as np

from surgery.anatomy.kv import KvCache
from surgery.model_file import ModelFile
from surgery.plan import Plan, plan
from surgery.plan.pieces import Copy, Encoded, Piece, Shares
from surgery.provenance import surgery_json
from surgery.provenance.documents import FileName, Record, edits_of, encoded_tensors
from surgery.provenance.record import make_record
from surgery.support.errors import SurgeryError
from surgery.support.hashing import Advance
from surgery.writing.shards import merged
from surgery.writing.stream import ChildStream, EncodedHashes

# What a record says about runtimes and methods is advice, whose wording may change between versions.
_ADVICE = ("runtimes", "llama_cpp_build", "methods")


@dataclass(frozen=True)
class Verification:
    child_sha256: str
    parent_sha256: str
    record: Record
    difference: str | None  # the first one found; None if the child is what the record says

    @property
    def ok(self) -> bool:
        return self.difference is None


def verify(child: ModelFile, parent: ModelFile, advance: Advance = lambda _: None) -> Verification:
    """Rebuild the child from `parent` and its recipe, and compare every byte. Remembered hashes are not trusted.

    Shards are checked as the file that they were split from. `advance` is told of 2 x the child's size in all.
    """
    records = surgery_json.records_beside(child.path)
    if not records:
        raise SurgeryError(
            f"there is no {surgery_json.FILE_NAME} of ours beside {child.path}, so nothing says what it is."
        )
    shards, child = (child, merged(child)) if len(child.paths) > 1 else (None, child)
    with ThreadPoolExecutor(1) as pool:
        stop: list[bool] = []
        hashed = pool.submit(parent.read_sha256, lambda _: _check_not(stop))
        try:
            child_sha256 = child.read_sha256(advance)
            parent_sha256 = hashed.result()
        finally:
            stop.append(True)  # or Ctrl-C would wait for the whole parent to be read
    record = _record_of(records, child.path, child_sha256, parent_sha256)
    if parent_sha256 != (recorded := record["parent"]["sha256"]):
        other = next((file for file in parent.other_imports() if file.read_sha256() == recorded), None)
        if other:
            parent, parent_sha256 = other, recorded
    differences = _differences(child, parent, record, child_sha256, parent_sha256, advance)
    difference = next(differences, None)
    if not difference and shards and "shards" in record and shards.read_sha256() != record["shards"]["sha256"]:
        difference = "its shards hold the right tensors, but do not have their recorded SHA-256"
    child.check_unchanged()
    parent.check_unchanged()
    return Verification(child_sha256, parent_sha256, record, difference)


def _check_not(stop: list[bool]) -> None:
    if stop:
        raise InterruptedError


def _record_of(records: list[Record], path: Path, sha256: str, parent_sha256: str) -> Record:
    """By hash; or by name, since a damaged child has lost its hash and its damage is still worth naming."""

    def fit(record: Record) -> tuple[bool, bool, bool]:
        return (
            record["child"]["sha256"] == sha256,
            record["parent"]["sha256"] == parent_sha256,
            record["child"]["name"] == path.name,
        )

    known = [record for record in records if fit(record)[0] or fit(record)[2]]
    if not known and len(records) > 1:
        raise SurgeryError(f"the {surgery_json.FILE_NAME} beside {path} has no record with its hash or its name.")
    return max(reversed(known or records), key=fit)


def _differences(
    child: ModelFile,
    parent: ModelFile,
    record: Record,
    child_sha256: str,
    parent_sha256: str,
    advance: Advance,
) -> Iterator[str]:
    stated, recipe = record["parent"], record["recipe"]
    if parent_sha256 != stated["sha256"]:
        yield (
            f"{parent.path.name} (SHA-256 {parent_sha256[:12]}) is not the recorded parent, "
            f"{stated['name']} ({stated['sha256'][:12]})"
        )
    try:
        kv = KvCache(record["kv"]["context"], record["kv"]["cache"])
        planned = plan(
            parent, edits_of(recipe), recipe["form"], kv=kv, min_build=recipe.get("min_build"), keys=recipe.get("keys")
        )
    except SurgeryError as error:
        yield f"the recorded recipe does not apply to the parent: {str(error).rstrip('.')}"
        return
    yield from _header_differences(child, planned)
    encoded = EncodedHashes()  # bytes that an edit brought cannot be rebuilt, so they are held to their recorded hashes
    yield from _byte_differences(child, planned, encoded, advance)

    parent_names = FileName(
        name=stated["name"], sha256=stated["sha256"], source=stated.get("source"), revision=stated.get("revision")
    )
    child_names = FileName(name=record["child"]["name"], sha256=child_sha256)
    rebuilt = make_record(planned, parent_names, child_names, recipe.get("encoding"), encoded.by_name())
    for kind, ours, theirs in (
        ("added", rebuilt["tensors_added"], record["tensors_added"]),
        ("requantised", encoded_tensors(rebuilt), encoded_tensors(record)),
    ):
        for found, recorded in zip(ours, theirs, strict=False):
            if found["name"] == recorded["name"] and found["sha256"] != recorded.get("sha256"):
                yield f"the {kind} tensor {found['name']} does not have its recorded SHA-256"
    if child_sha256 != record["child"]["sha256"]:
        yield f"the file's SHA-256 is {child_sha256}, but the record says {record['child']['sha256']}"
    for key, value in rebuilt.items():
        if key not in _ADVICE and record.get(key) != value:
            yield f"the record's `{key}` does not describe this file"


def _header_differences(child: ModelFile, planned: Plan) -> Iterator[str]:
    for key, field in planned.fields.items():
        if key not in child:
            yield f"the key {key} is missing"
        elif child.fields[key] != field:
            yield f"the key {key} has another value or type than the recipe gives"
    yield from (
        f"the key {key} is not in the parent or the recipe" for key in child.fields if key not in planned.fields
    )
    expected = {piece.info.name: piece.info for piece in planned.pieces}
    for name, tensor in expected.items():
        if name not in child.tensors:
            yield f"tensor {name} is missing"
        elif (found := child.tensors[name]) != tensor:
            yield f"tensor {name} is {found.type.name} {list(found.shape)}, not {tensor.type.name} {list(tensor.shape)}"
    yield from (f"tensor {name} should not be there" for name in child.tensors if name not in expected)
    for found_name, name in zip_longest((*child.fields, *child.tensors), (*planned.fields, *expected)):
        if found_name != name:
            yield f"the header lists {found_name} where {name} should be"


def _byte_differences(child: ModelFile, planned: Plan, encoded: EncodedHashes, advance: Advance) -> Iterator[str]:
    at = 0
    with ChildStream(planned, hash_parent=False) as stream, BufferedReader(child.reader(0)) as file:
        for piece, expected in stream.chunks():
            found = file.read(len(expected))
            if len(found) < len(expected):
                break
            encoded.update(piece, found)
            unequal = np.frombuffer(found, np.uint8) != np.frombuffer(expected, np.uint8)
            if unequal.any() and not isinstance(piece, Encoded):
                yield _wrong_byte(child, piece, at + int(unequal.argmax()))
                return
            at += len(found)
            advance(len(found))
    if child.size != planned.size:
        yield f"the file is {child.size:,} bytes long, not {planned.size:,}"


def _wrong_byte(child: ModelFile, piece: Piece | None, offset: int) -> str:
    if piece is None:
        return f"byte {offset:,}, in the header or the padding, is not what the recipe gives"
    source = f"the parent's {piece.source}" if isinstance(piece, Copy | Shares) else piece.content.value
    return f"tensor {piece.info.name} differs from {source} at its byte {offset - child.place(piece.info.name)[1]:,}"
