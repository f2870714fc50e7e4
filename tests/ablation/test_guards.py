"""No result is attached to the wrong model or a broken one, and no work is lost to a late check."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import click
import numpy as np
import pytest
from scipy.special import log_softmax

import ablation
import engine
import surgery
from ablation import repair
from ablation.cli import main
from ablation.measuring import envelopes, proving, scoring, verdict
from ablation.measuring.mapping import Mapper
from ablation.measuring.options import MapOptions, ScoreOptions
from ablation.report import page
from ablation.search import run as searching
from ablation.search.options import SearchOptions
from ablation.study import Settings, Study, soundness
from ablation.sweep import cluster, lockstep, runner
from engine.network import UNCUT
from surgery.model_file import ModelFile
from surgery.provenance.envelope import sidecar_path
from surgery.provenance.replay import replay
from surgery.support.errors import SurgeryError
from tests.support.sweeps import ablate, corpus_file, damped_model
from tests.support.tiny import tiny_model

USUAL = {"corpus": "text.txt", "ctx": 32, "positions": 128, "device": "cpu", "max_kld": 5, "min_margin_top1": 0}
REPAIRING = {"repair": "linear", "maximize": "bytes"}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    corpus_file(folder / "text.txt", 2000)
    for seed, name in enumerate("ab"):
        damped_model(folder / f"{name}.gguf", blocks=3, seed=seed)
    return folder


@pytest.fixture(autouse=True)
def here(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "here"))
    monkeypatch.setattr(scoring, "cache_dir", lambda: tmp_path / "cache")


def mapped(model="a.gguf", out="map", reference=None, **changes):
    return Mapper(
        MapOptions(model, out=out, reference=reference, kinds=["attn"], exhaustive=True, **USUAL | changes)
    ).run()


def scored(model="child.gguf", reference="a.gguf", recall_ctx=0, **changes):
    return scoring.score(ScoreOptions(model, reference, recall_ctx=recall_ctx, **USUAL | changes))[1]["measurements"][0]


def searched(model="a.gguf", out="out.gguf", blocks=(1, 2), **changes):
    return searching.search(SearchOptions(model, out, blocks=blocks, recall_ctx=0, **REPAIRING | USUAL | changes))


def cut():
    mapped()
    return surgery.remove("a.gguf", "attn:1", "child.gguf", evidence="map")


def sql(folder, statement):
    with closing(sqlite3.connect(Path(folder, "sweep.sqlite"))) as database, database:
        return database.execute(statement).fetchall()


def before_call(patch, owner, name, action, call=1):
    real, calls = getattr(owner, name), []

    def wrapper(*arguments, **keywords):
        calls.append(None)
        if len(calls) == call:
            action()
        return real(*arguments, **keywords)

    patch.setattr(owner, name, wrapper)


def interrupt():
    raise KeyboardInterrupt


def forbid_work(patch):
    patch.setattr(runner, "run_job", lambda *_: pytest.fail("work was done"))
    patch.setattr(repair, "_fit", lambda *_: pytest.fail("a repair was fitted"))


def copy_keeping_the_time(path):
    then = Path(path).stat()
    shutil.copyfile("b.gguf", path)
    os.utime(path, ns=(then.st_atime_ns, then.st_mtime_ns))


CHANGES = {
    "copied over": lambda path: shutil.copyfile("b.gguf", path),
    "time kept": copy_keeping_the_time,
    "renamed over": lambda path: Path("b.gguf").replace(path),
    "truncated": lambda path: os.truncate(path, 100),
    "deleted": lambda path: Path(path).unlink(),
}


@pytest.mark.skipif(os.name == "nt", reason="Windows lets nothing change a mapped file")
class TestAFileThatChanges:
    @pytest.mark.parametrize("change", CHANGES)
    def test_a_map_keeps_only_what_came_before_and_resumes(self, originals, monkeypatch, change):
        long = {"positions": 1200}
        with monkeypatch.context() as patch, pytest.raises(SurgeryError, match=r"a\.gguf changed"):
            before_call(patch, lockstep, "final_states", lambda: CHANGES[change]("a.gguf"), call=2)
            mapped(**long)
        assert sql("map", "SELECT 1 FROM results")
        shutil.copyfile(originals / "a.gguf", "a.gguf")

        assert mapped(**long)["rows"] == mapped(out="fresh", **long)["rows"]

    def test_new_permissions_are_no_change(self, monkeypatch):
        before_call(monkeypatch, lockstep, "final_states", lambda: Path("a.gguf").chmod(0o444))
        assert not mapped()["partial"]

    @pytest.mark.parametrize(("owner", "name"), [(lockstep, "final_states"), (scoring.recall, "rate")])
    def test_a_reference_gives_no_envelope(self, monkeypatch, owner, name):
        cut()
        before_call(monkeypatch, owner, name, lambda: CHANGES["copied over"]("a.gguf"))
        with pytest.raises(SurgeryError, match="changed"):
            scored(recall_ctx=128)
        assert not sidecar_path("child.gguf").exists()

    def test_no_repair_is_saved(self, monkeypatch):
        before_call(monkeypatch, repair, "_regress", lambda: CHANGES["copied over"]("a.gguf"))
        with pytest.raises(SurgeryError, match="changed"):
            searched()
        assert not list(Path().glob("**/*.npy"))

    @pytest.mark.parametrize("change", ["copied over", "truncated"])
    def test_generation_stops(self, change):
        model = engine.load("a.gguf", "cpu")
        session = model.session(8)
        session.prefill([1, 2])
        CHANGES[change]("a.gguf")
        for use in (lambda: session.decode(3), lambda: session.prefill([3]), lambda: model.logits([1])):
            with pytest.raises(SurgeryError, match="changed"):
                use()

    def test_a_worker_returns_nothing_and_takes_the_file_again_once_it_is_back(self, originals):
        file, ids = ModelFile.open("a.gguf"), np.arange(8, dtype=np.int32)
        models = ((str(file.path.absolute()), file.sha256()),)
        assignment = cluster._Assignment(cluster._release(), models, (("device", "cpu"),))
        job = lockstep.SweepJob([ids], [{"row": UNCUT}], 8, 8)
        (before,), _ = cluster._compute(assignment, job)
        CHANGES["truncated"]("a.gguf")
        with pytest.raises(SurgeryError, match="changed"):
            cluster._compute(assignment, job)
        shutil.copyfile(originals / "a.gguf", "a.gguf")

        cluster._capacity(assignment, ids, 8)
        assert cluster._compute(assignment, job)[0][0].tally == before.tally

    def test_a_loaded_model_outlives_its_name(self):
        model = engine.load("a.gguf", "cpu")
        before = model.logits([1, 2])
        CHANGES["renamed over"]("a.gguf")
        np.testing.assert_array_equal(model.logits([1, 2]), before)


def test_another_models_repairs_are_not_used(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_call(patch, repair, "_regress", interrupt, call=2)
        searched()
    assert list(Path().glob("**/*.npy"))

    assert searched("b.gguf")["rows"] == searched("b.gguf", "fresh.gguf")["rows"]


def test_a_search_resumes_from_every_later_stage_and_once_finished(monkeypatch):
    expected = searched(out="fresh.gguf") | {"output": None}
    stages = [(searching, "write"), (proving, "measure"), (proving, "store_measurement")]
    for owner, name in [*stages, (envelopes.provenance, "add_measurement"), (page, "write_report")]:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            before_call(patch, owner, name, interrupt)
            ablation.run_search(
                "a.gguf", "out.gguf", repair="linear", maximize="bytes", blocks=[1, 2], recall_ctx=0, **USUAL
            )
    with monkeypatch.context() as patch:
        forbid_work(patch)
        assert searched() | {"output": None} == expected
        with pytest.raises(SurgeryError, match="from a search with other options"):
            searched(max_kld=4)
    kept = Path("out-search/search.json").read_bytes()
    with pytest.raises(SurgeryError, match="from a search with other options"):
        searched(blocks=[0])

    assert Path("out-search/search.json").read_bytes() == kept
    assert [len(r["measurements"]) for r in json.loads(Path("SURGERY.json").read_bytes())["surgeries"]] == [1, 1]


def test_a_search_says_when_its_text_is_split_anew(capsys):
    searched()
    Path("out.gguf").unlink()
    searched()
    assert "starts again" not in capsys.readouterr().err
    Path("out.gguf").unlink()
    sql("out-search", "UPDATE results SET window = 'x' || window")
    searched()
    assert "starts again" in capsys.readouterr().err


def test_a_store_of_other_numerics_is_refused_and_the_advice_works(monkeypatch):
    rows = mapped()["rows"]
    monkeypatch.setattr("ablation.study.evaluator.NUMERICS_VERSION", 2)
    with pytest.raises(SurgeryError, match=r"move map.sweep\.sqlite away"):
        mapped()
    Path("map/sweep.sqlite").unlink()
    assert mapped()["rows"] == rows


def test_a_store_with_no_numerics_resumes_only_if_its_numbers_come_out_again():
    rows = mapped()["rows"]
    sql("map", "DELETE FROM identity WHERE name LIKE 'numerical%'")
    sql("map", "UPDATE identity SET value = 'tf32' WHERE name LIKE '%precision%'")  # asked for, on a CPU
    sql("map", """UPDATE results SET worst = 'null', sums = '{"positions": 32}' WHERE row = 'attn:2'""")
    shutil.copytree("map", "moved")
    sql("moved", "UPDATE results SET sums = json_set(sums, '$.parent_nll', json_extract(sums, '$.parent_nll') + 0.1)")

    assert mapped()["rows"] == rows
    with pytest.raises(SurgeryError, match="gives other numbers"):
        mapped(out="moved")


def test_the_precision_stored_is_the_one_used(monkeypatch):
    monkeypatch.setattr("engine.devices._count_gpus", lambda: 0)
    mapped(device="auto", device_options={"precision": "tf32"})
    assert sql("map", "SELECT value FROM identity WHERE name LIKE '%precision%'") == [("float32",)]


def test_an_unfinished_download_is_refused_unless_its_zeros_are_meant():
    size = Path("a.gguf").stat().st_size
    os.truncate("a.gguf", size * 2 // 3)
    os.truncate("a.gguf", size)
    for job in (mapped, searched, lambda: scored("b.gguf")):
        with pytest.raises(SurgeryError, match=r"a\.gguf has zeros .* unfinished download"):
            job()
    assert not Path("map").exists()
    assert mapped(allow_zeros=True)["rows"]


def test_a_cut_of_zeros_and_a_parent_at_chance_are_pointed_out(capsys):
    surgery.remove("a.gguf", "attn:1", "zeroed.gguf", form="zeroed")
    (warning,) = mapped("zeroed.gguf")["warnings"]
    assert "output of attn:1 is already zeros" in warning
    assert capsys.readouterr().err.count("no better than chance") == 1


def test_neither_a_copy_nor_a_real_parent_at_chance_certifies(monkeypatch):
    monkeypatch.setattr(verdict, "CERTIFYING_POSITIONS", 128)
    cut()
    Path("copy.gguf").write_bytes(Path("child.gguf").read_bytes() + bytes(32))
    assert scored()["verdict"] == "certified"
    for reference in ("child.gguf", "copy.gguf"):
        (reason,) = scored(reference=reference)["not_certified_because"]
        assert "against itself" in reason
    monkeypatch.setattr(soundness, "_TOY_WEIGHTS", 0)
    (reason,) = scored()["not_certified_because"]
    assert "no better than chance" in reason
    assert all("no better than chance" in document["warnings"][0] for document in (mapped(), searched()))


def barring(name, tokens):
    size = len(ModelFile.open("a.gguf").get("tokenizer.ggml.tokens"))
    bias = np.zeros(size, np.float32)
    bias[tokens] = -np.inf
    return tiny_model(name, "llama", blocks=2, tensors={"output.bias": bias})


@pytest.mark.parametrize("tokens", [[0, ord("e")], slice(10, None)], ids=["two", "all but ten"])
def test_a_token_barred_in_both_models_has_probability_zero(tokens):
    parent = barring("parent.gguf", tokens)
    child = surgery.remove(parent, "attn:1", "child.gguf").path
    measured = scored(child, parent, recall_ctx=128)

    ids = np.array([window.ids for window in Study(parent, None, Settings(**USUAL)).windows.take(128)])
    logits = [np.array([engine.load(m, "cpu").logits(row) for row in ids], float) for m in (parent, child)]
    p, q = (log_softmax(np.delete(side, tokens, 2), 2) for side in logits)
    assert measured["kld"] == pytest.approx((np.exp(p) * (p - q)).sum(2).mean(), rel=1e-4)
    assert (measured["verdict"], measured["passes"]) == ("experimental", True)
    assert measured["perplexity"] is None or measured["perplexity"] < 1e4
    assert measured["top20_kld"] > 0
    assert measured["recall"]["by_distance"]
    sampler = engine.sampling.Sampler(engine.Sampling(5.0, top_k=40, top_p=0.99))
    assert np.isfinite(logits[1][0, 0, [sampler.choose(logits[1][0, 0]) for _ in range(50)]]).all()


def test_a_token_barred_in_the_child_alone_misses_the_bar_but_runs():
    measured = ablation.run_score(barring("child.gguf", [7]), barring("parent.gguf", []), **USUAL)

    assert (measured["verdict"], measured["passes"], measured["kld"]) == ("experimental", False, None)
    assert "infinite" in measured["failure"]
    assert surgery.read_envelope("child.gguf").failed_checks == ("kld",)
    assert "does not run" not in Path("child.gguf.report.html").read_text("utf-8")


def test_a_score_returns_its_passages_and_stores_none_beside_the_model():
    cut()
    assert len(scored()["passages"]) > 1
    surgery.remove("child.gguf", "attn:2", "grandchild.gguf")

    assert not any("parent_choice" in file.read_text() for file in (Path("SURGERY.json"), sidecar_path("child.gguf")))


@pytest.mark.parametrize(
    "damage",
    [{"runtime": None}, {"runtime": []}, {"measurements": None}, {"measurements": [{}]}, {"limits": float("nan")}],
    ids=str,
)
def test_a_damaged_sidecar_is_set_aside(damage):
    cut()
    scored()
    sidecar = sidecar_path("child.gguf")
    sidecar.write_text(json.dumps(json.loads(sidecar.read_bytes()) | damage))

    assert scored(seed=1)["passes"]
    Path(f"{sidecar}.1.old").unlink()


def test_a_score_that_cannot_be_written_keeps_its_work(monkeypatch):
    cut()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_call(patch, envelopes.provenance, "add_measurement", interrupt)
        scored()
    forbid_work(monkeypatch)
    assert scored()["passes"]
    assert not list(scoring.cache_dir().glob("scores/*"))


@pytest.mark.parametrize(
    ("obstacle", "job"),
    [
        ("child.gguf.envelope.json", scored),
        ("child.gguf.report.html", scored),
        ("SURGERY.json", scored),
        ("map/map.csv", mapped),
        ("map/report.html", mapped),
        ("out.gguf.envelope.json", searched),
        ("out-search/report.html", searched),
    ],
)
def test_an_output_that_cannot_be_written_is_found_first(monkeypatch, obstacle, job):
    shutil.copy("b.gguf", "child.gguf")
    Path(obstacle).mkdir(parents=True)
    forbid_work(monkeypatch)
    with pytest.raises(SurgeryError, match=Path(obstacle).name):
        job()


def test_a_search_finds_its_parents_damaged_record_first(monkeypatch):
    Path("elsewhere").mkdir()
    Path("SURGERY.json").write_text("{")
    forbid_work(monkeypatch)
    with pytest.raises(SurgeryError, match="not valid JSON"):
        searched(out="elsewhere/out.gguf")


def test_python_callers_may_give_a_tilde_and_numpy_numbers(monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(Path.cwd()))
    whole, part = np.int64, np.float32
    options = {name: whole(value) for name, value in {"ctx": 32, "positions": 64, "seed": 1, "passages": 1}.items()}
    options |= {"corpus": "~/text.txt", "device": "cpu", "max_kld": part(5), "min_margin_top1": part(0), "memory": 1e8}
    narrowed = {"blocks": np.arange(1, 2), "kv_ctx": whole(64), "error_rate": part(0.25)}

    frame = ablation.run_map("~/a.gguf", out="~/m", exhaustive=np.False_, **narrowed, **options)
    child = surgery.remove("~/a.gguf", "attn:1", "~/c.gguf", evidence="~/m", kv_ctx=whole(64))
    ablation.run_score("~/c.gguf", Path("~/a.gguf"), recall_ctx=whole(0), **options)
    found = ablation.run_search("~/a.gguf", "~/s.gguf", shortlist=whole(2), recall_ctx=0, **narrowed, **options)

    assert replay("~/SURGERY.json", "~/a.gguf", "~/again.gguf", child="c.gguf").sha256 == child.sha256
    assert surgery.read_envelope("~/c.gguf").bar_met
    assert frame.attrs["protocol"]["kv_ctx"] == found["protocol"]["kv_ctx"] == 64
    assert not Path("~").exists()


def test_python_callers_are_held_to_the_range_of_every_option(monkeypatch):
    forbid_work(monkeypatch)
    calls = {
        "map": lambda **options: ablation.run_map("a.gguf", **options),
        "score": lambda **options: ablation.run_score("b.gguf", "a.gguf", **options),
        "search": lambda **options: ablation.run_search("a.gguf", "out.gguf", **options),
    }
    for name, call in calls.items():
        for option in main.commands[name].params:
            if isinstance(kind := option.type, click.IntRange | click.FloatRange):
                for value in [kind.min - 1, "3", float("nan"), True, *([] if kind.max is None else [kind.max + 1])]:
                    with pytest.raises(SurgeryError, match=option.name):
                        call(**USUAL | {option.name: value})
        with pytest.raises(SurgeryError, match="Did you mean positions"):
            call(position=1)
    for wrong in ({"kv_ctx": 0}, {"kv_cache": "half"}, {"dryrun": True}, {"keep_experts": 0}, {"output": 3}):
        with pytest.raises(SurgeryError, match=next(iter(wrong))):
            surgery.remove("a.gguf", "attn:1", **wrong)
    assert sorted(path.name for path in Path().iterdir()) == ["a.gguf", "b.gguf", "text.txt"]


def test_a_second_model_is_refused_and_a_second_number_is_said():
    refused = ablate("score", "-m", "a.gguf", "--model=b.gguf", "--reference", "a.gguf")
    assert refused.exit_code == 2
    assert "--model takes one value, and was given as 'a.gguf' and as 'b.gguf'" in refused.stderr

    text = ["--corpus", "text.txt", "--positions", 32, "--blocks", 1, "--device", "cpu"]
    said = ablate("map", "-m", "a.gguf", "-m", "a.gguf", "--ctx", 64, "--ctx", 32, *text)
    assert said.exit_code == 0
    assert "Only the last, 32, is used" in said.stderr
