"""Real processes, really killed."""

import json
import signal
import sqlite3
from contextlib import closing

import pytest

from ablation.sweep.store import open_store
from surgery.anatomy.cuts import parse_cuts
from surgery.provenance.evidence import cautions
from tests.support.clusters import cluster
from tests.support.safetensors_model import safetensors_model
from tests.support.sweeps import ablate, corpus_file, graded_model, run_map, start_map, wait_for
from tests.support.tiny import tiny_model


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    model, corpus = graded_model(folder / "graded.gguf"), corpus_file(folder / "text.txt", 8000)
    return ["-m", model, "--corpus", corpus, "--ctx", 64, "--memory", "700K", "--device", "cpu"]


@pytest.fixture(scope="module")
def unbroken(arguments, tmp_path_factory):
    return run_map(*arguments, "--out", tmp_path_factory.mktemp("unbroken"))


def saved(folder):
    try:
        with closing(sqlite3.connect(f"file:{folder / 'sweep.sqlite'}?mode=ro", uri=True)) as database:
            return database.execute("SELECT count(*) FROM results").fetchone()[0]
    except sqlite3.OperationalError:
        return 0


def test_a_sweep_killed_twice_ends_with_the_unbroken_numbers(arguments, unbroken, tmp_path):
    for results in (5, 60):
        with start_map(*arguments, "--out", tmp_path) as process:
            wait_for(lambda results=results: saved(tmp_path) >= results, process)
            process.kill()
        assert not (tmp_path / "map.json").exists() or json.loads((tmp_path / "map.json").read_text())["partial"]

    assert run_map(*arguments, "--out", tmp_path) == unbroken
    assert {row["status"] for row in unbroken["rows"]} == {"complete", "stopped"}


def test_ctrl_c_leaves_a_partial_map(arguments, unbroken, tmp_path):
    with start_map(*arguments, "--out", tmp_path) as process:
        wait_for(lambda: saved(tmp_path) >= 60, process)
        process.send_signal(signal.SIGINT)
        messages = process.communicate()[1]

    partial = json.loads((tmp_path / "map.json").read_text())
    row = next(row for row in partial["rows"] if row["cut"] == "attn:1")
    assert (process.returncode, partial["partial"], row["status"], row["passes"]) == (130, True, "partial", False)
    assert 0 < row["positions"] < partial["protocol"]["positions"]
    assert "partial map" in messages
    assert cautions({"rows": [row]}, parse_cuts("attn:1")) == ["The map has not finished attn:1."]
    assert run_map(*arguments, "--out", tmp_path) == unbroken


def test_a_second_process_is_refused(arguments, tmp_path):
    with open_store(tmp_path, {}), start_map(*arguments, "--out", tmp_path) as process:
        assert "another process is sweeping" in process.communicate()[1]


def test_a_store_from_a_later_release_or_a_damaged_one_is_left_alone(arguments, tmp_path):
    with closing(sqlite3.connect(tmp_path / "sweep.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    assert "format version 99" in ablate("map", *arguments, "--out", tmp_path).stderr

    (tmp_path / "sweep.sqlite").write_text("not a database, " * 100)
    assert "file is not a database" in ablate("map", *arguments, "--out", tmp_path).stderr
    assert (tmp_path / "sweep.sqlite").read_text() == "not a database, " * 100


def test_a_cluster_that_loses_a_worker_gives_the_local_numbers(arguments, unbroken, tmp_path):
    with cluster(tmp_path, {}, {}) as (client, workers):
        with start_map(*arguments, "--out", tmp_path / "map", "--scheduler", client.scheduler.address) as process:
            wait_for(lambda: saved(tmp_path / "map") >= 60, process)
            executed = client.run(lambda dask_worker: dask_worker.state.executed_count)
            wait_for(lambda: all(client.processing().values()), process)
            workers[0].kill()
            messages = process.communicate()[1]
        assert process.returncode == 0, messages

    assert min(executed.values()) > 1, "both workers had taken part"
    assert json.loads((tmp_path / "map" / "map.json").read_text()) == unbroken


def test_a_worker_reads_a_checkpoint_where_it_lies(arguments, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("surgery.sources.importer.cached.cache_dir", lambda: tmp_path / "cache")
    options = [*arguments[2:], "-m", safetensors_model(tmp_path / "Tiny", tiny("llama")), "--blocks", 1, "--json"]
    with cluster(tmp_path, {}) as (client, _):
        remote = ablate("map", *options, "--out", tmp_path / "remote", "--scheduler", client.scheduler.address)

    assert remote.exit_code == 0, remote.stderr
    assert json.loads(remote.stdout) == json.loads(ablate("map", *options, "--out", tmp_path / "local").stdout)
    assert not list(tmp_path.rglob("Tiny.gguf"))


def test_a_worker_with_another_model_is_refused(arguments, tmp_path):
    tiny_model(tmp_path / "graded.gguf", seed=1)
    with cluster(tmp_path, {"GGUF_SURGERY_MODELS": str(tmp_path)}) as (client, _):
        result = ablate("map", *arguments, "--out", tmp_path / "map", "--scheduler", client.scheduler.address)

    assert result.exit_code == 1
    assert "graded.gguf is another model" in result.stderr
