"""A whole comparison: check every file, run the reference, measure what is missing, and write compare.json."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd

from ablation.comparing.arithmetic import Arithmetic, identity_of
from ablation.comparing.batches import file_batches
from ablation.comparing.files import ComparedFile, admit, cache_of, labelled, release_files, store_name
from ablation.comparing.options import CompareOptions
from ablation.comparing.ranking import differences, mark_frontier
from ablation.comparing.text import check_left_out, common_text
from ablation.documents.records import COMPARE_VERSION, CompareDocument, ComparedRow, FileFacts
from ablation.measuring.mapping import flattened
from ablation.measuring.verdict import lost_unexercised_attention
from ablation.probes.overflow import overflow_sentence, peaks_on
from ablation.study import Study, describe_model, unexercised_blocks
from ablation.study.caches import UNROUNDED, kv_type_named
from ablation.study.ownership import check_sheet, earlier_results
from ablation.study.privacy import without_file_names
from ablation.study.soundness import chance_warnings
from ablation.sweep import Sweep
from ablation.sweep.runner import LocalRunner
from ablation.sweep.sizing import Sizer, default_memory
from ablation.sweep.store import Store, open_store, window_key
from ablation.windows import Windows
from engine.options import LLAMA_CPP
from surgery.provenance.results import Overflow
from surgery.sources.locate import locate_all, source_of
from surgery.support.atomic import check_results, whole_or_nothing, write_json
from surgery.support.console import printable, say, warn
from surgery.support.errors import SurgeryError

LIMITS = "Agreement with the reference on this text is not a capability benchmark."
_OTHER_RESULTS = ("map.json", "search.json", "experts.json")
_FIRST_COLUMNS = "label model bytes kv_type kv_bytes size kld kld_low kld_high margin_top1 top1 on_frontier held_out"


class Comparer:
    """Making one checks all the input, and writes nothing."""

    def __init__(self, options: CompareOptions) -> None:
        if not options.models:
            raise SurgeryError("there is nothing to compare. Name some GGUF files, a folder or an hf: repository.")
        kv_types = dict.fromkeys(map(kv_type_named, options.kv_type or [UNROUNDED]))
        caches = [replace(options.kv, type=kv_type) for kv_type in kv_types]
        study = Study(options.reference, None, options)
        study.windows.take(options.positions)  # refuses too many
        self.folder = Path(options.out or f"{study.network.file.stem}-compare")
        check_results(*(self.folder / name for name in ("compare.json", "compare.csv", "report.html")))
        if other := next((name for name in _OTHER_RESULTS if (self.folder / name).exists()), None):
            raise SurgeryError(f"{self.folder} holds a {other}, whose report would be replaced. Choose another --out.")
        earlier_results(self.folder / "compare.json", COMPARE_VERSION, identity_of(study))
        check_sheet(self.folder / "compare.csv", _FIRST_COLUMNS)
        check_left_out(self.folder)
        paths = [path for model in cast(tuple[str | Path, ...], options.models) for path in locate_all(model)]
        files, skipped = admit(paths, study, caches, options.skip_unusable)
        if all(row["is_reference"] and row["kv_type"] == UNROUNDED for file in files for row in file.rows):
            raise SurgeryError(
                f"{files[0].path.name} is the reference itself, so there is nothing to compare. Name another file, "
                "or give --kv-type f16,q8_0,q4_0 to measure its caches."
            )
        self._study, self._options, self._files = study, options, labelled(files)
        self._warnings = [
            *skipped,
            *(warning for file in files for warning in [*file.warnings, *self._unexercised(file)]),
        ]
        warn(self._warnings)
        self._published_warnings = without_file_names(study.warnings, options)  # the card has them
        backend, memory, speed, _ = LocalRunner(study.network).capacity(study.windows[0].ids, study.ctx)
        self._sizer = Sizer(study.network, None, study.ctx, options.memory or memory, speed, backend, 1)
        self._sizer.shape(1)  # refuses too little memory

    def _unexercised(self, file: ComparedFile) -> list[str]:
        study = self._study
        if not unexercised_blocks(study.network, study.ctx):
            return []
        has_lost = lost_unexercised_attention(study.of_child(file.path))
        release_files()
        if not has_lost:
            return []
        return [
            f"{file.path.name} lacks a global attention, whose reach is not exercised by windows of {study.ctx} "
            "tokens, so it may look better than it is. Raise --ctx."
        ]

    def run(self) -> CompareDocument:
        """Measure, or resume, and write compare.json and compare.csv."""
        study, settings = self._study, self._study.settings
        with open_store(self.folder, identity_of(study)) as store:
            windows = common_text(study.windows, settings.positions, self._files, self.folder, store.has_results())
            facts = [row for file in self._files for row in file.facts(windows)]
            warn(notes := self._notes_on_text(windows, facts))
            self._warnings += notes
            rounded, exact = (
                Arithmetic(each, windows, self.folder, store, self._sizer)
                for each in (study.with_activations(LLAMA_CPP), study)
            )
            try:
                pending = self._pending(rounded, exact, windows)
                rounded.run_reference(pending)
                exact.run_reference(pending)
                groups = list(file_batches(pending, default_memory(study.network)))
                for number, group in enumerate(groups, 1):
                    for arithmetic in (rounded, exact):
                        arithmetic.measure(group, f", stage {number} of {len(groups)}" if len(groups) > 1 else "")
                        release_files()
                    self._look_for_overflow(group, store, windows)
                    if number < len(groups):
                        self._write(rounded, exact, windows, facts)
            except KeyboardInterrupt:
                self._write(rounded, exact, windows, facts)
                say(f"{self.folder / 'compare.json'} holds the finished rows. The same command goes on from there.")
                raise
            document = self._write(rounded, exact, windows, facts)
        warn(_overflow_warnings(document["rows"]))
        return document

    def _notes_on_text(self, windows: Windows, facts: Sequence[FileFacts]) -> list[str]:
        notes, usual = [], self._study.windows.take(self._study.settings.positions)
        if list(windows) != list(usual):
            notes.append(
                "the text that some file's cuts were chosen on is left out for every file, and "
                f"{windows.positions:,} other positions are scored."
            )
        seen = {row["model"]: row["not_held_out_because"] for row in facts if row["held_out"] is False}
        return notes + [
            f"the text is not held out for {name}, which flatters it: {reason}. Compare on more or other text, in a "
            "new --out folder."
            for name, reason in seen.items()
        ]

    def _pending(self, rounded: Arithmetic, exact: Arithmetic, windows: Windows) -> list[ComparedFile]:
        """The files with work left. Copies of one file count once."""
        distinct = list({file.sha256: file for file in self._files}.values())
        unmeasured = {file.sha256 for arithmetic in (rounded, exact) for file in arithmetic.pending(distinct)}
        pending = [
            file
            for file in distinct
            if file.sha256 in unmeasured or exact.store.note(_overflow_key(file.sha256, windows)) is None
        ]
        if done := len(distinct) - len(pending):
            say(f"{done:,} of the {len(distinct):,} files were measured before, and are not run again.")
        if others := {name.partition(":")[0] for name in exact.store.rows()} - {file.sha256 for file in distinct}:
            say(f"{self.folder} keeps results for {len(others):,} more files. Name them again to have them listed.")
        return pending

    def _look_for_overflow(self, files: Sequence[ComparedFile], store: Store, windows: Windows) -> None:
        study, ids = self._study, [window.ids for window in windows]
        for file in files:
            if store.note(key := _overflow_key(file.sha256, windows)) is None:
                network = file.open(study.network)
                store.save_note(key, peaks_on(network, ids, study.ctx, study.settings).overflows(network))
                del network
                release_files()

    def _write(
        self, rounded: Arithmetic, exact: Arithmetic, windows: Windows, facts: Sequence[FileFacts]
    ) -> CompareDocument:
        study, options = self._study, self._options
        sweep, exact_sweep = rounded.stored(self._files), exact.stored(self._files)
        counts_cache = len(set(map(cache_of, facts))) > 1
        rows = []
        for row in facts:
            name, found = store_name(row), exact.store.note(_overflow_key(row["sha256"], windows))
            if sweep.has_finished(name) and exact_sweep.has_finished(name) and found is not None:
                rows.append(_row(row, sweep, exact_sweep, found, counts_cache))
        rows.sort(key=lambda row: -row["size"])
        mark_frontier(rows)
        totals = {row["label"]: [t.sums.get("kld", 0.0) for t in sweep.tallies(store_name(row))] for row in rows}
        conditions = study.with_activations(LLAMA_CPP).describe(windows, rounded.store)
        conditions["protocol"] |= {"kv_ctx": options.kv_ctx, "kv_cache": options.kv_cache}
        del conditions["corpus"]["fingerprint"]  # no record will point at it
        document: CompareDocument = {
            "schema_version": COMPARE_VERSION,
            "partial": len(rows) < len(facts),
            "reference": describe_model(study.network),
            "reference_source": source_of(options.reference),
            **conditions,
            "size_counts": "file and cache" if counts_cache else "file",
            "warnings": [
                *self._published_warnings,
                *self._warnings,
                *chance_warnings(study.network, rows),
                *_overflow_warnings(rows),
            ],
            "limits": LIMITS,
            "rows": rows,
            "differences": differences(rows, totals, windows),
            "unmeasured": [row["label"] for row in facts if row["label"] not in totals],
        }
        write_json(self.folder / "compare.json", document)
        with whole_or_nothing(self.folder / "compare.csv") as partial:
            as_frame(document).map(_as_text).to_csv(partial, index=False, errors="backslashreplace")
        return document


def _overflow_key(sha256: str, windows: Windows) -> str:
    return f"overflows of {sha256} on {window_key(np.concatenate([window.ids for window in windows]))}"


def _overflow_warnings(rows: Sequence[ComparedRow]) -> list[str]:
    found = {row["sha256"]: row for row in rows if row["overflows"]}.values()
    return [f"{row['model']} cannot pass: {overflow_sentence(row['overflows'])}." for row in found]


def _row(facts: FileFacts, rounded: Sweep, exact: Sweep, found: list[Overflow], counts_cache: bool) -> ComparedRow:
    name, median, p99 = store_name(facts), None, None
    metrics, exact_metrics = rounded.row(name), exact.row(name)
    assert metrics and exact_metrics
    if metrics["kld"] is not None:
        median, p99 = np.quantile(np.concatenate(list(rounded.kld_by_position(name))), [0.5, 0.99]).tolist()
    return {
        **facts,
        "size": facts["bytes"] + (cache_of(facts) if counts_cache else 0),
        **metrics,
        "passes": metrics["passes"] and exact_metrics["passes"] and not found,
        "kld_median": median,
        "kld_p99": p99,
        "on_frontier": False,
        "rival": None,
        "exact": exact_metrics,
        "overflows": found,
    }


def as_frame(document: CompareDocument) -> pd.DataFrame:
    """A comparison's rows, the largest first."""
    frame, first = pd.DataFrame(map(_cells, document["rows"])), _FIRST_COLUMNS.split()
    return frame.reindex(columns=[*first, *(column for column in frame if column not in first)])


def _cells(row: ComparedRow) -> dict[str, object]:
    cells = {name: value for name, value in flattened(row).items() if name not in ("exact", "inferred_history")}
    if exact := row.get("exact"):
        cells |= {"exact_kld": exact["kld"], "exact_margin_top1": exact["margin_top1"]}
    overflowing = ",".join(overflow["tensor"] for overflow in row.get("overflows", []))
    return cells | {"cuts": ",".join(row["cuts"]), "overflows": overflowing}


def _as_text(cell: object) -> object:
    """A spreadsheet would run a file's name that begins like a formula."""
    return f"'{printable(cell)}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell
