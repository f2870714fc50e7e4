"""A command replaces only what the same job wrote, and what travels with a model tells nothing of the user's text."""

import json
import re
import shutil
from pathlib import Path

import pytest

import surgery
from ablation.search.run import split_for_search
from ablation.study import Settings, Study
from ablation.sweep import Sweep
from surgery.provenance.replay import read_matrices, replay
from tests.support.reports import succeed
from tests.support.sweeps import ablate, corpus_file, damped_model
from tests.support.tiny import tiny_model

TEXT = ("--corpus", "text.txt", "--ctx", 32, "--positions", 128, "--device", "cpu", "--max-kld", 9)
TEXT += ("--min-margin-top1", 0)
SEARCH = ("search", "-m", "a.gguf", "--folder", "out", "--recall-ctx", 0, *TEXT)
REPAIRING = (*SEARCH, "--repair", "linear")
COMMANDS = {
    "map": ("map", "-m", "a.gguf", "-o", "out", "--blocks", 1, "--kinds", "attn", *TEXT),
    "compare": ("compare", "b.gguf", "--reference", "a.gguf", "-o", "out", *TEXT),
    "experts": ("experts", "-m", "mixture.gguf", "-o", "out", "--keep", 3, *TEXT),
    "search": (*SEARCH, "-o", "c.gguf", "--blocks", 1),
    "score": ("score", "-m", "b.gguf", "--reference", "a.gguf", "--recall-ctx", 0, *TEXT),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    corpus_file(folder / "text.txt", 2000)
    for seed, name in enumerate("ab"):
        damped_model(folder / f"{name}.gguf", blocks=3, seed=seed)
    tiny_model(folder / "mixture.gguf", "granitemoe", blocks=2)
    (folder / "out").mkdir()
    return folder


@pytest.fixture(autouse=True)
def here(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "here"))


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refused_untouched(monkeypatch, *arguments):
    before = everything()
    monkeypatch.setattr(Sweep, "run", lambda *_: pytest.fail("the refusal came after work"))
    result = ablate(*arguments)
    assert (result.exit_code, everything()) == (1, before)
    return result.stderr


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *((command, "out/report.html") for command in ("map", "compare", "experts", "search")),
        *((command, f"out/{command}.json") for command in ("map", "compare", "experts", "search")),
        *((command, f"out/{command}.csv") for command in ("map", "compare")),
        ("compare", "out/left-out.fingerprints"),
        ("search", "out/c-matrices.npz"),
        ("score", "b.gguf.report.html"),
    ],
)
def test_a_users_file_with_the_name_of_a_result_is_refused_first(monkeypatch, command, name):
    Path(name).write_text('{"my": "notes"}')

    assert f"{Path(name)} is" in refused_untouched(monkeypatch, *COMMANDS[command])


@pytest.mark.parametrize("command", ["map", "compare", "experts", "search"])
def test_results_are_their_own_jobs_even_once_the_store_is_deleted(monkeypatch, command):
    succeed(*COMMANDS[command])
    succeed(*COMMANDS[command])
    Path("out/sweep.sqlite").unlink()
    corpus_file(Path("text.txt"), 1900)

    assert "different corpus" in refused_untouched(monkeypatch, *COMMANDS[command])


def test_one_commands_report_is_not_replaced_by_anothers(monkeypatch):
    succeed(*COMMANDS["map"])

    assert "not a report of `ablate search`" in refused_untouched(monkeypatch, *COMMANDS["search"])


def test_a_later_search_in_the_folder_keeps_what_the_earlier_model_needs():
    first = json.loads(succeed(*REPAIRING, "-o", "c.gguf", "--blocks", 1, "--json").stdout)
    findings = Path("out/search.json").read_bytes()
    Path("c.gguf").rename("kept.gguf")

    succeed(*REPAIRING, "-o", "c.gguf", "--blocks", 2)

    matrices = read_matrices(Path("out/c-matrices.npz.1.old"))
    again = replay("SURGERY.json", "a.gguf", "again.gguf", child=first["output"]["sha256"], repairs=matrices)
    assert again.sha256 == first["output"]["sha256"]
    assert Path("out/search.json.1.old").read_bytes() == findings


def test_only_reports_and_maps_quote_the_text_and_none_that_travels_names_its_files():
    Path("private").mkdir()
    Path("private/notes.txt").write_text(" ".join(f"zq{number}" for number in range(600)))
    Path("private/jane-doe.png").write_bytes(b"\0")
    private = ("--corpus", "private", *TEXT[2:])
    succeed("map", "-m", "a.gguf", "--blocks", 1, "--kinds", "attn", *private)
    surgery.remove("a.gguf", "attn:1", "mapped.gguf", evidence="a-map")
    succeed("imatrix", "-m", "a.gguf", "-o", "imatrix.gguf", *private[:-4])
    succeed("search", "-m", "a.gguf", "-o", "c.gguf", "--blocks", 2, "--recall-ctx", 0, *private)
    succeed("card", "c.gguf")
    said = succeed("compare", "c.gguf", "--reference", "a.gguf", *private).stderr
    succeed("card", "a-compare")

    written = {path: data for path, data in everything().items() if path.parts[0] != "private"}
    passage = rb'zq\d+ zq|"<s>|&lt;s&gt;'  # each starts its short window, with BOS
    quoting = {path.as_posix() for path, data in written.items() if re.search(passage, data)}
    naming = {path.parts[0] for path, data in written.items() if b"jane-doe" in data}
    assert quoting == {"a-map/map.json", "a-map/report.html", "c-search/report.html"}
    assert naming == {"a-map"} and "jane-doe.png" in said


def test_a_search_proves_on_no_text_that_chose_its_parent():
    for positions, is_held_out in ((256, True), (None, False)):
        amount = ("--positions", positions) if positions else ()
        succeed("map", "-m", "a.gguf", "--blocks", 1, "--kinds", "attn", "--seed", 1, *TEXT[:4], *amount)
        parent = surgery.remove("a.gguf", "attn:1", f"{positions}.gguf", evidence="a-map")
        study = Study(parent.path, None, Settings(corpus="text.txt", ctx=32, device="cpu"))

        held_out = split_for_search(study, None, None)[0].held_out.windows
        found = succeed("search", "-m", parent.path, "-o", f"{positions}-child.gguf", "--blocks", 2, *TEXT, "--json")

        assert json.loads(found.stdout)["held_out"]["held_out"] == is_held_out
        unused = held_out.without(parent.record["evidence"]["corpus"]["fingerprint"])
        assert len(unused) == (len(held_out) if is_held_out else 0)
        assert (len(held_out) < len(study.windows.split(3)[2])) == is_held_out
