import shutil
from contextlib import chdir

import pytest

from tests.support.fits import stage_fit
from tests.support.reports import CHILD, CORPUS, OPTIONS, PARENT, PAYLOAD, TASK, succeed
from tests.support.sweeps import corpus_file, graded_model


@pytest.fixture(scope="session")
def results(tmp_path_factory):
    """A folder with a map, a search and its scored model, whose names and text all try to be markup. Read it only."""
    folder = tmp_path_factory.mktemp("results")
    with chdir(folder):
        graded_model(folder / PARENT)
        words = corpus_file(folder / CORPUS, 3000).read_text("utf-8").split()
        (folder / CORPUS).write_text(PAYLOAD.join(words[:200]), "utf-8")
        succeed("map", "-m", PARENT, "-o", "the map", *OPTIONS)
        succeed("search", "-m", PARENT, "-o", CHILD, "--repair", "linear", "--blocks", "1-2", *OPTIONS)
        next(folder.glob("*-search")).rename("the search")
        (folder / TASK).write_text('{"question": "Two and two?", "choices": ["4", "5"], "answer": 0}\n' * 2)
        succeed("score", "-m", CHILD, "--reference", PARENT, *OPTIONS, "--seed", 1, "--task", TASK)
    return folder


@pytest.fixture
def copy(results, tmp_path, monkeypatch):
    """The current folder, with a copy of `results`."""
    monkeypatch.chdir(shutil.copytree(results, tmp_path, dirs_exist_ok=True))
    return tmp_path


@pytest.fixture(scope="session")
def _fit(results, tmp_path_factory):
    with chdir(folder := shutil.copytree(results, tmp_path_factory.mktemp("fit"), dirs_exist_ok=True)):
        stage_fit()
    return folder


@pytest.fixture
def fitted(_fit, tmp_path, monkeypatch):
    """The current folder, with two requantised files and their `the fit/fit.json`."""
    monkeypatch.chdir(shutil.copytree(_fit, tmp_path, dirs_exist_ok=True))
    return tmp_path
