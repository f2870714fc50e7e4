"""`ablate fit` on tiny models and little text."""

import json

import gguf
import numpy as np

from surgery.anatomy import Anatomy
from surgery.anatomy.budget import leanest_ways
from surgery.anatomy.kv import KvCache
from surgery.anatomy.memory import FileBytes
from surgery.model_file import ModelFile
from tests.support.sweeps import ablate, corpus_file
from tests.support.tiny import tiny_model

SHORT = ["--ctx", 64, "--positions", 256, "--fit-positions", 1024]
QUICK = [*SHORT, "--no-presets"]
FASTEST = ["--ctx", 64, "--positions", 256, "--fit-positions", 256, "--effort", "quick", "--no-gradients"]


def fit(model, out, corpus, *options):
    result = ablate("fit", "-m", model, "-o", out, "--corpus", corpus, *options, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def other_text(path):
    """It shares nothing with a `corpus_file` of up to 10,000 characters."""
    path.write_text(corpus_file(path, 16_000).read_text("utf-8")[10_000:] + "\n", "utf-8")
    return path


def refusal(model, tmp_path, corpus, *options):
    before = set(tmp_path.iterdir())
    result = ablate("fit", "-m", model, "-o", tmp_path / "out.gguf", "--corpus", corpus, *options)
    assert result.exit_code in (1, 2) and set(tmp_path.iterdir()) == before
    return result.stderr


def tensors_of(model):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(model).tensors}


def scaled(path, variant, factors, **options):
    """A tiny model, with some tensors multiplied."""
    plain = tensors_of(tiny_model(path, variant, **options))
    return tiny_model(
        path, variant, tensors={name: plain[name] * np.float32(k) for name, k in factors.items()}, **options
    )


def states(file):
    return {lever["lever"]: lever["state"] for lever in file["levers"]}


def budget_for(model, file_bytes, context, kv_type="f16"):
    """The least in which a file of that size runs."""
    anatomy = Anatomy.of(ModelFile.open(model))
    return leanest_ways(anatomy, KvCache(context, "window", kv_type), FileBytes({}, file_bytes))[0].ram.total


def size_at(model, bits):
    """Of the file, were all its matrices at that many bits a weight."""
    file = ModelFile.open(model)
    return int(file.size - sum(t.nbytes for t in file.tensors.values() if len(t.shape) > 1) * (1 - bits / 32))


class Counter:
    """Counts a function's calls, and can stand for a kill at one of them."""

    def __init__(self, monkeypatch, owner, name):
        self.calls, self.stop_at, original = 0, None, getattr(owner, name)

        def counted(*arguments, **keywords):
            self.calls += 1
            if self.calls == self.stop_at:
                raise KeyboardInterrupt
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, counted)
