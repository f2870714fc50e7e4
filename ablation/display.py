"""Maps and envelopes at the terminal."""

import shlex
from pathlib import Path
from typing import Any

from surgery.console import human_bytes, show, show_table
from surgery.evidence import UNCUT_ROW


def best_cut(document: dict[str, Any]) -> dict[str, Any] | None:
    """A map's first row that `surgery` can write, whether it passes or not."""
    usable = (
        row for row in document["rows"] if row["cut"] != UNCUT_ROW and row["kld"] is not None and "reason" not in row
    )
    return next(usable, None)


def show_map(document: dict[str, Any], folder: Path, model: str) -> None:
    """`model` is how the user named it, for the command to run next."""
    rows, bar, protocol = document["rows"], document["bar"], document["protocol"]
    headings = ["cut", "KLD", "95% interval", "margin top-1", "top-1", "top-8", "positions", "frees", "KV freed", "bar"]
    show_table(headings, map(_cells, rows), right=range(1, 9))
    passing = [row["cut"] for row in rows if row["passes"] and row["cut"] != UNCUT_ROW]
    cuts = sum(row["cut"] != UNCUT_ROW for row in rows)
    show(
        f"\n{len(passing)} of {cuts} cuts pass the bar: KLD <= {bar['max_kld']:g}, margin top-1 >= "
        f"{bar['min_margin_top1']:.1%}."
    )
    show(f"KV is f16, at a context of {protocol['kv_ctx']:,} with a {protocol['kv_cache']} cache. {document['limits']}")
    for row in (row for row in rows if "reason" in row):
        show(f"{row['cut']} cannot be written: {row['reason']}")
    show(f"The map is in {folder}.")
    if (best := best_cut(document)) and best["passes"]:
        show(
            "Next: "
            + shlex.join(
                ["surgery", "remove", "-m", model, "--sublayer", best["cut"], "--evidence", str(folder / "map.json")]
            )
        )


def _cells(row: dict[str, Any]) -> list[str]:
    numbers = ["-"] * 5
    if row["kld"] is not None:
        numbers = [f"{row['kld']:.4f}", f"{row['kld_low']:.4f} - {row['kld_high']:.4f}"]
        numbers += [f"{row[name]:.1%}" for name in ("margin_top1", "top1", "top8_overlap")]
    outcome = {"stopped": "fail, stopped early", "partial": "unfinished", "failed": f"fail: {row.get('failure')}"}
    return [
        *(
            row["cut"],
            *numbers,
            f"{row['positions']:,}",
            human_bytes(row["bytes_freed"]),
            human_bytes(row["kv_bytes_freed"]),
        ),
        outcome.get(row["status"], "pass" if row["passes"] else "fail"),
    ]


def show_envelope(document: dict[str, Any], path: Path) -> None:
    m = document["measurements"][0]
    held_out = "held-out" if m["held_out"] else "not held-out"
    show(
        f"{document['artifact']['path']} against {m['reference']['name']}, on {m['positions']:,} {held_out} "
        f"positions of {m['corpus']['name']}"
    )
    if m["kld"] is not None:
        lines = [
            ["KLD", f"{m['kld']:.4f} (95%: {m['kld_low']:.4f} - {m['kld_high']:.4f}); bar {m['bar']['max_kld']:g}"],
            ["  median, 99th, max", f"{m['kld_median']:.4f}, {m['kld_p99']:.3f}, {m['kld_max']:.3f}"],
            ["  by position", ", ".join(f"{part['first']}+: {part['kld']:.4f}" for part in m["kld_by_position"][-5:])],
            ["margin top-1", f"{m['margin_top1']:.2%}; bar {m['bar']['min_margin_top1']:.1%}"],
            ["top-1, top-8 overlap", f"{m['top1']:.2%}, {m['top8_overlap']:.2%}"],
        ]
        if m["perplexity"] is not None:
            lines.append(["perplexity", f"{m['perplexity']:.3f}; parent {m['parent_perplexity']:.3f}"])
            lines.append(["next-token accuracy", f"{m['accuracy']:.2%}; parent {m['parent_accuracy']:.2%}"])
        show_table(["measure", "value"], lines)
    show(f"Verdict: {document['verdict']}; the bar is {'met' if m['passes'] else 'not met'}.")
    if m["not_certified_because"]:
        show(f"Not certified, because {'; '.join(m['not_certified_because'])}.")
    show(f"{document['limits']} The envelope is {path}.")
