import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import surgery
from surgery import provenance
from surgery.model_file import ModelFile
from surgery.plan import plan
from surgery.provenance.documents import edits_of
from surgery.provenance.evidence import cautions
from surgery.provenance.replay import replay
from surgery.provenance.verify import verify
from surgery.sources.locate import open_model
from surgery.support.atomic import write_json
from surgery.support.errors import SurgeryError
from tests.support.open_files import as_on_windows

MANIFESTS = Path(__file__).parents[2] / "manifests"


def a_map(model):
    return {
        "schema_version": "gguf-surgery.map.v1",
        "model": {"name": model.name, "sha256": hashlib.sha256(model.read_bytes()).hexdigest()},
        "corpus": {"name": "notes.txt", "spans": [[0, 90]]},
        "protocol": {"ctx": 128},
        "runtime": {"device": "cpu"},
        "bar": {"max_kld": 0.05},
        "rows": [
            {"cut": cut, "kld": 0.01, "passes": cut != "mlp:2"}
            for cut in ("attn:1", "mlp:2", "attn:3", "attn:1,attn:3")
        ],
    }


def records(folder):
    return json.loads((folder / "SURGERY.json").read_bytes())["surgeries"]


def test_a_record_meets_its_schema_and_is_the_same_wherever_it_is_made(tiny, tmp_path):
    write_json(tmp_path / "by hand", a_map(tiny()))
    for name, evidence in (("a", tmp_path / "by hand"), ("b", a_map(tiny()))):
        (tmp_path / name).mkdir()
        surgery.remove(
            tiny(), "attn:1,attn:3", tmp_path / name / "child.gguf", evidence=evidence, parent_source="o/r@v1"
        )

    text = (tmp_path / "a" / "SURGERY.json").read_text()
    assert text == (tmp_path / "b" / "SURGERY.json").read_text()
    assert str(tmp_path.parent) not in text
    [record] = records(tmp_path / "a")
    assert (record["parent"]["source"], record["parent"]["revision"]) == ("o/r", "v1")
    assert record["declaration"]["llama.attention.head_count"] == [4, 0, 4, 0]
    assert [row["cut"] for row in record["evidence"]["rows"]] == ["attn:1", "attn:3", "attn:1,attn:3"]
    assert record["evidence"]["corpus"]["spans"] == [[0, 90]]
    assert record["evidence"]["map_sha256"] == hashlib.sha256((tmp_path / "by hand").read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("cuts", "expected"),
    [("attn:1,attn:3", []), ("mlp:2", ["does not pass"]), ("attn:1,mlp:3", ["no row for mlp:3", "Cuts interact"])],
)
def test_evidence_that_falls_short_is_pointed_out(tiny, cuts, expected):
    result = surgery.remove(tiny(), cuts, evidence=a_map(tiny()), dry_run=True)

    notes = cautions(result.record["evidence"], result.plan.cuts)

    assert all(part in note for part, note in zip(expected, notes, strict=True))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": {"name": "other.gguf", "sha256": "0" * 64}}, "measures another model, other.gguf"),
        ({"schema_version": "x"}, "is not a map"),
        ({"rows": [7]}, "is damaged"),
        ({"bar": {"max_kld": float("nan")}}, "not valid JSON"),
    ],
)
def test_bad_evidence_is_refused_before_anything_is_written(tiny, tmp_path, change, cause):
    (tmp_path / "map.json").write_text(json.dumps(a_map(tiny()) | change), encoding="utf-8-sig")

    with pytest.raises(SurgeryError, match=cause):
        surgery.remove(tiny(), "attn:1", tmp_path / "child.gguf", evidence=tmp_path / "map.json")
    assert [path.name for path in tmp_path.iterdir()] == ["map.json"]


def test_a_chain_is_carried_across_folders_and_replays_from_any_ancestor(tiny, tmp_path):
    steps, model = [], tiny()
    for number, (cut, form) in enumerate([("attn:1", "declared"), ("block:2", "stock"), ("mlp:0", "zeroed")]):
        (tmp_path / str(number)).mkdir()
        steps.append(surgery.remove(model, cut, tmp_path / str(number) / "m.gguf", form=form))
        model = steps[-1].path

    record = provenance.find_record(model, steps[-1].sha256)

    assert [step["child"]["sha256"] for step in record["earlier"]] == [steps[0].sha256, steps[1].sha256]
    assert not any("earlier" in step for step in record["earlier"])
    for number, ancestor in enumerate((tiny(), steps[0].path, steps[1].path)):
        with as_on_windows():
            again = replay(model.with_name("SURGERY.json"), ancestor, tmp_path / f"again{number}.gguf")
        assert again.path.read_bytes() == model.read_bytes()
        assert len(again.record["earlier"]) == 2
    assert not list(tmp_path.glob(".*"))


