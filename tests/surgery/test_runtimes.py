"""What is said of the runtimes that tests cannot run follows their sources."""

import pytest

from surgery.model_file import ModelFile
from surgery.plan import plan
from surgery.provenance.runtimes import runtimes

RUNNER, OLD, NEW = "xyntetik-runner", "Ollama 0.24", "Ollama 0.30 and later"


@pytest.mark.parametrize(
    ("variant", "cuts", "form", "runtime", "loads", "words"),
    [
        ("llama", "attn:1,mlp:1", "declared", RUNNER, "untested", "read this declaration"),
        ("llama", "block:1", "declared", RUNNER, "no", "norms of block 1"),
        ("llama", "block:1", "stock", RUNNER, "untested", ""),
        ("llama", "attn:1", "stock", RUNNER, "no", "deci"),
        ("llama", "mlp:0-3", "declared", RUNNER, "no", "at least one"),
        ("gemma4", "attn:2", "declared", RUNNER, "untested", "read this declaration"),
        ("gemma4", "attn:2", "stock", RUNNER, "no", "unequal head counts"),
        ("gemma4-e", "mlp:1", "declared", RUNNER, "no", "per-layer embeddings"),
        ("gemma4-moe", "mlp:0", "stock", RUNNER, "no", "block 0"),
        ("phi3", "mlp:1", "declared", RUNNER, "no", "fused"),
        ("qwen3moe", "mlp:1", "declared", RUNNER, "no", "with experts"),
        ("qwen3moe", "attn:1", "declared", RUNNER, "untested", "read this declaration"),
        ("qwen3moe", "expert:0-3.1", "stock", RUNNER, "untested", ""),
        ("qwen3moe", "expert:0-3.1", "stock", "llama.cpp", "yes", ""),
        ("granitemoe", "attn:1", "zeroed", RUNNER, "no", "granitemoe"),
        ("gpt2", "attn:1", "zeroed", RUNNER, "no", "gpt2"),
        ("gemma4", "attn:2", "stock", OLD, "no", "one head_count"),
        ("gemma4", "attn:2", "stock", NEW, "untested", "builds on llama.cpp"),
        ("gemma4", "attn:2", "zeroed", OLD, "untested", "its own engine"),
        ("qwen3", "mlp:2", "declared", OLD, "no", "--form stock"),
        ("llama", "attn:2", "declared", NEW, "no", "--form stock"),
        ("llama", "attn:2", "stock", OLD, "untested", "llama.cpp"),
    ],
)
def test_a_cut_file(tiny, variant, cuts, form, runtime, loads, words):
    child = plan(ModelFile.open(tiny(variant)), cuts, form).child

    (verdict,) = (entry for entry in runtimes(child) if entry["name"] == runtime)
    assert verdict["loads"] == loads
    assert words in verdict["note"]
