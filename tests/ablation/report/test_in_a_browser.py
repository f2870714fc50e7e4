import json
import shlex
import shutil
import subprocess
import sys

import pytest

from ablation.report.page import write_report
from tests.support.reports import CHILD, CORPUS, OPTIONS, PARENT, PAYLOAD, TASK, edit, succeed
from tests.support.shell import words_in_a_shell

PAGES = {"map": "the map/report.html", "search": "the search/report.html", "score": f"{CHILD}.report.html"}


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Opens a file with the network off, and fails if the page asks for anything else or reports an error."""
    context, trouble = browser.new_context(offline=True), []

    def page_of(path, width=1200):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("request", lambda request: request.is_navigation_request() or trouble.append(request.url))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.goto(path.as_uri())
        return page

    yield page_of
    context.close()
    assert not trouble


def stored(path):
    return json.loads(path.read_bytes())


def column(page, number):
    return page.locator(f"#rows tbody td:nth-child({number})").all_inner_texts()


@pytest.mark.parametrize("kind", PAGES)
def test_a_page_fits_a_phone_and_keeps_names_and_text_as_text(results, visit, kind):
    page = visit(results / PAGES[kind], width=360)

    text = page.locator("main").text_content()
    assert CORPUS in text
    assert PARENT.replace("\x1b", r"\x1b") in text
    assert PAYLOAD.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e") in page.locator("#passages").text_content()
    assert "not a capability benchmark" in text
    assert str(results) not in page.content()
    assert (page.locator("#x").count(), page.locator("script").count()) == (0, 1)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert all(chart.bounding_box()["width"] > 300 for chart in page.locator("svg").all())


def test_a_comparison_fits_a_phone_and_numbers_each_row_in_its_plot(copy, visit):
    succeed("compare", ".", "--reference", PARENT, *OPTIONS, "--positions", 128, "-o", "compared")
    page = visit(copy / "compared" / "report.html", width=360)

    assert column(page, 4) == [f"{row['kld']:.4f}" for row in stored(copy / "compared" / "compare.json")["rows"]]
    assert {"1", "2"} <= set(page.locator("#plot svg text").all_text_contents())
    assert CHILD in page.locator("#plot li").all_inner_texts()
    assert (page.locator("#x").count(), page.evaluate("document.documentElement.scrollWidth")) == (0, 360)


def test_a_map_leads_with_what_passes_and_a_command_that_works(copy, visit):
    rows = stored(copy / "the map" / "map.json")["rows"]
    passing = [row["cut"] for row in rows if row["passes"]]
    page = visit(copy / PAGES["map"])

    assert passing
    assert page.locator("h1").inner_text().startswith(f"{len(passing)} of 12 cuts pass")
    assert page.locator("#answer .tile b").all_inner_texts() == passing
    assert {cell.get_attribute("href")[1:] for cell in page.locator(".cell.passes").all()} == set(passing)
    assert (page.locator("a.cell").count(), page.locator("#depth svg").count()) == (12, 3)
    assert ["stopped early" in text for text in column(page, 2)] == [row["status"] == "stopped" for row in rows]
    assert any("stopped early" in text for text in column(page, 2))

    surgery = f"surgery() {{ {shlex.quote(sys.executable)} -c 'from surgery.cli import main; main()' \"$@\"; }}"
    subprocess.run(f"{surgery}; {page.locator('#next').inner_text()}", shell=True, check=True)
    assert stored(copy / "SURGERY.json")["surgeries"][-1]["evidence"]["rows"] == rows[:1]
    assert not (copy / "x").exists()


def test_a_command_is_copied_with_the_spaces_that_a_name_has(copy, visit):
    name = "a\xa0b\u202fc\u3000d.gguf"
    page = visit(write_report("the map", model=name).absolute())

    page.locator("#next").click(click_count=3)
    page.keyboard.press("ControlOrMeta+c")
    page.evaluate("document.body.append(document.createElement('textarea'))")
    page.locator("textarea").press("ControlOrMeta+v")

    assert name in words_in_a_shell(page.locator("textarea").input_value())


def test_the_table_sorts_by_value_and_keeps_what_is_missing_last(copy, visit):
    def vary(document):
        document["rows"][0] |= {"status": "failed", "failure": "its logits are not finite", "passes": False}
        document["rows"][0] |= dict.fromkeys(("kld", "kld_low", "kld_high", "margin_top1", "top1", "top8_overlap"))
        for row, kld, size in zip(document["rows"][1:], (10.0, 9.0, 1e-7), (1 << 20, 900 << 10, 5), strict=False):
            row |= {"kld": kld, "bytes_freed": size}

    edit(copy / "the map" / "map.json", vary)
    failed, *rows = stored(copy / "the map" / "map.json")["rows"]
    succeed("report", "the map")
    page = visit(copy / PAGES["map"])
    rising = [row["cut"] for row in sorted(rows, key=lambda row: row["kld"])]

    for expected in (rising, rising[::-1]):
        page.get_by_role("button", name="KLD", exact=True).click()
        assert column(page, 1) == [*expected, failed["cut"]]
    page.get_by_role("button", name="Frees").press("Enter")
    assert [column(page, 9)[index] for index in (0, -2, -1)] == ["5 B", "900.0 KiB", "1.0 MiB"]


def test_a_search_shows_its_choice_both_frontiers_and_the_held_out_score(results, visit):
    search = stored(results / "the search" / "search.json")
    page = visit(results / PAGES["search"])

    answer = page.locator("#answer").inner_text()
    assert all(part in answer for part in (*search["choice"]["cuts"], f"{search['held_out']['kld']:.4f}"))
    assert {"with repair", "without repair", "chosen"} <= set(page.locator("#frontier svg text").all_text_contents())
    assert page.locator("#frontier tbody tr").count() == len(search["frontier"])
    assert page.locator("#frontier tr.chosen").count()


def test_a_score_shows_its_verdict_positions_and_recall(results, visit):
    latest, _ = stored(results / f"{CHILD}.envelope.json")["measurements"]
    page = visit(results / PAGES["score"])

    answer = page.locator("#answer").inner_text()
    assert all(part in answer for part in (f"{latest['kld']:.4f}", "experimental", *latest["not_certified_because"]))
    assert page.locator("#position svg").count() == page.locator("#recall svg").count() == 1
    assert page.locator("#recall tbody tr").count() == len(latest["recall"]["by_distance"])
    assert f"2 questions of {TASK}" in page.locator("#task").inner_text()
    assert page.locator("#rows tbody tr").count() == 2


def test_a_fit_shows_each_file_beside_the_presets_with_its_types_and_levers(fitted, visit):
    succeed("report", "the fit")
    document, page = stored(fitted / "the fit/fit.json"), visit(fitted / "the fit/report.html", width=360)

    assert (page.locator("#x").count(), page.evaluate("document.documentElement.scrollWidth")) == (0, 360)
    assert {"1", "2", "Q4_0", "Q8_0"} <= set(page.locator("#plot svg text").all_text_contents())
    assert "30% lower than Q4_0's" in page.locator("#answer").inner_text()
    for number, file in enumerate(document["files"], 1):
        section = page.locator(f"#file-{number}")
        in_blocks = sorted((t for t in file["tensors"] if t["block"] is not None), key=lambda t: t["name"][6:])
        cells = section.locator(".types td[title]").all_inner_texts()
        assert [cell.replace("\n", "_") for cell in cells] == [tensor["type"] for tensor in in_blocks]
        assert f"{file['held_out']['kld']:.4f}" in column(page, 4)
        assert words_in_a_shell(section.locator("pre").inner_text()) == file["command"]
        assert "does not pay" in section.locator(".levers").inner_text()
