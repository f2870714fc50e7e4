"""What a user stored with 886d562 opens whole: a fit, a comparison and a ranking of experts."""

import json
import shutil
from pathlib import Path

import pytest

from ablation.fit import method, replay
from surgery import SurgeryError
from surgery.provenance.replay import replay as replay_recipe
from tests.support.commands import run

RELEASE = Path(__file__).with_name("886d562") / "files"
TEXT = "--corpus text.txt --ctx 32 --positions 128"
FIT = f"ablate fit -m parent.gguf -o fitted/small.gguf --file-size 65000 --types Q4_0,Q8_0 {TEXT} --fit-positions 256"


def command(line):
    return run(*line.split())


def read(path):
    return json.loads(Path(path).read_bytes())


@pytest.fixture(autouse=True)
def folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path_factory.mktemp("released") / "files"))


@pytest.mark.parametrize("results", ["fitted/small-fit", "compare", "experts"])
def test_results_are_drawn_again_over_their_old_report(results):
    (document,) = Path(results).glob("*.json")
    rows = read(document).get("rows") or [file["held_out"] for file in read(document)["files"]]

    command(f"ablate report {results}")

    page = Path(results, "report.html").read_text("utf-8")
    assert rows and all(f"{row['kld']:.4f}" in page or f"{row['kld']:.2g}" in page for row in rows)
    assert document.read_bytes() == (RELEASE / document).read_bytes()


@pytest.mark.parametrize("subject", ["fitted/small-fit", "fitted/small.gguf", "compare"])
def test_they_get_cards(subject):
    command(f"ablate card {subject} -o card.md")
    assert "small.gguf" in Path("card.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("recorded", "is_bare", "release"),
    [
        ("1", True, r"gguf-surgery 0\.1\.0 \(commit 886d562\)"),
        ("1", False, r"gguf-surgery 0\.1\.0 \(commit 886d562\)"),
        ("999", False, r"gguf-surgery 9\.9"),
        ("999", True, "the release that made the file"),
    ],
)
def test_a_fit_by_another_method_verifies_and_its_replay_names_the_release(monkeypatch, recorded, is_bare, release):
    assert replay.RELEASES.keys() >= {str(number) for number in range(1, int(replay.METHOD))}
    monkeypatch.setattr(replay, "METHOD", "998")
    document = read("fitted/SURGERY.json")
    (record,) = document["surgeries"]
    record["tool"], record["recipe"]["encoding"]["method"] = "gguf-surgery 9.9", recorded
    Path("fitted/SURGERY.json").write_text(json.dumps(document))
    Path("recipe.json").write_text(json.dumps(record["recipe"]))

    command("surgery verify fitted/small.gguf --parent parent.gguf")
    with pytest.raises(SurgeryError, match=f"Replay it with {release}, or"):
        replay_recipe("recipe.json" if is_bare else "fitted/SURGERY.json", "parent.gguf", "again.gguf")


def test_its_command_keeps_the_file_and_proves_it_as_llama_cpp_rounds(monkeypatch):
    monkeypatch.delattr(method, "encode")
    (before,) = read("fitted/small-fit/fit.json")["files"]

    command(FIT)

    (after,) = read("fitted/small-fit/fit.json")["files"]
    assert after["output"] == before["output"] and after["tensors"] == before["tensors"]
    assert after["held_out"]["exact"]["kld"] == pytest.approx(before["held_out"]["kld"], abs=1e-5)
    assert read("fitted/SURGERY.json")["surgeries"][0]["measurements"] == [before["held_out"], after["held_out"]]


def test_no_passages_takes_its_quotations_out_even_once_it_is_finished():
    command(FIT)
    assert "parent_choice" in Path("fitted/SURGERY.json").read_text()

    command(f"{FIT} --passages 0")

    assert not [path for path in Path("fitted").rglob("*.json*") if "parent_choice" in path.read_text()]


def test_a_further_cut_carries_no_quotation_to_its_own_folder():
    command("surgery remove -m fitted/small.gguf --sublayer attn:1 -o cut.gguf")
    assert read("SURGERY.json")["surgeries"][0]["earlier"][0]["measurements"][0]["passages"] == []


def test_a_ranking_is_still_evidence_and_its_command_goes_on():
    command("surgery remove -m parent.gguf --keep-experts 2 --evidence experts/experts.json -o two.gguf")
    command(f"ablate experts -m parent.gguf -o experts {TEXT}")

    then, now = (read(folder / "experts/experts.json")["rows"] for folder in (RELEASE, Path()))
    assert [row["kld"] for row in now] == pytest.approx([row["kld"] for row in then], abs=1e-5)


def test_a_comparisons_command_goes_on():
    command(f"ablate compare fitted/small.gguf --reference parent.gguf -o compare {TEXT}")
    assert [row["model"] for row in read("compare/compare.json")["rows"]] == ["small.gguf"]
