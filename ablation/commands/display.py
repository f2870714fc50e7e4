"""Maps, envelopes and searches at the terminal."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from ablation.documents.records import FrontierPoint, MapDocument, ObjectiveRecord, Point, SearchDocument
from ablation.probes.recall import recall_warning
from ablation.report.stored import suggestion
from ablation.report.templating import with_cache, with_mixer
from ablation.sweep.store import rounds_as_llama_cpp
from surgery.provenance.envelope import EnvelopeDocument, sidecar_path
from surgery.provenance.evidence import UNCUT_ROW
from surgery.provenance.results import Measurement, Metrics, PairedAccuracy, Row, SourceKld
from surgery.support.console import human_bytes, show, show_command, show_table

_FREED = {"kv": "KV freed", "bytes": "bytes freed", "flops": "FLOPs freed"}
_WAYS: tuple[tuple[Literal["exact", "llama_cpp"], str], ...] = (
    ("exact", "in exact arithmetic"),
    ("llama_cpp", "as llama.cpp rounds"),
)


def show_map(document: MapDocument, folder: Path, model: str) -> None:
    """`model` is how the user named it, for the command to run next."""
    rows, bar, protocol = document["rows"], document["bar"], document["protocol"]
    headings = ["cut", "KLD", "95% interval", "margin top-1", "top-1", "top-8", "positions", "frees", "KV freed", "bar"]
    lines = list(map(_cells, rows))
    if is_hybrid := "mixers" in document["model"]:
        headings[-1:-1] = ["state freed"]
        for line, row in zip(lines, rows, strict=True):
            line[0] = with_mixer(row["cut"], document["model"])
            line[-1:-1] = [human_bytes(row.get("state_bytes_freed", 0))]
    show_table(headings, lines, right=range(1, 9 + is_hybrid))
    show_by_source("cut", [row["cut"] for row in rows], rows)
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
    if cut := (step := suggestion(document))["cut"]:
        words = ["surgery", "remove", "-m", model, "--sublayer", cut, "--form", step["form"]]
        show(step["note"])
        show_command([*words, "--evidence", folder / "map.json"], "Next: ")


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


def _cells(row: Row) -> list[str]:
    sizes = human_bytes(row["bytes_freed"]), human_bytes(row["kv_bytes_freed"])
    return [row["cut"], *metric_cells(row), f"{row['positions']:,}", *sizes, outcome(row)]


def metric_cells(row: Metrics) -> list[str]:
    """KLD, its interval, margin top-1, top-1 and top-8 overlap."""
    if row["kld"] is None:
        return ["-"] * 5
    rates = (f"{rate:.1%}" for rate in (row["margin_top1"], row["top1"], row["top8_overlap"]))
    return [f"{row['kld']:.4f}", f"{row['kld_low']:.4f} - {row['kld_high']:.4f}", *rates]


def outcome(row: Metrics) -> str:
    words = {"stopped": "fail, stopped early", "partial": "unfinished", "failed": f"fail: {row.get('failure')}"}
    return words.get(row["status"], "pass" if row["passes"] else "fail") + ", screened" * ("screened" in row)


def show_envelope(document: EnvelopeDocument, path: Path) -> None:
    _show_measurement(document["artifact"]["path"], document["measurements"][0])
    show(f"{document['limits']} The envelope is {path}.")


def _show_measurement(name: str, m: Measurement) -> None:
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


def show_search(document: SearchDocument, folder: Path, out: Path) -> None:
    choice, protocol, objective = document["choice"], document["protocol"], document["objective"]

    def cells(point: FrontierPoint) -> list[str]:
        chosen = point["repair"] == objective["repair"] and choice and choice.items() <= point.items()
        return [
            point["repair"],
            _saving(point, objective),
            f"{point['kld']:.4f}",
            f"{point['kld_low']:.4f} - {point['kld_high']:.4f}",
            f"{point['margin_top1']:.1%}",
            outcome(point) + ", chosen" * bool(chosen),
            _set_name(point),
        ]

    show(f"The frontier, from {document['sets_measured']:,} sets on {protocol['positions']:,} selection positions:")
    headings = ["repair", _FREED[objective["maximize"]], "KLD", "95% interval", "margin top-1", "bar", "cuts"]
    show_table(headings, map(cells, document["frontier"]), right=range(1, 5))
    show(
        "* is repaired. "
        * (objective["repair"] != "none")
        + f"Savings are net, in the {objective['form']} form. KV is f16, at a context of {protocol['kv_ctx']:,} with "
        f"a {protocol['kv_cache']} cache. The search is in {folder}."
    )
    if rounds_as_llama_cpp(document["runtime"]["kernel_set"]):
        show("Activations are rounded as llama.cpp rounds them, and a set passes only if its intervals clear the bar.")
    if not choice or not document["held_out"]:
        show_by_source("cuts", list(map(_set_name, document["frontier"])), document["frontier"])
        return
    show(
        f"\nWrote {out} without {_set_name(choice)}. It frees {human_bytes(choice['kv_bytes_freed'])} of KV cache "
        f"and {human_bytes(choice['bytes_freed'])} of weights."
    )
    if "state_bytes_freed" in choice:
        kinds = ", ".join(with_mixer(cut, document["model"]) for cut in choice["cuts"])
        show(f"It also frees {human_bytes(choice['state_bytes_freed'])} of recurrent state. The cuts are {kinds}.")
    _show_measurement(out.name, document["held_out"])
    if choice["passes"] and not document["held_out"]["passes"]:
        show(
            "It passed on the selection text, but misses the bar on the held-out text, which is the figure to trust. "
            "Search again with more --positions or a lower --max-kld."
        )
    show(f"{document['limits']} The envelope is {sidecar_path(out)}.")


def _set_name(point: Point) -> str:
    repaired = {f"attn:{block}" for block in point["repaired"]}
    return ",".join(cut + "*" * (cut in repaired) for cut in point["cuts"])


def _saving(point: Point, objective: ObjectiveRecord) -> str:
    amount = f"{point['saving'] / 1e6:,.1f} M" if objective["maximize"] == "flops" else human_bytes(point["saving"])
    return f"{amount} ({point['saving'] / objective['total']:.1%})"
