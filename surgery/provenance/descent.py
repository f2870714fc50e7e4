"""The history of a file that has no record, because a model cut here was then quantised by another program.

Nothing in such a file names its past, and cut files carry no key for it. A record is taken for the file's only if the
header has the recorded shape and the weights are those of the recorded child, as nearly as their types allow.
"""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path, PureWindowsPath

import gguf
import numpy as np

from surgery.anatomy import Anatomy
from surgery.model_file import ModelFile, TensorInfo
from surgery.plan import plan
from surgery.plan.edits import summarise
from surgery.plan.pieces import Constant, Content, Copy, Piece, Shares
from surgery.provenance.documents import FileRecord, Record, edits_of, encoded_tensors
from surgery.provenance.record import json_value
from surgery.provenance.results import Hashed, InferredHistory
from surgery.provenance.surgery_json import find_record, records_beside
from surgery.support.errors import SurgeryError

_SAMPLED_ROWS = 16  # of each tensor
_WHOLE_BYTES = 1 << 20  # a tensor up to this size that kept its type, such as a norm or a router, is compared whole

Reader = Callable[[np.ndarray], np.ndarray]  # a tensor's bytes at these offsets


@dataclass(frozen=True)
class History:
    record: Record | None = None  # the file's own, or that of the child of which it is a quantised copy
    inferred: InferredHistory | None = None
    suspected: Sequence[Record] = ()  # that it may descend from, where that could not be settled
    note: str | None = None  # a sentence on what was inferred, or could not be

    @property
    def steps(self) -> list[Record]:
        """Each surgery, the earliest first."""
        return steps_of(self.record) if self.record else []


def steps_of(record: Record) -> list[Record]:
    return [*record.get("earlier", []), record]


def history_of(file: ModelFile, relatives: Sequence[Path | ModelFile] = ()) -> History:
    """Records, and the files that they name, are looked for beside the file and beside each of `relatives`.

    A relative that is open may itself be such a file, though it be a checkpoint.
    """
    opened = [relative for relative in relatives if isinstance(relative, ModelFile)]
    places = [file.path, *(relative.path if isinstance(relative, ModelFile) else relative for relative in relatives)]
    sha256 = file.sha256(show_progress=True)
    if record := find_record(file.path, sha256):
        return History(record)
    records = {record["child"]["sha256"]: record for place in places[::-1] for record in records_beside(place)}
    if sha256 in records:
        return History(records[sha256])
    confirmed, unchecked = list[tuple[Record, Hashed]](), list[Record]()
    for record in (record for record in records.values() if _may_descend_from(file, record)):
        if not (found := _recorded_tensors(record, places, opened)):
            unchecked.append(record)
        elif _has_these_weights(file, found[1]):
            confirmed.append((record, found[0]))
    name = file.path.name
    if confirmed and all(_same_surgeries(record, confirmed[0][0]) for record, _ in confirmed):
        (record, witness), *others = confirmed
        child, cuts = record["child"], [cut for step in steps_of(record) for cut in summarise(step["recipe"]["cuts"])]
        return History(
            record,
            {"child": {"name": child["name"], "sha256": child["sha256"]}, "checked_against": witness, "cuts": cuts},
            [other for other, _ in others],
            f"{name} has no record. It is inferred to be a quantised copy of {child['name']}, whose cuts and history "
            f"it takes: it has that shape, and a sample of its weights agrees with {witness['name']}.",
        )
    if not (suspected := [record for record, _ in confirmed] or unchecked):
        return History()
    names = " or ".join(record["child"]["name"] for record in suspected[:3])
    obstacle = "they cannot be told apart" if confirmed else "neither that file nor its parent is beside it to check"
    return History(None, None, suspected, f"{name} may be a quantised copy of {names}, but {obstacle}.")


def _same_surgeries(first: Record, second: Record) -> bool:
    """As when the same cuts were made in an F16 and in a Q8_0 of one model. Two fits of a repair are not the same."""
    ours, theirs = (
        [(step["recipe"]["cuts"], step["recipe"]["form"], _fits(step)) for step in steps_of(record)]
        for record in (first, second)
    )
    return ours == theirs


def _fits(record: Record) -> list[str | None]:
    repairs = [tensor for tensor in record["tensors_added"] if tensor.get("content") == Content.REPAIR.value]
    return [tensor.get("sha256") for tensor in repairs + encoded_tensors(record)]


def _may_descend_from(file: ModelFile, record: Record) -> bool:
    """Every quantisation of a parent is near to every other, so requantised tensors count only if they are the same."""
    encoded = sorted(encoded_tensors(record), key=lambda tensor: tensor["bytes"])
    return (
        _has_its_shape(file, record)
        and all(file.tensors[tensor["name"]].type.name == tensor["type"] for tensor in encoded)
        and all(hashlib.sha256(file.data(t["name"]).data).hexdigest() == t.get("sha256") for t in encoded)
    )


