"""What a user stored with df4a597 opens whole, through the commands and functions that the user has."""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import ablation
import surgery
from tests.released import inputs
from tests.support.commands import run

RELEASE = Path(__file__).with_name("df4a597")
HASHES = json.loads((RELEASE / "hashes.json").read_bytes())
SAME_RANDOM_STREAMS = inputs.random_sample() == json.loads((RELEASE / "interface.json").read_bytes())["random_sample"]
REFUSE_WORK_DONE_TWICE = """
    CREATE TRIGGER once BEFORE INSERT ON results
    WHEN EXISTS (SELECT 1 FROM results WHERE row = NEW.row AND window = NEW.window)
    BEGIN SELECT RAISE(ABORT, 'a stored result was computed again'); END
"""


def command(line):
    return run(*line.split())


def read(path):
    return json.loads(Path(path).read_bytes())


def released(name):
    return read(RELEASE / "files" / name)


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def stored_work(folder):
    with closing(sqlite3.connect(Path(folder, "sweep.sqlite"))) as database:
        return set(database.execute("SELECT row, window FROM results"))


def resume(line, folder):
    """Run the command, failing if it computes anything that the folder holds. Returns what the folder held."""
    before = stored_work(folder)
    with closing(sqlite3.connect(Path(folder, "sweep.sqlite"))) as database:
        database.execute(REFUSE_WORK_DONE_TWICE)
    command(line)
    assert set() < before < stored_work(folder)
    return before


@pytest.fixture(autouse=True)
def folder(tmp_path_factory, monkeypatch):
    """The current folder, as the user left it. It is not `tmp_path`, whose JSON is taken for today's writing."""
    monkeypatch.chdir(shutil.copytree(RELEASE / "files", tmp_path_factory.mktemp("released") / "files"))


@pytest.fixture
def children(folder):
    """The cut models, beside the records and envelopes that the release wrote for them."""
    Path("made").mkdir()
    command("surgery replay cut/SURGERY.json -m parent.gguf --child one.gguf -o made/one.gguf")
    command("surgery replay cut/SURGERY.json -m parent.gguf --child two.gguf -o made/two.gguf")
    command(
        "surgery replay searched/SURGERY.json -m parent.gguf --matrices search/found-matrices.npz -o made/found.gguf"
    )
    for path in ("cut/one.gguf", "cut/two.gguf", "searched/found.gguf"):
        Path("made", Path(path).name).rename(path)


@pytest.mark.parametrize("name", HASHES)
def test_cut_files_keep_their_hashes(name):
    parent, found = inputs.write_parent(RELEASE / "headers.zip", name, HASHES[name]["bytes"], Path()), {}
    for number, case in enumerate(HASHES[name]["children"]):
        cuts, options = inputs.removal_options(case)
        Path(str(number)).mkdir()
        child = surgery.remove(parent, cuts, f"{number}/child.gguf", **options).path
        found[case] = sha256(child)
        child.unlink()

    assert found == HASHES[name]["children"]


def test_a_recipe_replays():
    command("surgery replay recipe.json -m parent.gguf -o again.gguf")

    assert sha256("again.gguf") == released("cut/SURGERY.json")["surgeries"][0]["child"]["sha256"]


def test_a_chain_and_a_repair_replay_verify_and_run(children):
    parents = {"cut/one.gguf": "parent.gguf", "cut/two.gguf": "cut/one.gguf", "searched/found.gguf": "parent.gguf"}
    records = released("cut/SURGERY.json")["surgeries"] + released("searched/SURGERY.json")["surgeries"]

    assert [sha256(child) for child in parents] == [record["child"]["sha256"] for record in records]
    for child, parent in parents.items():
        command(f"surgery verify {child} --parent {parent}")
        command(f"gguf-engine run -m {child} -p Rivers -n 1 --device cpu")


def test_a_further_cut_keeps_every_record_whole(children):
    command("surgery remove -m cut/two.gguf --sublayer attn:2 -o cut/three.gguf")

    one, two = released("cut/SURGERY.json")["surgeries"]
    *kept, three = read("cut/SURGERY.json")["surgeries"]
    assert one["evidence"] and one["measurements"] and two["earlier"]
    assert kept == [one, two]
    assert three["earlier"] == [*two["earlier"], {key: value for key, value in two.items() if key != "earlier"}]


@pytest.mark.parametrize("model", ["cut/one.gguf", "searched/found.gguf"])
def test_an_envelope_is_read_drawn_and_put_on_a_card(children, model):
    envelope, stored = surgery.read_envelope(model), released(f"{model}.envelope.json")
    command(f"ablate report {model} -o page.html")
    command(f"ablate card {model} -o card.md")

    assert (envelope.document, envelope.verdict, envelope.problem) == (stored, "experimental", None)
    for page in ("page.html", "card.md"):
        assert f"{stored['measurements'][0]['kld']:.4f}" in Path(page).read_text("utf-8")


