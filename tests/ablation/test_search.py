import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.special import log_softmax

import engine
from ablation.cli import main
from ablation.repair import fit_repairs
from ablation.search.forecast import forecast
from ablation.search.options import Objective, SearchOptions
from ablation.search.run import search, split_for_search
from ablation.search.space import Space, named_variants
from ablation.study import Settings, Study
from ablation.sweep import runner
from surgery.anatomy.cuts import Cut
from surgery.plan.edits import Remove, Replace
from surgery.provenance import find_record
from surgery.provenance.replay import read_matrices, replay
from testkit import llama_cpp
from tests.support.sweeps import corpus_file, damped_model

BAR = {"max_kld": 0.01, "min_margin_top1": 0.5}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return corpus_file(tmp_path_factory.mktemp("corpus") / "text.txt", 12_000)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return damped_model(tmp_path_factory.mktemp("graded") / "graded.gguf")


def settings(corpus, **changes):
    return {"corpus": corpus, "ctx": 64, "positions": 256, "device": "cpu", **BAR, **changes}


def ablate(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments), "--device", "cpu"], catch_exceptions=False)


def ablate_search(model, corpus, out, *options):
    text = ("--corpus", corpus, "--ctx", 64, "--positions", 256, "--max-kld", 0.01, "--min-margin-top1", 0.5)
    return ablate("search", "-m", model, "-o", out, *text, *options)


def every_set(model, chosen_settings, objective, folder):
    """The saving and row of every set of cuts, each measured in full."""
    study = Study(model, None, Settings(**chosen_settings))
    space, parts = Space(study.network, objective), split_for_search(study, None, None)[0]
    options = []
    for block in study.network.anatomy.blocks:
        moves = [move for move in space.moves if move.cut.block == block.index]
        attentions, mlps, whole = ([(m,) for m in moves if m.cut.kind == kind] for kind in ("attn", "mlp", "block"))
        options.append([a + m for a, m in product([(), *attentions], [(), *mlps])] + whole)
    sets = [cuts for cuts in (sum(parts, ()) for parts in product(*options)) if space.saving(cuts) > 0]
    repairs = fit_repairs(study.network, parts.calibration, study.ctx, range(len(options)), folder)
    variants = named_variants(sets, repairs)
    with study.evaluator(folder) as evaluator:
        sweep = evaluator.sweep(variants, parts.select, None)
        sweep.run(evaluator.runner, "Brute force")
        return [(cuts, space.saving(cuts), sweep.row(name)) for cuts, name in zip(sets, variants, strict=True)]


@pytest.mark.parametrize(
    ("maximize", "repair", "blocks", "positions"),
    [("kv", "none", 6, 2048), ("kv", "linear", 5, 256), ("bytes", "none", 3, 256), ("flops", "linear", 3, 256)],
)
def test_it_finds_the_set_that_brute_force_finds(corpus, tmp_path, maximize, repair, blocks, positions):
    model, objective = damped_model(tmp_path / "m.gguf", blocks=blocks), Objective(maximize=maximize, repair=repair)
    text = {"positions": positions, "ctx": 256}
    everything = every_set(model, settings(corpus, **text), objective, tmp_path / "state")
    klds = sorted(row["kld"] for _, _, row in everything)

    for share in (0.15, 0.5):
        bar = klds[int(share * len(klds))]
        passing = [item for item in everything if item[2]["kld"] <= bar]
        best, saving, row = max(passing, key=lambda item: (item[1], -item[2]["kld"]))
        chosen = settings(corpus, max_kld=bar, min_margin_top1=0, **text)
        options = {**chosen, **vars(objective), "folder": tmp_path / "state", "recall_ctx": 0}
        found = search(SearchOptions(model, tmp_path / f"{share}.gguf", **options))

        assert len(best) > 1, "a map would have found this"
        assert (found["choice"]["saving"], found["choice"]["kld"]) == (saving, row["kld"])
        assert found["sets_measured"] < len(everything)
        if maximize == "kv":  # elsewhere block:N and attn:N,mlp:N may tie
            assert found["choice"]["cuts"] == [str(move.cut) for move in best]
            assert found["choice"]["repaired"] == [move.cut.block for move in best if move.repaired]


def test_a_stated_saving_is_reached_at_the_least_kld_even_past_the_bar(model, corpus, tmp_path):
    strict = settings(corpus, max_kld=1e-6)
    everything = every_set(model, strict, Objective(), tmp_path / "state")
    found = search(SearchOptions(model, tmp_path / "out.gguf", saving="50%", folder=tmp_path / "state", **strict))

    assert len(found["choice"]["cuts"]) == 3
    assert found["choice"]["kld"] == min(row["kld"] for cuts, _, row in everything if len(cuts) >= 3)
    assert not found["held_out"]["passes"]


def test_the_margin_alone_can_decide_the_choice(model, corpus, tmp_path):
    everything = every_set(model, settings(corpus), Objective(), tmp_path / "state")
    margin = max(row["margin_top1"] for cuts, _, row in everything if len(cuts) == 4)
    chosen = settings(corpus, max_kld=100, min_margin_top1=margin)
    found = search(SearchOptions(model, tmp_path / "out.gguf", folder=tmp_path / "state", **chosen))

    assert found["choice"]["saving"] == max(saving for _, saving, row in everything if row["margin_top1"] >= margin)
    assert found["nearest_miss"]["margin_top1"] < margin


