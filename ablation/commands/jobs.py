"""Each job and then its report. The command line and Python both come here, with the same keywords."""

from pathlib import Path
from typing import Any

from ablation.commands.options import take
from ablation.documents.records import MapDocument, SearchDocument
from ablation.measuring.mapping import MapOptions, Mapper
from ablation.measuring.scoring import score
from ablation.report.page import check_report, write_report
from ablation.search.folder import search_folder
from ablation.search.run import search
from ablation.search.space import Objective
from ablation.settings import Settings
from surgery.anatomy.kv import KvCache
from surgery.provenance.envelope import EnvelopeDocument, sidecar_path
from surgery.sources.locate import locate
from surgery.support import arguments
from surgery.support.console import say


def map_and_report(model: str | Path | None, settings: Settings, **options: Any) -> tuple[Path, MapDocument]:
    """As `make_map`. One that is interrupted leaves a report too."""
    kv = KvCache(options.pop("kv_ctx", KvCache.context), options.pop("kv_cache", KvCache.cache))
    mapper = Mapper(model, settings, MapOptions(kv=kv, **options))
    path = mapper.folder / "map.json"
    check_report(path)
    try:
        document = mapper.run()
    except KeyboardInterrupt:
        if path.exists():
            announce(write_report(path, model=model))
        raise
    announce(write_report(path, model=model))
    return mapper.folder, document


@arguments.checked(model=arguments.path)
def score_and_report(
    model: str | Path, reference: str | Path, settings: Settings, **options: Any
) -> tuple[Path, EnvelopeDocument, Path]:
    """What `score` returns, and the report."""
    if not str(model).startswith("hf:"):  # nothing is downloaded before the rest of the input is checked
        check_report(sidecar_path(locate(model)))
    path, envelope = score(model, reference, settings, **options)
    return path, envelope, write_report(path, passages=envelope["measurements"][0].get("passages", ()))


def search_and_report(
    model: str | Path | None, out: str | Path, settings: Settings, **options: Any
) -> tuple[Path, SearchDocument, Path]:
    """What `search` returns, and the report. The objective's fields are among the keywords."""
    objective = take(Objective, options)
    check_report(search_folder(out, options.get("folder")) / "search.json")
    folder, document = search(model, out, settings, objective, **options)
    passages = held_out.get("passages", ()) if (held_out := document["held_out"]) else ()
    return folder, document, write_report(folder / "search.json", model=model, passages=passages)


def announce(report: Path) -> None:
    say(f"The report is {report}.")
