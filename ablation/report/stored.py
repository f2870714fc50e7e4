"""Finds and checks the stored results that a report or a card is drawn from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from ablation.documents.fit import FIT_VERSION, FitDocument
from ablation.documents.records import (
    COMPARE_VERSION,
    SEARCH_VERSION,
    CompareDocument,
    ExpertsDocument,
    ExpertsRow,
    MapDocument,
    SearchDocument,
    Suggestion,
)
from surgery.provenance.envelope import SCHEMA_VERSION, EnvelopeDocument, read_envelope, sidecar_path
from surgery.provenance.evidence import MAP_VERSION, UNCUT_ROW
from surgery.provenance.rankings import EXPERTS_VERSION
from surgery.provenance.results import Row
from surgery.sources.locate import locate
from surgery.support.console import progress
from surgery.support.errors import SurgeryError
from surgery.support.json_files import read_json, validate, version_of

_KINDS = {
    FIT_VERSION: ("fit", FitDocument),
    COMPARE_VERSION: ("compare", CompareDocument),
    SEARCH_VERSION: ("search", SearchDocument),
    MAP_VERSION: ("map", MapDocument),
    SCHEMA_VERSION: ("envelope", EnvelopeDocument),
    EXPERTS_VERSION: ("experts", ExpertsDocument),
}


@dataclass(frozen=True)
class StoredResults:
    kind: str  # such as map: the name of its schema and of its template
    path: Path
    document: CompareDocument | ExpertsDocument | FitDocument | MapDocument | SearchDocument | EnvelopeDocument

    @property
    def map(self) -> MapDocument | None:
        return cast(MapDocument, self.document) if self.kind == "map" else None

    @property
    def search(self) -> SearchDocument | None:
        return cast(SearchDocument, self.document) if self.kind == "search" else None

    @property
    def compare(self) -> CompareDocument | None:
        return cast(CompareDocument, self.document) if self.kind == "compare" else None

    @property
    def experts(self) -> ExpertsDocument | None:
        return cast(ExpertsDocument, self.document) if self.kind == "experts" else None

    @property
    def fit(self) -> FitDocument | None:
        return cast(FitDocument, self.document) if self.kind == "fit" else None

    @property
    def envelope(self) -> EnvelopeDocument | None:
        return cast(EnvelopeDocument, self.document) if self.kind == "envelope" else None


def read_results(target: str | Path) -> StoredResults:
    """From a command's folder, a scored model, or the JSON file of either."""
    path = Path(target).expanduser()
    if path.is_dir():
        named = (path / f"{kind}.json" for kind in ("fit", "compare", "search", "map", "experts"))
        found = [file for file in named if file.exists()]
        found = found or sorted(path.glob("*.envelope.json"))
        if len(found) > 1 and found[0].name.endswith(".envelope.json"):
            raise SurgeryError(f"{path} holds {len(found)} envelopes. Name one of them, or its model.")
        if not found:
            raise SurgeryError(
                f"{path} holds no map.json, nor the results of another `ablate` command. A sweep writes its file "
                "with its first results; give the folder that the command named."
            )
        path = found[0]
    elif path.suffix != ".json":
        model = locate(target)
        if not (results := envelope_of(model)):
            raise SurgeryError(f"{model} has no envelope. Measure it with `ablate score`, or give the folder of a map.")
        return results
    return _checked(path, read_json(path, "the results of an `ablate` command"))


def envelope_of(model: Path) -> StoredResults | None:
    """None if the model has no envelope. One that is damaged, or is another file's, is refused."""
    with progress(f"Hashing {model.name}", model.stat().st_size) as advance:
        envelope = read_envelope(model, advance)
    if envelope and envelope.problem:
        raise SurgeryError(f"{envelope.problem}.")
    return _checked(sidecar_path(model), envelope.document) if envelope else None


def best_cut(document: MapDocument) -> Row | None:
    """A map's first row that `surgery` can write, whether it passes or not."""
    usable = (
        row for row in document["rows"] if row["cut"] != UNCUT_ROW and row["kld"] is not None and "reason" not in row
    )
    return next(usable, None)


def suggestion(document: MapDocument) -> Suggestion:
    """What to do next. A map that does not say gets the form that llama.cpp loads, whatever that frees."""
    if stored := document.get("next"):
        return stored
    if (best := best_cut(document)) and best["passes"]:
        return {"cut": best["cut"], "form": "stock", "note": "For llama.cpp; --form declared may free more."}
    return {"cut": None, "form": "declared", "note": "For llama.cpp add --form stock, which takes a dense llama model."}


def best_count(document: ExpertsDocument) -> ExpertsRow | None:
    """The fewest experts that pass, or else the count with the least KLD."""
    rows = [row for row in document["rows"] if row["kld"] is not None]
    passing = min((row for row in rows if row["passes"]), key=lambda row: row["kept"], default=None)
    return passing or min(rows, key=lambda row: row["kld"] or 0, default=None)


def _checked(path: Path, document: Any) -> StoredResults:
    version = str(version_of(document))
    if version not in _KINDS:
        raise SurgeryError(f"{path} is not a map or other `ablate` result in a format that this release reads.")
    kind, document_type = _KINDS[version]
    if kind == "envelope" and "measurements" not in document:
        raise SurgeryError(f"{path} holds no measurements, so another program wrote it. Run `ablate score`.")
    return StoredResults(kind, path, validate(document, document_type, path))
