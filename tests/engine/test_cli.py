import json
import re
import shutil

import pytest
from click.testing import CliRunner

import engine
import surgery
from engine.cli import main
from surgery.model_file import ModelFile
from surgery.provenance.envelope import SCHEMA_VERSION, sidecar_path
from testkit import llama_cpp


def invoke(command, path, *arguments):
    return CliRunner().invoke(
        main, [command, "-m", str(path), "--device", "cpu", *map(str, arguments)], catch_exceptions=False
    )


def run(path, *arguments):
    return invoke("run", path, "-p", "The river", "-n", 12, *arguments)


def kv_bytes(result):
    return int(re.search(r"^kv cache .*\((\d+) bytes\)", result.stderr, re.M)[1])


def test_greedy_text_is_the_best_token_each_time(tiny):
    model = engine.load(tiny("gemma4-e"), "cpu")
    ids = prompt = model.tokenize("The river")
    for _ in range(12):
        ids = [*ids, int(model.logits(ids)[-1].argmax())]

    assert not set(ids[len(prompt) :]) & set(model.tokenizer.stop_ids)
    assert run(tiny("gemma4-e")).stdout_bytes.decode() == model.tokenizer.decode(ids[len(prompt) :]) + "\n"


def test_llama_cpps_rounding_generates_llama_cpps_text(tiny):
    path = tiny(tensor_type="Q8_0")
    tokenizer = engine.load(path, "cpu").tokenizer
    ids = prompt = tokenizer.encode("The river")
    for _ in range(12):
        ids = [*ids, int(llama_cpp.logits(path, ids, build=11549)[-1].argmax())]

    assert run(path, "--activations", "llama.cpp").stdout_bytes.decode() == tokenizer.decode(ids[len(prompt) :]) + "\n"


def test_assumptions_and_markers_in_the_prompt_are_pointed_out(tiny):
    warnings = invoke("run", tiny(keys={"tokenizer.ggml.pre": "default"}), "-p", "a</s>", "-n", 0).stderr.splitlines()

    assert ["names no pre-tokenizer" in warnings[0], "</s> in the prompt" in warnings[1]] == [True, True]
    assert not run(tiny()).stderr


def test_sampling_follows_its_seed(tiny):
    first, again, other = (
        run(tiny("llama"), "--temperature", 1, "--top-k", 50, "--seed", seed).stdout for seed in (1, 1, 2)
    )

    assert first == again != other


def test_a_removed_attention_has_no_cache(tiny, tmp_path):
    child = surgery.remove(tiny("llama"), "attn:2", tmp_path / "child.gguf").path

    whole, removed, masked = (
        run(*model, "-v", "-c", 256, "--kv-type", "f16")
        for model in ([tiny("llama")], [child], [tiny("llama"), "--without", "attn:2"])
    )

    assert (
        kv_bytes(whole) == llama_cpp.kv_bytes(tiny("llama"), 256) == kv_bytes(run(tiny("llama"), "-v", "-c", 256)) // 2
    )
    assert kv_bytes(removed) == kv_bytes(masked) == kv_bytes(whole) * 3 // 4
    assert "sublayers removed attn:2\n" in removed.stderr
    assert removed.stdout == masked.stdout != whole.stdout


def test_a_quantised_cache_is_stored_so_or_refused(tiny):
    groups = 4 * 2 * 2 * 100  # blocks, K and V, KV heads of 32 values, positions

    assert kv_bytes(run(tiny("qwen3"), "-v", "-c", 100, "--kv-type", "q8_0")) == 34 * groups
    assert kv_bytes(run(tiny("qwen3"), "-v", "-c", 100, "--kv-type", "q4_0")) == 18 * groups
    refused = run(tiny("llama"), "--kv-type", "q8_0")
    assert (refused.exit_code, refused.stdout, "Use f16" in refused.stderr) == (1, "", True)


def test_sliding_blocks_keep_one_window_and_shared_blocks_nothing(tiny):
    sliding, full = 8 * 2 * 16, 100 * 2 * 32  # positions, KV heads, head size

    assert kv_bytes(run(tiny("gemma4-e"), "-v", "-c", 100)) == 2 * 4 * (4 * sliding + 2 * full)
    assert kv_bytes(run(tiny("gemma4-e"), "-v", "-c", 100, "--without", "attn:5")) == 2 * 4 * (4 * sliding + 2 * full)


def test_a_chat_ends_with_its_turn(smollm2):
    result = invoke("run", smollm2("Q8_0"), "--chat", "-p", "What is the capital of France?", "-n", 200, "-v")

    assert "Paris" in result.stdout
    assert "<|im_" not in result.stdout
    assert int(re.search(r"(\d+) positions", result.stderr)[1]) < 200


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-n", 300], "more than the 256"),
        (["-c", 10], "do not fit in a context of 10"),
        (["-c", 999], "more than the 256"),
        (["--without", "attn:9"], "out of range"),
    ],
)
def test_bad_requests_are_refused_before_any_text(tiny, arguments, cause):
    result = run(tiny("llama"), *arguments)

    assert (result.exit_code, result.stdout) == (1, "")
    assert cause in result.stderr


def test_envelopes_are_consumed(tiny, tmp_path):
    path = shutil.copy(tiny("llama"), tmp_path / "model.gguf")

    def write(verdict, sha256=None):
        sha256 = sha256 or ModelFile.open(path).sha256()
        document = {"schema_version": SCHEMA_VERSION, "verdict": verdict, "artifact": {"sha256": sha256}}
        sidecar_path(path).write_text(json.dumps(document | {"quality": {"checks": {"kld": "fail"}}}))

    write("experimental")
    assert "envelope experimental, bar not met (failed: kld)" in run(path).stderr
    write("outside-envelope")
    assert (run(path).exit_code, run(path, "--force").exit_code) == (1, 0)
    write("outside-envelope", "0" * 64)
    assert (run(path).exit_code, "is void" in run(path).stderr) == (0, True)
    sidecar_path(path).write_text("{")
    assert (run(path).exit_code, "is damaged" in run(path).stderr) == (0, True)


def test_bench_sets_files_side_by_side(tiny, tmp_path):
    child = surgery.remove(tiny("llama"), "attn:2", tmp_path / "child.gguf").path

    whole, cut = json.loads(invoke("bench", tiny("llama"), "-m", child, "-n", 4, "-r", 1, "--json").stdout)["models"]

    assert (whole["name"], cut["name"], whole["prompt_tokens"]) == ("llama.gguf", "child.gguf", 251)
    assert cut["kv_bytes"] == whole["kv_bytes"] * 3 // 4
    assert min(cut["prefill_tokens_per_second"], cut["decode_tokens_per_second"], cut["memory_bytes"]) > 0
