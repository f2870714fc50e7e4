"""A fit's passes: what they keep, what a kill costs, where they run, and what each method gains."""

import json
import threading
import time
from dataclasses import replace

import gguf
import numpy as np
import pytest

import engine
from ablation.fit import checkpoints, effort, probing, proof, trials, workplace, writing
from ablation.fit.absorbing import writer_of
from ablation.fit.calibration import Calibrator
from ablation.fit.curvature import Curvature
from ablation.fit.work import WorkFolder
from ablation.measuring import scoring
from ablation.walk import Walk
from engine.encoding.peaks import Peak
from surgery.model_file import ModelFile
from surgery.provenance.replay import replay
from tests.support.clusters import cluster
from tests.support.fitting import FASTEST, QUICK, SHORT, Counter, fit, scaled, size_at, tensors_of
from tests.support.sweeps import ablate
from tests.support.tiny import TOKENS, tiny_model

TYPES = ["--types", "Q4_0,Q8_0"]
PLAIN = ["--no-gradients", *TYPES]


def hashes(document):
    return [file["output"]["sha256"] for file in document["files"]]


@pytest.mark.parametrize("has_room", [True, False])
@pytest.mark.parametrize("variant", ["llama", "gemma4-e"])
def test_wherever_it_is_stopped_it_goes_on_to_the_same_file(tiny, tmp_path, corpus, monkeypatch, variant, has_room):
    parent = tiny(variant)
    options = ["--file-size", size_at(parent, 6), "--ctx", 64, "--positions", 64, "--fit-positions", 256, *PLAIN]
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_SAVES", 1e-9)
    monkeypatch.setattr(workplace, "work_room", lambda _: 1 << 30 if has_room else 0)
    walked, encoded = Counter(monkeypatch, Calibrator, "sums"), Counter(monkeypatch, writing.FileInProgress, "put")
    tried, proved = Counter(monkeypatch, trials.Trial, "take"), Counter(monkeypatch, proof, "prove_child")
    whole = fit(parent, tmp_path / "whole.gguf", corpus, *options)
    needed = {counter: counter.calls for counter in (walked, encoded, tried, proved)}

    # While it prices, while it encodes, before the proof, and while it scores the presets.
    for counter, share in ((walked, 0.4), (encoded, 0.8), (proved, 1), (tried, 1)):
        counter.stop_at = needed[counter] + round(share * needed[counter])
        assert ablate("fit", "-m", parent, "-o", tmp_path / "m.gguf", "--corpus", corpus, *options).exit_code == 130
        assert (tmp_path / "m.gguf").exists() == (counter in (proved, tried))
    resumed = fit(parent, tmp_path / "m.gguf", corpus, *options)

    assert hashes(resumed) == hashes(whole) and resumed["presets"] == whole["presets"]
    assert encoded.calls <= 2 * needed[encoded] + 4, "more than a sublayer was encoded twice"
    if has_room:
        assert walked.calls <= 2 * needed[walked] + 6, "more than a block of each pass was walked twice"
    assert not list(tmp_path.glob(".fit-*"))
    other = ablate("fit", "-m", parent, "-o", tmp_path / "m.gguf", "--corpus", corpus, *options, "--seed", 1)
    assert "from a fit with other options" in other.stderr


