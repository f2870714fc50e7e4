"""Each job and then its report. The command line and Python both come here, with the same keywords."""

from pathlib import Path
from typing import Any

from ablation.commands.options import take
from ablation.measuring.mapping import MapOptions, Mapper
from ablation.measuring.scoring import score
from ablation.records import MapDocument, SearchDocument
from ablation.report.page import write_report
from ablation.search.run import search
from ablation.search.space import Objective
from ablation.settings import Settings
from surgery.anatomy.kv import KvCache
from surgery.provenance.envelope import EnvelopeDocument
from surgery.support.console import say


def map_and_report(model: str | Path | None, settings: Settings, **options: Any) -> tuple[Path, MapDocument]:
    """As `make_map`. One that is interrupted leaves a report too."""
    kv = KvCache(options.pop("kv_ctx", KvCache.context), options.pop("kv_cache", KvCache.cache))
    mapper = Mapper(model, settings, MapOptions(kv=kv, **options))
    path = mapper.folder / "map.json"
    try:
        document = mapper.run()
    except KeyboardInterrupt:
        if path.exists():
            announce(write_report(path, model=model))
        raise
    announce(write_report(path, model=model))
    return mapper.folder, document


def score_and_report(
    model: str | Path, reference: str | Path, settings: Settings, **options: Any
) -> tuple[Path, EnvelopeDocument, Path]:
    """What `score` returns, and the report."""
    path, envelope = score(model, reference, settings, **options)
    return path, envelope, write_report(path)


def search_and_report(
    model: str | Path | None, out: str | Path, settings: Settings, **options: Any
) -> tuple[Path, SearchDocument, Path]:
    """What `search` returns, and the report. The objective's fields are among the keywords."""
    objective = take(Objective, options)
    folder, document = search(model, out, settings, objective, **options)
    return folder, document, write_report(folder / "search.json", model=model)


def announce(report: Path) -> None:
    say(f"The report is {report}.")
