"""The map: every single cut of a model, measured against the parent."""

import time
from pathlib import Path

import pandas as pd

from ablation.documents.records import MapDocument
from ablation.measuring.options import MapOptions
from ablation.measuring.suggestion import suggest
from ablation.study import LIMITS, Study, describe_model
from ablation.study.models import cuts_in, unexercised_cuts
from ablation.study.ownership import check_sheet, earlier_results
from ablation.study.soundness import chance_warnings, zeroed_warnings
from ablation.sweep import Sweep
from engine.network import UNCUT, Variant
from surgery.anatomy.cuts import Cut
from surgery.anatomy.kv import KvCache
from surgery.plan import plan
from surgery.provenance.evidence import MAP_VERSION, UNCUT_ROW
from surgery.provenance.results import Metrics, Row, Savings
from surgery.support.atomic import check_results, whole_or_nothing, write_json
from surgery.support.console import say, warn
from surgery.support.errors import SurgeryError

_SECONDS_BETWEEN_PARTIAL_MAPS = 60
_ROWS_WITH_PASSAGES = 5
_SCREEN_WARNING = (
    "on this model the fast path overstates KLD by more than was allowed for, so a screened row near the bar may have "
    "been stopped wrongly. --error-rate 0 or --exhaustive measures every row exactly."
)
_FIRST_COLUMNS = "cut kld kld_low kld_high margin_top1 top1 top8_overlap positions passes bytes_freed kv_bytes_freed"


class Mapper:
    """Making one checks all the input, and writes nothing."""

    def __init__(self, options: MapOptions) -> None:
        study = Study(options.model, options.reference, options)
        cuts = _chosen_cuts(study, options)
        self.folder = Path(options.out or f"{study.network.file.stem}-map")
        check_results(*(self.folder / name for name in ("map.json", "map.csv", "report.html")))
        earlier_results(self.folder / "map.json", MAP_VERSION, study.identity())
        check_sheet(self.folder / "map.csv", _FIRST_COLUMNS)
        self._study, self._options, self._windows = study, options, study.windows.take(options.positions)
        self._error_rate = None if options.exhaustive else options.error_rate
        self._variants = {UNCUT_ROW: UNCUT} if study.reference else {}
        self._variants |= {str(cut): Variant([cut]) for cut in cuts}
        self._savings = {str(cut): _savings(study, cut, options.kv) for cut in cuts}
        self._savings[UNCUT_ROW] = {"bytes_freed": 0, "kv_bytes_freed": 0}
        self._mixers = {str(cut): study.network.anatomy.mixer_of(cut) for cut in cuts}
        self._warnings = _warnings(study, cuts) + zeroed_warnings(study.network, cuts)
        self._written_at = -float("inf")

    def run(self) -> MapDocument:
        """Sweep, or resume, and write map.json and map.csv."""
        warn(self._warnings)
        with self._study.evaluator(self.folder) as evaluator:
            evaluator.say_if_text_differs(self._study.windows)
            sweep = evaluator.sweep(
                self._variants, self._windows, self._error_rate, screen=not self._options.exhaustive
            )
            try:
                sweep.run(evaluator.runner, "Mapping", lambda: self._write_now_and_then(sweep))
            except KeyboardInterrupt:
                self._write(sweep)
                say(f"{self.folder / 'map.json'} holds a partial map. The same command goes on from there.")
                raise
            document = self._write(sweep)
        warn({_SCREEN_WARNING}.intersection(document["warnings"]))
        return document

    def _write_now_and_then(self, sweep: Sweep) -> None:
        if not sweep.is_finished and time.monotonic() - self._written_at > _SECONDS_BETWEEN_PARTIAL_MAPS:
            self._write(sweep)
            self._written_at = time.monotonic()

    def _write(self, sweep: Sweep) -> MapDocument:
        study, options = self._study, self._options
        conditions = study.describe(self._windows, sweep.store)
        conditions["protocol"] |= {
            "exhaustive": options.exhaustive,
            "error_rate": self._error_rate,
            "kv_ctx": options.kv.context,
            "kv_cache": options.kv.cache,
        }
        measured = {name: sweep.row(name) for name in sweep.variants}
        rows: list[Row] = [{"cut": name, **row, **self._savings[name]} for name, row in measured.items() if row]
        for row in rows:
            if mixer := self._mixers.get(row["cut"]):
                row["mixer"] = mixer
        rows.sort(key=lambda row: (row["kld"] is None, not row["passes"], row["kld"] or 0))
        best = [row["cut"] for row in rows if row["cut"] != UNCUT_ROW][:_ROWS_WITH_PASSAGES]
        doubts = chance_warnings(study.reference or study.network, rows)
        if any("screened" in row for row in rows) and sweep.overrates_when_screened():
            doubts.append(_SCREEN_WARNING)
        document: MapDocument = {
            "schema_version": MAP_VERSION,
            "partial": not sweep.is_finished,
            "model": describe_model(study.network),
            "reference": describe_model(study.reference) if study.reference else None,
            **conditions,
            "warnings": study.warnings + self._warnings + doubts,
            "limits": LIMITS,
            "rows": rows,
            "unmeasured": [name for name, row in measured.items() if not row],
            "passages": {name: study.passages(sweep, name) for name in best},
            "next": suggest(study.network.file, rows, options.kv),
        }
        write_json(self.folder / "map.json", document)
        with whole_or_nothing(self.folder / "map.csv") as partial:
            as_frame(document).to_csv(partial, index=False)
        return document


def flattened(row: Metrics) -> dict[str, object]:
    """With a column `kld:NAME` for each path of the corpus."""
    by_source = {f"kld:{part['name']}": part["kld"] for part in row.get("by_source", [])}
    return {key: value for key, value in row.items() if key != "by_source"} | by_source


def as_frame(document: MapDocument) -> pd.DataFrame:
    """A map's rows, best first."""
    frame, first = pd.DataFrame(map(flattened, document["rows"])), _FIRST_COLUMNS.split()
    frame = frame.reindex(columns=[*first, *(column for column in frame if column not in first)])
    return frame.astype({"bytes_freed": "int64", "kv_bytes_freed": "int64"})


def _chosen_cuts(study: Study, options: MapOptions) -> list[Cut]:
    for kind in options.kinds:
        Cut(kind, 0)  # refuses a kind that does not exist
    cuts = cuts_in(study.network.anatomy, options.blocks, options.kinds)
    if not cuts:
        raise SurgeryError("no cut is left to measure among those kinds and blocks. Widen --kinds or --blocks.")
    return cuts


def _savings(study: Study, cut: Cut, kv: KvCache) -> Savings:
    try:
        planned = plan(study.network.file, [cut], "declared", kv=kv)
    except SurgeryError as refusal:
        return {"bytes_freed": 0, "kv_bytes_freed": 0, "reason": str(refusal)}
    savings: Savings = {"bytes_freed": planned.bytes_freed, "kv_bytes_freed": planned.kv_bytes_freed}
    if study.network.anatomy.family.recurrence:
        savings["state_bytes_freed"] = planned.state_bytes_freed
    return savings


def _warnings(study: Study, cuts: list[Cut]) -> list[str]:
    blocks = sorted({cut.block for cut in unexercised_cuts(study.network, study.ctx, cuts)})
    if not blocks:
        return []
    return [
        f"windows of {study.ctx} tokens lie within the model's sliding window, so the reach of its global attention "
        f"(blocks {', '.join(map(str, blocks))}) is not exercised and those cuts may look better than they are. "
        "Raise --ctx."
    ]
