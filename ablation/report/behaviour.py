"""A fit's probes of behaviour as one table, for the terminal, the report and the card."""

from dataclasses import dataclass
from typing import Literal, cast

from ablation.documents.fit import BehaviourScores, Preset, ScoreInterval
from ablation.report.fit import Ladder, Line
from ablation.report.templating import NOT_MEASURED

_Probe = Literal["task", "recall", "replies"]


@dataclass(frozen=True)
class BehaviourTable:
    headings: list[str]
    rows: list[list[str]]  # the reference first
    meanings: list[str]  # sentences


def behaviour_table(ladder: Ladder) -> BehaviourTable | None:
    """None unless the fit was asked for them."""
    if not (record := ladder.document.get("behaviour")):
        return None
    protocol, reference = record["protocol"], record["reference"]
    columns: dict[_Probe, tuple[str, str]] = {}
    if protocol["task"] and "task" in reference:
        questions = f"{reference['task']['count']:,} multiple-choice questions in {protocol['task']['name']}"
        columns["task"] = "Accuracy", f"Accuracy is the share of right answers to the {questions}."
    if "recall" in reference:
        codes = f"{reference['recall']['count']:,} codes, planted in texts of {protocol['recall_ctx']:,} tokens"
        columns["recall"] = "Recall", f"Recall is the share of {codes}, that a model repeats when they come up again."
    if "replies" in reference:
        columns["replies"] = (
            "Same reply for",
            "Same reply for is the mean number of tokens before a model's greedy reply first differs from the "
            f"original's, over {reference['replies']['count']} replies of up to {protocol['reply_tokens']} tokens. "
            "The original's own figure is the most that can be expected, and a reply that differs need not be worse.",
        )
    scored = [("The original", reference), *((line.title, _scores(line)) for line in ladder.lines)]
    rows = [[name, *(_cell(scores.get(probe), probe) for probe in columns)] for name, scores in scored]
    meanings = [*(meaning for _, meaning in columns.values()), "Each figure has its 95% interval in brackets."]
    return BehaviourTable(["File", *(heading for heading, _ in columns.values())], rows, meanings)


def _scores(line: Line) -> BehaviourScores:
    return (line.rung.file if line.rung else cast(Preset, line.metrics)).get("behaviour", {})


def _cell(score: ScoreInterval | None, probe: _Probe) -> str:
    if not score:
        return NOT_MEASURED
    if probe == "replies":
        return f"{score['mean']:.1f} tokens ({score['low']:.1f} to {score['high']:.1f})"
    return f"{score['mean']:.1%} ({100 * score['low']:.1f} to {100 * score['high']:.1f})"
