"""What `ablate fit --dry-run --json` prints."""

from typing import Annotated

from typing_extensions import TypedDict

from ablation.documents.fit import Footprint, GoalRecord
from surgery.provenance.results import Count, Positive
from surgery.support.validation import Spec, one_of

FORECAST_VERSION = "gguf-surgery.forecast.v1"
Seconds = Annotated[float, Spec(ge=0)]


class NearestPreset(TypedDict):
    name: str
    bytes: Positive


class ForeseenFile(Footprint):
    """As if every weight mattered about alike. If the parent `already_fits`, it is the parent."""

    name: str
    goal: GoalRecord
    already_fits: bool
    nearest_preset: NearestPreset
    command: Annotated[list[str], Spec("Runs it in its folder. Empty if llama-server cannot.")]


class Forecast(TypedDict):
    """What a fit will take and make, from its parent's header alone."""

    schema_version: Annotated[str, one_of(FORECAST_VERSION)]
    model: str
    model_bytes: Positive
    kv_ctx: Positive
    download_bytes: Count
    work_bytes: Annotated[Count, Spec("The most disk that it takes beside the parent and the files.")]
    device: str
    gradients: bool
    effort: str
    seconds: Annotated[Seconds, Spec("On this machine, after any download.")]
    seconds_by_stage: dict[str, Seconds]
    seconds_by_effort: dict[str, Seconds]
    files: list[ForeseenFile]
