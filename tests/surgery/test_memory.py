"""Our count of llama-server's buffers, against those that llama.cpp itself would allocate."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from surgery.anatomy import Anatomy
from surgery.anatomy.budget import Budget, ways_to_run
from surgery.anatomy.graph import Graph
from surgery.anatomy.kv import KvCache
from surgery.anatomy.memory import FileBytes, ServerMemory, ServerSettings, usage
from surgery.loading.builds import OLDER_BUILD
from surgery.model_file import ModelFile
from surgery.provenance.runtimes import oldest_llama_cpp
from testkit import llama_cpp, published, sparse
from tests.support.tiny import EVERY_HYBRID, NEWER, PREDICTING, VARIANTS

GIB = 1 << 30
ROUNDING = 2 * 2**20 // 100  # of the log, which may give two caches


def both(path, context, micro_batch, kv_type="f16"):
    anatomy = Anatomy.of(ModelFile.open(path))
    settings = ServerSettings(KvCache(context, "window", kv_type), micro_batch)
    options = f"-c {context} -np 1 -b {micro_batch} -ub {micro_batch} -fa on -ctk {kv_type} -ctv {kv_type}"
    theirs, ours = llama_cpp.buffers(path, options.split()), usage(anatomy, settings, FileBytes({}, 0)).ram
    for part in ("cache", "state", "output"):
        assert getattr(ours, part) == pytest.approx(theirs[part], abs=ROUNDING), part
    return Graph(anatomy, settings.kv, micro_batch).least_reserved, theirs["compute"]


@pytest.mark.parametrize("variant", [*VARIANTS, *EVERY_HYBRID, *NEWER, *PREDICTING])
def test_no_family_takes_more_than_is_counted(tiny, variant):
    path = tiny(variant)
    anatomy = Anatomy.of(ModelFile.open(path))
    if oldest_llama_cpp(anatomy) != OLDER_BUILD:  # only that build has the program
        with pytest.raises(llama_cpp.LlamaCppError):
            both(path, 512, 512)
        return
    for context in (512, 16384):
        ours, theirs = both(path, context, 512)
        assert ours >= theirs


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder, no_tokens = tmp_path_factory.mktemp("large"), {"tokenizer.ggml.model": "none", "gemma4.vocab_size": 262_144}
    return {
        "gemma": sparse.gemma4_31b(folder / "gemma.gguf", keys=no_tokens),
        "qwen": sparse.sparse_model(folder / "qwen.gguf", published.qwen3_30b_a3b()),
        "gpt-oss": sparse.sparse_model(folder / "gpt-oss.gguf", published.gpt_oss_20b(), "MXFP4_MOE"),
    }


@pytest.mark.parametrize("name", ["gemma", "qwen", "gpt-oss"])
@pytest.mark.parametrize("options", [(4096, 512), (32768, 512), (32768, 128, "q8_0"), (131072, 512)])
def test_large_shapes_are_counted_closely(large, name, options):
    ours, theirs = both(large[name], *options)
    assert theirs <= ours <= 1.15 * theirs


def test_a_tight_budget_gets_a_smaller_batch_and_no_large_checkpoint(large):
    anatomy, kv = Anatomy.of(ModelFile.open(large["gemma"])), KvCache(16384, "window")
    (tight,), (ample,) = (ways_to_run(anatomy, kv, Budget(size * GIB), FileBytes({}, 7 * GIB)) for size in (12, 80))

    assert (tight.settings, ample.settings) == (ServerSettings(kv, 256, 0), ServerSettings(kv, 512, 2))
    assert ample.ram.cache / GIB == pytest.approx(2.42, abs=0.005)


@given(st.integers(0, 1 << 40), st.integers(0, 1 << 36))
def test_weights_that_fill_the_room_fill_the_budget(budget, rest):
    room = ServerMemory(0, rest, 0, 0, 0, 0, 0).room_in(budget)
    assert ServerMemory(room, rest, 0, 0, 0, 0, 0).total <= budget < ServerMemory(room + 1, rest, 0, 0, 0, 0, 0).total
