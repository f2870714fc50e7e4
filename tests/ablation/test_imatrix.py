import json
import subprocess

import gguf
import numpy as np
import pytest

import ablation
import surgery
from ablation.importance import add_importance, no_importance
from ablation.measuring import imatrix
from ablation.settings import Settings
from ablation.study import Study
from ablation.study.models import open_networks
from surgery.model_file import ModelFile
from testkit import llama_cpp
from testkit.imatrix import differences, on_peer_windows, peer_command, read_imatrix
from tests.support.sweeps import ablate, corpus_file
from tests.support.tiny import EVERY_VARIANT

OPTIONS = ("--corpus", "text.txt", "--ctx", 64, "--device", "cpu")


@pytest.fixture(autouse=True)
def text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return corpus_file(tmp_path / "text.txt", 1500)


def make(model, *options):
    result = ablate("imatrix", "-m", model, *OPTIONS, *options)
    assert result.exit_code == 0, result.stderr
    return result


@pytest.mark.parametrize("variant", ["llama", "phi3", "gemma4-e", "qwen3moe", "gemma4-moe", "granitemoe-shared"])
def test_it_covers_llama_imatrixs_tensors_with_its_values(tiny, text, tmp_path, variant):
    # llama.cpp's GELU is a half-precision table, which would send a token near a tie to another of Gemma's experts.
    model = tiny(variant, keys={"expert_used_count": 4}) if variant == "gemma4-moe" else tiny(variant)
    with_output = variant == "llama"
    command = peer_command(llama_cpp.program("llama-imatrix"), model, text, tmp_path / "theirs.gguf", 64, 4)
    exact = ["-b", "64", "-t", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    subprocess.run([*command, *exact, *["--process-output"] * with_output], check=True, capture_output=True)
    theirs = read_imatrix(tmp_path / "theirs.gguf")
    ours = on_peer_windows(open_networks([model], Settings(device="cpu"))[0], text, 64, 4, with_output)
    make(model, *["--process-output"] * with_output)

    assert max(values.max() for values in differences(ours, theirs).values()) < 0.01
    written = read_imatrix(tmp_path / "imatrix.gguf")
    assert {name: x.shape for name, x in written.items()} == {name: x.shape for name, x in theirs.items()}


def test_llama_quantize_takes_it_for_a_type_that_demands_one(tiny, tmp_path):
    model = tiny("qwen3moe", width=256, blocks=1)
    options = ("--tensor-type", "ffn_down_exps=iq2_xxs")  # the others take far longer to set up
    with pytest.raises(llama_cpp.LlamaCppError, match="importance matrix"):
        llama_cpp.quantize(model, tmp_path / "without.gguf", "Q8_0", *options)
    assert f"llama-quantize --imatrix imatrix.gguf {model} " in make(model).stdout
    written = llama_cpp.quantize(model, tmp_path / "with.gguf", "Q8_0", "--imatrix", "imatrix.gguf", *options)

    assert ModelFile.open(written).tensors["blk.0.ffn_down_exps.weight"].type.name == "IQ2_XXS"
    assert ModelFile.open(written).get("quantize.imatrix.dataset") == "text.txt"


@pytest.mark.parametrize("variant", EVERY_VARIANT)
def test_every_matrix_that_llama_quantize_plans_has_an_entry(tiny, tmp_path, variant):
    make(tiny(variant), "--positions", 64)
    planned = set(llama_cpp.planned_types(tiny(variant), "Q8_0")) - {"token_embd.weight", "output.weight"}

    covered = {name.removesuffix(".in_sum2") for name in read_imatrix(tmp_path / "imatrix.gguf")}
    assert planned and planned - covered <= {"per_layer_token_embd.weight"}


@pytest.mark.parametrize(
    ("variant", "options", "named"),
    [
        ("qwen35moe-mtp", {}, "(blk.4.*)"),
        ("deepseek2-mtp", {}, "(blk.4.*)"),
        ("gemma4-e-full", {"blocks": 6}, "(blk.3.attn_k, blk.3.attn_v, "),
        ("gemma3", {"blocks": 1, "tensors": {"v.blk.0.attn_q.weight": np.ones((8, 256))}}, "(v.*)"),
    ],
)
def test_llama_quantize_takes_what_text_does_not_run_through(tiny, tmp_path, variant, options, named):
    model = tiny(variant, width=256, tensor_type="F16", **options)
    result = make(model, "--positions", 64, "--json")
    written = llama_cpp.quantize(model, tmp_path / "small.gguf", "Q2_K_S", "--imatrix", "imatrix.gguf")

    assert named in result.stderr and named in json.loads(result.stdout)["warnings"][-1]
    for tensor in gguf.GGUFReader(written).tensors:
        weights = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert np.isfinite(weights).all() and weights.any(), tensor.name


@pytest.mark.parametrize("name", ["imatrix.gguf", "imatrix.gguf.state.npz"])
def test_a_file_that_appears_during_the_run_is_left_alone(tiny, tmp_path, monkeypatch, name):
    def intruding(*arguments):
        add_importance(*arguments)
        (tmp_path / name).write_text("notes")

    monkeypatch.setattr(imatrix, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(imatrix, "add_importance", intruding)
    result = ablate("imatrix", "-m", tiny(), *OPTIONS, "--positions", 64, "--overwrite")

    assert (tmp_path / name).read_text() == "notes"
    assert result.exit_code == (name == "imatrix.gguf"), result.stderr


def test_the_file_sums_every_window_of_a_chat_corpus_and_a_tied_head(tiny, tmp_path):
    template = "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}"
    model = tiny("qwen3", keys={"tokenizer.chat_template": template})
    turns = [{"messages": [{"role": "user", "content": f"What is {n} times {n}?"}]} for n in range(9)]
    (tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, turns)))
    options = {"corpus": "chat.jsonl", "ctx": 64, "device": "cpu"}
    summary = ablation.run_imatrix(model, "chat.gguf", process_output=True, **options)
    study = Study(model, None, Settings(**options))
    expected = no_importance(study.network, True)
    for window in study.windows:
        add_importance(study.network, [window.ids], 64, expected)

    written = read_imatrix(tmp_path / "chat.gguf")
    assert "[user]" in study.tokenizer.decode(study.windows[0].ids.tolist())
    assert written["token_embd.weight.counts"] == summary["protocol"]["positions"] == study.windows.positions
    for name, importance in expected.items():
        np.testing.assert_allclose(written[f"{name}.in_sum2"], importance.sums[0], rtol=1e-5)


