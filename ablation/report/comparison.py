"""A comparison as its readers see it: numbered rows, and in words how each stands to its rival."""

from dataclasses import dataclass

from ablation.documents.records import CompareDocument, ComparedRow, Difference
from ablation.report.templating import nats
from surgery.support.console import human_bytes


@dataclass(frozen=True)
class Standing:
    number: int  # by which the table, the chart and other rows call it
    row: ComparedRow
    against_rival: str
    notes: list[str]

    @property
    def cache(self) -> int:
        """The bytes that `size` counts beside the file."""
        return self.row["size"] - self.row["bytes"]

    @property
    def exact_kld(self) -> float | None:
        return self.row.get("exact", self.row)["kld"]


class Standings:
    def __init__(self, document: CompareDocument) -> None:
        rows = document["rows"]
        self.numbers = {row["label"]: number for number, row in enumerate(rows, 1)}
        self.pairs = {(pair["worse"], pair["better"]): pair for pair in document["differences"]}
        self.lines = [Standing(self.numbers[row["label"]], row, self._against(row), _notes(row)) for row in rows]
        self.counts_cache = document["size_counts"] != "file"
        self.is_rounded = any("exact" in row for row in rows)  # as llama.cpp rounds; or else every figure is exact
        self.has_intervals = all(pair["kld_low"] is not None for pair in document["differences"])
        measured = [line for line in self.lines if line.row["kld"] is not None]
        self.ranked = sorted(measured, key=lambda line: (line.row["kld"], line.row["size"]))
        passing = (line for line in self.ranked if line.row["passes"])
        self.smallest_passing = min(passing, key=lambda line: line.row["size"], default=None)
        alike = (labels for labels, pair in self.pairs.items() if not pair["differ"])
        self.ties = sorted(sorted(self.numbers[label] for label in labels) for labels in alike)

    def _against(self, row: ComparedRow) -> str:
        if not row["rival"] or not (pair := self.pairs.get((row["label"], row["rival"]))):
            return ""
        return f"#{self.numbers[pair['better']]} + {nats(pair['kld'])} ({_certainty(pair)})"


def _certainty(pair: Difference) -> str:
    if pair["kld_low"] is None:
        return "one window, so no interval"
    interval = f"{nats(pair['kld_low'])} to {nats(pair['kld_high'])}"
    return interval if pair["differ"] else f"{interval}; could be chance"


def _notes(row: ComparedRow) -> list[str]:
    cuts = ", ".join(row["cuts"][:6]) + (", ..." if len(row["cuts"]) > 6 else "")
    notes = {
        "the reference": row["is_reference"],
        f"without {cuts}" + (" (inferred)" if "inferred_history" in row else ""): bool(cuts),
        f"{human_bytes(row.get('state_bytes', 0))} of recurrent state": "state_bytes" in row,
        "not held out": row["held_out"] is False,
        "not known to be held out": row["held_out"] is None and bool(cuts),
        f"failed: {row.get('failure')}": row["kld"] is None,
        "may give NaN in llama.cpp": bool(row.get("overflows")),
    }
    return [note for note, applies in notes.items() if applies]
