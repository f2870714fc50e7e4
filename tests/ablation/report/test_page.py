import csv
import re
from pathlib import Path

import pytest

from ablation.report.heat import brief, shade
from ablation.sweep import Sweep
from tests.support.reports import CHILD, CORPUS, OPTIONS, PARENT, edit, succeed
from tests.support.sweeps import ablate

MAP, SEARCH, ENVELOPE = Path("the map/map.json"), Path("the search/search.json"), Path(f"./{CHILD}.envelope.json")


def headline(path):
    return " ".join(re.search("<h1>(.*)</h1>", Path(path).read_text("utf-8"), re.DOTALL)[1].split())


@pytest.mark.parametrize(
    ("target", "page"),
    [
        ("the map", "the map/report.html"),
        (MAP, "the map/report.html"),
        ("the search", "the search/report.html"),
        *((target, f"{CHILD}.report.html") for target in (f"./{CHILD}", f"./{ENVELOPE}", ".")),
    ],
)
def test_stored_results_give_the_same_page_again(copy, target, page):
    first = Path(page).read_bytes()
    if "map" not in page:  # what gets published keeps no passage
        first, quoted = re.subn(rb'<section id="passages">.*?</section>\n', b"", first, flags=re.DOTALL)
        assert quoted
    Path(page).unlink()
    Path(PARENT).unlink()

    succeed("report", target)

    assert Path(page).read_bytes() == first


@pytest.mark.parametrize("output", [None, "index.html"])
@pytest.mark.parametrize("source", [None, "the search/report.html"])
def test_only_our_report_of_the_same_kind_is_replaced(copy, output, source):
    page, option = Path(output or "the map/report.html"), ["-o", output] if output else []
    succeed("report", MAP, *option)
    succeed("report", MAP, *option)
    page.write_bytes(theirs := Path(source).read_bytes() if source else b"<!doctype html><title>Map of Spain</title>")

    assert "will not be replaced" in ablate("report", MAP, *option).stderr
    assert page.read_bytes() == theirs


@pytest.mark.parametrize("saves", [0, 1])
def test_an_interrupted_map_leaves_a_report_that_says_so(copy, tiny, monkeypatch, saves):
    run = Sweep.run

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Sweep, "run", (lambda *arguments: run(*arguments[:3], interrupt)) if saves else interrupt)

    assert ablate("map", "-m", tiny(), *OPTIONS).exit_code == 130
    assert re.fullmatch(r"This sweep is unfinished: \d+ of 12 cuts are decided", headline("llama-map/report.html"))
    assert str(tiny().parent) not in Path("llama-map/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--max-kld", 0, "--blocks", 3], "No cut passes the bar, of 3 measured"),
        (["--reference", PARENT, "--kinds", "attn", "--blocks", 1], "1 of 1 cuts passes the bar"),
    ],
)
def test_the_headline_counts_only_cuts(copy, arguments, expected):
    succeed("map", "-m", PARENT, "-o", "other", *OPTIONS, *arguments)

    assert headline("other/report.html") == expected


def test_a_search_that_finds_nothing_still_has_a_report(copy):
    result = ablate("search", "-m", PARENT, "-o", "none.gguf", "--max-kld", 0, "--blocks", 3, *OPTIONS)

    assert result.exit_code != 0
    assert headline("none-search/report.html") == "No set of cuts passes the bar, so no model was written"


def test_a_model_equal_to_its_reference_and_one_that_overflows_are_both_drawn(copy, tiny):
    Path("nan.gguf").write_bytes(tiny().read_bytes()[:-4096] + b"\xff" * 4096)
    Path("same.gguf").write_bytes(tiny().read_bytes())

    for name, expected in (("same.gguf", "It meets the bar"), ("nan.gguf", "It does not run")):
        ablate("score", "-m", name, "--reference", tiny(), *OPTIONS)
        assert headline(f"{name}.report.html") == expected


