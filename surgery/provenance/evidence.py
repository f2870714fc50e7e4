"""The part of a map that justifies a set of cuts."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from surgery.anatomy.cuts import Cut, parse_cuts
from surgery.support.atomic import to_json
from surgery.support.errors import SurgeryError
from surgery.support.json_files import read_json, version_of

MAP_VERSION = "gguf-surgery.map.v1"
UNCUT_ROW = "none"  # the model itself, in a map scored against another reference
_CONTEXT = ("corpus", "protocol", "runtime", "bar")

Evidence = str | Path | Mapping[str, Any]


def excerpt(evidence: Evidence, cuts: Sequence[Cut], model_sha256: Callable[[], str]) -> dict[str, Any]:
    """What provenance keeps of a map: its hash, its text and protocol, and the rows of these cuts."""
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
    model, rows = document.get("model"), document.get("rows")
    if not isinstance(model, dict) or not isinstance(rows, list) or not all(map(_names_a_cut, rows)):
        raise SurgeryError(f"{name} is damaged: it lacks its model or its rows. Run `ablate map` again.")
    if model.get("sha256") != model_sha256():
        raise SurgeryError(
            f"{name} measures another model, {model.get('name')} (SHA-256 {str(model.get('sha256'))[:12]}); this "
            f"one's is {model_sha256()[:12]}. Map this model, or leave out --evidence."
        )
    return {
        "map_sha256": hashlib.sha256(raw).hexdigest(),
        **{key: document.get(key) for key in _CONTEXT},
        "rows": [row for row in rows if row["cut"] != UNCUT_ROW and set(parse_cuts(row["cut"])) <= set(cuts)],
    }


def cautions(evidence: Mapping[str, Any], cuts: Sequence[Cut]) -> list[str]:
    """Where an excerpt falls short of justifying the cuts."""
    rows = {parse_cuts(row["cut"]): row for row in evidence["rows"]}
    if whole := rows.get(tuple(cuts)):
        return [_shortfall(whole)] if whole.get("passes") is False else []
    measured = {cut for together in rows for cut in together}
    notes = [f"The map has no row for {cut}." for cut in cuts if cut not in measured]
    notes += [_shortfall(row) for row in rows.values() if row.get("passes") is False]
    return notes + ["Cuts interact, and the map did not measure these together: run `ablate score`."] * (len(cuts) > 1)


def _shortfall(row: Mapping[str, Any]) -> str:
    unfinished = row.get("status") == "partial"
    return f"The map has not finished {row['cut']}." if unfinished else f"{row['cut']} does not pass the map's bar."


def _names_a_cut(row: Any) -> bool:
    return isinstance(row, dict) and isinstance(row.get("cut"), str)
