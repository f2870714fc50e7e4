"""What Windows refuses to do with a file that is in use."""

import shutil
from pathlib import Path

import psutil
import pytest

from surgery.model_file import ModelFile
from surgery.support.atomic import write_json
from tests.support.open_files import as_on_windows


@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
def test_a_model_can_be_deleted_once_it_is_closed_and_not_before(tiny, tmp_path):
    closed, still_open = (ModelFile.open(shutil.copy(tiny(), tmp_path / name)) for name in "ab")
    closed.close()

    with as_on_windows():
        closed.path.unlink()
    with pytest.raises(AssertionError), as_on_windows():
        still_open.path.unlink()
    assert closed.architecture == still_open.architecture


def test_an_output_waits_for_a_program_that_is_reading_the_old_one(tmp_path, monkeypatch):
    in_use, replace = PermissionError(), Path.replace
    in_use.winerror = 32

    def refuse_once(*paths):
        monkeypatch.setattr(Path, "replace", replace)
        raise in_use

    monkeypatch.setattr(Path, "replace", refuse_once)
    write_json(tmp_path / "map.json", 1)

    assert [path.read_text() for path in tmp_path.iterdir()] == ["1\n"]
