"""SURGERY.json: one record for each cut model in a folder, found by the model's hash."""

import tempfile
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, NotRequired

from typing_extensions import TypedDict

from surgery.provenance.documents import Record
from surgery.provenance.results import Measurement, Sha256
from surgery.support.atomic import write_json
from surgery.support.errors import SurgeryError
from surgery.support.hashing import hashed_name
from surgery.support.json_files import read_json, validate, version_of
from surgery.support.validation import Spec, one_of

FILE_NAME = "SURGERY.json"
SCHEMA_VERSION = "gguf-surgery.surgery.v1"


class SurgeryDocument(TypedDict):
    """SURGERY.json: how each cut model in a folder was made."""

    schema_version: Annotated[str, one_of(SCHEMA_VERSION)]
    surgeries: list[Record]
    published: NotRequired[
        Annotated[
            dict[Annotated[str, Spec(pattern=r"^[^/\\:]+$")], Sha256 | None],
            Spec("Each other file that `ablate publish` wrote here, with its SHA-256, or null while it is written."),
        ]
    ]


def find_record(model_path: str | Path, sha256: str) -> Record | None:
    """The record of the model with this hash, from the SURGERY.json beside it or beside the file it links to."""
    return _pick(records_beside(Path(model_path)), Path(model_path), sha256)


def records_beside(model_path: Path) -> list[Record]:
    return [record for path in _files_beside(model_path) for record in read_records(path) or []]


def read_records(path: Path) -> list[Record] | None:
    """The records in a SURGERY.json; None if another program wrote the file."""
    if not path.exists():
        return []
    document = read_json(path, "a provenance file")
    if version_of(document) != SCHEMA_VERSION:
        return None
    return validate(document, SurgeryDocument, path)["surgeries"]


def records_to_extend(folder: Path) -> list[Record]:
    """The folder's records, or a refusal if its SURGERY.json is not one that may be added to."""
    records = read_records(folder / FILE_NAME)
    if records is None:
        raise SurgeryError(
            f"{folder / FILE_NAME} is not in the format {SCHEMA_VERSION}, and would be overwritten. "
            "Write the model to another folder."
        )
    return records


def store(model_path: Path, record: Record, *, sync: bool) -> Record:
    """Add the record of a new model. If the same bytes were made here before, what was measured then is kept."""
    folder, sha256 = model_path.parent, record["child"]["sha256"]
    with _lock(folder):
        records = records_to_extend(folder)
        # Release 0.1 stored passages, which must not spread to a folder that lacks them.
        here = {old["child"]["sha256"] for old in records}
        _strip_quotes([step for step in record.get("earlier", []) if step["child"]["sha256"] not in here])
        if twin := _pick(records, model_path, sha256):
            record = record | {"measurements": twin["measurements"]}
            if (
                twin["recipe"]["cuts"] == record["recipe"]["cuts"]
                and twin["parent"]["sha256"] == record["parent"]["sha256"]
            ):
                record["evidence"] = record["evidence"] or twin["evidence"]
                if "fit" in twin:
                    record.setdefault("fit", twin["fit"])
        kept = [old for old in records if not _superseded(old, model_path, sha256)]
        _write(folder / FILE_NAME, [*kept, record], sync)
    return record


def add_measurement(model_path: str | Path, sha256: str, measurement: Measurement, *, quotes: bool = True) -> None:
    """Append to the `measurements` of a model's record, with no passage, since the file gets published.

    Without `quotes`, the passages that the file's records already hold go too.
    """
    measurement = without_quotes(measurement)
    for path in _files_beside(Path(model_path)):
        with _lock(path.parent):
            records = read_records(path) or []
            if record := _pick(records, Path(model_path), sha256):
                if not quotes:
                    _strip_quotes(records)
                if measurement not in record["measurements"]:
                    record["measurements"].append(measurement)
                _write(path, records, sync=True)
                return
    raise SurgeryError(f"no {FILE_NAME} beside {model_path} has a record of it, so the measurement has nowhere to go.")


def record_file(model_path: Path, sha256: str) -> Path | None:
    """The SURGERY.json that `add_measurement` would write."""
    return next(
        (path for path in _files_beside(model_path) if _pick(read_records(path) or [], model_path, sha256)), None
    )


def without_quotes(measurement: Measurement) -> Measurement:
    return measurement | {"passages": []} if "passages" in measurement else measurement


def _strip_quotes(records: list[Record]) -> None:
    for record in records:
        record["measurements"] = list(map(without_quotes, record["measurements"]))
        _strip_quotes(record.get("earlier", []))


def _files_beside(model_path: Path) -> list[Path]:
    linked = model_path.resolve().parent
    folders = [model_path.parent] if linked == model_path.parent.resolve() else [model_path.parent, linked]
    return [folder / FILE_NAME for folder in folders]


def _pick(records: list[Record], model_path: Path, sha256: str) -> Record | None:
    matches = [record for record in records if sha256 in _hashes_of(record)]
    return min(matches, key=lambda record: record["child"]["name"] != model_path.name, default=None)


def _hashes_of(record: Record) -> list[str]:
    return (
        [record["child"]["sha256"], record["shards"]["sha256"]] if "shards" in record else [record["child"]["sha256"]]
    )


def _superseded(old: Record, model_path: Path, sha256: str) -> bool:
    """Whether the new model leaves an old record without a file. A model that was only renamed keeps its record."""
    child = old["child"]
    others = [path for path in model_path.parent.iterdir() if path.name != model_path.name and path.is_file()]
    if child["sha256"] == sha256:
        return all(path.name != child["name"] for path in others)
    return child["name"] == model_path.name and all(path.stat().st_size != child["bytes"] for path in others)


def _write(path: Path, records: list[Record], sync: bool) -> None:
    write_json(path, SurgeryDocument(schema_version=SCHEMA_VERSION, surgeries=records), sync=sync)


def _lock(folder: Path) -> AbstractContextManager[object]:
    from filelock import FileLock  # slow to import, and only writers need it

    # Kept out of the folder, which users publish. The home folder tells one user's lock from another's.
    # A lock's file cannot safely be deleted, so all folders share sixteen.
    user, shared = hashed_name(ascii(str(Path.home()))), hashed_name(ascii(str(folder.resolve())), 1)
    return FileLock(Path(tempfile.gettempdir()) / f"gguf-surgery-{user}-{shared}.lock")
