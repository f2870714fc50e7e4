"""The charts, as SVG. Each is one panel about as wide as a phone, so that a page can lay them out at any width.

Only numbers and our own words are drawn here; names and corpus text are left to the templates, which escape them.
"""

import io
import re
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, cast

import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import Bbox

from ablation.documents.records import ComparedRow, ExpertsDocument, Point, SearchDocument
from ablation.report.fit import Line
from surgery.anatomy.cuts import parse_cuts
from surgery.provenance.results import Metrics, PositionRange, RecallAtDistance, Row

BLUE, RED, GREY, INK = "#1766ab", "#c2452d", "#858c96", "#1c2330"
SMALLEST_KLD = 1e-6  # a logarithmic axis has no place for 0
OBJECTIVES = {"kv": "KV cache", "bytes": "weights", "flops": "FLOPs"}
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "gguf-surgery",  # the same results give the same page
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e6e9ee",
    "lines.markersize": 4.5,
    "legend.frameon": False,
}


def _panel(draw: Callable[..., None]) -> Callable[..., Markup]:
    """Turn a function that draws on its first argument into one that returns an <svg> element."""

    @wraps(draw)
    def as_svg(*arguments: Any) -> Markup:
        with matplotlib.style.context(["default", _STYLE]):  # whatever a notebook or a matplotlibrc has set
            figure, text = Figure(figsize=(3.7, 2.6)), io.StringIO()
            draw(figure.add_axes((0.18, 0.17, 0.8, 0.8)), *arguments)
            figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        element = text.getvalue()[text.getvalue().index("<svg") :]
        return Markup(re.sub(r'<g id="[^"]*"', "<g", element))  # group ids would repeat from panel to panel

    return as_svg


def _on_axis(kld: float | None) -> float:
    return max(kld or 0, SMALLEST_KLD)


def _kld_axis(axes: Axes, values: Sequence[float], max_kld: float | None) -> None:
    """A logarithmic axis that holds the values and any bar."""
    shown = [_on_axis(value) for value in (*values, max_kld) if value is not None]
    low, high = min(shown) / 1.6, max(shown) * 1.6
    axes.set(yscale="log", ylim=(low, high), ylabel="KLD, nats")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,), numticks=12))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}" if value > 9e-4 else f"{value:.0e}"))
    axes.yaxis.set_minor_locator(NullLocator())
    if max_kld is not None:
        axes.axhline(shown[-1], color=INK, linewidth=0.9, linestyle="--")


def _estimates(
    axes: Axes, places: Sequence[float], rows: Sequence[Metrics], colour: str, shape: str = "o", **marker: Any
) -> None:
    low, kld, high = ([_on_axis(row[key]) for row in rows] for key in ("kld_low", "kld", "kld_high"))
    axes.vlines(places, low, high, color=colour, linewidth=1)
    axes.plot(places, kld, shape, color=colour, **marker)


def _extent(rows: Sequence[Metrics]) -> list[float]:
    """What an axis must hold. An interval from two windows may span many decades, and is cut short."""
    return [
        value
        for row in rows
        if row["kld"] is not None
        for value in (max(row["kld_low"] or 0, row["kld"] / 2), min(row["kld_high"] or 0, row["kld"] * 2))
    ]


@_panel
def depth(axes: Axes, kind: str, rows: Sequence[Row], blocks: int, max_kld: float) -> None:
    """KLD by block for one kind of cut, on an axis that fits all the rows so that panels can be compared."""
    _kld_axis(axes, _extent(rows), max_kld)
    axes.set(xlim=(-0.5 - blocks / 50, blocks * 1.02 - 0.5), xlabel="block")
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=(1, 2, 5, 10), min_n_ticks=1))
    mine = [row for row in rows if row["cut"].startswith(f"{kind}:")]
    for status, passes, colour, face in (
        ("complete", True, BLUE, BLUE),
        ("complete", False, RED, RED),
        ("stopped", False, RED, "white"),
        ("partial", False, GREY, "white"),
    ):
        if alike := [row for row in mine if (row["status"], row["passes"]) == (status, passes)]:
            places = [parse_cuts(row["cut"])[0].block for row in alike]
            _estimates(axes, places, alike, colour, markerfacecolor=face)


@_panel
def by_position(axes: Axes, ranges: Sequence[PositionRange], max_kld: float) -> None:
    klds = [_on_axis(part["kld"]) for part in ranges]
    _kld_axis(axes, klds, max_kld)
    axes.plot(klds, color=BLUE, marker="o")
    _label_steps(axes, [part["first"] for part in ranges], "position in the window, from")


