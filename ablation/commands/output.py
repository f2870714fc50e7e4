"""What several commands give back alike: a report, a DataFrame, and measurements at the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from surgery.support.console import say, show, show_table

if TYPE_CHECKING:
    import pandas as pd

    from surgery.provenance.results import Measurement, Metrics, PairedAccuracy, SourceKld

_WAYS: tuple[tuple[Literal["exact", "llama_cpp"], str], ...] = (
    ("exact", "in exact arithmetic"),
    ("llama_cpp", "as llama.cpp rounds"),
)


@contextmanager
def reporting(results: Path, model: str | Path | None = None) -> Iterator[None]:
    """Write the report of the `results` that the block writes, even if it is interrupted."""
    from ablation.report.page import check_report, write_report

    check_report(results)
    try:
        yield
    except KeyboardInterrupt:
        if results.exists():
            announce(write_report(results, model=model))
        raise
    announce(write_report(results, model=model))


def announce(report: Path) -> None:
    say(f"The report is {report}.")


def with_attrs(rows: pd.DataFrame, document: Mapping[str, Any], path: Path) -> pd.DataFrame:
    """Its `attrs` get the rest of the document, and the `path` of its file."""
    rows.attrs = {key: value for key, value in document.items() if key != "rows"} | {"path": str(path)}
    return rows


def show_by_source(heading: str, labels: Sequence[object], rows: Sequence[Metrics]) -> None:
    """Each path's KLD, a line for each row; nothing if the corpus has one path."""
    split = [(label, row["by_source"]) for label, row in zip(labels, rows, strict=True) if "by_source" in row]
    if not split:
        return
    names = [part["name"] for part in split[0][1]]
    lines = [[label, *(_source_kld(part) for part in parts)] for label, parts in split]
    show("\nKLD on each path of the corpus (positions):")
    show_table([heading, *names], lines, right=range(1, len(names) + 1))
    if not all(part["positions"] for _, parts in split for part in parts):
        show("A path that is not sampled had no text in that row's windows: raise --positions, or measure it alone.")


def _source_kld(part: SourceKld) -> str:
    return "not sampled" if part["kld"] is None else f"{part['kld']:.4f} ({part['positions']:,})"


def metric_cells(row: Metrics) -> list[str]:
    """KLD, its interval, margin top-1, top-1 and top-8 overlap."""
    if row["kld"] is None:
        return ["-"] * 5
    rates = (f"{rate:.1%}" for rate in (row["margin_top1"], row["top1"], row["top8_overlap"]))
    return [f"{row['kld']:.4f}", f"{row['kld_low']:.4f} - {row['kld_high']:.4f}", *rates]


def outcome(row: Metrics) -> str:
    words = {"stopped": "fail, stopped early", "partial": "unfinished", "failed": f"fail: {row.get('failure')}"}
    said = words.get(row["status"], "pass" if row["passes"] else "fail")
    return f"{said}, screened" if "screened" in row else said


def show_measurement(name: str, m: Measurement) -> None:
    from ablation.probes.recall import recall_warning
    from ablation.report.templating import with_cache

    held_out = "held-out" if m["held_out"] else "not held-out"
    show(
        f"{name}{with_cache(m)} against {m['reference']['name']}, "
        f"on {m['positions']:,} {held_out} positions of {m['corpus']['name']}"
    )
    if m["kld"] is not None:
        lines = [
            ["KLD", f"{m['kld']:.4f} (95%: {m['kld_low']:.4f} - {m['kld_high']:.4f}); bar {m['bar']['max_kld']:g}"],
            *([f"  {words}", metric_cells(m[way])[0]] for way, words in _WAYS if way in m),
            ["  median, 99th, max", f"{m['kld_median']:.4f}, {m['kld_p99']:.3f}, {m['kld_max']:.3f}"],
            ["  by position", ", ".join(f"{part['first']}+: {part['kld']:.4f}" for part in m["kld_by_position"][-5:])],
            *([f"  on {part['name']}", _source_kld(part)] for part in m.get("by_source", [])),
            ["margin top-1", f"{m['margin_top1']:.2%}; bar {m['bar']['min_margin_top1']:.1%}"],
            ["top-1, top-8 overlap", f"{m['top1']:.2%}, {m['top8_overlap']:.2%}"],
        ]
        if m["perplexity"] is not None:
            lines.append(["perplexity", f"{m['perplexity']:.3f}; parent {m['parent_perplexity']:.3f}"])
            lines.append(["next-token accuracy", f"{m['accuracy']:.2%}; parent {m['parent_accuracy']:.2%}"])
        lines += [
            [f"recall at {part['distance']:,} tokens", _paired(part, part["trials"])]
            for part in (m["recall"]["by_distance"] if "recall" in m else [])
        ]
        if task := m.get("task"):
            lines.append([task["name"], _paired(task, task["questions"])])
        show_table(["measure", "value"], lines)
    if warning := recall_warning(m):
        show(f"Warning: {warning}")
    show(f"Verdict: {m['verdict']}{with_cache(m)}; the bar is {'met' if m['passes'] else 'not met'}.")
    if "held_out_by" in m:
        show(f"The text is held out on the word of {m['held_out_by']}.")
    if m["not_certified_because"]:
        show(f"Not certified, because {'; '.join(m['not_certified_because'])}.")


def _paired(result: PairedAccuracy, count: int) -> str:
    ours, theirs = round(result["accuracy"] * count), round(result["parent_accuracy"] * count)
    return f"{ours:,} of {count:,}; parent {theirs:,}; p = {result['p_value']:.2g}"
