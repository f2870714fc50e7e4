"""`--rival`: other people's files of the same model, which are measured as the presets are."""

from dataclasses import dataclass
from pathlib import Path
from typing import cast

from ablation.comparing.files import check_file, release_files
from ablation.documents.fit import RivalFacts
from ablation.fit.options import FitOptions
from ablation.study import Study
from ablation.study.exposure import Exposure
from ablation.windows import Windows
from surgery.model_file import ModelFile
from surgery.provenance.descent import history_of
from surgery.sources.locate import locate, source_of
from surgery.support.console import warn


@dataclass(frozen=True)
class RivalFile:
    path: Path
    facts: RivalFacts


def open_rivals(options: FitOptions, study: Study, proved_on: Windows) -> list[RivalFile]:
    """It downloads them, and refuses any that cannot be given the study's text. None is kept open."""
    paths = {spec: locate(spec) for spec in cast(tuple[str | Path, ...], options.rival)}
    for path in paths.values():
        warn(check_file(path, study, ()))
        release_files()
    rivals = (RivalFile(path, _facts(path, source_of(spec), proved_on)) for spec, path in paths.items())
    return list({rival.facts["sha256"]: rival for rival in rivals}.values())


def _facts(path: Path, source: str | None, proved_on: Windows) -> RivalFacts:
    with ModelFile.open(path) as file:
        facts = RivalFacts(name=path.name, sha256=file.sha256(show_progress=True), bytes=file.size)
        if seen := Exposure.of(file, history_of(file)).shown_to_have_seen(proved_on):
            facts["not_held_out_because"] = seen
    if source:
        facts["source"] = source
    return facts