def test_the_work_never_takes_a_quarter_of_the_parent(tmp_path, corpus, monkeypatch):
    parent = tiny_model(tmp_path / "parent.gguf", width=256, blocks=6, tensor_type="F16")
    (tmp_path / "out").mkdir()
    seen, write = [], WorkFolder.write_arrays

    def watched(work, name, arrays):
        write(work, name, arrays)
        seen.append((name, sum(path.stat().st_size for path in (tmp_path / "out").rglob("*") if path.is_file())))

    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_SAVES", 1e-9)
    monkeypatch.setattr(WorkFolder, "write_arrays", watched)
    sizes = [parent.stat().st_size // share for share in (3, 2)]
    options = ["--ctx", 64, "--positions", 64, "--fit-positions", 256, "--effort", "quick", *PLAIN]
    fit(parent, tmp_path / "out/m.gguf", corpus, *(f"--file-size={size}" for size in sizes), *options)

    assert any(name.startswith("streams-") for name, _ in seen)
    assert max(size for _, size in seen) <= sum(sizes) + parent.stat().st_size / 4


def test_a_rung_is_the_same_file_alone_or_in_a_ladder(tiny, tmp_path, corpus):
    parent = tiny("granitemoe", blocks=2)
    small, large = (f"--file-size={size_at(parent, bits)}" for bits in (5.5, 7))

    ladder = fit(parent, tmp_path / "a.gguf", corpus, small, large, *QUICK, *PLAIN)

    assert hashes(fit(parent, tmp_path / "b.gguf", corpus, large, *QUICK, *PLAIN)) == hashes(ladder)[1:]


def test_two_workers_of_which_one_is_killed_make_the_same_files(tmp_path, corpus):
    parent = tiny_model(tmp_path / "parent.gguf", width=256, blocks=2)
    options = [*(f"--file-size={size_at(parent, bits)}" for bits in (5.5, 7)), *SHORT, *PLAIN]
    alone, counts = fit(parent, tmp_path / "a.gguf", corpus, *options), []

    with cluster(tmp_path, {}, {}) as (client, workers):

        def kill_midway():
            while not counts or min(counts[-1]) < 8:
                counts.append(list(client.run(lambda dask_worker: dask_worker.state.executed_count).values()))
                time.sleep(0.02)
            workers[0].kill()

        threading.Thread(target=kill_midway, daemon=True).start()
        spread = fit(parent, tmp_path / "b.gguf", corpus, *options, "--scheduler", client.scheduler.address)
        assert workers[0].poll() is not None and workers[1].poll() is None
        compared = [
            json.loads(ablate("compare", *tmp_path.glob("a-*.gguf"), "--reference", parent, *more).stdout)["rows"]
            for folder, where in (("here", []), ("there", ["--scheduler", client.scheduler.address]))
            for more in [
                ["--corpus", corpus, "--ctx", 64, "--positions", 256, "-o", tmp_path / folder, "--json", *where]
            ]
        ]

    assert hashes(spread) == hashes(alone) and spread["presets"] == alone["presets"]
    assert [file["held_out"]["kld"] for file in spread["files"]] == [file["held_out"]["kld"] for file in alone["files"]]
    assert len(compared[0]) == 2 and compared[0] == compared[1]


@pytest.mark.parametrize(
    ("variant", "writers"),
    [
        ("llama", {"attn_output", "ffn_down"}),
        ("granitemoe", {"attn_output", "ffn_down_exps"}),
        ("qwen35moe", {"attn_output", "ssm_out", "ffn_down_exps"}),
        ("gemma3", {None}),  # a norm follows each
    ],
)
def test_the_matrices_that_write_to_the_stream_are_found(tiny, variant, writers):
    network = engine.load(tiny(variant), "cpu").network
    walk, found = Walk(network, [[np.array(TOKENS[:8], np.int32)]], 16), set()
    for step in network.steps:
        writer = writer_of(network, step, walk.streams[0])
        found.add(writer and writer.tensor.split(".")[2])
        assert not writer or writer.gain == pytest.approx(network._residual_scale, rel=0.01)
        walk.take(step)

    assert found == writers


@pytest.mark.parametrize(("variant", "share"), [("llama", 0.92), ("granitemoe", 0.98)])  # tipped routes stay
def test_later_matrices_absorb_earlier_error(tiny, tmp_path, corpus, monkeypatch, variant, share):
    parent = tiny(variant, width=128)
    options = ["--file-size=1G", "--types", "Q4_0", "--no-gradients", *QUICK, "--positions", 1024]

    (following,) = fit(parent, tmp_path / "a.gguf", corpus, *options)["files"]
    monkeypatch.setitem(effort.EFFORTS, "normal", replace(effort.EFFORTS["normal"], follows_child=False))
    (plain,) = fit(parent, tmp_path / "b.gguf", corpus, *options)["files"]

    assert following["held_out"]["kld"] < share * plain["held_out"]["kld"]


@pytest.mark.parametrize(("method", "role", "share"), [("token_weights", "ffn_down", 0.85), ("waves", "attn_q", 0.5)])
def test_each_use_of_the_gradients_gives_a_closer_file(tmp_path, corpus, monkeypatch, method, role, share):
    """Only one matrix is off the grid. The logits feel `ffn_down` only at the quiet tokens, and few directions of Q."""
    pytest.importorskip("torch")
    parent, rng = tmp_path / "parent.gguf", np.random.default_rng(0)
    tensors = {
        name: (rng.integers(-5, 6, values.shape) / 32).astype(np.float32)
        for name, values in tensors_of(tiny_model(parent, blocks=1)).items()
        if values.ndim == 2 and role not in name
    }
    if role == "ffn_down":
        tensors["token_embd.weight"][np.arange(320) % 4 > 0] *= 1024
        tensors["blk.0.attn_output.weight"] /= 64
    else:
        tensors["blk.0.attn_k.weight"][:] = tensors["blk.0.attn_k.weight"][0]
    tiny_model(parent, blocks=1, tensors=tensors)
    options = ["--file-size=1G", "--types", "Q4_0", *QUICK, "--positions", 1024]

    (ours,) = fit(parent, tmp_path / "a.gguf", corpus, *options)["files"]
    monkeypatch.setattr(Curvature, method, {})
    (plain,) = fit(parent, tmp_path / "b.gguf", corpus, *options)["files"]

    assert ours["held_out"]["exact"]["kld"] < share * plain["held_out"]["exact"]["kld"]


def test_the_record_names_its_methods_and_a_weighed_fit_replays(tiny, tmp_path, corpus):
    pytest.importorskip("torch")
    parent = tiny("granitemoe", blocks=2)
    options = [f"--file-size={size_at(parent, 6)}", *QUICK, *TYPES]

    weighed, plain = (fit(parent, tmp_path / f"{len(more)}.gguf", corpus, *options, *more) for more in ([], PLAIN[:1]))

    first, second = (r["recipe"]["encoding"] for r in json.loads((tmp_path / "SURGERY.json").read_bytes())["surgeries"])
    assert first["follows_child"] and "torch" in first["gradients"]["platform"] and second["gradients"] is None
    again = replay(tmp_path / "SURGERY.json", parent, tmp_path / "again.gguf", child="0.gguf", corpus=[corpus])
    assert [again.sha256] == hashes(weighed) != hashes(plain)


def test_a_parent_that_was_trained_on_a_grid_keeps_it(tmp_path, corpus):
    random, plain = np.random.default_rng(0), tensors_of(tiny_model(tmp_path / "parent.gguf", blocks=2))
    grids = {
        name: (random.integers(-5, 6, values.shape) / 64).astype(np.float32)
        for name, values in plain.items()
        if values.ndim == 2
    }
    parent = tiny_model(tmp_path / "parent.gguf", blocks=2, tensors=grids)

    (file,) = fit(parent, tmp_path / "m.gguf", corpus, f"--file-size={size_at(parent, 4.6)}", *QUICK, *PLAIN)["files"]

    child = ModelFile.open(tmp_path / "m.gguf")
    assert file["held_out"]["exact"]["kld"] < 1e-9
    for name, values in grids.items():
        np.testing.assert_array_equal(child.values(name), values)
        assert not np.array_equal(gguf.dequantize(gguf.quantize(values, child.tensors[name].type), 2), values)


def test_loud_inputs_beyond_the_sample_still_bar_a_type(tmp_path, corpus, monkeypatch):
    parent = scaled(tmp_path / "p.gguf", "llama", {"blk.1.ffn_up.weight": 1e5, "blk.1.ffn_down.weight": 1e-5}, blocks=2)
    sums = Calibrator.sums

    def quiet_sample(calibrator, sublayer, wanted):
        hessians, totals = sums(calibrator, sublayer, wanted)
        is_sample = calibrator.span == effort.ROUGH_SPAN
        return hessians, {name: one._replace(peak=Peak()) if is_sample else one for name, one in totals.items()}

    monkeypatch.setattr(Calibrator, "sums", quiet_sample)
    options = ["--corpus", corpus, f"--file-size={size_at(parent, 6)}", *QUICK, "--no-gradients", "--types", "Q4_1"]
    result = ablate("fit", "-m", parent, "-o", tmp_path / "m.gguf", *options, "--json")

    (file,) = json.loads(result.stdout)["files"]
    assert "Choosing again" in result.stderr and file["held_out"]["overflows"] == []
    assert {tensor["name"]: tensor["type"] for tensor in file["tensors"]}["blk.1.ffn_down.weight"] != "Q4_1"


def test_a_probe_with_no_router_after_it_keeps_its_own_kld(tiny):
    network, names = engine.load(tiny("granitemoe", blocks=3), "cpu").network, {}
    for block in range(3):
        names["ffn_up_exps", block] = [f"blk.{block}.ffn_up_exps.weight"]
    even = dict.fromkeys([*(name for (name,) in names.values()), *(f"mlp:{block}" for block in range(3))], 1.0)

    rates = probing.rates_of(network, names, [0.04, 0.03, 0.02, 0.001], even, even)

    assert rates.power < 0.8 and rates.per_error["blk.2.ffn_up_exps.weight"] > 0.02 * sum(rates.per_error.values())


def test_a_bar_that_nothing_clears_leaves_no_hidden_file(tiny, tmp_path, corpus):
    options = ["--corpus", corpus, "--max-kld", 1e-9, *QUICK, "--effort", "quick", *PLAIN]

    result = ablate("fit", "-m", tiny(blocks=2), "-o", tmp_path / "m.gguf", *options)

    assert "no file clears the bar" in result.stderr and [path.name for path in tmp_path.iterdir()] == ["m-fit"]


def test_a_quick_fit_measures_exactly_only_a_file_that_could_be_certified(tiny, tmp_path, corpus, monkeypatch):
    parent = tiny()
    options = ["--file-size", size_at(parent, 6), *FASTEST, "--no-presets", "--min-margin-top1", 0]

    def measured(name, bar):
        return fit(parent, tmp_path / f"{name}.gguf", corpus, *options, "--max-kld", bar)["files"][0]["held_out"]

    brief = measured("brief", 10)
    monkeypatch.setattr(scoring, "CERTIFYING_POSITIONS", brief["positions"])
    near, far = measured("near", 10), measured("far", 1e-9)

    assert brief["passes"] and "exact" not in brief and brief["verdict"] == "experimental"
    assert near["passes"] and near["exact"]["kld"] != near["llama_cpp"]["kld"] == near["kld"] == far["kld"]
    assert not far["passes"] and "exact" not in far and "it misses the bar" in far["not_certified_because"]
    assert "in exact arithmetic" not in (tmp_path / "far-fit" / "report.html").read_text("utf-8")
