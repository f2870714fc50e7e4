"""A map that leaves its report behind, even if it is interrupted."""

from pathlib import Path
from typing import Any

from ablation.mapping import make_map
from ablation.report.page import write_report
from ablation.study import Settings
from surgery.model_file import ModelFile
from surgery.sources.locate import locate
from surgery.support.console import say


def map_and_report(model: str | Path | None, settings: Settings, **options: Any) -> tuple[Path, dict[str, Any]]:
    """As `make_map`."""
    try:
        folder, document = make_map(model, settings, **options)
    except KeyboardInterrupt:
        folder = Path(options.get("out") or f"{ModelFile.open(locate(model)).stem}-map")
        if (folder / "map.json").exists():
            _report(folder, model)
        raise
    _report(folder, model)
    return folder, document


def _report(folder: Path, model: str | Path | None) -> None:
    say(f"The report is {write_report(folder / 'map.json', model=model)}.")