def test_a_new_score_avoids_the_recorded_text_and_keeps_the_old_measurement(children):
    command(f"ablate score -m cut/one.gguf --reference parent.gguf {inputs.TEXT} --seed 1 --recall-ctx 0")

    new, old = read("cut/one.gguf.envelope.json")["measurements"]
    assert [old] == released("cut/one.gguf.envelope.json")["measurements"]
    assert new["held_out"]
    assert new["positions"] == old["positions"] < old["corpus"]["tokens"]
    assert new["kld"] == pytest.approx(old["kld"], abs=1e-6)


@pytest.mark.parametrize("name", ["map", "half-map"])
def test_a_map_is_read_and_drawn(name):
    frame, stored = ablation.read_map(name), released(f"{name}/map.json")
    command(f"ablate report {name}")

    rows = stored.pop("rows")
    assert [{key: found[key] for key in row} for found, row in zip(frame.to_dict("records"), rows, strict=True)] == rows
    assert {key: frame.attrs[key] for key in stored} == stored
    assert all(f"{row['kld']:.4f}" in Path(name, "report.html").read_text("utf-8") for row in rows[:3])


def test_a_map_is_evidence():
    command("surgery remove -m parent.gguf --sublayer attn:1 --evidence map/map.json -o child.gguf")

    (record,), then = read("SURGERY.json")["surgeries"], released("cut/SURGERY.json")["surgeries"][0]
    assert {key: record["evidence"][key] for key in then["evidence"]} == then["evidence"]


def test_a_search_is_drawn():
    command("ablate report search")

    stored, page = released("search/search.json"), Path("search/report.html").read_text("utf-8")
    assert all(f"{point['kld']:.4f}" in page for point in (*stored["frontier"], stored["held_out"]))


def test_a_half_finished_map_resumes():
    before = resume(f"{inputs.MAP} -o half-map", "half-map")
    command(f"{inputs.MAP} -o fresh")

    def rows(document):
        """Less the intervals, which are drawn at random."""
        keys = [key for key in released("whole-map.json")["rows"][0] if not key.endswith(("_low", "_high"))]
        return {(row["cut"], key): row[key] for row in document["rows"] for key in keys}

    def nearly(metric, value):
        """Rounding may tip a tie between two tokens, and so move a rate by a position or two."""
        slack = 1e-5 if metric == "kld" else 0.01
        return pytest.approx(value, rel=1e-4, abs=slack) if isinstance(value, float) else value

    assert before < stored_work("half-map") == stored_work("fresh")
    for other in (read("fresh/map.json"), released("whole-map.json")):
        assert rows(read("half-map/map.json")) == {key: nearly(key[1], value) for key, value in rows(other).items()}


def test_a_half_finished_search_resumes():
    fitted = {path: path.stat().st_mtime_ns for path in Path("half-search").glob("repairs/*/*")}
    before = resume(f"{inputs.SEARCH} -o resumed.gguf --folder half-search --recall-ctx 0", "half-search")
    command(f"{inputs.SEARCH} -o fresh.gguf --folder fresh --recall-ctx 0")

    resumed, others = read("half-search/search.json"), [read("fresh/search.json")]
    if SAME_RANDOM_STREAMS:  # or else the text is split anew, and the search rightly starts again
        others.append(released("search/search.json"))
        assert {path: path.stat().st_mtime_ns for path in Path("half-search").glob("repairs/*/*")} == fitted != {}
        # The release chose a stock file in exact arithmetic. Its results stay, beside those under llama.cpp's rounding.
        assert len(stored_work("half-search") - before) == len(stored_work("fresh"))
    for other in others:
        assert all(resumed["choice"][key] == other["choice"][key] for key in ("cuts", "repaired", "saving"))
        # Another processor may round a few of a fit's weights to the next step of Q8_0, and the rounding of
        # the repairs' inputs adds about 1%.
        assert all(resumed[key]["kld"] == pytest.approx(other[key]["kld"], rel=0.025) for key in ("choice", "held_out"))


def test_a_half_finished_search_lends_its_results_to_a_declared_one():
    declared = f"{inputs.SEARCH} --form declared --recall-ctx 0"
    before = resume(f"{declared} -o resumed.gguf --folder half-search", "half-search")
    command(f"{declared} -o fresh.gguf --folder fresh")

    if SAME_RANDOM_STREAMS:
        assert len(stored_work("half-search") - before) == len(stored_work("fresh")) - len(before)


def test_a_finished_search_keeps_its_choice_and_is_proved_again(children):
    if not SAME_RANDOM_STREAMS:
        return  # the text is split anew, so the model is rightly refused as another search's
    command(f"{inputs.SEARCH} -o searched/found.gguf --folder search --recall-ctx 0")

    again, stored = read("search/search.json"), released("search/search.json")
    assert (again["output"], again["choice"]["cuts"]) == (stored["output"], stored["choice"]["cuts"])