@pytest.fixture(scope="module")
def searched(model, corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("searched") / "out.gguf"
    result = ablate_search(model, corpus, out, "--repair", "linear", "--form", "stock")
    assert result.exit_code == 0, result.output
    return out, json.loads((out.parent / "out-search" / "search.json").read_text()), result.stdout


def test_the_result_is_written_scored_and_documented(model, searched):
    out, found, text = searched
    envelope = json.loads(Path(f"{out}.envelope.json").read_text())
    record = find_record(out, found["output"]["sha256"])

    assert envelope["measurements"] == record["measurements"] == [found["held_out"]]
    assert found["held_out"]["held_out"]
    assert record["recipe"]["repaired"] == found["choice"]["repaired"] != []
    assert record["evidence"]["rows"][0]["kld"] == found["choice"]["kld"] != found["held_out"]["kld"]
    assert [record[name] for name in ("bytes_freed", "kv_bytes_freed")] == [
        found["choice"][name] for name in ("bytes_freed", "kv_bytes_freed")
    ]
    assert text.count("chosen") == 1
    assert str(out.parent) not in json.dumps([found, envelope, record])


def test_each_frontier_trades_kld_for_saving_and_repair_lowers_it(searched):
    frontier = searched[1]["frontier"]
    plain, repaired = ({p["saving"]: p for p in frontier if p["repair"] == kind} for kind in ("none", "linear"))

    for lane in (plain, repaired):
        assert list(lane) == sorted(lane)
        assert [p["kld"] for p in lane.values()] == sorted(p["kld"] for p in lane.values())
        assert not list(lane.values())[-1]["passes"], "the frontier should show the first miss"
    assert not any(point["repaired"] for point in plain.values())
    assert all(repaired[saving]["kld"] <= plain[saving]["kld"] for saving in plain)
    assert any(repaired[saving]["kld"] < plain[saving]["kld"] for saving in plain)


def test_the_three_texts_are_disjoint_and_a_later_score_avoids_two(model, corpus, searched):
    study = Study(model, None, Settings(**settings(corpus)))
    parts, record = split_for_search(study, None, None)[0], find_record(searched[0], searched[1]["output"]["sha256"])
    unused = {window.span for window in study.windows.without(record["evidence"]["corpus"]["fingerprint"])}
    fit, select, held_out = (
        {window.span for window in part} for part in (parts.calibration, parts.select, parts.held_out.windows)
    )

    assert len(fit | select | held_out) == len(fit) + len(select) + len(held_out)
    assert held_out <= unused
    assert not (fit | select) & unused


def test_the_envelope_is_of_the_written_file_as_llama_cpp_runs_it(model, corpus, searched):
    out, found, _ = searched
    klds = []
    for window in split_for_search(Study(model, None, Settings(**settings(corpus))), None, None)[0].held_out.windows:
        p, q = (log_softmax(llama_cpp.logits(path, window.ids).astype(float), 1) for path in (model, out))
        klds += (np.exp(p) * (p - q)).sum(1).tolist()

    assert found["held_out"]["kld"] == pytest.approx(np.mean(klds), rel=0.01)
    assert llama_cpp.kv_bytes(model, 4096) - llama_cpp.kv_bytes(out, 4096) == found["choice"]["kv_bytes_freed"] > 0


def test_the_recipe_replays_with_the_saved_matrices(model, searched, tmp_path):
    out, found, _ = searched
    matrices = read_matrices(out.parent / "out-search" / "out-matrices.npz")

    again = replay(out.parent / "SURGERY.json", model, tmp_path / "again.gguf", repairs=matrices)

    assert again.sha256 == found["output"]["sha256"]


def test_when_nothing_passes_it_shows_the_nearest_miss_and_writes_no_model(model, corpus, tmp_path):
    result = ablate_search(model, corpus, tmp_path / "out.gguf", "--max-kld", 1e-7, "--json")
    found = json.loads(result.stdout)

    assert result.exit_code == 1
    assert found["choice"] is found["output"] is None
    assert found["nearest_miss"]["cuts"] == found["rows"][0]["cuts"]
    assert f"nearest miss is {found['rows'][0]['cuts'][0]}" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["out-search"]


def test_a_miss_on_held_out_text_is_said(model, corpus, tmp_path):
    for seed in range(20):  # the first split in which the held-out text is the harder
        chosen, folder = settings(corpus, seed=seed), tmp_path / str(seed)
        first = search(SearchOptions(model, tmp_path / f"{seed}.gguf", folder=folder, recall_ctx=0, **chosen))
        if first["held_out"]["kld"] > first["choice"]["kld"]:
            break
    bar = (first["held_out"]["kld"] + first["choice"]["kld"]) / 2

    result = ablate_search(model, corpus, tmp_path / "out.gguf", "--max-kld", bar, "--seed", seed, "--folder", folder)

    assert "misses the bar on the held-out text" in result.stdout
    assert json.loads((tmp_path / "out.gguf.envelope.json").read_text())["quality"]["checks"]["kld"] == "fail"


@pytest.mark.parametrize("stage", ["selecting", "proving"])
def test_a_killed_search_resumes_to_the_same_result(model, corpus, searched, tmp_path, monkeypatch, stage):
    options = SearchOptions(model, tmp_path / "out.gguf", repair="linear", form="stock", **settings(corpus))
    real_job, jobs = runner.run_job, []

    def job(network, reference, job):
        if (len(jobs) == 2 and stage == "selecting") or (reference and stage == "proving"):
            raise KeyboardInterrupt
        jobs.append({name for group in job.groups for name in group})
        return real_job(network, reference, job)

    monkeypatch.setattr(runner, "run_job", job)
    with pytest.raises(KeyboardInterrupt):
        search(options)
    before, jobs, stage = set().union(*jobs), [set()] * 3, None
    monkeypatch.setattr("ablation.repair._fit", lambda *_: pytest.fail("the repairs were fitted again"))
    search(options)

    assert json.loads((options.results_folder / "search.json").read_text()) == searched[1]
    assert before
    assert not before & set().union(*jobs)


def test_another_fit_never_reads_the_first_ones_results(model, corpus, tmp_path):
    def rows(name, folder, fit_positions):
        options = {"folder": tmp_path / folder, "fit_positions": fit_positions, "blocks": [1], "recall_ctx": 0}
        return search(SearchOptions(model, tmp_path / name, repair="linear", **settings(corpus), **options))["rows"]

    assert rows("a.gguf", "shared", 128) != rows("b.gguf", "shared", 1024) == rows("c.gguf", "fresh", 1024)


def test_a_repair_that_does_not_help_is_left_out(model, corpus, tmp_path, monkeypatch):
    noise = np.random.default_rng(0).normal(0, 0.2, (64, 64)).astype(np.float32)
    monkeypatch.setattr("ablation.repair.Regression.solve", lambda _: noise)

    found = search(SearchOptions(model, tmp_path / "out.gguf", repair="linear", **settings(corpus)))

    assert found["choice"]["cuts"]
    assert found["choice"]["repaired"] == []


@pytest.mark.parametrize(
    ("variant", "options", "message"),
    [
        ("qwen3", ["--repair", "linear", "--form", "stock"], "only in a dense llama"),
        ("llama", ["--repair", "linear", "--form", "zeroed"], "frees any KV"),
        ("llama", ["--saving", "101%"], "out of reach"),
        ("llama", ["--saving", "0.1"], "a share such as 10%"),
        ("llama", ["--blocks", "9"], "out of range"),
        ("llama", ["--positions", 10**7], "each of the 3 parts"),
        ("llama", ["--task", "absent.jsonl"], "is not a file"),
        ("llama", ["--recall-ctx", 257], "--recall-ctx"),
    ],
)
def test_a_hopeless_request_is_refused_before_any_work(tiny, corpus, tmp_path, variant, options, message):
    result = ablate_search(tiny(variant), corpus, tmp_path / "out.gguf", *options)

    assert result.exit_code == 1
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


def test_the_output_is_never_the_input(model, corpus):
    assert "is the input" in ablate_search(model, corpus, model).stderr


def test_savings_are_net_and_for_the_form(tiny):
    llama, qwen = (engine.load(tiny(variant), "cpu").network for variant in ("llama", "qwen3"))
    space, cut = Space(llama, Objective(maximize="bytes", repair="linear")), Cut("attn", 1)
    plain, repaired = space.savings((Remove(cut),)), space.savings((Replace(cut),))

    assert plain["bytes_freed"] == 4 * 64 * (64 + 32 + 32 + 64)
    assert plain["bytes_freed"] - repaired["bytes_freed"] == 64 * 2 * 34
    assert plain["flops_freed"] == 2 * 64 * (64 + 32 + 32 + 64) + 4 * 2048 * 64
    assert plain["flops_freed"] - repaired["flops_freed"] == 2 * 64 * 64
    # llama.cpp needs all of a qwen3 block or none of it.
    for maximize in ("kv", "flops"):
        assert {move.cut.kind for move in Space(qwen, Objective(maximize=maximize, form="stock")).moves} == {"block"}


@pytest.mark.parametrize(
    ("maximize", "typed", "amount"), [("kv", "25 %", 524_288), ("kv", "1.5MiB", 1_572_864), ("flops", "20k", 20_000)]
)
def test_a_saving_is_read_as_users_type_it(tiny, maximize, typed, amount):
    assert Space(engine.load(tiny(), "cpu").network, Objective(maximize=maximize, saving=typed)).target == amount


def test_the_forecast_learns_that_two_cuts_clash():
    a, b, c, d = (Remove(Cut("attn", block)) for block in range(4))
    measured = {(a,): 0.01, (b,): 0.01, (c,): 0.01, (d,): 0.01, (a, b): 0.04, (a, c): 0.02, (c, d): 0.02}

    (clashing, peaceful), _ = forecast(measured, [(a, b, d), (a, c, d)])

    assert clashing > 1.15 * peaceful
