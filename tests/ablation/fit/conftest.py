import pytest

from tests.support.sweeps import corpus_file


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return corpus_file(tmp_path_factory.mktemp("text") / "corpus.txt", 8000)