def _label_steps(axes: Axes, steps: Sequence[int], label: str) -> None:
    """For values drawn at 0, 1, 2, ... that stand for `steps`."""
    places = range(0, len(steps), 1 + len(steps) // 10)
    axes.set_xticks(places, [str(steps[place]) for place in places])
    axes.set_xlabel(label)


@_panel
def recall(axes: Axes, by_distance: Sequence[RecallAtDistance]) -> None:
    parent, child = ([100 * part[key] for part in by_distance] for key in ("parent_accuracy", "accuracy"))
    axes.plot(parent, "o-", color="#c3c8d0", linewidth=5, markersize=9, label="parent")  # shows where they coincide
    axes.plot(child, "o-", color=BLUE, label="cut model")
    axes.set(ylim=(-4, 104), ylabel="facts recalled, %")
    _label_steps(axes, [part["distance"] for part in by_distance], "distance, tokens")
    axes.legend()


@_panel
def frontier(axes: Axes, search: SearchDocument) -> None:
    """Saving against KLD, with a ring round the choice. A hollow point misses the bar."""
    points, total = [point for point in search["frontier"] if point["kld"] is not None], search["objective"]["total"]

    def shares(points: Sequence[Point]) -> list[float]:
        return [100 * point["saving"] / max(total, 1) for point in points]

    _kld_axis(axes, _extent(points), search["bar"]["max_kld"])
    for repair, label, colour in (("none", "without repair", GREY), ("linear", "with repair", BLUE)):
        if line := [point for point in points if point["repair"] == repair]:
            axes.plot(shares(line), [_on_axis(point["kld"]) for point in line], color=colour, label=label)
            for passes, face in ((True, colour), (False, "white")):
                alike = [point for point in line if point["passes"] == passes]
                _estimates(axes, shares(alike), alike, colour, markerfacecolor=face)
    if choice := search["choice"]:
        _estimates(axes, shares([choice]), [choice], INK, markerfacecolor="none", markersize=11, label="chosen")
    axes.set_xlim(0, 1.08 * max(shares(points), default=0) or 1)
    axes.set_xlabel(f"{OBJECTIVES[search['objective']['maximize']]} freed, %")
    axes.legend()


@_panel
def size_against_kld(axes: Axes, rows: Sequence[ComparedRow], counts_cache: bool, max_kld: float) -> None:
    """Each point has its row's number. The reference, whose KLD of 0 has no place on the axis, is an upright line."""
    cast(Figure, axes.figure).set_size_inches(4.6, 3.5)
    axes.set_position((0.15, 0.13, 0.83, 0.79))
    unit, scale = ("GiB", 2**30) if max(row["size"] for row in rows) >= 2**31 else ("MiB", 2**20)
    numbered = [(number, row) for number, row in enumerate(rows, 1) if row["kld"] is not None]
    points = [(number, row) for number, row in numbered if row["kld"] or not row["is_reference"]]
    _kld_axis(axes, _extent([row for _, row in points]), max_kld)
    line = [row for _, row in points if row["on_frontier"]]
    axes.plot([row["size"] / scale for row in line], [_on_axis(row["kld"]) for row in line], color=BLUE, linewidth=1.2)
    for kv_type, marker in (("f16", "o"), ("q8_0", "s"), ("q4_0", "^")):
        alike = [row for _, row in points if row["kv_type"] == kv_type]
        for on_frontier, colour, face in ((False, GREY, "white"), (True, BLUE, BLUE)):
            if some := [row for row in alike if row["on_frontier"] == on_frontier]:
                _estimates(axes, [row["size"] / scale for row in some], some, colour, marker, markerfacecolor=face)
        if alike and any(row["kv_type"] != "f16" for row in rows):
            axes.plot([], [], marker, color=INK, label=f"{kv_type} cache")
    for number, row in numbered:
        if (number, row) not in points:
            axes.axvline(row["size"] / scale, color=GREY, linewidth=0.9, linestyle=":")
    axes.margins(x=0.07)
    low, high = axes.get_xlim()
    taken: list[Bbox] = []
    for number, row in numbered:
        height = _on_axis(row["kld"]) if (number, row) in points else axes.get_ylim()[0] * 1.1
        _number_point(axes, number, (row["size"] / scale, height), BLUE if row["on_frontier"] else INK, taken)
    axes.set(xlim=(low, high), xlabel=f"{'file and KV cache' if counts_cache else 'file'}, {unit}")
    if axes.get_legend_handles_labels()[0]:  # outside the axes, where its marks cannot pass for rows
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 0.99), ncols=3, handletextpad=0, columnspacing=1)


