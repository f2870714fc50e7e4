import os

import pytest

from surgery.support import scratch
from surgery.support.errors import SurgeryError


def test_our_folder_is_resumed_and_then_deleted_whole(tmp_path):
    work, outside = tmp_path / "results" / "work", tmp_path / "outside"
    outside.mkdir()
    (outside / "notes.txt").write_text("mine")
    scratch.claim(work)
    (work / "stage").mkdir()
    (work / "stage" / "sums").write_text("1")
    (work / "link").symlink_to(outside, target_is_directory=True)

    scratch.claim(work)
    assert (work / "stage" / "sums").exists()
    scratch.discard(work)

    assert not any(work.parent.iterdir())
    assert (outside / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["work", "work/notes.txt"])
def test_what_has_no_mark_is_neither_claimed_nor_deleted(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")

    with pytest.raises(SurgeryError, match="did not mark"):
        scratch.claim(tmp_path / "work")
    scratch.discard(tmp_path / "work")

    assert (tmp_path / name).read_text() == "mine"
    assert not scratch.is_ours(tmp_path / "work")


def test_a_kill_before_the_mark_was_written_blocks_nothing(tmp_path):
    scratch.claim(tmp_path)

    assert scratch.is_ours(tmp_path)


def test_a_temporary_folder_takes_with_it_those_of_killed_processes_only(tmp_path):
    dead, alive, unmarked = (tmp_path / f".job-{pid}-{n}" for n, pid in enumerate([2**30, os.getpid(), 2**30]))
    scratch.claim(dead)
    scratch.claim(alive)
    unmarked.mkdir()

    with scratch.temporary(tmp_path, "job") as work:
        (work / "part").write_text("1")

    assert set(tmp_path.iterdir()) == {alive, unmarked}