def _has_its_shape(file: ModelFile, record: Record) -> bool:
    child = record["child"]
    return (
        (file.architecture, len(file.tensors)) == (child["architecture"], child["tensors"])
        and len(Anatomy.of(file).blocks) == child["blocks"]
        and all(key in file and json_value(file.fields[key]) == value for key, value in record["declaration"].items())
        and all(
            tensor["name"] in file.tensors and _sizes(file.tensors[tensor["name"]].shape) == _sizes(tensor["shape"])
            for tensor in record["tensors_added"] + record["tensors_changed"]
        )
    )


def _sizes(shape: Iterable[int]) -> list[int]:
    return [size for size in shape if size != 1]  # llama.cpp does not write a leading 1


def _recorded_tensors(
    record: Record, places: Sequence[Path], opened: Sequence[ModelFile]
) -> tuple[Hashed, list[tuple[TensorInfo, Reader | None]]] | None:
    """The child's tensors, from the child itself or else from its parent and recipe; and which file that was."""
    if child := _find(record["child"], places, opened):
        tensors = child.tensors.values()
        return _named(child), [(tensor, partial(_bytes_at, child, tensor.name)) for tensor in tensors]
    if parent := _find(record["parent"], places, opened):
        with suppress(SurgeryError):  # a recipe that this release would refuse
            recipe = record["recipe"]
            pieces = plan(parent, edits_of(recipe), recipe["form"], min_build=recipe.get("min_build")).pieces
            return _named(parent), [(piece.info, _reader(parent, piece)) for piece in pieces]
    return None


def _named(file: ModelFile) -> Hashed:
    return {"name": file.path.name, "sha256": file.sha256()}


def _find(wanted: FileRecord, places: Sequence[Path], opened: Sequence[ModelFile]) -> ModelFile | None:
    candidates: Iterable[ModelFile | Path] = chain(opened, _candidates(wanted, places))
    for candidate in candidates:
        with suppress(SurgeryError):
            file = candidate if isinstance(candidate, ModelFile) else ModelFile.open(candidate)
            if file.size == wanted["bytes"] and file.sha256(show_progress=True) == wanted["sha256"]:
                return file
    return None


def _candidates(wanted: FileRecord, places: Sequence[Path]) -> Iterator[Path]:
    """By its name, and then by its size, since it may have been renamed."""
    folders = dict.fromkeys(place.parent for place in places)
    yield from (folder / PureWindowsPath(wanted["name"]).name for folder in folders)
    for path in (path for folder in folders for path in sorted(folder.glob("*.gguf"))):
        if path.is_file() and path.stat().st_size == wanted["bytes"]:
            yield path


def _reader(parent: ModelFile, piece: Piece) -> Reader | None:
    """None for a fitted or requantised matrix, which a recipe does not hold."""
    if isinstance(piece, Copy):
        return partial(_bytes_at, parent, piece.source)
    if isinstance(piece, Shares):
        return partial(_shares_at, parent, piece)
    if isinstance(piece, Constant):
        word = np.array([piece.content is Content.ONES], "<f4").view(np.uint8)
        return lambda offsets: word[offsets % 4]
    return None


def _bytes_at(file: ModelFile, name: str, offsets: np.ndarray) -> np.ndarray:
    return file.data(name)[offsets]


def _shares_at(parent: ModelFile, piece: Shares, offsets: np.ndarray) -> np.ndarray:
    share, within = np.divmod(offsets, piece.share_bytes)
    cycle, place = np.divmod(share, len(piece.kept))
    return parent.data(piece.source)[(cycle * piece.count + np.array(piece.kept)[place]) * piece.share_bytes + within]


def _has_these_weights(file: ModelFile, tensors: Sequence[tuple[TensorInfo, Reader | None]]) -> bool:
    shapes = {name: _sizes(tensor.shape) for name, tensor in file.tensors.items()}
    return shapes == {tensor.name: _sizes(tensor.shape) for tensor, _ in tensors} and all(
        _is_rounding_of(file, tensor, read) for tensor, read in tensors if read and tensor.nbytes
    )


def _is_rounding_of(file: ModelFile, source: TensorInfo, read: Reader) -> bool:
    tensor, data = file.tensors[source.name], file.data(source.name)
    rows = math.prod(tensor.shape[:-1])
    kept_type = tensor.type == source.type
    count = rows if kept_type and tensor.nbytes <= _WHOLE_BYTES else min(rows, _SAMPLED_ROWS)
    sample = np.linspace(0, rows - 1, count).round().astype(np.int64)[:, None]
    ours, theirs = (sample * size + np.arange(size) for size in (tensor.nbytes // rows, source.nbytes // rows))
    if kept_type:  # a quantiser copies such a tensor
        return np.array_equal(data[ours], read(theirs))
    try:
        rounded, exact = gguf.dequantize(data[ours], tensor.type), gguf.dequantize(read(theirs), source.type)
    except NotImplementedError:
        return False
    # Rounding to b bits a weight leaves a relative error of 2 to 3 times 2^-b. Unrelated weights differ by 1.4.
    allowed = np.clip(16 * 2 ** (-8 * tensor.nbytes / math.prod(tensor.shape)), 0.02, 0.8)
    return bool(np.linalg.norm(rounded - exact) <= allowed * np.linalg.norm(exact))
