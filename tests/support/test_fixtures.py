"""The fixtures and the oracle are instruments too: a blunt one would let every other test pass."""

import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from testkit import llama_cpp
from testkit.random_weights import TYPES, random_blocks
from tests.support.tiny import TOKENS, VARIANTS, VOCABULARY, tolerance


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_runs_in_llama_cpp_with_well_scaled_logits(tiny, variant):
    logits = llama_cpp.logits(tiny(variant), TOKENS)

    assert logits.shape == (len(TOKENS), VOCABULARY)
    assert 0.4 < logits.std() < 2.5


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("llama-rope-freqs", {"tensors": {"rope_freqs.weight": None}}),
        ("llama-biases", {"tensors": {"blk.1.ffn_gate.bias": None}}),
        ("llama-linear", {"keys": {"rope.scaling.factor": None}}),
        ("llama-yarn", {"keys": {"rope.scaling.type": "linear"}}),
        ("gemma3", {"keys": {"attention.sliding_window": 9}}),
        ("gemma3", {"keys": {"rope.scaling.factor": None}}),
        ("gemma4", {"keys": {"final_logit_softcapping": None}}),
        ("gemma4", {"tensors": {"rope_freqs.weight": np.ones(16)}}),
        ("gemma4-moe", {"tensors": {"blk.1.ffn_down_exps.scale": None}}),
        ("phi3-longrope", {"keys": {"rope.scaling.original_context_length": 256}}),
        ("granite", {"keys": {"attention.scale": None}}),
    ],
)
def test_a_small_structural_change_exceeds_the_tolerance(tiny, variant, options):
    changed = llama_cpp.logits(tiny(variant, **options), TOKENS)

    assert np.abs(changed - llama_cpp.logits(tiny(variant), TOKENS)).max() > 2 * tolerance(variant)


def test_both_e_series_layouts_hold_the_same_model(tiny):
    lean, full = tiny("gemma4-e"), tiny("gemma4-e-full")

    assert len(gguf.GGUFReader(full).tensors) == len(gguf.GGUFReader(lean).tensors) + 9
    np.testing.assert_array_equal(llama_cpp.logits(lean, TOKENS), llama_cpp.logits(full, TOKENS))


@pytest.mark.parametrize("tensor_type", TYPES, ids=lambda tensor_type: tensor_type.name)
def test_random_blocks_are_centred_and_scaled_and_run_in_a_model(tiny, tensor_type):
    values = gguf.dequantize(random_blocks(tensor_type, (64, 256), np.random.default_rng(0)), tensor_type)

    assert values.shape == (64, 256)
    assert abs(values.mean()) < 0.005
    assert values.std() == pytest.approx(1 / 16, rel=0.25)
    assert 0.4 < llama_cpp.logits(tiny("llama", tensor_type=tensor_type, width=256, blocks=1), TOKENS).std() < 2.5


@pytest.mark.parametrize("variant", ["llama-experts", "deci", "qwen3moe", "gemma4-moe", "gemma4-e", "phi3", "gpt2"])
def test_width_256_fits_the_k_quants(tiny, variant):
    assert np.isfinite(llama_cpp.logits(tiny(variant, tensor_type="Q4_K", width=256), TOKENS)).all()


def test_the_worker_agrees_with_llama_cpp_s_own_command(tiny, tmp_path):
    text, out = "the model was cut, and it is on for the rest of the day", tmp_path / "results.gguf"
    settings = ["-t", "1", "-c", "256", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    command = [llama_cpp.program("llama-results"), "-m", tiny(), "-p", text, "-o", out, *settings]
    subprocess.run(command, check=True, capture_output=True)
    results = {tensor.name: tensor.data for tensor in gguf.GGUFReader(out).tensors}

    ids = llama_cpp.tokenize(tiny(), text)
    assert ids == results["tokens"].tolist()
    assert len(ids) < len(text) / 2, "the merges did nothing"
    np.testing.assert_array_equal(llama_cpp.logits(tiny(), ids), results["logits"].reshape(len(ids), -1))


def test_kv_bytes_are_exact(tiny):
    assert llama_cpp.kv_bytes(tiny("llama"), 256) == 256 * 4 * (2 * 2 * 16) * 2
    assert llama_cpp.kv_bytes(tiny("deci"), 256) == 256 * (2 + 2 + 1 + 2) * (2 * 16) * 2
    assert llama_cpp.kv_bytes(tiny("gemma4-e"), 512) == 512 * (4 * 16 + 2 * 32) * (2 * 2) * 2


def test_a_refusal_and_an_abort_raise_and_the_oracle_carries_on(tiny):
    with pytest.raises(llama_cpp.LlamaCppError, match=r"(?s)refused.*blk\.1\.attn_q\.weight"):
        llama_cpp.logits(tiny(tensors={"blk.1.attn_q.weight": None}), TOKENS)
    with pytest.raises(llama_cpp.LlamaCppError, match="aborted"):
        llama_cpp.logits(tiny("gemma4-e-full", keys={"attention.shared_kv_layers": 2}), TOKENS)

    assert np.isfinite(llama_cpp.logits(tiny(), TOKENS)).all()


@pytest.mark.parametrize(("options", "outcome"), [([], "2 skipped"), (["--no-skips"], "1 failed, 1 skipped")])
def test_no_skips_fails_a_missing_oracle_unless_the_test_is_optional(tmp_path, options, outcome):
    body = "def test_{}():\n    llama_cpp.logits('model.gguf', [1])\n"
    header = "import pytest\nfrom testkit import llama_cpp\n"
    (tmp_path / "test_it.py").write_text(
        f"{header}{body.format('needed')}@pytest.mark.optional\n{body.format('extra')}"
    )
    env = os.environ | {"LLAMA_CPP_PREFIX": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", *options]

    assert f"= {outcome} in" in subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
