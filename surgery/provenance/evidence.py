"""The measurements that justify a set of cuts, from a map or from a search, and what provenance keeps of them."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, cast

from typing_extensions import TypedDict

from surgery.anatomy.cuts import Cut, parse_cuts
from surgery.provenance.results import (
    BarRecord,
    Conditions,
    CorpusRecord,
    ModelRecord,
    ProtocolRecord,
    Row,
    RuntimeRecord,
    Sha256,
)
from surgery.support.atomic import to_json
from surgery.support.errors import SurgeryError
from surgery.support.json_files import read_json, validate, version_of
from surgery.support.validation import CheckedAs, Spec

MAP_VERSION = "gguf-surgery.map.v1"
UNCUT_ROW = "none"  # the model itself, in a map scored against another reference


class _NamesCut(TypedDict):
    cut: str


class Excerpt(Conditions):
    """From what justified the cuts: its text, its protocol, and the rows of the cuts made.

    The conditions are copied as they were given. An imatrix gives only the name of its corpus.
    """

    corpus: Annotated[CorpusRecord, CheckedAs(Any)]
    protocol: Annotated[ProtocolRecord, CheckedAs(Any)]
    runtime: Annotated[RuntimeRecord, CheckedAs(Any)]
    bar: Annotated[BarRecord, CheckedAs(Any)]
    map_sha256: Annotated[Sha256, Spec("Of the file that was given as evidence.")]
    ranked_by: NotRequired[Annotated[Literal["experts.json", "imatrix"], Spec("Present if it ranked experts.")]]
    rows: Annotated[list[Row], CheckedAs(list[_NamesCut])]


class _MapAsEvidence(TypedDict):
    """All that is needed of a map."""

    model: dict[str, Any]
    rows: list[_NamesCut]


@dataclass(frozen=True)
class Grounds:
    """Cuts of one model, measured under one set of conditions."""

    name: str  # of their source, for messages
    sha256: str
    model: ModelRecord
    conditions: Conditions
    rows: Sequence[Row]

    @classmethod
    def of_choice(cls, model: ModelRecord, conditions: Conditions, row: Row) -> "Grounds":
        """For a set that was chosen without a map. Stored records hold the hash of just this JSON, so it is fixed."""
        hashed = to_json({"schema_version": MAP_VERSION, "model": model, **conditions, "rows": [row]})
        return cls("the evidence", hashlib.sha256(hashed.encode()).hexdigest(), model, conditions, [row])


Evidence = str | Path | Mapping[str, Any] | Grounds  # a map's folder, file or contents, or what a search or a fit found


def excerpt(evidence: Evidence, cuts: Sequence[Cut], model_sha256: Callable[[], str]) -> Excerpt:
    """What provenance keeps of the evidence: its hash, its conditions, and the rows of these cuts."""
    grounds = evidence if isinstance(evidence, Grounds) else _read_map(evidence)
    check_model(grounds.name, grounds.model, model_sha256, "Map this model, or leave out --evidence.")
    rows = list(grounds.rows)
    if not isinstance(evidence, Grounds):  # a choice comes with its own row alone, and a fit's names no cut
        rows = [row for row in rows if row["cut"] != UNCUT_ROW and set(parse_cuts(row["cut"])) <= set(cuts)]
    return {"map_sha256": grounds.sha256, **grounds.conditions, "rows": rows}


def check_model(name: str, model: ModelRecord, sha256: Callable[[], str], advice: str) -> None:
    if (measured := model.get("sha256")) != sha256():
        raise SurgeryError(
            f"{name} measures another model, {model.get('name')} (SHA-256 {str(measured)[:12]}); this one's is "
            f"{sha256()[:12]}. {advice}"
        )


def _read_map(evidence: str | Path | Mapping[str, Any]) -> Grounds:
    if isinstance(evidence, Mapping):
        try:
            name, raw = "the evidence", to_json(dict(evidence)).encode()
        except ValueError as error:
            raise SurgeryError("the evidence holds a number that is not finite.") from error
        document = json.loads(raw)
    else:
        path = Path(evidence) / "map.json" if Path(evidence).is_dir() else Path(evidence)
        name, document, raw = str(path), read_json(path, "a map.json"), path.read_bytes()
    if version_of(document) != MAP_VERSION:
        raise SurgeryError(f"{name} is not a map ({MAP_VERSION}). Give the map.json that `ablate map` wrote.")
    validate(document, _MapAsEvidence, name)
    conditions = cast(Conditions, {key: document.get(key) for key in Conditions.__annotations__})
    return Grounds(name, hashlib.sha256(raw).hexdigest(), document["model"], conditions, document["rows"])


def cautions(evidence: Excerpt, cuts: Sequence[Cut]) -> list[str]:
    """Where an excerpt falls short of justifying the cuts."""
    rows = {parse_cuts(row["cut"]): row for row in evidence["rows"]}
    if whole := rows.get(tuple(cuts)):
        return [_shortfall(whole)] if whole.get("passes") is False else []
    measured = {cut for together in rows for cut in together}
    notes = [f"The map has no row for {cut}." for cut in cuts if cut not in measured]
    notes += [_shortfall(row) for row in rows.values() if row.get("passes") is False]
    if len(cuts) > 1:
        notes.append("Cuts interact, and the map did not measure these together: run `ablate score`.")
    return notes


def _shortfall(row: Row) -> str:
    unfinished = row.get("status") == "partial"
    return f"The map has not finished {row['cut']}." if unfinished else f"{row['cut']} does not pass the map's bar."
