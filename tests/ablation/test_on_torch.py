"""Each command that measures gives with `--device torch:cpu` what it gives on the CPU's own kernels."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest

pytest.importorskip("torch", reason="needs the torch extra")

from tests.support.commands import run


@pytest.fixture(autouse=True)
def files(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny("qwen3moe"), "parent.gguf")
    shutil.copy(tiny("qwen3moe", tensor_type="Q4_0"), "child.gguf")


def on_both(command):
    """What it prints as JSON. `{}` is a name of that run's own."""
    options = "--ctx 32 --positions 96 --json --device"
    return [
        json.loads(run("ablate", *f"{command.format(name)} {options} {device}".split()))
        for name, device in (("ours", "torch:cpu"), ("theirs", "cpu"))
    ]


def values_of(document, key):
    if isinstance(document, dict):
        own = [document[key]] if key in document else []
        return own + values_of(list(document.values()), key)
    return [value for part in document for value in values_of(part, key)] if isinstance(document, list) else []


@pytest.mark.parametrize(
    "command",
    [
        "map -m parent.gguf --out {} --blocks 1 --exhaustive",
        "score -m parent.gguf --reference child.gguf --kv-type f16 --recall-ctx 64",
        "compare child.gguf --reference parent.gguf -o {}",
        "experts -m parent.gguf -o {}",
        "search -m parent.gguf -o {}.gguf --repair linear --max-kld 9 --min-margin-top1 0 --blocks 1 --recall-ctx 0",
    ],
    ids=lambda command: command.split()[0],
)
def test_the_kld_is_the_same(command):
    ours, theirs = on_both(command)

    assert set(values_of(ours, "backend")) == {"torch:cpu"}
    found, expected = ([kld for kld in values_of(each, "kld") if isinstance(kld, float)] for each in (ours, theirs))
    assert max(expected) > 1e-3
    np.testing.assert_allclose(found, expected, rtol=0.02, atol=1e-6)  # llama.cpp's rounding tips on a last bit


def test_the_importance_matrix_is_the_same():
    on_both("imatrix -m parent.gguf -o {}.gguf")

    ours, theirs = (gguf.GGUFReader(Path(f"{name}.gguf")).tensors for name in ("ours", "theirs"))

    assert len(ours) > 20
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found.data, expected.data, rtol=1e-3, atol=1e-6)


def test_the_same_text_is_generated():
    command = "run -m parent.gguf -p river -n 12 --activations float32 --device"

    assert run("gguf-engine", *command.split(), "torch:cpu") == run("gguf-engine", *command.split(), "cpu") != ""
