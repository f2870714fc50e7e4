"""A fit deletes and replaces only what it wrote for the same job, and publishes none of its text."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ablation.fit import method
from ablation.fit.work import WorkFolder
from tests.support.fitting import QUICK, fit, refusal, size_at
from tests.support.sweeps import ABLATE, ablate

FEW_TYPES = [*QUICK, "--types", "Q4_0,Q8_0"]


@pytest.fixture
def parent(tiny):
    return tiny(blocks=2)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_the_users_own_folders_are_left_as_they_are(parent, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("work", "work-0123456789abcdef", "costs", "races", "proofs"):
        Path(name).mkdir()
        Path(name, "notes.txt").write_text("mine")
    shutil.copy(parent, "work/parent.gguf")
    before = contents(".")

    fit("work/parent.gguf", "out.gguf", corpus, "--file-size", size_at(parent, 6), "--folder", ".", *FEW_TYPES)

    after = contents(".")
    assert before.items() <= after.items() and all(len(path.parts) == 1 for path in after.keys() - before.keys())


@pytest.mark.parametrize("name", ["report.html", "fit.json", "out.tensor-types.txt"])
def test_a_file_of_the_users_in_a_results_place_is_refused_before_the_work(parent, corpus, tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    assert name in refusal(parent, tmp_path, corpus, "--folder", tmp_path, *FEW_TYPES)
    assert (tmp_path / name).read_text() == '{"mine": 1}'


def test_a_second_fit_joins_the_ladder_unless_it_is_of_another_kind(parent, corpus, tmp_path):
    def options(bits):
        return ["--file-size", size_at(parent, bits), "--folder", tmp_path / "all", *FEW_TYPES]

    (large,) = fit(parent, tmp_path / "large.gguf", corpus, *options(7))["files"]
    both = fit(parent, tmp_path / "small.gguf", corpus, *options(5))

    assert [file["output"]["name"] for file in both["files"]] == ["small.gguf", "large.gguf"]
    assert both["files"][1] == large and "large.gguf" in (tmp_path / "all" / "report.html").read_text("utf-8")
    assert fit(parent, tmp_path / "large.gguf", corpus, *options(7)) == both
    before = contents(tmp_path)
    assert "would be lost" in refusal(parent, tmp_path, corpus, *options(6), "--seed", 1)
    assert contents(tmp_path) == before


def test_the_results_of_a_model_that_was_moved_away_are_kept_aside(parent, corpus, tmp_path):
    first = fit(parent, tmp_path / "m.gguf", corpus, "--file-size", size_at(parent, 7), *FEW_TYPES)
    (tmp_path / "m.gguf").rename(tmp_path / "published.gguf")

    second = fit(parent, tmp_path / "m.gguf", corpus, "--file-size", size_at(parent, 5), *FEW_TYPES)

    assert len(second["files"]) == 1 and json.loads((tmp_path / "m-fit" / "fit.json.1.old").read_bytes()) == first


def test_a_fit_killed_before_its_clean_up_deletes_only_its_own_work(parent, corpus, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    words = ["fit", "-m", parent, "-o", tmp_path / "m.gguf", "--corpus", corpus, "--file-size", size_at(parent, 6)]
    with monkeypatch.context() as patch:
        patch.setattr(method, "price", interrupt)
        assert ablate(*words, *FEW_TYPES, "--seed", 1).exit_code == 130
    (other,) = tmp_path.glob("m-fit/work-*")
    with monkeypatch.context() as patch:
        patch.setattr(WorkFolder, "discard", interrupt)
        assert ablate(*words, *FEW_TYPES).exit_code == 130
    assert len(list(tmp_path.glob("m-fit/work-*"))) == 2

    said = ablate(*words, *FEW_TYPES).stderr

    assert "finished already" in said and f"{other} holds the work of another fit" in said
    assert list(tmp_path.glob("m-fit/work-*")) == [other]


def test_no_file_of_a_fit_quotes_the_text(parent, tmp_path):
    corpus = tmp_path / "corpus.txt"
    corpus.write_text(" ".join(f"hunter{number}" for number in range(900)))
    (tmp_path / "out").mkdir()
    fit(parent, tmp_path / "out" / "m.gguf", corpus, "--file-size", size_at(parent, 6), *FEW_TYPES)
    assert ablate("card", tmp_path / "out" / "m-fit").exit_code == 0

    assert not [path for path, data in contents(tmp_path / "out").items() if b"hunter" in data]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such limit")
def test_descriptors_do_not_grow_with_the_model(tiny, corpus, tmp_path):
    parent = tiny(blocks=16)  # with 114 matrices
    words = ["fit", "-m", parent, "-o", tmp_path / "m.gguf", "--corpus", corpus, "--file-size", size_at(parent, 6)]
    text = ["--ctx", 32, "--positions", 32, "--fit-positions", 256, "--types", "Q4_0,Q8_0"]
    limited = ["sh", "-c", 'ulimit -n 48 && exec "$@"', "sh", *ABLATE, *map(str, [*words, *text])]

    result = subprocess.run(limited, capture_output=True, text=True, check=False)

    assert result.returncode == 0, result.stderr
