"""Rows that are going to fail take the fast path, and nothing that passes is any different for it."""

import json
from dataclasses import replace

import pytest

import surgery
from ablation.search import frontier
from ablation.settings import Bar
from ablation.sweep import lockstep, runner
from ablation.sweep.metrics import Tally
from ablation.sweep.racing import Race
from engine.cpu import backend
from surgery.support.atomic import write_json
from tests.support.sweeps import ablate, corpus_file, graded_model, run_map


@pytest.fixture(scope="module", autouse=True)
def fast_on_any_processor():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "INTEGERS_ARE_FASTER", True)
        yield


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("screening")
    model, corpus = graded_model(folder / "graded.gguf", tensor_type="Q8_0"), corpus_file(folder / "text.txt")
    return ["-m", model, "--corpus", corpus, "--ctx", 48, "--positions", 576, "--device", "cpu", "--blocks", "0-2"]


@pytest.fixture(scope="module")
def screened(options, tmp_path_factory):
    return run_map(*options, "--out", tmp_path_factory.mktemp("screened"))


def by_cut(document):
    return {row["cut"]: row for row in document["rows"]}


def spoil_the_screen(monkeypatch, spoil):
    real = lockstep.tally
    monkeypatch.setattr(lockstep, "tally", lambda values, fast: real(spoil(values) if fast else values, fast))


def test_only_stopped_rows_are_screened(options, screened, tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "INTEGERS_ARE_FASTER", False)
    rows, exact = by_cut(screened), by_cut(run_map(*options, "--out", tmp_path))

    assert not any("screened" in row for row in exact.values())
    assert rows["attn:1"]["passes"] and rows["mlp:0"]["screened"]
    assert not any("fast path" in warning for warning in screened["warnings"])
    for cut, row in rows.items():
        if "screened" not in row:
            assert row == exact[cut]
        else:
            assert row["status"] == exact[cut]["status"] == "stopped"
            assert row["positions"] == exact[cut]["positions"]
            assert 0 < abs(row["kld"] / exact[cut]["kld"] - 1) < 1e-3


def test_an_interruption_at_any_job_changes_nothing(options, screened, tmp_path, monkeypatch):
    real, statuses = runner.run_job, set()

    def one_job_a_run(*arguments):
        monkeypatch.setattr(runner, "run_job", interrupt)
        return real(*arguments)

    def interrupt(*_):
        raise KeyboardInterrupt

    while 0 not in statuses:
        monkeypatch.setattr(runner, "run_job", one_job_a_run)
        statuses.add(ablate("map", *options, "--out", tmp_path).exit_code)

    assert statuses == {0, 130}
    assert run_map(*options, "--out", tmp_path) == screened


def test_certain_failure_is_shown_exactly(options, tmp_path):
    assert "stopped early, screened" in ablate("map", *options, "--out", tmp_path).stdout

    rows = run_map(*options, "--out", tmp_path, "--error-rate", 0)["rows"]

    assert "stopped" in {row["status"] for row in rows} and not any("screened" in row for row in rows)


def test_a_failure_on_the_fast_path_is_tried_exactly(options, screened, tmp_path, monkeypatch):
    spoil_the_screen(monkeypatch, lambda values: values | {"kld": values["kld"] * float("nan")})

    rows = by_cut(run_map(*options, "--out", tmp_path))

    assert {cut: row["status"] for cut, row in rows.items()} == {r["cut"]: r["status"] for r in screened["rows"]}
    assert rows["attn:1"] == by_cut(screened)["attn:1"]


def test_a_fast_path_that_errs_too_much_is_reported(options, tmp_path, monkeypatch):
    spoil_the_screen(monkeypatch, lambda values: values | {"kld": values["kld"] * 1.05 + 1e-3})

    assert "fast path overstates KLD" in ablate("map", *options, "--out", tmp_path).stderr


def test_the_race_allows_for_the_fast_paths_error():
    """Every window a little over the bar: exactly, that uses up the allowance at the last."""
    race, window = Race(Bar(), 8, 800, 0.05), Tally({"positions": 100, "kld": 5.03, "margin_top1": 100}, None)

    assert race.has_failed([window] * 8)
    assert not race.has_failed([replace(window, screened=True)] * 8)


def test_a_screened_row_is_still_called_so_as_evidence(options, screened, tmp_path):
    write_json(tmp_path / "map.json", screened)

    surgery.remove(options[1], "mlp:0", tmp_path / "child.gguf", evidence=tmp_path / "map.json")

    assert '"screened": true' in (tmp_path / "SURGERY.json").read_text("utf-8")


def test_a_search_screens_its_glances_and_chooses_the_same(options, tmp_path, monkeypatch):
    monkeypatch.setattr(frontier, "_FIRST_LOOK", 48)

    def search(name):
        limits = "--positions", 768, "--shortlist", 1, "--recall-ctx", 0
        result = ablate("search", *options[:6], *options[8:], *limits, "-o", tmp_path / f"{name}.gguf", "--json")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    fast = search("fast")
    monkeypatch.setattr(backend, "INTEGERS_ARE_FASTER", False)

    assert fast["choice"] == search("exact")["choice"] and "screened" not in fast["choice"]
    assert any("screened" in row for row in fast["rows"])
