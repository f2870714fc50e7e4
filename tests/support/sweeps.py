"""Tiny models and a corpus on which some cuts pass the bar and others are stopped early."""

import json
import os
import subprocess
import sys
import time
from importlib import resources

import gguf
import numpy as np
from click.testing import CliRunner

from ablation.cli import main
from surgery.model_file import ModelFile
from tests.support.tiny import tiny_model

ABLATE = [sys.executable, "-c", "from ablation.cli import main; main()"]


def graded_model(path, variant="llama", **options):
    """Attention 1 barely matters, and attention 2 is near the bar."""
    plain = ModelFile.open(tiny_model(path.with_suffix(".plain"), variant, **options))
    names = {"blk.1.attn_output.weight": 0.02, "blk.2.attn_output.weight": 0.45}
    tensors = {
        name: gguf.dequantize(plain.data(name), plain.tensors[name].type).reshape(plain.tensors[name].shape) * k
        for name, k in names.items()
    }
    return tiny_model(path, variant, tensors=tensors, **options)


def damped_model(path, variant="llama", *, blocks=6, seed=0):
    """Every sublayer matters little, and unequally, as a real model's do."""
    tiny_model(path, variant, blocks=blocks, seed=seed)
    random = np.random.default_rng(seed)
    outputs = {
        tensor.name: np.array(tensor.data) * random.uniform(0.05, 0.3)
        for tensor in gguf.GGUFReader(path).tensors
        if tensor.name.endswith(("attn_output.weight", "ffn_down.weight"))
    }
    return tiny_model(path, variant, blocks=blocks, seed=seed, tensors=outputs)


def corpus_file(path, characters=20_000):
    files = sorted(
        file for file in resources.files("ablation").joinpath("starter_corpus").iterdir() if file.suffix == ".txt"
    )
    path.write_text("\n".join(file.read_text("utf-8") for file in files)[:characters], "utf-8")
    return path


def ablate(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def run_map(*arguments):
    result = ablate("map", *arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def wait_for(condition, process, seconds=120):
    """Until the condition holds, while the process is still running."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, "the process ended first"
        assert time.monotonic() < deadline
        time.sleep(0.005)


def start_map(*arguments):
    command, environment = [*ABLATE, "map", *map(str, arguments)], os.environ | {"NUMBA_NUM_THREADS": "1"}
    return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
