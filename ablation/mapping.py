"""The map: every single cut of a model, measured against the parent."""

import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pandas as pd

from ablation.study import LIMITS, Settings, Study, describe_model, unexercised_blocks
from ablation.sweep import Sweep
from ablation.sweep.lockstep import UNCUT
from ablation.sweep.racing import DEFAULT_ERROR_RATE
from engine.network import Variant
from surgery.anatomy.cuts import KINDS, Cut
from surgery.plan import plan
from surgery.provenance.evidence import MAP_VERSION, UNCUT_ROW
from surgery.support.atomic import whole_or_nothing, write_json
from surgery.support.console import say
from surgery.support.errors import SurgeryError

_SECONDS_BETWEEN_PARTIAL_MAPS = 60
_ROWS_WITH_PASSAGES = 5
_FIRST_COLUMNS = "cut kld kld_low kld_high margin_top1 top1 top8_overlap positions passes bytes_freed kv_bytes_freed"


def make_map(
    model: str | Path | None,
    settings: Settings,
    *,
    out: str | Path | None = None,
    reference: str | Path | None = None,
    kinds: Collection[str] = KINDS,
    blocks: Collection[int] | None = None,
    exhaustive: bool = False,
    error_rate: float = DEFAULT_ERROR_RATE,
    kv_ctx: int = 4096,
    kv_cache: str = "full",
) -> tuple[Path, dict[str, Any]]:
    """Sweep, or resume, and write map.json and map.csv. Returns the folder and the map."""
    study = Study(model, reference, settings)
    cuts = _chosen_cuts(study, kinds, blocks)
    windows, folder = study.windows.take(settings.positions), Path(out or f"{study.network.file.stem}-map")
    variants = ({UNCUT_ROW: UNCUT} if study.reference else {}) | {str(cut): Variant(frozenset([cut])) for cut in cuts}
    fixed = {UNCUT_ROW: {"bytes_freed": 0, "kv_bytes_freed": 0}} | {
        str(cut): _savings(study, cut, kv_ctx, kv_cache) for cut in cuts
    }
    warnings = _warnings(study, cuts)
    for warning in warnings:
        say(f"Warning: {warning}")

    with study.bench(folder) as bench:
        sweep = bench.sweep(variants, windows, None if exhaustive else error_rate)

        def write() -> dict[str, Any]:
            described = study.describe(windows, bench.store)
            described["protocol"] |= {
                "exhaustive": exhaustive,
                "error_rate": None if exhaustive else error_rate,
                "kv_ctx": kv_ctx,
                "kv_cache": kv_cache,
            }
            document = {
                "schema_version": MAP_VERSION,
                "partial": not sweep.is_finished,
                "model": describe_model(study.network),
                "reference": study.reference and describe_model(study.reference),
                **described,
                "warnings": warnings,
                "limits": LIMITS,
                **_results(study, sweep, fixed),
            }
            write_json(folder / "map.json", document)
            with whole_or_nothing(folder / "map.csv") as partial:
                as_frame(document).to_csv(partial, index=False)
            return document

        written_at = -float("inf")

        def write_now_and_then() -> None:
            nonlocal written_at
            if not sweep.is_finished and time.monotonic() - written_at > _SECONDS_BETWEEN_PARTIAL_MAPS:
                write()
                written_at = time.monotonic()

        try:
            sweep.run(bench.runner, "Mapping", write_now_and_then)
        except KeyboardInterrupt:
            write()
            say(f"{folder / 'map.json'} holds a partial map. The same command goes on from there.")
            raise
        return folder, write()


def as_frame(document: dict[str, Any]) -> pd.DataFrame:
    """A map's rows, best first."""
    frame, first = pd.DataFrame(document["rows"]), _FIRST_COLUMNS.split()
    frame = frame.reindex(columns=[*first, *(column for column in frame if column not in first)])
    return frame.astype({"bytes_freed": "int64", "kv_bytes_freed": "int64"})


def _chosen_cuts(study: Study, kinds: Collection[str], blocks: Collection[int] | None) -> list[Cut]:
    anatomy = study.network.anatomy
    for kind in kinds:
        Cut(kind, 0)  # refuses a kind that does not exist
    for block in blocks or ():
        if not 0 <= block < len(anatomy.blocks):
            raise SurgeryError(f"block {block} is out of range. The model has blocks 0 to {len(anatomy.blocks) - 1}.")
    cuts = [cut for cut in anatomy.possible_cuts() if cut.kind in kinds and (blocks is None or cut.block in blocks)]
    if not cuts:
        raise SurgeryError("no cut is left to measure among those kinds and blocks. Widen --kinds or --blocks.")
    return cuts


def _savings(study: Study, cut: Cut, kv_ctx: int, kv_cache: str) -> dict[str, Any]:
    try:
        planned = plan(study.network.file, [cut], "declared", kv_ctx, kv_cache)
    except SurgeryError as refusal:
        return {"bytes_freed": 0, "kv_bytes_freed": 0, "reason": str(refusal)}
    return {"bytes_freed": planned.bytes_freed, "kv_bytes_freed": planned.kv_bytes_freed}


def _warnings(study: Study, cuts: list[Cut]) -> list[str]:
    unexercised = unexercised_blocks(study.network, study.ctx)
    blocks = sorted({cut.block for cut in cuts if cut.kind != "mlp" and cut.block in unexercised})
    if not blocks:
        return []
    return [
        f"windows of {study.ctx} tokens lie within the model's sliding window, so the reach of its global attention "
        f"(blocks {', '.join(map(str, blocks))}) is not exercised and those cuts may look better than they are. "
        "Raise --ctx."
    ]


def _results(study: Study, sweep: Sweep, fixed: dict[str, dict[str, Any]]) -> dict[str, Any]:
    measured = {name: sweep.row(name) for name in sweep.variants}
    rows = [{"cut": name, **row, **fixed[name]} for name, row in measured.items() if row]
    rows.sort(key=lambda row: (row["kld"] is None, not row["passes"], row["kld"] or 0))
    best = [row["cut"] for row in rows if row["cut"] != UNCUT_ROW][:_ROWS_WITH_PASSAGES]
    return {
        "rows": rows,
        "unmeasured": [name for name, row in measured.items() if not row],
        "passages": {name: study.passages(sweep, name) for name in best},
    }