def test_a_folder_has_one_record_for_each_model(tiny, tmp_path):
    first = surgery.remove(tiny(), "attn:1", tmp_path / "a.gguf", evidence=a_map(tiny()))
    provenance.add_measurement(first.path, first.sha256, {"kld": 0.02})
    first.path.unlink()
    surgery.remove(tiny(), "attn:1", tmp_path / "a.gguf")
    [remade] = records(tmp_path)
    assert (remade["measurements"], remade["evidence"]) == ([{"kld": 0.02}], first.record["evidence"])

    renamed = first.path.rename(tmp_path / "renamed.gguf")
    surgery.remove(tiny(), "mlp:1", tmp_path / "a.gguf").path.unlink()
    surgery.remove(tiny(), "block:1", tmp_path / "a.gguf")

    assert [record["recipe"]["cuts"] for record in records(tmp_path)] == [["attn:1"], ["block:1"]]
    assert verify(ModelFile.open(renamed), ModelFile.open(tiny())).ok
    assert provenance.find_record(renamed, "0" * 64) is None
    with pytest.raises(SurgeryError, match="nowhere to go"):
        provenance.add_measurement(renamed, "0" * 64, {})


def test_a_record_is_found_through_a_link(tiny, tmp_path):
    result = surgery.remove(tiny(), "attn:1", tmp_path / "child.gguf")
    (tmp_path / "elsewhere").mkdir()
    (link := tmp_path / "elsewhere" / "model").symlink_to(result.path)

    assert provenance.find_record(link, result.sha256) == result.record


def test_cuts_made_at_once_lose_no_record(tiny, tmp_path):
    parent = tiny()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda block: surgery.remove(parent, f"attn:{block}", tmp_path / f"{block}.gguf"), range(4)))

    assert len(records(tmp_path)) == 4


def test_lock_files_do_not_grow_with_the_folders(tiny, tmp_path, monkeypatch):
    parent, temporary = tiny(blocks=2), tmp_path / "temporary"
    temporary.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))

    for number in range(20):
        (tmp_path / str(number)).mkdir()
        surgery.remove(parent, "attn:1", tmp_path / str(number) / "child.gguf")

    assert len(list(temporary.iterdir())) <= 16


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"made_by": "another program"}', "would be overwritten"),
        ('{"schema_version": "gguf-surgery.surgery.v1", "surgeries": [{}]}', r"damaged: at \$\.surgeries\[0\]"),
        ('{"schema_ver', "not valid JSON"),
    ],
)
def test_a_surgery_json_that_cannot_be_extended_is_left_alone(tiny, tmp_path, content, cause):
    (tmp_path / "SURGERY.json").write_text(content)

    with pytest.raises(SurgeryError, match=cause):
        surgery.remove(tiny(), "attn:1", tmp_path / "child.gguf")
    assert [path.read_text() for path in tmp_path.iterdir()] == [content]


def test_a_recipe_replays_to_its_hash_or_not_at_all(tiny, tmp_path, monkeypatch):
    made = [surgery.remove(tiny(), cut, tmp_path / f"{cut[:3]}.gguf", form="stock") for cut in ("attn:1", "mlp:1")]
    recipe, folder = made[0].record["recipe"], tmp_path / "work"
    folder.mkdir()
    monkeypatch.chdir(folder)

    def run(model=None, **changes):
        (tmp_path / "recipe.json").write_text(json.dumps(recipe | changes))
        return replay(tmp_path / "recipe.json", model or tiny())

    with pytest.raises(SurgeryError, match="is not the parent"):
        run(tiny(seed=1))
    with pytest.raises(SurgeryError, match="not the expected"):
        run(cuts=["attn:2"])
    with pytest.raises(SurgeryError, match=r"att\.gguf, mlp\.gguf\. Choose one with --child"):
        replay(tmp_path / "SURGERY.json", tiny())
    assert not list(folder.iterdir())
    assert run(child=recipe["child"] | {"name": "../up.gguf"}).path.resolve() == folder / "up.gguf"
    assert replay(tmp_path / "SURGERY.json", tiny(), child="mlp.gguf").sha256 == made[1].sha256


@pytest.mark.parametrize("recipe", sorted(MANIFESTS.glob("recipes/*.json")), ids=lambda path: path.stem)
def test_a_published_recipe_is_of_the_file_that_was_measured(smollm2, tmp_path, recipe):
    expected = json.loads(recipe.read_bytes())
    child, parent = tmp_path / expected["child"]["name"], f"hf:{expected['parent']['source']}"

    if not expected["repaired"]:
        with replay(recipe, parent, child).path.open("rb") as file:
            assert hashlib.file_digest(file, "sha256").hexdigest() == expected["child"]["sha256"]
        return
    # The matrices come from a search, which is too long for a test. Their values change only the file's hash.
    with pytest.raises(SurgeryError, match="replays only with them"):
        replay(recipe, parent, child)
    planned = plan(open_model(parent).known_as([expected["parent"]["sha256"]]), edits_of(expected), expected["form"])
    measured = json.loads((MANIFESTS / "envelopes" / f"{child.name}.envelope.json").read_bytes())["artifact"]
    assert (planned.size, planned.child.architecture) == (measured["bytes"], measured["architecture"])


def test_every_published_envelope_is_of_a_file_that_a_recipe_makes():
    made = {json.loads(path.read_bytes())["child"]["sha256"] for path in MANIFESTS.glob("recipes/*.json")}
    measured = {json.loads(path.read_bytes())["artifact"]["sha256"] for path in MANIFESTS.glob("envelopes/*.json")}

    assert measured and measured <= made
