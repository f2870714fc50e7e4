"""Each command that measures gives with `--device torch:cpu` what it gives on the CPU's own kernels."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest

pytest.importorskip("torch", reason="needs the torch extra")

from engine.encoding.rows import pack
from engine.torch.encoding import encoder
from tests.support.commands import run
from tests.support.fitting import QUICK, size_at
from tests.support.torch_devices import like_a_gpu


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


def test_a_fit_comes_within_3_percent_on_the_cpu_and_by_a_gpus_encoder(tiny, monkeypatch, float_sums):
    """Chance would exceed that with sums in bytes, which tip more weights, or on less text, as routes tip too."""
    parent, encoded = tiny("qwen3moe", blocks=2), []

    def kld_on(device, out):
        options = "--file-size", size_at(parent, 5.4), "--types", "Q4_0,Q5_1,IQ4_NL", "--device", device, *QUICK
        printed = run("ablate", "fit", *map(str, ("-m", parent, "-o", out, *options, "--positions", 4096, "--json")))
        return json.loads(printed)["files"][0]["held_out"]["kld"]

    expected, on_the_cpu = kld_on("cpu", "numba.gguf"), kld_on("torch:cpu", "torch.gguf")
    monkeypatch.setattr("engine.torch.opening._weights", lambda *options: like_a_gpu().weights)
    monkeypatch.setattr(encoder, "pack", lambda *arguments: encoded.append(1) or pack(*arguments))

    assert [on_the_cpu, kld_on("torch:cpu", "gpu.gguf")] == pytest.approx([expected] * 2, rel=0.03)
    assert len(encoded) > 6  # which the encoder's own check takes


def test_the_same_text_is_generated():
    command = "run -m parent.gguf -p river -n 12 --activations float32 --device"

    assert run("gguf-engine", *command.split(), "torch:cpu") == run("gguf-engine", *command.split(), "cpu") != ""