def test_no_cell_of_the_csv_is_a_formula(copy, tiny):
    Path("=A1.gguf").write_bytes(tiny(blocks=1).read_bytes())  # its only block cannot go, which gives a row a reason

    succeed("map", "-m", "=A1.gguf", "-o", "one", *OPTIONS)

    rows = list(csv.DictReader(Path("one/map.csv").read_text("utf-8").splitlines()))
    assert any(row["reason"] for row in rows)
    assert not [cell for row in rows for cell in row.values() if cell.startswith(tuple("=+-@\t\r"))]


@pytest.mark.parametrize(
    ("damage", "arguments", "cause"),
    [
        (lambda: MAP.unlink(), ["the map"], "holds no map.json"),
        (lambda: MAP.write_text("{"), ["the map"], "not valid JSON"),
        (lambda: edit(MAP, lambda d: d["rows"][0].update(kld="<b>")), ["the map"], "rows[0].kld"),
        (lambda: edit(MAP, lambda d: d["rows"][0].update(cut='"><b>')), ["the map"], "rows[0].cut"),
        (lambda: edit(MAP, lambda d: d.update(schema_version="gguf-surgery.map.v2")), ["the map"], "this release"),
        (lambda: edit(SEARCH, lambda d: d["held_out"].pop("kld")), ["the search"], "damaged"),
        (lambda: edit(ENVELOPE, lambda d: d.pop("measurements")), ["."], "another program"),
        (lambda: edit(ENVELOPE, lambda d: d["artifact"].update(sha256="0" * 64)), [f"./{CHILD}"], "another file"),
        (lambda: Path("b.envelope.json").touch(), ["."], "2 envelopes"),
        (lambda: None, [PARENT], "has no envelope"),
        (lambda: None, ["missing"], "does not exist"),
        (lambda: None, ["the map", "-o", CORPUS], "ends in .html"),
    ],
)
def test_bad_input_is_named_and_nothing_changes(copy, damage, arguments, cause):
    damage()
    before = {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}

    result = ablate("report", *arguments)

    assert result.exit_code == 1
    assert cause in result.stderr
    assert {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()} == before


def test_a_heat_cell_holds_four_characters():
    values = [0, 0.0223, 0.0996, 0.42, 0.996, 12.04, 123.0]

    assert [*map(brief, values)] == [".000", ".022", ".10", ".42", "1.0", "12.0", "123"]


@pytest.mark.parametrize("bar", [0, 0.05])
def test_a_heat_cell_is_blue_up_to_the_bar_and_red_just_past_it(bar):
    for kld, blue in ((0, True), (bar, True), (bar + 1e-9, False), (1e9, False)):
        red_level, _, blue_level = bytes.fromhex(re.search("#(.{6})", shade(kld, bar))[1])
        assert (blue_level > red_level) == blue


def test_a_single_cut_that_the_search_set_aside_is_not_said_to_fail(copy):
    edit(SEARCH, lambda document: document["rows"][0].update(status="stopped", passes=False))

    succeed("report", SEARCH)

    singles = Path("the search/report.html").read_text("utf-8").partition('id="rows"')[2]
    assert re.search(r'<td class="words">(.*?)</td>', singles)[1] == "stopped early"


@pytest.mark.parametrize(("accuracy", "p_value", "warned"), [(0, 0.01, True), (0, 0.2, False), (1, 0.01, False)])
def test_lost_recall_is_part_of_the_answer_on_every_page(copy, accuracy, p_value, warned):
    def lose(measurement):
        for part in measurement["recall"]["by_distance"]:
            part.update(accuracy=accuracy, parent_accuracy=0.5, p_value=p_value)

    edit(SEARCH, lambda document: lose(document["held_out"]))
    edit(ENVELOPE, lambda document: [*map(lose, document["measurements"])])
    for command in (("report", SEARCH), ("report", f"./{CHILD}"), ("card", f"./{CHILD}")):
        succeed(*command)

    for page, end in (("the search/report.html", "<h2>"), (f"{CHILD}.report.html", "<h2>"), ("README.md", "\n## ")):
        assert ("recalls less than its parent" in Path(page).read_text("utf-8").partition(end)[0]) == warned