def _number_point(
    axes: Axes, number: int | str, place: tuple[float, float], colour: str, taken: list[Bbox], below: bool = False
) -> None:
    """At the first corner where no other number stands: above and to the right, or with `below` the opposite one."""
    width, (x, y) = 5.0 * len(str(number)), axes.transData.transform(place) * 72 / axes.figure.dpi
    corners = [(4.0, 2.0), (-4 - width, -8.0), (4.0, -8.0), (-4 - width, 2.0), (4.0, 11.0), (-4 - width, -17.0)]
    corners = [corners[1], *corners] if below else corners
    boxes = {corner: Bbox.from_bounds(x + corner[0], y + corner[1], width, 7) for corner in corners}
    corner = min(corners, key=lambda corner: sum(map(boxes[corner].overlaps, taken)))
    taken.append(boxes[corner])
    axes.annotate(str(number), place, corner, textcoords="offset points", color=colour, fontsize=8)


@_panel
def fits_and_presets(axes: Axes, lines: Sequence[Line], max_kld: float) -> None:
    """Fitted files by their numbers, presets by their names and rivals by their letters. Every line has a KLD."""
    cast(Figure, axes.figure).set_size_inches(5.2, 3.5)
    axes.set_position((0.13, 0.13, 0.84, 0.79))
    _draw_fits(axes, lines, [str(line.rung.number) if line.rung else line.label for line in lines], max_kld)


def fits_as_png(lines: Sequence[Line]) -> bytes:
    """The same for a card, whose readers have no bar and know each file by its label."""
    with matplotlib.style.context(["default", _STYLE]):
        figure, image = Figure(figsize=(7.6, 4.4)), io.BytesIO()
        axes = figure.add_axes((0.1, 0.11, 0.88, 0.81))
        _draw_fits(axes, lines, [line.label for line in lines], None)
        axes.set_ylabel("mean KLD from the original (lower is closer)")
        figure.savefig(image, format="png", dpi=160, metadata={"Software": None})
    return image.getvalue()


def _draw_fits(axes: Axes, lines: Sequence[Line], marks: Sequence[str], max_kld: float | None) -> None:
    unit, scale = ("GiB", 2**30) if lines[-1].bytes >= 2**31 else ("MiB", 2**20)
    points = [(line, line.bytes / scale, line.metrics) for line in lines if line.metrics]
    _kld_axis(axes, _extent([metrics for *_, metrics in points]), max_kld)
    for kind, colour, face, shape, width in (
        ("preset", GREY, "white", "o", 0.6),
        ("other file", RED, RED, "D", 0),
        ("fitted", BLUE, BLUE, "o", 1.2),
    ):
        if alike := [(size, metrics) for line, size, metrics in points if line.kind == kind]:
            sizes, rows = zip(*alike, strict=True)
            axes.plot(sizes, [_on_axis(row["kld"]) for row in rows], color=colour, linewidth=width)
            _estimates(axes, sizes, rows, colour, shape, markerfacecolor=face, label=kind)
    least, most = points[0][1], points[-1][1]
    margin = max(0.08 * (most - least), 0.05 * most)  # files of nearly one size must look it
    axes.set(xlim=(least - margin, most + 2 * margin), xlabel=f"file, {unit}")
    taken: list[Bbox] = []
    for (line, size, metrics), mark in zip(points, marks, strict=True):
        name = re.sub(r"[^A-Z0-9_]", "", line.letter or mark)[:12]
        colour = BLUE if line.rung else RED if line.letter else INK
        _number_point(axes, name, (size, _on_axis(metrics["kld"])), colour, taken, bool(line.rung))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 0.99), ncols=3, handletextpad=0)


@_panel
def ladder(axes: Axes, experts: ExpertsDocument) -> None:
    """KLD against the file's size, with each point's count of experts. A hollow point misses the bar."""
    rows, whole = [row for row in experts["rows"] if row["kld"] is not None], experts["model"]["bytes"]
    unit, name = (1 << 30, "GiB") if whole >= 4 << 30 else (1 << 20, "MiB")
    _kld_axis(axes, _extent(rows), experts["bar"]["max_kld"])
    sizes, klds = [(whole - row["bytes_freed"]) / unit for row in rows], [_on_axis(row["kld"]) for row in rows]
    axes.plot(sizes, klds, color=GREY, linewidth=1)
    for row, size, kld in zip(rows, sizes, klds, strict=True):
        _estimates(axes, [size], [row], BLUE, markerfacecolor=BLUE if row["passes"] else "white")
        axes.annotate(str(row["kept"]), (size, kld), (4, 3), textcoords="offset points")
    axes.set(xlim=(None, whole / unit), xlabel=f"size, {name}")