def test_a_stopped_run_leaves_no_imatrix_and_resumes_to_the_same_bytes(tiny, tmp_path, monkeypatch):
    model, batches = tiny("granitemoe"), []

    def stopping(*arguments):
        add_importance(*arguments)
        batches.append(1)
        if len(batches) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(imatrix, "windows_per_batch", lambda *_, **__: 2)
    make(model, "--positions", 640, "-o", "whole.gguf")
    monkeypatch.setattr(imatrix, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(imatrix, "add_importance", stopping)

    assert ablate("imatrix", "-m", model, *OPTIONS, "--positions", 640).exit_code == 130
    assert not (tmp_path / "imatrix.gguf").exists()
    assert "another model, text or options" in ablate("imatrix", "-m", model, *OPTIONS, "--seed", 1).stderr
    assert "Going on from window 4" in make(model, "--positions", 640).stderr
    assert (tmp_path / "imatrix.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["imatrix.gguf", "text.txt", "whole.gguf"]


def test_a_run_that_is_killed_just_after_writing_is_finished_by_the_same_command(tiny, tmp_path, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(imatrix, "SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(imatrix._SavedSums, "discard", killed)
        assert ablate("imatrix", "-m", tiny(), *OPTIONS, "--positions", 128).exit_code == 130
    written = (tmp_path / "imatrix.gguf").read_bytes()
    monkeypatch.setattr(imatrix, "add_importance", killed)
    for other in (["--positions", 192], ["--positions", 128, "--seed", 1], ["--positions", 128, "--process-output"]):
        assert "Add --overwrite" in ablate("imatrix", "-m", tiny(), *OPTIONS, *other).stderr
    assert (tmp_path / "imatrix.gguf.state.npz").exists()

    assert json.loads(make(tiny(), "--positions", 128, "--json").stdout)["protocol"]["positions"] == 128
    assert (tmp_path / "imatrix.gguf").read_bytes() == written
    assert sorted(path.name for path in tmp_path.iterdir()) == ["imatrix.gguf", "text.txt"]


def test_the_next_command_replaces_no_file(tiny, tmp_path):
    assert make(tiny(), "--positions", 64).stdout.endswith(" quantised.gguf Q4_K_M\n")
    (tmp_path / "quantised.gguf").touch()

    assert make(tiny(), "--positions", 64, "-o", "quantised-2.gguf").stdout.endswith(" quantised-3.gguf Q4_K_M\n")


def test_it_names_unreached_experts_and_is_evidence_whose_text_a_score_leaves_out(tiny):
    router = np.random.default_rng(0).normal(size=(4, 64))
    router[1:] = router[1]  # a tie goes to the lower expert, so the last is never among the best two
    model = tiny("granitemoe", tensors={"blk.2.ffn_gate_inp.weight": router})
    result = make(model, "--positions", 512, "--json")
    surgery.remove(model, [], "child.gguf", keep_experts=3, evidence="imatrix.gguf")
    score = ablation.run_score("child.gguf", model, corpus="text.txt", ctx=64, device="cpu", recall_ctx=0)

    assert json.loads(result.stdout)["unreached"] == ["expert:2.3"]
    assert "never reached 1 of the experts (expert:2.3)" in result.stderr
    assert json.loads(gguf.GGUFReader("imatrix.gguf").fields["gguf-surgery.summary"].contents())["unreached"]
    assert score["held_out"]
    assert score["positions"] <= score["corpus"]["tokens"] - 512


def test_no_input_is_replaced_and_an_imatrix_only_when_asked(tiny, text, tmp_path):
    model = tmp_path / "model.gguf"
    model.write_bytes(tiny().read_bytes())
    make(model)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for options, message in {
        (): "Add --overwrite",
        ("-o", model, "--overwrite"): "is not an imatrix",
        ("-o", text, "--overwrite"): "is not an imatrix",
        ("-o", "new.gguf", "--memory", "10K"): "Raise --memory",
        ("-o", "missing/new.gguf"): "does not exist",
    }.items():
        result = ablate("imatrix", "-m", model, *OPTIONS, *options)
        assert (result.exit_code, message in result.stderr) == (1, True), result.stderr

    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    make(model, "--overwrite", "--positions", 64)
    assert read_imatrix(tmp_path / "imatrix.gguf")["blk.0.attn_q.weight.counts"] == 64


def test_values_that_are_not_finite_are_refused(tiny, tmp_path):
    model = tiny(tensors={"blk.1.attn_v.weight": np.full((32, 64), np.nan)})

    assert "not finite by blk.1.attn_output" in ablate("imatrix", "-m", model, *OPTIONS).stderr
    assert not (tmp_path / "imatrix.gguf").exists()
