"""map.json and search.json, as their jobs write them and reports read them."""

from typing import TypedDict

from surgery.provenance.results import Conditions, Hashed, Measurement, Metrics, ModelRecord, Passage, Row, Savings

SEARCH_VERSION = "gguf-surgery.search.v1"


class _Document(Conditions):
    schema_version: str
    model: ModelRecord
    warnings: list[str]
    limits: str


class MapDocument(_Document):
    partial: bool
    reference: ModelRecord | None
    rows: list[Row]
    unmeasured: list[str]
    passages: dict[str, list[Passage]]


class ObjectiveRecord(TypedDict):
    maximize: str
    target: int | None
    total: int
    form: str
    repair: str


class SetResult(Metrics, Savings):
    """What a set of cuts saves, and how it does on the selection text."""

    repaired: list[int]
    saving: int
    flops_freed: int


class Point(SetResult):
    cuts: list[str]


class FrontierPoint(Point):
    repair: str


class ChosenRow(Row, SetResult):
    """A search's choice, as provenance keeps it."""


class SearchDocument(_Document):
    objective: ObjectiveRecord
    sets_measured: int
    choice: Point | None
    nearest_miss: Point | None
    frontier: list[FrontierPoint]
    rows: list[Point]
    output: Hashed | None
    held_out: Measurement | None
